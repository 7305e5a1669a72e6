"""The GPU check's verdicts, with scripts in the place of the programs and the card."""

import json
import os
import runpy
import shlex
import subprocess
import sys
import time

import pytest

from tools.dev.gpu_check import SCRIPTS
from tools.dev.shell import ROOT

RUN = {
    "schedule": "online",
    "test_accuracy": 0.6,
    "samples_per_second": 1000,
    "cuda_graphs": True,
    "per_stage": [{"graph_captures": 1}],
}
PASSING_TESTS = "echo '[       OK ] A.B'"


def writes(*runs):
    """The last argument is the folder."""
    return (
        f'for out; do :; done; echo {shlex.quote(json.dumps({"runs": runs}))} >"$out/summary.json"'
    )


@pytest.fixture
def check(tmp_path, monkeypatch):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)

    def run(*steps, gpus=1, tests=PASSING_TESTS, compare=None, speedup=None):
        programs = {
            "nvidia-smi": "echo 'Some Card, 580.1';" * gpus or "exit 9",
            "millrace-gpu-tests": tests,
            "millrace-compare": compare or writes(RUN),
            "millrace-speedup": speedup or "exit 3",
        }
        for name, body in programs.items():
            (tmp_path / name).write_text(f"#!/bin/sh\n{body}\n")
            (tmp_path / name).chmod(0o755)
        result = subprocess.run(
            [sys.executable, SCRIPTS / "check.py", tmp_path, ROOT, *steps],
            env={**os.environ, "PATH": f"{tmp_path}:{os.environ['PATH']}"},
            capture_output=True,
            text=True,
            check=False,
        )
        rows = [line.split(" | ") for line in result.stdout.splitlines() if line.startswith("| ")]
        return result, [(found, verdict) for _, found, verdict, _ in rows[1:]]

    return run


@pytest.fixture
def modules(monkeypatch):
    monkeypatch.syspath_prepend(SCRIPTS)
    return runpy.run_path(SCRIPTS / "check.py")


def test_without_a_gpu_every_step_is_skipped(check):
    if os.access("/dev/nvidiactl", os.F_OK):
        pytest.skip("this host has a GPU")
    result, rows = check(gpus=0)
    assert result.returncode == 0
    assert {verdict for _, verdict in rows} == {"skipped: no GPU"}


def test_the_main_job_comes_first_and_the_table_names_the_cards(check):
    result, rows = check("events", "nccl_between_gpus", "main")
    assert result.returncode == 0
    assert "1 × Some Card, driver 580.1" in result.stdout
    assert rows == [
        ("`online` 60.0% at 1,000 samples/s", "passed"),
        ("1 cases", "passed"),
        ("", "skipped: needs two GPUs"),
    ]


@pytest.mark.parametrize(
    ("compare", "finding"),
    [
        ("exit 5", "exit status 5"),
        (writes(RUN | {"test_accuracy": 0.1}), "reached only 10.0%"),
        (writes(RUN | {"per_stage": [{"graph_captures": 2}]}), "exactly once"),
        ("true", "summary.json"),
    ],
)
def test_it_goes_on_after_a_failed_step(check, compare, finding):
    result, (main, events) = check("main", "events", compare=compare)
    assert result.returncode == 1
    assert finding in main[0]
    assert (main[1], events[1]) == ("FAILED", "passed")


def test_a_test_that_skips_itself_beside_a_gpu_fails(check):
    result, rows = check("events", tests=f"{PASSING_TESTS}; echo '[  SKIPPED ] A.C'")
    assert (result.returncode, rows[0][1]) == (1, "FAILED")


def test_a_missed_target_is_no_failure(check):
    result, rows = check("scaling", gpus=4, speedup=writes(RUN, RUN | {"samples_per_second": 3000}))
    assert result.returncode == 0
    assert rows == [("3.00× (3,000 and 1,000 samples/s)", "3.6×: missed")]


def test_the_limits_fit_eight_minutes(modules):
    assert sum(step.seconds for step in modules["all_steps"]()) <= modules["SECONDS_IN_ALL"] < 480


def test_hidden_cards_do_not_count(check, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3")
    result, rows = check("nccl_between_gpus", gpus=8)
    assert (result.returncode, rows) == (0, [("", "skipped: needs two GPUs")])


def test_a_step_that_hangs_is_ended_with_its_children(modules, tmp_path):
    host = modules["Host"](tmp_path, tmp_path, tmp_path, [], deadline=time.monotonic() + 1)
    os.mkfifo(tmp_path / "held")
    reader = os.open(tmp_path / "held", os.O_RDONLY | os.O_NONBLOCK)
    with pytest.raises(modules["StepError"], match="out of time"):
        host.run("sh", "-c", "sleep 1000 >held & wait")
    os.set_blocking(reader, True)
    assert os.read(reader, 1) == b""  # Only once the child has gone.
    os.close(reader)
