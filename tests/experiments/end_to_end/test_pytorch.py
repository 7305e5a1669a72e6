"""Weights and models pass between the programs and PyTorch, and mean the same in both."""

import json
import runpy
from collections import OrderedDict
from pathlib import Path

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch import nn
from torch.nn.functional import cross_entropy

pytestmark = pytest.mark.filterwarnings("ignore:`torch.jit.*deprecated")


def convnet(classes=10):
    torch.manual_seed(0)
    layers = []
    for inputs, outputs, stride in [(3, 16, 2), (16, 32, 2), (32, 32, 1), (32, 64, 2)]:
        convolution = nn.Conv2d(inputs, outputs, 3, stride, padding=1, bias=False)
        layers += [convolution, nn.BatchNorm2d(outputs), nn.ReLU()]
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(1024, classes))


def own_model(classes=10):
    torch.manual_seed(0)
    features = nn.Sequential(nn.Conv2d(3, 8, 5, stride=4), nn.BatchNorm2d(8), nn.ReLU())
    head = nn.Linear(8 * 7 * 7, classes)
    return nn.Sequential(OrderedDict(features=features, flatten=nn.Flatten(), head=head))


def tensors_of(records, mean=(0, 0, 0), std=(1, 1, 1)):
    images = torch.from_numpy(records[:, 1:]).reshape(-1, 3, 32, 32).double() / 255
    mean, std = torch.tensor([mean, std], dtype=torch.float64).reshape(2, 3, 1, 1)
    return (images - mean) / std, torch.from_numpy(records[:, 0]).long()


def stored_normalization(path):
    with safe_open(path, "pt") as file:
        return [json.loads(file.metadata()[f"normalize.{key}"]) for key in ["mean", "std"]]


def assert_same_score(run, model, images, labels):
    model.load_state_dict(load_file(run.weights()), strict=True)
    output = model.eval()(images.float())
    assert run.summary()["test_loss"] == pytest.approx(cross_entropy(output, labels).item(), 1e-4)
    assert run.summary()["test_accuracy"] == (output.argmax(1) == labels).sum().item() / len(labels)


def test_pytorch_gets_the_same_score_from_the_weights(train, records):
    run = train("--data data --stages 4 --normalize --epochs 3")
    mean, std = stored_normalization(run.weights())
    pixels, _ = tensors_of(records["train"][:96])
    assert mean == pytest.approx(pixels.mean((0, 2, 3)).tolist())
    assert std == pytest.approx(pixels.std((0, 2, 3), correction=0).tolist())
    assert_same_score(run, convnet(), *tensors_of(records["test"], mean, std))

    # Without --normalize, and with other samples to measure, the stored figures still apply.
    again = train("--data data --init out/model.safetensors --samples 8", out="again")
    assert stored_normalization(again.weights()) == [mean, std]
    assert_same_score(again, convnet(), *tensors_of(records["test"], mean, std))


@pytest.mark.parametrize(
    ("flags", "make_optimizer"),
    [
        ("--optimizer adamw", lambda parameters: torch.optim.AdamW(parameters, 0.01)),
        (
            "--optimizer sgd --momentum 0.9 --weight-decay 0.1",
            lambda parameters: torch.optim.SGD(parameters, 0.01, 0.9, weight_decay=0.1),
        ),
        (
            "--optimizer adadelta --weight-decay 0.1",
            lambda parameters: torch.optim.Adadelta(parameters, 0.01, weight_decay=0.1),
        ),
    ],
    ids=["adamw", "sgd", "adadelta"],
)
def test_sequential_equals_a_pytorch_loop(train, records, tmp_path, flags, make_optimizer):
    model = convnet()
    save_file(model.state_dict(), tmp_path / "init.safetensors")
    run = train(
        "--data data --samples 70 --no-shuffle --epochs 2 --schedule sequential --dtype float64 "
        f"--init init.safetensors --lr 0.01 --lr-schedule cosine {flags}"
    )

    optimizer = make_optimizer(model.double().parameters())
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, T_max=6)
    images, labels = tensors_of(records["train"][:70])
    for row in run.metrics():
        total_loss = correct = 0
        for inputs, targets in zip(images.split(32), labels.split(32), strict=True):
            optimizer.zero_grad()
            output = model(inputs)
            loss = cross_entropy(output, targets)
            loss.backward()
            optimizer.step()
            schedule.step()
            total_loss += loss.item() * len(targets)
            correct += (output.argmax(1) == targets).sum().item()
        assert (row["train_loss"], row["train_accuracy"]) == pytest.approx(
            (total_loss / 70, correct / 70)
        )
    torch.testing.assert_close(
        load_file(run.weights()), dict(model.state_dict()), rtol=0, atol=1e-9
    )


def test_init_needs_partial_for_another_head(train, tmp_path):
    state = convnet(classes=100).state_dict()
    save_file(state, tmp_path / "init.safetensors")
    refusal = train("--init init.safetensors", status=2).stderr
    assert "[100, 1024]" in refusal
    assert "--init-partial" in refusal

    run = train("--init init.safetensors --init-partial --lr 1e-12")
    torch.testing.assert_close(load_file(run.weights())["0.weight"], state["0.weight"])


def test_a_scripted_model_trains_and_loads_back(train, records, tmp_path):
    torch.jit.script(own_model()).save(tmp_path / "net.pt")
    run = train("--data data --model net.pt --balance 2,-1 --schedule 1f1b")
    trained = load_file(run.weights())
    assert not any(trained[name].equal(each) for name, each in own_model().state_dict().items())
    assert_same_score(run, own_model(), *tensors_of(records["test"]))


def test_a_model_in_evaluation_mode_gets_one_warning_or_if_traced_a_refusal(compare, tmp_path):
    torch.jit.trace(own_model().eval(), torch.zeros(2, 3, 32, 32)).save(tmp_path / "net.pt")
    assert "traced in evaluation mode" in compare("--model net.pt", status=2).stderr
    torch.jit.script(own_model().eval()).save(tmp_path / "net.pt")
    assert compare("--model net.pt --dtype float64").stderr.count("warning:") == 1


def test_a_model_with_too_few_outputs_is_refused(train, tmp_path):
    torch.jit.script(own_model(classes=9)).save(tmp_path / "net.pt")
    run = train("--model net.pt --samples 2 --test-samples 1", status=2)
    assert "a score for each class" in run.stderr
    assert not run.out.exists()


def test_the_gpu_hosts_check_of_torchscript_passes_on_the_cpu(train, tmp_path, monkeypatch):
    folder = Path(__file__).parents[3] / "tools/gpu-check"
    monkeypatch.syspath_prepend(folder)
    assert runpy.run_path(folder / "model_files.py")["check"](tmp_path, train.command("")[0], "cpu")
