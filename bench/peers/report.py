"""The results as Markdown tables."""

from collections.abc import Iterator, Sequence

from .contender import Settings
from .results import Outcome, Peak, Results, Spread, spread

# Peak memory counts as flat if ten times as many steps multiply it by no more than this.
FLAT = 1.02

Row = Sequence[str]


def render(results: Results) -> str:
    sections = [_conditions(results)]
    for header, rows_of in (
        (("Contender", "Samples/s", "Of the product rate", "Settings"), _rate_rows),
        (("Contender", "Against", "Ratio", "Target"), _ratio_rows),
        (("Peak memory of", "RSS, MiB", "PSS, MiB", "Target for RSS"), _memory_rows),
    ):
        outcomes = results["workloads"].items()
        if rows := [(name, *row) for name, outcome in outcomes for row in rows_of(outcome)]:
            sections.append(_table(("Workload", *header), rows))
    return "\n\n".join(sections)


def hardware(results: Results) -> str:
    host = results["host"]
    devices = ", ".join(host["gpus"]) or f"{host['cores']} cores of {host['cpu']}"
    return f"{devices}, torch {host['torch']}"


def _conditions(results: Results) -> str:
    return (
        f"{hardware(results)}. The median of {results['turns']} turns of "
        f"{results['seconds_a_turn']:g} s, with the least and greatest in brackets."
    )


def _rate_rows(outcome: Outcome) -> Iterator[Row]:
    for name, timing in outcome["timings"].items():
        rates = spread(timing["samples_per_second"])
        rate = _with_range(rates, ",.0f" if rates["median"] >= 10 else ".2f")
        yield name, rate, _share(rates["median"], outcome), _describe(timing["settings"])
    for name, reason in outcome["absent"].items():
        yield name, "not run", "", reason


def _share(samples_per_second: float, outcome: Outcome) -> str:
    if not (arithmetic := outcome.get("arithmetic")):
        return ""
    rate = arithmetic["operations_a_second"]
    share = samples_per_second * arithmetic["operations_a_sample"] / rate
    return f"{share:.0%} of {rate / 1e9:.0f} GFLOP/s"


def _ratio_rows(outcome: Outcome) -> Iterator[Row]:
    for ratio in outcome["ratios"]:
        target = ratio["target"]
        verdict = "" if target is None else _verdict(f"{target:g}×", ratio["median"] >= target)
        yield ratio["ours"], ratio["baseline"], _with_range(ratio, ".2f", "×"), verdict


def _memory_rows(outcome: Outcome) -> Iterator[Row]:
    def row(title: str, peak: Peak, verdict: str) -> Row:
        return title, f"{peak['rss_mib']:,.0f}", f"{peak['pss_mib']:,.0f}", verdict

    if memory := outcome["memory"]:
        theirs, ours = memory["pipelining"], memory["millrace"]
        longer = memory["millrace_ten_times_as_long"]
        yield row("pipelining, both processes", theirs, "")
        yield row("millrace-1f1b", ours, _verdict("no more", ours["rss_mib"] <= theirs["rss_mib"]))
        flat = longer["rss_mib"] <= FLAT * ours["rss_mib"]
        yield row("millrace-1f1b, 10× as long", longer, _verdict(f"within {FLAT - 1:.0%}", flat))


def _verdict(target: str, met: bool) -> str:
    return f"{target}: {'met' if met else 'MISSED'}"


def _with_range(values: Spread, form: str, unit: str = "") -> str:
    return (
        f"{values['median']:{form}}{unit} ({values['least']:{form}} to {values['greatest']:{form}})"
    )


def _describe(settings: Settings) -> str:
    shown = {key: value for key, value in settings.items() if value and key != "plan"}
    return " ".join(key if value is True else f"{key}={value}" for key, value in shown.items())


def _table(header: Row, rows: Sequence[Row]) -> str:
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
    rule = ["-" * width for width in widths]
    lines = (" | ".join(map(str.ljust, row, widths)) for row in (header, rule, *rows))
    return "\n".join(f"| {line} |" for line in lines)
