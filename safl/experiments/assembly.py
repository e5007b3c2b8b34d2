"""Builds an experiment's strategy, fleet and clients, and plays them on a grid."""

import logging
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from flwr.app import ArrayRecord, ConfigRecord, MetricRecord
from flwr.serverapp import Grid

from safl.apps import hosting
from safl.apps.project import Project
from safl.arrays import values_of
from safl.errors import SaflError
from safl.experiments.app_strategy import play_app
from safl.experiments.experiment import Experiment
from safl.fleet import Fleet
from safl.fleet.speeds import Workload, fleet_for
from safl.learning.catalog import DENSE_MODELS
from safl.learning.client import Clients
from safl.learning.data import Data
from safl.learning.splits import shards
from safl.own_code.snapshot import Snapshot
from safl.processes import helper_pool, preload
from safl.server.link import link_to
from safl.server.tables import Row, SemiAsyncResult
from safl.strategies.buffers import Stepping
from safl.strategies.rule import UpdateRule
from safl.strategies.settings import OF_SOME_STRATEGIES, OF_THE_LOOP
from safl.strategies.strategy import Strategy
from safl.virtual.execution import seed_global_generators, seeded
from safl.virtual.grid import VirtualGrid

OnRound = Callable[[Row], object]

# There, crashes and timeouts are what the settings ask for.
_QUIET_ON_THE_VIRTUAL_CLOCK = logging.WARNING, ("crashed", "timeout")
_BAD_LUCK = 1e-12  # the chance in a round that emulated faults look like a broken fleet


@dataclass(frozen=True)
class Work:
    """One run. Without `data` nothing is trained or evaluated, but it takes as long."""

    experiment: Experiment
    data: Data | None = None
    folder: Path | None = None  # for its checkpoint
    on_round: OnRound | None = None


def strategy_keywords(experiment: Experiment) -> dict[str, Any]:
    """The settings that its strategy takes, and its `strategy-options`."""
    kind = experiment.strategy
    names = [*OF_THE_LOOP, *kind.keywords().keys() & OF_SOME_STRATEGIES]
    settings = {name: getattr(experiment, name) for name in names}
    settings["min_available_nodes"] = experiment.min_available_nodes or experiment.num_clients
    if "semiasync_deg" in settings:
        settings["semiasync_deg"] = experiment.degree
    taken = {
        n: value for n, value in settings.items() if value is not None and n not in kind.unused
    }
    return taken | (experiment.strategy_options or {})


def strategy_parameters(experiment: Experiment) -> dict[str, Any]:
    """The values of its strategy's own keywords, whether given or default."""
    defaults = experiment.strategy.keywords()
    given = strategy_keywords(experiment)
    values = {name: given.get(name, default) for name, default in defaults.items()}
    values |= experiment.strategy_options or {}
    return {name: v for name, v in values.items() if isinstance(v, bool | int | float | str)}


def build_strategy(work: Work) -> Strategy:
    experiment, kind = work.experiment, work.experiment.strategy
    keywords = strategy_keywords(experiment)
    if not work.data:
        keywords["fraction_evaluate"] = 0.0
    try:
        with flower_log(logging.WARNING):
            strategy = kind(seed=experiment.timing_seed, checkpoint_dir=work.folder, **keywords)
    except TypeError as error:
        raise SaflError(
            f"{kind.__name__} does not take these settings or strategy-options: {error}"
        ) from None
    if work.folder:
        strategy.run_name = _name_of_run(experiment)
    if work.data and experiment.model in experiment.own_code and isinstance(strategy, Stepping):
        from safl.learning.training import buffer_names

        strategy.buffers |= buffer_names(experiment)
    strategy.on_round = work.on_round
    if (experiment.app or not experiment.is_built_in) and experiment.runtime == "virtual":
        # It may draw from the global generators, and must draw the same after a resume.
        strategy.before_round = lambda number: seed_global_generators(experiment.seed, number)
    if experiment.runtime == "virtual" and not work.data:  # Flower's mean of nothing is slow
        strategy.train_metrics_aggr_fn = lambda contents, key: MetricRecord()
    failure = 1 - (1 - experiment.crash_prob) * (1 - experiment.offline_prob)
    if 0 < failure < 1:
        tasks = math.log(_BAD_LUCK, failure) / experiment.num_clients
        strategy.patience = max(strategy.patience, math.ceil(tasks))
    return strategy


def build_fleet(experiment: Experiment, data: Data | None) -> Fleet:
    sizes = np.array([len(shard.train) for shard in shards(experiment, data)])
    lengths = experiment.local_epochs, experiment.local_steps, experiment.batch_size
    # Only a user's own client sends anything but the model.
    is_own = experiment.app or (experiment.local_training and data)
    payload = None if is_own else partial(_bytes_sent, experiment)
    return fleet_for(experiment, Workload(sizes, *lengths, payload))


def _bytes_sent(experiment: Experiment) -> int:
    return sum(values_of(each).nbytes for each in first_model(experiment).values())


def build_clients(experiment: Experiment, data: Data | None) -> Clients:
    # On a wall clock, the seconds that Numba needs to load would count as part of a task.
    fusing = experiment.runtime == "virtual"
    return Clients(experiment, data, partial(build_fleet, experiment, data), fusing)


def _name_of_run(experiment: Experiment) -> str:
    """The same for a longer run, which may extend it."""
    ends = ("num-server-rounds", "max-seconds", "staleness-decay")  # a function's values grow too
    return experiment.digest(without=ends)


