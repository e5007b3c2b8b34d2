"""Studies of too many runs to keep whole. Each says what the store is to keep of a run."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from joblib import cpu_count

from safl.learning.data import Data, load_data
from safl.processes import spread
from safl.runs.dispatch import Compute, check_device, workers_for
from safl.runs.jobs import distinct
from safl.runs.progress import progress
from safl.store import outcome_file
from safl.store.fingerprint import Fingerprint, of_code
from safl.store.outcome_file import Outcome, Place
from safl.store.record import provenance
from safl.store.store import Store
from safl.studies.evidence import Evidence

Cell = Any  # a study's description of one run, with an `experiment`
Kept = dict[str, Any]


@dataclass(frozen=True)
class Recipe:
    """How a study plays and files its cells."""

    play: Callable[[Cell], Kept]
    place: Callable[[Cell], Place]  # cells with the same one are played once
    # Small stand-ins for the run, by which the study's own code and the training are judged.
    miniature: Callable[[Cell], list[float]]  # the same for all cells of a file
    training: Callable[[Cell], list[float]]
    cost: Callable[[Cell], float]
    labels: Callable[[Cell], dict[str, Any]]
    caption: Callable[[pd.DataFrame], str]

    def collect(
        self, designs: list[Any], store: Store, play: bool = True, on: Compute | None = None
    ) -> list[Evidence]:
        """A table for each design, with a row for each cell. Without `play`, of stored ones."""
        wanted = [[(self.place(cell), cell) for cell in design.cells()] for design in designs]
        cells = {place: cell for each in wanted for place, cell in each}
        distinct(
            [cell.experiment for each in wanted for _, cell in each if cell.experiment.own_code]
        )
        prints = self._fingerprints(cells)

        def look_up(loaded: dict[str, Data]) -> tuple[dict[Place, Kept], dict[Place, Cell]]:
            known = {}
            for place, cell in cells.items():
                data = loaded.get(cell.experiment.dataset_name) if cell.experiment.train else None
                if outcome := store.find_outcome(place, cell.experiment, prints[place], data):
                    known[place] = outcome.kept
            return known, {place: cell for place, cell in cells.items() if place not in known}

        known, missing = look_up({})
        names = {cell.experiment.dataset_name for cell in missing.values() if cell.experiment.train}
        if play and names:  # new runs must be on the same copy of the data as the stored ones
            known, missing = look_up({name: load_data(name) for name in names})
        if play and missing:
            known |= self._play_all(missing, prints, store, on or Compute())
        rows = [[self.labels(c) | known[p] for p, c in each if p in known] for each in wanted]
        return [Evidence(pd.DataFrame(each), self.caption) for each in rows]

    def stored(self, cell: Cell, store: Store) -> Outcome | None:
        """Whether or not it is current."""
        file, key = self.place(cell)
        found = outcome_file.read(store.root / file).get(key)
        return found if found and found.kept else None

    def _fingerprints(self, cells: dict[Place, Cell]) -> dict[Place, Fingerprint]:
        one_of_each = {place.file: cell for place, cell in cells.items()}
        miniatures = {f: np.nan_to_num(self.miniature(c)).tolist() for f, c in one_of_each.items()}
        return {
            place: of_code(cell.experiment)
            | {"miniature": miniatures[place.file], "training": self.training(cell)}
            for place, cell in cells.items()
        }

    def _play_all(
        self,
        missing: dict[Place, Cell],
        prints: dict[Place, Fingerprint],
        store: Store,
        compute: Compute,
    ) -> dict[Place, Kept]:
        # Seed by seed, so that a stopped study has whole seeds.
        places = sorted(
            missing, key=lambda p: (missing[p].experiment.run_id, -self.cost(missing[p]))
        )
        played = [compute.placed(missing[place].experiment) for place in places]
        cells = [missing[p]._replace(experiment=e) for p, e in zip(places, played, strict=True)]
        for device in {each.device for each in played if each.train}:
            check_device(device)
        found = {}
        costs = [math.ceil(self.cost(cell)) for cell in cells]  # whole, so that they sum exactly
        with (
            workers_for(played, compute.workers) as workers,
            progress(f"Playing {len(cells)} runs", sum(costs), delay=2) as bar,
        ):
            for index, kept in spread(self.play, cells, workers or cpu_count()):
                place, each = places[index], played[index]
                data = load_data(each.dataset_name) if each.train else None
                origin = provenance(each, data) | {"fingerprint": prints[place]}
                store.save_outcome(
                    place, Outcome(kept, missing[place].experiment.settings(), origin)
                )
                found[place] = kept
                bar.update(costs[index])
        return found


def to_six_digits(kept: Kept) -> Kept:
    def short(value: Any) -> Any:
        return list(map(short, value)) if isinstance(value, list) else float(f"{value:.6g}")

    return {name: short(value) for name, value in kept.items()}
