"""A traced computation, in the form in which it is analysed and rewritten."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import sympy
import torch
from torch import Tensor


@dataclass(eq=False)
class Value:
    """A tensor, or a number that depends on a tensor's values."""

    dtype: Any = None
    #: Integers and sympy expressions.
    shape: tuple[Any, ...] = ()
    #: The example's shape, with None for a size that depends on values.
    example_shape: tuple[int | None, ...] = ()
    #: Equal for values that share their memory.
    memory: object = field(default_factory=object)
    #: For a parameter, a buffer or a constant: the key of the stored tensor.
    key: str | None = None


@dataclass(eq=False)
class Node:
    #: An overload, such as `torch.ops.aten.add.Tensor`.
    op: Any
    #: By the schema's names: values, sympy expressions, constants, and lists of those.
    args: dict[str, Any]
    results: list[Value]
    #: The dotted name of the innermost module that called it.
    module: str = ""
    no_grad: bool = False
    autocast: str = ""

    @property
    def name(self) -> str:
        return str(self.op._opname)

    @property
    def is_random(self) -> bool:
        is_off = self.args.get("train") is False or self.args.get("dropout_p", 1) == 0
        return torch.Tag.nondeterministic_seeded in self.op.tags and not is_off

    def written(self) -> list[Value]:
        """The arguments that it changes in place."""
        names = [each.name for each in self.op._schema.arguments if each.is_write]
        # These norms update their statistics without saying so in their schemas.
        if self.args.get("training") or self.args.get("use_input_stats"):
            names += ["running_mean", "running_var"]
        return [each for each in leaves_of(map(self.args.get, names)) if isinstance(each, Value)]


@dataclass
class Graph:
    inputs: list[Value] = field(default_factory=list)
    nodes: list[Node] = field(default_factory=list)
    outputs: list[Value] = field(default_factory=list)
    #: The expressions that stand for a node's result, and not for sizes of the inputs.
    numbers: dict[Any, Value] = field(default_factory=dict)
    #: What the trace has assumed of the inputs' sizes.
    guards: list[Any] = field(default_factory=list)

    def reads(self, node: Node) -> list[Value]:
        values = []
        for leaf in leaves_of(node.args.values()):
            if isinstance(leaf, Value):
                values.append(leaf)
            elif isinstance(leaf, sympy.Basic):
                values += [value for number, value in self.numbers.items() if leaf.has(number)]
        return values

    def nodes_for(self, wanted: Iterable[Value], also: Iterable[Node] = ()) -> list[Node]:
        """Those that the values depend on, also by writing to their memory."""
        needed, kept = set(wanted), set(also)
        memories = {value.memory for value in needed}
        for node in reversed(self.nodes):
            writes = any(value.memory in memories for value in node.written())
            if node in kept or writes or not needed.isdisjoint(node.results):
                kept.add(node)
                needed.update(reads := self.reads(node))
                memories.update(value.memory for value in reads)
        return [node for node in self.nodes if node in kept]

    def dependents_of(self, sources: Iterable[Value]) -> set[object]:
        """The memory of every value that is computed from theirs."""
        memories = {value.memory for value in sources}
        for node in self.nodes:
            if any(value.memory in memories for value in self.reads(node)):
                memories.update(value.memory for value in node.results + node.written())
        return memories

    def stored(self) -> list[Value]:
        values = [value for node in self.nodes for value in self.reads(node)]
        return [value for value in dict.fromkeys(values) if value.key is not None]

    def written_keys(self) -> set[str]:
        memories = {value.memory for node in self.nodes for value in node.written()}
        return {value.key for value in self.stored() if value.key and value.memory in memories}


class Size(sympy.Symbol):
    """The size of one dimension of one of a graph's inputs."""

    @staticmethod
    def of(position: int, dimension: int) -> "Size":
        return Size(f"input{position}.size({dimension})", integer=True, positive=True)

    @property
    def place(self) -> tuple[int, int]:
        position, dimension = self.name.removeprefix("input").removesuffix(")").split(".size(")
        return int(position), int(dimension)


def leaves_of(arguments: Iterable[Any]) -> Iterator[Any]:
    for argument in arguments:
        if isinstance(argument, list):
            yield from argument
        else:
            yield argument


def sizes_in(arguments: Iterable[Any]) -> set[Size]:
    expressions = (leaf for leaf in leaves_of(arguments) if isinstance(leaf, sympy.Basic))
    return {each for leaf in expressions for each in leaf.free_symbols if isinstance(each, Size)}


def call(nodes: list[Node], op: Any, *args: Any, like: Value | None = None, **named: Any) -> Value:
    """Appends a node of one result. `like` gives that its dtype and shape."""
    names = (argument.name for argument in op._schema.arguments)
    result = Value(like.dtype, like.shape, like.example_shape) if like else Value()
    nodes.append(Node(op, dict(zip(names, args, strict=False)) | named, [result]))
    return result


def value_like(tensor: Tensor) -> Value:
    return Value(tensor.dtype, tuple(tensor.shape), tuple(tensor.shape))
