"""What must never be lost, and what must be refused at once."""

import json
import re
import shutil
import subprocess

import pytest

FLAGS = "--model mnist-small --resolution 8 --balance 3,-1"


def contents(folder):
    files = (file for file in folder.rglob("*") if file.is_file())
    return {file: file.read_bytes() for file in files if file.name != ".millrace.lock"}


def assert_refused_untouched(program, flags, cause):
    before = contents(program.folder)
    assert cause in program(flags, status=2).stderr
    assert contents(program.folder) == before


@pytest.mark.parametrize("name", ["metrics.csv", "summary.json", "plan.json", "report.html"])
def test_resuming_leaves_ones_own_files(train, tmp_path, name):
    (tmp_path / "out").mkdir()
    (tmp_path / "out" / name).write_text("mine")
    assert_refused_untouched(train, f"{FLAGS} --resume", name)


def test_a_lost_checkpoint_is_no_fresh_start(train):
    run = train(FLAGS)
    run.weights().unlink()
    (run.out / "checkpoint/checkpoint.json").unlink()
    assert_refused_untouched(train, f"{FLAGS} --resume", "without its checkpoint.json")
    shutil.rmtree(run.out / "checkpoint")
    assert_refused_untouched(train, f"{FLAGS} --resume", "but no checkpoint")


@pytest.mark.parametrize(("file", "lr"), [("model", 1e15), ("checkpoint/weights-1", 1e4)])
def test_diverged_weights_never_replace_the_good_ones(train, file, lr):
    good = train(FLAGS).out / f"{file}.safetensors"
    before = good.read_bytes()
    train(f"{FLAGS} --overwrite --init {good} --optimizer sgd --lr {lr} --steps 1", status=1)
    assert good.read_bytes() == before


@pytest.mark.parametrize("name", ["train", "compare"])
def test_resuming_a_finished_run_writes_nothing_and_frees_a_killed_saves_room(request, name):
    program = request.getfixturevalue(name)
    out = program(FLAGS).out
    before = {file: file.stat().st_mtime_ns for file in contents(out)}
    checkpoint = next(out.rglob("checkpoint"))
    shutil.copy(checkpoint / "weights-1.safetensors", checkpoint / "weights-2.safetensors")
    program(f"{FLAGS} --resume")
    assert {file: file.stat().st_mtime_ns for file in contents(out)} == before


def test_a_checkpoints_notes_do_not_grow_with_the_tests(train):
    flags = f"{FLAGS} --batch-size 1 --test-samples 1 --eval-every 1 --log-every 1 --resume"
    flags += " --schedule 1f1b --checkpoint-every 50"
    run = train(f"{flags} --steps 200")
    assert len((run.out / "checkpoint/checkpoint.json").read_text()) < 10_000
    with (run.out / "checkpoint/rows.jsonl").open("a") as rows:
        rows.write("from a save that was killed")
    for steps in (300, 301):
        resumed = train(f"{flags} --steps {steps}")
        assert [row["step"] for row in resumed.metrics()] == list(range(1, steps + 1))


def test_partime_is_refused_where_drains_would_starve_the_first_stage(train):
    flags = "--model mnist-small --balance 3,3,4 --schedule partime --stream window --steps 64"
    assert "at least 8" in train(f"{flags} --checkpoint-every 4", status=2).stderr


@pytest.mark.parametrize(
    "flags",
    [
        "--model pixelnet --depth 10000000",
        "--resolution 100000",
        "--resolution 8000",
        "--outputs 2000000000",
        "--batch-size 100000000",
        "--input-shape 3,99999,99999",
        "--model resnet20 --batch-size 30000 --stages 2 --memory-limit 512MiB",
    ],
)
def test_sizes_beyond_a_limit_are_refused_under_a_cap_on_memory(speedup, flags):
    capped = ["prlimit", f"--data={2 << 30}", *speedup.command(flags)]
    done = subprocess.run(capped, cwd=speedup.folder, capture_output=True, text=True)
    assert done.returncode == 2, done.stderr
    assert re.search("limit|from 1 to", done.stderr)


@pytest.mark.parametrize("name", ["train", "compare", "evaluate", "balance", "speedup"])
def test_help_fits_80_columns(request, name):
    text = request.getfixturevalue(name)("--help", out="").stdout
    assert "--out DIR" in text
    assert max(map(len, text.splitlines())) <= 80


def test_the_terminal_and_the_report_rank_the_cuts_alike_in_80_columns(balance):
    run = balance("--model resnet20 --resolution 8 --batch-size 4 --stages 4 --seconds 0.05")
    tables = run.stdout.split("\n\n")[1::2]
    assert max(len(line) for table in tables for line in table.splitlines()) <= 80
    shown = re.findall(r"(\d+\.\d\d)x$", tables[-1], re.MULTILINE)
    strategies = json.loads((run.out / "summary.json").read_text())["strategies"]
    assert shown == [f"{each['slowdown']:.2f}" for each in strategies]
    assert all(f"{each}×" in (run.out / "report.html").read_text() for each in shown)
