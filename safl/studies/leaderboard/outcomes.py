"""What is kept of a leaderboard run: its accuracy and its costs at each evaluation."""

from typing import Any

import numpy as np
import pandas as pd

from safl.analysis.metrics import spent_by
from safl.experiment import Experiment
from safl.learning.data import load_data, slug
from safl.own_code import short_name
from safl.runs.assembly import Work, play_apart, play_virtually
from safl.runs.fingerprint import is_users, miniature_of, numbers_of
from safl.runs.limits import expected_tasks
from safl.runs.outcome_file import Place
from safl.runs.record import as_run
from safl.studies.leaderboard.design import SCENARIOS, Cell
from safl.studies.outcomes import Kept, Recipe, to_six_digits

_EVERY_TROUBLE = {name: value for each in SCENARIOS.values() for name, value in each.items()}


def play_cell(cell: Cell) -> Kept:
    data = load_data(cell.experiment.dataset_name)
    run = as_run(cell.experiment, data, play_apart(Work(cell.experiment, data)))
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
            "is_lossy": data.about["lossy"],
        }
    )


def _place(cell: Cell) -> Place:
    experiment = cell.experiment
    code = [short_name(each) for each in (experiment.name, experiment.model) if each]
    name = "-".join(map(slug, [experiment.dataset_name, *code])).lower()
    return Place(f"leaderboard/{name}.jsonl", experiment.digest())


def _miniature(cell: Cell) -> list[float]:
    """The training step, and the strategy's rehearsal on a fleet with every trouble."""
    same = {name: getattr(cell.experiment, name) for name in ("name", "model", "dataset_name")}
    if is_users(cell.experiment.strategy):  # it may need them
        same["strategy_options"] = cell.experiment.strategy_options
    fixed = {"fraction_evaluate": 0, "semiasync_deg": 8, "num_server_rounds": 8, "proximal_mu": 0}
    small = Experiment(**same, **_EVERY_TROUBLE, **fixed)
    rehearsal = play_virtually(Work(small))
    return [*numbers_of(small, rehearsal), *rehearsal.rounds["time"]]


def _labels(cell: Cell) -> dict[str, Any]:
    experiment = cell.experiment
    return {
        **{name: getattr(cell, name) for name in ("scenario", "contender", "family", "target")},
        "run_id": experiment.run_id,
        "max_seconds": experiment.max_seconds or np.nan,
        "data": experiment.dataset.title,
        "num_clients": experiment.num_clients,
    }


def _caption(table: pd.DataFrame) -> str:
    first, seeds = table.iloc[0], table["run_id"].nunique()
    data = first["data"] + " (lossy JPEG copy)" * bool(first["is_lossy"])
    sizes = f"{first['num_clients']} clients; target {first['target']:.0%}"
    return f"{data}; {sizes}; virtual clock; {seeds} seed{'s' * (seeds > 1)}"


def _training(cell: Cell) -> list[float]:
    return miniature_of(cell.experiment)


def _cost(cell: Cell) -> float:
    return expected_tasks(cell.experiment) * cell.experiment.examples_per_task


RECIPE = Recipe(play_cell, _place, _miniature, _training, _cost, _labels, _caption)
