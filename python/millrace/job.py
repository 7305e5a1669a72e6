"""A model with its loss, optimizer and options, in the terms of the C++ library."""

import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, Literal

from torch import Tensor, nn

from . import _C
from .errors import InvalidArgument
from .model import Model
from .objective import Objective, position_of_loss
from .optimizers import OptimizerReader
from .options import options_from
from .structure import flatten_argument

Loss = Callable[[Any, Any], Tensor] | Literal["model"] | None


class Job:
    def __init__(
        self,
        module: nn.Module,
        example: Any,
        loss: Loss,
        optimizer: Any,
        keywords: Mapping[str, Any],
    ) -> None:
        keywords = dict(keywords)
        metric = keywords.pop("metric", None)
        per_microbatch = keywords.pop("loss_per_microbatch", False)
        self.options = options_from(keywords)
        if isinstance(loss, str) and loss != "model":
            raise InvalidArgument(f"the loss is '{loss}'; give a callable, or 'model'")
        if loss is None and optimizer is not None:
            raise InvalidArgument("there is an optimizer, but no loss; give a callable, or 'model'")
        self.has_own_loss = loss == "model"
        inputs, target = _input_and_target(example)
        targets, self.target = flatten_argument(target)
        if bool(targets) != callable(loss) and loss is not None:
            raise InvalidArgument(
                "with loss='model' the example is (inputs, None), and otherwise (input, target)"
            )
        if metric is not None and not targets:
            raise InvalidArgument("a metric needs a loss that takes a target")

        self.optimizer = None
        if optimizer is not None and isinstance(module, nn.Module):
            self.optimizer = OptimizerReader(optimizer, getattr(module, "_orig_mod", module))
            self.optimizer.configure(self.options)
        self.model = Model(
            module,
            inputs,
            autocast=self.options.autocast_bfloat16,
            find_loss=position_of_loss if self.has_own_loss else None,
        )
        self.model.train(self.model.wants_training())
        self._loss_graph = None
        if self.has_own_loss:
            position = position_of_loss(self.model.outputs[True])
            self.options.take_loss_from_output(position)
            is_one_graph = [each.function.module for each in self.model.graphs] == [
                self.model.module
            ]
            self._loss_graph = self.model.graphs[0] if is_one_graph else None
        elif callable(loss):
            objective = Objective("loss", loss, self.model, targets, self.target)
            self._loss_graph = objective.graph
            self.options.set_loss(objective.layers, objective.graph is not None or per_microbatch)
        if loss is not None and not per_microbatch:
            self._settle_microbatches()
        if metric is not None:
            layers = Objective("metric", metric, self.model, targets, self.target).layers
            if self._loss_graph and self._loss_graph.totals:
                layers.insert(0, _C.without_last_tensor())
            self.options.set_metric(layers)
        self.sample = self.batch_of(inputs, target if callable(loss) else None)

    def _settle_microbatches(self) -> None:
        if self._loss_graph and self._loss_graph.is_additive:
            return
        problem = "the loss of a batch is not known to follow from those of its micro-batches"
        remedy = "loss_per_microbatch=True trains on the mean of theirs"
        if self.options.microbatches == 0:
            self.options.microbatches = 1
            warnings.warn(f"{problem}, so batches are not split; {remedy}", stacklevel=2)
        # The engine tests a Python loss on the first micro-batches.
        elif self.options.microbatches > 1 and (self._loss_graph or self.has_own_loss):
            raise InvalidArgument(f"{problem}; give microbatches=1, or {remedy}")

    def batch_of(self, inputs: Any, target: Any) -> tuple[list[Tensor], list[Tensor]]:
        tensors = self.model.input.tensors_of(inputs, "input")
        if not self.has_own_loss:
            return tensors, self.target_of(target)
        if target is not None:
            raise InvalidArgument("with loss='model', the labels go among the inputs")
        return self._with_totals(tensors), []

    def target_of(self, target: Any) -> list[Tensor]:
        if target is None:
            return []
        if self.target.tensor_count == 0:
            raise InvalidArgument("the batch has a target, but the example had none")
        return self._with_totals(self.target.tensors_of(target, "target"))

    def _with_totals(self, tensors: list[Tensor]) -> list[Tensor]:
        try:
            return self._loss_graph.with_totals(tensors) if self._loss_graph else tensors
        except (RuntimeError, TypeError) as error:
            raise InvalidArgument(f"the loss cannot take these labels: {error}") from None

    @contextmanager
    def others_frozen(self) -> Iterator[None]:
        """As in PyTorch, a parameter that is not in the optimizer does not train."""
        others = self.optimizer.others if self.optimizer else []
        frozen = [each.requires_grad_(False) for each in others if each.requires_grad]
        try:
            yield
        finally:
            for each in frozen:
                each.requires_grad_(True)


def _input_and_target(example: Any) -> tuple[Any, Any]:
    if isinstance(example, Tensor | Mapping):
        return example, None
    if not isinstance(example, tuple | list) or len(example) != 2:
        raise InvalidArgument("the example must be (input, target), or (input, None)")
    return example[0], example[1]
