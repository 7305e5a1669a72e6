"""./dev sanitize: the runtime's tests under the compiler's sanitizers."""

import os
import shutil
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from . import build
from .shell import ROOT, DevError, capture, say, status_of

TESTS = "millrace-runtime-tests"
SANITIZERS = {"thread": "thread", "address": "address,undefined"}
# These suites start no thread. ThreadSanitizer leaves them out.
WITHOUT_THREADS = ("Checker.*", "Cut.*", "Launch.*", "Plan.*", "Placement.*", "Simulator.*")
RUNTIME_OPTIONS = {
    # The CUDA driver maps memory into the shadow gap.
    "ASAN_OPTIONS": "protect_shadow_gap=0:detect_stack_use_after_return=1",
    # libtorch is not instrumented, so its atomics are invisible and its calls would look racy.
    "TSAN_OPTIONS": "ignore_noninstrumented_modules=1:second_deadlock_stack=1",
    "UBSAN_OPTIONS": "print_stacktrace=1",
}


def sanitize(kind: str | None, folder: Path | None, jobs: int | None, flags: Sequence[str]) -> int:
    if folder and not kind:
        raise DevError("--dir needs `thread` or `address`: each has a build folder of its own")
    statuses = [
        _run(name, folder or ROOT / f"build-{name}", jobs, flags)
        for name in ([kind] if kind else SANITIZERS)
    ]
    return 1 if any(statuses) else 0


def _run(kind: str, folder: Path, jobs: int | None, flags: Sequence[str]) -> int:
    overrides = {
        "CMAKE_CXX_FLAGS_RELEASE": "-Og -g1",
        # No test here uses a GPU.
        "MILLRACE_CUDA": "OFF",
        "MILLRACE_SANITIZE": SANITIZERS[kind],
        # Instrumented code draws false warnings from GCC.
        "MILLRACE_WARNINGS_AS_ERRORS": "OFF",
    }
    build.build(folder, [TESTS], jobs, overrides)
    command: list[str | Path] = [folder / "bin" / TESTS]
    if kind == "thread":
        command.append(f"--gtest_filter=-{':'.join(WITHOUT_THREADS)}")
    # The user's flags come last, so they win.
    shards = 1 if flags else jobs or build.default_jobs()
    with ThreadPoolExecutor(shards) as pool:
        status = max(
            pool.map(lambda index: _run_shard([*command, *flags], index, shards), range(shards))
        )
    say(f"-fsanitize={SANITIZERS[kind]}: {f'FAILED, exit status {status}' if status else 'clean'}")
    return status


def _run_shard(command: Sequence[str | Path], index: int, shards: int) -> int:
    if shards == 1:
        return run_sanitized(command)
    shard = {"GTEST_TOTAL_SHARDS": str(shards), "GTEST_SHARD_INDEX": str(index)}
    return run_sanitized(command, shard)


def run_sanitized(command: Sequence[str | Path], variables: Mapping[str, str] | None = None) -> int:
    # The user's own options come last, so they win.
    env = {name: f"{ours}:{os.environ.get(name, '')}" for name, ours in RUNTIME_OPTIONS.items()}
    return status_of([*_fixed_addresses(), *command], env=env | dict(variables or {}))


def _fixed_addresses() -> list[str]:
    """Sanitizers before GCC 14 crash at start-up under newer kernels' address randomisation."""
    prefix = ["setarch", "--addr-no-randomize"]
    allowed = shutil.which("setarch") and capture([*prefix, "true"]).returncode == 0
    return prefix if allowed else []
