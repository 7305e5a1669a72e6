"""One process of a peer.

It prints a line once it has started, and warms up at the first line on standard input. For each
further one it trains that many steps and prints the seconds that they took. In between it sleeps in
the read.
"""

import functools
import gc
import json
import os
import sys
import time
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from . import trainers
from .workloads import PYTHON, WORKLOADS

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
        torch.set_num_threads(settings.get("threads", torch.get_num_threads()))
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
    network, inputs = trainers.network_and_inputs(workload, settings, device)
    shape = inputs.shape if workload.tokens else inputs.shape[:1]
    labels = torch.randint(workload.classes, shape, device=device)
    step: Callable[[Tensor, Tensor], object]
    finish: Callable[[], None] = functools.partial(_wait_for_all, device)
    if request["peer"] == PYTHON:
        from . import package  # The peers must not load millrace.

        pipeline = package.start(workload, network, inputs, labels)
        step, finish = pipeline.push, pipeline.drain
    else:
        step = trainers.TRAINERS[request["peer"]](network, settings)
    del network  # A stage should not be charged for the other's weights.
    gc.collect()

    def train(steps: int) -> float:
        _wait_for_all(device)
        start = time.perf_counter()
        for _ in range(steps):
            # New labels each time: a memorised batch gives denormal gradients, which are slow.
            step(inputs, labels.random_(workload.classes))
        finish()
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
