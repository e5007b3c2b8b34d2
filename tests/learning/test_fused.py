"""The fused operation against torch's own three."""

import os
import subprocess
import sys

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as F

import safl
from safl.learning import fused
from safl.learning.fused import conv_relu_pool


def plain(images, weight, bias, padding):
    return F.max_pool2d(F.conv2d(images, weight, bias, padding=padding).relu(), 2)


def with_gradients(operation, inputs, padding, gradient=None):
    outputs = operation(*inputs, padding)
    if gradient is None:
        gradient = torch.arange(outputs.numel()).reshape(outputs.shape) % 7 - 3.0
    wanted = [each for each in inputs if each is not None and each.requires_grad]
    return outputs, *torch.autograd.grad(outputs, wanted, gradient)


pairs = st.tuples


@given(
    sizes=pairs(st.integers(1, 35), st.integers(1, 19), st.integers(1, 11)),
    kernel=pairs(st.integers(1, 7), st.integers(1, 7)),
    padding=pairs(st.integers(0, 4), st.integers(0, 4)),
    beyond=pairs(st.integers(1, 9), st.integers(1, 9)),
    flags=pairs(*[st.booleans()] * 4),
)
def test_values_and_gradients_are_torchs(sizes, kernel, padding, beyond, flags):
    (count, channels, filters), (has_ties, has_bias, is_first, is_last) = sizes, flags
    sides = [max(k + more - 2 * p, 1) for k, more, p in zip(kernel, beyond, padding, strict=True)]
    rng = torch.Generator().manual_seed(sum(sizes))

    def draw(*shape):
        """Small whole numbers sum exactly, so that equal values are equal on both paths."""
        values = torch.randn(shape, generator=rng)
        return values.round() if has_ties else values

    layout = torch.channels_last if is_last else torch.contiguous_format
    inputs = (
        draw(count, channels, *sides).to(memory_format=layout).requires_grad_(not is_first),
        draw(filters, channels, *kernel).requires_grad_(),
        draw(filters).requires_grad_() if has_bias else None,
    )
    ours, theirs = (with_gradients(each, inputs, padding) for each in (conv_relu_pool, plain))
    assert "Fused" in ours[0].grad_fn.name()
    torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=0 if has_ties else 1e-3)


@pytest.mark.parametrize("odd", [torch.nan, torch.inf, -torch.inf, 3e38])
@pytest.mark.parametrize("place", range(4), ids=["images", "weight", "bias", "gradient"])
def test_nan_and_infinity_go_through_as_in_torch(odd, place):
    """The last row of an image of 7 reaches no pooled value, and yet spoils a gradient."""
    torch.manual_seed(0)
    tensors = [torch.randn(s) for s in [(3, 2, 7, 7), (4, 2, 3, 3), (4,), (3, 4, 2, 2)]]
    tensors[place].view(-1)[-1] = odd
    *inputs, gradient = tensors
    inputs = [each.requires_grad_() for each in inputs]
    found = (with_gradients(each, inputs, (0, 0), gradient) for each in (conv_relu_pool, plain))
    torch.testing.assert_close(*found, equal_nan=True, rtol=1e-4, atol=1e-4)


def test_a_second_derivative_is_torchs():
    torch.manual_seed(0)
    images, weight = (
        torch.randn(2, 2, 6, 6).requires_grad_(),
        torch.randn(3, 2, 3, 3).requires_grad_(),
    )

    def penalty_gradient(operation):
        total = operation(images, weight, None, (1, 1)).square().sum()
        (first,) = torch.autograd.grad(total, images, create_graph=True)
        return torch.autograd.grad(first.square().sum(), weight)

    torch.testing.assert_close(*map(penalty_gradient, (conv_relu_pool, plain)), rtol=1e-4, atol=0.1)


@pytest.mark.parametrize("shape", [(2, 3, 6, 6), (2, 2, 3, 6)])
def test_images_that_do_not_fit_get_torchs_error(shape):
    with pytest.raises(RuntimeError, match=r"channels|too small"):
        conv_relu_pool(torch.ones(shape), torch.ones(3, 2, 3, 3), None, (0, 0))


