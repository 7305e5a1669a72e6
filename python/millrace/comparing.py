"""Records what a computation does, so that a graph can be held against its module."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from .errors import ForeignParameter, NotExportable
from .scratch import host_random_state
from .structure import PLAIN_TYPES, flatten
from .tracing import Function

_MOST_SAMPLES = 1 << 14


@dataclass
class Record:
    """Samples of the tensors that some runs gave. The keys are (what, dotted name)."""

    samples: dict[tuple[str, str], tuple[Any, Tensor]] = field(default_factory=dict)

    def add(self, what: str, name: str, tensor: Tensor) -> None:
        numbers = (tensor.to_dense() if tensor.is_sparse else tensor).detach().reshape(-1)
        numbers = torch.view_as_real(numbers).flatten() if numbers.is_complex() else numbers
        # Sums of neighbours, so that every number counts.
        width = numbers.numel() // _MOST_SAMPLES + 1
        whole = numbers.numel() // width * width
        sums = numbers[:whole].reshape(-1, width).sum(1)
        sample = torch.cat([sums.double(), numbers[whole:].double()])
        self.samples[what, name] = ((tuple(tensor.shape), tensor.dtype), sample)

    def is_finite(self) -> bool:
        return not any(sample.isnan().any() for _, sample in self.samples.values())

    def first_difference(self, other: "Record", tolerance: float) -> tuple[str, str] | None:
        # A gradient that is zero but for rounding is held against the size of the others.
        gradients = [each for (what, _), (_, each) in self.samples.items() if what == "gradient"]
        floor = 0.01 * max((_typical_size(each) for each in gradients), default=0)
        for key in self.samples | other.samples:
            # Autograd may give zeros or nothing for an unused tensor.
            kind, any_sample = self.samples.get(key) or other.samples[key]
            absent = (kind if key[0] == "gradient" else None, torch.zeros_like(any_sample))
            (kind, ours), (their_kind, theirs) = (r.samples.get(key, absent) for r in (self, other))
            if kind != their_kind or not ours.isfinite().equal(theirs.isfinite()):
                return key
            scale = _typical_size(ours) + (floor if key[0] == "gradient" else 0)
            if _typical_size(ours - theirs) > tolerance * scale:
                return key
        return None


def _typical_size(sample: Tensor) -> float:
    return float(sample.nan_to_num(0, 0, 0).norm() / max(sample.numel(), 1) ** 0.5)


def record_runs(
    function: Function,
    run: Callable[[list[Tensor]], list[Tensor]],
    batches: Sequence[Sequence[Tensor]],
    *,
    gradient_scale: float,
    differentiable_inputs: int,
) -> Record:
    """Runs the batches in turn, in a scratch state. With a scale, the first also runs backward."""
    record = Record()
    for number, batch in enumerate(batches):
        is_differentiated = number == 0 and gradient_scale > 0
        inputs = {f"input {i}": tensor.detach().clone() for i, tensor in enumerate(batch)}
        for tensor in list(inputs.values())[:differentiable_inputs]:
            tensor.requires_grad_(is_differentiated and tensor.is_floating_point())
        with torch.set_grad_enabled(is_differentiated):
            outputs = run([tensor.clone() for tensor in inputs.values()])
        for position, output in enumerate(outputs):
            record.add("output", f"{position} for batch {number}", output)
        if is_differentiated:
            parameters = {function.rename(n): p for n, p in function.module.named_parameters()}
            _record_gradients(record, outputs, parameters | inputs, gradient_scale)
    for name, buffer in function.module.named_buffers():
        record.add("buffer", function.rename(name), buffer)
    return record


def _record_gradients(
    record: Record, outputs: Sequence[Tensor], leaves: dict[str, Tensor], scale: float
) -> None:
    names = {leaf: name for name, leaf in leaves.items() if leaf.requires_grad}

    def take(leaf: Tensor) -> None:
        # At once, so that only one gradient at a time takes memory.
        if leaf.grad is not None:
            record.add("gradient", names[leaf], leaf.grad)
        leaf.grad = None

    generator = torch.Generator().manual_seed(0)
    roots = [output for output in outputs if output.requires_grad]
    seeds = [scale * torch.randn(r.shape, dtype=r.dtype, generator=generator) for r in roots]
    # A hook that stayed would keep its tensor alive for good.
    with ExitStack() as hooks:
        for leaf in names:
            hooks.enter_context(leaf.register_post_accumulate_grad_hook(take))
        if roots and names:
            torch.autograd.backward(roots, seeds, inputs=list(names))


class EagerRun:
    """Runs the module itself, and raises NotExportable if it does what no graph could repeat."""

    def __init__(self, function: Function) -> None:
        self.function = function
        #: The first module that has used a custom autograd function.
        self.custom_backward: str | None = None
        #: The first module that has assigned a tensor to a plain attribute.
        self.tensor_keeper = ""
        self.runs = 0
        self.nodes: set[Any] = set()
        self.parameters: set[int] = set()

    def __call__(self, inputs: list[Tensor]) -> list[Tensor]:
        modules = dict(self.function.module.named_modules())
        before = {name: plain_attributes(module) for name, module in modules.items()}
        attributes = {name: dict(vars(module)) for name, module in modules.items()}
        self.parameters = set(map(id, self.function.module.parameters()))
        random_state = host_random_state()
        if self.runs == 0:
            for name, module in self.function.modules_with_hooks().items():
                module.register_forward_hook(self.hook_for(name, random_state))
        try:
            outputs, _ = flatten(self.function(inputs))
        except NotExportable:
            raise
        except Exception as error:
            cause = f"it fails on the example: {error}"
            raise NotExportable(cause, self.function.module_that_raised(error)) from error
        self.inspect("", outputs, random_state)
        self.nodes.clear()
        self.runs += 1
        for name, module in modules.items():
            kept = ((key, each) for key, each in vars(module).items() if isinstance(each, Tensor))
            if any(each is not attributes[name].get(key) for key, each in kept):
                self.tensor_keeper = self.tensor_keeper or self.function.rename(name)
        # The first run may fill a cache.
        for name, module in modules.items() if self.runs > 1 else ():
            for key, value in plain_attributes(module).items() - before[name].items():
                cause = f"it keeps Python state, which a graph would freeze: {key} became {value}"
                raise NotExportable(cause, self.function.rename(name))
        return outputs

    def hook_for(self, name: str, random_state: Any) -> Callable[..., None]:
        return lambda _module, _args, output: self.inspect(name, flatten(output)[0], random_state)

    def inspect(self, name: str, outputs: Sequence[Tensor], random_state: Any) -> None:
        if host_random_state() != random_state:
            cause = "it draws from Python's or NumPy's generator, which a graph would freeze"
            raise NotExportable(cause, self.function.rename(name))
        unseen = [output.grad_fn for output in outputs]
        while unseen:
            if (node := unseen.pop()) is not None and node not in self.nodes:
                self.nodes.add(node)
                unseen += [earlier for earlier, _ in node.next_functions]
                is_custom = isinstance(node, torch.autograd.function.BackwardCFunction)
                if is_custom and self.custom_backward is None:
                    self.custom_backward = self.function.rename(name)
                leaf = getattr(node, "variable", None)
                if isinstance(leaf, nn.Parameter) and id(leaf) not in self.parameters:
                    raise ForeignParameter(self.function.rename(name))


def plain_attributes(module: nn.Module) -> dict[str, Any]:
    """Its numbers, flags and texts, and the lengths of its lists."""
    attributes = vars(module)
    return {
        **{name: value for name, value in attributes.items() if isinstance(value, PLAIN_TYPES)},
        **{f"len({name})": len(each) for name, each in attributes.items() if type(each) is list},
    }
