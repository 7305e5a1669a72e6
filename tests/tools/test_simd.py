"""Code for wide vectors must not be what the linker picks for the rest of the program."""

import os
import subprocess
from pathlib import Path

import pytest


def test_the_microkernels_define_no_function_outside_their_namespace():
    if "MILLRACE_BIN" not in os.environ:
        pytest.skip("needs a build")
    kernels = Path(os.environ["MILLRACE_BIN"]).parent / "runtime/kernels"
    objects = sorted(kernels.glob("CMakeFiles/millrace_simd_*.dir/simd/table.cpp.o"))
    if not objects:
        pytest.skip("there are no kernels for this processor")
    for file in objects:
        target = file.parts[-3].removeprefix("millrace_simd_").removesuffix(".dir")
        listing = subprocess.run(
            ["nm", "--defined-only", "--extern-only", "--demangle", file],
            capture_output=True,
            text=True,
            check=True,
        ).stdout.splitlines()
        assert listing
        assert not [line for line in listing if f"kernels::{target}::" not in line]
