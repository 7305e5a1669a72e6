"""Tuning, turns, statistics and the report, with contenders whose rates are made up."""

import sys
from pathlib import Path

import pytest

from bench.peers import report, results, tuning
from bench.peers.choices import Choice
from bench.peers.comparison import Comparison, take_turns
from bench.peers.contender import Failure, Venue
from bench.peers.peer import Peer
from bench.peers.workloads import ONE_F_ONE_B, ONLINE, WORKLOADS

FAKE_SPEEDUP = Path(__file__).with_name("fake_speedup.py")
LENET = WORKLOADS["lenet-b16"]


class Scripted:
    def __init__(self, settings, rate, log):
        self.settings, self._rate, self._log = settings, rate, log
        self.closed = False

    def warm_up(self):
        pass

    def rate(self, seconds):
        assert not self.closed
        self._log.append(self.settings)
        return self._rate

    def close(self):
        self.closed = True


def test_turns_interleave_in_alternating_order():
    log = []
    rates = take_turns({"a": Scripted("a", 1, log), "b": Scripted("b", 2, log)}, 3, 1)
    assert "".join(log) == "abbaab"
    assert rates == {"a": [1, 1, 1], "b": [2, 2, 2]}


def test_tuning_keeps_the_best_of_each_choice_and_closes_all():
    started = []

    def start(settings):
        started.append(Scripted(settings, 100 * settings["a"] - settings["b"], []))
        return started[-1]

    choices = [Choice("a", lambda _: (1, 3, 2)), Choice("b", lambda chosen: (9, chosen["a"]))]
    assert tuning.tune(start, choices, 1) == {"a": 3, "b": 3}
    assert all(each.closed for each in started)


def test_ratios_are_by_turn_against_the_peer_with_the_best_median():
    rates = {
        ONLINE: [40, 30, 90],
        ONE_F_ONE_B: [100, 100, 100],
        "eager": [5, 5, 500],
        "compile": [10, 20, 30],
        "pipelining": [10, 10, 10],
    }
    online, exact = results.ratios(LENET, rates, on_gpu=False)
    assert (online["baseline"], online["target"]) == ("compile", 3.5)
    assert (online["least"], online["median"], online["greatest"]) == (1.5, 3, 4)
    assert (exact["baseline"], exact["median"]) == ("pipelining", 10)


def test_targets_for_the_cpu_do_not_judge_a_gpu():
    (ratio,) = results.ratios(LENET, {ONLINE: [2], "eager": [1]}, on_gpu=True)
    assert ratio["target"] is None


def test_report_judges_the_targets():
    rates = {ONLINE: [3000, 3800], ONE_F_ONE_B: [3000, 3000], "pipelining": [2000, 2000]}
    peaks = {"pipelining": 900, "millrace": 500, "millrace_ten_times_as_long": 600}
    outcome = {
        "timings": {name: {"settings": {}, "samples_per_second": rates[name]} for name in rates},
        "arithmetic": {"operations_a_sample": 1e7, "operations_a_second": 1e11},
        "absent": {"cuda-graphs": "needs a GPU"},
        "ratios": results.ratios(LENET, rates, on_gpu=False),
        "memory": {name: {"rss_mib": size, "pss_mib": 400} for name, size in peaks.items()},
    }
    host = {"cpu": "Some CPU", "cores": 2, "gpus": [], "torch": "2"}
    text = report.render(
        {"host": host, "turns": 2, "seconds_a_turn": 1, "workloads": {"w": outcome}}
    )
    for row in (
        "millrace-online | 3,400 (3,000 to 3,800) | 34% of 100 GFLOP/s",
        "cuda-graphs | not run | | needs a GPU",
        "millrace-online | pipelining | 1.70× (1.50 to 1.90) | 3.5×: MISSED",
        "millrace-1f1b | pipelining | 1.50× (1.50 to 1.50) | 1.5×: met",
        "500 | 400 | no more: met",
        "600 | 400 | within 2%: MISSED",
    ):
        assert row in " ".join(text.split())


@pytest.mark.parametrize("text", ["{", "[]", '{"format_version": 0}'])
def test_other_files_are_refused(tmp_path, text):
    (tmp_path / "other.json").write_text(text)
    with pytest.raises(Failure, match=r"other\.json"):
        results.load(tmp_path / "other.json")


def test_a_peer_that_dies_is_quoted(tmp_path, monkeypatch):
    python = tmp_path / "python"
    python.write_text("#!/bin/sh\necho out of memory >&2\n")
    python.chmod(0o755)
    monkeypatch.setattr(sys, "executable", str(python))
    peer = Peer("ddp", LENET, {}, Venue(FAKE_SPEEDUP, tmp_path, gpus=0))
    with pytest.raises(Failure, match="ddp failed on lenet-b16:\nout of memory"):
        peer.warm_up()
    peer.close()


def test_millrace_is_tuned_once_and_keeps_its_plan(tmp_path):
    def comparison(program):
        venue, cache = Venue(program, tmp_path, gpus=0), tuning.TuningCache(tmp_path)
        return Comparison(
            venue, cache, peers=(), retune=(), turns=2, seconds=0.01, weighs_memory=True
        )

    comparison(FAKE_SPEEDUP).tune(LENET)
    settings = comparison(tmp_path / "absent").tune(LENET)
    timings = comparison(FAKE_SPEEDUP).run(LENET, settings)["timings"]

    assert timings[ONE_F_ONE_B]["settings"]["microbatches"] == 4
    assert timings[ONE_F_ONE_B]["samples_per_second"] == [1001, 1001]
    assert timings[ONLINE]["samples_per_second"] == [1001, 1001]


def test_processes_run_the_plan_of_the_threads_and_are_judged_against_them(tmp_path):
    venue, cache = Venue(FAKE_SPEEDUP, tmp_path, gpus=0), tuning.TuningCache(tmp_path)
    comparison = Comparison(
        venue, cache, peers=(), retune=(), turns=1, seconds=0.01, weighs_memory=False
    )
    workload = WORKLOADS["resnet20-b32"]
    ratios = comparison.run(workload, comparison.tune(workload))["ratios"]
    assert [(each["baseline"], each["median"], each["target"]) for each in ratios] == [
        (ONLINE, 901 / 1001, 0.9),
        (ONE_F_ONE_B, 901 / 1001, 0.9),
    ]


def test_a_real_peer_is_timed_and_weighed(tmp_path):
    cache = tuning.TuningCache(tmp_path)
    chosen = {"channels_last": True, "threads": 1, "microbatches": 2, "cut": "conv2"}
    cache.save(LENET.name, "pipelining", chosen)
    venue = Venue(FAKE_SPEEDUP, tmp_path, gpus=0)
    comparison = Comparison(
        venue, cache, ["pipelining"], (), turns=1, seconds=0.02, weighs_memory=True
    )

    outcome = comparison.run(LENET, comparison.tune(LENET))

    assert [ratio["baseline"] for ratio in outcome["ratios"]] == ["pipelining", "pipelining"]
    assert outcome["absent"]["eager"] == "left out by --peers"
    peak = outcome["memory"]["pipelining"]
    assert peak["rss_mib"] > peak["pss_mib"] > 100
