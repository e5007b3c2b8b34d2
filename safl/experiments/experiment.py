"""One run's settings, checked against each other."""

import hashlib
import inspect
import json
from collections.abc import Collection
from typing import Any, Self, get_args

from pydantic import (
    PrivateAttr,
    ValidationError,
    field_serializer,
    field_validator,
    model_validator,
)

from safl import own_code
from safl.errors import SaflError, unknown
from safl.experiments.settings import USUAL_TIMEOUT, Settings
from safl.learning import catalog
from safl.learning.catalog import DatasetSpec
from safl.learning.data import spec_of
from safl.staleness import RULES
from safl.strategies.catalog import STRATEGIES, built_in, own_keywords
from safl.strategies.fedsasync import FedSaSync
from safl.strategies.sampling import sample_size

BASE_SEED = 42
_INPUT_ONLY = {"fraction_slow", "fleet_file"}  # each sets another, which is the one stored
# Every strategy is given these, and the others only if its class names them as keywords.
OF_THE_LOOP = (
    *("semiasync_deg", "polling_interval", "staleness_decay", "max_staleness", "lag_tolerance"),
    *("round_deadline", "max_seconds", "evaluate_every", "evaluation_interval"),
    *("fraction_train", "min_train_nodes", "fraction_evaluate"),
)
OF_SOME_STRATEGIES = ("server_learning_rate", "memory", "synchronous", "proximal_mu")
_STALENESS_VALUES_PER_CLIENT = 100


class Experiment(Settings):
    """One run's settings; docs/settings.md lists them."""

    _recorded: dict[str, Any] = PrivateAttr({})  # the settings of a run that it comes from
    _carried: dict[str, Any] = PrivateAttr({})  # code by its reference, from another process

    def __init__(self, **settings: Any) -> None:
        given = by_field_name(settings.items())
        defaults = _defaults_of_strategy(given["name"]) if "name" in given else {}
        self._validate(defaults | given)
        self.model_fields_set.intersection_update(given)

    def _validate(self, settings: dict[str, Any]) -> None:
        try:
            super().__init__(**settings)
        except ValidationError as error:
            raise SaflError(_explain(error)) from None

    def replace(self, **changes: Any) -> "Experiment":
        """A copy with `changes`. Defaults that follow from other settings follow them again."""
        given = {name: getattr(self, name) for name in self.model_fields_set}
        copy = Experiment(**overruled(given, by_field_name(changes.items())))
        copy._recorded, copy._carried = self._recorded, self._carried
        return copy

    def as_recorded(self) -> "Experiment":
        """For a run. It can be repeated even if it had no use for a setting of its sweep."""
        copy = self.model_copy()
        copy._recorded = dict(self)
        return copy

    def asked_for(self) -> set[str]:
        """The settings that were given, but for those that a recorded run had as well."""
        recorded = self._recorded
        return {n for n in self.model_fields_set if recorded.get(n, ...) != getattr(self, n)}

    def settings(self) -> dict[str, Any]:
        """Every setting as plain data, by its kebab-case name."""
        values = self.model_dump(mode="json", exclude=_INPUT_ONLY)
        return {kebab(name): value for name, value in values.items()}

    def digest(self, without: Collection[str] = ()) -> str:
        """Defaults are left out, so a setting that a later release adds moves no stored run."""
        settings = self.settings().items()
        chosen = {key: v for key, v in settings if v != PLAIN_DEFAULTS[key] and key not in without}
        return hashlib.sha256(json.dumps(chosen, sort_keys=True).encode()).hexdigest()[:10]

    @classmethod
    def from_settings(cls, settings: dict[str, Any]) -> "Experiment":
        """The inverse of `settings`. It opens and imports nothing, so they may be a stranger's."""
        settings = by_field_name(settings.items())
        opened = cls.__new__(cls)
        opened._validate({n: value for n, value in settings.items() if n not in _INPUT_ONLY})
        opened._recorded = dict(opened)
        return opened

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
        return self.fixed_degree or self.semiasync_deg

    @property
    def fixed_degree(self) -> int | None:
        """Of a strategy that has no M to choose. No code of a stored run is imported to ask."""
        if self._recorded and self.name in self.own_code and not self._is_at_hand(self.name):
            return None
        return self.strategy.fixed_degree(self.num_clients, self.fraction_train)

    @property
    def strategy(self) -> type[FedSaSync]:
        return _strategy_class(self.resolved(self.name))

    def resolved(self, code: Any) -> Any:
        """The object that a `module:name` stands for. Anything else stays as it is."""
        if not own_code.is_reference(code):
            return code
        return self._carried[code] if code in self._carried else own_code.resolve(code)

    def _is_at_hand(self, code: Any) -> bool:
        return code in self._carried or own_code.is_at_hand(code)

    def __getstate__(self) -> dict[Any, Any]:
        """Another process gets the code that this one has, and not what it would import."""
        named = filter(own_code.is_reference, self.own_code)
        carried = {code: self.resolved(code) for code in named if self._is_at_hand(code)}
        private = {"_recorded": self._recorded, "_carried": carried}
        return super().__getstate__() | {"__pydantic_private__": private}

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

    @property
    def own_objects(self) -> list[Any]:
        """Those, imported, and any staleness function."""
        functions = filter(callable, [self.staleness_decay])
        return [*map(self.resolved, self.own_code), *functions]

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
        is_model = info.field_name == "model"
        return _choice("model", value, catalog.MODELS) if is_model else _checked_name(value)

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
        count = min(self.num_server_rounds, _STALENESS_VALUES_PER_CLIENT * self.num_clients)
        return [float(decay(staleness)) for staleness in range(count)]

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
        if self.name not in STRATEGIES or self.fixed_degree:
            return
        is_synchronous = self.synchronous and "synchronous" in own_keywords(self.strategy)
        if self.strategy.asynchronous and not is_synchronous:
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


