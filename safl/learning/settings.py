"""The settings that say what each client holds, and how it trains."""

from collections.abc import Callable
from typing import Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from safl.errors import SaflError
from safl.fleet.settings import Population
from safl.learning import catalog
from safl.learning.catalog import CIFAR10, DatasetSpec, defaults_of
from safl.learning.data import spec_of
from safl.learning.partition import clients_in
from safl.settings import Fraction, Seed, choice, is_own, kebab


class DataSettings(Population):
    dataset_name: str = Field(
        CIFAR10, description="a built-in set, an image set on the hub, or your own; see data.md"
    )
    data_distribution: Literal["iid", "dirichlet", "gaussian"] = Field(
        "iid", description="`iid`, `dirichlet` or `gaussian`"
    )
    partition: Any = Field(
        None, description="in its place, a flwr-datasets partitioner or a client id for each row"
    )
    dirichlet_alpha: float = Field(0.5, gt=0, description="smaller gives more skewed labels")
    slow_only_labels: int = Field(
        0, ge=0, description="the first so many classes are dealt out to the slow clients alone"
    )
    held_out_share: Fraction = Field(0.2, lt=1, description="of each shard, for evaluation")
    batch_size: int = Field(32, ge=1, description="also the smallest Dirichlet shard")
    split_seed: Seed | None = Field(None, description="for the shards alone; by default the seed")

    @property
    def dataset(self) -> DatasetSpec:
        return spec_of(self.dataset_name)

    @field_validator("dataset_name", mode="before")
    @classmethod
    def _known_dataset(cls, value: Any) -> str:
        return catalog.canonical_name(str(value))

    @field_validator("data_distribution", mode="before")
    @classmethod
    def _known_data_distribution(cls, value: Any, info: Any) -> str:
        return cls._among_literals(value, info)

    @model_validator(mode="after")
    def _has_enough_rows(self) -> Self:
        if self.partition:
            if (clients := clients_in(self.partition)) != self.num_clients:
                raise SaflError(
                    f"The partition has {clients} clients, and num-clients or the fleet file has "
                    f"{self.num_clients}. Make them agree."
                )
        elif self.dataset_name in catalog.DATASETS:  # another's rows are known once it is loaded
            self.dataset.check_clients(self.num_clients)
        return self


class TrainingSettings(DataSettings):
    model: str | Callable[..., Any] | None = Field(
        None, description="a built-in model or your own (data.md); by default the data set's"
    )
    local_training: str | Callable[..., Any] | None = Field(
        None, description="your own `(model, batches, task)` in place of SGD; see own-client.md"
    )
    transform: str | Callable[..., Any] | None = Field(
        None, description="your own `(inputs, rng)`, which augments each training batch"
    )
    local_epochs: int = Field(1, ge=1, le=10_000, description="passes over its shard in a task")
    local_steps: int | None = Field(
        None, ge=1, le=1_000_000, description="in place of epochs: batches drawn with replacement"
    )
    shuffle: bool = Field(True, description="`false` takes a shard's rows in order in each epoch")
    learning_rate: float = Field(
        default_factory=lambda known: defaults_of(known["dataset_name"]).learning_rate,
        gt=0,
        description="by default the data set's: 0.01 for CIFAR-10 and 0.05 for MNIST",
    )
    scale_by_shard: bool = Field(
        False,
        description="multiply a client's learning rate by its share of the data, as AFL-Sim does",
    )
    momentum: Fraction = Field(
        0.9, lt=1, description="of the clients' SGD; each task starts it afresh"
    )
    weight_decay: float = Field(0.0, ge=0, description="of the clients' SGD")
    proximal_mu: float = Field(
        0.0, ge=0, description="FedProx's μ, under any `name`; FedProxSaSync has 0.1"
    )
    device: str = Field(
        "cpu",
        pattern=r"^[a-z]+(:\d+)?$",
        description="`cpu`, or torch's name for a GPU: `cuda`",
    )
    train: bool = Field(True, description="`false` gives the timing alone, and needs no data")

    @property
    def examples_per_task(self) -> float:
        """On an equal share of the data."""
        if self.local_steps:
            return self.local_steps * self.batch_size
        return self.local_epochs * (1 - self.held_out_share) * self.dataset.rows / self.num_clients

    @field_validator("local_training", "transform", mode="before")
    @classmethod
    def _is_a_function(cls, value: Any, info: Any) -> Any:
        if not (value is None or is_own(value)):
            raise SaflError(
                f"{kebab(info.field_name)} must be a function or module:name, not {value!r:.60}."
            )
        return value

    @field_validator("model", mode="before")
    @classmethod
    def _known_model(cls, value: Any) -> Any:
        return value if value is None or is_own(value) else choice("model", value, catalog.MODELS)
