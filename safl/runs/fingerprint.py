"""Tells whether a stored run is still what today's code and data would give.

Code is judged by behaviour, so a refactor costs no retraining: the full-size schedule must be
the same exactly, and a miniature training within a tolerance, as floats differ by processor.
"""

import hashlib
import tempfile
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from safl.experiment import Experiment
from safl.learning.data import Data, Examples
from safl.runs.assembly import Work, first_model, play_virtually
from safl.server.tables import Tables

_TOLERANCE = 1e-3
_MINIATURE_ROWS = 60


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


def fingerprint(experiment: Experiment, schedule: Tables | None) -> dict[str, Any]:
    return {
        "schedule": schedule and schedule_digest(schedule),
        "miniature": _miniature_of(experiment),
    }


def what_changed(
    provenance: dict[str, Any], current: dict[str, Any], data: Data | None
) -> str | None:
    """Why a run is outdated, if it is. With no data at hand, its recorded data stands."""
    stored = provenance.get("fingerprint")
    if stored is None or stored["schedule"] != current["schedule"]:
        return "the schedule has changed"
    if data and data.about["fingerprint"] != provenance["data"]["fingerprint"]:
        return "it was trained on another copy of the data"
    then, now = stored["miniature"], current["miniature"]
    if len(then) != len(now) or not np.allclose(then, now, rtol=_TOLERANCE, atol=0):
        return "training now gives other numbers"
    return None


def _digest(table: pd.DataFrame) -> str:
    text = table.to_csv(index=False, float_format="%.6f", lineterminator="\n")
    return hashlib.sha256(text.encode()).hexdigest()[:12]


def _miniature_of(experiment: Experiment) -> list[float]:
    if not experiment.train:
        return []
    # The settings' values are in the store's key. The miniature need only take the same paths.
    return _outcome(
        Experiment(
            dataset_name=experiment.dataset_name,
            data_distribution=experiment.data_distribution,
            local_epochs=min(experiment.local_epochs, 2),
            proximal_mu=1.0 if experiment.proximal_mu else 0.0,
            fraction_evaluate=experiment.fraction_evaluate,
            staleness_decay="constant"
            if experiment.staleness_decay == "constant"
            else "polynomial",
            num_clients=3,
            number_slow=1,
            semiasync_deg=2,
            num_server_rounds=3,
            batch_size=6,
            learning_rate=0.02,
        )
    )


@cache
def _outcome(miniature: Experiment) -> list[float]:
    """Each round's loss and accuracy, and how far each array moved, on synthetic images."""
    rng = np.random.default_rng(0)
    shape = (_MINIATURE_ROWS, *miniature.dataset.image_shape)
    labels = np.minimum(
        rng.integers(10, size=_MINIATURE_ROWS), 3
    )  # skewed, so that there is a lesson
    examples = Examples(rng.integers(256, size=shape, dtype=np.uint8), labels)
    with tempfile.TemporaryDirectory() as scratch:
        data = Data.write(Path(scratch, "data"), {"train": examples, "test": examples})
        result = play_virtually(Work(miniature, data))
    pairs = zip(result.arrays.values(), first_model(miniature).values(), strict=True)
    moves = [np.linalg.norm(after.numpy() - before.numpy()) for after, before in pairs]
    return [
        float(f"{value:.6g}") for value in [*result.rounds.loss, *result.rounds.accuracy, *moves]
    ]
