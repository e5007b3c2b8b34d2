"""Runs one experiment."""

from joblib import cpu_count

from safl.errors import SaflError
from safl.experiment import Experiment
from safl.learning.data import Data, load_data
from safl.learning.splits import shards
from safl.runs.assembly import OnRound, play_virtually
from safl.runs.record import RunResult, provenance
from safl.runtimes.ray_session import check_memory, ray_session
from safl.server.tables import SemiAsyncResult

# Starting workers takes seconds, about as long as training on this many examples.
_EXAMPLES_WORTH_WORKERS = 150_000


def run(
    experiment: Experiment, *, workers: int | None = None, on_round: OnRound = lambda: None
) -> RunResult:
    """Run `experiment`. A large virtual run uses all cores, which does not change its result."""
    check(experiment)
    data = load_data(experiment.dataset_name) if experiment.train else None
    if experiment.runtime == "ray":
        with ray_session(experiment.num_clients) as play:
            return as_run(experiment, data, play(experiment, data, on_round))
    result = play_virtually(experiment, data, workers or workers_for(experiment), on_round)
    return as_run(experiment, data, result)


def check(experiment: Experiment) -> None:
    """Raise now what would otherwise fail after a download or after other runs."""
    shards(experiment)
    if experiment.runtime == "ray":
        check_memory(experiment)


def workers_for(experiment: Experiment) -> int:
    examples = sum(experiment.dataset.rows_per_class) * experiment.local_epochs
    large = examples * experiment.num_server_rounds > _EXAMPLES_WORTH_WORKERS
    return cpu_count() if experiment.train and large else 1


def as_run(experiment: Experiment, data: Data | None, result: SemiAsyncResult) -> RunResult:
    # These are our own clients, so an exception is a fault here and must not pass as a result.
    if errors := (result.updates["outcome"] == "error").sum():
        raise SaflError(f"{errors} training tasks raised an exception; the warnings above say why.")
    return RunResult(**vars(result), experiment=experiment, provenance=provenance(experiment, data))
