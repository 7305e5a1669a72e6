"""Makes the micro-batches of a loss add up to the whole batch.

A pipeline weighs a micro-batch by its rows. A mean over unpadded tokens or weighted classes divides
by something else, and a sum by nothing. So each sum over a micro-batch is scaled up to the batch's
rows, and each divisor is replaced by that of the whole batch. Those totals are computed at the
push, and travel in one more input, which has them in every row.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import sympy
import torch
from torch import Tensor

from . import _C
from .graph import Graph, Node, Size, Value, call, leaves_of, sizes_in
from .layers import write_graph

aten = torch.ops.aten
_MEAN, _SUM = 1, 2
_LINEAR = {"add", "alias", "cat", "clone", "contiguous", "div", "mean", "mul", "neg", "reshape"}
_LINEAR |= {"rsub", "select", "squeeze", "stack", "sub", "sum", "to", "_to_copy", "unsqueeze"}
_LINEAR |= {"view"}
_REDUCING = {"amax", "amin", "bincount", "count_nonzero", "linalg_vector_norm", "logsumexp", "max"}
_REDUCING |= {"mean", "median", "min", "norm", "prod", "std", "sum", "var"}


class NotAdditive(Exception):
    """The loss of a batch does not follow from its micro-batches."""


class Totals:
    """Computes the whole batch's numbers from the tensors that are pushed."""

    def __init__(self, stored: dict[str, Tensor]) -> None:
        self.stored = stored
        self.layers: dict[str, _C.Layer] = {}
        #: Whether the loss is one sum over one count, which then adds up over any parts of a batch.
        self.is_single_mean = True

    def column_for(self, graph: Graph) -> int:
        """Column 0 has the number of rows."""
        text = write_graph(graph, graph, {}, "total", cuts=False)
        if text not in self.layers:
            used = {key: self.stored[key] for value in graph.stored() if (key := value.key)}
            (self.layers[text],) = _C.import_graph(text, used, True)
        return 1 + list(self.layers).index(text)

    def __call__(self, tensors: Sequence[Tensor]) -> Tensor:
        rows, device = len(tensors[0]), tensors[0].device
        with torch.no_grad():
            totals = [layer(tensors)[0].double().reshape(()) for layer in self.layers.values()]
        row = torch.stack([torch.tensor(rows, dtype=torch.float64, device=device), *totals])
        return row.expand(rows, -1)


def with_totals(
    graph: Graph, loss: Value, learned: Sequence[Value], outputs: int, totals: Totals
) -> Graph | None:
    """The graph with the totals as a last input, or None if it needs none. Raises NotAdditive.

    `learned` are the parameters. The first `outputs` inputs come from a model, and the rest from
    the push.
    """
    rewriter = _Rewriter(graph, [*learned, *graph.inputs[:outputs]], outputs, totals)
    rewriter.visit(loss)
    totals.is_single_mean &= (
        rewriter.reductions == 1 and len(totals.layers) == 1 and rewriter.divides_by_count
    )
    if not rewriter.rewritten:
        return None
    nodes = [new for node in graph.nodes for new in rewriter.rewritten.get(node, [node])]
    return replace(graph, inputs=[*graph.inputs, rewriter.input], nodes=nodes)


