"""Runs one workload: tunes the contenders, times them in turns, and weighs their memory."""

import contextlib
import functools
from collections.abc import Collection, Mapping
from dataclasses import dataclass

from . import memory, results, tuning
from .choices import choices_of
from .console import say
from .contender import Contender, Settings, Venue
from .millrace import Millrace
from .peer import Peer
from .results import Memory, Outcome, Timing
from .workloads import IN_THREADS, ONE_F_ONE_B, OURS, PEERS, PIPELINING, PYTHON, Workload, obstacle


def take_turns(
    contenders: Mapping[str, Contender], turns: int, seconds: float
) -> dict[str, list[float]]:
    for contender in contenders.values():
        contender.warm_up()
    rates: dict[str, list[float]] = {name: [] for name in contenders}
    order = list(contenders)
    for turn in range(turns):
        for name in order:
            rates[name].append(contenders[name].rate(seconds))
        say(f"  turn {turn + 1}: " + ", ".join(f"{name} {rates[name][-1]:,.0f}" for name in rates))
        order.reverse()  # A steady drift then favours no one.
    return rates


@dataclass(frozen=True)
class Comparison:
    venue: Venue
    cache: tuning.TuningCache
    peers: Collection[str]
    retune: Collection[str]
    turns: int
    seconds: float
    weighs_memory: bool

    def tune(self, workload: Workload) -> dict[str, Settings]:
        """The settings of all who take part, from the cache where it has them.

        Processes get the settings and the plan of the threads, so that nothing else differs.
        """
        absent = self._absent(workload)
        settings: dict[str, Settings] = {}
        for name in workload.contenders:
            if name not in absent:
                threads = IN_THREADS.get(name)
                settings[name] = settings[threads] if threads else self._tuned(name, workload)
        return settings

    def run(self, workload: Workload, settings: Mapping[str, Settings]) -> Outcome:
        say(f"timing {workload.name}, in samples per second")
        with contextlib.ExitStack() as stack:
            contenders = {
                name: stack.enter_context(contextlib.closing(self._start(name, workload, each)))
                for name, each in settings.items()
            }
            rates = take_turns(contenders, self.turns, self.seconds)
            peaks = self._weigh(contenders)
        timings = {
            name: Timing(settings=contender.settings, samples_per_second=rates[name])
            for name, contender in contenders.items()
        }
        return Outcome(
            timings=timings,
            absent=self._absent(workload),
            ratios=results.ratios(workload, rates, on_gpu=self.venue.gpus > 0),
            memory=peaks,
        )

    def _absent(self, workload: Workload) -> dict[str, str]:
        reasons = {name: "left out by --peers" for name in PEERS if name not in self.peers}
        for name in workload.contenders:
            if reason := obstacle(name, workload, self.venue.gpus):
                reasons[name] = reason
        return reasons

    def _start(self, name: str, workload: Workload, settings: Settings) -> Contender:
        kind = Millrace if name in OURS and name != PYTHON else Peer
        return kind(name, workload, settings, self.venue)

    def _tuned(self, name: str, workload: Workload) -> Settings:
        settings = None if name in self.retune else self.cache.load(workload.name, name)
        if settings is None:
            say(f"tuning {name} for {workload.name}")
            start = functools.partial(self._start, name, workload)
            settings = tuning.tune(start, choices_of(name, workload, self.venue), self.seconds / 2)
            self.cache.save(workload.name, name, settings)
        return settings

    def _weigh(self, contenders: Mapping[str, Contender]) -> Memory | None:
        """Closes the contenders as it goes, so that each is alone when it is weighed."""
        are_there = {PIPELINING, ONE_F_ONE_B} <= contenders.keys()
        if not self.weighs_memory or self.venue.gpus or not are_there:
            return None
        say("  weighing memory")
        for name in contenders.keys() - {PIPELINING}:
            contenders[name].close()
        theirs = memory.peak_of(contenders[PIPELINING], self.seconds)
        contenders[PIPELINING].close()
        return Memory(
            pipelining=theirs,
            millrace=memory.peak_of(contenders[ONE_F_ONE_B], self.seconds),
            millrace_ten_times_as_long=memory.peak_of(contenders[ONE_F_ONE_B], 10 * self.seconds),
        )
