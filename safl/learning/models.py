"""The built-in models, and a user's own.

A model may define `loss(outputs, targets)` and `accuracy(outputs, targets)`, each a value by row.
"""

import math
from copy import deepcopy
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import max_pool2d, relu

from safl.errors import SaflError
from safl.learning.catalog import BOSTON, DATASETS, DatasetSpec
from safl.virtual.execution import seeded


class CNN(nn.Module):
    """The FedSaSync papers' model, which is the one in Flower's PyTorch quickstart."""

    def __init__(self, spec: DatasetSpec) -> None:
        super().__init__()
        channels, pixels = _after_two_convolutions(spec)
        self.conv1 = nn.Conv2d(channels, 6, 5)
        self.conv2 = nn.Conv2d(6, 16, 5)
        self.fc1 = nn.Linear(16 * pixels, 120)
        self.fc2 = nn.Linear(120, 84)
        self.fc3 = nn.Linear(84, len(spec.rows_per_class))

    def forward(self, images: Tensor) -> Tensor:
        # Pooling before the ReLU gives the same values for a quarter of its work.
        features = relu(max_pool2d(self.conv1(images), 2))
        features = relu(max_pool2d(self.conv2(features), 2))
        return self.fc3(relu(self.fc2(relu(self.fc1(features.flatten(1))))))


class SafaCNN(nn.Module):
    """SAFA's Task 2."""

    takes_raw_pixels = True

    def __init__(self, spec: DatasetSpec) -> None:
        super().__init__()
        channels, pixels = _after_two_convolutions(spec)
        self.conv1 = nn.Conv2d(channels, 20, 5)
        self.conv2 = nn.Conv2d(20, 50, 5)
        self.fc1 = nn.Linear(50 * pixels, 500)
        self.fc2 = nn.Linear(500, len(spec.rows_per_class))
        for convolution in (self.conv1, self.conv2):
            nn.init.xavier_uniform_(convolution.weight)

    def forward(self, images: Tensor) -> Tensor:
        features = relu(max_pool2d(self.conv1(images), 2))
        features = relu(max_pool2d(self.conv2(features), 2))
        return self.fc2(relu(self.fc1(features.flatten(1))))


class Logistic(nn.Linear):
    def __init__(self, spec: DatasetSpec) -> None:
        super().__init__(math.prod(spec.row_shape), len(spec.rows_per_class))

    def forward(self, input: Tensor) -> Tensor:
        return super().forward(input.flatten(1).float())


class _FromZero(nn.Linear):
    """One output, as in SAFA's Tasks 1 and 3."""

    def __init__(self, spec: DatasetSpec) -> None:
        super().__init__(math.prod(spec.row_shape), 1)
        for weights in self.parameters():
            nn.init.zeros_(weights)

    def forward(self, input: Tensor) -> Tensor:
        return super().forward(input.flatten(1).float()).squeeze(1)


class Linear(_FromZero):
    def __init__(self, spec: DatasetSpec) -> None:
        super().__init__(spec)
        if spec == DATASETS[BOSTON]:
            self.accuracy = _closeness


def _closeness(outputs: Tensor, targets: Tensor) -> Tensor:
    """SAFA's accuracy for Task 1. It means something only for positive targets."""
    return 1 - (targets - outputs).abs() / torch.maximum(targets, outputs).clamp(min=1e-12)


class SVM(_FromZero):
    @staticmethod
    def loss(outputs: Tensor, targets: Tensor) -> Tensor:
        return relu(1 - (2 * targets - 1) * outputs).square()

    @staticmethod
    def accuracy(outputs: Tensor, targets: Tensor) -> Tensor:
        return (2 * targets - 1) * outputs > 0


def _resnet18(spec: DatasetSpec) -> nn.Module:
    """torchvision's. Images of up to 64 pixels get the usual 3 × 3 stem with no pooling."""
    from torchvision.models import resnet18

    channels, height, width = _image_shape(spec, smallest=16)
    model = resnet18(num_classes=len(spec.rows_per_class))
    if max(height, width) <= 64:
        model.conv1, model.maxpool = nn.Conv2d(channels, 64, 3, 1, 1, bias=False), nn.Identity()
    elif channels != 3:
        model.conv1 = nn.Conv2d(channels, 64, 7, 2, 3, bias=False)
    return model


_BUILDERS = {
    "cnn": CNN,
    "safa-cnn": SafaCNN,
    "resnet18": _resnet18,
    "logistic": Logistic,
    "linear": Linear,
    "svm": SVM,
}


def new_model(model: Any, spec: DatasetSpec, seed: int) -> nn.Module:
    """The weights that `torch.manual_seed(seed)` gives, leaving the generators as they were.

    It may be or hold a module of the user's, which must be left as it is.
    """
    model = spec.model if model is None else model
    with seeded(seed):
        if isinstance(model, str):
            _check_targets(model, spec)
            return _BUILDERS[model](spec)
        try:
            built = model if isinstance(model, nn.Module) else model()
        except TypeError as error:
            raise SaflError(f"model must be callable with no arguments: {error}") from None
        if not isinstance(built, nn.Module):
            raise SaflError(f"model must give a torch.nn.Module, not a {type(built).__name__}.")
        if any(map(nn.parameter.is_lazy, built.parameters())):
            built = deepcopy(built)
            built.eval()(torch.zeros(2, *spec.input_shape))
    return built


def _check_targets(model: str, spec: DatasetSpec) -> None:
    classes = len(spec.rows_per_class)
    if spec.vocabulary:
        raise SaflError(
            f"{spec.title} has several whole-number targets in a row, which are taken as a class "
            "for each token. Give a model of your own, or one-hot and multi-hot targets as floats."
        )
    if not {"linear": classes == 1, "svm": classes == 2}.get(model, classes > 1):
        targets = f"{classes} classes" if spec.has_classes else "quantities"
        raise SaflError(f"The {model} model cannot predict {spec.title}'s {targets}.")


def _image_shape(spec: DatasetSpec, smallest: int) -> tuple[int, ...]:
    if len(shape := spec.input_shape) != 3 or min(shape[1:]) < smallest:
        raise SaflError(
            f"This model needs images of at least {smallest} × {smallest} pixels, channels first, "
            f"and {spec.title}'s rows have the shape {shape}. Use model=logistic, or your own."
        )
    return shape


def _after_two_convolutions(spec: DatasetSpec) -> tuple[int, int]:
    """The input's channels, and the pixels that remain."""
    channels, *sides = _image_shape(spec, smallest=16)
    return channels, math.prod(((side - 4) // 2 - 4) // 2 for side in sides)
