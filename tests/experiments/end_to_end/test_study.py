"""Several seeds and numbers of stages in one command, and the curves of a run."""

import csv
import statistics

import numpy as np
import pytest
from safetensors.numpy import save_file

STUDY = "--model lenet --stages 2,4 --seeds 3,5,8 --balance equal --threads 1 --lr 0.01"


def train_rows(folder):
    with (folder / "train.csv").open() as file:
        return [{key: float(cell) for key, cell in row.items()} for row in csv.DictReader(file)]


def test_a_study_pairs_each_run_with_its_seeds_baseline(compare, train):
    study = compare(STUDY)
    summary = study.summary()
    runs = dict(zip(summary["folders"], summary["runs"], strict=True))
    assert list(runs)[:4] == [
        "sequential-seed3",
        "online-stages2-seed3",
        "online-stages4-seed3",
        "sequential-seed5",
    ]
    groups = summary["groups"]
    assert [(each["schedule"], each["stages"], each["completed"]) for each in groups] == [
        ("sequential", 1, 3),
        ("online", 2, 3),
        ("online", 4, 3),
    ]
    pairs = [(runs[f"online-stages4-seed{s}"], runs[f"sequential-seed{s}"]) for s in (3, 5, 8)]
    for key, name in [("test_accuracy", "difference"), ("test_loss", "loss_difference")]:
        differences = [own[key] - baseline[key] for own, baseline in pairs]
        assert groups[2][f"{name}_mean"] == pytest.approx(statistics.mean(differences))
        assert groups[2][f"{name}_error"] == pytest.approx(statistics.stdev(differences) / 3**0.5)
    assert groups[2]["loss_difference_error"] > 0
    assert groups[2]["speed_up"] == pytest.approx(
        statistics.mean(baseline["train_seconds"] / own["train_seconds"] for own, baseline in pairs)
    )
    assert study.stdout.splitlines()[-1].split()[:4] == [
        "online",
        "4",
        "3",
        f"{100 * groups[2]['test_accuracy_mean']:.2f}%",
    ]
    report = (study.out / "report.html").read_text()
    assert "Test accuracy against stages" in report
    assert "Speed-up against stages" in report
    assert "class='run1 error'" in report

    alone = train("--model lenet --stages 4 --balance equal --lr 0.01 --seed 8", out="alone")
    assert alone.weights().read_bytes() == study.weights("online-stages4-seed8").read_bytes()


def test_a_study_resumes_grows_and_is_overwritten(compare):
    first = compare(f"{STUDY} --stages 2 --seeds 3,5")
    before = first.summary()["runs"][1]
    grown = compare(f"{STUDY} --resume").summary()
    assert len(grown["runs"]) == 9
    assert grown["runs"][1]["train_seconds"] == before["train_seconds"]
    assert "seed8" in compare(f"{STUDY} --seeds 3,5 --resume", status=2).stderr

    single = compare(f"{STUDY} --stages 2 --seeds 5 --overwrite")
    assert {path.name for path in single.out.iterdir() if path.is_dir()} == {"sequential", "online"}
    assert [each["seed"] for each in single.summary()["runs"]] == [5, 5]
    assert single.summary()["groups"][1]["difference_error"] is None


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--seeds 1,1", "each seed once"),
        ("--stages 2,2", "each number once"),
        ("--seeds 1,2 --seed 3", "--seed cannot apply beside --seeds"),
        ("--stages 2,99", "at most 14 stages"),
    ],
)
def test_a_wrong_study_trains_nothing(compare, flags, cause):
    run = compare(flags, status=2)
    assert cause in run.stderr
    assert not run.out.exists()


