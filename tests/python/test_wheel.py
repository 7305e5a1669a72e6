"""The wheel, in an environment of its own that only borrows torch."""

import os
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
TRAINS = """
import millrace, torch
net = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.ReLU(), torch.nn.Linear(8, 1))
batch = torch.randn(8, 4), torch.randn(8, 1)
with millrace.Pipeline(net, batch, loss=torch.nn.MSELoss(), stages=2, devices="cpu") as pipeline:
    pipeline.push(*batch)
    print(pipeline.pop().outcome, millrace.__file__)
"""


def run(*command, cwd, **variables):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    return subprocess.run(
        command, cwd=cwd, env=environment | variables, capture_output=True, text=True
    )


@pytest.fixture(scope="module")
def environment(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    # With the same flags and beside the tests' own build, it finds all in the compiler's cache.
    build = Path(os.environ["MILLRACE_BIN"]).parent
    settings = {
        "build-dir": f"{build}-wheel",
        "cmake.define.MILLRACE_FETCH_DIR": os.environ["MILLRACE_FETCH_DIR"],
        "cmake.define.MILLRACE_WARNINGS_AS_ERRORS": os.environ["MILLRACE_WARNINGS_AS_ERRORS"],
    }
    flags = [f"-C{name}={value}" for name, value in settings.items()]
    pip = [sys.executable, "-m", "pip"]
    launcher = os.environ["MILLRACE_COMPILER_LAUNCHER"].replace(" ", ";")
    built = run(
        *pip,
        *("wheel", "--no-deps", "--no-build-isolation", *flags, ROOT),
        cwd=folder,
        CMAKE_CXX_COMPILER_LAUNCHER=launcher,
        CXX=os.environ["MILLRACE_CXX"],
    )
    assert built.returncode == 0, built.stdout + built.stderr

    venv = folder / "venv"
    run(sys.executable, "-m", "venv", "--without-pip", venv, cwd=folder).check_returncode()
    (packages,) = venv.glob("lib/*/site-packages")
    for package in Path(sysconfig.get_path("platlib")).iterdir():
        (packages / package.name).symlink_to(package)
    (wheel,) = folder.glob("*.whl")
    installed = run(venv / "bin/python", "-m", "pip", "install", "--no-index", wheel, cwd=folder)
    assert installed.returncode == 0, installed.stderr
    return venv


def test_it_trains_outside_the_checkout(environment, tmp_path):
    done = run(environment / "bin/python", "-c", TRAINS, cwd=tmp_path)
    assert done.stdout.startswith(f"trained {environment}"), done.stderr


def test_it_brings_the_five_programs(environment, tmp_path):
    for name in ("train", "compare", "eval", "balance", "speedup"):
        done = run(environment / f"bin/millrace-{name}", "--help", cwd=tmp_path)
        assert f"millrace-{name}" in done.stdout, done.stderr
    flags = ["--samples", "64", "--test-samples", "8", "--devices", "cpu"]
    run(environment / "bin/millrace-train", *flags, cwd=tmp_path).check_returncode()


def test_another_torch_is_refused_at_import(environment, tmp_path):
    code = "import torch; torch.__version__ = '2.4.0'; import millrace"
    assert (
        "but torch 2.4.0 is installed"
        in run(environment / "bin/python", "-c", code, cwd=tmp_path).stderr
    )
