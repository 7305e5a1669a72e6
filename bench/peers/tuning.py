"""Finds a contender's fastest settings by racing them, one choice at a time."""

import contextlib
import json
import statistics
from collections.abc import Callable, Sequence
from pathlib import Path

from .choices import Choice
from .console import say
from .contender import Contender, Settings

ROUNDS = 3
# Those below this share of the leader's rate drop out, since noise is seldom that large.
CUT_OFF = 0.7


def time_in_turns(field: Sequence[Contender], seconds: float) -> dict[Contender, float]:
    """The median rate of each, from turns of `seconds`."""
    for contender in field:
        contender.warm_up()
    rates: dict[Contender, list[float]] = {contender: [] for contender in field}
    running = list(field)
    for _ in range(ROUNDS):
        for contender in running:
            rates[contender].append(contender.rate(seconds))
        leader = max(statistics.median(rates[contender]) for contender in running)
        running = [each for each in reversed(running) if max(rates[each]) >= CUT_OFF * leader]
        if len(running) == 1:
            break
    return {contender: statistics.median(values) for contender, values in rates.items()}


def tune(
    start: Callable[[Settings], Contender], choices: Sequence[Choice], seconds: float
) -> Settings:
    with contextlib.ExitStack() as stack:

        def enter(settings: Settings) -> Contender:
            return stack.enter_context(contextlib.closing(start(settings)))

        chosen: Settings = {}
        for choice in choices:
            chosen[choice.key] = choice.candidates(chosen)[0]
        best = enter(dict(chosen))
        best.warm_up()
        for choice in choices:
            others = [value for value in choice.candidates(chosen) if value != chosen[choice.key]]
            if not others:
                continue
            rates = time_in_turns(
                [best, *(enter(chosen | {choice.key: each}) for each in others)], seconds
            )
            best = max(rates, key=rates.__getitem__)
            chosen[choice.key] = best.settings[choice.key]
            results = (f"{each.settings[choice.key]} {rate:,.0f}/s" for each, rate in rates.items())
            say(f"  {choice.key}: {', '.join(results)}")
            for loser in rates.keys() - {best}:
                loser.close()
        return best.settings


class TuningCache:
    """A file for each workload and contender, in a folder for each kind of host."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def load(self, workload: str, name: str) -> Settings | None:
        try:
            settings: Settings = json.loads(self._file(workload, name).read_text())
        except (FileNotFoundError, json.JSONDecodeError):
            return None
        return settings

    def save(self, workload: str, name: str, settings: Settings) -> None:
        self._folder.mkdir(parents=True, exist_ok=True)
        self._file(workload, name).write_text(json.dumps(settings, indent=2) + "\n")

    def _file(self, workload: str, name: str) -> Path:
        return self._folder / f"{workload}.{name}.json"
