"""SAFA's three tasks and four protocols, and what is kept of their runs."""

import hashlib
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from paper.digits import to_six_digits
from paper.safa_authors import SECONDS_PER_COPY, play_as_the_authors
from safl import Experiment
from safl.analysis.metrics import thrift
from safl.errors import unknown
from safl.learning.catalog import BOSTON, DATASETS, KDD, MNIST
from safl.learning.data import Data, load_data
from safl.runs.outcomes import Keeper, Kept, whole_run
from safl.seeds import keyed_rng
from safl.store.fingerprint import Fingerprint, miniature_of, of_code
from safl.store.outcome_file import Place
from safl.strategies.sampling import quota

PROTOCOLS = ("SAFA", "FedAvg", "FedCS", "Local")
AUTHORS, REAL, SILENT = "authors", "real", "real, silent crashes"
LAG_TOLERANCE = 5  # the paper's τ
_NEVER = 1e9


class Task(NamedTuple):
    limit_seconds: float  # T_lim
    settings: dict[str, Any]


def _sizes(dataset: str, clients: int, epochs: int, batch: int) -> dict[str, Any]:
    sizes = {"num_clients": clients, "local_epochs": epochs, "batch_size": batch}
    return {"dataset_name": dataset, **sizes}


_CNN = {"model": "safa-cnn", "learning_rate": 1e-3, "num_server_rounds": 50}
TASKS = {
    1: Task(830, _sizes(BOSTON, clients=5, epochs=3, batch=5)),
    2: Task(5600, _sizes(MNIST, clients=100, epochs=5, batch=40) | _CNN),
    3: Task(1620, _sizes(KDD, clients=500, epochs=5, batch=100)),
}
_NUMBERS = {task.settings["dataset_name"]: number for number, task in TASKS.items()}
_COMMON = Experiment(
    data_distribution="gaussian",
    held_out_share=0,
    fraction_evaluate=0,
    shuffle=False,
    momentum=0,
    link_mbps=1.4,
    model_megabytes=10,  # the paper charges so much for every model
    polling_interval=0,
)
# Five draws decide most of Task 1's timing, so these are the authors' (wingter562/SAFA).
_TASK_1_SPEEDS = (2.026187, 0.081413, 0.206464, 0.356630, 2.546027)


def task(number: int, speeds: Sequence[float] = (), /, **changes: Any) -> Experiment:
    """Its `speeds`, in batches per second, are the same for every seed."""
    if type(number) is not int or number not in TASKS:
        raise unknown("task", str(number), map(str, TASKS))
    base = _COMMON.replace(**TASKS[number].settings | changes)
    if number == 1:
        speeds = speeds or _TASK_1_SPEEDS
    if len(speeds) != base.num_clients:
        speeds = keyed_rng(number, "SAFA's speeds").exponential(1, base.num_clients).tolist()
    # The authors charge a client for its share of the test rows too.
    spec = DATASETS[base.dataset_name]
    share = spec.rows / (spec.rows + spec.test_rows)
    scaled = {"batches_per_second": [float(f"{share * speed:.6g}") for speed in speeds]}
    return base.replace(**scaled | changes)


def number_of(experiment: Experiment) -> int:
    """Of its task."""
    return _NUMBERS[experiment.dataset_name]


def protocol(base: Experiment, name: str, fraction: float) -> Experiment:
    """That protocol on the task `base`, with the share C = `fraction`."""
    limit = TASKS[number_of(base)].limit_seconds
    limits: dict[str, Any] = {"timeout": limit}
    if name == "SAFA":  # its tasks outlive a round
        limits = {"round_deadline": limit, "lag_tolerance": LAG_TOLERANCE, "timeout": _NEVER}
    elif name == "Local":
        limits = {"timeout": _NEVER, "link_mbps": None}
    chosen = base.replace(name=name, fraction_train=fraction, **limits)
    # The baselines sample as many clients as SAFA picks. SAFA has no use for this setting, which
    # is in its stored runs' keys, so it comes as a recorded one that no sweep refuses.
    sampling = Experiment(min_train_nodes=quota(base.num_clients, chosen.fraction_train))
    given = {key: getattr(chosen, key) for key in chosen.model_fields_set - {"min_train_nodes"}}
    return sampling.as_recorded().replace(**given)


