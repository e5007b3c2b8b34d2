"""One run's settings, as one flat object that can be stored and found again."""

import hashlib
import inspect
import json
from collections.abc import Collection
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import (
    Field,
    ValidationError,
    field_serializer,
    field_validator,
    model_validator,
)

from safl import own_code
from safl.apps.project import Project
from safl.errors import SaflError, unknown
from safl.fleet.settings import USUAL_TIMEOUT, FleetSettings
from safl.learning.catalog import APP, canonical_name, defaults_of, is_app
from safl.learning.partition import clients_in, deal
from safl.learning.settings import TrainingSettings
from safl.server.options import MAX_ROUNDS
from safl.settings import Seconds, is_own, kebab
from safl.strategies.settings import (
    OF_SOME_STRATEGIES,
    OF_THE_LOOP,
    StrategySettings,
    checked_name,
    strategy_class,
)

_INPUT_ONLY = {"fraction_slow", "fleet_file"}  # each sets another, which is the one stored
_CODE = ("name", "model", "local_training", "transform")
_STALENESS_VALUES_PER_CLIENT = 100


def _rounds_of_a_run(known: dict[str, Any]) -> int:
    is_open = known["max_seconds"] is not None or known["app"]
    return MAX_ROUNDS if is_open else defaults_of(known["dataset_name"]).num_rounds


class Experiment(FleetSettings, StrategySettings, TrainingSettings):
    """One run's settings: those of each layer, and the run's own. docs/settings.md lists them."""

    app: str | None = Field(None, description="the folder of a Flower app to run; see own-app.md")
    app_config: dict[str, bool | int | float | str] | None = Field(
        None, description="changes to that app's run config, such as `{learning-rate: 0.1}`"
    )
    num_server_rounds: int = Field(
        default_factory=_rounds_of_a_run,
        ge=1,
        le=MAX_ROUNDS,
        description="by default as many as fit in `max-seconds`, or else an app's own or the "
        "data set's: 50 for CIFAR-10 and 25 for MNIST",
    )
    evaluation_seconds: Seconds = Field(0.0, description="the server's pause for an evaluation")
    runtime: Literal["virtual", "ray", "flwr-ray", "supernodes"] = Field(
        "virtual", description="`virtual`, `ray`, `flwr-ray` or `supernodes`; see runtimes.md"
    )

    def __init__(self, **settings: Any) -> None:
        given = by_field_name(settings.items())
        defaults = _defaults_of_strategy(given["name"]) if given.get("name") else {}
        if given.get("app") is not None:
            defaults |= _defaults_of_app(given)
        if given.get("partition") is not None:
            dataset = canonical_name(str(given.get("dataset_name", PLAIN_DEFAULTS["dataset-name"])))
            given["partition"] = deal(given["partition"], dataset)
            defaults["num_clients"] = clients_in(given["partition"])
        self._validate(defaults | given)
        self.model_fields_set.intersection_update(given)

    def _validate(self, settings: dict[str, Any]) -> None:
        try:
            super().__init__(**settings)
        except ValidationError as error:
            raise SaflError(_explain(error)) from None

    def replace(self, **changes: Any) -> Experiment:
        """A copy with `changes`. Defaults that follow from other settings follow them again."""
        given = {name: getattr(self, name) for name in self.model_fields_set}
        copy = Experiment(**overruled(given, by_field_name(changes.items())))
        copy._recorded, copy._carried = self._recorded, self._carried
        return copy

    def as_recorded(self) -> Experiment:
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
    def from_settings(cls, settings: dict[str, Any]) -> Experiment:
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

    def __getstate__(self) -> dict[Any, Any]:
        """Another process gets the code that this one has, and not what it would import."""
        named = filter(own_code.is_reference, self.own_code)
        carried = {code: self.resolved(code) for code in named if self._is_at_hand(code)}
        private = {"_recorded": self._recorded, "_carried": carried}
        return super().__getstate__() | {"__pydantic_private__": private}

    @property
    def own_code(self) -> list[Any]:
        """The user's strategy, model, training and fleet, as they were given."""
        given = (getattr(self, name) for name in _CODE)
        return [*filter(is_own, given), *self.own_fleet]

    @property
    def own_objects(self) -> list[Any]:
        """Those, imported, and any staleness function."""
        functions = filter(callable, [self.staleness_decay])
        return [*map(self.resolved, self.own_code), *functions]

    @property
    def likely_rounds(self) -> int:
        """At most, unless an app chooses."""
        if self.app and self.num_server_rounds == MAX_ROUNDS and self.max_seconds is None:
            return Project(Path(self.app)).likely_rounds(self.app_config)
        return self.num_server_rounds

    @field_serializer("app")
    def _app_as_data(self, folder: str | None) -> str | None:
        """Its text tells it apart, so its runs stay current when it is moved."""
        return folder and Path(folder).name

    @field_serializer("partition")
    def _partition_as_data(self, name: str | None) -> str | None:
        return name and str(name)

    @field_serializer(*_CODE)
    def _code_as_data(self, code: Any) -> str | None:
        return code if code is None or isinstance(code, str) else own_code.reference_to(code)

    @field_validator("runtime", mode="before")
    @classmethod
    def _known_runtime(cls, value: Any, info: Any) -> str:
        return cls._among_literals(value, info)

    @model_validator(mode="after")
    def _suits_its_app(self) -> Self:
        if not self.app and (self.name is None or self.app_config or is_app(self.dataset_name)):
            raise SaflError("Without an app, give a strategy's name, a data set and no app-config.")
        if self.app and not (self.runtime == "virtual" and self.train):
            raise SaflError(
                "An app trains on the virtual clock. Leave out runtime and train, or use flwr run."
            )
        return self

    @model_validator(mode="after")
    def _can_evaluate(self) -> Self:
        if self.fraction_evaluate and not self.held_out_share:
            raise SaflError(
                "With held-out-share=0 clients have nothing to evaluate on. Add "
                "fraction-evaluate=0, which uses the test set."
            )
        return self

    @field_serializer("staleness_decay")
    def _decay_as_data(self, decay: Any) -> Any:
        """A function is stored by its values, so a changed rule is a changed setting."""
        if not callable(decay):
            return decay
        count = min(self.num_server_rounds, _STALENESS_VALUES_PER_CLIENT * self.num_clients)
        return [float(decay(staleness)) for staleness in range(count)]


