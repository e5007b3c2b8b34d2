"""What a built-in strategy does on a few small, troubled fleets.

Any change to its constants or its formula shows here, and a refactor does not.
scripts/mutate_strategies.py measures that. A change to these trials outdates every stored run.
"""

import hashlib
import math
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np
from flwr.app import ArrayRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp

from safl.arrays import as_record, values_of
from safl.experiments.assembly import flower_log
from safl.fleet import Fleet
from safl.fleet.emulation import RESOURCES
from safl.seeds import keyed_rng
from safl.strategies.fadas import FADAS
from safl.strategies.fedcompass import FedCompass
from safl.strategies.levelled import Levelled
from safl.strategies.mean import Mean
from safl.strategies.rule import RememberingRule
from safl.strategies.sasafl import SASAFL
from safl.strategies.semiasync import SemiAsync
from safl.strategies.settings import OF_THE_LOOP
from safl.strategies.strategy import Strategy
from safl.virtual.grid import VirtualGrid

_LAYERS = {"wide": (3, 5), "tall": (6, 2, 2), "bias": (3,), "norm.running_var": (2,)}
_SPEEDS = (0.3, 1.0, 0.5, 4.5, 1.1, 2.0, 0.4, 9.0)  # usual seconds for a task, by client in turn
_SILENT = 100  # above every level of the log


class _Trial(NamedTuple):
    nodes: int
    rounds: int
    degree: int
    keywords: dict[str, Any] = {}  # noqa: RUF012  Each goes to the strategies that take it.
    only_for: type = Strategy  # what only one family can show costs the others no time
    layers: dict[str, tuple[int, ...]] = {"bias": (3,)}  # noqa: RUF012
    scale: float = 1.0  # of the first weights
    speeds: tuple[float, ...] = _SPEEDS
    spread: float = 0.4  # σ of a task's log time
    crash_prob: float = 0.0
    timeout: float = 60.0
    wild: float = 0.0  # what one client sends in rounds 2 and 3; other tasks train to the end


_AT_ONCE = {"polling_interval": 0}
_TROUBLED = {
    **{"fraction_train": 0.5, "fraction_evaluate": 0.3, "round_deadline": 2.5, **_AT_ONCE},
    **{"max_staleness": 4, "staleness_decay": "polynomial", "lag_tolerance": 3},
    **{"server_learning_rate": 0.7, "most_boost": 1},
}
_BY_LOSS = {
    "fraction_evaluate": 0.3,
    "evaluate_every": 1,
    "lag_tolerance": 3,
    "steps_per_epoch": 20,
}
_TRIALS = (
    _Trial(8, 30, 3, layers=_LAYERS, crash_prob=0.15),
    _Trial(11, 16, 2, _TROUBLED, layers=_LAYERS, crash_prob=0.3, timeout=4),
    _Trial(5, 14, 1, {"polling_interval": 0.4, "most_boost": 1.5}, layers=_LAYERS, scale=40),
    _Trial(5, 8, 1, {"fraction_train": 0.2, "lag_tolerance": 0}, crash_prob=0.3),
    _Trial(1, 12, 1, {"min_available_nodes": 1, "round_deadline": 0.2}),
    _Trial(3, 12, 1, crash_prob=0.85),
    _Trial(3, 8, 1, {"max_staleness": 1}),
    _Trial(5, 1, 5, layers={"too large to hold": (810_000,)}),
    _Trial(3, 12, 3, only_for=RememberingRule, speeds=(1,), wild=1e20),
    _Trial(1, 6, 1, {"min_available_nodes": 1}, SemiAsync, wild=1.7e308),
    _Trial(6, 30, 2, _AT_ONCE, Levelled, _LAYERS, scale=0, spread=0.02),
    _Trial(12, 25, 4, {"polling_interval": 0.002}, Levelled, speeds=(1,), spread=0.25),
    _Trial(400, 5, 70, _AT_ONCE, Levelled),
    _Trial(2, 1, 2, only_for=Levelled, layers={"two blocks": (520, 530)}),
    _Trial(4, 12, 2, {"server_learning_rate": 0.5, "epsilon": 0.3}, FADAS),
    _Trial(8, 60, 1, _AT_ONCE, FedCompass, crash_prob=0.1),
    _Trial(4, 20, 1, _AT_ONCE, FedCompass, speeds=(1, 3), spread=0),
    _Trial(8, 24, 2, _BY_LOSS, SASAFL),
)


