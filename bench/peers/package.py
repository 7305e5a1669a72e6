"""millrace's Python package as a contender, with its defaults."""

from typing import Any

import torch
import torchvision
from torch import Tensor, nn

import millrace

from .trainers import cross_entropy
from .workloads import WIDTH, Workload


def start(
    workload: Workload, network: nn.Module, inputs: Tensor, labels: Tensor
) -> millrace.Pipeline:
    options: dict[str, Any] = {"devices": inputs.device.type, "stages": WIDTH}
    if not workload.tokens:
        network = torchvision.models.get_model(workload.model, num_classes=workload.classes)
        # As for the built-in model, so that batch norm computes what it does in the peers.
        options["microbatches"] = 1
    return millrace.Pipeline(
        network,
        (inputs, labels),
        loss=cross_entropy,
        optimizer=torch.optim.Adam(network.parameters()),
        keep_results=False,
        **options,
    )
