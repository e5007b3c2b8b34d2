"""The data sets, with the FedSaSync papers' settings for each."""

from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True)
class DatasetSpec:
    title: str
    image_column: str
    image_shape: tuple[int, int, int]  # height, width, channels
    pixel_mean: float
    pixel_std: float
    learning_rate: float
    num_rounds: int
    # With these, shard sizes and so a run's timing are known without the data.
    rows_per_class: tuple[int, ...]

    def sorted_labels(self) -> NDArray[np.int64]:
        return np.repeat(np.arange(len(self.rows_per_class)), self.rows_per_class)


CIFAR10, MNIST, MNIST_5K = "uoft-cs/cifar10", "ylecun/mnist", "mnist-5k"

DATASETS = {
    CIFAR10: DatasetSpec(
        title="CIFAR-10",
        image_column="img",
        image_shape=(32, 32, 3),
        pixel_mean=0.5,
        pixel_std=0.5,
        learning_rate=0.01,
        num_rounds=50,
        rows_per_class=(5000,) * 10,
    ),
    MNIST: DatasetSpec(
        title="MNIST",
        image_column="image",
        image_shape=(28, 28, 1),
        pixel_mean=0.1307,
        pixel_std=0.3081,
        learning_rate=0.05,
        num_rounds=25,
        rows_per_class=(5923, 6742, 5958, 6131, 5842, 5421, 5918, 6265, 5851, 5949),
    ),
}
DATASETS[MNIST_5K] = replace(DATASETS[MNIST], title="mnist-5k", rows_per_class=(400,) * 10)

SHORT_NAMES = {"cifar10": CIFAR10, "cifar-10": CIFAR10, "mnist": MNIST}
