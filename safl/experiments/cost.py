"""How much work a run is. Progress bars, estimates and the choice of workers all ask here."""

import math
import time
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any

import numpy as np
from joblib import cpu_count

from safl.experiments.assembly import build_fleet, first_model
from safl.experiments.experiment import Experiment
from safl.learning.catalog import CNN_BYTES, DatasetSpec
from safl.learning.data import few_rows, needs_download
from safl.server.tables import Tables
from safl.strategies.sampling import sample_size
from safl.virtual.execution import isolated

_CLIENTS_ASKED = 100
_CIFAR10_INPUTS = 3072
_SIZE_OF_AN_APPS_TASK = 10_000  # it is unknown, and workers cost a small app little
_EVALUATION_COST = 1 / 3  # of an example, beside training on it
_SECONDS_PER_UNTRAINED_TASK = 2e-4


@dataclass(frozen=True)
class Missing:
    """Runs that a store lacks. `schedules` has their rehearsals, where there are any."""

    experiments: Sequence[Experiment]
    schedules: Sequence[Tables | None] = ()
    workers: int | None = None

    @property
    def downloads(self) -> list[str]:
        """The data sets that would have to be fetched."""
        names = {each.dataset_name for each in self.experiments if each.train}
        return sorted(filter(needs_download, names))

    @cached_property
    def seconds(self) -> float:
        """About how long they take here, from a short trial of each model."""
        speeds: dict[Any, float] = {}
        computing = waiting = 0.0
        schedules = self.schedules or [None] * len(self.experiments)
        for each, schedule in zip(self.experiments, schedules, strict=True):
            if schedule and each.runtime != "virtual":
                waiting += schedule.rounds["time"].max()
            elif each.train and not each.app:
                kind = each.dataset_name, each.model, each.batch_size, each.device
                speeds[kind] = speeds.get(kind) or _seconds_per_example(each)
                computing += speeds[kind] * examples(each, schedule)
            else:
                computing += _SECONDS_PER_UNTRAINED_TASK * expected_tasks(each)
        return waiting + computing / (self.workers or cpu_count())


def examples(experiment: Experiment, schedule: Tables | None = None) -> float:
    """Those that it trains on, and a share of those that it evaluates. A rehearsal counts them."""
    tasks = schedule.updates["examples"].count() if schedule else expected_tasks(experiment)
    rounds = len(schedule.rounds) if schedule else tasks / experiment.degree
    spec = experiment.dataset
    held_out = experiment.fraction_evaluate * experiment.held_out_share * spec.rows
    evaluations = rounds / experiment.evaluate_every
    if experiment.evaluation_interval and experiment.max_seconds:
        evaluations = min(evaluations, experiment.max_seconds / experiment.evaluation_interval)
    evaluated = evaluations * (held_out or spec.test_rows)
    return tasks * experiment.examples_per_task + _EVALUATION_COST * evaluated


def run_size(experiment: Experiment) -> float:
    """Of its training, in the unit of `task_size`."""
    return expected_tasks(experiment) * task_size(experiment)


def task_size(experiment: Experiment) -> float:
    """Roughly, in examples of the built-in CNN on CIFAR-10."""
    if not experiment.train:
        return 0.0
    if experiment.app:
        return _SIZE_OF_AN_APPS_TASK
    inputs = max(1, math.prod(experiment.dataset.row_shape) / _CIFAR10_INPUTS)
    weights = max(1, model_bytes(experiment) / CNN_BYTES) if experiment.model else 1
    return experiment.examples_per_task * inputs * weights


def expected_tasks(experiment: Experiment) -> float:
    clients = experiment.num_clients
    per_round = experiment.strategy.tasks_per_round(experiment.degree, at_work(experiment), clients)
    tasks = float(experiment.likely_rounds * per_round)
    if experiment.max_seconds is None:
        return tasks
    latency = build_fleet(experiment, None).latency
    asked = np.linspace(0, clients - 1, min(clients, _CLIENTS_ASKED), dtype=int).tolist()
    seconds = [np.mean([latency(client, task) for task in range(1, 5)]) for client in asked]
    rate = np.mean(1 / np.maximum(seconds, 1e-6)) * at_work(experiment)
    return min(tasks, float(experiment.max_seconds * rate) + clients)


def at_work(experiment: Experiment) -> int:
    return sample_size(
        experiment.num_clients, experiment.fraction_train, experiment.min_train_nodes
    )


def model_bytes(experiment: Experiment) -> int:
    return _model_bytes(experiment.resolved(experiment.model), experiment.dataset)


@lru_cache(maxsize=8)
def _model_bytes(model: Any, spec: DatasetSpec) -> int:
    from safl.learning.models import new_model

    built = new_model(model, spec, 0)
    return sum(
        each.numel() * each.element_size() for each in (*built.parameters(), *built.buffers())
    )


def _seconds_per_example(experiment: Experiment) -> float:
    """Of training on one core, from a short trial of this model on noise."""
    from safl.learning.stacking import fastest_trainer
    from safl.learning.training import Learner, Lesson

    trial = experiment.replace(local_steps=4, local_training=None, transform=None)
    data = few_rows(trial.dataset_name)
    with isolated():
        trainer = fastest_trainer(Learner(trial, data), trial.batch_size)
        rows, rng = np.arange(len(data.train.labels)), np.random.default_rng(0)
        lessons = [Lesson(first_model(trial), rows, rng, 1e-6)] * trainer.size
        times = []
        for _ in range(3):
            began = time.perf_counter()
            trainer.train(lessons)
            times.append(time.perf_counter() - began)
    return min(times) / (len(lessons) * trial.examples_per_task)
