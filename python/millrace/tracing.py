"""From a module to a Graph, through torch.export."""

import io
import operator
import traceback
import warnings
from collections.abc import Callable, Sequence
from contextlib import ExitStack, redirect_stderr
from dataclasses import dataclass, replace
from typing import Any

import sympy
import torch
from torch import Tensor, nn
from torch.export.graph_signature import InputKind, OutputKind
from torch.overrides import TorchFunctionMode

from .errors import NotExportable
from .graph import Graph, Node, Size, Value, call
from .structure import Structure, flatten

aten = torch.ops.aten
# They assert the example's dtypes and devices, which autocast and the stages change, or only
# advise the tracer.
_IGNORED = ("_assert_tensor_metadata", "sym_constrain_range", "sym_constrain_range_for_size")
_SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)


@dataclass(frozen=True)
class Function:
    """A computation on a flat list of tensors, and the module that holds its state."""

    module: nn.Module
    call: Callable[[nn.Module, Sequence[Tensor]], Any]
    #: From a dotted name inside `module` to that inside the user's model.
    rename: Callable[[str], str] = str

    def __call__(self, tensors: Sequence[Tensor]) -> Any:
        return self.call(self.module, tensors)

    def modules_with_hooks(self) -> dict[str, nn.Module]:
        """A scripted module takes none."""
        modules = self.module.named_modules()
        return {
            name: each for name, each in modules if not isinstance(each, torch.jit.ScriptModule)
        }

    def module_that_raised(self, error: BaseException) -> str:
        # The tracer wraps modules in proxies, which have the same attributes.
        names = {id(vars(module)): name for name, module in self.module.named_modules()}
        innermost = ""
        for frame, _ in traceback.walk_tb(error.__traceback__):
            if isinstance(module := frame.f_locals.get("self"), nn.Module):
                innermost = names.get(id(vars(module)), innermost)
        return self.rename(innermost)


class _FlatModule(nn.Module):
    """torch.export takes no `**kwargs`, and no key-value cache in an output."""

    def __init__(self, function: Function, structures: list[Structure]) -> None:
        super().__init__()
        self.model = function.module
        self.call = function.call
        self.modules_to_watch = function.modules_with_hooks().values()
        self.note = structures.append

    def forward(self, inputs: list[Tensor]) -> list[Tensor]:
        rows = inputs[0].size(0)

        def require_any_batch_size(*_arguments: Any) -> None:
            if isinstance(rows, int) or rows.node.expr.is_number:
                raise NotExportable("its graph would hold for only one batch size")

        with _ImpossibleDraws(), ExitStack() as hooks:
            for module in self.modules_to_watch:
                hooks.enter_context(module.register_forward_hook(require_any_batch_size))
            outputs, structure = flatten(self.call(self.model, inputs))
        require_any_batch_size()
        self.note(structure)
        return outputs


class _ImpossibleDraws(TorchFunctionMode):
    """Knows that `torch.rand([]) < 0` is false.

    That is how transformers decides on LayerDrop even if it is off, and a graph cannot branch.
    """

    def __init__(self) -> None:
        super().__init__()
        self.draw: Any = None

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        tests_draw = func in (Tensor.lt, Tensor.__lt__) and args[0] is self.draw
        if tests_draw and args[0].dim() == 0 and isinstance(args[1], int | float) and args[1] <= 0:
            return False
        result = func(*args, **(kwargs or {}))
        if func is torch.rand:
            self.draw = result
        return result


def trace(
    function: Function, example: Sequence[Tensor], key_of: Callable[[str, Tensor | None], str]
) -> tuple[Graph, Structure]:
    """Traces the module as it is now. Raises NotExportable.

    `key_of` gets the name of each parameter or buffer, or else a constant's tensor.
    """
    structures: list[Structure] = []
    # Copies, because a tensor that is given twice would become one input.
    inputs = [tensor.detach().clone() for tensor in example]
    dynamic = [dict.fromkeys(range(tensor.dim()), torch.export.Dim.AUTO) for tensor in inputs]
    try:
        # On a failure, torch prints the whole graph so far.
        with warnings.catch_warnings(), redirect_stderr(io.StringIO()):
            warnings.simplefilter("ignore")
            program = torch.export.export(
                _FlatModule(function, structures),
                (inputs,),
                dynamic_shapes=(dynamic,),
                strict=False,
            )
    except Exception as error:
        cause = str(error).strip().partition("\n")[0]
        if "DataDependent" in type(error).__name__:
            cause = "it branches on a tensor's values"
        raise NotExportable(cause, function.module_that_raised(error)) from error
    return _Importer(function, key_of).import_program(program), structures[-1]


