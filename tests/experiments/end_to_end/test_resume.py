"""Checkpoints and --resume, however a run ends."""

import fcntl
import json
import os
import resource
import shutil
import signal
import subprocess
import time
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

FLAGS = (
    "--model mnist-dropout --resolution 12 --batch-size 16 --augment --normalize --balance 3,4,4"
)
FORMAT_1 = Path(__file__).parent / "format1"


def timeless(run):
    return [row | {"seconds": 0} for row in run.metrics()]


def saved_steps(folder):
    return json.loads((folder / "checkpoint/checkpoint.json").read_text())["steps"]


def contents(folder):
    return {file: file.read_bytes() for file in folder.rglob("*") if file.is_file()}


def await_first_test(process):
    assert any(", step " in line for line in process.stderr)


def test_kills_at_any_moment_change_no_bit_and_repeat_no_row(train):
    flags = (
        f"{FLAGS} --lr-schedule cosine --epochs 40 --checkpoint-every 2 --eval-every 48 --resume"
    )
    flags += " --test-samples 8"
    for pause in [0, 0.011, 0.023, 0.037]:
        with train.start(flags, stderr=subprocess.PIPE, text=True) as process:
            await_first_test(process)
            time.sleep(pause)
            process.kill()
        assert process.returncode == -signal.SIGKILL
    resumed, whole = train(flags), train(flags, out="whole")
    assert "resumed   at step" in resumed.stdout
    assert resumed.weights().read_bytes() == whole.weights().read_bytes()
    assert timeless(resumed) == timeless(whole)
    assert len(contents(resumed.out)) == len(contents(whole.out))


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1])
def test_a_signal_saves_and_stops(train, tmp_path, number):
    flags = f"{FLAGS} --epochs 10000 --checkpoint-seconds 1000"
    with train.start(flags, stderr=subprocess.PIPE, text=True) as process:
        await_first_test(process)
        process.send_signal(number)
        assert process.wait(60) == 128 + number
    summary = json.loads((tmp_path / "out/summary.json").read_text())
    assert summary["status"] == "stopped"
    assert saved_steps(tmp_path / "out") == summary["steps"] >= 6
    assert (tmp_path / "out/model.safetensors").exists()


def test_a_test_that_a_signal_cut_short_is_made_up_for(train, tmp_path):
    flags = "--balance 7,7 --samples 64 --test-samples 2000 --eval-every 32 --checkpoint-every 1"
    with train.start(f"{flags} --steps 1000", stderr=subprocess.PIPE, text=True) as process:
        await_first_test(process)
        time.sleep(0.05)  # Nearly all of this run's time goes to testing.
        process.terminate()
        process.wait(60)
    steps = saved_steps(tmp_path / "out") + 1
    run = train(f"{flags} --steps {steps} --resume")
    assert [row["step"] for row in run.metrics()] == list(range(1, steps + 1))


def test_a_second_run_is_kept_out_until_the_first_dies(train):
    with train.start("--epochs 10000", stderr=subprocess.PIPE, text=True) as process:
        await_first_test(process)
        assert "another run is writing" in train("--overwrite", status=2).stderr
        process.kill()
    train("--overwrite")


def test_a_second_signal_aborts(train, tmp_path):
    # Standard output is a full pipe, so the run hangs at its first line and can never stop itself.
    unread, pipe = os.pipe()
    os.write(pipe, bytes(fcntl.fcntl(pipe, fcntl.F_GETPIPE_SZ)))
    with train.start("--balance 7,7", stdout=pipe) as process:
        while not (tmp_path / "out").exists():
            assert process.poll() is None
            time.sleep(0.05)
        process.send_signal(signal.SIGINT)
        with pytest.raises(subprocess.TimeoutExpired):
            process.wait(1.5)
        process.send_signal(signal.SIGTERM)
        assert process.wait(60) == 128 + signal.SIGTERM
    os.close(unread)
    os.close(pipe)


