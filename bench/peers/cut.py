"""Measures where PyTorch's two stages take equally long, and prints the four nearest cuts."""

import bisect
import json
import sys
import time
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from . import stages, trainers
from .contender import Settings
from .workloads import WORKLOADS, Workload


def _seconds_a_pass(stage: nn.Module, inputs: Sequence[Tensor]) -> float:
    """Forward and backward. The update is left out, since it falls in the schedule's bubble."""

    def once() -> float:
        start = time.perf_counter()
        outputs = stage(*inputs)
        outputs = outputs if isinstance(outputs, tuple) else (outputs,)
        torch.autograd.backward(outputs, [output.detach() for output in outputs])
        if inputs[0].is_cuda:
            torch.cuda.synchronize()
        return time.perf_counter() - start

    return min(once() for _ in range(4))


def nearest_to_even(workload: Workload, settings: Settings, device: torch.device) -> list[str]:
    network, inputs = trainers.network_and_inputs(workload, settings, device)
    microbatch = inputs.chunk(settings["microbatches"])[0]

    def excess_of_first_stage(cut: str) -> float:
        first, second = stages.split(network, cut, channels_last=settings["channels_last"])
        crossing = [tensor.detach().requires_grad_() for tensor in tree_leaves(first(microbatch))]
        return _seconds_a_pass(first, [microbatch]) - _seconds_a_pass(second, crossing)

    cuts = stages.possible_cuts(network)
    even = bisect.bisect(cuts, 0.0, key=excess_of_first_stage) - 0.5
    return sorted(cuts, key=lambda cut: abs(cuts.index(cut) - even))[:4]


def main() -> None:
    request = json.loads(sys.argv[1])
    torch.set_num_threads(1)
    device = torch.device(request["device"])
    print(json.dumps(nearest_to_even(WORKLOADS[request["workload"]], request["settings"], device)))


if __name__ == "__main__":
    main()
