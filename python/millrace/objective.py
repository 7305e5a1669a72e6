"""The loss and the metric, as a stage runs them."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from . import _C
from .errors import ForeignParameter, InvalidArgument, NotExportable
from .exported import Exported, with_rows
from .model import Model
from .structure import Structure
from .tracing import Function
from .watching import watched_in_callable


def position_of_loss(structure: Structure) -> int:
    """Where a model that returns its loss has it among its output's tensors."""
    output = structure.fill([Tensor([position]) for position in range(structure.tensor_count)])
    if isinstance(output, Mapping):
        output = output.get("loss")
    elif isinstance(output, tuple | list):
        output = getattr(output, "loss", output[0])
    if not isinstance(output, Tensor):
        raise InvalidArgument(
            f"the loss is 'model', but the model returns {structure}; if it is from transformers, "
            "put `labels` among the inputs"
        )
    return int(output)


class Objective:
    """A callable of (output, target): a graph if it has one, and else a call of Python."""

    def __init__(
        self,
        role: str,
        compute: Callable[[Any, Any], Tensor],
        model: Model,
        example: Sequence[Tensor],
        target: Structure,
    ) -> None:
        """`role` is "loss" or "metric", and `example` has the target's tensors."""
        if not callable(compute):
            raise InvalidArgument(f"the {role} is {compute!r}; give a callable of (output, target)")
        module = compute if isinstance(compute, nn.Module) else nn.Module()
        has_parameters = InvalidArgument(
            f"the {role} uses parameters, which it cannot train; let the model hold them and "
            "return the loss, and give loss='model'"
        )
        if any(parameter.requires_grad for parameter in module.parameters()):
            raise has_parameters

        def call(_root: nn.Module, tensors: Sequence[Tensor]) -> Any:
            split = len(tensors) - target.tensor_count
            return compute(model.output_of(tensors[:split]), target.fill(tensors[split:]))

        function = Function(module, call)
        outputs = model.example_output()
        tensors = outputs + with_rows(example, range(5))
        self.graph: Exported | None = None
        try:
            if model.outputs[True] != model.outputs[False]:
                raise NotExportable("the model returns other things in evaluation")
            self.graph = Exported(
                function,
                tensors,
                name=role,
                modes=dict.fromkeys(module.modules(), True),
                autocast=model.autocast,
                computed_inputs=len(outputs),
                find_loss=(lambda _structure: 0) if role == "loss" else None,
                is_layered=False,
            )
            self.layers = self.graph.layers()
            model.watch(watched_in_callable(role, compute, self.graph.tensors.values()))
        except NotExportable as error:
            if isinstance(error, ForeignParameter) and role == "loss":
                raise has_parameters from None
            message = f"the {role} runs in Python, and holds the GIL between its operators: {error}"
            warnings.warn(message, stacklevel=2)
            self.layers = [
                _C.python_layer(role, lambda each: [torch.as_tensor(function(each))], [], [], [])
            ]
