"""Tells whether a stored run is still what today's code and data would give.

Code is judged by behaviour, so a refactor costs no retraining: the full-size schedule must be
the same exactly, and a miniature training within a tolerance, as floats differ by processor.
"""

import hashlib
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from safl.experiment import Experiment
from safl.learning.catalog import DATASETS
from safl.learning.data import Data, Examples, Splits, load_data
from safl.runs.assembly import Work, build_strategy, first_model, play_virtually
from safl.server.tables import SemiAsyncResult, Tables
from safl.strategies.levelled import Levelled

_TOLERANCE = 1e-3
_MINIATURE_ROWS = 60
_KEPT_IN_MINIATURE = (
    *("dataset_name", "model", "fraction_evaluate", "held_out_share"),
    *("shuffle", "scale_by_shard", "momentum", "weight_decay"),
)


def schedule_digest(tables: Tables) -> str:
    """Changes with any time, order or weight of a run's updates."""
    columns = ["client", "sent_round", "sent_at", "arrived_at", "duration", "aggregated_round"]
    columns += ["staleness", "staleness_weight", "examples", "outcome"]
    return _digest(tables.updates[columns]) + _digest(tables.rounds[["time", "updates"]])


def order_digest(tables: Tables) -> str:
    """Changes only with what training depends on: whose update, from which model, used when."""
    used = tables.updates.query("outcome == 'aggregated'")
    columns = ["client", "sent_round", "aggregated_round", "staleness_weight"]
    return _digest(used[columns]) + _digest(tables.rounds[["round"]])


def fingerprint(experiment: Experiment, rehearsal: SemiAsyncResult | None) -> dict[str, Any]:
    """`rehearsal` is the whole run on the virtual clock, with a stand-in for training."""
    merged = rehearsal.arrays.to_numpy_ndarrays() if rehearsal else []
    norms = [np.linalg.norm(array + shift) for array in merged for shift in (0, 1)]
    found = {
        "schedule": rehearsal and schedule_digest(rehearsal),
        "miniature": miniature_of(experiment) + _rounded(norms),
    }
    # A short rehearsal has no direction that is weak enough to show how far it would be raised.
    if merged and isinstance(rule := build_strategy(Work(experiment)), Levelled):
        return found | {"boost": [rule.most_boost, rule.fading]}
    return found


def are_close(then: list[float], now: list[float]) -> bool:
    return len(then) == len(now) and np.allclose(then, now, rtol=_TOLERANCE, atol=0)


def what_changed(
    provenance: dict[str, Any], current: dict[str, Any], data: Data | None
) -> str | None:
    """Why a run is outdated, if it is. With no data at hand, its recorded data stands."""
    stored = provenance.get("fingerprint")
    if not stored or stored["schedule"] != current["schedule"]:
        return "the schedule has changed"
    if data and data.about["fingerprint"] != provenance["data"]["fingerprint"]:
        return "it was trained on another copy of the data"
    is_alike = stored.get("boost") == current.get("boost")
    if not (is_alike and are_close(stored["miniature"], current["miniature"])):
        return "training now gives other numbers"
    return None


def _digest(table: pd.DataFrame) -> str:
    text = table.to_csv(index=False, float_format="%.6f", lineterminator="\n")
    return hashlib.sha256(text.encode()).hexdigest()[:12]


def miniature_of(experiment: Experiment) -> list[float]:
    if not experiment.train:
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
    with few_rows(miniature) as data:
        result = play_virtually(Work(miniature, data))
    pairs = zip(result.arrays.values(), first_model(miniature).values(), strict=True)
    moves = [np.linalg.norm(after.numpy() - before.numpy()) for after, before in pairs]
    return _rounded([*result.rounds.loss, *result.rounds.accuracy, *moves])


_remembered_outcome = cache(_outcome)


@contextmanager
def few_rows(experiment: Experiment) -> Iterator[Data]:
    examples = _few_examples(experiment)
    with tempfile.TemporaryDirectory() as scratch:
        yield Data.write(Path(scratch, "data"), Splits(examples, examples))


def _few_examples(miniature: Experiment) -> Examples:
    """Synthetic ones for a built-in data set, whose stored runs must open without it."""
    spec, rng = miniature.dataset, np.random.default_rng(0)
    if miniature.dataset_name not in DATASETS:
        inputs, labels = load_data(miniature.dataset_name).train
        rows = rng.integers(len(labels), size=_MINIATURE_ROWS)
        return Examples(inputs[rows], labels[rows])
    # Skewed, so that there is a lesson.
    labels = np.minimum(rng.integers(10, size=_MINIATURE_ROWS), 3)
    inputs = rng.integers(256, size=(_MINIATURE_ROWS, *spec.row_shape), dtype=np.uint8)
    if spec.row_type != "uint8":
        inputs = inputs / np.float32(255)
    classes = len(spec.rows_per_class)
    return Examples(inputs, labels % classes if spec.has_classes else labels.astype(np.float32))


def _rounded(values: list[Any]) -> list[float]:
    return [float(f"{value:.6g}") for value in np.nan_to_num(values)]
