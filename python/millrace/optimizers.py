"""Reads a torch.optim optimizer's settings. The stages do the updating."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from . import _C
from .errors import InvalidArgument

#: Each native class, and the settings that it takes, in order.
_KINDS: dict[type, tuple[Any, tuple[str, ...]]] = {
    torch.optim.Adam: (_C.Adam, ("lr", "betas", "eps", "weight_decay")),
    torch.optim.AdamW: (_C.AdamW, ("lr", "betas", "eps", "weight_decay")),
    torch.optim.SGD: (_C.SGD, ("lr", "momentum", "weight_decay", "nesterov")),
    torch.optim.Adadelta: (_C.Adadelta, ("lr", "rho", "eps", "weight_decay")),
}
_NOT_IMPLEMENTED = ("amsgrad", "dampening", "differentiable", "maximize")


class OptimizerReader:
    def __init__(self, optimizer: Any, module: nn.Module) -> None:
        if type(optimizer) not in _KINDS:
            raise InvalidArgument(
                f"the optimizer is a {type(optimizer).__name__}; give torch.optim's SGD, Adam, "
                "AdamW or Adadelta"
            )
        if optimizer.state:
            raise InvalidArgument(
                "the optimizer has taken steps, and the stages would not go on from its state; "
                "give a new one, and resume with Pipeline.load"
            )
        if optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks:
            raise InvalidArgument("the optimizer has step hooks, which the stages would not call")
        self.optimizer = optimizer
        self._sizes = [len(group["params"]) for group in optimizer.param_groups]
        group_of = {
            id(parameter): number
            for number, group in enumerate(optimizer.param_groups)
            for parameter in group["params"]
        }
        if group_of.keys() - set(map(id, module.parameters())):
            raise InvalidArgument("the optimizer has a parameter that is not the model's")
        named = module.named_parameters(remove_duplicate=False)
        self.group_by_name = {
            name: group_of[id(each)] for name, each in named if id(each) in group_of
        }
        #: The model's parameters that the optimizer leaves out.
        self.others = [each for each in module.parameters() if id(each) not in group_of]
        self._first = self._sent = self.settings()
        self._has_groups = len(self._first) > 1
        if self._has_groups:
            self._sent = []

    def settings(self) -> list[tuple[Any, ...]]:
        """For each group, its native class and the arguments for that."""
        if self._sizes != [len(group["params"]) for group in self.optimizer.param_groups]:
            raise InvalidArgument("the optimizer's parameters have changed; make a new pipeline")
        return [self._settings_of(group) for group in self.optimizer.param_groups]

    def _settings_of(self, group: Mapping[str, Any]) -> tuple[Any, ...]:
        for name in _NOT_IMPLEMENTED:
            if group.get(name):
                raise InvalidArgument(f"the optimizer's {name}={group[name]} is not implemented")
        kind, names = _KINDS[type(self.optimizer)]
        if "decoupled_weight_decay" in group:
            kind = _C.AdamW if group["decoupled_weight_decay"] else _C.Adam
        values = (
            each for name in names for each in (group[name] if name == "betas" else [group[name]])
        )
        return kind, *(each if isinstance(each, bool) else float(each) for each in values)

    def configure(self, options: _C.Options) -> None:
        kind, *arguments = self._first[0]
        options.set_optimizer(kind(*arguments), self.group_by_name)

    def send_changes(self, pipeline: _C.Pipeline) -> None:
        settings = self.settings()
        # Otherwise a scheduler warns that it steps before the optimizer.
        self.optimizer._opt_called = True
        if settings == self._sent:
            return
        # A rate alone can go into a CUDA graph of the update.
        self._has_groups = self._has_groups or settings[0][2:] != self._first[0][2:]
        if self._has_groups:
            pipeline.set_groups([kind(*arguments) for kind, *arguments in settings])
        else:
            pipeline.set_lr(settings[0][1])
        self._sent = settings

    def forget_what_was_sent(self) -> None:
        self._sent = []
