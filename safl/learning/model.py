"""The papers' CNN, which is the one in Flower's PyTorch quickstart."""

import torch
from torch import Tensor, nn
from torch.nn.functional import max_pool2d, relu

from safl.learning.catalog import DatasetSpec


class CNN(nn.Module):
    def __init__(self, spec: DatasetSpec) -> None:
        super().__init__()
        side, _, channels = spec.image_shape
        side = ((side - 4) // 2 - 4) // 2
        self.conv1 = nn.Conv2d(channels, 6, 5)
        self.conv2 = nn.Conv2d(6, 16, 5)
        self.fc1 = nn.Linear(16 * side * side, 120)
        self.fc2 = nn.Linear(120, 84)
        self.fc3 = nn.Linear(84, len(spec.rows_per_class))

    def forward(self, images: Tensor) -> Tensor:
        # Pooling before the ReLU gives the same values for a quarter of its work.
        features = relu(max_pool2d(self.conv1(images), 2))
        features = relu(max_pool2d(self.conv2(features), 2))
        return self.fc3(relu(self.fc2(relu(self.fc1(features.flatten(1))))))


def new_model(spec: DatasetSpec, seed: int) -> nn.Module:
    """The weights that `torch.manual_seed(seed)` gives, leaving torch's generator as it was."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        return CNN(spec).to(memory_format=torch.channels_last)
