"""Data in its layouts, downloads, and millrace-eval."""

import functools
import http.server
import threading

import pytest
import torch
from PIL import Image
from safetensors.torch import load_file, save_file
from torch import nn

pytestmark = pytest.mark.filterwarnings("ignore:`torch.jit.*deprecated")


def test_images_as_tensors_train_and_validate_as_they_do_in_records(
    train, evaluate, records, tmp_path
):
    for split, rows in records.items():
        images = torch.from_numpy(rows[:, 1:]).reshape(-1, 3, 32, 32).contiguous()
        labels = torch.from_numpy(rows[:, 0]).int()
        save_file({"inputs": images, "targets": labels}, tmp_path / f"{split}.safetensors")
    flags = "--model mnist-small --balance 3,-1 --normalize"
    plain = train(f"{flags} --data data", out="plain")
    first = train(f"{flags} --augment --data data")
    second = train(f"{flags} --augment --data test.safetensors", out="second")
    weights = load_file(first.weights())
    torch.testing.assert_close(load_file(second.weights()), weights, rtol=0, atol=0)
    assert not load_file(plain.weights())["fc2.weight"].equal(weights["fc2.weight"])

    # The model and the normalisation come from the weights' file.
    (tmp_path / "data/data_batch_1.bin").unlink()
    tested = evaluate("--data data --init out/model.safetensors --stages 3", out="tested").summary()
    assert (tested["test_samples"], tested["model"]) == (120, "mnist-small")
    assert tested["test_accuracy"] == first.summary()["test_accuracy"]
    assert tested["test_loss"] == pytest.approx(first.summary()["test_loss"], 1e-5)
    assert "--data" in evaluate("--init out/model.safetensors", out="no", status=2).stderr


def test_both_files_of_weights_bring_their_preprocessing_and_classes(train, evaluate, tmp_path):
    for name, level in [("ant", 40), ("bee", 200)]:
        for split in ["train", "test"]:
            (tmp_path / "pets" / split / name).mkdir(parents=True)
            for index in range(60):
                image = Image.new("L", (9 + index % 5, 12), level + index % 9)
                image.save(tmp_path / "pets" / split / name / f"{index}.png")
    (tmp_path / "pets/train/ant/notes.txt").touch()
    run = train("--data pets --model resnet20 --balance 9,-1 --resolution 8 --normalize")
    assert "left out, as no image of a class: pets/train/ant/notes.txt" in run.stderr
    for index, file in enumerate(["model", "checkpoint/weights-1"]):
        flags = f"--data pets --balance 9,-1 --init out/{file}.safetensors"
        tested = evaluate(flags, out=f"tested{index}").summary()
        assert tested["test_loss"] == pytest.approx(run.summary()["test_loss"], 1e-5)

    for split in ["train", "test"]:
        (tmp_path / "pets" / split / "ant").rename(tmp_path / "pets" / split / "emmet")
    assert "class 'emmet', which has no training" in evaluate(flags, out="no", status=2).stderr


def test_testing_neither_adds_a_normalisation_nor_replaces_the_training(train, evaluate):
    run = train("--balance 7,7")
    flags = "--balance 7,7 --init out/model.safetensors --normalize --overwrite"
    assert "holds a training run" in evaluate(flags, status=2).stderr
    tested = evaluate(flags, out="tested")
    assert "trained without --normalize" in tested.stderr
    assert tested.summary()["test_loss"] == pytest.approx(run.summary()["test_loss"], 1e-5)


def test_real_targets_get_the_mean_squared_error_on_the_last_tenth(train, tmp_path):
    torch.manual_seed(0)
    inputs = torch.randn(400, 5, dtype=torch.float64) * 30 + 100
    targets = (inputs[:, 0] - inputs[:, 1]) / 30
    save_file({"inputs": inputs, "targets": targets}, tmp_path / "table.safetensors")
    model = nn.Sequential(nn.Linear(5, 16), nn.Tanh(), nn.Linear(16, 1))
    torch.jit.script(model).save(tmp_path / "net.pt")
    flags = (
        "--data table.safetensors --samples 360 --test-samples 40 --normalize --lr 0.02 --epochs 10"
    )
    run = train(f"{flags} --model net.pt")

    model.load_state_dict(load_file(run.weights()))
    std, mean = torch.std_mean(inputs[:360], 0, correction=0)
    loss = nn.functional.mse_loss(model.double()((inputs[360:] - mean) / std)[:, 0], targets[360:])
    assert run.summary()["test_loss"] == pytest.approx(loss.item(), 1e-3)
    assert loss < targets.var() / 5
    assert run.summary()["test_accuracy"] is None
    assert run.metrics()[-1]["test_accuracy"] is None
    assert "need a model file" in train(flags, out="no", status=2).stderr


def test_tokens_train_the_decoder(train, tmp_path):
    tokens = torch.arange(1200 * 5).view(-1, 5) % 7
    save_file({"inputs": tokens, "targets": (tokens + 1) % 7}, tmp_path / "text.safetensors")
    run = train(
        "--data text.safetensors --model gpt-tiny --schedule 1f1b --balance 20,-1 --steps 30"
    )
    assert run.summary()["test_accuracy"] > 0.9


@pytest.mark.parametrize(
    ("tensors", "cause"),
    [
        ({"x": torch.ones(9, 2), "y": torch.ones(9)}, "no tensor 'inputs'"),
        ({"inputs": torch.ones(9, 2), "targets": torch.ones(8)}, "9 inputs but 8 targets"),
        ({"inputs": torch.ones(9, 2), "targets": torch.arange(9) - 1}, "the class -1"),
    ],
)
def test_wrong_tensors_are_refused(train, tmp_path, tensors, cause):
    save_file(tensors, tmp_path / "wrong.safetensors")
    assert cause in train("--data wrong.safetensors", status=2).stderr


def test_a_download_from_a_mirror_is_checked(train, tmp_path):
    (tmp_path / "served").mkdir()
    (tmp_path / "served/cifar-10-binary.tar.gz").write_bytes(b"not the official file")
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path / "served")
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        mirror = f"http://127.0.0.1:{server.server_port}"
        run = train(f"--dataset cifar10 --data got --download --mirror {mirror}", status=1)
        server.shutdown()
    assert "downloading cifar-10-binary.tar.gz" in run.stderr
    assert "checksum" in run.stderr
    assert not list(tmp_path.glob("got/*"))
