"""Tells whether a model is made only of operations that the faster paths are known to keep.

A trial batch cannot show that: a model may act otherwise on other data, or after so many steps. So
its forward pass is traced without data, and whatever the trace could miss makes it unknown.
"""

import operator
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import fx, nn
from torch.overrides import TorchFunctionMode

from safl.learning import operations
from safl.learning.transparency import is_transparent
from safl.own_code.reach import Reach, is_tensor, tensor_hooks
from safl.own_code.snapshot import Snapshot

HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")


class _UnknownError(Exception):
    pass


def known_graph(model: nn.Module, training: bool) -> fx.Graph | None:
    """Its forward pass in that mode, if that is always the same known operations."""
    is_float32 = all(weight.dtype == torch.float32 for weight in model.parameters())
    if _has_hooks(model) or not (is_float32 and is_transparent(model)):
        return None
    snapshot, tracer = Snapshot(model), _Tracer()
    with snapshot, torch.set_grad_enabled(training):
        model.train(training)
        before = _state(model)
        try:
            with _NoRealTensors(), _tracing_len(model):
                graph = tracer.trace(model)
        except Exception:  # the user's code may fail in any way on what is no tensor
            return None
        is_pure = _state(model) == before
    return graph if is_pure and operations.are_known(graph, model) else None


def _has_hooks(model: nn.Module) -> bool:
    everywhere = (getattr(nn.modules.module, f"_global{kind}") for kind in HOOKS)
    on_layers = (getattr(layer, kind) for layer in model.modules() for kind in HOOKS)
    is_patched = any("forward" in vars(layer) for layer in model.modules())
    return is_patched or any((*everywhere, *on_layers, *map(tensor_hooks, model.parameters())))


def _state(model: nn.Module) -> list[Any]:
    """All that it reaches. A traced call cannot write to a tensor, so those count by identity."""
    return [
        id(value) if is_tensor(value) else _summary(value) for value, _ in Reach(model, deep=False)
    ]


def _summary(value: Any) -> Any:
    if hasattr(value, "__array_interface__"):
        return value.tobytes()
    return repr(value) if isinstance(value, int | float | str | bytes) else type(value)


class _Proxy(fx.Proxy):
    def __setattr__(self, name: str, value: Any) -> None:
        if name not in ("node", "tracer"):
            raise _UnknownError
        super().__setattr__(name, value)

    def __getattr__(self, name: str) -> Any:
        if name in ("data", "grad", "requires_grad") or name.startswith("register"):
            raise _UnknownError
        return super().__getattr__(name)


def _in_place(operation: Any) -> Any:
    return lambda self, *others: self.tracer.create_proxy(
        "call_function", operation, (self, *others), {}
    )


# fx would record `x += y` as `x + y`.
for _name in ("iadd", "isub", "imul", "itruediv", "ipow", "imod", "ifloordiv", "imatmul"):
    setattr(_Proxy, f"__{_name}__", _in_place(getattr(operator, _name)))


class _Tracer(fx.Tracer):
    proxy_buffer_attributes = True

    def __init__(self) -> None:
        super().__init__(autowrap_modules=())  # type: ignore[arg-type]

    def trace(self, root: Any, concrete_args: Any = None) -> fx.Graph:
        self._learns = torch.is_grad_enabled()
        return super().trace(root)

    def proxy(self, node: fx.Node) -> fx.Proxy:
        if torch.is_grad_enabled() != self._learns or torch.is_autocast_enabled("cpu"):
            raise _UnknownError
        return _Proxy(node, self)


class _NoRealTensors(TorchFunctionMode):
    """A call on real tensors, such as a random draw, would be made once and not at each step."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not any(issubclass(kind, fx.Proxy) for kind in types):
            raise _UnknownError
        return func(*args, **kwargs or {})


@contextmanager
def _tracing_len(model: nn.Module) -> Iterator[None]:
    """Python's `len` must give a number, and so cannot be traced. Many models flatten with it."""

    def length(value: Any) -> Any:
        return value.size(0) if isinstance(value, fx.Proxy) else len(value)

    forwards = (getattr(type(layer).forward, "__globals__", {}) for layer in model.modules())
    scopes = [
        s for s in forwards if "len" not in s and not s.get("__name__", "").startswith("torch")
    ]
    for scope in scopes:
        scope["len"] = length
    try:
        yield
    finally:
        for scope in scopes:
            scope.pop("len", None)
