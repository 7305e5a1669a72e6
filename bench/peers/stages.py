"""Cuts a network in two, also inside a residual block, as millrace can.

A network that torch.fx cannot trace has `possible_cuts` and `split` of its own.
"""

from torch import Tensor, fx, nn
from torch.fx.passes.split_module import split_module


def possible_cuts(network: nn.Module) -> list[str]:
    """The layers with which a second stage can begin."""
    if hasattr(network, "possible_cuts"):
        return list(network.possible_cuts())
    # Before a shortcut, the stage would receive the main branch and then add to it in place,
    # which autograd forbids on a leaf.
    kinds = (nn.Conv2d, nn.Linear, nn.MaxPool2d)
    layers = network.named_modules()
    return [name for name, each in layers if isinstance(each, kinds) and "downsample" not in name][
        1:
    ]


def split(network: nn.Module, cut: str, *, channels_last: bool) -> tuple[nn.Module, nn.Module]:
    """The two stages, which share their layers with `network`."""
    if hasattr(network, "split"):
        first, rest = network.split(cut)
        return first, rest
    traced = fx.symbolic_trace(network)
    nodes = list(traced.graph.nodes)
    boundary = [node.target for node in nodes].index(cut)
    second = set(nodes[boundary:])
    halves = split_module(traced, network, lambda node: int(node in second))
    return _Sender(halves.submod_0, channels_last), _Receiver(halves.submod_1, channels_last)


# Gloo and NCCL send only contiguous tensors. A channels-last image is one when viewed as NHWC, so
# it crosses the cut that way and needs no copy.


class _Sender(nn.Module):
    def __init__(self, layers: nn.Module, channels_last: bool) -> None:
        super().__init__()
        self.layers = layers
        self.order = (0, 2, 3, 1) if channels_last else (0, 1, 2, 3)

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        result = self.layers(images)
        outputs = result if isinstance(result, tuple) else (result,)
        return tuple((x.permute(self.order) if x.dim() == 4 else x).contiguous() for x in outputs)


class _Receiver(nn.Module):
    def __init__(self, layers: nn.Module, channels_last: bool) -> None:
        super().__init__()
        self.layers = layers
        self.order = (0, 3, 1, 2) if channels_last else (0, 1, 2, 3)

    def forward(self, *inputs: Tensor) -> Tensor:
        return self.layers(*(x.permute(self.order) if x.dim() == 4 else x for x in inputs))