@cache
def behaviour(kind: type[Strategy], **modes: Any) -> dict[str, Any]:
    """A digest of all schedules, and a few numbers of each trial's models."""
    with flower_log(_SILENT), np.errstate(all="ignore"):
        found = [_outcome(each, kind, modes) for each in _TRIALS if issubclass(kind, each.only_for)]
    times = hashlib.sha256(repr([times for times, _ in found]).encode()).hexdigest()[:16]
    return {"times": times, "models": [float(f"{x:.6g}") for _, xs in found for x in xs]}


def _outcome(trial: _Trial, kind: type[Strategy], modes: dict[str, Any]) -> tuple[Any, list[float]]:
    models: list[Any] = []

    def note(server_round: int, arrays: ArrayRecord) -> None:
        weights = np.concatenate([values_of(each).ravel() for each in arrays.values()])
        models.append(np.arcsinh(weights[:: 1 + len(weights) // 1000]))  # it tames wild ones

    rng = keyed_rng(0, "behaviour")
    first = as_record(
        (name, trial.scale * rng.random(shape)) for name, shape in trial.layers.items()
    )
    fleet = Fleet(partial(_latency, trial), trial.crash_prob, steps_per_task=100)
    grid = VirtualGrid(_app(trial), trial.nodes, fleet)
    strategy = _strategy(trial, kind, modes)
    if isinstance(merge := strategy.parts.merge, Mean):  # so that five large replies fold twice
        merge.replies_held, merge.bytes_held = 2, 15_000_000
    result = strategy.start(grid, first, trial.rounds, trial.timeout, evaluate_fn=note)
    path = np.nan_to_num(models)
    numbers = [
        np.abs(np.diff(path, axis=0)).sum(),
        np.abs(path[-1] + 1) @ np.arange(1, path.shape[1] + 1),
    ]
    evaluated = [round(each["loss"], 6) for each in result.evaluate_metrics_clientapp.values()]  # type: ignore[arg-type]
    return (result.schedule_digest(), evaluated), numbers


def _strategy(trial: _Trial, kind: type[Strategy], modes: dict[str, Any]) -> Strategy:
    taken = {*OF_THE_LOOP, *kind.keywords()} - kind.unused.keys()
    keywords: dict[str, Any] = {"fraction_evaluate": 0.0, "evaluate_every": 5, **trial.keywords}
    keywords["semiasync_deg"] = kind.fixed_degree(trial.nodes, 1) or trial.degree
    return kind(**{name: value for name, value in keywords.items() if name in taken}, **modes)


def _latency(trial: _Trial, client: int, task: int) -> float:
    noise = keyed_rng(0, "trial", client, task).lognormal(0, trial.spread)
    return trial.speeds[client % len(trial.speeds)] * (1 + client / 1000) * noise


def _app(trial: _Trial) -> ClientApp:
    app = ClientApp()

    @app.train()
    def train(message: Message, context: Context) -> Message:
        config: Any = message.content["config"]
        sent: Any = message.content["arrays"]
        client, number = _client(context), config["server-round"]
        arrays = as_record(
            (n, _trained(trial, client, config, values_of(x))) for n, x in sent.items()
        )
        loss = (1 + 0.2 * math.sin(number) + 0.05 * math.sin(client)) / number**0.3
        return _reply(
            message, context, {"train_loss": {9: 0.0, 11: 50.0}.get(number, loss)}, arrays
        )

    @app.evaluate()
    def evaluate(message: Message, context: Context) -> Message:
        return _reply(message, context, {"loss": float(_client(context))})

    @app.query(RESOURCES)
    def estimate(message: Message, context: Context) -> Message:
        return _reply(message, context, {"expected-seconds": _latency(trial, _client(context), 0)})

    return app


def _trained(trial: _Trial, client: int, config: Any, values: Any) -> Any:
    """A noisy step toward the client's own best model."""
    if trial.wild:
        is_wild = client == 0 and config["server-round"] in (2, 3)
        return np.full(values.shape, trial.wild if is_wild else 1.0 + client)
    if values.ndim == 1 and values.size > 1000:
        return values + client
    rate = 0.3 * config.get("learning-rate-scale", 1) / (1 + config.get("proximal-mu", 0))
    rng = keyed_rng(0, "lesson", client, config["server-round"], config.get("dispatch", 0))
    best = 2 * np.cos(np.arange(values.size) ** 2 + client / 4).reshape(values.shape)
    return values + rate * (best + rng.normal(0, 0.3, values.shape) - values)


def _client(context: Context) -> int:
    return int(context.node_config["partition-id"])


def _reply(
    message: Message, context: Context, metrics: dict[str, Any], arrays: ArrayRecord | None = None
) -> Message:
    examples = 10 + 7 * (_client(context) % 5)
    content = RecordDict({"metrics": MetricRecord({"num-examples": examples, **metrics})})
    if arrays is not None:
        content["arrays"] = arrays
    return Message(content, reply_to=message)
