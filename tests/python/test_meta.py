"""Models on the meta device, and batches that each process loads itself."""

import subprocess
import sys

import pytest
import torch
import transformers
from eager import assert_same_state, labelled, mlp, sgd, train_eagerly
from test_libraries import FLOAT32, gpt2, lora_llama, texts
from test_pipeline import free_port, script_in
from torch import nn
from torch.nn.functional import cross_entropy

import millrace

EXACT = {"schedule": "1f1b", "devices": "cpu"}


def on_meta(make):
    with torch.device("meta"):
        return make()


def fresh_weights(make, batch, loss, **options):
    with millrace.Pipeline(on_meta(make), batch, loss=loss, **EXACT | options) as pipeline:
        return pipeline.weights()


def test_fresh_weights_depend_on_the_seed_and_not_on_the_cut():
    def make():
        return mlp(nn.BatchNorm1d(8), nn.Linear(8, 8))

    (batch,) = labelled(8)
    first = fresh_weights(make, batch, cross_entropy, balance=[1, -1])
    again = fresh_weights(make, batch, cross_entropy, balance=[2, 2, -1])
    other = fresh_weights(make, batch, cross_entropy, balance=[1, -1], seed=1)
    torch.testing.assert_close(first, again, rtol=0, atol=0)
    assert not first["0.weight"].equal(other["0.weight"])
    assert 0.3 < first["0.weight"].abs().max() <= 0.5
    assert first["2.running_var"].eq(1).all()


def test_fresh_weights_are_those_of_the_librarys_own_initialisation():
    found, expected = fresh_weights(gpt2, texts()[0], "model", stages=1), gpt2().state_dict()
    assert found.keys() == expected.keys()
    for name, tensor in expected.items():
        assert found[name].std() == pytest.approx(tensor.std().item(), rel=0.25), name
        assert found[name].mean() == pytest.approx(tensor.mean().item(), abs=0.01), name


class Initialised(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Linear(4, 4), nn.Linear(4, 3))
        self.apply(self._init_weights)

    def _init_weights(self, module):
        if isinstance(module, nn.Linear):
            nn.init.constant_(module.weight, 0.25)


def test_a_constructors_initialisation_is_repeated_or_refused():
    with torch.device("meta"):
        known, unknown = Initialised(), nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 3))
    nn.init.zeros_(unknown[1].weight)
    millrace.Pipeline(known, torch.ones(4, 4), devices="cpu").close()
    assert known[1].weight.eq(0.25).all()
    with pytest.raises(millrace.InvalidArgument, match=r"initialised '1\.weight'"):
        millrace.Pipeline(unknown, torch.ones(4, 4), devices="cpu").close()


def test_a_tensor_that_nothing_initialises_is_refused_and_the_model_stays_on_meta():
    model = on_meta(mlp)
    model[1].gain = nn.Parameter(torch.ones(1, device="meta"))
    with pytest.raises(millrace.InvalidArgument, match=r"'1\.gain' is on the meta device"):
        millrace.Pipeline(model, labelled(4)[0], loss=cross_entropy)
    assert all(parameter.is_meta for parameter in model.parameters())


def test_sharded_files_load_and_the_saved_weights_open_with_from_pretrained(tmp_path):
    def llama():
        return lora_llama().unload().requires_grad_()

    twin, batches = llama(), texts()
    twin.save_pretrained(tmp_path / "start", max_shard_size="10KB")
    assert len(list(tmp_path.glob("start/*.safetensors"))) > 2
    # Its rotary frequencies are in no file.
    model = on_meta(lambda: transformers.LlamaForCausalLM(twin.config).double())
    options = {"optimizer": sgd(model), "weights": tmp_path / "start", "balance": [15, -1]}
    with millrace.Pipeline(model, batches[0], loss="model", **EXACT | options) as pipeline:
        for inputs, _ in batches:
            pipeline.push(inputs)
        model.config.save_pretrained(tmp_path / "end")
        pipeline.save_weights(tmp_path / "end/model.safetensors")
    train_eagerly(twin, batches, "model")
    assert_same_state(model, twin, FLOAT32)
    reread = transformers.LlamaForCausalLM.from_pretrained(tmp_path / "end", dtype=torch.float64)
    assert_same_state(reread, model, 0)


def test_weights_of_another_model_are_refused(tmp_path):
    gpt2().save_pretrained(tmp_path)
    with pytest.raises(millrace.InvalidArgument, match="does not fit the model"):
        millrace.Pipeline(on_meta(mlp), labelled(4)[0], weights=tmp_path)


def test_load_rows_refuses_a_loss_that_needs_the_whole_batch():
    def loss(output, target):
        return cross_entropy(output, target) + output.square().mean()

    with pytest.raises(millrace.InvalidArgument, match="no process sees the whole batch"):
        millrace.Pipeline(mlp(), labelled(4)[0], loss=loss, load_rows=print)


ON_TWO_RANKS = """
import sys, torch, millrace
from eager import assert_same_state, sgd, train_eagerly
from safetensors.torch import load_file
from test_libraries import FLOAT32, gpt2, texts

torch.manual_seed(0)
twin, batches, folder = gpt2(), texts(), sys.argv[1]
if millrace.rank() == 0:
    twin.save_pretrained(folder)
loaded = []

def load_rows(batch, first, count):
    loaded.append(count)
    return {name: each[first : first + count] for name, each in batches[batch][0].items()}, None

def pipeline_of(model, **options):
    options |= {"loss": "model", "optimizer": sgd(model), "schedule": "1f1b", "devices": "cpu"}
    # The other rank has no such folder.
    weights = folder if millrace.rank() == 0 else folder + "-elsewhere"
    return millrace.Pipeline(model, batches[0], weights=weights, load_rows=load_rows, **options)

with torch.device("meta"):
    model, replicated = gpt2(), gpt2()
with pipeline_of(model, balance=[15, -1]) as pipeline:
    pipeline.push(batches[0][0])
    pipeline.save(folder + "/state")
first, last = model.transformer.wpe.weight, model.transformer.ln_f.weight
assert (first.is_meta, last.is_meta) == (millrace.rank() == 1, millrace.rank() == 0)

# Another cut goes on from the trained weights, wherever they are.
options = {"loss": "model", "optimizer": sgd(model), "devices": "cpu", "balance": [5, -1]}
with millrace.Pipeline(model, batches[0], **options) as pipeline:
    moved = pipeline.weights()
if millrace.rank() == 0:
    saved = load_file(folder + "/state/weights-1.safetensors")
    torch.testing.assert_close(moved, saved, rtol=0, atol=0)

with pipeline_of(replicated, stages=1, replicas=2, microbatches=2) as pipeline:
    pipeline.load(folder + "/state")
    pipeline.push_rows(1, 4)
    pipeline.push_rows(2, 3)
assert loaded == [2, 2 - millrace.rank()]
train_eagerly(twin, batches, "model")
assert_same_state(replicated, twin, FLOAT32)
"""


def test_two_ranks_hold_their_own_layers_and_load_their_own_rows(tmp_path):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    place = ["--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    command = [*launcher, *place, script_in(tmp_path, ON_TWO_RANKS), tmp_path / "start"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
