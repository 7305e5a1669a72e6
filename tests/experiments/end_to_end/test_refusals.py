"""Wrong input gets exit status 2 and one message, before anything is trained or written."""

import json
import shutil
import subprocess

import pytest


def assert_refused(run, *phrases):
    for phrase in phrases:
        assert phrase in run.stderr
    assert run.stderr.count("error:") == 1
    assert "frame #" not in run.stderr
    assert run.stdout == ""
    assert not run.out.exists()


@pytest.mark.parametrize(
    ("flags", "phrases"),
    [
        ("--lr fast", ["--lr", "'fast'"]),
        ("--model resnet21", ["resnet21", "resnet20"]),
        ("--model gpt-tiny", ["tokens"]),
        ("--model absent.pt", ["absent.pt"]),
        ("--init absent.safetensors", ["absent.safetensors", "No such file"]),
        ("--dataset cifar10", ["--data"]),
        ("--dataset shapes --data .", ["leave out --data"]),
        ("--data absent", ["absent does not exist", "--download"]),
        ("--balance 3,3,3", ["9", "14"]),
        ("--stages 3 --balance 7,7", ["3", "agree"]),
        ("--stages 15", ["15", "14"]),
        ("--stages 15 --balance equal", ["15", "14"]),
        ("--devices cuda:99", ["cuda:99"]),
        ("--schedule sequential --stages 2", ["sequential"]),
        ("--schedule pipedream --microbatches 2", ["pipedream", "micro-batch"]),
        ("--model resnet18 --stages 1 --batch-size 2 --samples 3", ["size 1", "--drop-last"]),
        ("--model resnet18 --stages 1 --batch-size 7 --samples 7 --schedule 1f1b", ["--microb"]),
    ],
)
def test_train_refuses(train, flags, phrases):
    assert_refused(train(flags, status=2), *phrases)


@pytest.mark.parametrize(
    ("flags", "phrase"),
    [
        ("--schedule sequential", "baseline"),
        ("--schedule pipedream,partime --clip-norm 1", "clip"),
        ("--schedule online,1f1b --chunks 2", "interleaved"),
        ("--schedule online,interleaved --stages 4 --chunks 4", "14"),
    ],
)
def test_compare_refuses_before_any_run(compare, flags, phrase):
    assert_refused(compare(flags, status=2), phrase)


def test_cut_off_data(train, records):
    assert_refused(train("--data data --samples 121", status=2), "cut off after 120")


def test_mislabelled_data(train, records, tmp_path):
    records["test"][-1, 0] = 10
    records["test"].tofile(tmp_path / "data" / "test_batch.bin")
    assert_refused(train("--data data", status=2), "record 120 has label 10")


def test_plans_that_do_not_fit(train, tmp_path):
    plan = json.loads((train("--balance 7,7", out="first").out / "plan.json").read_text())
    for flags, phrase in [
        ("--model lenet", "another model"),
        ("--balance 6,-1", "disagrees"),
        ("--stages 3", "agree"),
    ]:
        assert_refused(train(f"--plan first/plan.json {flags}", status=2), phrase)

    (tmp_path / "bad.json").write_text(json.dumps(plan | {"balance": "7,7"}))
    assert_refused(train("--plan bad.json", status=2), "bad.json", "balance")


def test_an_earlier_run_survives_every_refusal(train, tmp_path):
    earlier = tmp_path / "out" / "summary.json"
    earlier.parent.mkdir()
    earlier.write_text("earlier")
    assert "--overwrite" in train(status=2).stderr
    train("--overwrite --stages 15", status=2)
    assert list(earlier.parent.iterdir()) == [earlier]
    assert earlier.read_text() == "earlier"


def test_an_old_driver_is_an_error_unless_the_cpu_is_asked_for(train, tmp_path, monkeypatch):
    if "not built in" in train("--version").stdout or not shutil.which("cc"):
        pytest.skip("this needs a build with CUDA, and a C compiler")
    source = "int cuDriverGetVersion(int* version) { *version = 11040; return 0; }"
    compiler = ["cc", "-shared", "-fPIC", "-xc", "-", "-o", tmp_path / "libcuda.so.1"]
    subprocess.run(compiler, input=source, text=True, check=True)
    monkeypatch.setenv("LD_LIBRARY_PATH", str(tmp_path))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    train("--stages 1", out="asked")
    train.usual = "--samples 96 --test-samples 120 --stages 1"
    assert "the NVIDIA driver is for CUDA 11.4" in train(status=2).stderr
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert train().summary()["devices"] == ["cpu"]