def test_a_finished_run_stays_and_a_longer_one_keeps_its_plan(train):
    first = train("--stages 3 --resume")
    before = first.weights().read_bytes(), first.metrics(), first.summary()
    again = train("--resume --stages 2")
    assert (again.weights().read_bytes(), again.metrics()) == before[:2]
    for key in ["status", "test_loss", "train_seconds", "balance", "per_stage"]:
        assert again.summary()[key] == before[2][key]

    longer = train("--resume --epochs 3")
    assert longer.summary()["balance"] == before[2]["balance"]
    whole = train("--epochs 3 --plan out/plan.json", out="whole")
    assert longer.weights().read_bytes() == whole.weights().read_bytes()
    assert timeless(longer) == timeless(whole)


def test_exact_schedules_go_on_with_other_stages(train):
    flags = "--model mnist-dropout --resolution 12 --dtype float64 --augment --optimizer adadelta"
    flags += " --max-microbatch-size 12 --lr-schedule step --gamma 0.7"
    train(f"{flags} --schedule 1f1b --stages 4 --epochs 1")
    resumed = train(f"{flags} --schedule zero-bubble --stages 2 --epochs 2 --resume")
    whole = train(f"{flags} --schedule 1f1b --stages 1 --epochs 2", out="whole")
    assert (resumed.summary()["stages"], resumed.summary()["microbatches"]) == (2, 3)
    weights = load_file(resumed.weights())
    for name, expected in load_file(whole.weights()).items():
        np.testing.assert_allclose(weights[name], expected, rtol=0, atol=1e-9, equal_nan=False)


def test_changes_and_damage_are_named_and_cost_nothing(train):
    out = train("--balance 7,7 --epochs 2").out
    before = contents(out)
    for flags, names in [
        ("--epochs 2 --lr 0.01 --seed 1", ["--lr was 0.001 and is now 0.01", "--seed was 0"]),
        ("--epochs 2 --schedule 1f1b", ["--schedule was online"]),
        ("--epochs 1", ["at step 6", "--epochs"]),
    ]:
        refusal = train(f"--resume {flags}", status=2).stderr
        assert all(name in refusal for name in names), refusal
    assert contents(out) == before

    (file,) = out.glob("checkpoint/optimizer-*")
    file.write_bytes(file.read_bytes()[:-1] + b"\x01")
    assert f"{file.name} is damaged" in train("--resume --epochs 3", status=2).stderr


def test_parts_without_their_manifest_are_kept_unless_the_first_save_was_cut_off(train):
    for epochs, status in [(2, 2), (1, 0)]:
        out = train(f"--balance 7,7 --epochs {epochs} --overwrite").out
        (out / "model.safetensors").unlink()
        (out / "checkpoint/checkpoint.json").unlink()
        summary = json.loads((out / "summary.json").read_text()) | {"checkpoint_saved": False}
        (out / "summary.json").write_text(json.dumps(summary))
        run = train("--balance 7,7 --resume", status=status)
        assert ("without its checkpoint.json" if status else "starts again") in run.stderr
        assert (out / f"checkpoint/weights-{epochs}.safetensors").exists()


def test_starting_weights_with_another_normalisation_are_refused(train):
    train("--balance 7,7 --normalize", out="first")
    train("--balance 7,7 --normalize --samples 32", out="second")
    train("--balance 7,7 --init first/model.safetensors")
    refusal = train("--resume --epochs 2 --init second/model.safetensors", status=2).stderr
    assert "--init was given, with the mean" in refusal


def test_a_killed_longer_run_leaves_no_report_of_the_shorter(train):
    out = train("--balance 7,7").out
    with train.start("--resume --epochs 10000", stderr=subprocess.PIPE, text=True) as process:
        await_first_test(process)
        process.kill()
    assert not (out / "report.html").exists()