def test_training_is_logged_as_it_goes_and_once_after_resuming(train):
    flags = "--model lenet --schedule sequential --threads 1 --batch-size 8 --warmup-steps 8"
    whole = train(f"{flags} --log-every 5", out="whole")
    rows = train_rows(whole.out)
    assert [row["step"] for row in rows] == [5, 10, 12]
    assert [row["lr"] for row in rows] == pytest.approx([0.001 * 5 / 8, 0.001, 0.001])
    mean = np.average([row["train_loss"] for row in rows], weights=[5, 5, 2])
    assert mean == pytest.approx(whole.metrics()[0]["train_loss"])

    train(f"{flags} --log-every 5 --steps 5")
    resumed = train_rows(train(f"{flags} --log-every 5 --resume").out)
    assert [row["train_loss"] for row in resumed] == [row["train_loss"] for row in rows]
    assert len(train_rows(train(f"{flags} --steps 300", out="long").out)) == 100


def test_a_window_that_is_learnt_by_heart_has_the_fresh_accuracy_of_chance(train, records):
    flags = "--data data --model lenet --stream window --batch-size 16 --samples 120 --lr 0.003"
    first = train(flags)
    fresh = first.summary()["fresh_accuracy"]
    # The labels are random. Each of the 120 samples counts once.
    assert fresh < 0.2 < first.metrics()[-1]["train_accuracy"]
    assert fresh * 120 == pytest.approx(round(fresh * 120))
    assert train(f"{flags} --epochs 2 --resume").summary()["fresh_accuracy"] == fresh
    assert train("--model lenet", out="batches").summary()["fresh_accuracy"] is None


def test_without_learning_the_fresh_accuracy_is_that_of_a_test_on_the_same_samples(train, tmp_path):
    random = np.random.default_rng(0)
    tensors = {
        "inputs": random.integers(0, 256, (96, 1, 8, 8), dtype=np.uint8),
        "targets": random.integers(0, 2, 96),
    }
    for split in ("train", "test"):
        save_file(tensors, tmp_path / f"{split}.safetensors")
    flags = "--data . --model mnist-small --stream window --batch-size 7 --lr 0 --test-samples 96"
    summary = train(flags).summary()
    assert summary["fresh_accuracy"] == summary["test_accuracy"]


def test_the_choices_of_online_are_shown_saved_and_kept_on_other_stages(train):
    flags = "--model lenet --batch-size 256 --samples 256 --balance equal --resume"
    first = train(f"{flags} --stages 8")
    rule = "rule      delay 2 a stage, damping 0.6, reach 4, ramp 0, trial steps"
    assert f"online, 8 stages, 16 micro-batches\n{rule}" in first.stdout
    for summary in (first.summary(), train(f"{flags} --stages 2 --epochs 2").summary()):
        assert (summary["microbatches"], summary["online"]["delay"]) == (16, 2)


def test_gpt_tiny_trains_with_the_default_schedule(train, tmp_path):
    tokens = (np.arange(200)[:, None] + np.arange(9)) % 10
    tensors = {"inputs": tokens[:, :-1].copy(), "targets": tokens[:, 1:].copy()}
    save_file(tensors, tmp_path / "tokens.safetensors")
    run = train(
        "--data tokens.safetensors --model gpt-tiny --stages 4 --balance equal --optimizer adamw "
        "--clip-norm 1 --batch-size 8 --steps 60 --test-samples 20"
    )
    assert (run.summary()["schedule"], run.summary()["microbatches"]) == ("online", 4)
    assert run.summary()["test_accuracy"] > 0.9


def test_a_data_sets_train_csv_is_never_replaced(train, speedup, tmp_path):
    (tmp_path / "out").mkdir()
    (tmp_path / "out/train.csv").write_text("image,label\n")
    for flag in ("--overwrite", "--resume"):
        assert "train.csv is not from millrace" in train(flag, status=2).stderr
    speedup("--model lenet --stages 1 --overwrite")
    assert (tmp_path / "out/train.csv").read_text() == "image,label\n"


def test_a_limit_on_the_micro_batches_never_makes_them_larger(train):
    flags = "--model lenet --batch-size 96 --balance 2,2,4 --overwrite --max-microbatch-size"
    for limit, count in [(96, 6), (48, 6), (8, 12)]:
        assert train(f"{flags} {limit}").summary()["microbatches"] == count
