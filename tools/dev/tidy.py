"""Runs clang-tidy, and remembers clean results by content, across build folders and clones."""

import hashlib
import json
import os
import re
import shlex
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from . import build, pypi, toolchain
from .shell import ROOT, capture, output_of, say

INCLUDE = re.compile(r'^\s*#\s*include\s*[<"]([^>"]+)[>"]', re.MULTILINE)
CUDA_INCLUDE = re.compile(r"#include <(c10/cuda/|ATen/cuda/|cuda|nccl)")


def with_includes(file: Path, root: Path = ROOT) -> set[Path]:
    """`file` and the project's headers that it reaches, whatever the conditions around them."""
    found, pending = {file}, [file]
    while pending:
        current = pending.pop()
        for name in INCLUDE.findall(current.read_text(errors="replace")):
            for folder in (current.parent, root, root / "include"):
                header = (folder / name).resolve()
                if header.is_file() and header not in found:
                    found.add(header)
                    pending.append(header)
    return found


def fingerprint(file: Path, context: str, root: Path = ROOT) -> str:
    """Changes whenever clang-tidy's verdict on `file` could."""
    digest = hashlib.sha256(f"{file.relative_to(root)}\0{context}".encode())
    configurations = (root / folder / ".clang-tidy" for folder in file.relative_to(root).parents)
    for path in sorted(with_includes(file, root).union(filter(Path.exists, configurations))):
        digest.update(f"\0{os.path.relpath(path, root)}\0".encode() + path.read_bytes())
    return digest.hexdigest()


def _parsing_flags(command: str) -> list[str]:
    """The flags of a GCC or Clang command that decide how a file parses or what draws a warning."""
    joined = shlex.split(command.replace(" -isystem ", " -isystem"))
    wanted = ("-D", "-I", "-isystem", "-std=", "-W")
    return [flag for flag in joined if flag.startswith(wanted) and flag != "-Werror"]


def sources_of(compiled: Path) -> list[Path]:
    """The files behind a compile command: several, if CMake has joined them into one."""
    if compiled.parent.name != "Unity":
        return [compiled]
    return [compiled.parent / name for name in INCLUDE.findall(compiled.read_text())]


def _translation_units(files: Sequence[Path]) -> list[Path]:
    """The sources, and the headers that none of them includes."""
    sources = [file for file in files if file.suffix == ".cpp"]
    covered = {header for source in sources for header in with_includes(source)}
    return sources + [file for file in files if file not in covered]


def joined(files: Sequence[Path]) -> tuple[str, list[str]]:
    """The files as one text, and where each of its lines came from, as "file:line".

    Pasted and not included, because several checks look only at the main file.
    """
    lines: list[str] = []
    origins: list[str] = []
    for file in files:
        earlier_includes = set(filter(INCLUDE.match, lines))
        for number, line in enumerate(file.read_text().splitlines(), start=1):
            lines.append("" if line in earlier_includes else line)
            origins.append(f"{file}:{number}")
    return "\n".join(lines) + "\n", origins


def _findings(program: Path, files: Sequence[Path], flags: Sequence[str]) -> str | None:
    """None if the files are clean."""
    command: list[str | Path] = [program, "--quiet", f"--config-file={ROOT / '.clang-tidy'}"]
    if len(files) == 1:
        result = capture([*command, files[0], "--", *flags], cwd=ROOT)
        return result.stdout if result.returncode else None
    text, origins = joined(files)
    with tempfile.TemporaryDirectory() as scratch:
        source = Path(scratch, "joined.cpp")
        source.write_text(text)
        result = capture([*command, source, "--", *flags], cwd=ROOT)
    place = re.compile(rf"{re.escape(str(source))}:(\d+)")
    output = place.sub(lambda match: origins[int(match[1]) - 1], result.stdout)
    return output if result.returncode else None


def check(folder: Path, files: Sequence[Path], jobs: int) -> bool:
    build.refresh_compile_commands(folder)
    program = pypi.tool("clang-tidy")
    commands = json.loads((folder / "compile_commands.json").read_text())
    flags_of = {
        source.resolve(): _parsing_flags(entry["command"])
        for entry in commands
        for source in sources_of(Path(entry["file"]))
    }
    # For files that this configuration does not compile, such as the other back end's.
    all_flags = list(dict.fromkeys(flag for flags in flags_of.values() for flag in flags))
    has_cuda = any(Path(f.removeprefix("-isystem"), "cuda_runtime.h").exists() for f in all_flags)
    # Third-party headers are not hashed. Fetched ones have their version in their path.
    versions = [
        pypi.TOOLS["clang-tidy"],
        toolchain.libtorch_version(),
        output_of([shlex.split(commands[0]["command"])[0], "--version"]),
    ]
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "millrace/clang-tidy")
    cache.mkdir(parents=True, exist_ok=True)

    def flags_for(file: Path) -> list[str]:
        flags = [*flags_of.get(file, all_flags), "-xc++", "-Wno-unknown-warning-option"]
        if file.suffix == ".h":
            flags += ["-Wno-pragma-once-outside-header", "-Wno-unused"]
        return flags

    def record_of(file: Path) -> Path:
        context = repr((versions, flags_for(file))).replace(f"{folder}/", "").replace(str(ROOT), "")
        return cache / fingerprint(file, context)

    def check_together(group: list[Path]) -> list[str]:
        records = [record_of(file) for file in group]
        findings = _findings(program, group, flags_for(group[0]))
        more = f" and {len(group) - 1} more" if len(group) > 1 else ""
        say(f"clang-tidy: {group[0].relative_to(ROOT)}{more}")
        if findings is not None:
            print(findings, end="", flush=True)
            return ["failed"] * len(group)
        for file, record in zip(group, records, strict=True):
            # The file may have been edited while it was being checked.
            if record_of(file) == record:
                record.touch()
        return ["clean"] * len(group)

    # Files that compile together are checked together: parsing libtorch is most of the time.
    unit_of = {
        source.resolve(): Path(entry["file"])
        for entry in commands
        for source in sources_of(Path(entry["file"]))
    }
    groups: dict[Path, list[Path]] = {}
    outcomes: list[str] = []
    for file in _translation_units([ROOT / file for file in files]):
        if not has_cuda and any(CUDA_INCLUDE.search(f.read_text()) for f in with_includes(file)):
            say(f"clang-tidy: skipped {file.relative_to(ROOT)}: this build has no CUDA headers")
            outcomes.append("skipped")
        elif record_of(file).exists():
            outcomes.append("unchanged")
        else:
            groups.setdefault(unit_of.get(file, file), []).append(file)
    with ThreadPoolExecutor(jobs) as pool:
        # The largest first, so that none is left to end alone.
        for results in pool.map(check_together, sorted(groups.values(), key=len, reverse=True)):
            outcomes += results
    say("clang-tidy: " + ", ".join(f"{outcomes.count(o)} {o}" for o in sorted(set(outcomes))))
    return "failed" not in outcomes
