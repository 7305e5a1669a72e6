"""What can be checked of the image without building it."""

import os
import re
import shlex
import shutil
import subprocess

from tools.dev import pypi
from tools.dev.shell import ROOT

DOCKERFILE = ROOT / "examples/docker/Dockerfile"


def commands(*prefix):
    """The commands of the RUN instructions that start with these words."""
    text = DOCKERFILE.read_text().replace("\\\n", " ")
    lines = re.findall(r"^RUN (.*)", text, re.M)
    found = [shlex.split(command) for line in lines for command in line.split("&&")]
    return [words for words in found if tuple(words[: len(prefix)]) == prefix]


def test_the_pins_are_those_that_the_project_is_tested_with():
    arguments = {word for words in commands("pip", "install") for word in words[2:]}
    assert arguments - {"--no-cache-dir"} == {pypi.TORCH, pypi.CUDA_HEADERS, pypi.FLYTEKIT}


def test_the_build_context_configures_and_installs_the_programs(tmp_path):
    lines = DOCKERFILE.with_name("Dockerfile.dockerignore").read_text().splitlines()
    everything, *exceptions = (line for line in lines if not line.startswith("#"))
    assert everything == "*"
    for exception in exceptions:
        name = re.fullmatch(r"!([\w.]+)", exception)[1]
        copy = shutil.copytree if (ROOT / name).is_dir() else shutil.copy
        copy(ROOT / name, tmp_path / name)

    (configure,) = commands("cmake", "-S")
    # The generator and the libraries are this build's, which may have no Ninja or CUDA.
    generator = configure.index("-G")
    del configure[generator : generator + 2]
    configure.remove("-DMILLRACE_CUDA=ON")
    local = {
        "CMAKE_MAKE_PROGRAM": os.environ["CMAKE_MAKE_PROGRAM"],
        "LIBTORCH_ROOT": os.environ["MILLRACE_TORCH_ROOT"],
        "MILLRACE_FETCH_DIR": os.environ["MILLRACE_FETCH_DIR"],
    }
    command = [os.environ["CMAKE_COMMAND"], *configure[1:]]
    command += [f"-D{name}={value}" for name, value in local.items()]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stdout + result.stderr
    assert "variables were not used" not in result.stderr

    rules = "".join(file.read_text() for file in tmp_path.glob("build/**/cmake_install.cmake"))
    for program in ("millrace-train", "millrace-eval"):
        assert f"${{CMAKE_INSTALL_PREFIX}}/bin/{program}" in rules
    # CMake misses a file that only an install rule names until the very end.
    for source in re.findall(rf'"({re.escape(str(tmp_path))}/(?!build/)[^"]+)"', rules):
        assert (tmp_path / source).exists()
