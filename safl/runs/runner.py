"""Runs one experiment."""

from contextlib import ExitStack
from pathlib import Path

from safl.experiments.assembly import OnRound, Work, play_apart
from safl.experiments.experiment import Experiment
from safl.experiments.unused import refuse_unused
from safl.learning.data import load_data
from safl.runs.dispatch import check, check_device, play_all, workers_for
from safl.store.folder import begin_in, finish_in, reserved
from safl.store.record import RunResult, as_run


def run(
    experiment: Experiment,
    *,
    out: Path | str | None = None,
    overwrite: bool = False,
    workers: int | None = None,
    ray_address: str | None = None,
    on_round: OnRound | None = None,
) -> RunResult:
    """Run `experiment`. A large virtual run uses all cores, which does not change its result.

    With `out`, the tables and a checkpoint are written there as rounds finish, and the same call
    resumes a stopped run. One with more rounds or seconds extends a finished virtual run. Another
    run in that folder is replaced only with `overwrite`.

    `on_round` gets each round's row of `rounds`, as a dict.
    """
    refuse_unused([experiment])
    check(experiment, ray_address)
    check_device(experiment.device if experiment.train else "cpu")
    if experiment.train and (experiment.local_training or experiment.transform):
        play_apart(Work(experiment.replace(num_server_rounds=2)))  # which tries that code
    data = load_data(experiment.dataset_name) if experiment.train else None
    folder = None if out is None else Path(out).resolve()
    with ExitStack() as stack:
        workers = stack.enter_context(workers_for([experiment], workers))
        if folder:
            stack.enter_context(reserved(folder))
            begin_in(folder, experiment, data, overwrite)
        work = Work(experiment, data, folder, on_round)
        ((_, result),) = play_all([work], workers, ray_address)
        finished = as_run(experiment, data, result)
        if folder:
            finish_in(folder, finished)
    return finished
