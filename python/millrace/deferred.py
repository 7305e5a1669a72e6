"""Models on the meta device, whose parameters come into being only where a stage needs them."""

import hashlib
import inspect
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from os import PathLike
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

from . import _C
from .errors import InvalidArgument
from .scratch import named_state, scratch_state

Source = Callable[[], Tensor | None]
_OVERWRITING = ("copy_", "fill_", "normal_", "uniform_", "zero_")
#: The sources of the models whose parameters lie in several processes.
_SPREAD: WeakKeyDictionary[nn.Module, dict[str, Source]] = WeakKeyDictionary()


class DeferredState:
    """Gives the module's meta buffers their values, and makes its meta parameters placeholders.

    The Python objects stay the same, so an optimizer that has them stays right.
    """

    def __init__(
        self, module: nn.Module, weights: str | PathLike[str] | None, options: _C.Options
    ) -> None:
        state = dict(named_state(module))
        self._module = module
        self._is_spread = not options.alone and _C.rank_count() > 1
        self.fingerprint = 0
        earlier = _SPREAD.get(module, {})
        if earlier and weights is None and not self._is_spread:
            raise InvalidArgument(
                "other processes hold parts of this model; write it with save_weights, and give "
                "that file as `weights`"
            )
        sources = dict(earlier) if weights is None else self._read(module, weights)
        if unset := [name for name, each in state.items() if each.is_meta and name not in sources]:
            sources |= _initialisers(module, unset, options.seed)

        #: By name, those of the parameters that exist only where they are used.
        self.sources = {
            name: source
            for name, source in sources.items()
            if name in earlier or (state[name].is_meta and isinstance(state[name], nn.Parameter))
        }
        for name in sources.keys() - self.sources.keys():
            tensor, value = state[name], sources[name]()
            if tensor.is_meta:
                _swap(tensor, torch.zeros(tensor.shape, dtype=tensor.dtype, device="cpu"))
            if value is not None:
                tensor.detach().copy_(value)
        self._parameters = list(dict.fromkeys(state[name] for name in self.sources))
        for parameter in self._parameters:
            if parameter.is_meta or weights is not None:
                _swap(parameter, _C.placeholder(parameter).requires_grad_(parameter.requires_grad))
        #: Each parameter that is on meta again, and the placeholder that the layers have.
        self._absent: list[tuple[Tensor, Tensor]] = []

    def _read(self, module: nn.Module, weights: str | PathLike[str]) -> dict[str, Source]:
        state = dict(named_state(module))
        saved = {name: state[name] for name in module.state_dict() if name in state}
        try:
            self.fingerprint = _C.weights_fingerprint(weights)
            return dict(_C.weight_sources(weights, saved))
        except InvalidArgument:
            if not self._is_spread or _C.rank() == 0:
                raise
            # A host without the files gets its tensors from rank 0.
            return dict.fromkeys(saved, _absent)

    def note_placed(self) -> None:
        """A later pipeline must take the trained parameters from the processes that have them."""
        if self._is_spread:
            _SPREAD[self._module] = self.sources
        else:
            _SPREAD.pop(self._module, None)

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
        self.counts: Counter[int] = Counter()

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
        self.counts[_memory_of(target)] += 1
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
    # Also on the meta device, a tensor counts the changes that it has had.
    changes = {name: tensor._version for name, tensor in named_state(module)}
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
    if missed := [n for n in names if 0 < recorder.counts[_memory_of(state[n])] < changes[n]]:
        raise InvalidArgument(
            f"a constructor has initialised '{missed[0]}' in a way that cannot be repeated; move "
            "that code into init_weights(), give `weights`, or make the model on the CPU"
        )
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
    # The usual name of a function that a constructor applies to every submodule.
    method = getattr(module, "_init_weights", None)
    if callable(method):
        is_applied = len(inspect.signature(method).parameters) == 1
        yield partial(module.apply, method) if is_applied else method


def _replay(writes: Sequence[Any], shape: torch.Size, dtype: torch.dtype, key: str) -> Tensor:
    seed = int.from_bytes(hashlib.sha256(key.encode()).digest()[:8], "little")
    generator = torch.Generator().manual_seed(seed)
    tensor = torch.empty(shape, dtype=dtype, device="cpu")
    for op, place, args, kwargs in writes:
        draws = any(argument.name == "generator" for argument in op._schema.arguments)
        op(tensor.as_strided(*place), *args, **kwargs | ({"generator": generator} if draws else {}))
    return tensor
