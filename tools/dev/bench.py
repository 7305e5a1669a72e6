"""./dev bench peers: runs bench/peers in a Python that has what it needs."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

from . import pypi, toolchain
from .shell import ROOT, become, say


def python_of_peers() -> Path:
    pypi.install(pypi.TORCH, "numpy")
    if not toolchain.libtorch().samefile(pypi.site_packages() / "torch"):
        say(f"millrace uses {toolchain.libtorch()}, but its peers the {pypi.TORCH} of {pypi.VENV}")
    # torch.compile's cache depends on torch's path, so a link to the same folder would miss it.
    return pypi.VENV.resolve() / pypi.PYTHON.relative_to(pypi.VENV)


def compare_with_peers(folder: Path, speedup_program: Path, flags: Sequence[str]) -> NoReturn:
    python = python_of_peers()
    pypi.install(*pypi.TEST_PACKAGES)
    if any(flag.partition("=")[0] == "--plot" for flag in flags):
        pypi.install("matplotlib")
    os.environ["PYTHONPATH"] = str(ROOT)
    places: list[str | Path] = ["--program", speedup_program, "--cache", folder / "peers"]
    become([python, "-m", "bench.peers", *places, *flags])
