"""PARTIME's CIFAR-10 experiment: a ResNet-50 learns from a window that slides by one image a step.

usage: partime_cifar10.py FOLDER [STEPS], where FOLDER has train/ and test/, with a folder a class
"""

import sys

import torch
from torch.utils.data import DataLoader
from torchvision import datasets, models, transforms

import millrace

WINDOW = 32
folder, steps = sys.argv[1], int(sys.argv[2]) if len(sys.argv) > 2 else 50_000 - WINDOW
to_tensor = transforms.Compose([transforms.ToTensor(), transforms.Normalize(0.5, 0.25)])
train, test = (datasets.ImageFolder(f"{folder}/{split}", to_tensor) for split in ("train", "test"))
windows = torch.randperm(len(train)).unfold(0, WINDOW, 1)[:steps].tolist()
stream = DataLoader(train, batch_sampler=windows, num_workers=1)

model = models.resnet50(num_classes=10)
optimizer = torch.optim.Adam(model.parameters(), lr=1e-4)
loss = torch.nn.functional.cross_entropy
with millrace.Pipeline(
    model, next(iter(stream)), loss=loss, optimizer=optimizer, schedule="partime"
) as pipeline:
    for images, labels in stream:
        pipeline.push(images, labels)
        for result in pipeline.results():
            if result.index % 100 == 0:
                print(f"step {result.index}: loss {result.loss:.3f}")
    results = pipeline.evaluate(DataLoader(test, batch_size=250))
guesses = torch.cat([result.output.argmax(1) for result in results])
print(f"test accuracy: {(guesses == torch.tensor(test.targets)).float().mean():.1%}")
