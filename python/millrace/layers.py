"""Divides the training and the evaluation graph into the same layers, and writes them as text."""

import json
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from difflib import SequenceMatcher
from itertools import pairwise
from typing import Any

import torch

from .graph import Graph, Node, Size, Value, call, sizes_in
from .programs import ProgramWriter, dtype_name

aten = torch.ops.aten


@dataclass(frozen=True)
class State:
    """A parameter or a buffer."""

    #: A tied one has several.
    names: list[str]
    is_parameter: bool
    trainable: bool


@dataclass(frozen=True)
class Cut:
    #: The position of the first node after it.
    position: int
    module: str
    #: What crosses it, or None if nothing may.
    live: list[Value] | None

    def kinds(self) -> list[Any]:
        return [(value.dtype, value.example_shape) for value in self.live or []]


def write_graph(
    training: Graph, evaluation: Graph, state: Mapping[str, State], name: str, *, cuts: bool = True
) -> str:
    """Stored tensors that are not in `state` are constants. `name` is for the outermost module."""
    graphs = [_with_buffers_read_once(graph, state) for graph in (training, evaluation)]
    starts = [tuple(Cut(0, "", graph.inputs) for graph in graphs)]
    ends = [tuple(Cut(len(graph.nodes), "", graph.outputs) for graph in graphs)]
    bounds = list(pairwise(starts + (_common_cuts(*graphs) if cuts else []) + ends))
    nodes = [
        [graph.nodes[a.position : b.position] for graph, a, b in zip(graphs, *pair, strict=True)]
        for pair in bounds
    ]

    # Later layers find the inputs' sizes in the shape of an empty tensor, which costs no bytes to
    # send and no wait for a GPU to read.
    needs = [
        sizes_in(arg for both in each for n in both for arg in n.args.values()) for each in nodes
    ]
    carried = sorted(set().union(*needs[1:]), key=lambda size: size.place)
    last_to_need = max((index for index, sizes in enumerate(needs) if sizes), default=0)
    making: list[Node] = []
    carrier = call(making, aten.empty.memory_format, [0, *carried], dtype=torch.uint8)
    in_carrier = {size: (carrier, index + 1) for index, size in enumerate(carried)}

    layers = []
    for index, (start, end) in enumerate(bounds):
        layer: dict[str, Any] = {
            "name": _name_of(nodes[index][0] or nodes[index][1], training, name)
        }
        for side, mode in enumerate(("training", "evaluation")):
            writer = ProgramWriter(
                graphs[side],
                (start[side].live or []) + [carrier] * (0 < index <= last_to_need),
                making * (index == 0 < last_to_need) + nodes[index][side],
                in_carrier if index > 0 else None,
            )
            layer[mode] = writer.finish((end[side].live or []) + [carrier] * (index < last_to_need))
        layers.append(layer)
    _number_repeated_names(layers)
    _assign_state(layers, state)
    return json.dumps(
        {
            "format": "millrace-graph",
            "format_version": 1,
            "inputs": [
                {"dtype": dtype_name(value.dtype), "shape": value.example_shape}
                for value in training.inputs
            ],
            "training_guards": _guards_of(training),
            "evaluation_guards": _guards_of(evaluation),
            "layers": layers,
        },
        separators=(",", ":"),
    )


def _with_buffers_read_once(graph: Graph, state: Mapping[str, State]) -> Graph:
    """Only one stage can hold a buffer, so one that is only read is passed on to later layers."""
    written = graph.written_keys()
    aliases: dict[Value, Value] = {}
    nodes: list[Node] = []

    def substitute(argument: Any, module: str) -> Any:
        if isinstance(argument, list):
            return [substitute(each, module) for each in argument]
        key = argument.key if isinstance(argument, Value) else None
        if key is None or key not in state:
            return argument
        if state[key].is_parameter or key in written or readers[argument] < 2:
            return argument
        if argument not in aliases:
            aliases[argument] = call(nodes, aten.alias.default, argument, like=argument)
            nodes[-1].module = module
        return aliases[argument]

    readers = Counter(value for node in graph.nodes for value in set(graph.reads(node)))
    for node in graph.nodes:
        args = {name: substitute(each, node.module) for name, each in node.args.items()}
        nodes.append(replace(node, args=args))
    return replace(graph, nodes=nodes)


