"""millrace-train: its files, and each way in which a run can end."""

import os
import pty
import signal
import subprocess

import pytest

DIVERGES = "--model lenet --optimizer sgd --lr 1e30"


def test_files_and_counts(train):
    run = train("--balance 3,-1 --samples 70 --epochs 2 --lr_schedule=linear --seed 3")
    summary = run.summary()
    expected = {
        "format_version": 1,
        "status": "completed",
        "seed": 3,
        "model": "convnet",
        "dataset": "shapes",
        "synthetic": True,
        "schedule": "online",
        "stages": 2,
        "balance": [3, 11],
        "microbatches": 1,
        "devices": ["cpu", "cpu"],
        "steps": 6,
        "samples_seen": 140,
        "test_samples": 120,
    }
    assert {key: summary[key] for key in expected} == expected
    assert summary["samples_per_second"] == pytest.approx(140 / summary["train_seconds"])
    assert summary["options"]["lr_schedule"] == "linear"
    assert "shapes (synthetic)" in run.stdout

    header = "step,samples_seen,epoch,seconds,lr,train_loss,train_accuracy,test_loss,test_accuracy"
    first, last = run.metrics()
    assert ",".join(first) == header
    assert (first["step"], first["samples_seen"], first["epoch"]) == (3, 70, 1)
    assert (first["lr"], last["lr"]) == pytest.approx((0.001 * 4 / 6, 0.001 / 6))
    assert last["test_loss"] == summary["test_loss"]


def test_a_window_counts_new_samples_across_epochs(train):
    run = train(
        "--schedule partime --stream window --batch-size 8 --samples 20 --steps 30 --eval-every 15"
    )
    rows = [(row["step"], row["samples_seen"], row["epoch"]) for row in run.metrics()]
    assert rows == [(8, 15, 1), (23, 30, 2), (30, 37, 2)]
    assert "warning" not in run.stderr


def test_one_plan_gives_identical_bits_however_often_it_is_tested(train):
    flags = "--stages 4 --epochs 2 --batch-size 8"
    first = train(flags, out="first")
    again = train(f"{flags} --plan first/plan.json --eval-every 20", out="again")
    assert first.weights().read_bytes() == again.weights().read_bytes()

    other = train(f"{flags} --plan first/plan.json --seed 1", out="other")
    assert first.weights().read_bytes() != other.weights().read_bytes()


def test_overwrite_reads_its_inputs_first_and_keeps_other_files(train):
    first = train()
    before = first.weights().read_bytes()
    (first.out / "notes.txt").write_text("mine")
    second = train("--overwrite --init out/model.safetensors --plan out/plan.json")
    assert second.weights().read_bytes() != before
    assert len(second.metrics()) == 1
    assert (first.out / "notes.txt").read_text() == "mine"


def test_without_out_it_makes_a_new_folder(train, tmp_path):
    run = train("--dtype bfloat16 --optimizer adamw --samples 8 --test-samples 8", out="")
    (folder,) = (tmp_path / "runs").iterdir()
    assert f"runs/{folder.name}" in run.stdout
    assert (folder / "model.safetensors").exists()


def test_a_new_folder_is_named_after_the_model_in_a_file(train, evaluate, balance, tmp_path):
    train("--model lenet --balance 4,4")
    evaluate("--init out/model.safetensors --balance 4,4", out="")
    balance("--model resnet20 --batch-size 8 --seconds 0.05", out="measured")
    balance("--profile measured/profile.json --stages 2", out="")
    models = [folder.name.split("-", 2)[2] for folder in (tmp_path / "runs").iterdir()]
    assert sorted(models) == ["lenet", "resnet20"]


def test_divergence_names_the_step(train):
    run = train(f"{DIVERGES} --steps 50", status=1)
    summary = run.summary()
    assert summary["status"] == "diverged"
    assert summary["diverged_at_step"] == summary["steps"] + 1
    assert f"step {summary['diverged_at_step']}" in run.stderr
    assert summary["test_loss"] is None
    assert not run.weights().exists()


def test_skipping_does_not_hide_ruined_weights(train):
    summary = train(f"{DIVERGES} --steps 9 --samples 320 --on-nonfinite skip", status=1).summary()
    assert (summary["status"], summary["steps"]) == ("diverged", 9)
    assert summary["skipped_steps"] > 0


def test_nohup_keeps_it_running(train):
    def ignore_hangups():
        signal.signal(signal.SIGHUP, signal.SIG_IGN)

    options = {"stderr": subprocess.PIPE, "text": True, "preexec_fn": ignore_hangups}
    with train.start("--epochs 20", **options) as process:
        assert any("epoch 1," in line for line in process.stderr)
        process.send_signal(signal.SIGHUP)
        assert process.wait(60) == 0


def test_closed_streams_do_not_cost_the_files(train, tmp_path):
    unread, pipe = os.pipe()
    os.close(unread)
    process = train.start("", stdout=pipe, preexec_fn=lambda: os.close(2))
    os.close(pipe)
    assert process.wait(60) == 0
    assert len((tmp_path / "out" / "metrics.csv").read_text().splitlines()) == 2
    assert (tmp_path / "out" / "model.safetensors").exists()


def test_a_terminal_gets_a_bar(train):
    screen, terminal = pty.openpty()
    with train.start("--steps 100000", stderr=terminal, env=os.environ | {"TERM": "xterm"}) as run:
        os.close(terminal)
        shown = b""
        while b" left" not in shown:
            shown += os.read(screen, 4096)
        run.kill()
    os.close(screen)
    assert b"\ronline [" in shown


def test_help_and_version(train):
    assert "Example:" in train("--help").stdout
    version = train("--version").stdout
    assert all(word in version for word in ["millrace-train", "libtorch", "CUDA", "NCCL"])
