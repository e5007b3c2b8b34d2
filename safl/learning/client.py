"""An experiment's ClientApp, the same on every runtime."""

from typing import Any, cast

from flwr.app import ArrayRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.clientapp.typing import Mod

from safl.experiment import Experiment
from safl.learning.data import Data
from safl.learning.splits import Shard, shards
from safl.seeds import keyed_rng


def client_app(
    experiment: Experiment, data: Data | None, mods: list[Mod] | None = None
) -> ClientApp:
    """Without `data`, clients return the model untrained, and torch is never loaded."""
    app = ClientApp(mods=mods)

    def shard_of(context: Context) -> Shard:
        return shards(experiment, data)[_client(context)]

    if data is None:

        @app.train()
        def echo(message: Message, context: Context) -> Message:
            return _reply(message, len(shard_of(context).train), {}, _model_in(message))

        return app

    from safl.learning import training

    @app.train()
    def train(message: Message, context: Context) -> Message:
        config: Any = message.content["config"]
        client, rows = _client(context), shard_of(context).train
        rng = keyed_rng(experiment.seed, "batches", client, config["server-round"])
        mu = config.get("proximal-mu", 0.0)
        arrays, loss = training.train(_model_in(message), data.train, rows, experiment, mu, rng)
        return _reply(message, len(rows), {"train_loss": loss}, arrays)

    @app.evaluate()
    def evaluate(message: Message, context: Context) -> Message:
        rows = shard_of(context).held_out
        metrics = training.evaluate(_model_in(message), data.train, rows, experiment.dataset)
        return _reply(message, len(rows), metrics)

    return app


def _client(context: Context) -> int:
    return int(context.node_config["partition-id"])


def _model_in(message: Message) -> ArrayRecord:
    return cast(ArrayRecord, message.content["arrays"])


def _reply(
    message: Message, examples: int, metrics: dict[str, float], arrays: ArrayRecord | None = None
) -> Message:
    content = RecordDict({"metrics": MetricRecord({**metrics, "num-examples": examples})})
    if arrays is not None:
        content["arrays"] = arrays
    return Message(content, reply_to=message)
