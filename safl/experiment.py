"""Every setting, defined once. Kebab-case in files and commands; snake_case in Python."""

import json
import math
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    ValidationError,
    field_serializer,
    field_validator,
    model_validator,
)

from safl.errors import SaflError, unknown
from safl.fleet_file import FleetSeconds, read_fleet
from safl.learning.catalog import CIFAR10, DATASETS, SHORT_NAMES, DatasetSpec
from safl.staleness import RULES
from safl.strategies.sampling import sample_size

Seconds = Annotated[float, Field(ge=0, le=1e9)]
Fraction = Annotated[float, Field(ge=0, le=1)]
Decay = str | tuple[Annotated[float, Field(ge=0)], ...] | Callable[[int], float]

BASE_SEED = 42
_INPUT_ONLY = {"fraction_slow", "fleet_file"}  # each sets another, which is the one stored
MIN_NODES = 2  # Flower's default for the fewest nodes that a round samples


def _half_of_a_sample(known: dict[str, Any]) -> int:
    return math.ceil(sample_size(known["num_clients"], known["fraction_train"], MIN_NODES) / 2)


def _seconds_in_the_file(known: dict[str, Any]) -> FleetSeconds | None:
    file = known["fleet_file"]
    return file and tuple(read_fleet(file, known["node_poll_seconds"]).values())


