"""Hands each run to its runtime, and yields results as they finish."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

from joblib import cpu_count

from safl import own_code
from safl.errors import SaflError
from safl.experiments.assembly import Work, build_fleet, build_strategy, play_virtually
from safl.experiments.cost import run_size, task_size
from safl.experiments.experiment import Experiment
from safl.experiments.limits import check_size, check_timeout
from safl.learning.splits import shards
from safl.own_code.travel import by_value, has_tensor_hooks
from safl.processes import spread
from safl.runtimes import federation, ray_cluster, ray_simulation
from safl.runtimes.guarded import Send, guarded
from safl.server.tables import SemiAsyncResult

Finished = Iterator[tuple[int, SemiAsyncResult]]
Play = Callable[..., SemiAsyncResult]  # of a Work, and optionally its workers

_LARGE_RUN_EXAMPLES = 100_000  # a smaller run is not worth checkpoints
# While a worker starts, this process trains on about this many examples.
_EXAMPLES_UNTIL_HELP = 30_000
# To send a task to a worker takes about as long as training on this many.
_LARGE_TASK_EXAMPLES = 25


def check(experiment: Experiment, cluster: str | None = None) -> None:
    """Raise now what would otherwise fail after a download or after other runs."""
    shards(experiment)
    build_fleet(experiment, None)
    build_strategy(Work(experiment))
    if experiment.runtime in ("flwr-ray", "supernodes"):
        for code in experiment.own_code:
            own_code.require_importable(code, f"runtime={experiment.runtime}")
    if experiment.device != "cpu" and (cluster or experiment.runtime in ("ray", "flwr-ray")):
        raise SaflError(
            "Ray's clients get no GPU. Use runtime=virtual or supernodes, or device=cpu."
        )
    if cluster and experiment.app:
        raise SaflError("An app's folder is on this machine alone. Leave out the Ray address.")
    if cluster and experiment.runtime not in ("virtual", "ray"):
        raise SaflError(f"runtime={experiment.runtime} cannot use a Ray address. Use runtime=ray.")
    if (cluster or experiment.runtime != "virtual") and has_tensor_hooks(experiment.model):
        raise SaflError(
            "A module's gradient hooks cannot be sent to another process. Give as model a class "
            "or function that builds it and registers them."
        )
    check_timeout(experiment)
    check_size(experiment, cluster)


def check_device(name: str | None) -> None:
    if name not in (None, "cpu"):
        from safl.learning.training import usable_device

        usable_device(str(name))


@contextmanager
def workers_for(experiments: list[Experiment], workers: int | None) -> Iterator[int | None]:
    """Inside it, workers run the user's code as it is here. If they cannot, there are none."""
    codes = {id(code): code for each in experiments for code in each.own_objects}
    with by_value(list(codes.values())) as travels:
        yield workers if travels else 1


def is_large(experiment: Experiment) -> bool:
    return run_size(experiment) > _LARGE_RUN_EXAMPLES


def _gains_from_workers(experiment: Experiment, runs: int, cores: int) -> bool:
    """Whether so many such runs end sooner one by one on all cores than side by side."""
    outlasts_the_start = run_size(experiment) > _EXAMPLES_UNTIL_HELP
    has_work = outlasts_the_start and task_size(experiment) >= _LARGE_TASK_EXAMPLES
    return has_work and 2 * runs <= min(cores, experiment.num_clients)


def play_all(
    works: list[Work], workers: int | None, cluster: str | None, play: Play = play_virtually
) -> Finished:
    """Each result with its index in `works`. Wall-clock runs go alone: they measure the machine."""
    if cluster and works:
        ray_cluster.check_address(cluster)
    batches = defaultdict[tuple[str, int], list[int]](list)
    for index, work in enumerate(works):
        size = 0 if work.experiment.runtime == "virtual" else work.experiment.num_clients
        batches[work.experiment.runtime, size].append(index)
    for (runtime, _), indices in batches.items():
        batch = [works[index] for index in indices]
        if runtime == "virtual" and not (cluster and batch[0].data):
            finished = _in_processes(batch, workers, play)
        else:
            finished = _in_guarded_child(batch, cluster)
        yield from ((indices[position], result) for position, result in finished)


def _in_processes(works: list[Work], workers: int | None, play: Play) -> Finished:
    """A process for each run is fastest. Runs that would leave cores idle spread their clients."""
    if any(work.experiment.device != "cpu" for work in works):  # one process fills a GPU
        yield from spread(play, works, workers or 1)
        return
    cores, whole = workers or cpu_count(), len(works)
    rest = works[whole - whole % cores :]
    if (len(works) == 1 and workers) or all(
        _gains_from_workers(w.experiment, len(rest), cores) for w in rest
    ):
        whole -= len(rest)
    yield from spread(play, works[:whole], cores)
    for index, work in enumerate(works[whole:], start=whole):
        yield index, play(work, workers or min(cores, work.experiment.num_clients))


def _in_guarded_child(works: list[Work], cluster: str | None) -> Finished:
    portable = [replace(work, on_round=None) for work in works]
    task: Callable[[Send], None]
    match works[0].experiment.runtime, cluster:
        case "virtual", str(address):
            task = partial(ray_cluster.serve, portable, address)
        case "ray", _:
            task = partial(ray_simulation.serve, portable, cluster)
        case _:
            task = partial(federation.serve, portable)
    with guarded(task, cluster) as reports:
        remaining = len(works)
        for index, result in reports:
            if isinstance(result, dict):
                if on_round := works[index].on_round:
                    on_round(result)
                continue
            yield index, result
            if (remaining := remaining - 1) == 0:
                return  # an orderly shutdown would only take seconds longer
