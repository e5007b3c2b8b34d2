"""The built-in data sets and models, with the papers' settings for each."""

from dataclasses import dataclass, replace
from pathlib import PurePath

import numpy as np
from numpy.typing import NDArray

from safl.errors import SaflError, unknown

DENSE_MODELS = ("logistic", "linear", "svm")
MODELS = ("cnn", "safa-cnn", "resnet18", *DENSE_MODELS)
CNN_BYTES = 250_000  # the papers' model, against which the cost of others is guessed


@dataclass(frozen=True)
class DatasetSpec:
    title: str
    row_shape: tuple[int, ...] = ()  # of an image: height, width, channels
    row_type: str = "uint8"  # which is what marks an image
    # With these, shard sizes and so a run's timing are known without the data.
    rows_per_class: tuple[int, ...] = ()  # a single count, if the targets are quantities
    test_rows: int = 0
    vocabulary: int = 0  # the classes, if a row has one for each of its tokens
    pixel_mean: float = 0.5
    pixel_std: float = 0.5
    model: str = "cnn"
    learning_rate: float = 0.01
    num_rounds: int = 50

    @property
    def rows(self) -> int:
        return sum(self.rows_per_class)

    @property
    def has_classes(self) -> bool:
        return len(self.rows_per_class) > 1

    @property
    def input_shape(self) -> tuple[int, ...]:
        """As a model sees a row, with an image's channels first."""
        shape = self.row_shape
        return (shape[-1], *shape[:-1]) if self.row_type == "uint8" else shape

    def sorted_labels(self) -> NDArray[np.int64]:
        return np.repeat(np.arange(len(self.rows_per_class)), self.rows_per_class)

    def check_clients(self, clients: int) -> None:
        if 2 * clients > self.rows:
            raise SaflError(
                f"{self.title} has {self.rows:,} rows, too few for num-clients ({clients}) to "
                f"train on one and hold out one each. Use {self.rows // 2:,} or less."
            )


CIFAR10, MNIST, MNIST_5K = "uoft-cs/cifar10", "ylecun/mnist", "mnist-5k"
APP = "app:"  # and then its folder
BOSTON, KDD = "boston", "kddcup99"

DATASETS = {
    CIFAR10: DatasetSpec("CIFAR-10", (32, 32, 3), rows_per_class=(5000,) * 10, test_rows=10_000),
    MNIST: DatasetSpec(
        "MNIST",
        (28, 28, 1),
        rows_per_class=(5923, 6742, 5958, 6131, 5842, 5421, 5918, 6265, 5851, 5949),
        test_rows=10_000,
        pixel_mean=0.1307,
        pixel_std=0.3081,
        learning_rate=0.05,
        num_rounds=25,
    ),
    BOSTON: DatasetSpec(
        "Boston housing",
        (12,),
        "float32",
        (354,),
        152,
        model="linear",
        learning_rate=1e-4,
        num_rounds=100,
    ),
    # SAFA's rate is 0.01, on half of the true gradient.
    KDD: DatasetSpec(
        "KDD Cup 99",
        (35,),
        "float32",
        (65288, 65247),
        55_944,
        model="svm",
        learning_rate=5e-3,
        num_rounds=100,
    ),
}
DATASETS[MNIST_5K] = replace(
    DATASETS[MNIST], title="mnist-5k", rows_per_class=(400,) * 10, test_rows=1000
)

_SHORT_NAMES = {"cifar10": CIFAR10, "cifar-10": CIFAR10, "mnist": MNIST, "kdd": KDD}


def canonical_name(name: str) -> str:
    """A set on the hub or in a folder has a slash in its name, and one from `own_data` an @."""
    name = name.strip()
    if (known := _SHORT_NAMES.get(name.lower(), name.lower())) in DATASETS:
        return known
    if "/" not in name and "@" not in name and not is_app(name):
        error = unknown("dataset-name", name, DATASETS)
        raise SaflError(f"{error} Another set on the hub is written OWNER/NAME.")
    return name


def is_own(name: str) -> bool:
    return "@" in name and "/" not in name


def is_app(name: str) -> bool:
    """A Flower app brings its own data, and stands in the place of a data set."""
    return name.startswith(APP)


def defaults_of(name: str) -> DatasetSpec:
    """What is known of a data set without loading it."""
    if is_app(name):  # for guesses at its cost, it is taken to be as large as CIFAR-10
        return replace(DATASETS[CIFAR10], title=f"the app {PurePath(name).name}")
    return DATASETS.get(name) or DatasetSpec(title=name.rpartition("@")[0] or name)
