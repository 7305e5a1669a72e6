"""The results as their JSON file holds them, and the statistics in them."""

import json
import statistics
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TypedDict

from .contender import Failure, Settings
from .host import Host
from .workloads import FASTEST_PEER, PEERS, Workload

FORMAT_VERSION = 1


class Spread(TypedDict):
    median: float
    least: float
    greatest: float


class Timing(TypedDict):
    settings: Settings
    samples_per_second: list[float]  # by turn


class Ratio(Spread):
    ours: str
    baseline: str
    target: float | None


class Peak(TypedDict):
    """Summed over a contender's processes. RSS counts a shared page in each, and PSS once."""

    rss_mib: float
    pss_mib: float


class Memory(TypedDict):
    pipelining: Peak
    millrace: Peak
    millrace_ten_times_as_long: Peak


class Arithmetic(TypedDict):
    operations_a_sample: float
    operations_a_second: float  # in large matrix products


class _Extras(TypedDict, total=False):
    arithmetic: Arithmetic  # only on the CPU


class Outcome(_Extras):
    timings: dict[str, Timing]
    absent: dict[str, str]  # with the reason
    ratios: list[Ratio]
    memory: Memory | None


class Results(TypedDict):
    format_version: int
    date: str
    host: Host
    millrace: str
    turns: int
    seconds_a_turn: float
    workloads: dict[str, Outcome]


def spread(values: Sequence[float]) -> Spread:
    return Spread(median=statistics.median(values), least=min(values), greatest=max(values))


def ratios(
    workload: Workload, rates: Mapping[str, Sequence[float]], *, on_gpu: bool
) -> list[Ratio]:
    """Divides turn by turn, which cancels what drifts slowly on a shared machine."""
    peers = [name for name in rates if name in PEERS]
    fastest = max(peers, key=lambda name: statistics.median(rates[name]), default="")
    found = []
    for target in workload.targets:
        baseline = fastest if target.baseline == FASTEST_PEER else target.baseline
        if target.ours not in rates or baseline not in rates:
            continue
        by_turn = [a / b for a, b in zip(rates[target.ours], rates[baseline], strict=True)]
        # A target was set for one kind of device, and says nothing about the other.
        wanted = target.ratio if on_gpu == workload.on_one_gpu else None
        found.append(Ratio(ours=target.ours, baseline=baseline, target=wanted, **spread(by_turn)))
    return found


def save(results: Results, file: Path) -> None:
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(json.dumps(results, indent=2) + "\n")


def load(file: Path) -> Results:
    try:
        results: Results = json.loads(file.read_text())
    except ValueError as error:
        raise Failure(f"{file} is not JSON: {error}") from error
    if not isinstance(results, dict) or results.get("format_version") != FORMAT_VERSION:
        raise Failure(f"{file} does not hold results of format version {FORMAT_VERSION}")
    return results