class Experiment(BaseModel):
    """One run's settings. The defaults are the FedSaSync article's."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    # Observed delays. They come first because N follows from them.
    node_poll_seconds: Seconds = Field(
        0.0,
        description="on the virtual clock, how often an idle node looks for work; 3 for SuperNodes",
    )
    fleet_file: Path | None = Field(
        None, description="sets `fleet-seconds` from a CSV file; see fleet.md"
    )
    fleet_seconds: tuple[Annotated[tuple[Seconds | None, ...], Field(min_length=1)], ...] | None = (
        Field(
            default_factory=_seconds_in_the_file,
            min_length=1,
            description="each client's task times, replayed in place of the two speeds",
        )
    )

    # Data and training
    dataset_name: str = Field(
        CIFAR10, description="`uoft-cs/cifar10`, `ylecun/mnist` or `mnist-5k`"
    )
    num_clients: int = Field(
        default_factory=lambda known: len(known["fleet_seconds"] or ()) or 20,
        ge=1,
        description="N; by default 20, or the clients in `fleet-file`",
    )
    data_distribution: Literal["iid", "dirichlet"] = Field(
        "iid", description="`iid` or `dirichlet`"
    )
    dirichlet_alpha: float = Field(0.5, gt=0, description="smaller gives more skewed labels")
    local_epochs: int = Field(1, ge=1, le=10_000, description="passes over its shard in a task")
    batch_size: int = Field(32, ge=1, description="also the smallest Dirichlet shard")
    learning_rate: float = Field(
        default_factory=lambda known: DATASETS[known["dataset_name"]].learning_rate,
        gt=0,
        description="by default 0.01 for CIFAR-10 and 0.05 for MNIST",
    )
    run_id: int = Field(1, ge=0, lt=2**31, description="the seed is 42 + `run-id`")
    train: bool = Field(True, description="`false` gives the timing alone, and needs no data")

    # Strategy
    name: Literal["FedSaSync", "FedAvg", "FedProxSaSync"] = Field(
        "FedSaSync", description="`FedSaSync`, `FedAvg` or `FedProxSaSync`"
    )
    num_server_rounds: int = Field(
        default_factory=lambda known: DATASETS[known["dataset_name"]].num_rounds,
        ge=1,
        le=1_000_000,
        description="by default 50 for CIFAR-10 and 25 for MNIST",
    )
    fraction_train: Fraction = Field(1.0, gt=0, description="share of N that a round sends work to")
    fraction_evaluate: Fraction = Field(
        1.0,
        description="share of N that evaluates on held-out rows; 0 uses the test set, centrally",
    )
    semiasync_deg: int = Field(
        default_factory=_half_of_a_sample,
        ge=1,
        description="M, the fewest replies that end a round; by default half of a round's sample",
    )
    proximal_mu: float = Field(0.0, ge=0, description="FedProx's μ; it applies under any `name`")
    staleness_decay: Decay = Field(
        "constant",
        description="`constant`, `polynomial`, `hinge`, weights for staleness 0, 1, ... "
        "(the last repeats) or, in Python, a function",
    )
    max_staleness: int | None = Field(None, ge=0, description="drop replies more rounds late")
    min_available_nodes: int | None = Field(
        None, ge=1, description="nodes to wait for before round 1; by default all N"
    )
    polling_interval: Seconds = Field(0.05, description="seconds between pulls; 0 reacts at once")
    timeout: Seconds = Field(3600.0, gt=0, description="seconds after which a task is abandoned")
    max_seconds: Seconds | None = Field(None, description="stop at this time on the run's clock")

    # Fleet and clock
    fraction_slow: Fraction | None = Field(
        None, description="sets `number-slow` to this share of N"
    )
    number_slow: int = Field(
        default_factory=lambda known: round((known["fraction_slow"] or 0) * known["num_clients"]),
        ge=0,
        description="the first so many clients are slow; by default none",
    )
    fast_compute_seconds: Seconds = Field(
        1.24, description="a fast client's median epoch on an equal share of the data"
    )
    slow_compute_seconds: Seconds = Field(
        0.56, description="the same for a slow client, less sleep"
    )
    slow_sleep_seconds: Seconds = Field(5.0, description="a slow client's sleep in each epoch")
    compute_spread: float = Field(0.05, ge=0, le=10, description="σ of a task's log computing time")
    startup_seconds: Seconds = Field(0.0, description="added to each client's first task")
    evaluation_seconds: Seconds = Field(0.0, description="the server's pause after each round")
    runtime: Literal["virtual", "ray", "flwr-ray", "supernodes"] = Field(
        "virtual", description="`virtual`, `ray`, `flwr-ray` or `supernodes`; see runtimes.md"
    )

    def __init__(self, **settings: Any) -> None:
        try:
            super().__init__(**by_field_name(settings.items()))
        except ValidationError as error:
            raise SaflError(_explain(error)) from None

    def replace(self, **changes: Any) -> "Experiment":
        """A copy with `changes`. Defaults that follow from other settings follow them again."""
        given = {name: getattr(self, name) for name in self.model_fields_set}
        return Experiment(**overruled(given, by_field_name(changes.items())))

    def settings(self) -> dict[str, Any]:
        """Every setting as plain data, by its kebab-case name."""
        values = self.model_dump(mode="json", exclude=_INPUT_ONLY)
        return {kebab(name): value for name, value in values.items()}

    @classmethod
    def from_settings(cls, settings: dict[str, Any]) -> "Experiment":
        """The inverse of `settings`. It opens no file, so the settings may be someone else's."""
        settings = by_field_name(settings.items())
        return cls(**{name: value for name, value in settings.items() if name not in _INPUT_ONLY})

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Experiment) and self.settings() == other.settings()

    def __hash__(self) -> int:
        return hash(json.dumps(self.settings()))

    def __repr_args__(self) -> list[tuple[str, Any]]:
        return [(name, value) for name, value in self if name in self.model_fields_set]

    @property
    def seed(self) -> int:
        return BASE_SEED + self.run_id

    @property
    def degree(self) -> int:
        """The M in force: FedAvg waits for all."""
        return self.num_clients if self.name == "FedAvg" else self.semiasync_deg

    @property
    def dataset(self) -> DatasetSpec:
        return DATASETS[self.dataset_name]

    @field_validator("name", "data_distribution", "runtime", "dataset_name", mode="before")
    @classmethod
    def _known_choice(cls, value: Any, info: Any) -> str:
        choices = get_args(cls.model_fields[info.field_name].annotation) or tuple(DATASETS)
        spellings = {choice.lower(): choice for choice in choices}
        spelling = str(value).strip().lower()
        if (choice := spellings.get(SHORT_NAMES.get(spelling, spelling))) is None:
            raise unknown(kebab(info.field_name), str(value), choices)
        return choice

    @field_validator("staleness_decay")
    @classmethod
    def _known_decay(cls, decay: Any) -> Any:
        decay = decay.lower() if isinstance(decay, str) else decay
        if not decay or (isinstance(decay, str) and decay not in RULES):
            raise unknown("staleness-decay", str(decay), RULES)
        return decay

    @field_serializer("staleness_decay")
    def _decay_as_data(self, decay: Any) -> Any:
        """A function is stored by its values, so a changed rule is a changed setting."""
        if not callable(decay):
            return decay
        return [float(decay(staleness)) for staleness in range(self.num_server_rounds)]

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        clients, rows = self.num_clients, sum(self.dataset.rows_per_class)
        sampled = sample_size(clients, self.fraction_train, MIN_NODES)
        if self.degree > clients:
            raise SaflError(
                f"semiasync-deg ({self.degree}) is more than num-clients ({clients}), so that "
                f"many replies never come. Use {clients} or less."
            )
        if sampled < self.degree < clients:
            raise SaflError(
                f"semiasync-deg ({self.degree}) is more than the {sampled} clients that "
                f"fraction-train samples. Use {sampled} or less, or raise fraction-train."
            )
        if self.number_slow > clients:
            raise SaflError(
                f"number-slow ({self.number_slow}) is more than num-clients ({clients}). "
                f"Use {clients} or less."
            )
        if self.fraction_slow is not None and self.number_slow != round(
            self.fraction_slow * clients
        ):
            raise SaflError("number-slow and fraction-slow disagree. Give only one of them.")
        if (self.min_available_nodes or 0) > clients:
            raise SaflError(f"min-available-nodes is more than num-clients. Use {clients} or less.")
        if self.fleet_seconds and (self.number_slow or len(self.fleet_seconds) != clients):
            raise SaflError(
                f"The fleet file gives the times of {len(self.fleet_seconds)} clients. Leave out "
                "num-clients and the slow clients, which follow from it."
            )
        if 2 * clients > rows:
            raise SaflError(
                f"{self.dataset.title} has {rows:,} rows, too few for num-clients ({clients}) to "
                f"train on one and hold out one each. Use {rows // 2:,} or less."
            )
        return self


