"""Writes the files that the programs and `millrace::load_model` read."""

from os import PathLike
from typing import Any

from torch import nn

from . import _C
from .model import Model


def export(model: nn.Module, example_input: Any, path: str | PathLike[str]) -> None:
    """Writes the model's graphs for training and evaluation, and its weights.

    The file's input is the example's tensors, in their order. It holds their shapes, but not their
    values. Raises InvalidArgument, naming the module, if a graph would not do what that does.
    """
    (graph,) = Model(model, example_input, allows_python=False).graphs
    graph.layers(is_trusted=False)
    metadata = {"format": "pt", "millrace_graph": graph.text}
    _C.write_safetensors(path, graph.tensors, metadata)
