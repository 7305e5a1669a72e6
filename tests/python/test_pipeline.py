"""The API, optimizers, and living inside a Python process."""

import copy
import os
import random
import signal
import socket
import subprocess
import sys
import threading
from pathlib import Path

import pytest
import torch
from eager import assert_same_state, labelled, mlp, sgd
from test_graphs import Calls
from torch import nn, optim
from torch.nn.functional import cross_entropy

import millrace

EXACT = {"loss": cross_entropy, "schedule": "1f1b", "balance": [1, -1], "devices": "cpu"}


def two_groups(model):
    return [{"params": model[0].parameters(), "lr": 0.02}, {"params": model[2].parameters()}]


def one_cycle(optimizer):
    return optim.lr_scheduler.OneCycleLR(optimizer, 0.05, total_steps=6)


def apart(optimizer):
    return optim.lr_scheduler.LambdaLR(optimizer, [lambda step: step / 4, lambda step: 0.5**step])


def steps(optimizer):
    return optim.lr_scheduler.StepLR(optimizer, 2)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("make_optimizer", "make_scheduler"),
    [
        (lambda m: optim.AdamW(two_groups(m), betas=(0.8, 0.9), weight_decay=0.1), apart),
        (lambda m: optim.Adam(m.parameters(), weight_decay=0.1), one_cycle),
        (
            lambda m: optim.Adam(m.parameters(), weight_decay=0.1, decoupled_weight_decay=True),
            steps,
        ),
        (lambda m: optim.SGD(two_groups(m), 0.1, momentum=0.9, nesterov=True), one_cycle),
        (lambda m: optim.Adadelta(m[2].parameters(), rho=0.8), steps),
    ],
)
def test_optimizers_and_schedulers_equal_pytorchs(make_optimizer, make_scheduler):
    model, batches = mlp(), labelled(8, 8, 8, 8, 8)
    twin = copy.deepcopy(model)
    optimizer = make_optimizer(twin)
    scheduler = make_scheduler(optimizer)
    for x, y in batches:
        optimizer.zero_grad()
        cross_entropy(twin(x), y).backward()
        optimizer.step()
        scheduler.step()

    optimizer = make_optimizer(model)
    scheduler = make_scheduler(optimizer)
    with millrace.Pipeline(model, batches[0], optimizer=optimizer, **EXACT) as pipeline:
        for batch in batches:
            pipeline.push(*batch)
            scheduler.step()
    assert_same_state(model, twin)
    assert all(parameter.requires_grad for parameter in model.parameters())


@pytest.mark.parametrize(
    ("make_options", "message"),
    [
        (lambda m: {"optimizer": optim.Adam(m.parameters(), amsgrad=True)}, "amsgrad"),
        (lambda m: {"optimizer": optim.SGD(m.parameters(), dampening=0.1)}, "dampening"),
        (lambda m: {"optimizer": optim.RMSprop(m.parameters())}, "RMSprop"),
        (lambda m: {"optimizer": sgd(mlp())}, "not the model's"),
        (lambda m: {"stages": "two"}, "stages is 'two'"),
        (lambda m: {"on_nonfinite": "ignore"}, "stop, skip"),
        (lambda m: {"schedule": "fast"}, "fast"),
        (lambda m: {"loss": "model"}, "example is"),
    ],
)
def test_refusals(make_options, message):
    model = mlp()
    with pytest.raises(millrace.InvalidArgument, match=message):
        millrace.Pipeline(model, labelled(4)[0], **{"loss": cross_entropy} | make_options(model))


def test_a_mistyped_option_is_named():
    with pytest.raises(TypeError, match="did you mean 'microbatches'"):
        millrace.Pipeline(mlp(), labelled(4)[0], micro_batches=2)


