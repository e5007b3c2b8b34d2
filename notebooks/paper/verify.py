"""Retrains one stored run of the paper profile and compares it, so that the store needs no trust.

Times must be the same. Rounding differs between processors and grows as a model trains, so what is
learnt need only be close.
"""

import random
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from safl.studies.profiles import PROFILES, recipe_for

from safl.errors import SaflError, unknown
from safl.experiments.experiment import Experiment
from safl.learning.data import load_data
from safl.runs.dispatch import examples_of_work
from safl.runs.runner import run
from safl.store.outcome_file import Outcome
from safl.store.record import Run
from safl.store.store import Store

STUDIES = (
    *("preprint", "non_iid", "fedprox", "scale", "heterogeneity"),
    *("leaderboard", "headline", "safa_training", "safa_lag"),
)
_MOST_EXAMPLES = 5_000_000  # a few minutes on two cores
# Of the mean gap along a curve: in accuracy, and in loss as a share of the stored one's mean.
_ACCURACY_GAP, _LOSS_GAP = 0.03, 0.2
# In an outcome. All else follows from the times.
_LEARNT = {"accuracies": "accuracy", "losses": "loss"}
_LEARNT |= {"best_accuracy": "best accuracy", "best_loss": "best loss"}
_UNSTEADY = ("worst_class_accuracy", "is_lossy")  # they vary with rounding, and with the copy


@dataclass(frozen=True)
class Comparison:
    origin: dict[str, Any]  # of the stored run
    same_data: bool
    same_times: bool
    curves: pd.DataFrame  # `stored` and `retrained`, indexed by metric

    @property
    def gaps(self) -> pd.Series:
        return (self.curves["stored"] - self.curves["retrained"]).abs().groupby(level=0).mean()

    @property
    def limits(self) -> pd.Series:
        means = self.curves["stored"].groupby(level=0).mean()
        return (_LOSS_GAP * means).where(means.index.str.endswith("loss"), _ACCURACY_GAP)

    @property
    def agrees(self) -> bool:
        is_whole = not self.curves.isna().any(axis=None)
        return self.same_times and is_whole and bool((self.gaps <= self.limits).all())

    def __str__(self) -> str:
        lines = [f"Stored by: {self.origin['hardware']}; torch {self.origin['versions']['torch']}."]
        lines += ["Your copy of the data is another one; see docs/data.md."] * (not self.same_data)
        lines += [f"Times and counts: {'the same' if self.same_times else 'different'}."]
        lines += [
            f"{metric.capitalize()}: ends at {curve['stored'].iloc[-1]:.4g} in the store and "
            f"{curve['retrained'].iloc[-1]:.4g} here; the mean gap is {self.gaps[metric]:.2g}, "
            f"and the limit {self.limits[metric]:.2g}."
            for metric, curve in self.curves.groupby(level=0)
        ]
        return "\n".join(lines)


def choose(store: Store, studies: list[str], draw: int) -> tuple[str, Experiment, Any]:
    """A random study, one of its cheap stored runs, and a function that compares that."""
    for name in set(studies) - {*STUDIES}:
        raise unknown("study", name, STUDIES)
    rng, designs = random.Random(draw), PROFILES["paper"]()
    for name in rng.sample(studies or STUDIES, len(studies or STUDIES)):
        design, recipe = designs[name], recipe_for(designs[name])
        cells = design.cells() if recipe else design.experiments()
        for cell in rng.sample(cells, len(cells)):
            experiment = cell.experiment if recipe else cell
            if examples_of_work(experiment) > _MOST_EXAMPLES:
                continue
            if recipe and (stored := recipe.stored(cell, store)):
                return name, experiment, partial(_outcome, stored, recipe.play, cell)
            if not recipe and store.folder(experiment).is_dir():
                return name, experiment, partial(_whole, Run.load(store.folder(experiment)), cell)
    raise SaflError(f"{store.root} has no such run. Use a clone of safl, or give --store.")


def _whole(stored: Run, experiment: Experiment) -> Comparison:
    again = run(experiment.as_recorded())
    curves = (
        {name: each.rounds[name].dropna() for name in ("accuracy", "loss")}
        for each in (stored, again)
    )
    same_times = stored.schedule_digest() == again.schedule_digest()
    return _compared(experiment, stored.provenance, same_times, *curves)


def _outcome(outcome: Outcome, play: Any, cell: Any) -> Comparison:
    stored, origin, again = outcome.kept, outcome.provenance, play(cell)
    same_times = all(stored.get(key) == again[key] for key in again.keys() - {*_LEARNT, *_UNSTEADY})
    curves = (
        {name: np.atleast_1d(each[key]) for key, name in _LEARNT.items() if key in each}
        for each in (stored, again)
    )
    return _compared(cell.experiment, origin, same_times, *curves)


def _compared(
    experiment: Experiment, origin: dict[str, Any], same_times: bool, *curves: dict[str, Any]
) -> Comparison:
    stored, retrained = (
        pd.concat({name: pd.Series(values, dtype=float) for name, values in each.items()})
        for each in curves
    )
    same_data = load_data(experiment.dataset_name).about == origin["data"]
    table = pd.DataFrame({"stored": stored, "retrained": retrained})
    return Comparison(origin, same_data, same_times, table)
