"""Retrains one stored run of the paper profile and compares it, so that the store needs no trust.

Times must be the same. Rounding differs between processors and grows as a model trains, so what is
learnt need only be close.
"""

import argparse
import json
import random
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

import safl
from paper import leaderboard, safa
from paper.options import Options
from safl import Experiment, Run
from safl.errors import SaflError, unknown
from safl.experiments.cost import run_size
from safl.learning.catalog import CIFAR10
from safl.learning.data import load_data
from safl.runs.outcomes import Keeper
from safl.store import outcome_file
from safl.store.outcome_file import Outcome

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


class Record(NamedTuple):
    study: str
    settings: dict[str, Any]
    compare: Callable[[Experiment], Comparison]


def command(parsed: argparse.Namespace) -> None:
    draw = parsed.draw or random.randint(1, 999_999)
    store = safl.Store(Options(store=parsed.store).store_folder("paper"))
    studies = [word.lower().replace("-", "_") for word in parsed.words]
    record, experiment = choose(store.root, studies, draw)
    name = store.folder(experiment).name
    print(f"Draw {draw}: retraining {name}, of {record.study}.", flush=True)
    print(comparison := record.compare(experiment))
    if not comparison.agrees:
        raise SaflError("The retrained run does not agree with the stored one.")
    print("They agree.")


def choose(root: Path, studies: list[str], draw: int) -> tuple[Record, Experiment]:
    """A random study, and one of its cheap stored runs."""
    for name in set(studies) - {*STUDIES}:
        raise unknown("study", name, STUDIES)
    rng, records = random.Random(draw), [*_whole_runs(root), *_outcomes(root)]
    for name in rng.sample(studies or STUDIES, len(studies or STUDIES)):
        among = [each for each in records if each.study == name and each.settings["train"]]
        for record in rng.sample(among, len(among)):
            experiment = Experiment.from_settings(record.settings)
            # A record may name code to import, and a store is not trusted that far.
            if not experiment.own_code and run_size(experiment) <= _MOST_EXAMPLES:
                return record, experiment
    raise SaflError(f"{root} has no such run. Use a clone of safl, or give --store.")


def _whole_runs(root: Path) -> Iterator[Record]:
    for file in sorted(root.glob("[!.]*/config.json")):
        try:
            settings = json.loads(file.read_bytes())
            if settings["runtime"] == "virtual":
                yield Record(_study_of(settings), settings, partial(_whole, file.parent))
        except (ValueError, KeyError, TypeError) as error:
            raise SaflError(f"{file} is damaged: {error}") from None


def _study_of(settings: dict[str, Any]) -> str:
    """The article's grid counts as non_iid, which includes it."""
    by_name = {"AFL-Sim": "heterogeneity", "FedProxSaSync": "fedprox"}
    by_size = {10: "preprint", 100: "scale"}
    return by_name.get(settings["name"]) or by_size.get(settings["num-clients"], "non_iid")


def _outcomes(root: Path) -> Iterator[Record]:
    for file in [*sorted(root.glob("leaderboard/*.jsonl")), *sorted(root.glob("safa/*.jsonl"))]:
        for outcome in outcome_file.read(file).values():
            if not (settings := outcome.settings):  # it is damaged, or of format 1
                continue
            if file.parent.name == "leaderboard":
                keeper = leaderboard.CURVES
                study = "headline" if settings["dataset-name"] == CIFAR10 else "leaderboard"
            else:
                keeper = safa.AS_THE_AUTHORS if safa.AUTHORS in file.name else safa.ON_THE_LOOP
                is_usual = settings["lag-tolerance"] in (None, safa.LAG_TOLERANCE)
                study = "safa_training" if is_usual else "safa_lag"
            yield Record(study, settings, partial(_outcome, outcome, keeper))


def _whole(folder: Path, experiment: Experiment) -> Comparison:
    stored, again = Run.load(folder), safl.run(experiment)
    curves = (
        {name: each.rounds[name].dropna() for name in ("accuracy", "loss")}
        for each in (stored, again)
    )
    same_times = stored.schedule_digest() == again.schedule_digest()
    return _compared(experiment, stored.provenance, same_times, *curves)


def _outcome(outcome: Outcome, keeper: Keeper, experiment: Experiment) -> Comparison:
    stored, again = outcome.kept, keeper.play(experiment, load_data(experiment.dataset_name))
    same_times = all(stored.get(key) == again[key] for key in again.keys() - {*_LEARNT, *_UNSTEADY})
    curves = (
        {name: np.atleast_1d(each[key]) for key, name in _LEARNT.items() if key in each}
        for each in (stored, again)
    )
    return _compared(experiment, outcome.provenance, same_times, *curves)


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
