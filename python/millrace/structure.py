"""Between Python's nested values and the flat lists of tensors that a pipeline carries."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torch.utils import _pytree as pytree

from .errors import InvalidArgument

PLAIN_TYPES = (bool, int, float, str, type(None))


@dataclass(frozen=True)
class Structure:
    """All of a value but its tensors."""

    spec: Any
    #: The class `Tensor` stands for each tensor.
    leaves: list[Any]

    @property
    def tensor_count(self) -> int:
        return sum(leaf is Tensor for leaf in self.leaves)

    def fill(self, tensors: Sequence[Any]) -> Any:
        remaining = iter(tensors)
        leaves = [next(remaining) if leaf is Tensor else leaf for leaf in self.leaves]
        return pytree.tree_unflatten(leaves, self.spec)

    def tensors_of(self, value: Any, role: str) -> list[Tensor]:
        """Raises InvalidArgument unless `value` has this structure."""
        if isinstance(value, Mapping) and self.spec.type is dict:
            order = self.spec.context if set(value) == set(self.spec.context) else value
            value = {key: value[key] for key in order}
        tensors, structure = flatten_argument(value)
        if structure != self:
            raise InvalidArgument(
                f"the {role} is {structure}, but the example's is {self}; only the tensors may "
                "change from batch to batch"
            )
        return tensors

    def __str__(self) -> str:
        return repr(self.fill([_Placeholder()] * self.tensor_count))


class _Placeholder:
    def __repr__(self) -> str:
        return "tensor"


def flatten(value: Any, *, keeps_objects: bool = False) -> tuple[list[Tensor], Structure]:
    """Unless `keeps_objects`, None takes the place of such things as a key-value cache."""
    leaves, spec = pytree.tree_flatten(value)
    tensors = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
    for index, leaf in enumerate(leaves):
        if isinstance(leaf, Tensor):
            leaves[index] = Tensor
        elif not keeps_objects and not isinstance(leaf, PLAIN_TYPES):
            leaves[index] = None
    return tensors, Structure(spec, leaves)


def flatten_argument(value: Any) -> tuple[list[Tensor], Structure]:
    """A tokenizer's batch counts as a dict, and a DataLoader's list as a tuple."""
    if isinstance(value, Mapping):
        value = dict(value)
    elif isinstance(value, list):
        value = tuple(value)
    tensors, structure = flatten(value, keeps_objects=True)
    for leaf in structure.leaves:
        if leaf is not Tensor and hasattr(leaf, "__array__"):
            raise InvalidArgument(f"a batch holds a {type(leaf).__name__}; make that a tensor")
    return tensors, structure
