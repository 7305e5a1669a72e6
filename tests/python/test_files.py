"""Files of millrace.export, in the programs."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import safetensors
import torch
from safetensors.torch import load_file, save_file
from test_graphs import Calls, Reverse
from torch import nn

import millrace

FORMAT_1 = Path(__file__).with_name("format1.millrace")
LITTLE = "--samples 96 --test-samples 64"


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 4, 3, stride=4), nn.BatchNorm2d(4), nn.ReLU())
        self.block = nn.Sequential(
            nn.Conv2d(4, 4, 3, padding=1), nn.BatchNorm2d(4), nn.Dropout(0.1)
        )
        self.head = nn.Linear(4, 10)

    def forward(self, x):
        x = self.stem(x)
        return self.head((x + self.block(x)).view(x.size(0), 4, -1).mean(2))


def run(folder, program, flags, status=0):
    command = [Path(os.environ["MILLRACE_BIN"], f"millrace-{program}"), "--devices", "cpu"]
    done = subprocess.run([*command, *flags.split()], cwd=folder, capture_output=True, text=True)
    assert done.returncode == status, done.stderr
    return done.stdout + done.stderr


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    torch.manual_seed(0)
    path, model = tmp_path_factory.mktemp("exported") / "net.millrace", Residual()
    millrace.export(model, torch.randn(2, 3, 32, 32), path)
    return model, path


def test_training_gives_pytorchs_result(tmp_path):
    model = Residual().double()
    model.block[2].p = 0.0
    x, y = torch.randn(12, 3, 32, 32, dtype=torch.float64), torch.arange(12) % 10
    millrace.export(model, x, tmp_path / "net.millrace")
    (tmp_path / "data").mkdir()
    for split in ("train", "test"):
        save_file({"inputs": x, "targets": y}, tmp_path / "data" / f"{split}.safetensors")
    flags = "--data data --dtype float64 --optimizer sgd --momentum 0 --lr 0.1 --batch-size 12"
    cut = "--schedule 1f1b --microbatches 1 --balance 4,-1 --steps 1"
    run(tmp_path, "train", f"--model net.millrace {flags} {cut} --out out")

    nn.functional.cross_entropy(model(x), y).backward()
    torch.optim.SGD(model.parameters(), 0.1).step()
    found = load_file(tmp_path / "out/model.safetensors")
    torch.testing.assert_close(found, dict(model.state_dict()), rtol=1e-9, atol=1e-9)


def test_every_program_takes_a_file_of_format_1(tmp_path):
    model = f"--model {FORMAT_1}"
    run(tmp_path, "compare", f"{model} {LITTLE} --stages 3 --freeze stem --out both")
    weights = load_file(tmp_path / "both/online/model.safetensors")
    assert weights["stem.1.num_batches_tracked"] == 0 < weights["block.1.num_batches_tracked"]
    assert weights["stem.0.weight"].equal(load_file(FORMAT_1)["stem.0.weight"])
    init = "--init both/online/model.safetensors"
    assert "accuracy" in run(tmp_path, "eval", f"{model} {init} --test-samples 64")
    assert "block.0" in run(tmp_path, "balance", f"{model} --stages 2 --seconds 0.05")
    run(tmp_path, "speedup", f"{model} --seconds 0.05")


def test_a_model_of_tokens_can_be_timed(tmp_path):
    model = nn.Sequential(nn.Embedding(7, 4), nn.Linear(4, 7))
    millrace.export(model, torch.zeros(2, 5, dtype=torch.long), tmp_path / "net.millrace")
    assert "[32, 5]" in run(
        tmp_path, "speedup", "--model net.millrace --batch-size 32 --seconds 0.05"
    )


def first_node(**fields):
    return lambda graph: graph["layers"][0]["training"]["nodes"][-1].update(fields)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (first_node(op="aten::from_file", args={"filename": "secret"}), "not among the tensor"),
        (first_node(op="aten::_print", args={"s": "hello"}), "not among the tensor"),
        (first_node(op="aten::_reshape_alias"), "not among the tensor"),
        (first_node(op="c10d::barrier"), "not among the tensor"),
        (first_node(op="aten::save"), "no operator"),
        (first_node(op="aten::relu", args={"self": {"value": 99}}), "an earlier value"),
        (first_node(op="aten::relu", args={}), "lacks its argument"),
        (first_node(op="aten::to.dtype", args={"self": {"value": 0}, "dtype": 999}), "'dtype'"),
        (first_node(results=10**9), "more than"),
        (lambda graph: graph.update(format_version=2), "newer millrace"),
        (lambda graph: graph.update(layers=[{}] * 70_000), "over 65536"),
        (lambda graph: graph["layers"][0]["training"].update(tensors=["lost"]), "does not have"),
    ],
)
def test_a_bad_file_is_refused(exported, tmp_path, damage, message):
    with safetensors.safe_open(exported[1], "pt") as file:
        graph = json.loads(file.metadata()["millrace_graph"])
    damage(graph)
    save_file(
        load_file(exported[1]), tmp_path / "bad.millrace", {"millrace_graph": json.dumps(graph)}
    )
    assert message in run(tmp_path, "train", f"--model bad.millrace {LITTLE}", status=2)


def test_weights_alone_and_another_dtype_are_refused(exported, tmp_path):
    model, path = exported
    save_file(model.state_dict(), tmp_path / "model.safetensors")
    assert "no graph" in run(tmp_path, "train", "--model model.safetensors", status=2)
    assert "in that dtype" in run(tmp_path, "train", f"--model {path} --dtype float64", status=2)


def test_a_file_cannot_hold_a_python_layer(tmp_path):
    model = nn.Sequential(nn.Linear(2, 2), Calls(Reverse.apply))
    with pytest.raises(millrace.InvalidArgument, match=r"'1' .* custom backward"):
        millrace.export(model, torch.randn(2, 2), tmp_path / "net.millrace")
    assert not list(tmp_path.iterdir())


def test_the_gpu_checks_transformer_trains_on_the_cpu(tmp_path):
    scripts = Path(__file__).parents[2] / "tools/gpu-check"
    program = Path(os.environ["MILLRACE_BIN"], "millrace-train")
    subprocess.run([sys.executable, scripts / "export_decoder.py", tmp_path], check=True)
    subprocess.run(
        [sys.executable, scripts / "model_files.py", program, "cpu", tmp_path], check=True
    )