class _Rewriter:
    """Walks from the loss back to the reductions over the rows."""

    def __init__(self, graph: Graph, learned: list[Value], outputs: int, totals: Totals) -> None:
        self.graph = graph
        self.outputs = outputs
        self.totals = totals
        self.learned = graph.dependents_of(learned)
        self.from_batch = graph.dependents_of(graph.inputs)
        self.producers = {result: node for node in graph.nodes for result in node.results}
        self.input = Value(torch.float64, example_shape=(0, 0))
        self.rewritten: dict[Node, list[Node]] = {}
        self.visited: set[Value] = set()
        self.reductions = 0
        self.divides_by_count = False

    def is_learned(self, operand: Any) -> bool:
        return isinstance(operand, Value) and operand.memory in self.learned

    def has_rows(self, value: Value) -> bool:
        return None in value.example_shape or any(s.place[1] == 0 for s in sizes_in(value.shape))

    def visit(self, value: Value) -> None:
        # A penalty on the weights is the same in each micro-batch.
        if value in self.visited or value.memory not in self.from_batch:
            return
        self.visited.add(value)
        node = self.producers.get(value)
        if node is None or self.has_rows(value):
            raise NotAdditive
        first = next(iter(node.args.values()))
        reduces = node.name in ("sum", "mean") or any(
            argument.name == "reduction" for argument in node.op._schema.arguments
        )
        if reduces and self.has_rows(first):
            self.rewrite_reduction(node, first)
        elif node.name.rstrip("_") in _LINEAR and node.args.get("rounding_mode") is None:
            self.rewrite_linear(node)
        else:
            raise NotAdditive

    def rewrite_linear(self, node: Node) -> None:
        learned = [each for each in leaves_of(node.args.values()) if self.is_learned(each)]
        varying = [each for each in learned if each.memory in self.from_batch]
        other, kind = node.args.get("other"), node.name.rstrip("_")
        if (kind == "mul" and len(varying) > 1) or (kind == "div" and other in varying):
            raise NotAdditive
        for value in learned:
            self.visit(value)
        nodes: list[Node] = []
        args = dict(node.args)
        for name in args.keys() & {"self", "other"}:
            if not self.is_learned(args[name]) and (whole := self.whole(nodes, args[name])):
                args[name] = call(nodes, aten.to.dtype, whole, node.results[0].dtype)
        if nodes:
            self.totals.is_single_mean = False
            self.substitute(node, [*nodes, replace(node, args=args)])

    def mixes_rows(self, node: Node) -> bool:
        """The example's numbers may hide that, as they do if it has no padding."""
        first = next(iter(node.args.values()), None)
        if not node.results or not isinstance(first, Value) or not self.has_rows(first):
            return False
        result = node.results[0]
        row_sizes = [
            size for size in result.shape if any(s.place[1] == 0 for s in sizes_in([size]))
        ]
        return len(row_sizes) > 1 or (node.name in _REDUCING and not self.has_rows(result))

    def rewrite_reduction(self, node: Node, reduced: Value) -> None:
        earlier = self.graph.nodes_for(
            each for each in leaves_of(node.args.values()) if isinstance(each, Value)
        )
        if any(map(self.mixes_rows, earlier)):
            raise NotAdditive
        is_sum = node.name == "sum" or node.args.get("reduction", _MEAN) == _SUM
        count = None if is_sum else self.count_for(node, reduced)
        self.reductions += 1
        self.divides_by_count = count is not None
        if not is_sum and count is None:
            return
        (result, *others) = node.results
        part = replace(result, memory=object())
        summing = replace(node, results=[part, *others])
        if node.name == "mean":
            summing.op = aten.sum.dim_IntList if "dim" in node.args else aten.sum.default
        elif node.name != "sum":
            summing.args = node.args | {"reduction": _SUM}
        nodes = [summing]
        factor = self.scale(nodes)
        if count is not None:
            factor = call(nodes, aten.div.Tensor, factor, self.total(nodes, *count))
        call(nodes, aten.mul.Tensor, part, call(nodes, aten.to.dtype, factor, result.dtype))
        nodes[-1].results = [result]
        self.substitute(node, nodes)

    def count_for(self, node: Node, reduced: Value) -> tuple[Value, list[Node]] | None:
        """What a mean divides by, and the nodes for that. None if it goes with the rows."""
        nodes: list[Node] = []
        target = node.args.get("target")
        takes_classes = any(each.name == "ignore_index" for each in node.op._schema.arguments)
        if takes_classes and target and not target.dtype.is_floating_point:
            counted = call(nodes, aten.ne.Scalar, target, node.args.get("ignore_index", -100))
            if weight := node.args.get("weight"):
                classes = call(nodes, aten.mul.Tensor, target, counted)
                weights = call(nodes, aten.index.Tensor, weight, [classes])
                counted = call(nodes, aten.mul.Tensor, weights, counted)
            return call(nodes, aten.sum.default, counted, dtype=torch.float64), nodes
        if None not in reduced.example_shape:
            return None
        # A mask has picked the rows.
        rows, *rest = reduced.shape
        for picking in self.graph.nodes:
            masks = picking.args.get("indices") or [picking.args.get("mask")]
            is_masked = len(masks) == 1 and masks[0] and masks[0].dtype == torch.bool
            if is_masked and picking.results[0].shape[:1] == (rows,) and not node.args.get("dim"):
                picked = call(nodes, aten.sum.default, masks[0])
                each = sympy.prod(reduced.example_shape[1:] if rest else [])
                return call(nodes, aten.mul.Tensor, picked, each), nodes
        raise NotAdditive

    def whole(self, nodes: list[Node], operand: Any) -> Value | None:
        """An operand as it is for the whole batch, or None if it is the same."""
        if isinstance(operand, Value) and operand.memory in self.from_batch:
            if any(size != 1 for size in operand.example_shape):
                raise NotAdditive
            return self.total(nodes, operand, [])
        if isinstance(operand, sympy.Basic) and any(map(operand.has, self.graph.numbers)):
            making: list[Node] = []
            number = call(making, aten.scalar_tensor.default, operand, dtype=torch.float64)
            return self.total(nodes, number, making)
        if any(size.place[1] == 0 for size in sizes_in([operand])):
            return call(nodes, aten.mul.Tensor, self.scale(nodes), operand)
        return None

    def column(self, nodes: list[Node], index: int) -> Value:
        row = call(nodes, aten.select.int, self.input, 0, 0)
        return call(nodes, aten.select.int, row, 0, index)

    def scale(self, nodes: list[Node]) -> Value:
        """The batch's rows over the micro-batch's."""
        rows = Size.of(len(self.graph.inputs), 0)
        return call(nodes, aten.div.Tensor, self.column(nodes, 0), rows)

    def total(self, nodes: list[Node], value: Value, more: list[Node]) -> Value:
        """`value` as computed from the whole batch, by the graph's nodes and some more."""
        graph = replace(self.graph, nodes=self.graph.nodes + more, outputs=[value], guards=[])
        needed = graph.nodes_for([value])
        pushed = {each.memory for each in graph.inputs}
        for node in needed:
            changes_input = any(each.memory in pushed for each in node.written())
            if changes_input or node.is_random or any(map(self.is_learned, graph.reads(node))):
                raise NotAdditive
        graph.nodes = [
            replace(node, args={name: self.in_pushed(each) for name, each in node.args.items()})
            for node in needed
        ]
        graph.inputs = graph.inputs[self.outputs :]
        return self.column(nodes, self.totals.column_for(graph))

    def in_pushed(self, argument: Any) -> Any:
        """The argument in terms of the sizes of the pushed tensors alone."""
        if isinstance(argument, list):
            return list(map(self.in_pushed, argument))
        sizes = {}
        for size in sizes_in([argument]):
            position, dimension = size.place
            if position < self.outputs and dimension > 0:
                raise NotAdditive
            sizes[size] = Size.of(max(position - self.outputs, 0), dimension)
        return argument.xreplace(sizes) if sizes else argument

    def substitute(self, node: Node, nodes: list[Node]) -> None:
        for each in nodes:
            each.module = node.module
        self.rewritten[node] = nodes
