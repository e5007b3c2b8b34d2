"""The leaderboard's scenarios and contenders, and what is kept of their runs."""

import hashlib
import json
from collections.abc import Iterable, Mapping
from functools import cache
from typing import Any

import numpy as np
import pandas as pd
from flwr.app import ArrayRecord, MetricRecord

from paper.digits import to_six_digits
from safl import Experiment
from safl.analysis.metrics import spent_by
from safl.errors import SaflError, unknown
from safl.experiments.assembly import Work, play_apart
from safl.experiments.experiment import by_field_name
from safl.learning.catalog import defaults_of
from safl.learning.data import Data, slug
from safl.own_code import short_name
from safl.runs.outcomes import Keeper, Kept, whole_run
from safl.store.fingerprint import Fingerprint, miniature_of, numbers_of, of_code
from safl.store.outcome_file import Place
from safl.store.record import RunResult
from safl.strategies.catalog import is_users

OURS, UNHURRIED = "AutoSaSync", "FedAvg, 50 rounds"

_DIRICHLET, _LOGNORMAL = {"data_distribution": "dirichlet"}, {"client_rate_std": 1}
SCENARIOS: dict[str, dict[str, Any]] = {
    "no stragglers": {},
    "two speeds": {"number_slow": 4},
    "two speeds, Dirichlet": {"number_slow": 4, **_DIRICHLET},
    "lognormal": _LOGNORMAL,
    "lognormal, Dirichlet": _LOGNORMAL | _DIRICHLET,
    "drift": {"drifting_slow": 12, "drift_seconds": 5},
    "churn": {"crash_prob": 0.1, "offline_prob": 0.2, "offline_seconds": 5},
    "slow-only labels": {"number_slow": 4, "slow_only_labels": 2},
}

# `rate` multiplies the data set's client learning rate. The notebook's tuning finds these.
TUNED: dict[str, dict[str, Any]] = {
    OURS: {"rate": 1.5},
    "FedAvgM": {
        "rate": 1.5,
        "server_learning_rate": 1,
        "strategy_options": {"server_momentum": 0.6},
        "semiasync_deg": 16,
    },
    "FedBuff": {"rate": 3.2, "server_learning_rate": 0.25, "semiasync_deg": 2},
    "CA2FL": {"rate": 2.2, "server_learning_rate": 0.25, "semiasync_deg": 5},
    "FedAsync": {"rate": 2.2, "server_learning_rate": 0.9, "staleness_decay": "polynomial"},
    "AFL-Sim": {"rate": 2.2, "server_learning_rate": 1, "semiasync_deg": 3},
    "AREA": {"rate": 2.2, "server_learning_rate": 1, "semiasync_deg": 3},
    "FedSA": {"rate": 1.5, "server_learning_rate": 1.5, "semiasync_deg": 12},
    "SAFA": {"rate": 1.5, "server_learning_rate": 1.5, "fraction_train": 0.5},
}
_OURS = {"name": OURS, **TUNED[OURS]}
CONTENDERS: dict[str, dict[str, Any]] = {
    **{name: {"name": name, **tuned} for name, tuned in TUNED.items()},
    "FedAvg": {"name": "FedAvg"},
    "FedProxSaSync": {"name": "FedProxSaSync", "semiasync_deg": 16, "proximal_mu": 0.1},
    "FedCS": {"name": "FedCS", "timeout": 3},
    "Local": {"name": "Local"},
    "Levelled, M = 2": _OURS | {"name": "Levelled", "semiasync_deg": 2},
    "FedSaSync, M = 2": {"semiasync_deg": 2},
    "Levelled, M = 8": _OURS | {"name": "Levelled", "semiasync_deg": 8},
    "FedSaSync, M = 8": {"semiasync_deg": 8},
    "Levelled, M = 12": _OURS | {"name": "Levelled", "semiasync_deg": 12},
    "FedSaSync, M = 12": {"semiasync_deg": 12},
    "Levelled, M = 16": _OURS | {"name": "Levelled", "semiasync_deg": 16},
    "FedSaSync, M = 16": {"semiasync_deg": 16},
    "Levelled, M = 20": _OURS | {"name": "Levelled", "semiasync_deg": 20},
    "AdaSync": _OURS | {"name": "AdaSync", "semiasync_deg": 4},
    "BackupWorkers": _OURS | {"name": "BackupWorkers"},
    "Auto M, no levelling": _OURS | {"strategy_options": {"most_boost": 1}},
    "Auto M, the paper's rate": _OURS | {"rate": 1},
    "Auto M, mean of models": {"name": "AutoMean"},
    UNHURRIED: {"name": "FedAvg"},
}
_EVALUATIONS = 40
_OF_THE_SPLIT = ("data_distribution", "slow_only_labels")
_EVERY_TROUBLE = {name: value for each in SCENARIOS.values() for name, value in each.items()}


def scenarios(names: list[Any]) -> list[str]:
    chosen = list(map(str, SCENARIOS if names == ["all"] else names))
    for name in chosen:
        if name not in SCENARIOS:
            raise unknown("scenario", name, SCENARIOS)
    return chosen


def contenders(labels: list[Any], own: Iterable[Any] = ()) -> dict[str, dict[str, Any]]:
    """The settings of each. One of your `own` is a strategy, or settings with one."""
    found, known = {}, {_letters(label): label for label in CONTENDERS}
    for given in map(str, CONTENDERS if labels == ["all"] else labels):
        if not (label := known.get(_letters(given))):
            raise unknown("strategy", given, CONTENDERS)
        found[label] = CONTENDERS[label]
    for number, each in enumerate(own, start=1):
        mine = by_field_name(each.items()) if isinstance(each, Mapping) else {"name": each}
        found[f"Yours {number}: {short_name(Experiment(**mine).name)}"] = mine
    return found


