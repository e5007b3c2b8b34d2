"""Rewrites a known graph to run faster on the CPU, on the model's own layers and weights."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx, nn

from safl.learning.operations import DROPPING, name_of

Forward = Callable[[Tensor], Tensor]

# Each one's arguments after its input, with their defaults.
_CONVOLUTION = {"weight": None, "bias": None, "stride": 1, "padding": 0, "dilation": 1, "groups": 1}
_POOLING = {"kernel_size": None, "stride": None, "padding": 0, "dilation": 1}
_POOLING |= {"ceil_mode": False, "return_indices": False}
_RELUS, _POOLS = {"relu", "relu_"}, {"max_pool2d", "maxpool2d"}


def rewritten(graph: fx.Graph, model: nn.Module, fusing: bool = True) -> Forward:
    own = fx.Graph()
    own.output(own.graph_copy(graph, {}))
    module = fx.GraphModule(model, own)
    for node in [node for node in own.nodes if name_of(node, model) == "conv2d"]:
        if not (fusing and _fuse(node, module, model)):
            _to_channels_last(node, model)
    for node in list(own.nodes):
        if (name := name_of(node, model)) == "view":
            node.target = "reshape"  # it takes any layout, and no known graph writes through it
        elif name in DROPPING:
            _to_channels_first(node)  # a mask is drawn in the order of memory
    module.recompile()
    return module.forward


def _fuse(convolution: fx.Node, module: fx.GraphModule, model: nn.Module) -> bool:
    """Only if nothing but a ReLU and a plain 2 × 2 pooling, in either order, see its output."""
    chain = [convolution]
    while len(chain) < 3 and len(chain[-1].users) == 1:
        chain += chain[-1].users
    relus, pools = ([n for n in chain if name_of(n, model) in names] for names in (_RELUS, _POOLS))
    if not (relus and pools and _is_plain_pooling(_arguments(pools[0], model, _POOLING))):
        return False
    given = _arguments(convolution, model, _CONVOLUTION)
    if not convolution.args or (padding := _plain_padding(given)) is None:
        return False
    from safl.learning.fused import conv_relu_pool

    graph = module.graph
    with graph.inserting_before(convolution):
        weights = _weights(convolution, given)
        fused = graph.call_function(conv_relu_pool, (convolution.args[0], *weights, padding))
    chain[-1].replace_all_uses_with(fused)
    for node in reversed(chain):
        graph.erase_node(node)
    return True


def _to_channels_last(convolution: fx.Node, model: nn.Module) -> None:
    """oneDNN prefers that layout."""
    given = _arguments(convolution, model, _CONVOLUTION)
    if not convolution.args or given.get("padding_mode", "zeros") != "zeros":
        _to_channels_first(convolution)  # its weight's gradient would have channels last too
        return
    with convolution.graph.inserting_before(convolution):
        given["weight"], given["bias"] = _weights(convolution, given)
    convolution.op, convolution.target = "call_function", _convolve_channels_last
    convolution.args, convolution.kwargs = (convolution.args[0], *map(given.get, _CONVOLUTION)), {}


def _weights(convolution: fx.Node, given: dict[str, Any]) -> list[Any]:
    graph, layer = convolution.graph, convolution.target
    return [
        graph.get_attr(f"{layer}.{name}") if isinstance(given[name], Tensor) else given[name]
        for name in ("weight", "bias")
    ]


def _arguments(node: fx.Node, model: nn.Module, defaults: dict[str, Any]) -> dict[str, Any]:
    if node.op == "call_module":
        layer = model.get_submodule(str(node.target))
        return vars(layer) | {name: getattr(layer, name) for name in defaults}
    return defaults | dict(zip(defaults, node.args[1:], strict=False)) | dict(node.kwargs)


def _is_plain_pooling(given: dict[str, Any]) -> bool:
    sizes = given["kernel_size"], given["stride"] or 2, given["padding"], given["dilation"]
    is_plain = list(map(_pair, sizes)) == [(2, 2), (2, 2), (0, 0), (1, 1)]
    return is_plain and not (given["ceil_mode"] or given["return_indices"])


def _plain_padding(given: dict[str, Any]) -> tuple[int, ...] | None:
    """None unless the convolution is a plain one, with as many zeros on opposite sides."""
    is_dense = _pair(given["stride"]) == _pair(given["dilation"]) == (1, 1) and given["groups"] == 1
    if not is_dense or given.get("padding_mode", "zeros") != "zeros":
        return None
    if given["padding"] == "same":
        sides = given.get("kernel_size", (0, 0))
        return tuple(side // 2 for side in sides) if all(side % 2 for side in sides) else None
    padding = _pair(0 if given["padding"] == "valid" else given["padding"])
    return padding if min(padding) >= 0 else None


def _pair(size: Any) -> tuple[Any, ...]:
    return (tuple(size) * 2)[:2] if isinstance(size, tuple | list) else (size, size)


def _to_channels_first(node: fx.Node) -> None:
    with node.graph.inserting_before(node):
        source = node.all_input_nodes[0]
        node.replace_input_with(source, node.graph.call_method("contiguous", (source,)))


def _convolve_channels_last(images: Tensor, weight: Tensor, *others: Any) -> Tensor:
    images = images.to(memory_format=torch.channels_last) if images.ndim == 4 else images
    # By way of a vector, the weight's gradient gets its usual layout back, which `view` needs.
    return torch.conv2d(images, weight.flatten().view_as(weight), *others)
