"""Models that a faster path could get wrong. All take 8 × 8 images of 3 channels, in 4 classes."""

import random
from functools import partial

import numpy as np
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

STEPS = 0


class Conv(nn.Module):
    """As users write it, with `view` and `len`."""

    def __init__(self):
        super().__init__()
        self.conv, self.pool, self.last = nn.Conv2d(3, 4, 3), nn.MaxPool2d(2), nn.Linear(36, 4)

    def features(self, images):
        return self.pool(self.conv(images).relu())

    def forward(self, images):
        return self.last(self.features(images).view(len(images), -1))


class Residual(Conv):
    def __init__(self):
        super().__init__()
        self.inner, self.norm = nn.Conv2d(4, 4, 3, padding=1), nn.BatchNorm2d(4)

    def features(self, images):
        first = super().features(images)
        second = self.norm(self.inner(first))
        second += first
        return F.relu(second, inplace=True)


class DropsPixels(Conv):
    def features(self, images):
        return F.dropout(super().features(images), 0.3, self.training)


class PenalisesWeights(Conv):
    def loss(self, outputs, labels):
        penalty = torch.cat([each.view(-1) for each in self.parameters()]).abs().sum()
        return F.cross_entropy(outputs, labels, reduction="none") + 1e-3 * penalty


class PenalisesActivations(Conv):
    def features(self, images):
        self.seen = super().features(images)
        return self.seen

    def loss(self, outputs, labels):
        return F.cross_entropy(outputs, labels, reduction="none") + self.seen.view(-1).mean()


class WritesThroughAView(Conv):
    def features(self, images):
        hidden = self.conv(images)
        hidden.view(len(hidden), -1).relu_()
        return self.pool(hidden)


class AddsThroughAnAlias(Conv):
    def features(self, images):
        hidden = alias = super().features(images) * 1
        alias += 1
        return hidden


class WritesLate(Conv):
    def __init__(self):
        super().__init__()
        self.register_buffer("steps", torch.zeros(()))

    def features(self, images):
        self.steps += self.training
        hidden = super().features(images).clone()
        if self.steps > 3:
            hidden.view(len(hidden), -1)[:, :20] = 0
        return hidden


class FreezesItsBase(Conv):
    def features(self, images):
        with torch.no_grad():
            return super().features(images)


class Reversal(torch.autograd.Function):
    @staticmethod
    def forward(context, values):
        return values

    @staticmethod
    def backward(context, gradient):
        return -gradient


class ReversesGradients(Conv):
    def features(self, images):
        return Reversal.apply(super().features(images))


reverse = Reversal.apply


class ReversesByAnAlias(Conv):
    def features(self, images):
        return reverse(self.pool(self.conv(images)))


class DrawsInAFunctionThatItHolds(Conv):
    def __init__(self):
        super().__init__()
        self.draw = partial(random.choice, [1, 2])

    def features(self, images):
        return self.pool(self.conv(images)) * (self.draw() if self.training else 1)


class Recomputes(Conv):
    def features(self, images):
        return checkpoint(self.pool, self.conv(images), use_reentrant=True)