def test_streaming_evaluating_and_resuming_on_another_cut(tmp_path):
    model, batches = mlp(nn.Dropout(0.3), nn.BatchNorm1d(8)), labelled(8, 8, 8, 8)
    resumed = copy.deepcopy(model)
    with millrace.Pipeline(
        model, batches[0], optimizer=sgd(model), trace=True, **EXACT
    ) as pipeline:
        assert pipeline.pop(0.01) is None
        assert [pipeline.push(*batch) for batch in batches[:2]] == [0, 1]
        pipeline.save(tmp_path, "two")
        for batch in batches[2:]:
            pipeline.push(*batch)
        pipeline.drain()
        assert pipeline.try_push(batches[0][0]) == 4
        results = [pipeline.pop() for _ in range(5)]
        evaluations = pipeline.evaluate(torch.utils.data.DataLoader(batches, batch_size=None))
        assert (pipeline.stats().steps, len(pipeline.stats().stages)) == (4, 2)
        assert "forward" in pipeline.trace()
    assert [each.outcome for each in results] == ["trained"] * 4 + ["predicted"]
    expected = copy.deepcopy(model).eval()(batches[0][0])
    torch.testing.assert_close([results[4].output, evaluations[0].output], [expected] * 2)
    with pytest.raises(millrace.Error, match="closed"):
        pipeline.push(*batches[0])

    options = EXACT | {"balance": [2, 1, -1], "optimizer": sgd(resumed)}
    with millrace.Pipeline(resumed, batches[0], **options) as pipeline:
        checkpoint = pipeline.load(tmp_path)
        for batch in batches[checkpoint.steps :]:
            pipeline.push(*batch)
    assert checkpoint.notes == "two"
    assert_same_state(resumed, model)


def test_a_late_label_trains():
    model, ((x, y),) = mlp(), labelled(4)
    expected = cross_entropy(model(x), y).item()
    with millrace.Pipeline(model, (x, y), loss=cross_entropy, max_unlabelled=2) as pipeline:
        assert pipeline.label(pipeline.push(x), y)
        assert [pipeline.pop().loss for _ in range(2)][1] == pytest.approx(expected)


def test_a_plan_prints_as_a_table_and_can_be_kept():
    model, (batch,) = mlp(nn.Linear(8, 8)), labelled(4)
    plan = millrace.balance(model, batch, loss=cross_entropy, stages=2, devices="cpu")
    header, first, _ = str(plan).splitlines()
    assert header.split()[:3] == ["chunk", "device", "layers"]
    assert first.split()[:4] == ["0", "cpu", str(plan.balance[0]), "0"]
    assert millrace.Plan.from_json(plan.to_json()) == plan
    assert (
        millrace.Pipeline(model, batch, loss=cross_entropy, plan=plan).plan.balance == plan.balance
    )


def test_nothing_changes_outside_a_pipeline():
    def state():
        modes = (torch.get_num_threads(), torch.is_grad_enabled(), torch.is_autocast_enabled("cpu"))
        keys = str(torch._C._dispatch_tls_local_include_set())
        return modes, keys, torch.get_rng_state().tolist(), random.getstate()

    torch.set_num_threads(2)
    model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.Dropout(), nn.Flatten(), nn.Linear(288, 3))
    other = nn.Conv2d(8, 8, 3).to(memory_format=torch.channels_last)
    image, batch = torch.randn(2, 8, 8, 8), (torch.randn(4, 3, 8, 8), torch.randint(3, (4,)))
    before, output = state(), other(image)
    with millrace.Pipeline(model, batch, loss=cross_entropy, devices="cpu") as pipeline:
        pipeline.push(*batch)
        assert state() == before
        assert other(image).equal(output)
    assert all(parameter.grad is None for parameter in model.parameters())