def play(
    work: Work,
    grid: Grid,
    arrays: ArrayRecord,
    config: ConfigRecord | None = None,
    test: Callable[[ArrayRecord], dict[str, float]] | None = None,
) -> SemiAsyncResult:
    """The server's side of a run. `test` evaluates a model centrally."""
    experiment, clock = work.experiment, link_to(grid)
    is_central = work.data and experiment.fraction_evaluate == 0

    def evaluate(server_round: int, arrays: ArrayRecord) -> MetricRecord | None:
        if server_round == 0:
            return None
        paused_at = clock.now
        metrics = MetricRecord({**test(arrays)}) if test and is_central else None
        clock.sleep(paused_at + experiment.evaluation_seconds - clock.now)
        return metrics

    strategy = build_strategy(work)
    quiet: Any = _QUIET_ON_THE_VIRTUAL_CLOCK if clock.is_virtual else (logging.INFO,)
    with flower_log(*quiet):
        rounds = experiment.num_server_rounds
        return strategy.start(grid, arrays, rounds, experiment.timeout, config, config, evaluate)


def play_virtually(work: Work, workers: int = 1) -> SemiAsyncResult:
    experiment = work.experiment
    if experiment.app:
        return _play_app(work, workers) if work.data else _rehearse_app(experiment)
    if work.data:
        return _play_from(first_model(experiment), work, workers)
    if experiment.train and not experiment.is_built_in:
        with Snapshot(experiment.strategy):  # a rehearsal leaves no trace in a user's class
            if issubclass(experiment.strategy, UpdateRule):
                with suppress(Exception):  # it may look for its layers, or for 5,000 weights
                    return _play_from(_stand_in_model(experiment), work, workers)
            return _play_from(first_model(experiment), work, workers)
    return _play_from(_stand_in_model(experiment), work, workers)


def play_apart(work: Work, workers: int = 1) -> SemiAsyncResult:
    """For one of several runs, none of which may see what another left in a user's class."""
    with Snapshot(work.experiment.strategy):
        return play_virtually(work, workers)


def _play_from(arrays: ArrayRecord, work: Work, workers: int) -> SemiAsyncResult:
    experiment, data = work.experiment, work.data
    may_stack = (experiment.model or experiment.dataset.model) in DENSE_MODELS
    may_stack = may_stack and not (experiment.local_training or experiment.transform)
    if data and workers > 1 and not may_stack:  # they load torch while this process does
        for _ in range(workers - 1):
            helper_pool(workers).submit(preload, "safl.learning.training")
    clients = build_clients(experiment, data)
    workers = workers if clients.stack_size == 1 else 1
    grid = _virtual_grid(clients.app(), work, workers)
    with seeded(experiment.seed):
        return play(work, grid, arrays, test=partial(clients.test, workers=workers))


def _play_app(work: Work, workers: int) -> SemiAsyncResult:
    experiment, project = work.experiment, Project(Path(str(work.experiment.app)))
    clients = hosting.Clients(project, experiment.seed)
    config = project.run_config(experiment.app_config)
    grid = _virtual_grid(clients, work, workers, run_config=config)
    with flower_log(*_QUIET_ON_THE_VIRTUAL_CLOCK):
        play = partial(play_app, experiment, build_strategy(work), grid)
        return hosting.host(clients, grid, config, play)


def _rehearse_app(experiment: Experiment) -> SemiAsyncResult:
    """With none of its code, and so with no strategy of the user's, which may need its model."""
    name = experiment.name if experiment.is_built_in else "FedBuff"
    plain = experiment.replace(name=name, num_server_rounds=experiment.likely_rounds)
    plain = plain if experiment.is_built_in else plain.replace(strategy_options=None)
    return _play_from(_stand_in_model(plain), Work(plain), 1)


def _virtual_grid(app: Any, work: Work, workers: int, **more: Any) -> VirtualGrid:
    experiment = work.experiment
    return VirtualGrid(
        app,
        experiment.num_clients,
        build_fleet(experiment, work.data),
        node_poll_seconds=experiment.node_poll_seconds,
        seed=experiment.seed,
        workers=workers,
        **more,
    )


def first_model(experiment: Experiment) -> ArrayRecord:
    from safl.learning.training import initial_arrays

    return initial_arrays(experiment)


def _stand_in_model(experiment: Experiment) -> ArrayRecord:
    """What the rehearsal of a training run merges, so that a change to the rule shows."""
    if not experiment.train or experiment.is_plain_mean:
        return ArrayRecord()
    if experiment.strategy.sees_matrices:
        return ArrayRecord([np.sin(np.arange(12.0) ** 2).reshape(3, 4)])
    return ArrayRecord([np.linspace(-1, 1, 4)])


@contextmanager
def flower_log(level: int, silent_outcomes: tuple[str, ...] = ()) -> Iterator[None]:
    """Flower's warning that evaluation is off is left out, as the server then evaluates."""

    def is_told(record: logging.LogRecord) -> bool:
        is_about_evaluation = str(record.msg).startswith("fraction_evaluate is set to 0")
        return not is_about_evaluation and getattr(record, "outcome", None) not in silent_outcomes

    logger = logging.getLogger("flwr")
    before = logger.level
    logger.setLevel(max(level, before))
    logger.addFilter(is_told)
    try:
        yield
    finally:
        logger.removeFilter(is_told)
        logger.setLevel(before)