def kebab(name: str) -> str:
    return name.replace("_", "-")


def by_field_name(pairs: Any) -> dict[str, Any]:
    """Settings under their Python names, whichever way they were spelt."""
    settings = {}
    for key, value in pairs:
        name = str(key).strip().lower().replace("-", "_")
        if name not in Experiment.model_fields:
            raise unknown("setting", str(key), map(kebab, Experiment.model_fields))
        if name in settings:
            raise SaflError(f"The setting {kebab(name)!r} is given twice. Keep one.")
        settings[name] = value
    return settings


def overruled(settings: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    """`settings` with `changes`. Each way to give slow clients or delays overrules the other."""
    pairs = ({"number_slow", "fraction_slow"}, {"fleet_seconds", "fleet_file"})
    dropped = {name for pair in pairs if changes.keys() & pair for name in pair}
    return {name: value for name, value in settings.items() if name not in dropped} | changes


def _explain(error: ValidationError) -> str:
    """The first problem only: the others often just follow from it."""
    problem = error.errors()[0]
    if isinstance(cause := problem.get("ctx", {}).get("error"), SaflError):
        return str(cause)
    name = str(problem["loc"][0])
    reason = problem["msg"].replace("Input", "it", 1)
    meaning = Experiment.model_fields[name].description
    return f"{kebab(name)} cannot be {problem['input']!r}: {reason} ({meaning})."
