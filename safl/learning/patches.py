"""Runs a narrow convolution as a matrix product over an image's patches.

Stacked clients turn a convolution into a grouped one, which cuDNN computes slowly when a group has
only a few channels.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad
from torch.overrides import TorchFunctionMode


class ConvolutionAsProduct(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.conv2d and len(args) == 7 and _is_narrow_and_plain(*args):
            return _product(*args[:5])
        return func(*args, **kwargs or {})


def _is_narrow_and_plain(
    images: Tensor, weight: Tensor, _: Any, stride: Any, padding: Any, dilation: Any, groups: int
) -> bool:
    """As nn.Conv2d calls it."""
    is_plain = isinstance(stride, tuple) and isinstance(padding, tuple) and dilation == (1, 1)
    return is_plain and groups == 1 and images.ndim == 4 and len(weight) < 64


def _product(
    images: Tensor, weight: Tensor, bias: Tensor | None, stride: Any, padding: Any
) -> Tensor:
    if any(padding):
        images = pad(images, (padding[1], padding[1], padding[0], padding[0]))
    patches = images.unfold(2, weight.shape[2], stride[0]).unfold(3, weight.shape[3], stride[1])
    columns = patches.permute(0, 1, 4, 5, 2, 3).flatten(4).flatten(1, 3)
    # A product for each image, or the weight's gradient would be one long sum on a few cores.
    output = weight.flatten(1).expand(len(images), -1, -1).bmm(columns)
    output = output if bias is None else output + bias[:, None]
    return output.unflatten(2, patches.shape[2:4])
