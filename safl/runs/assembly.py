"""Builds an experiment's strategy, and plays it on a grid."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from flwr.app import ArrayRecord, ConfigRecord, MetricRecord
from flwr.serverapp import Grid

from safl.experiment import Experiment
from safl.fleet import build_fleet
from safl.learning.client import client_app
from safl.learning.data import Data
from safl.runtimes.execution import isolated
from safl.runtimes.virtual import VirtualGrid
from safl.server.link import link_to
from safl.server.tables import SemiAsyncResult
from safl.strategies.fedproxsasync import FedProxSaSync
from safl.strategies.fedsasync import FedSaSync

OnRound = Callable[[], object]


def _do_nothing() -> None:
    pass


@dataclass(frozen=True)
class Work:
    """One run. Without `data` nothing is trained or evaluated, but it takes as long."""

    experiment: Experiment
    data: Data | None = None
    folder: Path | None = None  # for its checkpoint
    on_round: OnRound = _do_nothing


def build_strategy(work: Work) -> FedSaSync:
    experiment = work.experiment
    proximal = {"proximal_mu": experiment.proximal_mu} if experiment.proximal_mu else {}
    return (FedProxSaSync if proximal else FedSaSync)(
        semiasync_deg=experiment.degree,
        polling_interval=experiment.polling_interval,
        staleness_decay=experiment.staleness_decay,
        max_staleness=experiment.max_staleness,
        max_seconds=experiment.max_seconds,
        seed=experiment.seed,
        fraction_train=experiment.fraction_train,
        fraction_evaluate=experiment.fraction_evaluate if work.data else 0.0,
        min_available_nodes=experiment.min_available_nodes or experiment.num_clients,
        checkpoint_dir=work.folder,
        **proximal,
    )


def play(
    work: Work, grid: Grid, arrays: ArrayRecord, config: ConfigRecord | None = None
) -> SemiAsyncResult:
    """The server's side of a run."""
    experiment, data = work.experiment, work.data
    clock = link_to(grid)

    def after_round(server_round: int, arrays: ArrayRecord) -> MetricRecord | None:
        if server_round == 0:
            return None
        paused_at, metrics = clock.now, None
        if data and experiment.fraction_evaluate == 0:
            metrics = _evaluate_on_test_set(experiment, data, arrays)
        clock.sleep(paused_at + experiment.evaluation_seconds - clock.now)
        work.on_round()
        return metrics

    with _flower_log_level(logging.ERROR):  # its warning that evaluation is off would be wrong
        strategy = build_strategy(work)
    with _flower_log_level(logging.WARNING if clock.is_virtual else logging.INFO):
        rounds = experiment.num_server_rounds
        return strategy.start(grid, arrays, rounds, experiment.timeout, config, config, after_round)


def play_virtually(work: Work, workers: int = 1) -> SemiAsyncResult:
    experiment, data = work.experiment, work.data
    grid = VirtualGrid(
        client_app(experiment, data),
        experiment.num_clients,
        build_fleet(experiment, data),
        node_poll_seconds=experiment.node_poll_seconds,
        seed=experiment.seed,
        workers=workers,
    )
    arrays = first_model(experiment) if data else ArrayRecord()
    return play(work, grid, arrays)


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
