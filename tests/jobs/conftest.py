"""The SDKs run as programs, from the environment that ./dev test makes or else from this one."""

import os
import subprocess
import sys

import numpy as np
import pytest
from safetensors.numpy import save_file

from tools.dev import pypi


@pytest.fixture(scope="session")
def env(tmp_path_factory):
    """The programs are on PATH, as in the image. No GPU or cluster's configuration is in sight."""
    return {
        **{name: value for name, value in os.environ.items() if not name.startswith("FLYTE")},
        "PATH": os.pathsep.join([os.environ["MILLRACE_BIN"], os.environ["PATH"]]),
        "HOME": str(tmp_path_factory.mktemp("home")),
        "TMPDIR": str(tmp_path_factory.mktemp("tmp")),
        "CUDA_VISIBLE_DEVICES": "",
    }


@pytest.fixture(scope="session")
def sdk(env):
    """sdk(*distributions) skips unless they are installed, and gives a runner of their Python."""
    python = pypi.JOBS_VENV / "bin" / "python"
    if not python.exists():
        python = sys.executable

    def run(*arguments, cwd=None, check=True):
        command = [python, *arguments]
        result = subprocess.run(
            command, cwd=cwd, env=env, capture_output=True, text=True, check=False
        )
        assert not check or result.returncode == 0, result.stdout + result.stderr
        return result

    def require(*distributions):
        for name in distributions:
            probe = f"import importlib.metadata as m; m.version({name!r})"
            if run("-c", probe, check=False).returncode:
                pytest.skip(f"{name} is not installed; see docs/jobs.md")
        return run

    return require


@pytest.fixture(scope="session")
def data(tmp_path_factory):
    """128 training and 40 test images, dark or bright, in a folder that needs quoting."""
    folder = tmp_path_factory.mktemp("data") / "two classes"
    folder.mkdir()
    random = np.random.default_rng(0)
    for split, count in (("train", 128), ("test", 40)):
        targets = np.arange(count) % 2
        pixels = random.integers(0, 128, (count, 1, 8, 8)) + 127 * targets.reshape(-1, 1, 1, 1)
        tensors = {"inputs": pixels.astype(np.uint8), "targets": targets}
        save_file(tensors, folder / f"{split}.safetensors")
    return folder
