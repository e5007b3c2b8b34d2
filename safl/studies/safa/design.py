"""SAFA's three tasks, and its grid of crash probabilities and fractions."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from safl.errors import unknown
from safl.experiment import Experiment
from safl.learning.catalog import BOSTON, DATASETS, KDD, MNIST
from safl.seeds import keyed_rng
from safl.strategies.sampling import quota
from safl.studies.parameters import as_lists, changes_from

PROTOCOLS = ("SAFA", "FedAvg", "FedCS", "Local")
AUTHORS, REAL, SILENT = "authors", "real", "real, silent crashes"
SECONDS_PER_COPY = 0.008  # a model of 10 MB on the server's link of 10 Gbit/s
_NEVER = 1e9


class Task(NamedTuple):
    settings: dict[str, Any]
    limit_seconds: float  # T_lim


def _task(dataset: str, clients: int, epochs: int, batch: int, **more: Any) -> dict[str, Any]:
    sizes = {"num_clients": clients, "local_epochs": epochs, "batch_size": batch}
    return {"dataset_name": dataset, **sizes, **more}


TASKS = {
    1: Task(_task(BOSTON, 5, 3, 5), 830),
    2: Task(
        _task(MNIST, 100, 5, 40, model="safa-cnn", learning_rate=1e-3, num_server_rounds=50), 5600
    ),
    3: Task(_task(KDD, 500, 5, 100), 1620),
}
_COMMON = Experiment(
    data_distribution="gaussian",
    held_out_share=0,
    fraction_evaluate=0,
    shuffle=False,
    momentum=0,
    link_mbps=1.4,
    polling_interval=0,
)
# Five draws decide most of Task 1's timing, so these are the authors' (wingter562/SAFA).
_TASK_1_SPEEDS = (2.026187, 0.081413, 0.206464, 0.356630, 2.546027)


class Cell(NamedTuple):
    task: int
    accounting: str
    experiment: Experiment


@dataclass(frozen=True)
class SafaDesign:
    """Every combination of its axes. Each seed draws shards and crashes; speeds stay the same."""

    seeds_by_task: Mapping[int, int]
    crash_probs: Sequence[float] = (0.1, 0.3, 0.5, 0.7)
    fractions: Sequence[float] = (0.1, 0.3, 0.5, 0.7, 1.0)
    lag_tolerances: Sequence[int] = (5,)
    protocols: Sequence[str] = PROTOCOLS
    accountings: Sequence[str] = (AUTHORS, REAL)
    train: bool = False
    speeds: Mapping[int, Sequence[float]] = field(default_factory=lambda: {1: _TASK_1_SPEEDS})
    # By task, the crash probabilities and fractions that are run, if not all.
    only: Mapping[int, Sequence[tuple[float, float]]] = field(default_factory=dict)
    changes: Mapping[str, Any] = field(default_factory=dict)

    def adjusted(
        self,
        *,
        seeds: int | None = None,
        rounds: int | None = None,
        settings: Mapping[str, Any] | None = None,
        tasks: Any = None,
        **axes: Any,
    ) -> "SafaDesign":
        """This design with a notebook's parameters. None keeps what the profile has."""
        fixed = ("name", "dataset_name", "crash_prob", "fraction_train", "lag_tolerance")
        changes = changes_from(seeds, rounds, settings, fixed)
        chosen = as_lists(tasks=tasks).get("tasks", self.seeds_by_task)
        for task in set(chosen) - TASKS.keys():
            raise unknown("task", str(task), map(str, TASKS))
        by_task = {task: seeds or self.seeds_by_task.get(task, 1) for task in chosen}
        only = self.only if tasks is None else {}
        return replace(self, seeds_by_task=by_task, only=only, changes=changes, **as_lists(**axes))

    def cells(self) -> list[Cell]:
        return [
            Cell(task, accounting, _experiment(base, TASKS[task].limit_seconds, accounting, *point))
            for task, seeds in self.seeds_by_task.items()
            for base in [self._base(task)]
            for accounting in self.accountings
            for point in itertools.product(
                self.protocols,
                self.crash_probs,
                self.fractions,
                self.lag_tolerances,
                range(base.run_id, base.run_id + seeds),
            )
            if task not in self.only or point[1:3] in self.only[task]
        ]

    def experiments(self) -> list[Experiment]:
        return [cell.experiment for cell in self.cells()]

    def _base(self, task: int) -> Experiment:
        base = _COMMON.replace(**{**TASKS[task].settings, "train": self.train, **self.changes})
        speeds = self.speeds.get(task, ())
        if len(speeds) != base.num_clients:
            speeds = keyed_rng(task, "SAFA's speeds").exponential(1, base.num_clients).tolist()
        # The authors charge a client for its share of the test rows too.
        spec = DATASETS[base.dataset_name]
        share = spec.rows / (spec.rows + spec.test_rows)
        scaled = {"batches_per_second": [float(f"{share * speed:.6g}") for speed in speeds]}
        return base.replace(**{**scaled, **self.changes})


def _experiment(
    base: Experiment,
    limit_seconds: float,
    accounting: str,
    protocol: str,
    crash_prob: float,
    fraction: float,
    lag_tolerance: int,
    run_id: int,
) -> Experiment:
    limits: dict[str, Any] = {"timeout": limit_seconds}
    if protocol == "SAFA":  # its tasks outlive a round
        limits = {
            "round_deadline": limit_seconds,
            "lag_tolerance": lag_tolerance,
            "timeout": _NEVER,
        }
    elif protocol == "Local":
        limits = {"timeout": _NEVER, "link_mbps": None}
    return base.replace(
        name=protocol,
        crash_prob=crash_prob,
        silent_crashes=accounting == SILENT,
        fraction_train=fraction,
        min_train_nodes=quota(base.num_clients, fraction),
        run_id=run_id,
        **limits,
    )
