"""A function as layers of a graph that has been checked against it."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from . import _C
from .comparing import EagerRun, record_runs
from .errors import ForeignParameter, NotExportable
from .graph import Graph
from .layers import State, allow_one_row, write_graph
from .losses import NotAdditive, Totals, with_totals
from .scratch import (
    Substitute,
    cpu_copy,
    free_random_weights,
    named_state,
    random_weights,
    scratch_state,
)
from .structure import Structure
from .tracing import Function, trace

_TOLERANCES = {torch.float64: 1e-9, torch.float32: 1e-3, torch.float16: 5e-2, torch.bfloat16: 1e-1}


def with_rows(tensors: Sequence[Tensor], rows: Sequence[int]) -> list[Tensor]:
    """Those rows of a batch, on the CPU. They repeat if the batch has too few."""
    count = len(tensors[0])
    picked = [row % count for row in rows]
    return [t.detach()[picked].cpu() if t.shape[:1] == (count,) else cpu_copy(t) for t in tensors]


class Exported:
    """Raises NotExportable, and leaves the module as it was."""

    def __init__(
        self,
        function: Function,
        example: Sequence[Tensor],
        *,
        name: str,
        modes: Mapping[nn.Module, bool],
        autocast: bool = False,
        computed_inputs: int = 0,
        find_loss: Callable[[Structure], int] | None = None,
        is_layered: bool = True,
    ) -> None:
        """`modes` are those for training. The first `computed_inputs` come from earlier layers."""
        self.function = function
        self.modes = modes
        self.autocast = autocast
        self.computed_inputs = computed_inputs
        #: The module's own tensors and the graphs' constants, by key.
        self.tensors: dict[str, Tensor] = {}
        #: By `training`.
        self.graphs: dict[bool, Graph] = {}
        self.structures: dict[bool, Structure] = {}
        self.totals: Totals | None = None
        #: Whether the micro-batches of the loss add up to the batch.
        self.is_additive = True
        self._keys: dict[str, str] = {}
        for own_name, tensor in named_state(function.module):
            known = (key for key, each in self.tensors.items() if each is tensor)
            self._keys[own_name] = next(known, function.rename(own_name))
            self.tensors[self._keys[own_name]] = tensor
        self._random_weights = random_weights(function.module)
        self._proven: set[Any] = set()

        for training in (True, False):
            with self._scratch(training):
                self._trace(training, with_rows(example, [0, 1]))
        self.state = self._find_state() if is_layered else {}
        if find_loss:
            self._add_totals(find_loss)
        self._write(name, is_layered)
        for training in (True, False):
            self._check(training, example)
        if find_loss and self.is_additive:
            self.is_additive = self._adds_up(find_loss, example)
        self._write(name, is_layered)

    def layers(self, *, is_trusted: bool = True) -> list[_C.Layer]:
        """They compute with the module's own tensors."""
        return _C.import_graph(self.text, self.tensors, is_trusted)

    def with_totals(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """The pushed tensors, and what the loss needs to know of the whole batch."""
        return [*tensors, self.totals(tensors)] if self.totals else list(tensors)

    def judge(self, tensors: list[Tensor], training: bool, refusal: str) -> str | None:
        """For shapes that the trace did not cover: None if the graph is right for them anyway.

        Most of a trace's assumptions only concern strides. The stages may be at work meanwhile.
        """
        shapes = (training, *((tensor.shape, tensor.dtype) for tensor in tensors))
        if shapes not in self._proven:
            batch = list(map(cpu_copy, tensors[:-1] if self.totals else tensors))
            try:
                self._compare(training, [batch], self._random_weights, needs_finite=True)
            except NotExportable as error:
                return f"{refusal}. With these shapes, {error}"
            finally:
                free_random_weights()
            self._proven.add(shapes)
        return None

    @contextmanager
    def _scratch(self, training: bool, substitute: Substitute = cpu_copy) -> Iterator[None]:
        with (
            scratch_state(self.function.module, self.modes if training else {}, substitute),
            torch.autocast("cpu", torch.bfloat16, self.autocast, cache_enabled=False),
        ):
            yield

    def _key_of(self, name: str, constant: Tensor | None) -> str:
        if constant is None:
            if name not in self._keys:
                raise NotExportable(f"it makes the tensor '{name}' while it runs")
            return self._keys[name]
        if constant.requires_grad:
            raise ForeignParameter
        known = (key for key, each in self.tensors.items() if each is constant)
        key = next(known, f"constant {len(self.tensors)}")
        self.tensors[key] = constant
        return key

    def _trace(self, training: bool, example: list[Tensor]) -> None:
        graph, self.structures[training] = trace(self.function, example, self._key_of)
        self.graphs[training] = graph
        if not graph.outputs:
            raise NotExportable("it returns no tensor")
        if graph.written_keys() - set(self._keys.values()):
            raise NotExportable("it changes a tensor that is neither a parameter nor a buffer")

    def _find_state(self) -> dict[str, State]:
        """A buffer that is neither saved nor changed is as good as a constant."""
        module = self.function.module
        kept = set().union(*(graph.written_keys() for graph in self.graphs.values()))
        for prefix, owner in module.named_modules(remove_duplicate=False):
            saved = {*owner._parameters.keys(), *owner._buffers.keys()}
            names = (f"{prefix}.{name}".lstrip(".") for name in saved - _unsaved(owner))
            kept.update(self._keys[name] for name in names if name in self._keys)
        state: dict[str, State] = {}
        for name, key in self._keys.items():
            if key in kept:
                tensor = self.tensors[key]
                blank = State([], isinstance(tensor, nn.Parameter), tensor.requires_grad)
                state.setdefault(key, blank).names.append(self.function.rename(name))
        return state

    def _add_totals(self, find_loss: Callable[[Structure], int]) -> None:
        totals = Totals(self.tensors)
        rewritten = {}
        try:
            for training, graph in self.graphs.items():
                loss = graph.outputs[find_loss(self.structures[training])]
                is_parameter = {k for k, t in self.tensors.items() if isinstance(t, nn.Parameter)}
                learned = [value for value in graph.stored() if value.key in is_parameter]
                rewritten[training] = with_totals(
                    graph, loss, learned, self.computed_inputs, totals
                )
        except NotAdditive:
            self.is_additive = False
            return
        if changed := next(filter(None, rewritten.values()), None):
            self.totals = totals
            for training, graph in self.graphs.items():
                inputs = [*graph.inputs, changed.inputs[-1]]
                self.graphs[training] = rewritten[training] or replace(graph, inputs=inputs)

    def _write(self, name: str, is_layered: bool) -> None:
        self.text = write_graph(
            self.graphs[True], self.graphs[False], self.state, name, cuts=is_layered
        )

    def _check(self, training: bool, example: Sequence[Tensor]) -> None:
        # A second batch, of another size, shows what the first has frozen into the graph.
        batches = [with_rows(example, [0, 1]), with_rows(example, [2, 3, 4])]
        if self._compare(training, batches, cpu_copy):
            # Zero weights can hide a custom backward pass, and so can small gradients.
            self._compare(training, batches[:1], self._random_weights, gradient_scale=1e4)
        try:
            self._compare(training, [with_rows(example, [0])], cpu_copy, gradient_scale=0)
            allow_one_row(self.graphs[training])
        except NotExportable:
            pass

    def _graph_run(self, training: bool) -> Callable[[list[Tensor]], list[Tensor]]:
        """The graph on the module's present tensors. It expects the totals."""
        present = {self._keys[name]: tensor for name, tensor in named_state(self.function.module)}
        layers = _C.import_graph(self.text, self.tensors | present, True)

        def run(tensors: list[Tensor]) -> list[Tensor]:
            for layer in layers:
                layer.train(training)
                try:
                    tensors = layer(tensors)
                except RuntimeError as error:
                    module = layer.name.partition(":")[0].partition("#")[0]
                    raise NotExportable(f"its graph fails: {error}", module) from error
            return tensors

        return run

    def _arguments(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        split = self.computed_inputs if self.totals else len(tensors)
        return [*tensors[:split], *self.with_totals(tensors[split:])]

    def _tolerance(self, training: bool) -> float:
        dtypes = {value.dtype for node in self.graphs[training].nodes for value in node.results}
        return max((_TOLERANCES.get(dtype, 0) for dtype in dtypes), default=0)

    def _compare(
        self,
        training: bool,
        batches: Sequence[Sequence[Tensor]],
        substitute: Substitute,
        *,
        gradient_scale: float = 1,
        needs_finite: bool = False,
    ) -> bool:
        """Raises NotExportable for a difference. Returns whether there is a custom backward."""
        settings: dict[str, Any] = {
            "gradient_scale": gradient_scale if training else 0,
            "differentiable_inputs": self.computed_inputs,
        }
        eager = EagerRun(self.function)
        with self._scratch(training, substitute):
            expected = record_runs(self.function, eager, batches, **settings)
        with self._scratch(training, substitute):
            run = self._graph_run(training)
            found = record_runs(
                self.function, lambda batch: run(self._arguments(batch)), batches, **settings
            )
        if needs_finite and not expected.is_finite():
            raise NotExportable("it gives NaN, so its graph cannot be checked")
        if difference := expected.first_difference(found, self._tolerance(training)):
            what, name = difference
            if what == "gradient" and eager.custom_backward is not None:
                raise NotExportable("a graph would lose its custom backward", eager.custom_backward)
            owner = name.rpartition(".")[0] if what != "output" else eager.tensor_keeper
            raise NotExportable(f"its graph gives another {what} ({name}) than it does", owner)
        return eager.custom_backward is not None

    def _adds_up(self, find_loss: Callable[[Structure], int], example: Sequence[Tensor]) -> bool:
        """It does not if samples meet before the reduction, as in a contrastive loss."""
        position = find_loss(self.structures[False])
        whole = self._arguments(with_rows(example, range(4)))
        with self._scratch(False), torch.no_grad():
            run = self._graph_run(False)
            parts = (range(4), range(4), range(2), range(2, 4))
            loss, again, *halves = (float(run(with_rows(whole, rows))[position]) for rows in parts)
        tolerance = max(self._tolerance(False) / 10, 1e-4) * abs(loss)
        # A loss that draws random numbers cannot be judged.
        is_random = loss != again and not math.isnan(loss)
        return is_random or abs(sum(halves) / 2 - loss) <= tolerance


def _unsaved(module: nn.Module) -> set[str]:
    return set(getattr(module, "_non_persistent_buffers_set", ()))