class _Importer:
    def __init__(self, function: Function, key_of: Callable[[str, Tensor | None], str]) -> None:
        self.function = function
        self.key_of = key_of
        self.graph = Graph()
        #: From the tracer's symbols.
        self.sizes: dict[Any, Size] = {}
        self.stored: dict[str, Value] = {}

    def import_program(self, program: Any) -> Graph:
        signature = program.graph_signature
        placeholders = [node for node in program.graph.nodes if node.op == "placeholder"]
        pairs = list(zip(signature.input_specs, placeholders, strict=True))
        self.bind_sizes(
            [node.meta["val"] for spec, node in pairs if spec.kind == InputKind.USER_INPUT]
        )
        arguments = [self.import_input(program, spec, node.meta["val"]) for spec, node in pairs]
        results = self.import_nodes(program.graph_module, arguments, Node(None, {}, []))

        graph = self.graph
        for spec, result in zip(signature.output_specs, results, strict=True):
            if spec.kind == OutputKind.USER_OUTPUT:
                # Only what has passed an operator is this stage's copy of a tied weight.
                is_stored = result.key is not None
                alias = is_stored and call(graph.nodes, aten.alias.default, result, like=result)
                graph.outputs.append(alias or result)
            elif spec.kind == OutputKind.BUFFER_MUTATION:
                buffer = self.stored[self.key_of(spec.target.removeprefix("model."), None)]
                call(graph.nodes, aten.copy_.default, buffer, result)
        effects = [node for node in graph.nodes if node.is_random or not node.results]
        graph.nodes = graph.nodes_for([*graph.outputs, *self.stored.values()], effects)
        written = {value.memory for node in graph.nodes for value in node.written()}
        for node in graph.nodes:
            # The trace has dropped each `contiguous()` that did nothing on the example, so a view
            # might fail on other strides.
            if node.op is aten.view.default and node.args["self"].memory not in written:
                node.op = aten.reshape.default
                node.args["shape"] = node.args.pop("size")
        return graph

    def bind_sizes(self, inputs: Sequence[Tensor]) -> None:
        traced = {
            Size.of(position, dimension): size
            for position, tensor in enumerate(inputs)
            for dimension, size in enumerate(tensor.shape)
        }
        symbolic = {own: size.node for own, size in traced.items() if not isinstance(size, int)}
        for own, node in symbolic.items():
            if node._expr.is_Symbol:
                self.sizes.setdefault(node._expr, own)
        guards = [sympy.Eq(own, self.expression(size)) for own, size in traced.items()]
        if symbolic:
            environment = next(iter(symbolic.values())).shape_env
            guards += [guard.expr.xreplace(self.sizes) for guard in environment.guards]
            for own, node in symbolic.items():
                bounds = environment.bound_sympy(node.expr)
                guards.append(own >= bounds.lower)
                if isinstance(bounds.upper, sympy.Integer):
                    guards.append(own <= bounds.upper)
        self.graph.guards = [guard for guard in dict.fromkeys(guards) if guard is not sympy.true]

    def import_input(self, program: Any, spec: Any, example: Any) -> Value:
        if spec.kind == InputKind.USER_INPUT:
            self.graph.inputs.append(self.value_for(example))
            return self.graph.inputs[-1]
        if spec.kind not in (InputKind.PARAMETER, InputKind.BUFFER, InputKind.CONSTANT_TENSOR):
            raise NotExportable(f"it uses '{spec.target}', which is no tensor")
        is_constant = spec.kind == InputKind.CONSTANT_TENSOR
        key = self.key_of(
            spec.target.removeprefix("model."),
            program.constants[spec.target] if is_constant else None,
        )
        # A tied weight has a placeholder for each name.
        return self.stored.setdefault(key, replace(self.value_for(example), key=key))

    def expression(self, number: Any) -> Any:
        if not isinstance(number, _SYMBOLIC):
            return number
        return number.node.expr.xreplace(self.sizes)

    def value_for(self, example: Any) -> Value:
        if isinstance(example, _SYMBOLIC):
            return self.graph.numbers.setdefault(self.expression(example), Value())
        if not isinstance(example, Tensor):
            return Value()
        if example.layout != torch.strided:
            raise NotExportable("it computes with sparse tensors")
        return Value(
            example.dtype,
            tuple(map(self.expression, example.shape)),
            tuple(size if isinstance(size, int) else size.node.hint for size in example.shape),
            example.untyped_storage()._cdata,
        )

    def is_known(self, expression: Any) -> bool:
        unknown = expression.xreplace(dict.fromkeys(self.graph.numbers, Size.of(0, 0)))
        return all(isinstance(symbol, Size) for symbol in unknown.free_symbols)

    def import_nodes(self, module: Any, arguments: Sequence[Any], outer: Node) -> Any:
        """`outer` has the modes, and the module's name, of the block that the nodes are in."""
        remaining = iter(arguments)
        values: dict[Any, Any] = {}
        for node in module.graph.nodes:
            args, kwargs = torch.fx.map_arg((node.args, node.kwargs), values.__getitem__)
            if node.op == "placeholder":
                values[node] = next(remaining)
            elif node.op == "get_attr":
                values[node] = getattr(module, node.target)
            elif node.op == "output":
                return args[0]
            else:
                paths = [path for path, _ in node.meta.get("nn_module_stack", {}).values()]
                if paths and paths[-1].partition(".")[0] == "model":
                    outer = replace(outer, module=self.function.rename(paths[-1].partition(".")[2]))
                values[node] = self.import_call(node, args, kwargs, outer)
        return None

    def import_call(self, node: Any, args: Any, kwargs: Any, outer: Node) -> Any:
        op, example = node.target, node.meta.get("val")
        if isinstance(example, _SYMBOLIC) and self.is_known(self.expression(example)):
            return self.expression(example)
        if isinstance(example, bool | int | float):
            return example
        if op is operator.getitem:
            return args[0][args[1]]
        if op is torch.ops.higher_order.wrap_with_set_grad_enabled:
            return self.import_nodes(args[1], args[2:], replace(outer, no_grad=not args[0]))
        if op is torch.ops.higher_order.wrap_with_autocast:
            device, dtype, is_enabled, _, block, *operands = args
            if not is_enabled:
                outer = replace(outer, autocast="off")
            elif device == "cpu":
                outer = replace(outer, autocast=str(dtype or torch.bfloat16).removeprefix("torch."))
            return self.import_nodes(block, operands, outer)
        if not isinstance(op, torch._ops.OpOverload):
            raise NotExportable(f"it calls {op}, which is no tensor operator", outer.module)
        if op._opname in _IGNORED:
            return None
        if op is aten._assert_scalar.default:
            if not any(map(sympy.sympify(args[0]).has, self.graph.numbers)):
                self.graph.guards += [args[0]] if sympy.sympify(args[0]).free_symbols else []
                return None
        elif op is aten.type_as.default:
            op, args = aten.to.dtype, (args[0], args[1].dtype)

        is_list = isinstance(example, list | tuple)
        examples = example if is_list else [example] * len(op._schema.returns)
        results = [self.value_for(each) for each in examples]
        self.graph.nodes.append(
            replace(outer, op=op, args=_named(op, args, kwargs), results=results)
        )
        usable = [
            self.expression(each) if isinstance(each, _SYMBOLIC) else result
            for each, result in zip(examples, results, strict=True)
        ]
        return usable if is_list else next(iter(usable), None)


def _named(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
    declared = {argument.name: argument for argument in op._schema.arguments}
    named = {}
    for name, value in (dict(zip(declared, args, strict=False)) | kwargs).items():
        # The stage decides on the device.
        if isinstance(value, torch.device) or name in ("device", "pin_memory"):
            continue
        if value is torch.strided:
            continue
        if isinstance(value, list | tuple):
            named[name] = list(value)
        elif value is not None and "List[" in str(declared[name].type):
            named[name] = [value] * (declared[name].N or 1)
        else:
            named[name] = value
    return named
