"""The two tables that every run yields. docs/results.md explains their columns."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from flwr.serverapp.strategy import Result

from safl.files import atomic_file

Row = dict[str, float]  # of `rounds`

TABLE_FILES = ("rounds.csv", "updates.csv")

ROUND_COLUMNS = {
    "round": "int64",
    "time": "float64",
    "updates": "int64",
    "loss": "float64",
    "accuracy": "float64",
    "evaluated_clients": "int64",
    "train_loss": "float64",
    "step_size": "float64",
    "wait_seconds": "float64",
    "server_seconds": "float64",
    # These three describe the machine, so they are empty on the virtual clock.
    "polls": "float64",
    "pull_seconds": "float64",
    "cpu_seconds": "float64",
}
LEARNING_COLUMNS = ["loss", "accuracy", "evaluated_clients", "train_loss", "step_size"]
_SINCE_FORMAT_5 = ("train_loss", "step_size")

UPDATE_COLUMNS = {
    "client": "int64",
    "sent_round": "int64",
    "sent_at": "float64",
    "earliest_at": "float64",
    "arrived_at": "float64",
    "duration": "float64",
    "aggregated_round": "float64",
    "staleness": "float64",
    "staleness_weight": "float64",
    "examples": "float64",
    "outcome": "str",
    "ray_node": "str",
}

_SECONDS = ["time", "wait_seconds", "server_seconds", "pull_seconds", "cpu_seconds"]
_SECONDS += ["sent_at", "earliest_at", "arrived_at", "duration"]


def tidy(table: pd.DataFrame | Mapping[str, Any], columns: dict[str, str]) -> pd.DataFrame:
    """`table` with exactly these columns and types, and times to the microsecond."""
    missing = [None] * max((len(table[name]) for name in table), default=0)
    typed = {}
    for name, kind in columns.items():
        values = table.get(name, missing)
        typed[name] = pd.array(values, kind) if kind == "str" else np.array(values, kind)
    return pd.DataFrame(typed | {n: typed[n].round(6) for n in _SECONDS if n in typed}, copy=False)


def read_csv(path: Path, columns: dict[str, str]) -> pd.DataFrame:
    table = pd.read_csv(path, dtype=columns)
    if missing := columns.keys() - {*table, *_SINCE_FORMAT_5}:
        raise ValueError(f"{path.name} has no column {min(missing)!r}")
    return tidy(table, columns)


def _shortest(value: float) -> str:
    """Exact, and without the ".0" on counts that are floats only because some are missing."""
    return repr(float(value)).removesuffix(".0")


def _digest(table: pd.DataFrame) -> str:
    text = table.to_csv(index=False, float_format="%.6f", lineterminator="\n")
    return hashlib.sha256(text.encode()).hexdigest()[:12]


_NO_ROUNDS, _NO_UPDATES = (tidy({}, each) for each in (ROUND_COLUMNS, UPDATE_COLUMNS))


@dataclass(kw_only=True, repr=False, eq=False)
class Tables:
    rounds: pd.DataFrame = field(default_factory=_NO_ROUNDS.copy)
    updates: pd.DataFrame = field(default_factory=_NO_UPDATES.copy)
    stop_reason: str = "completed"

    def write_csv(self, folder: Path) -> None:
        for name, table in zip(TABLE_FILES, (self.rounds, self.updates), strict=True):
            with atomic_file(folder / name) as file:
                table.to_csv(file, index=False, float_format=_shortest)

    def schedule_digest(self) -> str:
        """Changes with any time, order or weight of the updates."""
        columns = ["client", "sent_round", "sent_at", "arrived_at", "duration", "aggregated_round"]
        columns += ["staleness", "staleness_weight", "examples", "outcome"]
        return _digest(self.updates[columns]) + _digest(self.rounds[["time", "updates"]])

    def order_digest(self) -> str:
        """Changes only with what training depends on: whose update, from which model, used when."""
        used = self.updates.query("outcome == 'aggregated'")
        columns = ["client", "sent_round", "aggregated_round", "staleness_weight"]
        return _digest(used[columns]) + _digest(self.rounds[["round"]])

    def __repr__(self) -> str:
        return f"<{len(self.rounds)} rounds, {len(self.updates)} tasks, {self.stop_reason}>"


@dataclass(repr=False, eq=False)
class SemiAsyncResult(Tables, Result):
    """Flower's Result, with the two tables and the reason why the run ended."""
