"""Plays an app's call of `start` with its own strategy, or with the experiment's in its place."""

from typing import Any

from flwr.app import ConfigRecord

from safl.apps.hosting import Start
from safl.apps.unchanged import Unchanged
from safl.experiments.experiment import Experiment
from safl.fleet.settings import USUAL_TIMEOUT
from safl.server.options import MAX_ROUNDS
from safl.server.tables import SemiAsyncResult
from safl.strategies.strategy import Strategy
from safl.virtual.grid import VirtualGrid

_OF_ITS_MESSAGES = (
    *("weighted_by_key", "arrayrecord_key", "configrecord_key", "min_evaluate_nodes"),
    *("train_metrics_aggr_fn", "evaluate_metrics_aggr_fn"),
)
_OF_THE_RUN = ("checkpoint_dir", "run_name", "on_round", "before_round", "patience")


def play_app(
    experiment: Experiment, built: Strategy, grid: VirtualGrid, start: Start
) -> SemiAsyncResult:
    """`built` is the experiment's strategy, which without a name only carries its settings."""
    strategy = _in_place_of(start, built) if experiment.name else _its_own(start, built)
    is_open = experiment.num_server_rounds == MAX_ROUNDS and experiment.max_seconds is None
    rounds = start.num_rounds if is_open else experiment.num_server_rounds
    timeout = start.timeout if experiment.timeout == USUAL_TIMEOUT else experiment.timeout
    train_config = start.train_config
    if experiment.name and (mu := getattr(start.strategy, "proximal_mu", None)) is not None:
        train_config = ConfigRecord({**(train_config or {}), "proximal-mu": mu})  # as FedProx sends

    def evaluate(server_round: int, arrays: Any) -> Any:
        grid.sleep(experiment.evaluation_seconds * bool(server_round))
        return start.evaluate_fn(server_round, arrays) if start.evaluate_fn else None

    configs = train_config, start.evaluate_config
    calls = evaluate, start.should_stop
    # Not a subclass's own `start`, which is what has brought the app here.
    return Strategy.start(strategy, grid, start.initial_arrays, rounds, timeout, *configs, *calls)


def _in_place_of(start: Start, built: Strategy) -> Strategy:
    """It reads and evaluates as the app's strategy does, or as the one inside a wrapper."""
    own = start.strategy
    own = own if hasattr(own, "weighted_by_key") else getattr(own, "strategy", own)
    kept = [*_OF_ITS_MESSAGES, *["fraction_evaluate"] * (built.fraction_evaluate == 1)]
    for each in (built, getattr(built, "strategy", built)):
        vars(each).update({name: getattr(own, name) for name in kept if hasattr(own, name)})
    return built


def _its_own(start: Start, built: Strategy) -> Strategy:
    strategy = start.strategy
    if not isinstance(strategy, Strategy):
        strategy = _in_place_of(start, Unchanged(strategy, polling_interval=built.polling_interval))
    vars(strategy).update({name: getattr(built, name) for name in _OF_THE_RUN})
    strategy.max_seconds = min(strategy.max_seconds, built.max_seconds)
    if built.evaluate_every > 1 or built.evaluation_interval:
        strategy.evaluate_every = built.evaluate_every
        strategy.evaluation_interval = built.evaluation_interval
    return strategy
