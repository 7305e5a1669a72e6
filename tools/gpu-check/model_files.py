"""usage: model_files.py MILLRACE_TRAIN DEVICE [FOLDER]

Trains a TorchScript file, or the exported transformer in FOLDER, on the device with and without
graphs. Fails unless the weights agree with the CPU's.
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

from two_processes import agree, replayed_graphs

FLAGS = (
    "--stages 2 --balance equal --dtype float64 --optimizer sgd --lr 0.05 --batch-size 16"
    " --samples 64 --test-samples 64 --epochs 4"
)


def script_a_network(path: Path) -> Path:
    import torch
    from torch import nn

    torch.manual_seed(0)
    layers = [nn.Conv2d(3, 4, 3, stride=2), nn.GroupNorm(2, 4), nn.GELU(), nn.Flatten()]
    torch.jit.script(nn.Sequential(*layers, nn.Linear(900, 10))).save(path)
    return path


def check(folder: Path, program: str, device: str, exported: str = "") -> bool:
    model: list[str | Path] = (
        ["--model", Path(exported, "decoder.millrace"), "--data", exported]
        if exported
        else ["--model", script_a_network(folder / "net.pt")]
    )

    def train(name: str, flags: str) -> Path:
        command = [program, *f"{FLAGS} {flags}".split(), *model, "--out", folder / name]
        subprocess.run(command, check=True)
        return folder / name / "model.safetensors"

    expected = train("cpu", "--devices cpu")
    for graphs in ("off", "on"):
        if not agree(train(graphs, f"--devices {device} --cuda-graphs {graphs}"), expected):
            return False
    return device == "cpu" or replayed_graphs(json.loads((folder / "on/summary.json").read_text()))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        sys.exit(not check(Path(scratch), *sys.argv[1:]))