def _letters(label: str) -> str:
    """So that "FedSaSync M16" will do, as papermill cannot read a parameter with "=" in it."""
    return "".join(filter(str.isalnum, label.lower()))


def entry(
    base: Experiment, scenario: str, label: str, settings: Mapping[str, Any], /, **changes: Any
) -> Experiment:
    """A contender with its `settings` in one scenario, for about the `max_seconds` of `base`."""
    if not base.max_seconds:
        raise SaflError("seconds is the length of a run, such as 30.")
    fleet, own = SCENARIOS[scenario], dict(settings)
    rate = round(own.pop("rate", 1) * defaults_of(base.dataset_name).learning_rate, 9)
    # A lognormal fleet delivers about twice the updates in a second.
    seconds = base.max_seconds / (2 if "client_rate_std" in fleet else 1)
    ends: dict[str, Any] = {"max_seconds": seconds, "evaluation_interval": seconds / _EVALUATIONS}
    if label == UNHURRIED:  # waiting for all, it learns the same on any fleet
        kept = (*_OF_THE_SPLIT, *["number_slow"] * ("slow_only_labels" in fleet))
        fleet = {name: value for name, value in fleet.items() if name in kept}
        ends = {"max_seconds": None, "num_server_rounds": 50}
    return base.replace(**{"learning_rate": rate} | fleet | ends | own | changes)


def share(name: str, value: Any) -> float:
    if type(value) not in (int, float) or not 0 < value <= 1:
        raise SaflError(f"{name} is a share above 0 and up to 1, such as 0.9, not {value!r}.")
    return float(value)


def switch(name: str, value: Any) -> bool:
    if not isinstance(value, bool):
        raise SaflError(f"{name} is True or False, not {value!r}.")
    return value


def caption(table: pd.DataFrame) -> str:
    """Which data, which clock and how many seeds."""
    first, seeds = table.iloc[0], table["run_id"].nunique()
    data = first["experiment"].dataset.title + " (lossy JPEG copy)" * bool(first["is_lossy"])
    sizes = f"{first['experiment'].num_clients} clients; target {first['target']:.0%}"
    return f"{data}; {sizes}; virtual clock; {seeds} seed{'s' * (seeds > 1)}"


def _keep(run: RunResult) -> Kept:
    """Its accuracy and its costs at each evaluation."""
    measured = run.rounds.dropna(subset="accuracy")
    worked, transfers = spent_by(run, measured["time"])
    last: Any = next(reversed(run.evaluate_metrics_serverapp.values()), {})
    return to_six_digits(
        {
            "times": measured["time"].tolist(),
            "accuracies": measured["accuracy"].tolist(),
            "work_seconds": worked.round(1).tolist(),
            "megabytes": (transfers * run.arrays.count_bytes() / 1e6).round(1).tolist(),
            "worst_class_accuracy": last.get("worst_class_accuracy", 0),
            "is_lossy": run.provenance["data"]["lossy"],
        }
    )


def _play(experiment: Experiment, data: Data | None) -> Kept:
    return _keep(whole_run(experiment, data))


def _place(experiment: Experiment) -> Place:
    code = [short_name(each) for each in (experiment.name, experiment.model) if each]
    name = "-".join(map(slug, [experiment.dataset_name, *code])).lower()
    return Place(f"leaderboard/{name}.jsonl", experiment.digest())


def _fingerprints(experiments: list[Experiment]) -> list[Fingerprint]:
    miniature, shared = cache(_miniature), {"schedule": _kept_of_a_made_up_run()}
    return [
        of_code(each)
        | shared
        | {"miniature": miniature(_small(each)), "training": miniature_of(each)}
        for each in experiments
    ]


def _small(experiment: Experiment) -> Experiment:
    """Its strategy and model for a few rounds, on a fleet with every trouble."""
    same = {name: getattr(experiment, name) for name in ("name", "model", "dataset_name")}
    if is_users(experiment.strategy):  # it may need them
        same["strategy_options"] = experiment.strategy_options
    fixed = {"fraction_evaluate": 0, "semiasync_deg": 8, "num_server_rounds": 8, "proximal_mu": 0}
    return Experiment(**same, **_EVERY_TROUBLE, **fixed)


def _miniature(small: Experiment) -> list[float]:
    rehearsal = play_apart(Work(small))
    return list(np.nan_to_num([*numbers_of(small, rehearsal), *rehearsal.rounds["time"]]).tolist())


def _kept_of_a_made_up_run() -> str:
    """Shows an edit to what is kept. Nothing is trained, so it is the same on every processor."""
    run = whole_run(_small(Experiment()).replace(train=False), None)
    run.rounds["accuracy"] = np.sin(run.rounds["round"]) ** 2
    run.arrays = ArrayRecord([np.zeros(100_000)])
    run.evaluate_metrics_serverapp = {
        n: MetricRecord({"worst_class_accuracy": 1 / n}) for n in (1, 2)
    }
    run.provenance["data"] = {"lossy": True}
    return hashlib.sha256(json.dumps(_keep(run)).encode()).hexdigest()[:16]


CURVES = Keeper(_play, _place, _fingerprints)
