"""Convolution, ReLU and 2 × 2 max-pooling as one operation.

Pooling and ReLU zero most of a convolution's gradient, and oneDNN multiplies the zeros all the
same. This backward pass visits only the winners.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import conv2d, max_pool2d

from safl.learning.fused import kernels

Padding = tuple[int, int]


class _NotFiniteError(Exception):
    pass


def conv_relu_pool(images: Tensor, weight: Tensor, bias: Tensor | None, padding: Padding) -> Tensor:
    """Whatever is unusual goes to torch, so NaN spreads and bad shapes are refused as there."""
    if _is_usual(images, weight, padding):
        try:
            return _Fused.apply(images, weight, bias, padding)
        except _NotFiniteError:
            pass
    return _plain(images, weight, bias, padding)


def compile_now() -> None:
    """Otherwise the first training waits for it, for about ten seconds."""
    weight = torch.ones(2, 2, 2, 2, requires_grad=True)
    conv_relu_pool(torch.ones(2, 2, 5, 5), weight, None, (0, 0)).sum().backward()


def _plain(images: Tensor, weight: Tensor, bias: Tensor | None, padding: Padding) -> Tensor:
    return max_pool2d(conv2d(images.contiguous(), weight, bias, padding=padding).relu(), 2)


def _is_usual(images: Tensor, weight: Tensor, padding: Padding) -> bool:
    size, kernel = images.shape, weight.shape
    return (
        len(size) == 4
        and size[1] == kernel[1]
        and images.is_cpu
        and images.dtype is weight.dtype is torch.float32
        and size[2] + 2 * padding[0] > kernel[2]
        and size[3] + 2 * padding[1] > kernel[3]
        and not torch.is_autocast_enabled("cpu")
    )


class _Fused(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any, images: Tensor, weight: Tensor, bias: Tensor | None, padding: Padding
    ) -> Tensor:
        offsets = weight.new_zeros(len(weight)) if bias is None else bias
        arrays = _channels_last(images), _values(weight), _values(offsets)
        pooled, context.winners, is_finite = kernels.forward(*arrays, *padding)
        if not is_finite:
            raise _NotFiniteError
        context.save_for_backward(images, weight, bias)
        context.arrays, context.padding = arrays[:2], padding
        return torch.from_numpy(pooled.transpose(0, 3, 1, 2))

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        inputs, wanted = context.saved_tensors, context.needs_input_grad[:3]
        of_images, of_weight, of_bias, is_finite = kernels.backward(
            *context.arrays, _channels_last(gradient), context.winners, *context.padding, wanted[0]
        )
        if is_finite and not torch.is_grad_enabled():  # which it is for a second derivative
            found = of_images.transpose(0, 3, 1, 2), of_weight, of_bias
            return *(
                torch.from_numpy(x) if w else None for x, w in zip(found, wanted, strict=True)
            ), None
        is_derived_again = torch.is_grad_enabled()
        with torch.enable_grad():
            again = _plain(inputs[0], inputs[1], inputs[2], context.padding)
        asked = [each for each, is_wanted in zip(inputs, wanted, strict=True) if is_wanted]
        plain = iter(torch.autograd.grad(again, asked, gradient, create_graph=is_derived_again))
        return *(next(plain) if is_wanted else None for is_wanted in wanted), None


def _values(tensor: Tensor) -> Any:
    return tensor.contiguous().numpy(force=True)


def _channels_last(images: Tensor) -> Any:
    return _values(images.permute(0, 2, 3, 1))
