"""Trains a sweep's missing runs on all cores, and stores each as it finishes."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial

from safl.experiments.assembly import OnRound, Work, play_apart
from safl.experiments.cost import examples
from safl.experiments.experiment import Experiment
from safl.learning.data import Data, load_data
from safl.runs.dispatch import check_device, is_large, play_all
from safl.runs.jobs import Job, missing_among
from safl.runs.progress import shared_progress
from safl.server.tables import SemiAsyncResult
from safl.store.fingerprint import Fingerprint
from safl.store.folder import fingerprint_to_resume
from safl.store.store import Store


def finish_all(
    jobs: list[Job], store: Store | None, workers: int | None, cluster: str | None
) -> None:
    """Give each job its run, unless the store says that the missing ones are not to be trained."""
    if store:
        store.root.mkdir(parents=True, exist_ok=True)
    for job in jobs:
        if not (job.run or job.experiment.train) and job.experiment.runtime == "virtual":
            job.finish(job.experiment, job.schedule, store)
    is_lacking = not all(job.run for job in jobs)
    if store and is_lacking and not store.may_train(missing_among(jobs, workers)):
        return
    lacking = [job.experiment for job in jobs if job.experiment.train and not job.run]
    for device in {(store.placed(each) if store else each).device for each in lacking}:
        check_device(device)
    _provide_data(jobs, store)
    play = partial(_play, store=store, workers=workers, cluster=cluster)
    virtual = [job for job in jobs if job.experiment.runtime == "virtual"]
    _train_virtually([job for job in virtual if job.experiment.train], store, play)
    if real := [job for job in jobs if not job.run]:
        seconds = [job.schedule.rounds["time"].max() for job in real]
        list(play(real, seconds, f"Timing {len(real)} runs on the wall clock"))


def _provide_data(jobs: list[Job], store: Store | None) -> None:
    missing = {job.experiment.dataset_name for job in jobs if job.experiment.train and not job.run}
    for name in sorted(missing):
        data = load_data(name)
        for job in jobs:
            if job.experiment.train and job.experiment.dataset_name == name:
                job.data = data
                if job.run and store:  # the data may only now be at hand to check it against
                    job.run = store.find(job.experiment, job.fingerprint, data)


def _train_virtually(
    jobs: list[Job], store: Store | None, play: Callable[..., Iterator[Job]]
) -> None:
    """Trains one job of each order of updates, and more only where training changed the order."""
    twins = defaultdict[tuple[str, str], list[Job]](list)
    for job in jobs:
        twins[job.training_key].append(job)
    for group in twins.values():
        _share_training(group, store)
    while firsts := [
        job for group in twins.values() for job in [j for j in group if not j.run][:1]
    ]:
        firsts.sort(key=lambda job: -_size(job))  # so that all cores end together
        title = f"Training {len(firsts)} of {len(jobs)} runs"
        for job in play(firsts, list(map(_size, firsts)), title):
            _share_training(twins[job.training_key], store)


def _size(job: Job) -> float:
    return examples(job.experiment, job.schedule)


def _share_training(twins: list[Job], store: Store | None) -> None:
    for trained in twins:
        # The schedules differ if, say, a diverged update was rejected.
        if trained.run and trained.run.schedule_digest() == trained.fingerprint["schedule"]:
            for job in twins:
                if not job.run:
                    job.finish_like(trained.run, store)
            return


def _play(
    jobs: list[Job],
    sizes: list[float],
    title: str,
    store: Store | None,
    workers: int | None,
    cluster: str | None,
) -> Iterator[Job]:
    rounds = [len(job.schedule.rounds) for job in jobs]
    with shared_progress(title, sizes, rounds) as steps:
        works = [
            _work(
                store.placed(job.experiment) if store else job.experiment,
                job.data,
                partial(_count, step),
                store,
            )
            for job, step in zip(jobs, steps, strict=True)
        ]
        for index, result in play_all(works, workers, cluster, _play_one):
            jobs[index].finish(works[index].experiment, result, store)
            steps[index](rounds[index])  # a resumed or remote run has not told of every round
            yield jobs[index]


def _count(step: Callable[[], None], row: object) -> None:
    step()


@dataclass(frozen=True)
class _Resumable(Work):
    """It claims its folder in the store only once a process begins on it."""

    store: Store | None = None
    fingerprint: Fingerprint | None = None


def _work(played: Experiment, data: Data | None, step: OnRound, store: Store | None) -> Work:
    """A small run is quicker to redo, and a measurement must be of one uninterrupted run."""
    if store and is_large(played) and played.runtime == "virtual":
        return _Resumable(
            played, data, None, step, Store(store.root), fingerprint_to_resume(played)
        )
    return Work(played, data, None, step)


def _play_one(work: Work, workers: int = 1) -> SemiAsyncResult:
    if not (isinstance(work, _Resumable) and work.store and work.fingerprint):
        return play_apart(work, workers)
    with work.store.unfinished(work.experiment, work.data, work.fingerprint) as folder:
        return play_apart(replace(work, folder=folder), workers)
