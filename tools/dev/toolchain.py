"""Finds the compiler, the build tools and libtorch, and gets those that are missing."""

import functools
import os
import re
import shlex
import shutil
import sys
import sysconfig
from pathlib import Path

from . import pypi
from .shell import DEPS, ROOT, DevError, capture, output_of, say

FETCHED = DEPS / "conda"
OLDEST_CMAKE = (3, 24)
OLDEST_LIBTORCH = (2, 10)


def _version_in(text: str) -> tuple[int, ...]:
    match = re.search(r"(\d+)\.(\d+)", text)
    return tuple(map(int, match.groups())) if match else ()


def require_compiler() -> None:
    if named := os.environ.get("CXX", "").strip():
        if not shutil.which(shlex.split(named)[0]):
            raise DevError(f"CXX is {named}, which is not a program. Correct it or unset it.")
    elif not any(map(shutil.which, ("c++", "g++", "clang++"))):
        raise DevError(
            "no C++ compiler was found. Install GCC 12 or later (Debian and Ubuntu: "
            "`sudo apt-get install g++`), or set CXX."
        )


@functools.cache
def cmake() -> Path:
    system = shutil.which("cmake")
    if system and _version_in(capture([system, "--version"]).stdout) >= OLDEST_CMAKE:
        return Path(system).resolve()
    return pypi.tool("cmake")


def ctest() -> Path:
    return cmake().with_name("ctest")


def ninja() -> Path:
    system = shutil.which("ninja")
    return Path(system) if system else pypi.tool("ninja")


def compiler_launcher() -> list[str]:
    """ccache, set up so that other build folders and other clones hit the same entries."""
    try:
        ccache = shutil.which("ccache") or _fetch("ccache") / "bin" / "ccache"
        output_of([ccache, "--version"])
    except (DevError, OSError) as error:
        say(f"building without ccache: {error}")
        return []
    return [
        "env",
        f"CCACHE_BASEDIR={ROOT}",
        # Hashes the headers that the compiler reports, which saves preprocessing a file twice.
        "CCACHE_DEPEND=1",
        # A new clone's headers are all new. Their contents still count.
        "CCACHE_SLOPPINESS=include_file_ctime,include_file_mtime",
        str(ccache),
    ]


@functools.cache
def libtorch() -> Path:
    """The user's libtorch, or else that of the official wheel."""
    found = run_script("PrintLibtorch.cmake", MILLRACE_PYTHON=sys.executable)
    version, _, root = found.partition(" ")
    if root and (_version_in(version) >= OLDEST_LIBTORCH or os.environ.get("LIBTORCH_ROOT")):
        return Path(root)
    if root:
        say(f"not using libtorch {version} in {root}, which is too old")
    pypi.install(pypi.TORCH, pypi.CUDA_HEADERS)
    return pypi.site_packages() / "torch"


def can_build_python_package() -> bool:
    """It must be built against the torch that the tests import, and needs Python's headers."""
    has_headers = (Path(sysconfig.get_path("include")) / "Python.h").exists()
    return has_headers and libtorch().resolve().is_relative_to(pypi.VENV.resolve())


def libtorch_version() -> str:
    return run_script("PrintLibtorch.cmake", LIBTORCH_ROOT=str(libtorch())).partition(" ")[0]


def _fetch(package: str) -> Path:
    return Path(run_script("Fetch.cmake", PACKAGE=package, MILLRACE_FETCH_DIR=str(FETCHED)))


def run_script(name: str, **variables: str) -> str:
    """Runs a script from cmake/ and returns the last line that it printed."""
    definitions = [f"-D{variable}={value}" for variable, value in variables.items()]
    result = capture([cmake(), *definitions, "-P", ROOT / "cmake" / name])
    if result.returncode:
        raise DevError(cmake_error(result.stdout))
    return result.stdout.strip().rpartition("\n")[2]


def cmake_error(output: str) -> str:
    """The text of CMake's first message(FATAL_ERROR), or else all of its output."""
    match = re.search(r"CMake Error at .*\(message\):\n((?:  .*\n)+)", output)
    return " ".join(match[1].split()) if match else output.strip()
