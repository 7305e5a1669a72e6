"""Models on the meta device, whose parameters come into being only where a stage needs them."""

import hashlib
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

from . import _C
from .errors import InvalidArgument
from .scratch import named_state, scratch_state

Source = Callable[[], Tensor | None]
_OVERWRITING = ("copy_", "fill_", "normal_", "uniform_", "zero_")


class DeferredState:
    """Gives the module's meta buffers their values, and makes its meta parameters placeholders.

    The Python objects stay the same, so an optimizer that has them stays right.
    """

    def __init__(
        self, module: nn.Module, weights: str | PathLike[str] | None, seed: int, is_leading: bool
    ) -> None:
        state = dict(named_state(module))
        sources: dict[str, Source] = {}
        if weights is not None:
            saved = {name: state[name] for name in module.state_dict() if name in state}
            # A host without the files gets its tensors from rank 0.
            has_files = is_leading or Path(weights).exists()
            sources |= (
                _C.weight_sources(weights, saved) if has_files else dict.fromkeys(saved, _absent)
            )
        if unset := [name for name, each in state.items() if each.is_meta and name not in sources]:
            sources |= _initialisers(module, unset, seed)

        #: By name, those of the parameters that do not exist yet.
        self.sources = {
            name: source
            for name, source in sources.items()
            if state[name].is_meta and isinstance(state[name], nn.Parameter)
        }
        for name in sources.keys() - self.sources.keys():
            tensor, value = state[name], sources[name]()
            if tensor.is_meta:
                _swap(tensor, torch.zeros(tensor.shape, dtype=tensor.dtype, device="cpu"))
            if value is not None:
                tensor.detach().copy_(value)
        self._parameters = list(dict.fromkeys(state[name] for name in self.sources))
        for parameter in self._parameters:
            _swap(parameter, _C.placeholder(parameter).requires_grad_(parameter.requires_grad))
        #: Each parameter that is on the meta device again, and the placeholder that the layers have.
        self._absent: list[tuple[Tensor, Tensor]] = []

    def hide_placeholders(self) -> None:
        """What has not come into being here goes back to meta, where any use of it is an error."""
        for parameter in filter(_C.is_placeholder, self._parameters):
            meta = torch.empty_like(parameter, device="meta", requires_grad=parameter.requires_grad)
            _swap(parameter, meta)
            self._absent.append((parameter, meta))

    def pass_on_freezing(self) -> None:
        for parameter, placeholder in self._absent:
            if placeholder.requires_grad != parameter.requires_grad:
                placeholder.requires_grad_(parameter.requires_grad)


def _swap(tensor: Tensor, other: Tensor) -> None:
    # Assigning to `data` cannot leave the meta device.
    torch._C._swap_tensor_impl(tensor, other)


def _absent() -> None:
    return None


class _Recorder(TorchDispatchMode):
    """Notes the writes to some tensors in place of making them, so their memory stays untouched."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        super().__init__()
        self.sizes = {_memory_of(tensor): tensor.numel() for tensor in tensors}
        #: By memory: the calls since the last one that set all of it.
        self.writes: dict[int, list[Any]] = defaultdict(list)

    def __torch_dispatch__(
        self, op: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        given = [each for each in pytree.tree_leaves((args, kwargs)) if isinstance(each, Tensor)]
        watched = [each for each in given if _memory_of(each) in self.sizes]
        takes_only_shapes = op._opname.endswith("_like") or op._opname.startswith("new_")
        if not watched or op.is_view or takes_only_shapes:
            return op(*args, **(kwargs or {}))
        target = args[0]
        if not op._schema.arguments[0].is_write or len(watched) > 1 or watched[0] is not target:
            raise InvalidArgument(f"the model's initialisation reads its weights, in {op}")
        writes = self.writes[_memory_of(target)]
        is_whole = op._opname in _OVERWRITING and target.numel() == self.sizes[_memory_of(target)]
        if is_whole:
            writes.clear()
        if is_whole or writes:
            place = (target.shape, target.stride(), target.storage_offset())
            writes.append((op, place, args[1:], kwargs or {}))
        return target


def _memory_of(tensor: Tensor) -> int:
    return int(tensor.untyped_storage()._cdata)


def _initialisers(module: nn.Module, names: Sequence[str], seed: int) -> dict[str, Source]:
    """Records what the model's own methods would do to those tensors."""
    sources: dict[str, Source] = {}
    with scratch_state(module, {}, lambda each: torch.empty_like(each, device="cpu")):
        torch.default_generator.manual_seed(seed)
        # Aliases, which keep the memory's address from being used again.
        blanks = [tensor.detach() for _, tensor in named_state(module)]
        with torch.no_grad(), _Recorder(blanks) as recorder:
            for initialise in _initialising_methods(module):
                initialise()
        state = dict(named_state(module))
    by_memory: dict[int, Source] = {}
    for name in names:
        tensor, memory = state[name].detach(), _memory_of(state[name])
        if memory not in recorder.sizes:
            source = tensor.clone
        elif writes := recorder.writes[memory]:
            source = partial(_replay, writes, tensor.shape, tensor.dtype, f"{seed} {name}")
        else:
            raise InvalidArgument(
                f"'{name}' is on the meta device, and no reset_parameters() or init_weights() of "
                "the model sets it; give `weights`, or make that tensor on the CPU"
            )
        sources[name] = by_memory.setdefault(memory, source)
    return sources


def _initialising_methods(module: nn.Module) -> Iterator[Callable[[], Any]]:
    """In the order in which constructors call them: a module's after those of its children."""
    for child in module.children():
        yield from _initialising_methods(child)
    # The last two are those of transformers and timm.
    for name in ("reset_parameters", "_reset_parameters", "initialize_weights", "init_weights"):
        if callable(method := getattr(type(module), name, None)):
            yield partial(method, module)
            return


def _replay(writes: Sequence[Any], shape: torch.Size, dtype: torch.dtype, key: str) -> Tensor:
    seed = int.from_bytes(hashlib.sha256(key.encode()).digest()[:8], "little")
    generator = torch.Generator().manual_seed(seed)
    tensor = torch.empty(shape, dtype=dtype, device="cpu")
    for op, place, args, kwargs in writes:
        draws = any(argument.name == "generator" for argument in op._schema.arguments)
        op(tensor.as_strided(*place), *args, **kwargs | ({"generator": generator} if draws else {}))
    return tensor
