"""Studies of too many runs to keep whole. Only each run's metrics are stored.

A file holds the runs of one strategy: a line about the code and data, then a line for each run.
"""

import json
import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from joblib import cpu_count

from safl.errors import SaflError
from safl.experiment import Experiment
from safl.learning.data import Data, load_data
from safl.processes import spread
from safl.runs.dispatch import Compute
from safl.runs.fingerprint import are_close
from safl.runs.progress import progress
from safl.runs.record import NewerFormatError, environment, provenance
from safl.runs.store import Store
from safl.studies.evidence import Evidence

FORMAT_VERSION = 1

Cell = Any  # a study's description of one run, with an `experiment`
Outcome = dict[str, Any]


@dataclass(frozen=True)
class Recipe:
    """How a study plays and files its cells."""

    play: Callable[[Cell], Outcome]
    key: Callable[[Cell], str]  # cells with the same key are played once
    path: Callable[[Cell], str]  # within the store
    miniature: Callable[[Cell], list[float]]  # the same for all cells of a file
    cost: Callable[[Cell], float]
    labels: Callable[[Cell], dict[str, Any]]
    caption: Callable[[pd.DataFrame], str]

    def collect(
        self, designs: list[Any], store: Store, play: bool = True, on: Compute | None = None
    ) -> list[Evidence]:
        """A table for each design, with a row for each cell. Without `play`, of stored ones."""
        wanted = [[(self.key(cell), cell) for cell in design.cells()] for design in designs]
        distinct = {key: cell for cells in wanted for key, cell in cells}
        by_path = {self.path(cell): cell for cell in distinct.values()}
        files = {path: _File(self, store, cell) for path, cell in by_path.items()}

        def look_up(loaded: dict[str, Data]) -> tuple[dict[str, Outcome], dict[str, Cell]]:
            known = {key: row for file in files.values() for key, row in file.read(loaded).items()}
            return known, {key: cell for key, cell in distinct.items() if key not in known}

        known, missing = look_up({})
        names = {cell.experiment.dataset_name for cell in missing.values() if cell.experiment.train}
        if play and names:  # new runs must be on the same copy of the data as the stored ones
            known, missing = look_up({name: load_data(name) for name in names})
        if play and missing:
            known |= self._play_all(missing, files, on or Compute())
        rows = [[self.labels(c) | known[k] for k, c in cells if k in known] for cells in wanted]
        return [Evidence(pd.DataFrame(each), self.caption) for each in rows]

    def stored(self, cell: Cell, store: Store) -> tuple[Outcome, dict[str, Any]] | None:
        """The cell's outcome and its provenance, whether or not it is current."""
        about, *rows = _json_lines(store.root / self.path(cell)) or [{}]
        row = {row["key"]: row for row in rows}.get(self.key(cell))
        return (row, about | row.get("origin", {})) if row else None

    def _play_all(
        self, missing: dict[str, Cell], files: dict[str, "_File"], compute: Compute
    ) -> dict[str, Outcome]:
        # Seed by seed, so that a stopped study has whole seeds.
        keys = sorted(missing, key=lambda k: (missing[k].experiment.run_id, -self.cost(missing[k])))
        cells = [
            missing[k]._replace(experiment=compute.placed(missing[k].experiment)) for k in keys
        ]
        found = {}
        costs = [math.ceil(self.cost(cell)) for cell in cells]  # whole, so that they sum exactly
        with progress(f"Playing {len(cells)} runs", sum(costs), delay=2) as bar:
            for index, outcome in spread(self.play, cells, compute.workers or cpu_count()):
                found[keys[index]] = outcome
                files[self.path(cells[index])].append(keys[index], outcome, cells[index].experiment)
                bar.update(costs[index])
        return found


def to_six_digits(outcome: Outcome) -> Outcome:
    def short(value: Any) -> Any:
        return list(map(short, value)) if isinstance(value, list) else float(f"{value:.6g}")

    return {name: short(value) for name, value in outcome.items()}


class _File:
    def __init__(self, recipe: Recipe, store: Store, cell: Cell) -> None:
        self._recipe, self._store, self._cell = recipe, store, cell
        self._path = store.root / recipe.path(cell)
        self._about: dict[str, Any] = {}  # the first line, once it is known to be current

    def read(self, loaded: dict[str, Data]) -> dict[str, Outcome]:
        """The stored outcomes, if today's code and data would give them."""
        self._about = {}
        if not (lines := _json_lines(self._path)):
            return {}
        about, *rows = lines
        if about["finished_at"] < self._store.fresh_since:
            return {}
        experiment = self._cell.experiment
        data = loaded.get(experiment.dataset_name) or self._store.data_to_check(experiment)
        if experiment.train and data and data.about != about["data"]:
            return self._outdated("it was trained on another copy of the data")
        if not are_close(about["miniature"], self._miniature):
            return self._outdated("the protocol now gives other numbers")
        self._about = about
        for row in rows:
            row.pop("origin", None)
        return {row.pop("key"): row for row in rows}

    def append(self, key: str, outcome: Outcome, played: Experiment) -> None:
        if not self._about:
            data = load_data(played.dataset_name) if played.train else None
            self._about = provenance(played, data) | {"miniature": self._miniature}
            del self._about["seed"]
            self._path.parent.mkdir(parents=True, exist_ok=True)
            self._path.write_text(json.dumps({"format": FORMAT_VERSION, **self._about}))
        row: Outcome = {"key": key, **outcome}
        origin = environment(played.device)
        if any(self._about[name] != value for name, value in origin.items()):
            row["origin"] = origin
        with self._path.open("a") as file:  # a line that a kill has cut short spoils no other
            file.write("\n" + json.dumps(row, separators=(",", ":")))

    @cached_property
    def _miniature(self) -> list[float]:
        return np.nan_to_num(self._recipe.miniature(self._cell)).tolist()

    def _outdated(self, reason: str) -> dict[str, Outcome]:
        self._store.refuse_if_precious(self._path, reason)
        return {}


def _json_lines(path: Path) -> list[dict[str, Any]]:
    lines = []
    for line in path.read_text().splitlines() if path.exists() else ():
        with suppress(json.JSONDecodeError):
            lines.append(json.loads(line))
    if lines and "format" not in lines[0]:
        raise SaflError(f"{path} is not a file of outcomes. Delete it.")
    if lines and (found := lines[0]["format"]) > FORMAT_VERSION:
        raise NewerFormatError(f"{path} has format {found}. Upgrade safl.")
    return lines
