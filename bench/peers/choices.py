"""What each contender may choose, to be at its best."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from . import peer
from .contender import Settings, Venue
from .workloads import COMPILED, DDP, ONE_F_ONE_B, OURS, PIPELINING, PYTHON, WIDTH, Workload


@dataclass(frozen=True)
class Choice:
    key: str
    # The values worth trying beside the given settings, the likeliest first.
    candidates: Callable[[Settings], Sequence[Any]]


def _among(key: str, *values: object) -> Choice:
    return Choice(key, lambda _: values)


def _thread_counts(name: str, workload: Workload) -> tuple[int, ...]:
    if name in (DDP, PIPELINING):
        return (1,)
    # Each count is minutes of compiling, and one thread cannot win long steps.
    return (WIDTH,) if name == COMPILED and not workload.has_short_steps else (WIDTH, 1)


def choices_of(name: str, workload: Workload, venue: Venue) -> list[Choice]:
    """In the order in which they are settled."""
    microbatches = _among("microbatches", *workload.microbatch_counts)
    if name == PYTHON:
        return []
    if name in OURS:
        stages = _among("stages", 4, 2, 1) if workload.on_one_gpu else _among("stages", WIDTH)
        return [stages, microbatches] if name == ONE_F_ONE_B else [stages]

    choices = [_among("channels_last", *([False] if workload.tokens else [True, False]))]
    if not venue.gpus:
        choices += [
            _among("threads", *_thread_counts(name, workload)),
            _among("malloc", *peer.MALLOC_TUNABLES),
            _among("pinned", False, True),
        ]
    if name == COMPILED:
        # Either option takes Python out of the way between kernels.
        option = "triton.cudagraphs" if venue.gpus else "cpp_wrapper"
        options = (None, option) if workload.has_short_steps else (None,)
        choices.append(_among("inductor", *options))
    if name == PIPELINING:
        cut = Choice("cut", lambda settings: peer.measure_cuts(workload, settings, venue))
        choices = [microbatches, *choices, cut]
    return choices
