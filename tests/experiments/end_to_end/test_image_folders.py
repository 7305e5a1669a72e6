"""Image folders against torchvision's ImageFolder with Pillow."""

import itertools
import json

import numpy as np
import pytest
import torch
from PIL import Image, ImageOps
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torchvision.datasets import ImageFolder

FLAGS = "--model mnist-small --balance 3,-1 --batch-size 64 --optimizer sgd --lr 0.5"
KINDS = [
    *(("jpg", mode, {}) for mode in ("RGB", "L", "CMYK")),
    *(("png", mode, {}) for mode in ("RGB", "RGBA", "P", "LA", "1")),
    *(("bmp", mode, {}) for mode in ("RGB", "RGBA", "P", "L", "1")),
    *(("tif", mode, {}) for mode in ("RGB", "RGBA", "P", "L", "1")),
    ("JPEG", "RGB", {"progressive": True}),
    ("tiff", "RGB", {"compression": "tiff_lzw"}),
    ("webp", "RGB", {}),
    ("webp", "RGBA", {"lossless": True}),
    ("ppm", "RGB", {}),
    ("pgm", "L", {}),
    ("jpg", "RGB", {"format": "BMP"}),
    ("png", "P", {"format": "GIF"}),
]


def noise(random, width=8, height=6):
    return Image.fromarray(random.integers(0, 256, (height, width, 4), dtype=np.uint8))


def save(image, path, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    image.save(path, **options)


def upright_rgb(path):
    with Image.open(path) as image:
        return torch.from_numpy(np.array(ImageOps.exif_transpose(image).convert("RGB")))


def assert_reads_as_torchvision(train, root):
    """One step on all samples gives the same bits only from the same pixels and labels."""
    for split in ("train", "test"):
        data = ImageFolder(root / "pets" / split, loader=upright_rgb)
        classes = [[each for each in data if each[1] == k] for k in range(len(data.classes))]
        turns = [each for turn in itertools.zip_longest(*classes) for each in turn if each]
        images, labels = zip(*turns, strict=True)
        tensors = {"inputs": torch.stack(images), "targets": torch.tensor(labels)}
        save_file(tensors, root / f"{split}.safetensors")
    ours, theirs = train(f"{FLAGS} --data pets"), train(f"{FLAGS} --data .", out="theirs")
    torch.testing.assert_close(
        load_file(ours.weights()), load_file(theirs.weights()), rtol=0, atol=0
    )
    assert ours.summary()["test_loss"] == theirs.summary()["test_loss"]
    with safe_open(ours.weights(), "pt") as file:
        assert json.loads(file.metadata()["classes"]) == data.classes


def test_every_format_and_structure(train_on_all, tmp_path):
    random = np.random.default_rng(0)
    for split in ("train", "test"):
        folder = tmp_path / "pets" / split
        for index, (extension, mode, options) in enumerate(KINDS):
            name = ["Zebra", "ant", "élan/deeper"][index % 3]
            image = noise(random).convert("RGBA" if "A" in mode else "RGB").convert(mode)
            save(image, folder / name / f"{index:02}x.{extension}", **options)
        save(noise(random), tmp_path / "linked" / "only.webp")
        (folder / "cow").symlink_to(tmp_path / "linked")
        (folder / "ant" / "more").symlink_to(tmp_path / "linked")
    assert_reads_as_torchvision(train_on_all, tmp_path)


def test_photos_are_upright(train_on_all, tmp_path):
    random = np.random.default_rng(0)
    exif = Image.Exif()
    for split, extension in itertools.product(("train", "test"), ("jpg", "png", "tif", "webp")):
        for orientation in range(1, 9):
            exif[0x0112] = orientation
            image = noise(random, *((8, 6) if orientation < 5 else (6, 8))).convert("RGB")
            save(image, tmp_path / f"pets/{split}/{extension}/{orientation}.{extension}", exif=exif)
    assert_reads_as_torchvision(train_on_all, tmp_path)


@pytest.mark.parametrize("extension", ["png", "tif", "pgm"])
def test_ten_bits_keep_their_depth(train_on_all, tmp_path, extension):
    pixels = np.random.default_rng(0).integers(0, 1024, (2, 4, 8, 8), dtype=np.uint16)
    for split, (label, index) in itertools.product(("train", "test"), np.ndindex(2, 4)):
        path = tmp_path / f"scans/{split}/{label}/{index}.{extension}"
        save(Image.fromarray(pixels[label, index]), path)
    run = train_on_all(f"{FLAGS} --data scans --normalize")
    with safe_open(run.weights(), "pt") as file:
        mean, std = (json.loads(file.metadata()[f"normalize.{key}"]) for key in ("mean", "std"))
    assert mean + std == pytest.approx([pixels.mean() / 65535, pixels.std() / 65535], rel=1e-9)


def test_grey_images_follow_weights_for_three_channels(train_on_all, evaluate_all, tmp_path):
    random = np.random.default_rng(0)
    for split, label, index in itertools.product(("train", "test"), "ab", range(3)):
        image = noise(random).convert("L")
        save(image, tmp_path / f"grey/{split}/{label}/{index}.png")
        save(image.convert("RGB"), tmp_path / f"colour/{split}/{label}/{index}.png")
    run = train_on_all(f"{FLAGS} --data colour --normalize")
    tested = evaluate_all("--data grey --init out/model.safetensors --balance 3,-1", out="tested")
    assert tested.summary()["test_loss"] == pytest.approx(run.summary()["test_loss"], 1e-5)
    tuned = train_on_all(f"{FLAGS} --data grey --init out/model.safetensors", out="tuned")
    assert load_file(tuned.weights())["conv1.weight"].shape[1] == 3


def test_images_that_are_decoded_as_needed_train_and_resume_as_those_in_memory(
    train_on_all, tmp_path
):
    random = np.random.default_rng(0)
    for number in range(60):
        image = noise(random, 8 + number % 3).convert("L" if number % 7 else "RGB")
        save(image, tmp_path / "pets" / "abc"[number % 3] / f"{number}.png")
    flags = f"{FLAGS} --data pets --batch-size 8 --lr 0.01 --augment --normalize"
    held = train_on_all(f"{flags} --epochs 2", out="held")
    train_on_all(f"{flags} --data-cache 1B")
    streamed = train_on_all(f"{flags} --data-cache 1B --epochs 2 --resume")
    assert streamed.weights().read_bytes() == held.weights().read_bytes()
    assert streamed.summary()["test_loss"] == held.summary()["test_loss"]
