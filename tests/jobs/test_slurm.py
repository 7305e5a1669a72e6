"""Runs the batch script and the real program, with fakes for srun and scontrol."""

import json
import os
import re
import signal
import subprocess
import time

import pytest

from tools.dev.shell import ROOT

SCRIPT = ROOT / "examples/slurm/train.sh"
FAKES = {
    "srun": 'while [ "${1#--}" != "$1" ]; do shift; done; echo $$ > task.pid; exec "$@"',
    "scontrol": 'echo "$@" >> scontrol.log',
}


@pytest.fixture
def submit(env, data, tmp_path):
    for name, body in FAKES.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{body}\n")
        (tmp_path / name).chmod(0o755)
    job_env = {
        **env,
        "PATH": f"{tmp_path}{os.pathsep}{env['PATH']}",
        "SLURM_JOB_ID": "7",
        "SLURM_CPUS_PER_TASK": "1",
    }
    jobs = []

    def start(*flags):
        command = [SCRIPT, "--data", data, "--model", "mnist-small", "--schedule", "sequential"]
        jobs.append(
            subprocess.Popen([*command, *flags], cwd=tmp_path, env=job_env, start_new_session=True)
        )
        return jobs[-1]

    yield start
    for job in jobs:
        if job.poll() is None:
            os.killpg(job.pid, signal.SIGKILL)
            job.wait()


def interrupt(job, folder, number):
    """Signals the task once it has saved, and returns the script's exit status."""
    deadline = time.monotonic() + 60
    while not (folder / "runs/7/checkpoint/checkpoint.json").exists():
        assert job.poll() is None and time.monotonic() < deadline
        time.sleep(0.02)
    os.kill(int((folder / "task.pid").read_text()), number)
    return job.wait(60)


def test_the_warning_signal_saves_and_requeues_and_the_next_start_goes_on(submit, tmp_path):
    # Without B:, Slurm signals the tasks and not the script.
    warning = re.search(r"^#SBATCH --signal=(\w+)@\d+$", SCRIPT.read_text(), re.M)[1]
    assert interrupt(submit("--steps", "10000000"), tmp_path, signal.Signals[f"SIG{warning}"]) == 0
    assert (tmp_path / "scontrol.log").read_text() == "requeue 7\n"
    run = tmp_path / "runs/7"
    stopped = json.loads((run / "summary.json").read_text())
    assert stopped["status"] == "stopped"
    first_row = (run / "metrics.csv").read_text().splitlines()[1]

    steps = stopped["steps"] + 4
    assert submit("--steps", str(steps)).wait(60) == 0
    finished = json.loads((run / "summary.json").read_text())
    assert (finished["status"], finished["steps"]) == ("completed", steps)
    # A row holds the time that training took, which no fresh run would repeat.
    assert (run / "metrics.csv").read_text().splitlines()[1] == first_row
    assert (tmp_path / "scontrol.log").read_text() == "requeue 7\n"


def test_a_cancelled_job_is_not_requeued(submit, tmp_path):
    status = interrupt(submit("--steps", "10000000"), tmp_path, signal.SIGTERM)
    assert status == 128 + signal.SIGTERM
    assert not (tmp_path / "scontrol.log").exists()
