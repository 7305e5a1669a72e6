"""One process of a peer.

It prints a line once it has started, and warms up at the first line on standard input. For each
further one it trains that many steps and prints the seconds that they took. In between it sleeps in
the read.
"""

import gc
import json
import os
import sys
import time
from typing import Any

import torch
import torch.distributed as dist

from . import trainers
from .workloads import CLASSES, WORKLOADS

# Compiling, capturing and DDP's sorting of its buckets all fall within these.
WARM_UP_STEPS = 3


def _join(request: dict[str, Any]) -> torch.device:
    """Takes this rank's device, and meets the other ranks."""
    rank, ranks, settings = request["rank"], request["ranks"], request["settings"]
    if request["device"] == "cuda":
        device = torch.device("cuda", rank)
        torch.cuda.set_device(device)
        torch.backends.cudnn.benchmark = True
    else:
        device = torch.device("cpu")
        torch.set_num_threads(settings["threads"])
    if ranks > 1:
        backend = "nccl" if device.type == "cuda" else "gloo"
        store = dist.FileStore(request["rendezvous"], ranks)
        dist.init_process_group(backend, store=store, rank=rank, world_size=ranks)
        if settings.get("pinned"):
            # Only this thread: Gloo's have started, and may use whichever core is idle.
            cores = sorted(os.sched_getaffinity(0))
            os.sched_setaffinity(0, [cores[rank % len(cores)]])
    return device


def _wait_for_all(device: torch.device) -> None:
    if dist.is_initialized():
        dist.barrier()
    if device.type == "cuda":
        torch.cuda.synchronize()


def main() -> None:
    # Whatever a library prints must not be taken for a reply.
    replies = os.fdopen(os.dup(sys.stdout.fileno()), "w")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())

    request = json.loads(sys.argv[1])
    device = _join(request)
    workload, settings = WORKLOADS[request["workload"]], request["settings"]
    network, images = trainers.network_and_images(workload, settings, device)
    step = trainers.TRAINERS[request["peer"]](network, settings)
    del network  # A stage should not be charged for the other's weights.
    gc.collect()
    labels = torch.empty(workload.batch_size, dtype=torch.int64, device=device)

    def train(steps: int) -> float:
        _wait_for_all(device)
        start = time.perf_counter()
        for _ in range(steps):
            # New labels each time: a memorised batch gives denormal gradients, which are slow.
            step(images, labels.random_(CLASSES))
        _wait_for_all(device)
        return time.perf_counter() - start

    # cuDNN's autotuning must have the GPU to itself.
    print(0, file=replies, flush=True)
    sys.stdin.readline()
    train(WARM_UP_STEPS - 1)
    gc.freeze()  # Spares the timed steps a walk over all of torch's objects.
    print(train(1), file=replies, flush=True)
    for line in sys.stdin:
        print(train(int(line)), file=replies, flush=True)


if __name__ == "__main__":
    main()
