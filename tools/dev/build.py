"""Configures and builds a build folder."""

import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from . import pypi, toolchain
from .shell import ROOT, DevError, capture, cores, output_of, say, status_of

DEFAULT_FOLDER = ROOT / "build"
# CMake reads these only when it configures a folder afresh.
CMAKE_ENVIRONMENT = ("CXX", "CXXFLAGS", "LDFLAGS", "CUDA_HOME", "CMAKE_PREFIX_PATH")


def configure(folder: Path, overrides: Mapping[str, str] | None = None) -> None:
    """Runs CMake unless the folder already has these settings. Ninja notices edited CMake files."""
    toolchain.require_compiler()
    settings = {
        "CMAKE_BUILD_TYPE": "Release",
        "CMAKE_CXX_COMPILER_LAUNCHER": ";".join(toolchain.compiler_launcher()),
        # The heavy arithmetic is libtorch's, so -O3 would only cost compile time.
        "CMAKE_CXX_FLAGS_RELEASE": "-O2 -DNDEBUG",
        "CMAKE_MAKE_PROGRAM": str(toolchain.ninja()),
        "LIBTORCH_ROOT": str(toolchain.libtorch()),
        "MILLRACE_BUILD_PYTHON": "ON" if toolchain.can_build_python_package() else "OFF",
        "MILLRACE_FETCH_DIR": str(toolchain.FETCHED),
        "MILLRACE_PYTHON": str(pypi.PYTHON),
        "MILLRACE_WARNINGS_AS_ERRORS": "ON",
        **(overrides or {}),
    }
    wanted = repr((settings, [os.environ.get(name) for name in CMAKE_ENVIRONMENT]))
    stamp = folder / "dev-settings.txt"
    if stamp.exists() and stamp.read_text() == wanted and (folder / "build.ninja").exists():
        return

    stamp.unlink(missing_ok=True)
    say(f"configuring {folder}")
    definitions = [f"-D{name}={value}" for name, value in settings.items()]
    result = capture(
        [toolchain.cmake(), "--fresh", "-G", "Ninja", "-S", ROOT, "-B", folder, *definitions]
    )
    if result.returncode:
        raise DevError(toolchain.cmake_error(result.stdout))
    for line in re.findall(r"^-- millrace: (.*)", result.stdout, re.MULTILINE):
        say(line)
    stamp.write_text(wanted)


def refresh_compile_commands(folder: Path) -> None:
    """Brings compile_commands.json up to date with the CMake files, and compiles nothing."""
    configure(folder)
    output_of([toolchain.ninja(), "-C", folder, "build.ninja"])


def build(
    folder: Path,
    targets: Sequence[str] = (),
    jobs: int | None = None,
    overrides: Mapping[str, str] | None = None,
    *,
    to_stderr: bool = False,
) -> None:
    """Builds the given targets, or all. `to_stderr` leaves standard output to what runs next."""
    configure(folder, overrides)
    ninja = [str(toolchain.ninja()), "-C", str(folder), f"-j{jobs or default_jobs()}"]
    if status_of([*ninja, *targets], to_stderr=to_stderr):
        raise DevError("the build failed")


def default_jobs() -> int:
    """One a core, as far as memory allows: compiling a library can take 3 GB."""
    if level := os.environ.get("CMAKE_BUILD_PARALLEL_LEVEL"):
        if not level.isdecimal() or int(level) < 1:
            raise DevError(f"CMAKE_BUILD_PARALLEL_LEVEL is '{level}', not a positive number")
        return int(level)
    memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    return max(1, min(cores(), memory // (3 * 2**30)))
