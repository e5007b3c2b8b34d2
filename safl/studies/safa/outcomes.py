"""What is kept of a SAFA run. A file holds one task, accounting and protocol."""

import hashlib
from typing import Any

import numpy as np
import pandas as pd

from safl.analysis.metrics import thrift
from safl.experiment import Experiment
from safl.learning.catalog import defaults_of
from safl.learning.data import Data, load_data, slug
from safl.runs.assembly import Work, play_virtually
from safl.runs.fingerprint import miniature_of
from safl.runs.outcome_file import Place
from safl.runs.record import as_run
from safl.studies.outcomes import Kept, Recipe, to_six_digits
from safl.studies.safa.authors import play_as_the_authors
from safl.studies.safa.design import AUTHORS, SECONDS_PER_COPY, Cell, SafaDesign


def play_cell(cell: Cell) -> Kept:
    experiment = cell.experiment
    data = load_data(experiment.dataset_name) if experiment.train else None
    play = play_as_the_authors if cell.accounting == AUTHORS else _play_on_the_loop
    return to_six_digits(play(experiment, data))


def _play_on_the_loop(experiment: Any, data: Data | None) -> Kept:
    run = as_run(experiment, data, play_virtually(Work(experiment, data)))
    metrics: Kept = thrift(run)
    # The virtual clock does not charge the server for sending, so that time is added here.
    distribution = SECONDS_PER_COPY * metrics["sync_ratio"] * experiment.num_clients
    length = run.rounds["time"].max() / len(run.rounds) + distribution
    metrics = {"round_seconds": length, "distribution_seconds": distribution, **metrics}
    if data is None:
        return metrics
    best = {"best_accuracy": run.rounds["accuracy"].max(), "best_loss": run.rounds["loss"].min()}
    return metrics | best | {"losses": run.rounds["loss"].tolist()}


def _cost(cell: Cell) -> float:
    experiment = cell.experiment
    share = 1 if experiment.name == "SAFA" else experiment.fraction_train
    tasks = share * experiment.num_clients * experiment.num_server_rounds
    return tasks * (20 if experiment.train else 0.01 if cell.accounting == AUTHORS else 1)


def _place(cell: Cell) -> Place:
    experiment = cell.experiment
    kind = "trained" if experiment.train else "timing"
    accounting = slug(cell.accounting.replace(", ", " "))
    file = f"safa/task{cell.task}-{kind}-{accounting}-{str(experiment.name).lower()}.jsonl"
    words = cell.accounting + experiment.digest()
    return Place(file, hashlib.sha256(words.encode()).hexdigest()[:12])


def _training(cell: Cell) -> list[float]:
    """It takes the paths of the run's own settings, such as momentum."""
    return miniature_of(_gentle(cell.task, cell.experiment))


def _gentle(task: int, experiment: Experiment) -> Experiment:
    """At Task 2's own rate, on raw pixels, a rounding error grows to a percent at once."""
    return experiment.replace(learning_rate=1e-6) if task == 2 and experiment.train else experiment


def _miniature(cell: Cell) -> list[float]:
    """A short run of this protocol on Task 1, and this task's training step."""
    task, accounting, experiment = cell
    small = SafaDesign(
        {1: 1}, [0.5], [0.3], [2], [str(experiment.name)], [accounting], experiment.train
    )
    (short,) = small.adjusted(rounds=12, settings={"local_epochs": 1}).cells()
    usual = SafaDesign({task: 1}, [0], [1], train=experiment.train).cells()[0].experiment
    return [*np.hstack(list(play_cell(short).values())), *miniature_of(_gentle(task, usual))]


def _labels(cell: Cell) -> dict[str, Any]:
    task, accounting, experiment = cell
    return {
        "task": task,
        "accounting": accounting,
        "protocol": experiment.name,
        "crash_prob": experiment.crash_prob,
        "fraction": experiment.fraction_train,
        "lag_tolerance": experiment.lag_tolerance,
        "run_id": experiment.run_id,
        "data": defaults_of(experiment.dataset_name).title,
        "trained": experiment.train,
        "num_clients": experiment.num_clients,
        "rounds": experiment.num_server_rounds,
    }


def _caption(table: pd.DataFrame) -> str:
    def about(task: int, rows: pd.DataFrame) -> str:
        first, seeds = rows.iloc[0], rows["run_id"].nunique()
        data = first["data"] if first["trained"] else f"no training, sizes as for {first['data']}"
        sizes = f"{first['num_clients']} clients, {first['rounds']} rounds"
        return f"Task {task} ({data}, {sizes}, {seeds} seed{'s' * (seeds > 1)})"

    return "; ".join([*(about(*group) for group in table.groupby("task")), "virtual clock"])


RECIPE = Recipe(play_cell, _place, _miniature, _training, _cost, _labels, _caption)
