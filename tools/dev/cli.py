"""The command line of ./dev."""

import argparse
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

from . import bench, build, fuzz, gpu_check, lint, sanitize, testing
from .shell import DevError, become, say, status_of

EXAMPLES = """\
examples:
  ./dev demo --schedule online,1f1b
  ./dev test -R runtime
  ./dev bench peers --workloads lenet-b16
  ./dev lint --fix runtime/
  LIBTORCH_ROOT=~/libtorch ./dev build --dir build-cpu

Each command first gets what it lacks, into .deps/. See docs/building.md."""


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"'{text}' is not a positive number")
    return int(text)


def _absolute(text: str) -> Path:
    return Path(text).resolve()


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="./dev",
        description="Sets up, builds, tests and checks millrace.",
        epilog=EXAMPLES,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def add(name: str, summary: str, *, passes_to: str = "") -> argparse.ArgumentParser:
        if passes_to:
            summary += f"; other flags go to {passes_to}"
        command = commands.add_parser(
            name,
            help=summary,
            description=summary,
            allow_abbrev=False,
            add_help=name not in ("demo", "bench"),  # Their programs answer --help.
        )
        command.add_argument("--dir", type=_absolute, help="the build folder")
        command.add_argument(
            "-j", "--jobs", type=_positive, help="files to compile or tests to run at once"
        )
        command.set_defaults(passes_flags=bool(passes_to))
        return command

    add("demo", "compare pipelined with sequential training", passes_to="millrace-compare")
    command = add("build", "build everything, or the named targets")
    command.add_argument("targets", nargs="*")
    add("test", "build and run every test", passes_to="ctest")
    command = add("lint", "check the C++, Python and shell code")
    command.add_argument("--fix", action="store_true", help="reformat files before checking them")
    command.add_argument("paths", nargs="*", type=_absolute, help="files or folders (default: all)")
    add(
        "bench",
        "run the benchmarks and then the comparison with PyTorch, or with `peers` only that",
        passes_to="the comparison after `peers`, and else to millrace-bench",
    )
    command = add("gpu-check", "test and time the CUDA back end on this host's GPUs")
    command.add_argument("steps", nargs="*", help="default: all")
    command.add_argument(
        "--pack", type=_absolute, metavar="FILE", help="write the check as a .tar.gz instead"
    )
    command = add("sanitize", "run the runtime's tests under sanitizers", passes_to="GoogleTest")
    command.add_argument("kind", nargs="?", choices=sanitize.SANITIZERS, help="default: both")
    command = add("fuzz", "fuzz the file readers, 30 seconds each", passes_to="libFuzzer")
    command.add_argument("reader", nargs="?", choices=fuzz.READERS, help="default: all")
    return parser


def demo_flags(flags: Sequence[str]) -> list[str]:
    """Asks for four stages unless the flags already settle the number."""
    words = [word for flag in flags for word in flag.split("=", 1)]
    settled = {"--stages", "--plan"} | (set() if "equal" in words else {"--balance"})
    return list(flags) if settled.intersection(words) else ["--stages", "4", *flags]


def _run(options: argparse.Namespace, flags: list[str]) -> int:
    folder: Path = options.dir or build.DEFAULT_FOLDER
    jobs: int | None = options.jobs

    def program(name: str) -> Path:
        build.build(folder, [name], jobs, to_stderr=True)
        return folder / "bin" / name

    def compare_with_peers(flags: list[str]) -> NoReturn:
        build.build(folder, ["millrace_python"], jobs, to_stderr=True)
        bench.compare_with_peers(folder, program("millrace-speedup"), flags)

    match options.command:
        case "demo":
            become([program("millrace-compare"), *demo_flags(flags)])
        case "bench" if flags[:1] == ["peers"]:
            compare_with_peers(flags[1:])
        case "bench" if flags:
            become([program("millrace-bench"), *flags])
        case "bench":
            if status := status_of([program("millrace-bench")]):
                return status
            compare_with_peers([])
        case "build":
            build.build(folder, options.targets, jobs)
            return 0
        case "test":
            return testing.test(folder, jobs, flags)
        case "lint":
            return lint.lint(folder, jobs, options.paths, fix=options.fix)
        case "sanitize":
            return sanitize.sanitize(options.kind, options.dir, jobs, flags)
        case "fuzz":
            return fuzz.fuzz(options.reader, options.dir, jobs, flags)
        case "gpu-check" if options.pack:
            gpu_check.pack(folder, jobs, options.pack)
            return 0
        case "gpu-check":
            gpu_check.run(folder, jobs, options.steps)
    raise AssertionError(options.command)


def main(arguments: list[str]) -> int:
    parser = _parser()
    options, flags = parser.parse_known_args(arguments or ["--help"])
    if flags and not options.passes_flags:
        parser.error(f"{options.command} does not take {' '.join(flags)}")
    try:
        return _run(options, flags)
    except (DevError, OSError) as error:
        say(str(error))
        return 1
    except KeyboardInterrupt:
        return 130
