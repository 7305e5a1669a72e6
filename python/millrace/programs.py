"""Writes nodes as a program of the graph format, which docs/models.md describes."""

import math
from collections.abc import Sequence
from functools import reduce
from typing import Any

import sympy
import torch

from .errors import NotExportable
from .graph import Graph, Node, Size, Value

# By the name of sympy's or torch's class. One with more than two operands is applied in turn.
_ARITHMETIC = {
    "Add": "add",
    "And": "min",
    "CeilToInt": "ceil",
    "CleanDiv": "floordiv",
    "Equality": "eq",
    "FloatPow": "pow",
    "FloatTrueDiv": "truediv",
    "FloorDiv": "floordiv",
    "FloorToInt": "floor",
    "IntTrueDiv": "truediv",
    "LessThan": "le",
    "Max": "max",
    "Min": "min",
    "Mul": "mul",
    "Not": "eq",
    "Or": "max",
    "RoundToInt": "round",
    "StrictLessThan": "lt",
    "TruncToFloat": "trunc",
    "TruncToInt": "trunc",
    "Unequality": "ne",
}


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


class ProgramWriter:
    """Numbers the values, and computes each size where it is first needed."""

    def __init__(
        self,
        graph: Graph,
        inputs: Sequence[Value],
        nodes: Sequence[Node],
        sizes: dict[Size, tuple[Value, int]] | None = None,
    ) -> None:
        """`sizes` says which dimension of which input has each; by default, as in the graph."""
        self.graph = graph
        self.inputs = list(inputs)
        self.sizes = sizes
        reads = dict.fromkeys(value for node in nodes for value in graph.reads(node))
        self.stored = [value for value in reads if value.key is not None]
        self.references: dict[Any, Any] = {
            value: {"value": number} for number, value in enumerate(self.inputs + self.stored)
        }
        self.count = len(self.references)
        self.nodes: list[dict[str, Any]] = []
        for node in nodes:
            self.add(node)

    def finish(self, outputs: Sequence[Value]) -> dict[str, Any]:
        return {
            "inputs": len(self.inputs),
            "tensors": [value.key for value in self.stored],
            "nodes": self.nodes,
            "outputs": [self.references[value]["value"] for value in outputs],
        }

    def add(self, node: Node) -> None:
        try:
            args = {name: self.encode(value) for name, value in node.args.items()}
        except NotExportable as error:
            raise NotExportable(str(error), node.module) from None
        modes = {"no_grad": node.no_grad, "autocast": node.autocast}
        self.nodes.append(
            {"op": node.op.name(), "args": args}
            | ({"results": len(node.results)} if len(node.results) != 1 else {})
            | {name: mode for name, mode in modes.items() if mode}
        )
        for result in node.results:
            self.references[result] = self.next_reference()

    def next_reference(self) -> dict[str, int]:
        self.count += 1
        return {"value": self.count - 1}

    def compute(self, op: str, /, **args: Any) -> dict[str, int]:
        self.nodes.append({"op": op, "args": args})
        return self.next_reference()

    def encode(self, value: Any) -> Any:
        if isinstance(value, list):
            return list(map(self.encode, value))
        if isinstance(value, Value):
            return self.references[value]
        if isinstance(value, sympy.Basic):
            if value not in self.references:
                self.references[value] = self.evaluate(value)
            return self.references[value]
        if isinstance(value, torch.dtype | torch.memory_format):
            return str(value).removeprefix("torch.")
        if isinstance(value, float) and not math.isfinite(value):
            return str(value)
        if value is None or isinstance(value, bool | int | float | str):
            return value
        raise NotExportable(f"it passes an operator the {type(value).__name__} {value}")

    def evaluate(self, expression: Any) -> Any:
        kind, operands = type(expression).__name__, expression.args
        if expression in self.graph.numbers:
            return self.references[self.graph.numbers[expression]]
        if isinstance(expression, Size):
            position, dimension = expression.place
            source = self.sizes[expression] if self.sizes else (self.inputs[position], dimension)
            return self.compute("aten::sym_size.int", self=self.encode(source[0]), dim=source[1])
        if expression in (sympy.true, sympy.false):
            return bool(expression)
        if expression.is_Number:
            return self.encode(int(expression) if expression.is_Integer else float(expression))
        if kind in _ARITHMETIC:
            return self.apply(_ARITHMETIC[kind], *operands)
        if kind in ("GreaterThan", "StrictGreaterThan"):
            return self.encode(expression.reversed)
        if kind in ("Mod", "PythonMod"):
            multiple = self.apply("mul", self.apply("floordiv", *operands), operands[1], -1)
            return self.apply("add", operands[0], multiple)
        if kind in ("Pow", "PowByNatural"):
            power = self.apply("pow", *operands)
            return self.apply("round", power) if expression.is_integer else power
        if kind == "OpaqueUnaryFn_sqrt":
            return self.apply("pow", operands[0], 0.5)
        if kind == "ToFloat":
            return self.apply("mul", operands[0], 1.0)
        raise NotExportable(f"it computes the size {expression}, which a graph cannot")

    def apply(self, name: str, *operands: Any) -> Any:
        encoded = [each if isinstance(each, dict) else self.encode(each) for each in operands]
        if len(encoded) == 1:
            return self.compute(f"millrace::{name}", a=encoded[0])
        return reduce(lambda a, b: self.compute(f"millrace::{name}", a=a, b=b), encoded)