class Dense(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.last = nn.Linear(192, 6), nn.Linear(6, 4)

    def hidden(self, images):
        return self.first(images.flatten(1)).tanh()

    def forward(self, images):
        return self.last(self.hidden(images))


class Normalises(Dense):
    def __init__(self):
        super().__init__()
        self.norm = nn.BatchNorm1d(6)

    def hidden(self, images):
        return self.norm(super().hidden(images))


class FreezesItsNorm(Normalises):
    def train(self, mode=True):
        super().train(mode)
        self.norm.eval()
        return self


class HasASpareLayer(Dense):
    def __init__(self):
        super().__init__()
        self.spare = nn.Linear(2, 2)


class ClipsByHooks(Dense):
    def __init__(self):
        super().__init__()
        for weight in self.parameters():
            weight.register_hook(lambda gradient: gradient.clamp(-0.01, 0.01))


class DecaysByAClosure(Dense):
    def __init__(self):
        super().__init__()
        self.last.weight.register_hook(lambda gradient: gradient + self.last.weight.detach())


class ScalesAccumulatedGradients(Dense):
    def __init__(self):
        super().__init__()
        self.last.weight.register_post_accumulate_grad_hook(self.halve)

    @staticmethod
    def halve(weight):
        weight.grad /= 2


class HooksALayer(Dense):
    def __init__(self):
        super().__init__()
        self.first.register_forward_hook(lambda layer, inputs, output: output - output.mean(0))


class HooksAnActivation(Dense):
    def hidden(self, images):
        hidden = super().hidden(images)
        if hidden.requires_grad:
            hidden.register_hook(lambda gradient: gradient.clamp(-0.005, 0.005))
        return hidden


class WeighsClassesOverTheBatch(Dense):
    def loss(self, outputs, labels):
        weights = torch.tensor([1.0, 1, 1, 20])[labels]
        return F.cross_entropy(outputs, labels, reduction="none") * weights / weights.mean()


class CentresTheBatch(Dense):
    def hidden(self, images):
        hidden = super().hidden(images)
        return hidden - hidden.mean(0)


class DividesByTheBatch(Dense):
    def hidden(self, images):
        return super().hidden(images) * 5 / len(images)


class SoftmaxOverRows(Dense):
    def hidden(self, images):
        return super().hidden(images).softmax(0)


class Branches(Dense):
    def hidden(self, images):
        hidden = super().hidden(images)
        return hidden / 2 if hidden.max() > 0.9 else hidden


class CountsInAnAttribute(Dense):
    steps = 0

    def hidden(self, images):
        self.steps += self.training
        return super().hidden(images) * (1 if self.steps < 2 else 2)


class CountsInAList(Dense):
    def __init__(self):
        super().__init__()
        self.calls = []

    def hidden(self, images):
        self.calls += [1] * self.training
        return super().hidden(images) * (1 + len(self.calls) // 2)


class CountsInAGlobal(Dense):
    def __init__(self):
        global STEPS
        super().__init__()
        STEPS = 0

    def hidden(self, images):
        global STEPS
        STEPS += self.training
        return super().hidden(images) * (1 + STEPS // 2)


class RebindsItsWeights(Dense):
    def forward(self, images):
        self.last.weight.data = torch.renorm(self.last.weight.data, 2, 0, 0.4)
        return super().forward(images)


class ClampsAllWeights(Dense):
    def forward(self, images):
        for weight in self.parameters():
            weight.data.clamp_(-0.41, 0.41)
        return super().forward(images)


class RebindsABuffer(Dense):
    def __init__(self):
        super().__init__()
        self.register_buffer("mean", torch.zeros(6))

    def hidden(self, images):
        hidden = super().hidden(images)
        if self.training:
            self.mean = 0.9 * self.mean + 0.1 * hidden.detach().mean(0)
        return hidden - self.mean


class DrawsFromPython(Dense):
    def hidden(self, images):
        return super().hidden(images) * (random.choice([1, 2]) if self.training else 1)


class DrawsFromNumPy(Dense):
    def __init__(self):
        super().__init__()
        self.rng = np.random.default_rng(0)

    def hidden(self, images):
        return super().hidden(images) * (self.rng.uniform(1, 2) if self.training else 1)


class DrawsNoise(Dense):
    def hidden(self, images):
        return super().hidden(images) + (torch.randn(6) if self.training else 0)


class Unfreezes(Dense):
    def __init__(self):
        super().__init__()
        self.first.requires_grad_(False)

    def forward(self, images):
        outputs = super().forward(images)
        self.first.requires_grad_(True)
        return outputs


class NormalisesWeights(Dense):
    def __init__(self):
        super().__init__()
        nn.utils.parametrizations.weight_norm(self.first)


class Masks(Dense):
    def __init__(self):
        super().__init__()
        self.register_buffer("mask", torch.tensor([0, 0, 0, 0, 0, -torch.inf]))

    def hidden(self, images):
        return (super().hidden(images) + self.mask).softmax(1)


class Embeds(Dense):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(2, 6, sparse=True)

    def hidden(self, images):
        return super().hidden(images) + self.table((images[:, 0, 0, 0] > 0).long())


MODELS = [
    kind for kind in list(vars().values()) if isinstance(kind, type) and issubclass(kind, nn.Module)
]
