"""The front end for Python: from any module to a list of layers."""

import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from . import _C
from .errors import InvalidArgument, NotExportable
from .exported import Exported, with_rows
from .scratch import named_state, scratch_state
from .structure import Structure, flatten, flatten_argument
from .tracing import Function
from .watching import Watched, memory_of

Children = Sequence[tuple[str, nn.Module]]
#: As many as the checks of a graph take.
_EXAMPLE_ROWS = range(5)


class Model:
    """A module as layers: graphs where those are right, and else calls of its children."""

    def __init__(
        self,
        module: nn.Module,
        example: Any,
        *,
        autocast: bool = False,
        find_loss: Callable[[Structure], int] | None = None,
        allows_python: bool = True,
    ) -> None:
        self.module = module
        for name, tensor in named_state(module):
            if nn.parameter.is_lazy(tensor):
                raise InvalidArgument(f"'{name}' has no shape yet; run the model once first")
        tensors, self.input = flatten_argument(example)
        if not tensors or tensors[0].dim() == 0 or len(tensors[0]) == 0:
            raise InvalidArgument("the example's input has no samples along dimension 0")
        self.autocast = autocast
        self.modes = _training_modes(module)
        self.layers: list[_C.Layer] = []
        self.graphs: list[Exported] = []
        #: By `training`.
        self.outputs: dict[bool, Structure] = {}
        self._graph_layers: list[_C.Layer] = []

        whole = Function(module, lambda root, each: _call(root, self.input.fill(each)))
        self._function, self._example = whole, with_rows(tensors, _EXAMPLE_ROWS)
        try:
            self._add_graph(whole, self._example, find_loss)
        except NotExportable as error:
            if not allows_python or not _is_plain_sequence(module):
                raise _refusal(module, error) from error.__cause__
            self._add_children(list(_children_of(module)), self._example, self.input, error)

        names = {each: name or type(module).__name__ for name, each in module.named_modules()}
        modules = [each for graph in self.graphs for each in graph.function.module.modules()]
        self._traced = {each: names[each] for each in modules if each in names}
        self._training_flags = [self.modes[each] for each in self._traced]
        constants = memory_of(each for graph in self.graphs for each in graph.tensors.values())
        self._watched = [Watched(name, each, constants) for each, name in self._traced.items()]
        self.is_training = True

    def watch(self, more: Iterable[Watched]) -> None:
        self._watched += more

    def example_output(self) -> list[Tensor]:
        return self._run(self._function, self._example)[0]

    def output_of(self, tensors: Sequence[Tensor]) -> Any:
        """Some models return more in training."""
        fitting = (each for each in self.outputs.values() if each.tensor_count == len(tensors))
        return next(fitting).fill(tensors)

    def wants_training(self) -> bool:
        """Whether the user has the module in training mode. Refuses what the graphs would miss."""
        for each in self._watched:
            each.require_unchanged()
        flags = [each.training for each in self._traced]
        if flags == self._training_flags or not any(flags):
            return flags == self._training_flags
        pairs = zip(self._traced, self._training_flags, strict=True)
        name = next(self._traced[each] for each, flag in pairs if each.training != flag)
        raise InvalidArgument(
            f"'{name}' is in another mode than when the model was exported; set each module's mode "
            "before you make the pipeline, or make a new one"
        )

    def train(self, on: bool) -> None:
        self.is_training = on
        for layer in self._graph_layers:
            layer.train(on)

    def _add_graph(
        self,
        function: Function,
        example: list[Tensor],
        find_loss: Callable[[Structure], int] | None = None,
    ) -> None:
        graph = Exported(
            function,
            example,
            name=type(self.module).__name__,
            modes=self.modes,
            autocast=self.autocast,
            computed_inputs=len(example) if self.layers else 0,
            find_loss=find_loss,
        )
        layers = graph.layers()
        if not self.layers:
            layers[0].on_refusal(graph.judge)
        self.graphs.append(graph)
        self.layers += layers
        self._graph_layers += layers
        self.outputs = graph.structures

    def _add_children(
        self,
        children: Children,
        example: list[Tensor],
        structure: Structure,
        failure: NotExportable | None = None,
    ) -> None:
        """`failure` is what exporting them together has given, if that has been tried."""
        function = _in_sequence(children, structure, is_first=not self.layers)
        try:
            if failure is None:
                self._add_graph(function, example)
                return
        except NotExportable as error:
            failure = error
        if len(children) == 1:
            self._add_python_layer(children[0], function, example, failure)
            return
        holds_culprit = [f"{failure.module}.".startswith(f"{name}.") for name, _ in children]
        middle = holds_culprit.index(True) if any(holds_culprit) else len(children) // 2
        for part in (children[:middle], children[middle : middle + 1], children[middle + 1 :]):
            if part:
                function = _in_sequence(part, structure, is_first=not self.layers)
                self._add_children(part, example, structure)
                example, structure = self._run(function, example)

    def _add_python_layer(
        self,
        child: tuple[str, nn.Module],
        function: Function,
        example: list[Tensor],
        failure: NotExportable,
    ) -> None:
        name, module = child
        _, structure = self._run(function, example)
        warnings.warn(
            f"'{name}' runs as a Python layer, which holds the GIL between operators: {failure}",
            stacklevel=2,
        )
        buffers = dict(module.named_buffers(name, remove_duplicate=False))

        def forward(inputs: list[Tensor]) -> list[Tensor]:
            outputs, found = flatten(function(inputs), keeps_objects=True)
            if found != structure:
                raise InvalidArgument(f"it returns {found}, but on the example {structure}")
            _keep_buffer_objects(module, name, buffers)
            return outputs

        parameters = list(module.named_parameters(name, remove_duplicate=False))
        modules = list(module.modules())
        self.layers.append(
            _C.python_layer(name, forward, parameters, list(buffers.items()), modules)
        )
        self.outputs = {True: structure, False: structure}

    def _run(self, function: Function, example: list[Tensor]) -> tuple[list[Tensor], Structure]:
        with (
            scratch_state(function.module, self.modes),
            torch.no_grad(),
            torch.autocast("cpu", torch.bfloat16, self.autocast),
        ):
            try:
                return flatten(function([tensor.clone() for tensor in example]))
            except Exception as error:
                where = function.module_that_raised(error)
                raise InvalidArgument(f"'{where}' fails on the example: {error}") from error


