"""Uses millrace as another project would: installed and then moved, archived, or fetched."""

import json
import os
import re
import shutil
import subprocess
import tarfile
from pathlib import Path

import pytest

SOURCE = Path(__file__).resolve().parents[2]
BUILD = Path(os.environ["MILLRACE_BIN"]).parent
CMAKE = Path(os.environ["CMAKE_COMMAND"])
PROJECT = "cmake_minimum_required(VERSION 3.24)\nproject(consumer CXX)\n"
PROGRAM = "add_executable(app main.cpp)\ntarget_link_libraries(app PRIVATE millrace::millrace)\n"


def run(*command, cwd):
    result = subprocess.run(command, cwd=cwd, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stdout + result.stderr


def configure_command(*definitions):
    make = f"-DCMAKE_MAKE_PROGRAM={os.environ['CMAKE_MAKE_PROGRAM']}"
    return [
        CMAKE,
        "-S",
        ".",
        "-B",
        "build",
        make,
        "-DCMAKE_EXPORT_COMPILE_COMMANDS=1",
        *definitions,
    ]


def compile_commands(project):
    entries = json.loads((project / "build/compile_commands.json").read_text())
    return {Path(entry["file"]): entry["command"] for entry in entries}


def build_and_run(project, prefix, program):
    run(*configure_command(f"-DCMAKE_PREFIX_PATH={prefix}"), cwd=project)
    run(CMAKE, "--build", "build", cwd=project)
    run(project / "build" / program, cwd=project)


@pytest.fixture(scope="module")
def prefix(tmp_path_factory):
    folder = tmp_path_factory.mktemp("package")
    run(CMAKE, "--install", BUILD, "--prefix", folder / "installed", cwd=folder)
    return (folder / "installed").rename(folder / "moved elsewhere")


def test_custom_model_builds_outside_the_source_tree(prefix, tmp_path):
    project = shutil.copytree(SOURCE / "examples/custom_model", tmp_path / "custom_model")
    build_and_run(project, prefix, "custom_model")


NVRTC_PROGRAM = """
#include <dlfcn.h>
#include <millrace/system.h>

int main() {
  const std::string cuda = millrace::system_info().cuda;
  if (cuda.empty()) return 77;
  void* library = dlopen(("libnvrtc.so." + cuda.substr(0, cuda.find('.'))).c_str(), RTLD_NOW);
  const auto nvrtc = [&](const char* name) {
    return reinterpret_cast<int (*)(...)>(dlsym(library, name));
  };
  void* program = nullptr;
  nvrtc("nvrtcCreateProgram")(&program, "__global__ void k() {}", "k.cu", 0, nullptr, nullptr);
  return nvrtc("nvrtcCompileProgram")(program, 0, nullptr);
}
"""


def test_nvrtc_compiles_without_a_toolkit(prefix, tmp_path):
    (tmp_path / "main.cpp").write_text(NVRTC_PROGRAM)
    (tmp_path / "CMakeLists.txt").write_text(f"{PROJECT}find_package(millrace REQUIRED)\n{PROGRAM}")
    run(*configure_command(f"-DCMAKE_PREFIX_PATH={prefix}"), cwd=tmp_path)
    run(CMAKE, "--build", "build", cwd=tmp_path)
    app = tmp_path / "build/app"
    loader = re.search(rb"/[\w/-]+/ld-linux[\w.-]+", app.read_bytes())[0].decode()
    # Without its cache and the library path, the loader cannot find a toolkit that is installed.
    result = subprocess.run([loader, "--inhibit-cache", app], env={}, check=False)
    if result.returncode == 77:
        pytest.skip("this build has no CUDA")
    assert result.returncode == 0


def test_readme_example_runs(prefix, tmp_path):
    example = re.search(r"^```cpp\n(.*?)^```", (SOURCE / "README.md").read_text(), re.M | re.S)
    assert example, "README.md has no cpp block"
    (tmp_path / "main.cpp").write_text(example[1])
    (tmp_path / "CMakeLists.txt").write_text(f"{PROJECT}find_package(millrace REQUIRED)\n{PROGRAM}")
    build_and_run(tmp_path, prefix, "app")


@pytest.mark.parametrize("program", ["millrace-train", "millrace-compare"])
def test_installed_program_trains_from_any_folder(prefix, tmp_path, program):
    flags = ["--stages", "2", "--steps", "8", "--test-samples", "64", "--out", "run"]
    run(prefix / "bin" / program, *flags, cwd=tmp_path)
    assert json.loads((tmp_path / "run/summary.json").read_text())


def test_installed_program_takes_a_recipe_and_images_of_any_format(prefix, tmp_path):
    for name in ("a/1", "a/2", "b/1", "b/2"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / f"{name}.pgm").write_bytes(b"P5 8 8 255\n" + bytes(range(64)))
    recipe = prefix / "share/millrace/recipes/mnist-small.yaml"
    flags = ["--config", recipe, "--dataset", "folder", "--data", ".", "--steps", "1"]
    run(prefix / "bin/millrace-train", *flags, "--out", "run", cwd=tmp_path)
    assert json.loads((tmp_path / "run/summary.json").read_text())["test_samples"] == 2


def test_package_does_not_ask_for_private_dependencies(prefix):
    files = [*prefix.rglob("*.cmake"), *prefix.rglob("*.h")]
    assert files
    for file in files:
        assert not re.search(r"fmt::|<fmt/|nlohmann|CLI11|ZLIB|yaml", file.read_text()), file


def test_another_libtorch_version_is_refused(prefix, tmp_path):
    other = tmp_path / "libtorch"
    for name in (
        "lib/libtorch_cpu.so",
        "include/ATen/ATen.h",
        "include/torch/headeronly/version.h",
    ):
        (other / name).parent.mkdir(parents=True)
        (other / name).write_text("#define TORCH_VERSION_MAJOR 9\n")
    (tmp_path / "CMakeLists.txt").write_text(f"{PROJECT}find_package(millrace REQUIRED)\n")
    command = configure_command(f"-DCMAKE_PREFIX_PATH={prefix}", f"-DLIBTORCH_ROOT={other}")
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
    assert result.returncode != 0
    assert "holds 9. Pass -DLIBTORCH_ROOT" in " ".join(result.stderr.split())


def test_archive_holds_what_is_installed(prefix, tmp_path):
    config = BUILD / "CPackConfig.cmake"
    run(CMAKE.with_name("cpack"), "--config", config, "-B", tmp_path, cwd=tmp_path)
    (archive,) = tmp_path.glob("millrace-*.tar.gz")
    with tarfile.open(archive) as tar:
        archived = {member.name.partition("/")[2] for member in tar if not member.isdir()}
    assert archived == {str(f.relative_to(prefix)) for f in prefix.rglob("*") if f.is_file()}


def test_fetch_content_adds_the_library_alone(tmp_path):
    """Stops at the compile commands: building would compile the whole library a second time."""
    (tmp_path / "main.cpp").touch()
    (tmp_path / "CMakeLists.txt").write_text(
        f"{PROJECT}include(FetchContent)\n"
        f'FetchContent_Declare(millrace SOURCE_DIR "{SOURCE}")\n'
        f"FetchContent_MakeAvailable(millrace)\n{PROGRAM}"
    )
    command = configure_command(
        f"-DLIBTORCH_ROOT={os.environ['MILLRACE_TORCH_ROOT']}",
        f"-DMILLRACE_FETCH_DIR={os.environ['MILLRACE_FETCH_DIR']}",
        "-DMILLRACE_UNITY=OFF",  # So that the commands name the sources.
    )
    run(*command, cwd=tmp_path)

    commands = compile_commands(tmp_path)
    consumer = commands.pop(tmp_path / "main.cpp")
    assert str(SOURCE / "include") in consumer
    assert not re.search(r" -W|FMT_|nlohmann", consumer)
    assert {file.relative_to(SOURCE).parts[0] for file in commands} == {"runtime", "partition"}
    assert not any("-Werror" in command for command in commands.values())
