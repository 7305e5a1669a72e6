"""millrace-compare: a fair comparison, and one table at the end."""

import contextlib
import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from safetensors.numpy import load_file


def table_of(run):
    """The rows under the last heading, by their first word."""
    rows = run.stdout.split("speed-up\n")[-1].splitlines()
    return {row.split()[0]: row for row in rows}


def test_flags_reach_the_schedules_that_they_suit(compare):
    listed = ["1f1b", "interleaved", "online", "gpipe", "partime", "zero-bubble", "pipedream"]
    run = compare(
        f"--model lenet --stages 2 --schedule {','.join(listed)} --dtype float64 --optimizer sgd "
        "--lr 0.1 --microbatches 3 --chunks 3 --clip-norm 0.1 --recompute --online-delay 1"
    )
    runs = {each["schedule"]: each for each in run.summary()["runs"]}
    assert list(runs) == list(table_of(run)) == ["sequential", *listed]
    assert "shapes (synthetic)" in run.stdout
    assert "warning: partime" in run.stderr

    assert runs["sequential"]["balance"] == [8]
    assert runs["sequential"]["options"]["microbatches"] is None
    assert len(runs["interleaved"]["balance"]) == 6
    assert len({tuple(runs[name]["balance"]) for name in listed if name != "interleaved"}) == 1
    assert (runs["online"]["options"]["clip_norm"], runs["online"]["microbatches"]) == (0.1, 3)
    assert runs["pipedream"]["options"]["clip_norm"] is None
    assert "(pipedream cannot clip" in run.stdout
    assert "(gpipe splits a batch in 3" in run.stdout
    assert "interleaved, 2 stages of 3 chunks, 3 micro-batches" in run.stdout

    # Only the same weights, samples and clipping can give the same result.
    baseline = load_file(run.weights("sequential"))
    for name in ["1f1b", "interleaved", "gpipe", "zero-bubble"]:
        for key, tensor in load_file(run.weights(name)).items():
            assert abs(tensor - baseline[key]).max() < 1e-9, (name, key)


def test_a_run_that_diverges_does_not_stop_the_others(compare):
    # Clipping saves the exact schedules from a rate that ruins `pipedream`.
    run = compare(
        "--model lenet --schedule pipedream,1f1b --optimizer sgd --lr 1e6 --clip-norm 1e-8 "
        "--steps 30",
        status=1,
    )
    statuses = [each["status"] for each in run.summary()["runs"]]
    assert statuses == ["completed", "diverged", "completed"]
    assert "diverged at step" in table_of(run)["pipedream"]
    assert table_of(run)["1f1b"].rstrip("*").endswith("x")


def test_overwrite_removes_the_folders_of_an_earlier_comparison(compare):
    first = compare("--schedule online,gpipe --stages 3 --balance equal")
    assert first.summary()["runs"][1]["balance"] == [5, 5, 4]
    (first.out / "gpipe" / "notes.txt").write_text("mine")
    compare("--schedule 1f1b --plan out/online/plan.json --overwrite")
    assert not (first.out / "online" / "metrics.csv").exists()
    assert [path.name for path in (first.out / "gpipe").iterdir()] == ["notes.txt"]
    assert [each["balance"] for each in first.summary()["runs"]] == [[14], [5, 5, 4]]


def test_a_signal_ends_the_whole_comparison(compare, tmp_path):
    with compare.start("--epochs 10000", stderr=subprocess.PIPE, text=True) as process:
        assert any("epoch 1," in line for line in process.stderr)
        process.terminate()
        assert process.wait(60) == 128 + signal.SIGTERM
    summary = json.loads((tmp_path / "out" / "summary.json").read_text())
    assert summary["status"] == "stopped"
    assert [each["schedule"] for each in summary["runs"]] == ["sequential"]


def test_the_baseline_names_its_threads_and_keeps_them_when_it_resumes(compare, train):
    first = compare("--stages 2")
    threads = first.summary()["runs"][0]["threads_per_stage"]
    assert f"cpu, {threads} thread" in first.stdout.split("schedule  online")[0]
    resumed = compare("--stages 2 --epochs 2 --resume")
    assert resumed.summary()["runs"][0]["threads_per_stage"] == threads
    alone = train(f"--schedule sequential --threads {threads} --epochs 2", out="alone")
    assert resumed.weights("sequential").read_bytes() == alone.weights().read_bytes()


def test_a_speed_up_beside_busy_programs_is_marked(compare):
    if not Path("/proc/self/schedstat").exists():
        pytest.skip("this kernel keeps no scheduler statistics")
    flags = "--balance 7,7 --threads 2 --samples 3200"
    with contextlib.ExitStack() as rivals:
        for _ in range(2 * len(os.sched_getaffinity(0))):
            rival = rivals.enter_context(subprocess.Popen([sys.executable, "-c", "while 1: pass"]))
            rivals.callback(rival.kill)
        run = compare(flags)
    baseline, online = run.summary()["runs"]
    assert min(baseline["contention"], online["contention"]) > 0.1
    assert (baseline["speed_up_contended"], online["speed_up_contended"]) == (False, True)
    assert table_of(run)["online"].endswith("x*")
    assert "(* contended: sequential lost" in run.stdout
    assert "Measured under contention" in (run.out / "report.html").read_text()
    # A finished run keeps its figures, and so their mark.
    assert table_of(compare(f"{flags} --resume"))["online"].endswith("x*")


def test_shapes_can_be_learnt(compare):
    run = compare("--balance 3,3,3,5 --samples 10000 --test-samples 500 --lr-schedule linear")
    assert all(each["test_accuracy"] > 0.4 for each in run.summary()["runs"])


def test_cifar10_can_be_learnt(compare, real_data):
    run = compare(
        f"--data {real_data} --balance 3,3,3,5 --samples 10500 --test-samples 1000 "
        "--lr 0.002 --lr-schedule linear --normalize"
    )
    for each in run.summary()["runs"]:
        assert (each["dataset"], each["synthetic"]) == ("cifar10", False)
        assert each["test_accuracy"] > 0.4
