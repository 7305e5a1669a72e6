"""The training time until the README's main job reaches 65% on CIFAR-10, in millrace and PyTorch.

    ./dev bench peers --workloads convnet-b32
    python -m bench.peers.main_job DIR/cifar-10-batches-bin

The first command tunes the peers, and shows whether those in two processes, which this leaves out,
are slower. Tests, planning and compiling are not timed, and the peers have their data prepared.
"""

import argparse
import json
import multiprocessing
import os
import statistics
import subprocess
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from . import host
from .contender import Settings, Venue
from .peer import environment_for
from .tuning import TuningCache
from .workloads import COMPILED, EAGER, ONLINE, WIDTH, WORKLOADS

WORKLOAD = WORKLOADS["convnet-b32"]
ACCURACY, RATE, EPOCHS, SAMPLES_BETWEEN_TESTS = 0.65, 0.002, 2, 3200


def train_millrace(programs: Path, data: Path, seed: int) -> float | None:
    with tempfile.TemporaryDirectory() as out:
        flags = (
            f"--model {WORKLOAD.model} --batch-size {WORKLOAD.batch_size} --stages {WIDTH} "
            f"--devices cpu --lr {RATE} --lr-schedule linear --normalize --epochs {EPOCHS} "
            f"--seed {seed} --target-accuracy {ACCURACY} --eval-every {SAMPLES_BETWEEN_TESTS}"
        )
        command = [str(programs / "millrace-train"), "--data", str(data), "--out", out]
        subprocess.run([*command, *flags.split()], check=True, capture_output=True)
        seconds: float | None = json.loads(Path(out, "summary.json").read_text())[
            "seconds_to_target"
        ]
        return seconds


def train_peer(name: str, settings: Settings, data: Path, seed: int) -> float | None:
    # Only now, in a process that has the peer's environment.
    import torch

    from . import networks, recipe, trainers

    torch.set_num_threads(settings["threads"])
    torch.manual_seed(seed)
    layout = torch.channels_last if settings["channels_last"] else torch.contiguous_format
    images, labels = recipe.read(sorted(data.glob("data_batch_*.bin")))
    test_images, test_labels = recipe.read([data / "test_batch.bin"])
    std, mean = torch.std_mean(images, (0, 2, 3), keepdim=True, correction=0)
    images, test_images = (
        ((each - mean) / std).contiguous(memory_format=layout) for each in (images, test_images)
    )
    size = WORKLOAD.batch_size
    # Whole batches only, which spares a second compilation.
    order = torch.cat([torch.randperm(len(images)) for _ in range(EPOCHS)])
    batches = order[: len(order) // size * size].split(size)

    network = networks.convnet().to(memory_format=layout)
    optimizer = trainers.adam(network)
    step = (trainers.compiled if name == COMPILED else trainers.eager)(network, settings, optimizer)
    optimizer.param_groups[0]["lr"] = 0
    step(images[batches[0]], labels[batches[0]])
    optimizer.state.clear()

    seconds = 0.0
    for number, batch in enumerate(batches):
        rows = images[batch].contiguous(memory_format=layout), labels[batch]
        start = time.perf_counter()
        optimizer.param_groups[0]["lr"] = RATE * (1 - number / len(batches))
        step(*rows)
        seconds += time.perf_counter() - start
        if (number + 1) * size % SAMPLES_BETWEEN_TESTS == 0 or number + 1 == len(batches):
            network.eval()
            with torch.no_grad():
                guesses = torch.cat([network(part).argmax(1) for part in test_images.split(250)])
            network.train()
            if (guesses == test_labels).double().mean() >= ACCURACY:
                return seconds
    return None


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("data", type=Path)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--build", type=Path, default="build")
    arguments = parser.parse_args()
    programs = arguments.build.resolve() / "bin"
    venue = Venue(programs / "millrace-speedup", arguments.build.resolve() / "peers", gpus=0)
    cache = TuningCache(venue.cache / f"tuning-{host.fingerprint(host.claim('cpu'))}")
    peers = {
        name: settings
        for name in (EAGER, COMPILED)
        if (settings := cache.load(WORKLOAD.name, name))
    }
    if len(peers) < 2:
        parser.error(f"run `./dev bench peers --workloads {WORKLOAD.name}` first")

    ratios = []
    own_environment = dict(os.environ)
    for seed in range(arguments.seeds):
        times = {ONLINE: train_millrace(programs, arguments.data, seed)}
        for name, settings in peers.items():
            os.environ.update(environment_for(settings, venue))
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                times[name] = pool.submit(train_peer, name, settings, arguments.data, seed).result()
            os.environ.clear()
            os.environ.update(own_environment)
        shown = (f"{name} {f'{each:.2f} s' if each else 'never'}" for name, each in times.items())
        print(f"seed {seed}: {', '.join(shown)}", flush=True)
        ours = times.pop(ONLINE)
        if ours and (theirs := [each for each in times.values() if each]):
            ratios.append(min(theirs) / ours)
    if ratios:
        print(f"{statistics.median(ratios):.2f}× ({min(ratios):.2f} to {max(ratios):.2f})")
    print(f"Both reached it with {len(ratios)} of {arguments.seeds} seeds.")


if __name__ == "__main__":
    main()
