"""Undoes what a user's code does to its own state, so that one task cannot reach the next."""

import random
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from types import FunctionType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np

from safl.own_code.reach import Reach, global_names, is_layer, is_tensor

_MOST_BYTES_COPIED = 16_000_000  # a larger array is taken to be data, unless it is a model's
_ABSENT = object()

Undo = Callable[[], object]


class Snapshot:
    """Each time that its `with` block ends, all that `root` reaches is as it is now.

    Objects are restored in place. A copy would have no gradient hooks, and closures would not
    see it.
    """

    def __init__(self, root: Any) -> None:
        reach = Reach(root, deep=False)
        values = [value for value, _ in reach]
        layers = filter(is_layer, values)
        tensors = {id(t): t for layer in layers for t in (*layer.parameters(), *layer.buffers())}
        weights = set(tensors)
        # TorchScript keeps its weights where Python does not reach them.
        values = [*(value for value in values if id(value) not in weights), *tensors.values()]
        self._steps = [step for value in values for step in _undoing(value, reach, weights)]

    def __enter__(self) -> None:
        pass

    def __exit__(self, *error: object) -> None:
        for undo in self._steps:
            undo()


def _undoing(value: Any, reach: Reach, weights: set[int]) -> Iterator[Undo]:
    if isinstance(value, dict | set):
        yield partial(_refill, value, value.update, value.copy())
    elif isinstance(value, list | deque):
        yield partial(_refill, value, value.extend, list(value))
    elif isinstance(value, np.ndarray):
        if value.flags.writeable and value.nbytes <= _MOST_BYTES_COPIED:
            yield partial(np.copyto, value, value.copy())
    elif is_tensor(value):
        size = value.numel() * value.element_size()
        if value.is_leaf and (id(value) in weights or size <= _MOST_BYTES_COPIED):
            yield from _undoing_tensor(value)
    elif isinstance(value, np.random.Generator):
        yield partial(setattr, value.bit_generator, "state", value.bit_generator.state)
    elif isinstance(value, random.Random):
        yield partial(value.setstate, value.getstate())
    elif type(value).__name__ in ("Generator", "RandomState"):  # torch's, and NumPy's older one
        yield partial(value.set_state, value.get_state())
    elif isinstance(value, FunctionType):
        yield from _undoing_function(value) if reach.is_own(value) else ()
    elif isinstance(value, type | ModuleType):
        if reach.is_own(value):
            yield partial(_reassign, value, reach, reach.variables(value))
    elif is_layer(value) or isinstance(value, SimpleNamespace) or reach.is_own(type(value)):
        attributes = getattr(value, "__dict__", {})
        for own in (attributes, *(v for name, v in attributes.items() if "_hooks" in name)):
            yield from _undoing(own, reach, weights)


def _refill(container: Any, fill: Callable[[Any], None], content: Any) -> None:
    if container or content:
        container.clear()
        fill(content)


def _undoing_tensor(tensor: Any) -> Iterator[Undo]:
    data, values, learns = tensor.data, tensor.detach().clone(), tensor.requires_grad
    hooks = dict(tensor._backward_hooks or {})

    def undo() -> None:
        tensor.data, tensor.grad, tensor.requires_grad = data, None, learns
        if data.is_sparse or 0 not in data.stride():  # an expanded tensor cannot be written to
            data.copy_(values)
        if now := tensor._backward_hooks:
            _refill(now, now.update, hooks)

    yield undo


def _undoing_function(function: FunctionType) -> Iterator[Undo]:
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # it is not assigned yet
            yield partial(setattr, cell, "cell_contents", cell.cell_contents)
    for name in global_names(function.__code__, "STORE_GLOBAL"):
        if (value := function.__globals__.get(name, _ABSENT)) is _ABSENT:
            yield partial(function.__globals__.pop, name, None)
        else:
            yield partial(function.__globals__.__setitem__, name, value)


def _reassign(holder: Any, reach: Reach, before: dict[str, Any]) -> None:
    now = reach.variables(holder)
    for name, value in before.items():
        if now.pop(name, _ABSENT) is not value:
            setattr(holder, name, value)
    for name, value in now.items():
        if not isinstance(value, ModuleType):  # a package gains these as they are imported
            delattr(holder, name)