def _defaults_of_app(given: dict[str, Any]) -> dict[str, Any]:
    """It also makes the given path absolute."""
    folder = Path(str(given["app"])).expanduser().resolve()
    project = Project(folder.parent if folder.name == "pyproject.toml" else folder)
    given["app"], name = str(project.folder), APP + project.folder.name
    if not is_app(str(given.pop("dataset_name", name))):
        raise SaflError("An app brings its own data. Leave out dataset-name.")
    project.run_config(changes if isinstance(changes := given.get("app_config"), dict) else None)
    has_clients = given.get("fleet_file") or given.get("fleet_seconds")
    return {"name": None, "dataset_name": name} | (
        {} if has_clients else {"num_clients": project.num_nodes}
    )


def _defaults_of_strategy(name: Any) -> dict[str, Any]:
    """A setting whose default is None is left to the strategy anyway."""
    name = checked_name(name)
    kind = strategy_class(own_code.resolve(name) if own_code.is_reference(name) else name)
    return {
        setting: default
        for setting, default in kind.keywords().items()
        if setting in (*OF_THE_LOOP, *OF_SOME_STRATEGIES) and setting not in kind.unused
        if default not in (None, inspect.Parameter.empty)
        if Experiment.model_fields[setting].default is not None or setting == "max_seconds"
    }


PLAIN_DEFAULTS = {kebab(name): field.default for name, field in Experiment.model_fields.items()}
PLAIN_DEFAULTS |= {"fleet-seconds": None, "timeout": USUAL_TIMEOUT, "model-megabytes": 10.0}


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
