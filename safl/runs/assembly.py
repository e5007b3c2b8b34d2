"""Builds an experiment's fleet and strategy, and plays it on a grid."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np
from flwr.app import ArrayRecord, ConfigRecord, MetricRecord
from flwr.serverapp import Grid

from safl.experiment import Experiment
from safl.fleet import TwoSpeedFleet
from safl.learning.client import client_app
from safl.learning.data import Data
from safl.learning.splits import shards
from safl.runtimes.execution import isolated
from safl.runtimes.virtual import VirtualGrid
from safl.server.link import link_to
from safl.server.tables import SemiAsyncResult
from safl.strategies.fedproxsasync import FedProxSaSync
from safl.strategies.fedsasync import FedSaSync

OnRound = Callable[[], object]


def build_fleet(experiment: Experiment, data: Data | None) -> TwoSpeedFleet:
    sizes = np.array([len(shard.train) for shard in shards(experiment, data)])
    return TwoSpeedFleet(
        relative_shard_sizes=(sizes / sizes.mean()).tolist(),
        number_slow=experiment.number_slow,
        local_epochs=experiment.local_epochs,
        fast_compute_seconds=experiment.fast_compute_seconds,
        slow_compute_seconds=experiment.slow_compute_seconds,
        slow_sleep_seconds=experiment.slow_sleep_seconds,
        compute_spread=experiment.compute_spread,
        startup_seconds=experiment.startup_seconds,
        seed=experiment.seed,
    )


def build_strategy(experiment: Experiment, evaluates: bool) -> FedSaSync:
    proximal = {"proximal_mu": experiment.proximal_mu} if experiment.proximal_mu else {}
    return (FedProxSaSync if proximal else FedSaSync)(
        semiasync_deg=experiment.degree,
        polling_interval=experiment.polling_interval,
        staleness_decay=experiment.staleness_decay,
        max_staleness=experiment.max_staleness,
        max_seconds=experiment.max_seconds,
        seed=experiment.seed,
        fraction_train=experiment.fraction_train,
        fraction_evaluate=experiment.fraction_evaluate if evaluates else 0.0,
        min_available_nodes=experiment.num_clients,
        **proximal,
    )


def play(
    experiment: Experiment,
    data: Data | None,
    grid: Grid,
    arrays: ArrayRecord,
    config: ConfigRecord | None = None,
    on_round: OnRound = lambda: None,
) -> SemiAsyncResult:
    """The server's side of a run. Without `data` nothing is evaluated, but it takes as long."""
    clock = link_to(grid)

    def after_round(server_round: int, arrays: ArrayRecord) -> MetricRecord | None:
        if server_round == 0:
            return None
        paused_at, metrics = clock.now, None
        if data and experiment.fraction_evaluate == 0:
            metrics = _evaluate_on_test_set(experiment, data, arrays)
        clock.sleep(paused_at + experiment.evaluation_seconds - clock.now)
        on_round()
        return metrics

    with _flower_log_level(logging.ERROR):  # its warning that evaluation is off would be wrong
        strategy = build_strategy(experiment, evaluates=data is not None)
    with _flower_log_level(logging.WARNING):
        rounds = experiment.num_server_rounds
        return strategy.start(grid, arrays, rounds, experiment.timeout, config, config, after_round)


def play_virtually(
    experiment: Experiment, data: Data | None, workers: int = 1, on_round: OnRound = lambda: None
) -> SemiAsyncResult:
    """A run on the virtual clock. Without `data` it computes nothing and gives the schedule."""
    grid = VirtualGrid(
        client_app(experiment, data),
        experiment.num_clients,
        build_fleet(experiment, data),
        seed=experiment.seed,
        workers=workers,
    )
    arrays = first_model(experiment) if data else ArrayRecord()
    return play(experiment, data, grid, arrays, on_round=on_round)


def first_model(experiment: Experiment) -> ArrayRecord:
    from safl.learning.training import initial_arrays

    return initial_arrays(experiment)


def _evaluate_on_test_set(experiment: Experiment, data: Data, arrays: ArrayRecord) -> MetricRecord:
    from safl.learning.training import evaluate

    with isolated():
        rows = np.arange(len(data.test.labels))
        return MetricRecord({**evaluate(arrays, data.test, rows, experiment.dataset)})


@contextmanager
def _flower_log_level(level: int) -> Iterator[None]:
    logger = logging.getLogger("flwr")
    before = logger.level
    logger.setLevel(max(level, before))
    try:
        yield
    finally:
        logger.setLevel(before)
