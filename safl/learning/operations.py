"""The operations whose values depend neither on the layout of memory nor on other clients."""

import operator
from typing import Any

import torch
from torch import Tensor, fx, nn

_ACTIVATIONS = {
    *("relu", "relu6", "leaky_relu", "leakyrelu", "elu", "gelu", "silu", "tanh", "sigmoid"),
    *("hardswish", "hardsigmoid", "softplus"),
}
_ARITHMETIC = {"add", "sub", "mul", "truediv", "neg"}
_POOLS = {f"{kind}{gap}pool2d" for kind in ("max", "avg") for gap in ("", "_")}
_POOLS |= {"adaptive_avg_pool2d", "adaptiveavgpool2d"}
NORMALISING = {"batchnorm1d", "batchnorm2d"}
DROPPING = {"dropout", "dropout2d"}
# These give a new tensor, and the others may give a view of their input.
_NEW = {"conv2d", "linear", "groupnorm", "layernorm", "softmax", "log_softmax", "logsoftmax"}
_NEW |= _ACTIVATIONS | _ARITHMETIC | _POOLS | NORMALISING
_VIEWS = {"view", "reshape", "flatten", "squeeze", "float", "contiguous", "identity"} | DROPPING
_IN_PLACE = {"iadd": "add", "isub": "sub", "imul": "mul", "itruediv": "truediv", "relu_": "relu"}


def name_of(node: fx.Node, model: nn.Module) -> str:
    """The same for a layer, a function and a method. It is empty for what is not torch's own."""
    if node.op == "call_module":
        layer = model.get_submodule(str(node.target))
        name = type(layer).__name__
        return name.lower() if getattr(nn, name, None) is type(layer) else ""
    if node.op == "call_function":
        name = getattr(node.target, "__name__", "")
        homes = (torch, nn.functional, operator)
        is_known = node.target is getattr or any(
            getattr(h, name, None) is node.target for h in homes
        )
        return name if is_known else ""
    return str(node.target) if node.op == "call_method" else node.op


def are_known(graph: fx.Graph, model: nn.Module) -> bool:
    (result,) = graph.output_node().args
    inputs = graph.find_nodes(op="placeholder")
    is_simple = isinstance(result, fx.Node) and len(inputs) == 1
    return is_simple and all(_is_known(node, model) for node in graph.nodes)


def _is_known(node: fx.Node, model: nn.Module) -> bool:
    name = name_of(node, model)
    if _is_size(node, model):
        uses = (name_of(user, model) for user in node.users)
        return all(use in ("view", "reshape", "getitem") for use in uses)
    if name == "get_attr":  # a weight, which only these may use
        return all(name_of(user, model) in ("linear", "conv2d") for user in node.users)
    if "out" in node.kwargs or ("softmax" in name and _option(node, model, "dim") not in (1, -1)):
        return False
    if name in _IN_PLACE or _option(node, model, "inplace") is True:
        return _writes_unseen(node, model) and _IN_PLACE.get(name, name) in _NEW | DROPPING
    return name in _NEW | _VIEWS | {"placeholder", "output"}


def _is_size(node: fx.Node, model: nn.Module) -> bool:
    name = name_of(node, model)
    if name == "getitem":
        return isinstance(node.args[0], fx.Node) and _is_size(node.args[0], model)
    return name == "size" or (name == "getattr" and str(node.args[1]) == "shape")


def _writes_unseen(node: fx.Node, model: nn.Module) -> bool:
    """Whether nothing else can see the tensor that it changes."""
    source = node.args[0]
    if not isinstance(source, fx.Node) or len(source.users) > 1:
        return False
    return name_of(source, model) in _NEW | _IN_PLACE.keys()


def _option(node: fx.Node, model: nn.Module, name: str) -> Any:
    if node.op == "call_module":
        return getattr(model.get_submodule(str(node.target)), name, None)
    return node.kwargs.get(name, node.args[1] if len(node.args) > 1 else None)


def keeps_rows_apart(graph: fx.Graph, model: nn.Module, batch: Tensor) -> bool:
    """Whether each step of a known graph has the batch's rows as its first dimension only."""

    def shapes(rows: int) -> list[tuple[float, ...]]:
        walk = fx.Interpreter(model, garbage_collect_values=False, graph=graph)
        walk.run(batch[:rows])
        steps = (value for node, value in walk.env.items() if node.op != "get_attr")
        return [(len(v) / rows, *v.shape[1:]) for v in steps if isinstance(v, Tensor)]

    fewer, more = shapes(len(batch) - 1), shapes(len(batch))
    return fewer == more and all(shape[0] == 1 for shape in more)
