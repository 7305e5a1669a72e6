"""From pretrained weights to predictions, with flags alone."""

import csv

import numpy as np
import pytest
import torchvision
from PIL import Image
from safetensors.torch import load_file, save_file
from torchvision.transforms.functional import normalize, to_tensor

MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
CLASSES = ["=1+1", 'cats, "wild"']
TUNE = (
    "--data photos --model resnet18 --init start.safetensors --init-partial --balance 30,-1"
    " --mean 0.485,0.456,0.406 --std 0.229,0.224,0.225 --freeze conv1,bn1 --label-smoothing 0.1"
    " --batch-size 4 --lr 1e-4"
)


@pytest.fixture
def photos(tmp_path):
    random = np.random.default_rng(0)
    names = [f"photos/{name}/{index}.jpg" for name in CLASSES for index in range(5)]
    for name in [*names, "new/@home.png", "new/more/b.webp"]:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(random.integers(0, 256, (40, 40, 3), dtype=np.uint8)).save(tmp_path / name)


@pytest.mark.usefixtures("photos")
def test_tunes_a_resnet_and_predicts_what_pytorch_does(train_on_all, evaluate_all, tmp_path):
    start = torchvision.models.resnet18().state_dict()
    save_file(start, tmp_path / "start.safetensors")
    run = train_on_all(TUNE)
    assert "loss      cross-entropy, label smoothing 0.1" in run.stdout
    tuned = load_file(run.weights())
    unchanged = {name for name in start if start[name].equal(tuned[name])}
    assert unchanged == {name for name in start if name.startswith(("conv1.", "bn1."))}
    assert (
        "--freeze was conv1,bn1" in train_on_all(f"{TUNE} --freeze conv1 --resume", status=2).stderr
    )

    weights = "--init out/model.safetensors --balance 30,-1"
    tested = evaluate_all(f"{weights} --data photos", out="tested").summary()
    assert tested["test_loss"] == pytest.approx(run.summary()["test_loss"], 1e-5)

    flags = f"{weights} --data new --predictions labels.csv"
    assert evaluate_all(flags, out="new-run").summary()["test_accuracy"] is None
    with (tmp_path / "labels.csv").open(newline="") as file:
        rows = list(csv.DictReader(file))
    assert [row["name"] for row in rows] == ["'@home.png", "more/b.webp"]
    model = torchvision.models.resnet18(num_classes=2).eval()
    model.load_state_dict(tuned)
    for row in rows:
        with Image.open(tmp_path / "new" / row["name"].lstrip("'")) as image:
            best = model(normalize(to_tensor(image), MEAN, STD)[None]).softmax(1).max(1)
        assert row["class"] == ["'=1+1", CLASSES[1]][best.indices.item()]
        assert float(row["probability"]) == pytest.approx(best.values.item(), abs=1e-4)

    assert "--overwrite" in evaluate_all(flags, out="again", status=2).stderr
    (tmp_path / "labels.csv").write_text("my own labels")
    assert "is there already" in evaluate_all(f"{flags} --overwrite", out="again", status=2).stderr


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--freeze stem", "matches none"),
        ("--freeze '*'", "no parameter to train"),
        ("--mean 0.5", "--std"),
        ("--mean 0.5,0.5 --std 1", "3 channel"),
        ("--mean 123,116,103 --std 58,57,57", "divide its numbers by 255"),
        ("--mean 0 --std 0", "above 0"),
        ("--label-smoothing 1", "below 1"),
    ],
)
def test_wrong_flags_are_refused(train, flags, cause):
    assert cause in train(flags, status=2).stderr
