"""Tensors as people save them: sorted, split, padded, soft, and with bad numbers."""

import csv

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file
from torch import nn

pytestmark = pytest.mark.filterwarnings("ignore:`torch.jit.*deprecated")
MLP = "--model mlp.pt --balance 2,1"


class RootOfZero(nn.Module):
    def forward(self, x):
        return torch.sqrt(torch.relu(x) + 0.0 * x)


@pytest.fixture
def net(tmp_path):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(6, 8), nn.ReLU(), nn.Linear(8, 4))
    torch.jit.script(model).save(tmp_path / "mlp.pt")
    return model


@pytest.fixture
def put(tmp_path):
    def put_tensors(name, inputs, targets=None):
        tensors = {"inputs": inputs} | ({} if targets is None else {"targets": targets})
        (tmp_path / name).parent.mkdir(exist_ok=True)
        save_file({key: each.clone() for key, each in tensors.items()}, tmp_path / name)

    return put_tensors


def rows(count):
    inputs = torch.randn(count, 6)
    return inputs, inputs[:, :4].argmax(1)


def outputs(net, run, inputs):
    net.load_state_dict(load_file(run.weights()))
    return net(inputs).detach()


def assert_scores(run, logits, targets, loss):
    counted = targets != -100
    right = (logits.argmax(1) == targets)[counted].double().mean().item()
    assert run.summary()["test_accuracy"] == pytest.approx(right)
    assert run.summary()["test_loss"] == pytest.approx(loss.item(), 1e-4)


def test_a_sorted_file_is_held_out_and_limited_evenly(train_on_all, evaluate_all, net, put):
    inputs, targets = torch.randn(200, 6), torch.arange(200) // 50
    put("sorted.safetensors", inputs, targets)
    held = torch.arange(200) % 50 >= 45
    run = train_on_all(f"{MLP} --data sorted.safetensors")
    logits = outputs(net, run, inputs)
    assert_scores(run, logits[held], targets[held], F.cross_entropy(logits[held], targets[held]))

    flags = f"{MLP} --data sorted.safetensors --init out/model.safetensors"
    assert_scores(evaluate_all(flags, out="all"), logits, targets, F.cross_entropy(logits, targets))
    some = evaluate_all(f"{flags} --test-samples 5 --predictions some/five.csv", out="some")
    with (some.out / "five.csv").open() as file:
        assert [row["name"] for row in csv.DictReader(file)] == ["0", "50", "100", "150", "1"]


def test_training_watches_val_and_evaluation_takes_test(train_on_all, evaluate_all, net, put):
    put("data/train.safetensors", *rows(40))
    put("data/valid.safetensors", *rows(7))
    assert train_on_all(f"{MLP} --data data").summary()["test_samples"] == 7
    put("data/test.safetensors", *rows(9))
    run = train_on_all(f"{MLP} --data data --overwrite")
    assert "7 validation samples" in run.stdout
    flags = f"{MLP} --data data --init out/model.safetensors --overwrite"
    assert "testing on data/test.safetensors" in evaluate_all(flags, out="tested").stderr
    put("data/test.safetensors", rows(9)[0])
    assert evaluate_all(flags, out="tested").summary()["test_samples"] == 7


def test_probabilities_get_cross_entropy_unless_told(train_on_all, net, put):
    inputs, classes = rows(150)
    soft = 0.9 * torch.eye(4)[classes] + 0.025
    for split in ("train", "test"):
        put(f"data/{split}.safetensors", inputs, soft)
    run = train_on_all(f"{MLP} --data data")
    assert "loss      cross-entropy" in run.stdout
    logits = outputs(net, run, inputs)
    assert_scores(run, logits, classes, F.cross_entropy(logits, soft))
    other = train_on_all(f"{MLP} --data data --loss mse", out="other")
    loss = F.mse_loss(outputs(net, other, inputs), soft)
    assert other.summary()["test_loss"] == pytest.approx(loss.item(), 1e-4)


def test_minus_100_is_ignored_even_for_a_whole_batch(train_on_all, net, put):
    inputs, targets = rows(150)
    targets[:70] = -100
    for split in ("train", "test"):
        put(f"data/{split}.safetensors", inputs, targets)
    run = train_on_all(f"{MLP} --data data --no-shuffle --label-smoothing 0.1")
    logits = outputs(net, run, inputs)
    assert_scores(run, logits, targets, F.cross_entropy(logits, targets, label_smoothing=0.1))


def test_weights_load_under_a_prefix_and_without_a_passing_buffer(evaluate_all, net, put, tmp_path):
    net[1].register_buffer("mask", torch.ones(3), persistent=False)
    torch.jit.script(net).save(tmp_path / "mlp.pt")
    weights = {f"module.{name}": 2 * tensor for name, tensor in net.state_dict().items()}
    save_file(weights, tmp_path / "ddp.safetensors")
    inputs, targets = rows(20)
    put("rows.safetensors", inputs, targets)
    run = evaluate_all(f"{MLP} --data rows.safetensors --init ddp.safetensors")
    net.load_state_dict({name.removeprefix("module."): each for name, each in weights.items()})
    assert_scores(run, net(inputs), targets, F.cross_entropy(net(inputs), targets))


@pytest.mark.parametrize("number", [float("inf"), float("nan")])
def test_a_test_sample_that_is_not_finite_is_named(train_on_all, put, number):
    images, targets = torch.randn(12, 3, 8, 8), torch.arange(12) % 2
    put("data/train.safetensors", images, targets)
    images[7, 1, 2, 3] = number
    put("data/test.safetensors", images, targets)
    run = train_on_all("--data data --balance 7,7", status=2)
    assert "row 7 of data/test.safetensors" in run.stderr


@pytest.mark.usefixtures("net")
def test_a_gradient_that_is_never_finite_fails_the_run(train_on_all, put, tmp_path):
    model = nn.Sequential(nn.Linear(6, 8), RootOfZero(), nn.Linear(8, 4))
    torch.jit.script(model).save(tmp_path / "mlp.pt")
    put("rows.safetensors", *rows(200))
    flags = f"{MLP} --data rows.safetensors --overwrite"
    assert "layer '1'" in train_on_all(flags, status=1).stderr
    run = train_on_all(f"{flags} --on-nonfinite skip", status=1)
    assert run.summary()["skipped_steps"] == run.summary()["steps"] == 6


def test_other_files_get_the_kinds_of_data(train_on_all, tmp_path):
    (tmp_path / "notes.txt").write_text("to do")
    assert "a folder of images" in train_on_all("--data notes.txt", status=2).stderr
