"""The leaderboard's scenarios and contenders."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from safl.errors import unknown
from safl.experiment import Experiment, by_field_name
from safl.learning.catalog import CIFAR10, MNIST_5K, defaults_of
from safl.own_code import short_name
from safl.strategies.autosasync import AutoSaSync
from safl.strategies.rule import Update
from safl.strategies.vectors import Vector
from safl.studies.parameters import as_lists, changes_from

OURS, UNHURRIED = "AutoSaSync", "FedAvg, 50 rounds"
RIVALS = ("FedBuff", "CA2FL", "FedAsync", "FedAvgM")
ABLATED = {  # how each chooses M, and how it merges
    "AdaSync": ("AdaSync", "ours"),
    "BackupWorkers": ("blind backup workers", "ours"),
    "Auto M, no levelling": ("ours", "ours, without levelling"),
    "Auto M, mean of models": ("ours", "mean of models"),
    "Auto M, the paper's rate": ("ours", "ours, at the paper's client rate"),
}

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
UNSTEADY = ("drift", "churn")

# `rate` multiplies the data set's client learning rate. scripts/tune_leaderboard.py finds these.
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
_EVALUATIONS = 40
_BASE = Experiment(fraction_evaluate=0, num_server_rounds=1_000_000)
_OF_THE_SPLIT = ("data_distribution", "slow_only_labels")


class AutoMean(AutoSaSync):
    """AutoSaSync's timing with FedSaSync's mean of models."""

    def change(self, model: Vector, updates: list[Update]) -> Vector:
        total = sum(each.examples for each in updates)
        return sum(each.examples / total * each.model for each in updates) - model


class Contender(NamedTuple):
    family: str  # contenders of one family differ only in M
    settings: dict[str, Any]


def contenders() -> dict[str, Contender]:
    ours = TUNED[OURS]
    found = {name: Contender(name, {"name": name, **tuned}) for name, tuned in TUNED.items()}
    untuned: dict[str, dict[str, Any]] = {
        "FedAvg": {},
        "FedProxSaSync": {"semiasync_deg": 16, "proximal_mu": 0.1},
        "FedCS": {"timeout": 3},
        "Local": {},
    }
    found |= {name: Contender(name, {"name": name, **more}) for name, more in untuned.items()}
    for degree in (2, 8, 12, 16, 20):
        fixed = {"semiasync_deg": degree}
        found[f"Levelled, M = {degree}"] = Contender(
            "Levelled", {"name": "Levelled"} | ours | fixed
        )
        if degree < _BASE.num_clients:  # or it is FedAvg
            found[f"FedSaSync, M = {degree}"] = Contender("FedSaSync", fixed)
    ablated: dict[str, dict[str, Any]] = {
        "AdaSync": {"name": "AdaSync", "semiasync_deg": 4},
        "BackupWorkers": {"name": "BackupWorkers"},
        "Auto M, no levelling": {"name": OURS, "strategy_options": {"most_boost": 1}},
        "Auto M, the paper's rate": {"name": OURS, "rate": 1},
    }
    found |= {label: Contender(label, ours | more) for label, more in ablated.items()}
    found["Auto M, mean of models"] = Contender("Auto M, mean of models", {"name": AutoMean})
    return found | {UNHURRIED: Contender(UNHURRIED, {"name": "FedAvg"})}


class Cell(NamedTuple):
    scenario: str
    contender: str
    family: str
    target: float
    experiment: Experiment


@dataclass(frozen=True)
class Contest:
    """Each contender in each scenario, for `seconds` on the virtual clock."""

    dataset: str = MNIST_5K
    target: float = 0.9
    seconds: float = 30
    scenarios: Sequence[str] = tuple(SCENARIOS)
    entries: Mapping[str, Contender] = field(default_factory=contenders)
    seeds: int = 3
    first_run_id: int = 15  # development and tuning used 1 to 3, and 11 to 14
    changes: Mapping[str, Any] = field(default_factory=dict)

    def only(self, *labels: str) -> "Contest":
        known = contenders() | dict(self.entries)
        for label in set(labels) - known.keys():
            raise unknown("strategy", label, known)
        return replace(self, entries={label: known[label] for label in labels})

    def adjusted(
        self,
        *,
        seeds: int | None = None,
        settings: Mapping[str, Any] | None = None,
        scenarios: Any = None,
        strategies: Any = None,
        own: Any = None,
    ) -> "Contest":
        """This contest with a notebook's parameters. `own` is a strategy, or settings with one."""
        fixed = ("name", "dataset_name", "max_seconds", "train", "runtime", "fraction_evaluate")
        changes = changes_from(seeds, None, settings, fixed)
        given = as_lists(scenarios=scenarios, strategies=strategies, own=own)
        for scenario in set(given.get("scenarios", ())) - SCENARIOS.keys():
            raise unknown("scenario", str(scenario), SCENARIOS)
        entries = dict(self.only(*given.get("strategies", self.entries)).entries)
        for number, each in enumerate(given.get("own", ()), start=1):
            mine = by_field_name(each.items()) if isinstance(each, Mapping) else {"name": each}
            label = f"Yours {number}: {short_name(Experiment(**mine).name)}"
            entries[label] = Contender(label, mine)
        scenarios = self.scenarios and given.get("scenarios", self.scenarios)  # none stays none
        return replace(
            self, seeds=seeds or self.seeds, scenarios=scenarios, entries=entries, changes=changes
        )

    def cells(self) -> list[Cell]:
        run_ids = range(self.first_run_id, self.first_run_id + self.seeds)
        return [
            Cell(scenario, label, entry.family, self.target, self._experiment(scenario, entry, run))
            for scenario, (label, entry), run in itertools.product(
                self.scenarios, self.entries.items(), run_ids
            )
        ]

    def experiments(self) -> list[Experiment]:
        return [cell.experiment for cell in self.cells()]

    def _experiment(self, scenario: str, entry: Contender, run_id: int) -> Experiment:
        fleet, own = SCENARIOS[scenario], dict(entry.settings)
        rate = own.pop("rate", 1) * defaults_of(self.dataset).learning_rate
        # A lognormal fleet delivers about twice the updates in a second.
        seconds = self.seconds / (2 if "client_rate_std" in fleet else 1)
        ends = {"max_seconds": seconds, "evaluation_interval": seconds / _EVALUATIONS}
        if entry.family == UNHURRIED:  # waiting for all, it learns the same on any fleet
            kept = (*_OF_THE_SPLIT, *["number_slow"] * ("slow_only_labels" in fleet))
            fleet, ends = {k: v for k, v in fleet.items() if k in kept}, {"num_server_rounds": 50}
        data = {"dataset_name": self.dataset, "learning_rate": round(rate, 9), "run_id": run_id}
        return _BASE.replace(**data | fleet | ends | own | dict(self.changes))


# On mnist-5k these values of M ranked highest, and each of these rivals won some scenario.
HEADLINE = Contest(
    CIFAR10,
    target=0.5,
    seconds=40,
    scenarios=(
        *("no stragglers", "two speeds", "two speeds, Dirichlet"),
        *("lognormal", "drift", "churn"),
    ),
).only(
    OURS, *(f"FedSaSync, M = {m}" for m in (2, 8, 16)), "FedAsync", "FedBuff", "FedAvgM", UNHURRIED
)
