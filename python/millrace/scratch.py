"""Running a module without leaving a trace on it, or on any random generator."""

import copy
import ctypes
import pickle
import random
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from . import _C

#: Gives the tensor to use in place of a parameter or a buffer.
Substitute = Callable[[Tensor], Tensor]


def named_state(module: nn.Module) -> Iterator[tuple[str, Tensor]]:
    """The parameters and buffers. A tied one comes under each of its names."""
    yield from module.named_parameters(remove_duplicate=False)
    yield from module.named_buffers(remove_duplicate=False)


def cpu_copy(tensor: Tensor) -> Tensor:
    """A parameter that does not exist yet gets random numbers."""
    if _C.is_placeholder(tensor):
        return _random_weight(tensor.shape, tensor.dtype).detach()
    return tensor.detach().to("cpu", copy=True)


def random_weights(module: nn.Module) -> Substitute:
    """Weights of a sane scale, which never reads the module's own once it has been made.

    Those of one shape share their memory, so a model of many equal blocks takes little.
    """
    kinds = {id(each): (each.shape, each.dtype) for each in module.parameters()}
    kept = {
        id(each): cpu_copy(each)
        for _, each in named_state(module)
        if id(each) not in kinds or not each.is_floating_point()
    }

    def substitute(tensor: Tensor) -> Tensor:
        if id(tensor) in kept:
            return cpu_copy(kept[id(tensor)])
        return _random_weight(*kinds[id(tensor)]).detach()

    return substitute


@cache
def _random_weight(shape: torch.Size, dtype: torch.dtype) -> Tensor:
    weight = torch.empty(shape, dtype=dtype, device="cpu")
    generator = torch.Generator().manual_seed(0)
    if len(shape) < 2:
        return weight.uniform_(0.1, 0.5, generator=generator)
    bound = max(shape[1:].numel(), 1) ** -0.5
    return weight.uniform_(-bound, bound, generator=generator)


def free_random_weights() -> None:
    _random_weight.cache_clear()
    # glibc would keep what the checks have freed, where the stages' threads cannot use it.
    ctypes.CDLL(None).malloc_trim(0)


def host_random_state() -> Any:
    """That of Python's generator, and of NumPy's if it is in use."""
    numpy = sys.modules.get("numpy")
    return random.getstate(), numpy and pickle.dumps(numpy.random.get_state())


@contextmanager
def scratch_state(
    root: nn.Module, modes: Mapping[nn.Module, bool], substitute: Substitute = cpu_copy
) -> Iterator[None]:
    """Gives the module other tensors and these modes, and afterwards restores every attribute."""
    with ExitStack() as stack, torch.inference_mode(False), torch.random.fork_rng(devices=[]):
        stack.callback(random.setstate, random.getstate())
        if numpy := sys.modules.get("numpy"):
            stack.callback(numpy.random.set_state, numpy.random.get_state())
        substitutes = {id(tensor): tensor for _, tensor in named_state(root)}
        for key, tensor in substitutes.items():
            other = substitute(tensor)
            is_parameter = isinstance(tensor, nn.Parameter)
            substitutes[key] = nn.Parameter(other, tensor.requires_grad) if is_parameter else other
        for module in root.modules():
            attributes = vars(module)
            stack.callback(_restore, attributes, dict(attributes))
            for name, value in attributes.items():
                if isinstance(value, list | dict | set):
                    attributes[name] = copy.copy(value)
            for tensors in (module._parameters, module._buffers):
                for name, tensor in list(tensors.items()):
                    if tensor is not None:
                        stack.callback(tensors.__setitem__, name, tensor)
                        tensors[name] = substitutes[id(tensor)]
            module.training = modes.get(module, False)
        torch.default_generator.manual_seed(0)
        yield


def _restore(attributes: dict[str, Any], saved: dict[str, Any]) -> None:
    attributes.update(saved)
    for name in attributes.keys() - saved.keys():
        del attributes[name]
