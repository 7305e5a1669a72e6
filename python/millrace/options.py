"""From keywords to the C++ Options."""

import difflib
from collections.abc import Mapping
from datetime import timedelta
from typing import Any

import torch

from . import _C
from .errors import InvalidArgument


def options_from(keywords: Mapping[str, Any]) -> _C.Options:
    options = _C.Options()
    for name, value in keywords.items():
        _assign(options, name, value)
    return options


def _assign(target: object, name: str, value: Any) -> None:
    fields = [key for key, each in vars(type(target)).items() if isinstance(each, property)]
    if name not in fields:
        close = difflib.get_close_matches(name, fields, n=1)
        hint = f"; did you mean '{close[0]}'?" if close else ""
        raise TypeError(f"there is no option '{name}'{hint}")
    default = getattr(target, name)
    if value is None:
        return
    if name == "online" and isinstance(value, Mapping):
        for key, each in value.items():
            _assign(default, key, each)
        return
    if name in ("stages", "replicas") and value == "auto":
        name, value = f"auto_{name}", True
    elif name == "devices":
        value = list(map(str, [value] if isinstance(value, str | torch.device) else value))
    elif name == "timeout" and isinstance(value, int | float):
        value = timedelta(seconds=value)
    elif choices := getattr(type(default), "__members__", None):
        if str(value).replace("-", "_") not in choices:
            raise InvalidArgument(f"{name} is {value!r}; give one of {', '.join(choices)}")
        value = choices[value.replace("-", "_")]
    try:
        setattr(target, name, value)
    except TypeError:
        kind = "a callable" if default is None else f"a value like {default!r}"
        raise InvalidArgument(f"{name} is {value!r}; give {kind}") from None
