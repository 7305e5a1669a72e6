"""./dev fuzz: the file readers under libFuzzer, AddressSanitizer and UBSan."""

import shutil
from collections.abc import Sequence
from pathlib import Path

from . import build, sanitize
from .shell import ROOT, DevError, say

PROGRAM = "fuzz_readers"
READERS = ("pickle", "cifar", "idx", "tar", "image", "safetensors", "graph")
DEFAULT_FLAGS = ("-max_total_time=30", "-max_len=8192", "-timeout=5", "-malloc_limit_mb=256")


def fuzz(reader: str | None, folder: Path | None, jobs: int | None, flags: Sequence[str]) -> int:
    compiler = shutil.which("clang++")
    if not compiler:
        raise DevError("libFuzzer needs Clang (`sudo apt-get install clang libclang-rt-dev`)")
    folder = folder or ROOT / "build-fuzz"
    overrides = {
        "CMAKE_CXX_COMPILER": compiler,
        "CMAKE_CXX_FLAGS_RELEASE": "-O1 -g1",
        "MILLRACE_SANITIZE": "address,undefined,fuzzer-no-link",
        "MILLRACE_WARNINGS_AS_ERRORS": "OFF",
    }
    build.build(folder, [PROGRAM], jobs, overrides)
    for name in [reader] if reader else READERS:
        corpus = folder / "corpus" / name
        corpus.mkdir(parents=True, exist_ok=True)
        command: list[str | Path] = [
            folder / "bin" / PROGRAM,
            f"--{name}",
            corpus,
            f"-artifact_prefix={corpus}/",
        ]
        if sanitize.run_sanitized([*command, *DEFAULT_FLAGS, *flags]):
            say(f"fuzzing {name}: FAILED. The input stays in {corpus}, so the next run repeats it.")
            return 1
        say(f"fuzzing {name}: clean")
    return 0
