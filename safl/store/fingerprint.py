"""Tells whether a stored run is still what today's code and data would give.

A user's code is judged by its text. Built-in code is judged by behaviour, so a refactor costs no
retraining: schedules must be the same exactly, and models within a tolerance, as floats differ by
processor.
"""

from functools import cache
from pathlib import Path
from types import FunctionType
from typing import Any

import numpy as np

from safl.apps.project import Project
from safl.experiments.assembly import (
    Work,
    build_strategy,
    first_model,
    play_virtually,
    strategy_keywords,
    strategy_parameters,
)
from safl.experiments.experiment import Experiment
from safl.learning.catalog import DATASETS
from safl.learning.data import Data, few_rows
from safl.own_code.digest import digest, shallow_digest
from safl.own_code.reach import Reach, global_names
from safl.own_code.snapshot import Snapshot
from safl.server.tables import SemiAsyncResult
from safl.staleness import as_rule
from safl.store.behaviour import behaviour
from safl.store.earlier import changed_since_0_4
from safl.strategies.catalog import STRATEGIES, built_in, is_users
from safl.strategies.fedbuff import FedBuff
from safl.strategies.fedsasync import FedSaSync
from safl.strategies.rule import UpdateRule
from safl.virtual.execution import seeded

Fingerprint = dict[str, Any]

_TOLERANCE, _TOLERANCE_OF_TRIALS = 1e-3, 1e-4
_KEPT_IN_MINIATURE = (
    *("dataset_name", "model", "fraction_evaluate", "held_out_share"),
    *("shuffle", "scale_by_shard", "momentum", "weight_decay"),
)


def fingerprint(experiment: Experiment, rehearsal: SemiAsyncResult | None) -> Fingerprint:
    """`rehearsal` is the whole run on the virtual clock, with a stand-in for training."""
    return {
        **of_code(experiment),
        "schedule": rehearsal and rehearsal.schedule_digest(),
        "miniature": numbers_of(experiment, rehearsal),
    }


def of_code(experiment: Experiment) -> Fingerprint:
    """The parts that need neither a rehearsal nor a training."""
    weights = list(map(as_rule(experiment.staleness_decay), range(12)))
    return {"code": _own_text(experiment), **_trials(experiment), "weights": _rounded(weights)}


def numbers_of(experiment: Experiment, rehearsal: SemiAsyncResult | None) -> list[float]:
    merged = rehearsal.arrays.to_numpy_ndarrays() if rehearsal else []
    norms = [np.linalg.norm(array + shift) for array in merged for shift in (0, 1)]
    return miniature_of(experiment) + _rounded(norms)


def what_changed(
    experiment: Experiment, provenance: dict[str, Any], current: Fingerprint, data: Data | None
) -> str | None:
    """Why a run is outdated, if it is. With no data at hand, its recorded data stands."""
    if not (stored := provenance.get("fingerprint")):
        return "nothing shows what made it"
    if "code" not in stored and (reason := changed_since_0_4(experiment)):
        return reason
    known = current | stored  # an earlier format has fewer parts
    if known["code"] != current["code"]:
        return "your code has changed"
    if known.get("schedule") != current.get("schedule"):
        return "the schedule has changed"
    if data and data.about["fingerprint"] != provenance["data"]["fingerprint"]:
        return "it was trained on another copy of the data"
    parameters = strategy_parameters(experiment)
    for name, then in provenance.get("parameters", {}).items():
        if parameters.get(name, then) != then:
            return f"the strategy's {name} has changed"
    if not (
        known["times"] == current["times"]
        and _are_close(known["models"], current["models"], _TOLERANCE_OF_TRIALS)
        and _are_close(known["weights"], current["weights"], _TOLERANCE_OF_TRIALS)
    ):
        return "the strategy now acts otherwise"
    numbers = current.keys() & {"miniature", "training"}
    if not all(_are_close(known[name], current[name], _TOLERANCE) for name in numbers):
        return "training now gives other numbers"
    return None


def _are_close(then: list[float], now: list[float], tolerance: float) -> bool:
    return then == now or (len(then) == len(now) and np.allclose(then, now, tolerance, atol=0))