def _possible_cuts(graph: Graph) -> list[Cut]:
    """One wherever another module starts to compute."""
    last_read = {value: i for i, node in enumerate(graph.nodes) for value in graph.reads(node)}
    last_read |= dict.fromkeys(graph.outputs, len(graph.nodes))
    last_write = {value.memory: i for i, node in enumerate(graph.nodes) for value in node.written()}
    stored = [value.memory for value in graph.stored()]
    live = list(graph.inputs)
    cuts = []
    for position, node in enumerate(graph.nodes):
        if position == 0 or node.module != graph.nodes[position - 1].module:
            live = [value for value in live if last_read.get(value, -1) >= position]
            # Views become separate tensors at a cut, and would miss each other's changes.
            users = Counter([value.memory for value in live] + stored)
            is_possible = position > 0 and all(
                value.dtype is not None
                and (users[value.memory] == 1 or last_write.get(value.memory, -1) < position)
                for value in live
            )
            cuts.append(Cut(position, node.module, list(live) if is_possible else None))
        live += node.results
    return cuts


def _common_cuts(training: Graph, evaluation: Graph) -> list[tuple[Cut, ...]]:
    """Those before the same module in both graphs, with the same kinds of tensors across them."""
    ours, theirs = _possible_cuts(training), _possible_cuts(evaluation)
    matcher = SequenceMatcher(
        None, [cut.module for cut in ours], [cut.module for cut in theirs], autojunk=False
    )
    pairs = [
        (ours[a + offset], theirs[b + offset])
        for a, b, length in matcher.get_matching_blocks()
        for offset in range(length)
    ]
    return [(a, b) for a, b in pairs if a.live and b.live and a.kinds() == b.kinds()]


def _name_of(nodes: Sequence[Node], graph: Graph, outermost: str) -> str:
    """A module's name. What a module computes between its children also names its last operator."""
    if not nodes:
        return outermost
    modules = dict.fromkeys(node.module for node in nodes)
    module = next(iter(modules))
    prefix = f"{module}." if module else ""
    is_leaf = not any(n.module != module and n.module.startswith(prefix) for n in graph.nodes)
    return (module or outermost) + ("" if is_leaf else f":{nodes[-1].name}")


def _number_repeated_names(layers: list[dict[str, Any]]) -> None:
    seen: Counter[str] = Counter()
    for layer in layers:
        seen[layer["name"]] += 1
        if seen[layer["name"]] > 1:
            layer["name"] += f"#{seen[layer['name']]}"


def _assign_state(layers: list[dict[str, Any]], state: Mapping[str, State]) -> None:
    """Each layer lists what it uses. A tied tensor's names are dealt out among its users."""
    users = defaultdict(list)
    for layer in layers:
        layer["parameters"], layer["buffers"] = [], []
        for key in dict.fromkeys(layer["training"]["tensors"] + layer["evaluation"]["tensors"]):
            users[key].append(layer)
    for key, each in state.items():
        own = users[key] or layers[-1:]
        for order in range(max(len(own), len(each.names))):
            entry = {"name": each.names[min(order, len(each.names) - 1)], "tensor": key}
            kind = "parameters" if each.is_parameter else "buffers"
            own[min(order, len(own) - 1)][kind].append(entry | {"trainable": each.trainable})


def _guards_of(graph: Graph) -> dict[str, Any]:
    checks = [
        Node(aten._assert_scalar.default, {"self": guard, "assert_msg": f"it needs {guard}"}, [])
        for guard in graph.guards
    ]
    return ProgramWriter(graph, graph.inputs, checks).finish([])


def allow_one_row(graph: Graph) -> None:
    """The tracer takes every size to be at least 2."""
    rows = [Size.of(position, 0) >= 2 for position in range(len(graph.inputs))]
    graph.guards = [guard for guard in graph.guards if guard not in rows]
