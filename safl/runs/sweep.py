"""Runs many experiments on all cores, storing each as it finishes."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from safl.analysis.metrics import Runs
from safl.experiment import Experiment
from safl.learning.data import Data, load_data
from safl.runs.assembly import OnRound, Work, play_apart
from safl.runs.dispatch import Compute, check_device, is_large, play_all, workers_for
from safl.runs.fingerprint import Fingerprint
from safl.runs.folder import fingerprint_to_resume
from safl.runs.jobs import Job, as_store, checked_jobs, combinations, plan
from safl.runs.progress import shared_progress
from safl.runs.store import Store
from safl.server.tables import SemiAsyncResult


def sweep(
    base: Experiment,
    *,
    store: Store | Path | str | None = "safl-runs",
    workers: int | None = None,
    ray_address: str | None = None,
    **axes: Iterable[Any],
) -> Runs:
    """Run `base` with every combination of `axes`, such as `semiasync_deg=[8, 10]`.

    Runs already in the folder `store` are reused, so a stopped sweep goes on where it was.
    With `ray_address`, runs are spread over that Ray cluster.
    """
    return run_all(combinations(base, axes), as_store(store), Compute(workers, ray_address))


def run_all(
    experiments: list[Experiment], store: Store | None, compute: Compute | None = None
) -> Runs:
    """A run for each experiment, in order. All are checked before any is trained."""
    compute = compute or Compute()
    with workers_for(experiments, compute.workers) as workers:
        return _run_all(experiments, store, compute._replace(workers=workers))


def _run_all(experiments: list[Experiment], store: Store | None, compute: Compute) -> Runs:
    jobs = checked_jobs(experiments, store, compute)
    for device in {job.experiment.device for job in jobs if job.experiment.train and not job.run}:
        check_device(compute.device or device)
    if store:
        store.root.mkdir(parents=True, exist_ok=True)
    for job in jobs:
        if not (job.run or job.experiment.train) and job.experiment.runtime == "virtual":
            job.finish(job.experiment, job.schedule, store)
    _provide_data(jobs, store)
    virtual = [job for job in jobs if job.experiment.runtime == "virtual"]
    _train_virtually([job for job in virtual if job.experiment.train], store, compute)
    _measure([job for job in jobs if not job.run], store, compute)
    runs = {job.experiment: job.run for job in jobs if job.run}
    return Runs(runs[experiment] for experiment in experiments)


def stored_runs(
    experiments: list[Experiment], store: Store, compute: Compute | None = None
) -> Runs:
    """Those of the experiments that are stored and current. Nothing is trained."""
    present = [each for each in dict.fromkeys(experiments) if store.folder(each).is_dir()]
    compute = compute or Compute()
    with workers_for(present, compute.workers) as workers:
        jobs = plan(present, store, compute._replace(workers=workers))
        runs = {job.experiment: job.run for job in jobs if job.run}
    return Runs(runs[experiment] for experiment in present if experiment in runs)


def _provide_data(jobs: list[Job], store: Store | None) -> None:
    missing = {job.experiment.dataset_name for job in jobs if job.experiment.train and not job.run}
    for name in sorted(missing):
        data = load_data(name)
        for job in jobs:
            if job.experiment.train and job.experiment.dataset_name == name:
                job.data = data
                if job.run and store:  # the data may only now be at hand to check it against
                    job.run = store.find(job.experiment, job.fingerprint, data)


def _train_virtually(jobs: list[Job], store: Store | None, compute: Compute) -> None:
    """Trains one job of each order of updates, and more only where training changed the order."""
    twins = defaultdict[tuple[str, str], list[Job]](list)
    for job in jobs:
        twins[job.training_key].append(job)
    for group in twins.values():
        _share_training(group, store)
    while firsts := [
        job for group in twins.values() for job in [j for j in group if not j.run][:1]
    ]:
        firsts.sort(key=lambda job: -job.examples_to_train)  # so that all cores end together
        title = f"Training {len(firsts)} of {len(jobs)} runs"
        for job in _play(firsts, [job.examples_to_train for job in firsts], title, store, compute):
            _share_training(twins[job.training_key], store)


def _share_training(twins: list[Job], store: Store | None) -> None:
    for trained in twins:
        # The schedules differ if, say, a diverged update was rejected.
        if trained.run and trained.run.schedule_digest() == trained.fingerprint["schedule"]:
            for job in twins:
                if not job.run:
                    job.finish_like(trained.run, store)
            return


def _measure(jobs: list[Job], store: Store | None, compute: Compute) -> None:
    if jobs:
        seconds = [job.schedule.rounds["time"].max() for job in jobs]
        list(_play(jobs, seconds, f"Timing {len(jobs)} runs on the wall clock", store, compute))


def _play(
    jobs: list[Job], sizes: list[float], title: str, store: Store | None, compute: Compute
) -> Iterator[Job]:
    rounds = [len(job.schedule.rounds) for job in jobs]
    with shared_progress(title, sizes, rounds) as steps:
        works = [
            _work(compute.placed(job.experiment), job.data, step, store)
            for job, step in zip(jobs, steps, strict=True)
        ]
        for index, result in play_all(works, compute.workers, compute.ray_address, _play_one):
            jobs[index].finish(works[index].experiment, result, store)
            steps[index](rounds[index])  # a resumed or remote run has not told of every round
            yield jobs[index]


@dataclass(frozen=True)
class _Resumable(Work):
    """It claims its folder in the store only once a process begins on it."""

    store: Store | None = None
    fingerprint: Fingerprint | None = None


def _work(played: Experiment, data: Data | None, step: OnRound, store: Store | None) -> Work:
    """A small run is quicker to redo, and a measurement must be of one uninterrupted run."""
    if store and is_large(played) and played.runtime == "virtual":
        return _Resumable(played, data, None, step, store, fingerprint_to_resume(played))
    return Work(played, data, None, step)


def _play_one(work: Work, workers: int = 1) -> SemiAsyncResult:
    if not (isinstance(work, _Resumable) and work.store and work.fingerprint):
        return play_apart(work, workers)
    with work.store.unfinished(work.experiment, work.data, work.fingerprint) as folder:
        return play_apart(replace(work, folder=folder), workers)
