"""Says beforehand what a sweep will train, and how long that takes."""

from collections.abc import Iterable
from datetime import timedelta
from pathlib import Path
from typing import Any, NamedTuple

from joblib import cpu_count

from safl.experiment import Experiment
from safl.runs.dispatch import Compute, workers_for
from safl.runs.jobs import as_store, checked_jobs, combinations
from safl.runs.limits import seconds_per_example
from safl.runs.store import Store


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
    base: Experiment,
    *,
    store: Store | Path | str | None = "safl-runs",
    workers: int | None = None,
    **axes: Iterable[Any],
) -> Estimate:
    """What `sweep` would train with these arguments, and about how long that takes here."""
    experiments = combinations(base, axes)
    with workers_for(experiments, workers) as workers:
        jobs = checked_jobs(experiments, as_store(store), Compute(workers))
    real = [job for job in jobs if job.experiment.runtime != "virtual" and not job.run]
    virtual = [job for job in jobs if job.experiment.runtime == "virtual" and job.experiment.train]
    done = {job.training_key for job in virtual if job.run}
    firsts = [job for key, job in {j.training_key: j for j in virtual}.items() if key not in done]
    speeds: dict[Any, float] = {}
    training = 0.0
    for job in firsts:
        each = job.experiment
        if (kind := (each.dataset_name, each.model, each.batch_size, each.device)) not in speeds:
            speeds[kind] = seconds_per_example(each)
        # To evaluate an example takes about a third as long as to train on it.
        training += speeds[kind] * (job.examples_to_train + job.examples_to_evaluate / 3)
    seconds = training / (workers or cpu_count())
    seconds += sum(job.schedule.rounds["time"].max() for job in real)
    stored = sum(job.run is not None for job in jobs)
    return Estimate(len(jobs), stored, len(firsts) + len(real), seconds)
