"""experiments/recipes/resnet20.yaml in plain PyTorch, to compare accuracies.

python -m bench.peers.recipe DIR/cifar-10-batches-bin --epochs 5
"""

import argparse
import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from .networks import resnet20

BATCH = 128
MICROBATCHES = 4
SIDE = 32
PADDING = 4


def read(files: Sequence[Path]) -> tuple[Tensor, Tensor]:
    records = np.concatenate([np.fromfile(file, np.uint8) for file in files])
    rows = torch.from_numpy(records).view(-1, 1 + 3 * SIDE * SIDE)
    return rows[:, 1:].reshape(-1, 3, SIDE, SIDE) / 255, rows[:, 0].long()


def crop_and_flip(image: Tensor) -> Tensor:
    top, left = torch.randint(2 * PADDING + 1, (2,)).tolist()
    crop = nn.functional.pad(image, [PADDING] * 4)[:, top : top + SIDE, left : left + SIDE]
    return crop.flip(2) if torch.rand(()) < 1 / 2 else crop


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--epochs", type=int, default=5)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    torch.manual_seed(arguments.seed)

    images, labels = read(sorted(arguments.data.glob("data_batch_*.bin")))
    test_images, test_labels = read([arguments.data / "test_batch.bin"])
    std, mean = torch.std_mean(images, (0, 2, 3), keepdim=True, correction=0)
    model = resnet20()

    def scores(pixels: Tensor) -> Tensor:
        output: Tensor = model(((pixels - mean) / std).to(memory_format=torch.channels_last))
        return output

    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9, weight_decay=5e-4)
    steps = arguments.epochs * math.ceil(len(images) / BATCH)
    rates = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    for epoch in range(1, arguments.epochs + 1):
        model.train()
        for batch in torch.randperm(len(images)).split(BATCH):
            optimizer.zero_grad()
            for microbatch in batch.tensor_split(MICROBATCHES):
                output = scores(torch.stack([crop_and_flip(image) for image in images[microbatch]]))
                loss = nn.functional.cross_entropy(output, labels[microbatch])
                torch.autograd.backward(loss * len(microbatch) / len(batch))
            optimizer.step()
            rates.step()
        model.eval()
        with torch.no_grad():
            guesses = torch.cat([scores(part).argmax(1) for part in test_images.split(100)])
        accuracy = (guesses == test_labels).double().mean()
        print(f"epoch {epoch}: test accuracy {accuracy:.2%}", flush=True)


if __name__ == "__main__":
    main()
