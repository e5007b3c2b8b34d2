"""A model's faster forward pass, in the hands of a user who may change the model at any time."""

from collections.abc import Callable, Mapping
from functools import partial
from types import BuiltinFunctionType, FunctionType, ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from safl.learning.rewriting import Forward, rewritten
from safl.learning.tracing import HOOKS, known_graph
from safl.own_code.reach import SCALARS, Reach, is_own_module

_CONSTANT = (*SCALARS, FunctionType, BuiltinFunctionType, type, staticmethod, property)


def faster(model: nn.Module) -> Forward:
    """`model`'s forward pass with the same values and gradients, for a training loop of your own.

    For a model that safl does not know to be safe, it is the model itself.
    """
    graphs = {training: known_graph(model, training) for training in (True, False)}
    passes = {mode: rewritten(graph, model) for mode, graph in graphs.items() if graph is not None}
    return (len(passes) == 2 and Watched.of(model, passes, model)) or model


class Watched:
    """It takes the `passes`, by mode, only while all that they were traced from is unchanged."""

    def __init__(
        self, model: nn.Module, passes: Mapping[bool, Forward], plain: Callable[..., Any]
    ) -> None:
        self._model, self._passes, self._plain = model, passes, plain
        self._layers = list(model.modules())
        self._kinds = list(map(type, self._layers))
        self._names = list(map(self._names_in, self._layers))
        held = ("_modules", "_parameters", "_buffers", *HOOKS)
        self._exact = [(d, d.copy()) for e in self._layers for d in map(vars(e).__getitem__, held)]
        self._exact += [(d := getattr(nn.modules.module, f"_global{k}"), d.copy()) for k in HOOKS]
        self._named: list[tuple[Any, dict[str, Any]]] = []
        self._variables: list[Any] = []
        for layer in self._layers:
            own = {name: value for name, value in vars(layer).items() if name not in _OF_TORCH}
            self._watch(vars(layer), own)
        for value, _ in (reach := Reach(self._kinds, deep=False)):
            if reach.is_own(value):
                home = value.__globals__ if isinstance(value, FunctionType) else vars(value)
                self._watch(home, reach.variables(value))

    @classmethod
    def of(cls, *arguments: Any) -> Watched | None:
        """None if the model reads something that could change unseen, such as a dict."""
        watched = cls(*arguments)
        return watched if all(map(_is_constant, watched._variables)) else None

    def __call__(self, *inputs: Any, **keywords: Any) -> Any:
        is_usual = len(inputs) == 1 and type(inputs[0]) is Tensor and not keywords
        # The faster pass would give an input its gradient in another layout.
        is_usual = is_usual and not inputs[0].requires_grad
        if is_usual and not _is_transformed() and self._is_unchanged():
            return self._passes[self._model.training](*inputs).contiguous()
        return self._plain(*inputs, **keywords)

    def __reduce__(self) -> Any:
        """In a copy of the model, it is that copy's plain forward pass."""
        return partial, (type(self._model).forward, self._model)

    def _watch(self, home: Any, variables: dict[str, Any]) -> None:
        self._named.append((home, {n: v for n, v in variables.items() if n in home}))
        for name, value in variables.items():
            if name not in home and not callable(value):  # in a closure, it may be rebound unseen
                self._variables.append(object())
            elif type(value) in (list, tuple):
                self._exact.append((value, value[:]))
                self._variables += value
            else:
                self._variables.append(value)

    def _names_in(self, layer: nn.Module) -> int:
        """How many there are, as a new one may hide its class's attribute or method."""
        return len(vars(layer)) - (vars(layer).get("forward") is self)

    def _is_unchanged(self) -> bool:
        mode, layers = self._model.training, self._layers
        try:
            return (
                list(map(type, layers)) == self._kinds
                and all(layer.training == mode for layer in layers)
                and list(map(self._names_in, layers)) == self._names
                and all(now == then for now, then in self._exact)
                and all(then.items() <= now.items() for now, then in self._named)
            )
        except RuntimeError, ValueError:  # two different tensors were compared
            return False


_OF_TORCH = {*vars(nn.Module()), "forward"}


def _is_constant(value: Any) -> bool:
    is_library = isinstance(value, ModuleType) and not is_own_module(value.__name__)
    return is_library or isinstance(value, _CONSTANT)


def _is_transformed() -> bool:
    """By torch.func, forward-mode differentiation, or a compiler."""
    return (
        torch.compiler.is_compiling()
        or torch._C._is_tracing()
        or torch._C._are_functorch_transforms_active()
        or torch.autograd.forward_ad._current_level >= 0
    )