def test_a_full_disk_leaves_the_last_checkpoint(train, tmp_path):
    def leave_no_room_for_the_optimizer():
        resource.setrlimit(resource.RLIMIT_FSIZE, (250_000, 250_000))

    train("--balance 7,7")
    options = {"stderr": subprocess.PIPE, "preexec_fn": leave_no_room_for_the_optimizer}
    with train.start("--resume --epochs 2", **options) as process:
        assert b"cannot write" in process.stderr.read()
    assert process.returncode == 1
    assert saved_steps(tmp_path / "out") == 3
    assert [row["step"] for row in train("--resume --epochs 2").metrics()] == [3, 6]


def test_a_comparison_goes_on(compare):
    flags = "--schedule online,1f1b --stages 3 --threads 2"
    out = compare(flags).out
    assert "1f1b, which --schedule" in compare("--schedule online --resume", status=2).stderr
    (out / "summary.json").write_text("")
    resumed = compare(f"{flags} --epochs 2 --resume")
    whole = compare(f"{flags} --epochs 2 --plan out/online/plan.json", out="whole")
    for name in ["sequential", "online", "1f1b"]:
        assert resumed.weights(name).read_bytes() == whole.weights(name).read_bytes()


def save_tiny_images(tmp_path):
    for name, count in [("train", 96), ("test", 120)]:
        pixels = (np.arange(count * 16) * 37 % 251).astype(np.uint8).reshape(count, 1, 4, 4)
        tensors = {"inputs": pixels, "targets": pixels[:, 0, 0, 0].astype(np.int64) // 128}
        save_file(tensors, tmp_path / f"{name}.safetensors")


def test_format_1_opens_whole(train, tmp_path):
    """format1/ came from these flags with `--steps 4`. It must never be made again."""
    save_tiny_images(tmp_path)
    flags = "--data . --model mnist-small --normalize --augment --lr 0.01 --seed 5"
    shutil.copytree(FORMAT_1, tmp_path / "out/checkpoint")
    run = train(f"{flags} --steps 8 --resume")
    assert run.summary()["balance"] == [2, 3, 5]
    rule = {"delay": 1, "damping": 1, "reach": 1.5, "ramp": 100, "trial_steps": False}
    assert run.summary()["online"] == rule
    assert [row["step"] for row in run.metrics()] == [3, 4, 6, 8]
    assert run.summary()["test_loss"] == pytest.approx(0.69472, rel=1e-4)
    # Without the optimizer's state, the weights would move by 0.69.
    before = load_file(FORMAT_1 / "weights-2.safetensors")["fc1.weight"]
    moved = np.linalg.norm(load_file(run.weights())["fc1.weight"] - before)
    assert moved == pytest.approx(0.6076, rel=1e-3)


def test_a_comparison_of_format_1_keeps_the_exact_schedules_flags_from_online(compare, tmp_path):
    save_tiny_images(tmp_path)
    shutil.copytree(FORMAT_1, tmp_path / "out/online/checkpoint")
    run = compare(
        "--data . --model mnist-small --normalize --augment --lr 0.01 --seed 5 --steps 8 --resume "
        "--schedule online,1f1b --microbatches 8 --clip-norm 1"
    )
    _, online, exact = run.summary()["runs"]
    assert (online["microbatches"], exact["microbatches"]) == (1, 8)
    assert online["test_loss"] == pytest.approx(0.69472, rel=1e-4)


def test_format_2_opens_whole(train, tmp_path):
    """format2/ came from these flags with `--steps 4`. It must never be made again."""
    save_tiny_images(tmp_path)
    flags = "--data . --model mnist-small --normalize --stream window --batch-size 64 --lr 0.01"
    shutil.copytree(FORMAT_1.with_name("format2"), tmp_path / "out/checkpoint")
    run = train(f"{flags} --seed 5 --steps 8 --resume")
    summary = run.summary()
    assert (summary["balance"], summary["microbatches"]) == ([2, 3, 5], 4)
    assert summary["test_loss"] == pytest.approx(0.11116, rel=1e-3)
    assert summary["fresh_accuracy"] == pytest.approx(37 / 71)
    assert (run.out / "train.csv").read_text().splitlines()[1].startswith("1,64,")
