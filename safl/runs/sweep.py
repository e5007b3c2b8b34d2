"""Many runs: their grid, what they would cost, and the runs themselves."""

import itertools
import math
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path
from typing import Any, NamedTuple

from safl.analysis.runs import Runs
from safl.errors import SaflError
from safl.experiments.experiment import Experiment
from safl.experiments.unused import refuse_unused
from safl.runs.dispatch import workers_for
from safl.runs.jobs import Job, checked_jobs, missing_among
from safl.runs.training import finish_all
from safl.store.store import Store

MAX_RUNS = 100_000

Base = Experiment | Iterable[Experiment]


def combinations(base: Base, **axes: Iterable[Any]) -> list[Experiment]:
    """`base`, or each experiment in it, with every combination of `axes`."""
    bases = [base] if isinstance(base, Experiment) else list(itertools.islice(base, MAX_RUNS + 1))
    if not all(isinstance(each, Experiment) for each in bases):
        raise SaflError("A sweep begins with an Experiment, or with a list of them.")
    values = {}
    for name, axis in axes.items():
        if isinstance(axis, str) or not isinstance(axis, Iterable):
            raise SaflError(f"A sweep takes a list of values for each setting: {name}=[{axis!r}].")
        values[name] = list(itertools.islice(axis, MAX_RUNS + 1))
    if not 0 < len(bases) * math.prod(map(len, values.values())) <= MAX_RUNS:
        sizes = [f"{len(bases):,} experiments"] * (len(bases) != 1)
        sizes += [f"{len(axis):,} {name}" for name, axis in values.items()]
        raise SaflError(
            f"A sweep takes 1 to {MAX_RUNS:,} runs, and this one has {' × '.join(sizes)}."
        )
    points = [dict(zip(values, each, strict=True)) for each in itertools.product(*values.values())]
    return [each.replace(**point) if point else each for each in bases for point in points]


def sweep(
    base: Base,
    *,
    store: Store | Path | str | None = "safl-runs",
    workers: int | None = None,
    ray_address: str | None = None,
    **axes: Iterable[Any],
) -> Runs:
    """Run `base`, or each experiment in it, with every combination of `axes`.

    All are checked before any is trained. Runs already in the folder `store` are reused, so a
    stopped sweep goes on where it was. With `ray_address`, runs are spread over that Ray cluster.
    """
    experiments, store = combinations(base, **axes), Store.at(store)
    with _jobs(experiments, store, workers, ray_address) as (jobs, workers):
        finish_all(jobs, store, workers, ray_address)
    runs = {job.experiment: job.run for job in jobs if job.run}
    return Runs(runs[each] for each in experiments if each in runs)


@contextmanager
def _jobs(
    experiments: list[Experiment], store: Store | None, workers: int | None, cluster: str | None
) -> Iterator[tuple[list[Job], int | None]]:
    refuse_unused(experiments)
    with workers_for(experiments, workers or (store.workers if store else None)) as workers:
        yield checked_jobs(experiments, store, workers, cluster), workers


class Estimate(NamedTuple):
    runs: int
    stored: int
    to_train: int  # runs that use the same updates in the same rounds count once
    seconds: float

    def __repr__(self) -> str:
        time_needed = timedelta(seconds=round(self.seconds))
        counts = f"{self.runs} runs: {self.stored} stored, {self.to_train} to train"
        return f"{counts}, in about {time_needed}"


def estimate(
    base: Base,
    *,
    store: Store | Path | str | None = "safl-runs",
    workers: int | None = None,
    **axes: Iterable[Any],
) -> Estimate:
    """What `sweep` would train with these arguments, and about how long that takes here."""
    experiments, store = combinations(base, **axes), Store.at(store)
    if any(each.app for each in experiments):
        raise SaflError("Only an app knows its work. Time a run with num_server_rounds=1 instead.")
    with _jobs(experiments, store, workers, None) as (jobs, workers):
        missing, stored = missing_among(jobs, workers), sum(job.run is not None for job in jobs)
    return Estimate(len(jobs), stored, len(missing.experiments), missing.seconds)
