"""A sweep's runs, each rehearsed without training and looked up in the store."""

import itertools
import json
import math
import pickle
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from hashlib import sha256
from pathlib import Path
from typing import Any

from filelock import FileLock
from joblib import cpu_count

from safl import own_code
from safl.errors import SaflError
from safl.experiment import Experiment
from safl.learning.data import Data
from safl.processes import spread
from safl.runs.assembly import Work, play_virtually
from safl.runs.dispatch import Compute, check
from safl.runs.fingerprint import Fingerprint, fingerprint
from safl.runs.limits import check_tables, expected_tasks
from safl.runs.progress import progress
from safl.runs.record import Run, as_run
from safl.runs.store import Store
from safl.runs.unused import refuse_unused
from safl.server.tables import LEARNING_COLUMNS, SemiAsyncResult
from safl.strategies.catalog import AVERAGING

MAX_RUNS = 100_000
_TASKS_WORTH_WORKERS = 15_000  # to schedule so many takes about as long as to start workers

# Under a plain mean, these reach the model only through the order of updates.
_TIMING_SETTINGS = {
    *("name", "semiasync-deg", "staleness-decay", "max-staleness", "number-slow"),
    *("polling-interval", "timeout", "max-seconds", "startup-seconds", "evaluation-seconds"),
    *("fast-compute-seconds", "slow-compute-seconds", "slow-sleep-seconds", "compute-spread"),
    *("fleet-seconds", "node-poll-seconds", "min-available-nodes", "lag-tolerance"),
    *("round-deadline", "client-rate-std", "batches-per-second", "link-mbps", "model-megabytes"),
    *("crash-prob", "silent-crashes", "offline-prob", "offline-seconds"),
    *("drift-std", "drift-seconds", "drifting-slow"),
}


@dataclass
class Job:
    experiment: Experiment
    schedule: SemiAsyncResult  # the run on the virtual clock, without training
    fingerprint: Fingerprint
    data: Data | None = None
    run: Run | None = None

    @property
    def examples_to_train(self) -> float:
        experiment, examples = self.experiment, self.schedule.updates["examples"]
        if experiment.local_steps:
            return examples.count() * experiment.examples_per_task
        return examples.sum() * experiment.local_epochs

    @property
    def examples_to_evaluate(self) -> float:
        experiment, spec = self.experiment, self.experiment.dataset
        held_out = experiment.fraction_evaluate * experiment.held_out_share * spec.rows
        return len(self.schedule.rounds) / experiment.evaluate_every * (held_out or spec.test_rows)

    @property
    def training_key(self) -> tuple[str, str]:
        """Jobs with the same key train the same models, at different times."""
        experiment, settings = self.experiment, self.experiment.settings()
        # These two make the shards, or which rounds are evaluated, depend on the timing.
        is_timed = experiment.slow_only_labels or experiment.evaluation_interval
        timing = _TIMING_SETTINGS if experiment.name in AVERAGING and not is_timed else ()
        learning = {key: value for key, value in settings.items() if key not in timing}
        return json.dumps(learning), self.schedule.order_digest()

    def finish(self, played: Experiment, result: SemiAsyncResult, store: Store | None) -> Run:
        origin = as_run(played, self.data, result).provenance
        run = self._keep(result, origin, store)
        if store:
            store.end(played)
        return run

    def finish_like(self, twin: Run, store: Store | None) -> Run:
        """This job's own times, with the losses and accuracies of a run of the same order."""
        self.schedule.rounds[LEARNING_COLUMNS] = twin.rounds[LEARNING_COLUMNS]
        return self._keep(self.schedule, twin.provenance | {"finished_at": time.time()}, store)

    def _keep(self, tables: SemiAsyncResult, origin: dict[str, Any], store: Store | None) -> Run:
        self.run = Run(
            experiment=self.experiment,
            rounds=tables.rounds,
            updates=tables.updates,
            stop_reason=tables.stop_reason,
            provenance=origin | {"fingerprint": self.fingerprint},
        )
        if store:
            store.save(self.run)
            store.end(self.experiment)
        return self.run


def as_store(store: Store | Path | str | None) -> Store | None:
    return Store(Path(store)) if isinstance(store, str | Path) else store


def combinations(base: Experiment, axes: dict[str, Iterable[Any]]) -> list[Experiment]:
    values = {}
    for name, axis in axes.items():
        if isinstance(axis, str) or not isinstance(axis, Iterable):
            raise SaflError(f"A sweep takes a list of values for each setting: {name}=[{axis!r}].")
        values[name] = list(itertools.islice(axis, MAX_RUNS + 1))
    if not 0 < math.prod(map(len, values.values())) <= MAX_RUNS:
        sizes = " × ".join(f"{len(axis):,} {name}" for name, axis in values.items())
        raise SaflError(f"A sweep takes 1 to {MAX_RUNS:,} runs, and this one has {sizes}.")
    points = itertools.product(*values.values())
    experiments = [base.replace(**dict(zip(values, each, strict=True))) for each in points]
    refuse_unused(experiments)
    return experiments


def checked_jobs(experiments: list[Experiment], store: Store | None, compute: Compute) -> list[Job]:
    each_once = distinct(experiments)
    check_tables(sum(map(expected_tasks, each_once)))
    for experiment in each_once:
        check(experiment, compute.ray_address)
    planned = {job.experiment: job for job in plan(each_once, store, compute)}
    return [planned[experiment] for experiment in each_once]


def distinct(experiments: list[Experiment]) -> list[Experiment]:
    firsts: dict[Experiment, Experiment] = {}
    for experiment in experiments:
        first = firsts.setdefault(experiment, experiment)
        for one, other in zip(first.own_code, experiment.own_code, strict=True):
            if one != other and own_code.resolve(one) is not own_code.resolve(other):
                raise SaflError(
                    f"Two different objects are both called {own_code.short_name(one)}, so their "
                    "runs could not be told apart. Give each its own class or function."
                )
    return list(firsts)


def plan(experiments: list[Experiment], store: Store | None, compute: Compute) -> Iterator[Job]:
    tasks = sum(map(expected_tasks, experiments))
    workers = compute.workers or (cpu_count() if tasks > _TASKS_WORTH_WORKERS else 1)
    rehearse = partial(_rehearse, compute.rehearsals)
    with progress("Scheduling", len(experiments), delay=2) as bar:
        for index, schedule in spread(rehearse, experiments, workers):
            experiment = experiments[index]
            job = Job(experiment, schedule, {})
            if store or experiment.train:  # or there is no stored run or twin to compare it with
                job.fingerprint = fingerprint(experiment, schedule)
            job.run = store.find(experiment, job.fingerprint) if store else None
            bar.update()
            yield job


def _rehearse(shared: str | None, experiment: Experiment) -> SemiAsyncResult:
    """`shared` lasts for one command, so neither other code nor another user wrote its files."""
    if not shared:
        return play_virtually(Work(experiment))
    path = Path(shared, sha256(json.dumps(experiment.settings()).encode()).hexdigest())
    with FileLock(path.with_suffix(".lock")):
        if not path.exists():
            path.write_bytes(pickle.dumps(play_virtually(Work(experiment))))
    return pickle.loads(path.read_bytes())
