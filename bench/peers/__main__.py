"""The command line of `./dev bench peers`."""

import argparse
import datetime
import math
import signal
import subprocess
import sys
from collections.abc import Callable, Collection
from pathlib import Path

from . import host, peer, report, results
from .comparison import Comparison
from .console import say
from .contender import Failure, Venue
from .tuning import TuningCache
from .workloads import IN_THREADS, OURS, PEERS, WORKLOADS, Workload

EXAMPLES = """\
examples:
  ./dev bench peers --workloads lenet-b16 --peers eager,pipelining
  ./dev bench peers --retune millrace-online,millrace-1f1b
  ./dev bench peers --from build/peers/results.json --plot peers.svg

The first run compiles and tunes, and later ones reuse that. On the CPU, all run on the first two
cores that this process may use; choose others with taskset."""


def _list_from(known: Collection[str]) -> Callable[[str], list[str]]:
    def parse(text: str) -> list[str]:
        names = text.split(",")
        for name in names:
            if name not in known:
                raise argparse.ArgumentTypeError(f"'{name}' is not one of {', '.join(known)}")
        return names

    return parse


def _parse(arguments: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="./dev bench peers",
        description="Times millrace and PyTorch in turns, each at its best.",
        epilog=EXAMPLES,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("--workloads", type=_list_from(WORKLOADS), help=f"some of {', '.join(WORKLOADS)}")
    add("--peers", type=_list_from(PEERS), default=PEERS, help=f"some of {', '.join(PEERS)}")
    add("--turns", type=int, default=5, help="of each contender (default: %(default)s)")
    add("--seconds", type=float, default=1.5, help="of each turn (default: %(default)s)")
    add("--device", choices=("auto", "cpu", "cuda"), default="auto", help="default: any GPUs")
    add("--no-memory", action="store_true", help="skip the comparison of peak memory")
    everyone = [name for name in OURS + PEERS if name not in IN_THREADS]
    add(
        "--retune",
        type=_list_from(everyone),
        nargs="?",
        const=everyone,
        default=(),
        metavar="NAMES",
        help="tune these contenders again, or all",
    )
    add("--tune-only", action="store_true", help="stop before the turns")
    add("--program", type=Path, default="build/bin/millrace-speedup", help="millrace-speedup")
    add("--cache", type=Path, default="build/peers", help="for tuning and torch.compile")
    add("--out", type=Path, help="the JSON file to write (default: results.json in the cache)")
    add("--from", type=Path, dest="source", help="report this JSON file, and run nothing")
    add("--plot", type=Path, help="an SVG file to draw")
    options = parser.parse_args(arguments)
    if options.turns < 1 or not 0 < options.seconds < math.inf:
        parser.error("--turns and --seconds must be positive")
    return options


def _workloads(names: list[str] | None, gpus: int) -> list[Workload]:
    possible = [name for name, each in WORKLOADS.items() if gpus or not each.on_one_gpu]
    for name in names or ():
        if name not in possible:
            raise Failure(f"{name} needs a GPU")
    return [WORKLOADS[name] for name in names or possible]


def _version_of(program: Path) -> str:
    answer = subprocess.run([program, "--version"], capture_output=True, text=True, check=False)
    return answer.stdout.strip()


def _measure(options: argparse.Namespace) -> results.Results | None:
    machine = host.claim(options.device)
    venue = Venue(options.program.resolve(), options.cache.resolve(), len(machine["gpus"]))
    workloads = _workloads(options.workloads, venue.gpus)
    measured = results.Results(
        format_version=results.FORMAT_VERSION,
        date=datetime.date.today().isoformat(),
        host=machine,
        millrace=_version_of(venue.speedup_program),
        turns=options.turns,
        seconds_a_turn=options.seconds,
        workloads={},
    )
    comparison = Comparison(
        venue,
        TuningCache(venue.cache / f"tuning-{host.fingerprint(machine)}"),
        peers=options.peers,
        retune=options.retune,
        turns=options.turns,
        seconds=options.seconds,
        weighs_memory=not options.no_memory,
    )
    settings = {workload: comparison.tune(workload) for workload in workloads}
    if options.tune_only:
        return None
    out = options.out or options.cache / "results.json"
    for workload in workloads:
        outcome = comparison.run(workload, settings[workload])
        if not venue.gpus:
            outcome["arithmetic"] = peer.measure_arithmetic(workload, venue)
        measured["workloads"][workload.name] = outcome
        results.save(measured, out)  # Each time, so that a later failure does not cost these.
    say(f"wrote {out}")
    return measured


def main(arguments: list[str]) -> int:
    options = _parse(arguments)
    try:
        measured = results.load(options.source) if options.source else _measure(options)
        if measured:
            print(report.render(measured))
        if measured and options.plot:
            from . import plot  # Only this needs matplotlib.

            plot.draw(measured, options.plot)
    except (Failure, OSError) as error:
        say(str(error))
        return 1
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    return 0


if __name__ == "__main__":
    # Unwinding closes the contenders.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    sys.exit(main(sys.argv[1:]))
