"""usage: torchscript.py MILLRACE_TRAIN DEVICE

Trains a TorchScript file on the device, with and without graphs, and fails unless the weights
agree with the CPU's.
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
from torch import nn
from two_processes import agree, replayed_graphs

FLAGS = (
    "--stages 2 --balance equal --dtype float64 --optimizer sgd --lr 0.05 --batch-size 16"
    " --samples 160 --test-samples 64 --epochs 2"
)


def check(program: str, device: str, folder: Path) -> bool:
    torch.manual_seed(0)
    layers = [nn.Conv2d(3, 4, 3, stride=2), nn.GroupNorm(2, 4), nn.GELU(), nn.Flatten()]
    torch.jit.script(nn.Sequential(*layers, nn.Linear(900, 10))).save(folder / "net.pt")

    def train(name: str, flags: str) -> Path:
        places: list[str | Path] = ["--model", folder / "net.pt", "--out", folder / name]
        subprocess.run([program, *f"{FLAGS} {flags}".split(), *places], check=True)
        return folder / name / "model.safetensors"

    expected = train("cpu", "--devices cpu")
    for graphs in ("off", "on"):
        if not agree(train(graphs, f"--devices {device} --cuda-graphs {graphs}"), expected):
            return False
    return device == "cpu" or replayed_graphs(json.loads((folder / "on/summary.json").read_text()))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        sys.exit(not check(sys.argv[1], sys.argv[2], Path(scratch)))
