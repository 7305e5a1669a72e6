"""What loading costs: in memory, in waiting, and in rank 0's traffic.

usage: large_data.py MILLRACE_TRAIN EMPTY_FOLDER
"""

import json
import re
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import nn

SIDE = 224
PIXEL_BYTES = 12 << 30
IMAGES = PIXEL_BYTES // (3 * SIDE * SIDE) + 1


def write_photos(root: Path, count: int, size: tuple[int, int]) -> None:
    """Hard links to 100 JPEG files, which are smooth enough to compress as photos do."""
    random = np.random.default_rng(0)
    for number in range(count):
        path = root / str(number % 10) / f"{number}.jpg"
        path.parent.mkdir(parents=True, exist_ok=True)
        if number < 100:
            coarse = random.integers(0, 256, (size[1] // 8, size[0] // 8, 3), dtype=np.uint8)
            Image.fromarray(coarse).resize(size).save(path, quality=90)
        else:
            path.hardlink_to(path.with_stem(str(number % 100)))


def memory(train: str, folder: Path) -> None:
    write_photos(folder / "many", IMAGES, (SIDE, SIDE))
    # So small that an epoch takes no longer than its decoding.
    model = nn.Sequential(nn.AvgPool2d(32), nn.Flatten(), nn.Linear(147, 10))
    torch.jit.script(model).save(folder / "small.pt")
    flags = "--data many --model small.pt --stages 2 --batch-size 16 --out memory --augment"
    command = [train, *flags.split()]
    with subprocess.Popen(command, cwd=folder, stdout=subprocess.DEVNULL) as process:
        peak = 0
        while process.poll() is None:
            # A child's ru_maxrss would start from this process's own.
            found = re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text())
            peak = int(found[1]) if found else peak
            time.sleep(0.1)
    if process.returncode:
        sys.exit("the training has failed")
    print(f"an epoch on {PIXEL_BYTES >> 20:,} MiB of pixels peaks at {peak >> 10} MiB")


def waiting(train: str, folder: Path) -> None:
    write_photos(folder / "photos", 1000, (500, 375))
    flags = "--data photos --data-cache 1B --model resnet50 --stages 1 --batch-size 16 --steps 12"
    flags += f" --resolution {SIDE} --augment --test-samples 8 --out waiting"
    subprocess.run([train, *flags.split()], cwd=folder, stdout=subprocess.DEVNULL, check=True)
    (stage,) = json.loads((folder / "waiting/summary.json").read_text())["per_stage"]
    share = stage["waiting_seconds"] / (stage["waiting_seconds"] + stage["busy_seconds"])
    print(f"resnet50 in one stage waits {share:.1%} of the time")


def traffic(train: str, folder: Path) -> None:
    flags = "--model resnet20 --stages 1 --replicas 4 --batch-size 256 --epochs 9 --out traffic"
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--no-python", "--nproc-per-node=4"]
    command = [*torchrun, train, *flags.split()]
    with subprocess.Popen(command, cwd=folder, stdout=subprocess.DEVNULL) as agent:
        while not (folder / "traffic/summary.json").exists() and agent.poll() is None:
            time.sleep(0.1)
        time.sleep(5)
        before = bytes_sent_by_rank(agent.pid)
        time.sleep(10)
        sent = np.subtract(bytes_sent_by_rank(agent.pid), before)
        agent.terminate()
    print(f"bytes that 4 replicas send in 10 s, by rank: {', '.join(f'{n:,}' for n in sent)}")


def bytes_sent_by_rank(agent: int) -> list[int]:
    sockets = subprocess.check_output(["ss", "-tinpHO"], text=True)
    sent = {}
    for pid in Path(f"/proc/{agent}/task/{agent}/children").read_text().split():
        (rank,) = re.findall(r"\0RANK=(\d+)", Path(f"/proc/{pid}/environ").read_text())
        sent[rank] = sum(map(int, re.findall(rf"pid={pid},.*bytes_sent:(\d+)", sockets)))
    return [sent[rank] for rank in sorted(sent)]


if __name__ == "__main__":
    for measure in (memory, waiting, traffic):
        measure(str(Path(sys.argv[1]).resolve()), Path(sys.argv[2]))
