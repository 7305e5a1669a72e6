"""Notices changes to what a graph has frozen, which it would otherwise miss in silence."""

import copy
import dis
import inspect
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import suppress
from functools import partial
from typing import Any

from torch import Tensor, nn

from .errors import InvalidArgument
from .structure import PLAIN_TYPES

_MODULES_OWN = frozenset(vars(nn.Module()))


def memory_of(tensors: Iterable[Tensor]) -> set[int]:
    return {tensor.untyped_storage()._cdata for tensor in tensors}


class Watched:
    """The variables of one object or function. `constants` is the memory of the graph's tensors."""

    def __init__(self, name: str, owner: Any, constants: Collection[int]) -> None:
        self.name = name
        self.owner = owner
        self.variables: Callable[[], Mapping[str, Any]] = (
            _reader_for(owner) if inspect.isfunction(owner) else partial(vars, owner)
        )
        now = {key: each for key, each in self.variables().items() if key not in _MODULES_OWN}
        self.plain = {key: copy.copy(each) for key, each in now.items() if _is_plain(each)}
        self.tensors = {
            key: each
            for key, each in now.items()
            if isinstance(each, Tensor) and not memory_of([each]).isdisjoint(constants)
        }
        self.parts = self._parts()

    def _parts(self) -> list[Any]:
        if not isinstance(module := self.owner, nn.Module):
            return []
        return [*module._parameters.values(), *module._buffers.values(), *module._modules.values()]

    def require_unchanged(self) -> None:
        now = self.variables()
        if not self.plain.items() <= now.items():
            changed = next(key for key, value in self.plain.items() if now.get(key) != value)
            raise InvalidArgument(
                f"'{self.name}.{changed}' has changed since it was exported, which the graph would "
                "miss; keep that number in a tensor and change it in place, or make a new pipeline"
            )
        is_replaced = any(now.get(key) is not each for key, each in self.tensors.items())
        if is_replaced or list(map(id, self.parts)) != list(map(id, self._parts())):
            raise InvalidArgument(
                f"a tensor or child of '{self.name}' has been replaced since it was exported; "
                "change it in place, or make a new pipeline"
            )


def watched_in_callable(name: str, compute: Any, tensors: Iterable[Tensor]) -> list[Watched]:
    """A loss, and the modules and the functions of its own file that it refers to."""
    constants = memory_of(tensors)
    found: dict[int, Watched] = {}

    def visit(name: str, each: Any) -> None:
        if isinstance(each, partial):
            visit(name, each.func)
        elif inspect.ismethod(each):
            visit(name, each.__self__)
            visit(name, each.__func__)
        elif id(each) not in found and hasattr(each, "__dict__"):
            watched = found[id(each)] = Watched(name, each, constants)
            others = {**watched.variables(), **getattr(each, "_modules", {})}
            for key, other in others.items():
                is_neighbour = inspect.isfunction(other) and other.__module__ == each.__module__
                if is_neighbour or isinstance(other, nn.Module):
                    visit(f"{name}.{key}", other)

    visit(name, compute)
    return list(found.values())


def _is_plain(value: Any) -> bool:
    if type(value) in (list, tuple, dict):
        items = value.values() if isinstance(value, dict) else value
        return all(isinstance(each, PLAIN_TYPES) for each in items)
    return isinstance(value, PLAIN_TYPES)


def _reader_for(function: Any) -> Callable[[], dict[str, Any]]:
    """Gives the global and enclosing variables that the function reads."""
    code = function.__code__
    names = {each.argval for each in dis.get_instructions(code) if each.opname == "LOAD_GLOBAL"}
    cells = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))

    def read() -> dict[str, Any]:
        variables = {name: function.__globals__.get(name) for name in names}
        for name, cell in cells.items():
            with suppress(ValueError):  # It has not been assigned yet.
                variables[name] = cell.cell_contents
        return variables

    return read