def _strategy_class(name: Any) -> type[FedSaSync]:
    kind = built_in(name) if isinstance(name, str) else name
    if not (isinstance(kind, type) and issubclass(kind, FedSaSync)):
        raise SaflError(
            f"name must be a subclass of safl.UpdateRule or safl.FedSaSync, and "
            f"{own_code.short_name(name)} is not."
        )
    return kind


def _defaults_of_strategy(name: Any) -> dict[str, Any]:
    """A setting whose default is None is left to the strategy anyway."""
    if not own_code.is_reference(name) and not callable(name):
        name = _checked_name(name)
    kind = _strategy_class(own_code.resolve(name) if own_code.is_reference(name) else name)
    return {
        setting: default
        for setting, default in own_keywords(kind).items()
        if setting in (*OF_THE_LOOP, *OF_SOME_STRATEGIES) and setting not in kind.unused
        if default not in (None, inspect.Parameter.empty)
        if Experiment.model_fields[setting].default is not None or setting == "max_seconds"
    }


def _checked_name(name: Any) -> str:
    if hasattr(name, "aggregate_train"):
        raise SaflError("name takes a strategy's class, as each run needs a new instance.")
    return _choice("name", name, STRATEGIES)


def _choice(setting: str, value: Any, choices: Any) -> str:
    if isinstance(value, str) and value in choices:
        return value

    def plain(word: Any) -> str:
        return "".join(filter(str.isalnum, str(word).lower()))

    if (choice := {plain(choice): choice for choice in choices}.get(plain(value))) is None:
        raise unknown(setting, str(value), choices)
    return choice


def kebab(name: str) -> str:
    return name.replace("_", "-")


PLAIN_DEFAULTS = {kebab(name): field.default for name, field in Experiment.model_fields.items()}
PLAIN_DEFAULTS |= {"fleet-seconds": None, "timeout": USUAL_TIMEOUT}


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
