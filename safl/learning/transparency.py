"""Reads a model's Python for what a trace of its tensors would miss."""

from collections.abc import Iterator
from types import FunctionType, ModuleType
from typing import Any

import torch
from torch import nn

from safl.own_code.reach import Reach, global_names, is_own_module

# With one of these, code can draw, act outside the model, or tell a trace from a real call.
_UNTRACEABLE = {"isinstance", "is_tensor", "hasattr", "type", "print", "open", "apply", "random"}
_HARMLESS = {"builtins", "collections", "dataclasses", "functools", "math", "operator", "typing"}
_HARMLESS |= {"_operator", "enum", "safl", "torch", "torchvision", "types"}
_NAMING = ("LOAD_GLOBAL", "LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR", "IMPORT_NAME")


def is_transparent(model: nn.Module) -> bool:
    for layer in model.modules():
        names: set[str] = set()
        own = [value for name, value in vars(layer).items() if name != "_modules"]
        waiting = [type(layer).forward, own]
        while waiting:
            reach = Reach(waiting.pop(), deep=False)
            for value, parts in reach:
                if parts is None or not _is_harmless(value):
                    return False
                if isinstance(value, FunctionType) and reach.is_own(value):
                    new = set(global_names(value.__code__, *_NAMING)) - names
                    names |= new
                    waiting += [
                        vars(k)[n] for k in type(layer).__mro__ for n in new & vars(k).keys()
                    ]
        if names & _UNTRACEABLE:
            return False
    return True


def _is_harmless(value: Any) -> bool:
    """It has no gradient of its own and no hidden state, and its code is known or can be read."""
    if isinstance(value, type) and issubclass(value, torch.autograd.Function):
        return False
    if isinstance(value, Iterator | torch.Generator):
        return False
    home = value.__name__ if isinstance(value, ModuleType) else getattr(value, "__module__", None)
    home = home if isinstance(home, str) else type(value).__module__
    return home.partition(".")[0] in _HARMLESS or is_own_module(home)
