"""./dev gpu-check: runs tools/gpu-check/check.py here, or packs it for another host."""

import os
import re
import shutil
import tarfile
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

from . import bench, build, toolchain
from .shell import ROOT, DevError, become, output_of, say

SCRIPTS = ROOT / "tools" / "gpu-check"
PROGRAMS = ("millrace-gpu-tests", "millrace-train", "millrace-compare", "millrace-speedup")
SIZE_LIMIT = 60_000_000

CIFAR_FOLDER = "cifar-10-batches-bin"
RECORD_BYTES = 3073
# As much as fits beside the programs.
RECORDS = {"data_batch_1.bin": 8000, "test_batch.bin": 2000}

# The other host brings its own C and C++ runtimes and its own driver.
HOST_LIBRARIES = re.compile(r"lib(c|m|dl|rt|pthread|util|gcc_s|stdc\+\+|cuda)\.so")


def run(folder: Path, jobs: int | None, steps: Sequence[str]) -> NoReturn:
    build.build(folder, PROGRAMS, jobs)
    _export_decoder(folder, jobs, folder / "exported")
    become([bench.python_of_peers(), SCRIPTS / "check.py", folder / "bin", ROOT, *steps])


def pack(folder: Path, jobs: int | None, archive: Path) -> None:
    if archive.is_dir() or not archive.parent.is_dir():
        raise DevError(f"cannot write {archive}: --pack takes a file in a folder that exists")
    with tempfile.TemporaryDirectory(dir=archive.parent) as scratch:
        contents = Path(scratch, "millrace-gpu-check")
        contents.mkdir()
        if data := os.environ.get("MILLRACE_DATA"):
            slice_cifar(Path(data), contents / "data" / CIFAR_FOLDER)
        else:
            say("MILLRACE_DATA is not set, so the packed check will train on the built-in data")
        build.build(folder, PROGRAMS, jobs)
        _export_decoder(folder, jobs, contents / "exported")
        for name in PROGRAMS:
            _add_program(folder / "bin" / name, contents)
        for script in (SCRIPTS / "run", *SCRIPTS.glob("*.py")):
            shutil.copy(script, contents)
        shutil.copytree(
            ROOT / "bench" / "peers",
            contents / "bench" / "peers",
            ignore=shutil.ignore_patterns("__pycache__"),
        )
        (contents / "torch-version").write_text(toolchain.libtorch_version() + "\n")

        packed = Path(scratch, "packed.tar.gz")
        with tarfile.open(packed, "w:gz", compresslevel=6) as tar:
            tar.add(contents, contents.name)
        size = packed.stat().st_size
        if size > SIZE_LIMIT:
            raise DevError(f"the archive is {size / 1e6:.0f} MB, over {SIZE_LIMIT / 1e6:.0f} MB")
        packed.replace(archive)
    say(f"wrote {archive} ({size / 1e6:.0f} MB). On the other host:")
    say(f"  tar xf {archive.name} && {contents.name}/run")


def _export_decoder(folder: Path, jobs: int | None, destination: Path) -> None:
    if toolchain.can_build_python_package():
        build.build(folder, ["millrace_python"], jobs)
        script = [bench.python_of_peers(), SCRIPTS / "export_decoder.py", destination]
        output_of(["env", f"PYTHONPATH={folder / 'python'}", *script])


def slice_cifar(data: Path, destination: Path) -> None:
    """Copies the first records of each split. `data` is their folder or its parent."""
    source = data / CIFAR_FOLDER if (data / CIFAR_FOLDER).is_dir() else data
    destination.mkdir(parents=True)
    for name, count in RECORDS.items():
        file = source / name
        if not file.is_file() or file.stat().st_size < count * RECORD_BYTES:
            raise DevError(
                f"{file} is missing or cut off. MILLRACE_DATA must name the binary version of "
                "CIFAR-10, or be unset."
            )
        with file.open("rb") as stream:
            (destination / name).write_bytes(stream.read(count * RECORD_BYTES))
    for class_names in source.glob("batches.meta.txt"):
        shutil.copyfile(class_names, destination / class_names.name)


def _add_program(program: Path, contents: Path) -> None:
    """Adds it stripped, with the libraries that neither the host nor its torch supplies."""
    for name in ("bin", "lib"):
        (contents / name).mkdir(exist_ok=True)
    copy = contents / "bin" / program.name
    output_of(["strip", "-o", copy, program])
    # Without its RPATH the program takes libtorch from where `run` says, even on this machine.
    toolchain.run_script("RemoveRpath.cmake", PROGRAM=str(copy))

    of_torch = _libraries_of(toolchain.libtorch() / "lib" / "libtorch.so")
    for name, path in _libraries_of(program).items():
        if name != "libtorch.so" and name not in of_torch and not HOST_LIBRARIES.match(name):
            shutil.copyfile(path, contents / "lib" / name)


def _libraries_of(binary: Path) -> dict[str, str]:
    return dict(re.findall(r"(\S+) => (/.*) \(0x", output_of(["ldd", binary])))
