"""Writes the files that the programs and `millrace::load_model` read."""

from os import PathLike
from typing import Any

from torch import nn

from . import _C
from .errors import InvalidArgument
from .model import Model
from .scratch import free_random_weights, named_state


def export(model: nn.Module, example_input: Any, path: str | PathLike[str]) -> None:
    """Writes the model's graphs for training and evaluation, and its weights.

    The file's input is the example's tensors, in their order. It holds their shapes, but not their
    values. Raises InvalidArgument, naming the module, if a graph would not do what that does.
    """
    if any(tensor.is_meta for _, tensor in named_state(model)):
        raise InvalidArgument("the model is on the meta device, so it has no weights to write")
    (graph,) = Model(getattr(model, "_orig_mod", model), example_input, allows_python=False).graphs
    free_random_weights()
    graph.layers(is_trusted=False)
    metadata = {"format": "pt", "millrace_graph": graph.text}
    _C.write_safetensors(path, graph.tensors, metadata)
