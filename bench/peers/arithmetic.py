"""Prints a workload's operations for a sample, and how many a second the cores do in a product.

A pass counts as its direct convolutions and matrix products, padding included, and the backward
pass as twice the forward pass, less the images' gradient. The rate is the best that libtorch's BLAS
or oneDNN reaches on large matrices.
"""

import functools
import json
import sys
import timeit

import torch
from torch import Tensor, nn
from torch.utils.flop_counter import FlopCounterMode

from . import trainers
from .workloads import WIDTH, WORKLOADS, Workload


def operations_a_sample(workload: Workload) -> float:
    network, inputs = trainers.network_and_inputs(workload, {}, torch.device("cpu"))
    operations = 3 * _forward_operations(network, inputs)
    if not workload.tokens:
        first = next(each for each in network.modules() if isinstance(each, nn.Conv2d))
        operations -= _forward_operations(first, inputs)
    return operations / workload.batch_size


def _forward_operations(module: nn.Module, inputs: Tensor) -> float:
    with torch.no_grad(), FlopCounterMode(display=False) as counter:
        module(inputs)
    return float(counter.get_total_flops())


def product_rate(side: int = 2048, runs: int = 10) -> float:
    torch.set_num_threads(WIDTH)
    a, b, result = torch.randn(3, side, side)
    products = (
        functools.partial(torch.mm, a, b, out=result),
        functools.partial(nn.functional.linear, a.to_mkldnn(), b.to_mkldnn()),
    )
    seconds = min(min(timeit.repeat(each, number=1, repeat=runs)) for each in products)
    return 2 * side**3 / seconds


def main() -> None:
    workload = WORKLOADS[json.loads(sys.argv[1])["workload"]]
    print(json.dumps([operations_a_sample(workload), product_rate()]))


if __name__ == "__main__":
    main()