def labelled(**by_accounting: pd.DataFrame) -> pd.DataFrame:
    """The outcomes of `authors` and `real` as one table, with the paper's names for settings."""
    rows = [
        _labels(row["experiment"], accounting) | row
        for accounting, table in by_accounting.items()
        for row in table.to_dict("records")
    ]
    return pd.DataFrame(sorted(rows, key=lambda row: row["task"]))


def _labels(experiment: Experiment, accounting: str) -> dict[Any, Any]:
    return {
        "task": number_of(experiment),
        "accounting": SILENT if accounting == REAL and experiment.silent_crashes else accounting,
        "protocol": experiment.name,
        "crash_prob": experiment.crash_prob,
        "fraction": experiment.fraction_train,
        "lag_tolerance": experiment.lag_tolerance,
        "run_id": experiment.run_id,
        "rounds": experiment.num_server_rounds,
    }


def caption(table: pd.DataFrame) -> str:
    """Which data, which clock and how many seeds."""

    def about(number: Any, rows: pd.DataFrame) -> str:
        first, seeds = rows["experiment"].iloc[0], rows["run_id"].nunique()
        data = "no training, sizes as for " * (not first.train) + first.dataset.title
        sizes = f"{first.num_clients} clients, {first.num_server_rounds} rounds"
        return f"Task {number} ({data}, {sizes}, {seeds} seed{'s' * (seeds > 1)})"

    return "; ".join([*(about(*group) for group in table.groupby("task")), "virtual clock"])


def _play_on_the_loop(experiment: Experiment, data: Data | None) -> Kept:
    run = whole_run(experiment, data)
    metrics: Kept = thrift(run)
    # The virtual clock does not charge the server for sending, so that time is added here.
    distribution = SECONDS_PER_COPY * metrics["sync_ratio"] * experiment.num_clients
    length = run.rounds["time"].max() / len(run.rounds) + distribution
    metrics = {"round_seconds": length, "distribution_seconds": distribution, **metrics}
    if data is None:
        return metrics
    best = {"best_accuracy": run.rounds["accuracy"].max(), "best_loss": run.rounds["loss"].min()}
    return metrics | best | {"losses": run.rounds["loss"].tolist()}


def _play(accounting: str, experiment: Experiment, data: Data | None) -> Kept:
    play = play_as_the_authors if accounting == AUTHORS else _play_on_the_loop
    return to_six_digits(play(experiment, data))


def _place(accounting: str, experiment: Experiment) -> Place:
    """A file holds one task, accounting and protocol."""
    labels = _labels(experiment, accounting)
    kind = "trained" if experiment.train else "timing"
    words = f"task{labels['task']} {kind} {labels['accounting']} {labels['protocol']}"
    key = hashlib.sha256((labels["accounting"] + experiment.digest()).encode()).hexdigest()[:12]
    return Place(f"safa/{'-'.join(words.replace(',', '').lower().split())}.jsonl", key)


def _fingerprints(accounting: str, experiments: list[Experiment]) -> list[Fingerprint]:
    miniature: Callable[..., list[float]] = cache(partial(_miniature, accounting))
    return [
        of_code(each)
        | {"miniature": miniature(each.dataset_name, each.name, each.train, each.silent_crashes)}
        | {"training": _training_step(each)}
        for each in experiments
    ]


def _miniature(accounting: str, dataset: str, name: str, train: bool, silent: bool) -> list[float]:
    """What is kept of a short run of this protocol on Task 1, and this task's training step."""
    small = task(1, train=train, num_server_rounds=12, local_epochs=1, silent_crashes=silent)
    lag = {"lag_tolerance": 2} if name == "SAFA" else {}
    short = protocol(small, name, 0.3).replace(crash_prob=0.5, **lag)
    kept = _play(accounting, short, load_data(BOSTON) if train else None)
    step = _training_step(task(_NUMBERS[dataset], train=train))
    return list(np.nan_to_num([*np.hstack(list(kept.values())), *step]).tolist())


def _training_step(experiment: Experiment) -> list[float]:
    """At Task 2's own rate, on raw pixels, a rounding error grows to a percent at once."""
    is_touchy = experiment.train and experiment.dataset_name == MNIST
    return miniature_of(experiment.replace(learning_rate=1e-6) if is_touchy else experiment)


def _keeper(accounting: str) -> Keeper:
    return Keeper(
        partial(_play, accounting), partial(_place, accounting), partial(_fingerprints, accounting)
    )


AS_THE_AUTHORS, ON_THE_LOOP = _keeper(AUTHORS), _keeper(REAL)
