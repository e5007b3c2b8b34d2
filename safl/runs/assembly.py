"""Builds an experiment's strategy, and plays it on a grid."""

import logging
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np
from flwr.app import ArrayRecord, ConfigRecord, MetricRecord
from flwr.serverapp import Grid

from safl import own_code
from safl.errors import SaflError
from safl.experiment import Experiment
from safl.learning.catalog import DENSE_MODELS
from safl.learning.client import Clients
from safl.learning.data import Data
from safl.processes import worker_pool
from safl.runtimes.virtual import VirtualGrid
from safl.server.link import link_to
from safl.server.tables import SemiAsyncResult
from safl.speeds import build_fleet
from safl.strategies.aflsim import AREA, AFLSim
from safl.strategies.catalog import AVERAGING, STRATEGIES
from safl.strategies.fedavgm import SemiAsyncFedAvgM
from safl.strategies.fedproxsasync import FedProxSaSync
from safl.strategies.fedsasync import FedSaSync
from safl.strategies.forecast import Forecasting
from safl.strategies.levelled import Levelled
from safl.strategies.rule import UpdateRule

OnRound = Callable[[], object]

_SAME_NAME = (
    *("polling_interval", "staleness_decay", "max_staleness", "lag_tolerance", "round_deadline"),
    *("max_seconds", "evaluate_every", "evaluation_interval", "fraction_train", "min_train_nodes"),
)
_BAD_LUCK = 1e-12  # the chance in a round that emulated faults look like a broken fleet


def _do_nothing() -> None:
    pass


@dataclass(frozen=True)
class Work:
    """One run. Without `data` nothing is trained or evaluated, but it takes as long."""

    experiment: Experiment
    data: Data | None = None
    folder: Path | None = None  # for its checkpoint
    on_round: OnRound = _do_nothing


def strategy_class(experiment: Experiment) -> type[FedSaSync]:
    name = experiment.name
    if name in AVERAGING:
        return FedProxSaSync if experiment.proximal_mu else FedSaSync
    kind = own_code.resolve(f"safl.strategies.{STRATEGIES[name]}" if name in STRATEGIES else name)
    if not (isinstance(kind, type) and issubclass(kind, FedSaSync)):
        raise SaflError(
            f"name must be a subclass of safl.UpdateRule or safl.FedSaSync, and "
            f"{own_code.short_name(name)} is not."
        )
    return kind


def build_strategy(work: Work) -> FedSaSync:
    experiment = work.experiment
    kind, names = strategy_class(experiment), list(_SAME_NAME)
    names += ["proximal_mu"] * issubclass(kind, FedProxSaSync)
    names += ["server_learning_rate"] * issubclass(kind, UpdateRule | SemiAsyncFedAvgM)
    names += ["synchronous"] * issubclass(kind, AFLSim)
    names += ["memory"] * (issubclass(kind, AFLSim) and not issubclass(kind, AREA))
    keywords = {name: value for name in names if (value := getattr(experiment, name)) is not None}
    keywords |= experiment.strategy_options or {}
    try:
        with _flower_log(logging.ERROR):  # its warning that evaluation is off would be wrong
            strategy = kind(
                semiasync_deg=1 if issubclass(kind, Forecasting) else experiment.degree,
                seed=experiment.timing_seed,
                fraction_evaluate=experiment.fraction_evaluate if work.data else 0.0,
                min_available_nodes=experiment.min_available_nodes or experiment.num_clients,
                checkpoint_dir=work.folder,
                **keywords,
            )
    except TypeError as error:
        raise SaflError(
            f"{kind.__name__} does not take these settings or strategy-options: {error}"
        ) from None
    strategy.on_round = work.on_round
    if experiment.runtime == "virtual" and not work.data:  # Flower's mean of nothing is slow
        strategy.train_metrics_aggr_fn = lambda contents, key: MetricRecord()
    failure = 1 - (1 - experiment.crash_prob) * (1 - experiment.offline_prob)
    if 0 < failure < 1:
        tasks = math.log(_BAD_LUCK, failure) / experiment.num_clients
        strategy.patience = max(strategy.patience, math.ceil(tasks))
    return strategy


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
    # On the virtual clock, crashes and timeouts are what the settings ask for.
    quiet: Any = (logging.WARNING, ("crashed", "timeout")) if clock.is_virtual else (logging.INFO,)
    with _flower_log(*quiet):
        rounds = experiment.num_server_rounds
        return strategy.start(grid, arrays, rounds, experiment.timeout, config, config, evaluate)


def play_virtually(work: Work, workers: int = 1) -> SemiAsyncResult:
    experiment, data = work.experiment, work.data
    may_stack = (experiment.model or experiment.dataset.model) in DENSE_MODELS
    if data and workers > 1 and not may_stack:  # they load torch while this process does
        for _ in range(workers):
            worker_pool(workers).submit(_load_training)
    clients = Clients(experiment, data)
    workers = workers if clients.stack_size == 1 else 1
    grid = VirtualGrid(
        clients.app(),
        experiment.num_clients,
        build_fleet(experiment, data),
        node_poll_seconds=experiment.node_poll_seconds,
        seed=experiment.seed,
        workers=workers,
    )
    arrays = first_model(experiment) if data else _stand_in_model(experiment)
    return play(work, grid, arrays, test=partial(clients.test, workers=workers))


def _load_training() -> None:
    import_module("safl.learning.training")


def first_model(experiment: Experiment) -> ArrayRecord:
    from safl.learning.training import initial_arrays

    return initial_arrays(experiment)


def _stand_in_model(experiment: Experiment) -> ArrayRecord:
    """What the rehearsal of a training run merges, so that a change to the rule shows."""
    if not experiment.train or experiment.name in AVERAGING:
        return ArrayRecord()
    if issubclass(strategy_class(experiment), Levelled):  # it treats a matrix as one
        return ArrayRecord([np.sin(np.arange(12.0) ** 2).reshape(3, 4)])
    if experiment.name in STRATEGIES or issubclass(strategy_class(experiment), UpdateRule):
        return ArrayRecord([np.linspace(-1, 1, 4)])
    return first_model(experiment)  # such a strategy may look for its layers


@contextmanager
def _flower_log(level: int, silent_outcomes: tuple[str, ...] = ()) -> Iterator[None]:
    def is_told(record: logging.LogRecord) -> bool:
        return getattr(record, "outcome", None) not in silent_outcomes

    logger = logging.getLogger("flwr")
    before = logger.level
    logger.setLevel(max(level, before))
    logger.addFilter(is_told)
    try:
        yield
    finally:
        logger.removeFilter(is_told)
        logger.setLevel(before)
