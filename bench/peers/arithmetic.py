"""Prints a workload's operations for a sample, and how many a second the cores do in a product.

A pass counts as its direct convolutions and matrix products, padding included, and the backward
pass as twice the forward pass. The rate is the best of libtorch's on large matrices.
"""

import json
import sys
import time

import torch
from torch.utils.flop_counter import FlopCounterMode

from . import trainers
from .workloads import WIDTH, WORKLOADS, Workload


def operations_a_sample(workload: Workload) -> float:
    network, inputs = trainers.network_and_inputs(workload, {}, torch.device("cpu"))
    with torch.no_grad(), FlopCounterMode(display=False) as counter:
        network(inputs)
    return 3 * float(counter.get_total_flops()) / workload.batch_size


def product_rate(side: int = 2048, runs: int = 10) -> float:
    torch.set_num_threads(WIDTH)
    a, b, result = torch.randn(3, side, side)

    def seconds() -> float:
        start = time.perf_counter()
        torch.mm(a, b, out=result)
        return time.perf_counter() - start

    return 2 * side**3 / min(seconds() for _ in range(runs))


def main() -> None:
    workload = WORKLOADS[json.loads(sys.argv[1])["workload"]]
    print(json.dumps([operations_a_sample(workload), product_rate()]))


if __name__ == "__main__":
    main()
