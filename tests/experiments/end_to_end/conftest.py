"""Fixtures that run the built programs, each in an empty folder."""

import csv
import json
import os
import shlex
import subprocess
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest


@dataclass
class Run:
    """A program that has ended, and its --out folder."""

    stdout: str
    stderr: str
    out: Path

    def summary(self):
        def refuse(constant):
            raise AssertionError(f"{constant} is not JSON")

        return json.loads((self.out / "summary.json").read_text(), parse_constant=refuse)

    def metrics(self):
        with (self.out / "metrics.csv").open() as file:
            rows = list(csv.DictReader(file))
        return [{key: float(cell) if cell else None for key, cell in row.items()} for row in rows]

    def weights(self, subfolder=""):
        return self.out / subfolder / "model.safetensors"


@dataclass
class Program:
    """Runs on the CPU and on little data, unless later flags say otherwise."""

    name: str
    folder: Path
    usual: str = "--devices cpu --samples 96 --test-samples 120"

    def command(self, flags):
        binary = Path(os.environ["MILLRACE_BIN"]).resolve() / self.name
        return [binary, *shlex.split(f"{self.usual} {flags}")]

    def start(self, flags, **options):
        return subprocess.Popen(self.command(f"--out out {flags}"), cwd=self.folder, **options)

    def __call__(self, flags="", *, out="out", status=0):
        done = subprocess.run(
            self.command(f"--out {out} {flags}" if out else flags),
            cwd=self.folder,
            capture_output=True,
            text=True,
            timeout=300,
        )
        assert done.returncode == status, done.stderr
        return Run(done.stdout, done.stderr, self.folder / out)


@pytest.fixture
def train(tmp_path):
    return Program("millrace-train", tmp_path)


@pytest.fixture
def compare(tmp_path):
    return Program("millrace-compare", tmp_path)


@pytest.fixture
def evaluate(tmp_path):
    return Program("millrace-eval", tmp_path, "--devices cpu --test-samples 120")


@pytest.fixture
def balance(tmp_path):
    return Program("millrace-balance", tmp_path, "--devices cpu")


@pytest.fixture
def speedup(tmp_path):
    return Program("millrace-speedup", tmp_path, "--devices cpu --seconds 0.05")


@pytest.fixture
def records(tmp_path):
    """Puts the start of CIFAR-10's files, with random content, into the folder `data`."""
    random = np.random.default_rng(0)
    (tmp_path / "data").mkdir()
    splits = {}
    for split, name in [("train", "data_batch_1.bin"), ("test", "test_batch.bin")]:
        splits[split] = random.integers(0, 256, (120, 3073), dtype=np.uint8)
        splits[split][:, 0] %= 10
        splits[split].tofile(tmp_path / "data" / name)
    return splits


@pytest.fixture
def train_on_all(tmp_path):
    return Program("millrace-train", tmp_path, "--devices cpu")


@pytest.fixture
def evaluate_all(tmp_path):
    return Program("millrace-eval", tmp_path, "--devices cpu")


@pytest.fixture
def real_data():
    if not os.environ.get("MILLRACE_DATA"):
        pytest.skip("MILLRACE_DATA does not name a folder with CIFAR-10")
    return shlex.quote(str(Path(os.environ["MILLRACE_DATA"]).resolve()))