def _own_text(experiment: Experiment) -> dict[str, str]:
    """What it builds counts too, as that may come from a file or the environment."""
    found = {"app": Project(Path(experiment.app)).digest()} if experiment.app else {}
    if fleet := experiment.users_fleet():
        found["fleet"] = digest(fleet.given)
    if is_users(kind := experiment.strategy):
        found["strategy"] = digest(kind)
        with Snapshot(kind), seeded(experiment.seed):
            strategy = build_strategy(Work(experiment))
            getattr(strategy, "reset", dict)()
            found["strategy as built"] = shallow_digest(_set_by(kind, strategy))
    if experiment.train and experiment.model in experiment.own_code:
        from safl.learning.training import model_of

        found["model"] = digest(maker := experiment.resolved(experiment.model))
        with Snapshot(maker):
            found["model as built"] = digest(model_of(experiment))
    for name in ("local_training", "transform") if experiment.train else ():
        if code := getattr(experiment, name):
            found[name] = digest(experiment.resolved(code))
    return found


def _set_by(kind: type, strategy: object) -> dict[str, Any]:
    """The attributes that the user's own methods assign."""
    reach = Reach(kind, deep=False)
    functions = (v for v, _ in reach if isinstance(v, FunctionType) and reach.is_own(v))
    names = {name for each in functions for name in global_names(each.__code__, "STORE_ATTR")}
    return {name: value for name, value in sorted(vars(strategy).items()) if name in names}


def _trials(experiment: Experiment) -> dict[str, Any]:
    """A user's strategy has those of the built-in one that it extends."""
    kind, given = experiment.strategy, strategy_keywords(experiment)
    if is_users(kind):
        known = set(map(built_in, STRATEGIES))
        plainest = FedBuff if issubclass(kind, UpdateRule) else FedSaSync
        kind = next((parent for parent in kind.__mro__ if parent in known), plainest)
    modes = kind.keywords().keys() & given.keys() & {"memory", "synchronous"}
    return behaviour(kind, **{name: given[name] for name in sorted(modes)})


def miniature_of(experiment: Experiment) -> list[float]:
    if not experiment.train or experiment.app:
        return []
    # The settings' values are in the store's key. The miniature need only take the same paths.
    miniature = Experiment(
        **{name: getattr(experiment, name) for name in _KEPT_IN_MINIATURE},
        data_distribution=experiment.data_distribution.replace("gaussian", "iid"),
        local_epochs=min(experiment.local_epochs, 2),
        local_steps=experiment.local_steps and 3,
        proximal_mu=1.0 if experiment.proximal_mu else 0.0,
        staleness_decay="constant" if experiment.staleness_decay == "constant" else "polynomial",
        num_clients=3,
        number_slow=1,
        semiasync_deg=2,
        num_server_rounds=3,
        batch_size=6,
        learning_rate=0.02 if _takes_the_usual_rate(experiment) else experiment.learning_rate,
    )
    # A user's model may be edited between two sweeps of one session.
    return _outcome(miniature) if miniature.own_code else _remembered_outcome(miniature)


def _takes_the_usual_rate(experiment: Experiment) -> bool:
    """Another model or other data could diverge at it, and then nothing would be trained."""
    name = experiment.dataset_name
    return experiment.model is None and name in DATASETS and DATASETS[name].model == "cnn"


def _outcome(miniature: Experiment) -> list[float]:
    """Each round's loss and accuracy, and how far each array moved."""
    result = play_virtually(Work(miniature, few_rows(miniature.dataset_name)))
    pairs = zip(result.arrays.values(), first_model(miniature).values(), strict=True)
    with np.errstate(invalid="ignore"):  # a mask may be infinite
        moves = [np.linalg.norm(after.numpy() * 1.0 - before.numpy()) for after, before in pairs]
    return _rounded([*result.rounds.loss, *result.rounds.accuracy, *moves])


_remembered_outcome = cache(_outcome)


def _rounded(values: list[Any]) -> list[float]:
    return [float(f"{value:.6g}") for value in np.nan_to_num(values)]
