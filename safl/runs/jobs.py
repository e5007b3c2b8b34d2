"""A sweep's runs, each rehearsed without training and looked up in the store."""

import json
import time
from dataclasses import dataclass
from typing import Any

from joblib import cpu_count

from safl import own_code
from safl.errors import SaflError
from safl.experiments.assembly import Work, play_virtually
from safl.experiments.cost import Missing, expected_tasks
from safl.experiments.experiment import Experiment
from safl.experiments.limits import check_tables
from safl.fleet.settings import FleetSettings
from safl.learning.data import Data
from safl.processes import spread
from safl.runs.dispatch import check
from safl.runs.progress import progress
from safl.server.tables import LEARNING_COLUMNS, SemiAsyncResult
from safl.settings import kebab
from safl.store.fingerprint import Fingerprint, fingerprint
from safl.store.record import Run, as_run
from safl.store.store import Store

_TASKS_WORTH_WORKERS = 15_000  # to schedule so many takes about as long as to start workers

# Under a plain mean, these reach the model only through the order of updates.
_TIMING_SETTINGS = {
    *map(kebab, FleetSettings.own_fields()),
    *("fleet-seconds", "node-poll-seconds", "number-slow", "evaluation-seconds"),
    *("name", "semiasync-deg", "staleness-decay", "max-staleness", "lag-tolerance"),
    *("polling-interval", "round-deadline", "max-seconds", "min-available-nodes"),
}


@dataclass
class Job:
    experiment: Experiment
    schedule: SemiAsyncResult  # the run on the virtual clock, without training
    fingerprint: Fingerprint
    data: Data | None = None
    run: Run | None = None

    @property
    def training_key(self) -> tuple[str, str]:
        """Jobs with the same key train the same models, at different times."""
        experiment, settings = self.experiment, self.experiment.settings()
        if experiment.local_training or experiment.app:  # it may read the clock, or compress
            return json.dumps(settings), ""
        # These two make the shards, or which rounds are evaluated, depend on the timing.
        is_timed = experiment.slow_only_labels or experiment.evaluation_interval
        timing = _TIMING_SETTINGS if experiment.is_plain_mean and not is_timed else ()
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


def checked_jobs(
    experiments: list[Experiment], store: Store | None, workers: int | None, cluster: str | None
) -> list[Job]:
    """One for each distinct experiment."""
    each_once = distinct(experiments)
    check_tables(tasks := sum(map(expected_tasks, each_once)))
    for experiment in each_once:
        check(experiment, cluster)
    workers = workers or (cpu_count() if tasks > _TASKS_WORTH_WORKERS else 1)
    jobs = {}
    with progress("Scheduling", len(each_once), delay=2) as bar:
        for index, schedule in spread(play_virtually, list(map(Work, each_once)), workers):
            job = jobs[index] = Job(each_once[index], schedule, {})
            if store or job.experiment.train:  # or there is no stored run or twin to compare
                job.fingerprint = fingerprint(job.experiment, schedule)
            job.run = store.find(job.experiment, job.fingerprint) if store else None
            bar.update()
    return [jobs[index] for index in sorted(jobs)]


def missing_among(jobs: list[Job], workers: int | None) -> Missing:
    """Jobs that use the same updates in the same rounds count once."""
    real = [job for job in jobs if job.experiment.runtime != "virtual" and not job.run]
    virtual = [job for job in jobs if job.experiment.runtime == "virtual" and job.experiment.train]
    done = {job.training_key for job in virtual if job.run}
    firsts = [job for key, job in {j.training_key: j for j in virtual}.items() if key not in done]
    chosen = firsts + real
    return Missing([job.experiment for job in chosen], [job.schedule for job in chosen], workers)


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
