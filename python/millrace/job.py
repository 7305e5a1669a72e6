"""A model with its loss, optimizer and options, in the terms of the C++ library."""

import warnings
import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, Literal

from torch import Tensor, nn

from . import _C
from .deferred import DeferredState
from .errors import InvalidArgument
from .exported import Exported
from .model import Model
from .objective import Objective, position_of_loss
from .optimizers import OptimizerReader
from .options import options_from
from .scratch import free_random_weights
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
        weights, load_rows = keywords.pop("weights", None), keywords.pop("load_rows", None)
        self.options = options_from(keywords)
        self.is_leading = self.options.alone or _C.rank() == 0
        if not isinstance(module, nn.Module):
            raise InvalidArgument(f"the model is a {type(module).__name__}; give an nn.Module")
        # torch.compile wraps the module, and the names in its state_dict() with it.
        module = getattr(module, "_orig_mod", module)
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

        self.optimizer = OptimizerReader(optimizer, module) if optimizer is not None else None
        if self.optimizer:
            self.optimizer.configure(self.options)
        self.deferred = DeferredState(module, weights, self.options)
        try:
            self.model = Model(
                module,
                inputs,
                autocast=self.options.autocast_bfloat16,
                find_loss=position_of_loss if self.has_own_loss else None,
            )
            self.model.train(self.model.wants_training())
            for layer in self.model.layers:
                layer.take_sources(self.deferred.sources, self.deferred.fingerprint)
            self._loss_graph: Exported | None = None
            if loss is not None:
                self._set_loss(loss, targets, per_microbatch, loads_rows=load_rows is not None)
            if metric is not None:
                layers = Objective("metric", metric, self.model, targets, self.target).layers
                has_totals = self._loss_graph and self._loss_graph.totals
                self.options.set_metric(
                    [_C.without_last_tensor(), *layers] if has_totals else layers
                )
            self.sample = self.batch_of(inputs, target if callable(loss) else None)
        except BaseException:
            self.deferred.hide_placeholders()
            raise
        finally:
            free_random_weights()
        if load_rows is not None:
            # The options must not keep their job alive.
            job = weakref.proxy(self)
            self.options.set_loader(lambda *place: job._rows_of(*load_rows(*place)))

    def _set_loss(
        self, loss: Loss, targets: list[Tensor], per_microbatch: bool, *, loads_rows: bool
    ) -> None:
        objective = (
            Objective("loss", loss, self.model, targets, self.target) if callable(loss) else None
        )
        if objective:
            self._loss_graph = objective.graph
        elif [each.function.module for each in self.model.graphs] == [self.model.module]:
            self._loss_graph = self.model.graphs[0]

        is_unknown = objective and not objective.graph and not per_microbatch
        weighing = _C.Weighing.rows_if_checked if is_unknown else _C.Weighing.rows
        if loads_rows and self._loss_graph and (totals := self._loss_graph.totals):
            if not totals.is_single_mean:
                raise InvalidArgument(
                    "with load_rows, no process sees the whole batch, so the loss must be a mean "
                    "over the rows or a single mean over the labels that count"
                )
            weighing = _C.Weighing.totals
        if objective:
            self.options.set_loss(objective.layers, weighing)
        else:
            self.options.take_loss_from_output(position_of_loss(self.model.outputs[True]), weighing)
        self._weighs_by_totals = weighing == _C.Weighing.totals
        if not per_microbatch:
            self._settle_microbatches()

    def _rows_of(self, inputs: Any, target: Any) -> tuple[list[Tensor], list[Tensor]]:
        tensors, targets = self.batch_of(inputs, target)
        # A micro-batch's weight is read from its target.
        return tensors, tensors[-1:] if self.has_own_loss and self._weighs_by_totals else targets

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

    def batch_of(self, inputs: Any, target: Any = None) -> tuple[list[Tensor], list[Tensor]]:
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