@pytest.mark.filterwarnings("ignore:.*GIL")
@pytest.mark.parametrize("wait", ["push", "pop", "drain", "evaluate", "weights"])
def test_ctrl_c_ends_a_wait_and_the_pipeline_goes_on(wait):
    gate = threading.Event()
    gate.set()

    def after_the_gate(x):
        # The branch on a value keeps this in Python.
        if x.sum().item() != 7:
            gate.wait()
        return x

    model = mlp(Calls(after_the_gate))
    (batch,) = labelled(4)
    with millrace.Pipeline(model, batch, loss=cross_entropy, max_in_flight=1) as pipeline:
        gate.clear()
        pipeline.push(*batch)
        # The timer's thread could not run if the wait held the GIL.
        threading.Timer(0.2, os.kill, [os.getpid(), signal.SIGINT]).start()
        with pytest.raises(KeyboardInterrupt):
            getattr(pipeline, wait)(*batch if wait in ("push", "evaluate") else ())
        gate.set()
        assert pipeline.push(*batch) == 1
        assert len(pipeline.evaluate([batch])) == 1
        pipeline.drain()
        assert [result.index for result in pipeline.results()] == [0, 1]


def script_in(folder, text):
    path = folder / "script.py"
    path.write_text(f"import sys\nsys.path.insert(0, {str(Path(__file__).parent)!r})\n{text}")
    return path


ALIVE_AT_EXIT = """
import threading, torch, millrace
from eager import labelled, mlp
from test_graphs import Calls, Reverse

(batch,) = labelled(4)
loss = torch.nn.functional.cross_entropy
pipeline = millrace.Pipeline(mlp(Calls(Reverse.apply)), batch, loss=loss)
idle = millrace.Pipeline(mlp(), batch, loss=loss, stages=1)

def wait():
    try:
        idle.pop()
    except millrace.Error:
        pass

threading.Thread(target=wait, daemon=True).start()
for _ in range(50):
    pipeline.push(*batch)
"""


def test_the_interpreter_exits_cleanly_with_pipelines_alive(tmp_path):
    command = [sys.executable, "-W", "ignore", script_in(tmp_path, ALIVE_AT_EXIT)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert (done.returncode, done.stderr) == (0, "")


TWO_RANKS = """
import copy, torch, torch.distributed as dist, millrace
from eager import assert_same_state, labelled, mlp, train_eagerly

dist.init_process_group("gloo")
torch.manual_seed(0)
loss = torch.nn.CrossEntropyLoss(torch.tensor([1.0, 2.0, 5.0]).double())
unflatten = torch.nn.Unflatten(1, (2, 4))
model, batches = mlp(unflatten, torch.nn.Softmax(2), torch.nn.Flatten()), labelled(8, 5, 6)
twin = copy.deepcopy(model)

def optimizer_for(net):
    groups = [{"params": net[0].parameters(), "lr": 0.1}, {"params": net[-1].parameters()}]
    return torch.optim.AdamW(groups, 0.01)

options = {"loss": loss, "optimizer": optimizer_for(model), "schedule": "1f1b", "devices": "cpu"}
with millrace.Pipeline(model, batches[0], **options) as pipeline:
    for batch in batches:
        pipeline.push(*batch)
    ranks = torch.ones(())
    dist.all_reduce(ranks)
assert ranks == pipeline.plan.stages == 2
if millrace.rank() == 0:
    train_eagerly(twin, batches, loss, make_optimizer=optimizer_for)
    assert_same_state(model, twin)
    print("equal")
dist.destroy_process_group()
"""


def test_under_torchrun_beside_torch_distributed(tmp_path):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    place = ["--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    command = [*launcher, *place, script_in(tmp_path, TWO_RANKS)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=200)
    assert (done.returncode, done.stdout) == (0, "equal\n"), done.stderr


def test_it_shares_the_store_that_torch_distributed_serves(tmp_path):
    job = {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    command = [sys.executable, script_in(tmp_path, TWO_RANKS)]
    ranks = [subprocess.Popen(command, env=os.environ | job | {"RANK": rank}) for rank in "01"]
    try:
        assert [rank.wait(200) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]
