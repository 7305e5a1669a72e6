"""Dependencies point down only. CMake checks what is linked; a header needs no link, though."""

import os
import re
import subprocess

import pytest

from tools.dev.shell import ROOT
from tools.dev.tidy import INCLUDE

MODULE = ROOT / "cmake/Layers.cmake"
LAYERS = ["include", *re.search(r"set\(MILLRACE_LAYERS (.*)\)", MODULE.read_text())[1].split()]

# The folders inside a layer, from the bottom up. "" stands for the layer's own files. A subfolder
# counts as the folder that it is in.
FOLDERS = {
    "runtime": [
        "util",
        "schedule",
        "device",
        "comm",
        "model",
        "kernels",
        "compile",
        "stage",
        "engine",
    ],
    "partition": ["solve", "measure", ""],
    "experiments": ["", "cli", "data", "results", "training", "programs"],
}
BEHIND_THE_PUBLIC_API = ("runtime/stage/", "runtime/engine/", "partition/")


def height_of(path):
    """Raises ValueError for a folder that is not listed."""
    layer, *folders, _ = path.split("/")
    inner = FOLDERS[layer].index(folders[0] if folders else "") if layer in FOLDERS else 0
    return LAYERS.index(layer), inner


def includes_in(*layers):
    """Each of their files, with each file of the project that it includes."""
    return [
        (str(file.relative_to(ROOT)), name)
        for layer in layers
        for file in (ROOT / layer).rglob("*")
        if file.suffix in (".cpp", ".h")
        for name in INCLUDE.findall(file.read_text())
        if name.partition("/")[0] in LAYERS
    ]


def test_no_file_includes_a_higher_folder():
    includes = includes_in(*LAYERS)
    assert ("runtime/engine/chunk.h", "runtime/stage/executor.h") in includes
    assert not [(file, name) for file, name in includes if height_of(name) > height_of(file)]


def test_the_programs_reach_the_engine_and_the_planner_only_through_the_public_api():
    includes = includes_in("experiments", "python", "examples")
    assert includes
    assert not [(file, name) for file, name in includes if name.startswith(BEHIND_THE_PUBLIC_API)]


@pytest.mark.parametrize(
    ("user", "used", "allowed"), [("models", "runtime", True), ("runtime", "models", False)]
)
def test_cmake_refuses_an_upward_link(tmp_path, user, used, allowed):
    for layer in (user, used):
        (tmp_path / layer).mkdir()
        (tmp_path / layer / "CMakeLists.txt").write_text(
            f"add_library({layer} INTERFACE)\nmillrace_assign_layer({layer})\n"
        )
    (tmp_path / "CMakeLists.txt").write_text(
        f"""cmake_minimum_required(VERSION 3.24)
        project(layers NONE)
        include("{MODULE}")
        add_library(millrace INTERFACE)
        add_subdirectory({user})
        add_subdirectory({used})
        set_property(TARGET {user} PROPERTY LINK_LIBRARIES {used})
        millrace_check_layers()
        """
    )
    make = f"-DCMAKE_MAKE_PROGRAM={os.environ['CMAKE_MAKE_PROGRAM']}"
    command = [os.environ["CMAKE_COMMAND"], "-S", tmp_path, "-B", tmp_path / "build", make]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert (result.returncode == 0) == allowed, result.stderr
    assert ("may not depend on" in result.stderr) != allowed
