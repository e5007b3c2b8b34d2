"""Rewrites a known graph to run its convolutions with the channels last, which oneDNN prefers."""

from collections.abc import Callable

import torch
from torch import Tensor, fx, nn

from safl.learning.operations import DROPPING, name_of


def with_channels_last(graph: fx.Graph, model: nn.Module) -> Callable[[Tensor], Tensor]:
    """It runs on the model's own layers and weights, and leaves them as they are."""
    faster = fx.Graph()
    faster.output(faster.graph_copy(graph, {}))
    for node in list(faster.nodes):
        name = name_of(node, model)
        if name == "view":  # it cannot take that layout, and no known graph writes through one
            node.target = "reshape"
        elif name == "conv2d" or name in DROPPING:  # a mask is drawn in the order of memory
            with faster.inserting_before(node):
                arrange = _channels_last if name == "conv2d" else _channels_first
                source = node.all_input_nodes[0]
                node.replace_input_with(source, faster.call_function(arrange, (source,)))
    return fx.GraphModule(model, faster).forward


def _channels_last(images: Tensor) -> Tensor:
    return images.to(memory_format=torch.channels_last) if images.ndim == 4 else images


def _channels_first(values: Tensor) -> Tensor:
    return values.contiguous()