@pytest.mark.parametrize("features", ["", "+avx,+avx2,+fma"])
def test_no_vector_reaches_outside_its_array_at_any_width(features, tmp_path):
    if features and torch.backends.cpu.get_cpu_capability() not in ("AVX2", "AVX512"):
        pytest.skip("this processor cannot run those vectors")
    settings = {"NUMBA_BOUNDSCHECK": "1", "NUMBA_CACHE_DIR": str(tmp_path), "NUMBA_OPT": "0"}
    settings |= {"NUMBA_CPU_NAME": "generic", "NUMBA_CPU_FEATURES": features}
    test = f"{__file__}::test_values_and_gradients_are_torchs"
    command = [sys.executable, "-m", "pytest", "-q", "-pno:cacheprovider", test]
    subprocess.run(command, env=os.environ | settings, check=True)


class Functional(nn.Module):
    def __init__(self, after):
        super().__init__()
        self.weight, self.after = nn.Parameter(torch.randn(4, 3, 3, 2)), after

    def forward(self, images):
        return self.after(F.conv2d(images, self.weight, padding=[1, 0]))


def layers(pool=None, activation=None, **convolution):
    first = nn.Conv2d(3, 6, **{"kernel_size": 3} | convolution)
    return nn.Sequential(first, activation or nn.ReLU(), pool or nn.MaxPool2d(2))


@pytest.mark.parametrize(
    ("build", "is_fused"),
    [
        (layers, True),
        (lambda: layers(nn.MaxPool2d((2, 2), 2), nn.ReLU(inplace=True), bias=False), True),
        (lambda: layers(kernel_size=(3, 5), padding="same"), True),
        (lambda: Functional(lambda x: F.max_pool2d(x, kernel_size=2).relu()), True),
        (lambda: Functional(lambda x: torch.max_pool2d(torch.relu(x), 2, 2)), True),
        (lambda: Functional(lambda x: F.max_pool2d(x.relu(), 2) + F.max_pool2d(x, 2)), False),
        (lambda: layers(kernel_size=4, padding="same"), False),
        (lambda: layers(padding=1, padding_mode="reflect"), False),
        (lambda: layers(stride=2), False),
        (lambda: layers(dilation=2), False),
        (lambda: layers(groups=3), False),
        (lambda: layers(nn.MaxPool2d(3)), False),
        (lambda: layers(nn.MaxPool2d(2, 1)), False),
        (lambda: layers(nn.MaxPool2d(2, ceil_mode=True)), False),
        (lambda: layers(nn.MaxPool2d(2, padding=1)), False),
        (lambda: layers(nn.AvgPool2d(2)), False),
        (lambda: layers(activation=nn.LeakyReLU()), False),
    ],
)
@pytest.mark.filterwarnings("ignore:Using padding='same' with even")
def test_exactly_the_pattern_is_fused_under_a_loop_of_ones_own(build, is_fused, monkeypatch):
    calls, forward = [], fused.kernels.forward
    monkeypatch.setattr(fused.kernels, "forward", lambda *given: calls.append(1) or forward(*given))
    found = []
    for speed_up in (safl.faster, lambda model: model):
        torch.manual_seed(0)
        model, images = build(), torch.randn(5, 3, 11, 12)
        call, optimiser = speed_up(model), torch.optim.Adam(model.parameters(), eps=1e-3)
        for _ in range(2):
            optimiser.zero_grad()
            call(images).square().mean().backward()
            optimiser.step()
        model.eval()
        with torch.no_grad():
            found.append([call(images), *model.parameters()])
    assert len(calls) == 3 * is_fused
    torch.testing.assert_close(*found, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("unusual", [None, "second derivative", "input", "not finite"])
@pytest.mark.parametrize(
    "build",
    [
        lambda: Functional(torch.relu),
        lambda: nn.Sequential(layers(), nn.Conv2d(6, 4, 2), nn.ReLU(), nn.MaxPool2d(2)),
        lambda: nn.Sequential(layers(), nn.Conv2d(6, 4, 3, padding="same", groups=2)),
        lambda: nn.Sequential(layers(), nn.Conv2d(6, 4, 3, padding=1, padding_mode="reflect")),
    ],
)
def test_gradients_can_be_viewed_as_vectors_as_the_plain_models_can(build, unusual):
    model, images = build(), torch.randn(5, 3, 11, 12, requires_grad=unusual == "input")
    if unusual == "not finite":
        images[0, 0, 0, 0] = torch.nan
    wanted = [*model.parameters(), *[images] * images.requires_grad]
    fast, found = safl.faster(model), []
    assert fast is not model
    for call in (fast, model):
        loss = call(images).square().mean()
        gradients = torch.autograd.grad(loss, wanted, create_graph=unusual == "second derivative")
        found.append(nn.utils.parameters_to_vector(gradients))
    torch.testing.assert_close(*found, rtol=1e-4, atol=1e-4, equal_nan=True)
