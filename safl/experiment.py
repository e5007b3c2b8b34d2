"""One run's settings, checked against each other."""

import json
from typing import Any, Self, get_args

from pydantic import ValidationError, field_serializer, field_validator, model_validator

from safl import own_code
from safl.errors import SaflError, unknown
from safl.learning import catalog
from safl.learning.catalog import DatasetSpec
from safl.learning.data import spec_of
from safl.settings import Settings
from safl.staleness import RULES
from safl.strategies.catalog import CHOOSING_DEGREE, STRATEGIES, WAITING_FOR_ALL, WAITING_FOR_DEGREE
from safl.strategies.sampling import quota, sample_size

BASE_SEED = 42
_INPUT_ONLY = {"fraction_slow", "fleet_file"}  # each sets another, which is the one stored


class Experiment(Settings):
    """One run's settings; docs/settings.md lists them."""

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
    def timing_seed(self) -> int:
        return self.seed if self.rate_seed is None else self.rate_seed

    @property
    def degree(self) -> int:
        """The fewest replies that end a round: all for FedAvg, and its quota for SAFA."""
        if self.name == "SAFA":
            return quota(self.num_clients, self.fraction_train)
        if self.name in ("FedAsync", *CHOOSING_DEGREE):
            return 1
        return self.num_clients if self.name in WAITING_FOR_ALL else self.semiasync_deg

    @property
    def dataset(self) -> DatasetSpec:
        return spec_of(self.dataset_name)

    @property
    def examples_per_task(self) -> float:
        """On an equal share of the data."""
        if self.local_steps:
            return self.local_steps * self.batch_size
        return self.local_epochs * (1 - self.held_out_share) * self.dataset.rows / self.num_clients

    @property
    def own_code(self) -> list[Any]:
        """The user's strategy and model, as they were given."""
        given = (self.name, self.model)
        return [code for code in given if callable(code) or own_code.is_reference(code)]

    @field_validator("data_distribution", "runtime", "memory", mode="before")
    @classmethod
    def _known_choice(cls, value: Any, info: Any) -> str:
        choices = get_args(cls.model_fields[info.field_name].annotation)
        return _choice(kebab(info.field_name), value, choices)

    @field_validator("name", "model", mode="before")
    @classmethod
    def _known_or_own(cls, value: Any, info: Any) -> Any:
        if value is None or callable(value) or own_code.is_reference(value):
            return value
        if info.field_name == "model":
            return _choice("model", value, catalog.MODELS)
        if hasattr(value, "aggregate_train"):
            raise SaflError("name takes a strategy's class, as each run needs a new instance.")
        return _choice("name", value, STRATEGIES)

    @field_validator("dataset_name", mode="before")
    @classmethod
    def _known_dataset(cls, value: Any) -> str:
        return catalog.canonical_name(str(value))

    @field_serializer("name", "model")
    def _code_as_data(self, code: Any) -> str | None:
        return code if code is None or isinstance(code, str) else own_code.reference_to(code)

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
        self._check_degree()
        self._check_fleet()
        if self.fraction_evaluate and not self.held_out_share:
            raise SaflError(
                "With held-out-share=0 clients have nothing to evaluate on. Add "
                "fraction-evaluate=0, which uses the test set."
            )
        if self.dataset_name in catalog.DATASETS:  # another's rows are known once it is loaded
            self.dataset.check_clients(self.num_clients)
        return self

    def _check_degree(self) -> None:
        if self.name not in WAITING_FOR_DEGREE and not self.synchronous:
            return  # a client can reply more than once in an asynchronous round
        clients = self.num_clients
        sampled = sample_size(clients, self.fraction_train, self.min_train_nodes)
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

    def _check_fleet(self) -> None:
        clients, speeds = self.num_clients, self.batches_per_second
        for name in ("number_slow", "drifting_slow"):
            if (count := getattr(self, name)) > clients:
                raise SaflError(
                    f"{kebab(name)} ({count}) is more than num-clients ({clients}). "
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
        if self.fleet_seconds and (speeds is not None or self.client_rate_std is not None):
            raise SaflError(
                "The fleet file gives the clients' times. Leave out client-rate-std and "
                "batches-per-second, which would too."
            )
        if isinstance(speeds, tuple) and len(speeds) != clients:
            raise SaflError(
                f"batches-per-second has {len(speeds)} speeds, and num-clients is {clients}. "
                "Give one for each client, or one mean."
            )


def _choice(setting: str, value: Any, choices: Any) -> str:
    def plain(word: Any) -> str:
        return "".join(filter(str.isalnum, str(word).lower()))

    if (choice := {plain(choice): choice for choice in choices}.get(plain(value))) is None:
        raise unknown(setting, str(value), choices)
    return choice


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