def _training_modes(module: nn.Module) -> dict[nn.Module, bool]:
    """The user's, unless all is in eval(), as it is after `from_pretrained`."""
    modes = {each: each.training for each in module.modules()}
    if any(modes.values()):
        return modes
    with scratch_state(module, modes):
        return {each: each.training for each in module.train().modules()}


def _call(module: nn.Module, value: Any) -> Any:
    if isinstance(value, Mapping):
        return module(**value)
    return module(*value) if type(value) is tuple else module(value)


def _is_plain_sequence(module: nn.Module) -> bool:
    forward = getattr(module.forward, "__func__", None)
    hooks = (module._forward_hooks, module._forward_pre_hooks, module._backward_hooks)
    has_tensors = module._parameters or module._buffers
    return forward is nn.Sequential.forward and len(module) > 0 and not (any(hooks) or has_tensors)


def _children_of(sequence: nn.Module, prefix: str = "") -> Iterator[tuple[str, nn.Module]]:
    for name, child in sequence._modules.items():
        if _is_plain_sequence(child):
            yield from _children_of(child, f"{prefix}{name}.")
        else:
            yield prefix + name, child


def _in_sequence(children: Children, structure: Structure, *, is_first: bool) -> Function:
    def call(root: nn.Module, tensors: Sequence[Tensor]) -> Any:
        value = structure.fill(tensors)
        return _call(root, value) if is_first else root(value)

    def rename(name: str) -> str:
        index, dot, rest = name.partition(".")
        return children[int(index)][0] + dot + rest if name else ""

    return Function(nn.Sequential(*(module for _, module in children)), call, rename)


def _keep_buffer_objects(module: nn.Module, prefix: str, known: Mapping[str, Tensor]) -> None:
    """A stage knows a buffer by its object, which an assignment in `forward` replaces."""
    for name, buffer in list(module.named_buffers(prefix, remove_duplicate=False)) if known else ():
        if name in known and buffer is not known[name]:
            owner, _, attribute = name.removeprefix(f"{prefix}.").rpartition(".")
            known[name].data = buffer.detach()
            module.get_submodule(owner)._buffers[attribute] = known[name]


def _refusal(module: nn.Module, error: NotExportable) -> InvalidArgument:
    culprit = dict(module.named_modules()).get(error.module, module)
    where = (
        f"'{error.module}' ({type(culprit).__name__})" if error.module else type(module).__name__
    )
    return InvalidArgument(
        f"{where} cannot be exported: {error}. Such a module can run only in a Pipeline, and only "
        "as a child of an nn.Sequential"
    )
