"""The built-in ClientApp, the same on every runtime."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from threading import get_ident
from typing import TYPE_CHECKING, Any, cast
from uuid import uuid4

import numpy as np
from flwr.app import ArrayRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.clientapp.typing import Mod

from safl.arrays import as_record, values_of
from safl.fleet import Fleet
from safl.fleet.emulation import RESOURCES
from safl.learning.catalog import CNN_BYTES
from safl.learning.data import Data
from safl.learning.settings import TrainingSettings
from safl.learning.splits import Rows, Shard, shards
from safl.records import held_in, record, records_in, reply_to
from safl.seeds import keyed_rng
from safl.virtual.ahead import StackingApp
from safl.virtual.crew import in_order
from safl.virtual.execution import isolated, seeded

if TYPE_CHECKING:
    from safl.learning.training import Learner, Lesson, Scores, Trained, Trainer

# A client's estimate of its time comes from tasks that no run reaches, so it foresees nothing.
_TRIAL_TASKS = range(2**30, 2**30 + 16)
_UNTRAINED_AT_ONCE = 16
_TEST_BLOCK_VALUES, _FEWEST_TEST_BLOCK_ROWS = 4_000_000, 150


@dataclass
class _Prepared:
    """What a process works out once for a run. An app may be sent to it anew with each message."""

    run: str
    settings: TrainingSettings
    data: Data | None
    build_fleet: Callable[[], Fleet]
    fusing: bool

    @cached_property
    def shards(self) -> list[Shard]:
        return shards(self.settings, self.data)

    @cached_property
    def training_rows(self) -> int:
        return sum(len(shard.train) for shard in self.shards)

    @cached_property
    def fleet(self) -> Fleet:
        return self.build_fleet()

    @cached_property
    def learner(self) -> "Learner":
        from safl.learning.training import Learner

        return Learner(self.settings, cast(Data, self.data), self.fusing)

    @cached_property
    def trainer(self) -> "Trainer":
        from safl.learning.stacking import fastest_trainer

        with isolated():
            return fastest_trainer(self.learner, max(len(shard.train) for shard in self.shards))


_latest: dict[int, _Prepared] = {}  # by thread


class Clients:
    """Without `data`, nothing is trained, and torch is never loaded."""

    def __init__(
        self,
        settings: TrainingSettings,
        data: Data | None,
        build_fleet: Callable[[], Fleet],
        fusing: bool,
    ) -> None:
        self._settings, self._data = settings, data
        self._build_fleet, self._fusing = build_fleet, fusing
        self._run = uuid4().hex

    def app(self, mods: list[Mod] | None = None) -> ClientApp:
        size = 1 if mods else self.stack_size
        app = StackingApp(size, self.answer_all) if size > 1 else ClientApp(mods=mods)
        app.train()(self.train if self._data else self.pretend)
        app.evaluate()(self.evaluate)
        app.query(RESOURCES)(self.estimate)
        return app

    @property
    def stack_size(self) -> int:
        """To find this out also tries the model on the data."""
        return self._prepared().trainer.size if self._data else _UNTRAINED_AT_ONCE

    def train(self, message: Message, context: Context) -> Message:
        lesson = self._lesson(message, context)
        return _trained_reply(message, lesson, *self._prepared().learner.train([lesson]))

    def answer_all(self, asked: Sequence[tuple[Message, Context]]) -> list[Message]:
        if not self._data:
            return [self.pretend(*each) for each in asked]
        lessons = [self._lesson(*each) for each in asked]
        with isolated():
            trained = self._prepared().trainer.train(lessons)
        return list(map(_trained_reply, [message for message, _ in asked], lessons, trained))

    def test(self, arrays: ArrayRecord, workers: int = 1) -> dict[str, float]:
        """On the whole test set. Its blocks are fixed, so the workers do not change the result."""
        from safl.learning.training import Scores

        labels, spec = cast(Data, self._data).test.labels, self._settings.dataset
        cost = math.prod(spec.row_shape) * max(1, arrays.count_bytes() / CNN_BYTES)
        count, size = len(labels), max(_TEST_BLOCK_VALUES // cost + 1, _FEWEST_TEST_BLOCK_ROWS)
        batch = self._settings.batch_size  # blocks are of whole batches
        batches = np.arange(0, count, batch)
        starts = np.array_split(batches, 2 * math.ceil(count / size / 2) if count > size else 1)
        blocks = [np.arange(s[0], min(s[-1] + batch, count)) for s in starts if len(s)]
        parts = in_order(partial(self._test_on, arrays), blocks, workers)
        loss = np.average([part.loss for part in parts], weights=list(map(len, blocks)))
        right = np.concatenate([part.accuracies for part in parts])
        metrics = Scores(float(loss), right).metrics
        if spec.has_classes and labels.ndim == 1:
            _, classes, sizes = np.unique(labels, return_inverse=True, return_counts=True)
            metrics["worst_class_accuracy"] = float((np.bincount(classes, right) / sizes).min())
        return metrics

    def _test_on(self, arrays: ArrayRecord, rows: Rows) -> "Scores":
        learner = self._prepared().learner
        seed = keyed_rng(self._settings.seed, "test", rows[0]).integers(2**32)
        with seeded(int(seed)):
            return learner.evaluate(arrays, rows, "test")

    def pretend(self, message: Message, context: Context) -> Message:
        """Returns the model or, as a stand-in for training, one that is typical of the client."""
        examples, arrays = len(self._shard(context).train), _model_in(message)
        if not self._settings.train:
            return _reply(message, examples, {}, arrays)
        config = held_in(records_in(message)["config"])
        own = (2 + math.sin(_client(context))) * config.get("learning-rate-scale", 1)
        models = ((name, values_of(array)) for name, array in arrays.items())
        moved = as_record((name, np.asarray(x / 2 + own, x.dtype)) for name, x in models)
        return _reply(message, examples, {"train_loss": own / config["server-round"]}, moved)

    def evaluate(self, message: Message, context: Context) -> Message:
        rows = self._shard(context).held_out
        scores = self._prepared().learner.evaluate(_model_in(message), rows)
        return _reply(message, len(rows), scores.metrics)

    def estimate(self, message: Message, context: Context) -> Message:
        latency = self._prepared().fleet.latency
        seconds = np.median([latency(_client(context), task) for task in _TRIAL_TASKS])
        return _reply(
            message, len(self._shard(context).train), {"expected-seconds": float(seconds)}
        )

    def _shard(self, context: Context) -> Shard:
        return self._prepared().shards[_client(context)]

    def _lesson(self, message: Message, context: Context) -> "Lesson":
        from safl.learning.training import Lesson

        settings, config = self._settings, held_in(records_in(message)["config"])
        rows = self._shard(context).train
        task = [config[key] for key in ("server-round", "dispatch") if key in config]
        rate = settings.learning_rate * config.get("learning-rate-scale", 1)
        if settings.scale_by_shard:
            rate *= len(rows) / self._prepared().training_rows
        is_random = settings.shuffle or settings.local_steps
        rng = keyed_rng(settings.seed, "batches", _client(context), *task) if is_random else None
        mu = config.get("proximal-mu", settings.proximal_mu)
        return Lesson(_model_in(message), rows, rng, rate, mu)

    def _prepared(self) -> _Prepared:
        prepared = _latest.get(get_ident())
        if prepared is None or prepared.run != self._run:
            prepared = _latest[get_ident()] = _Prepared(
                self._run, self._settings, self._data, self._build_fleet, self._fusing
            )
        return prepared


def _client(context: Context) -> int:
    return int(context.node_config["partition-id"])


def _model_in(message: Message) -> ArrayRecord:
    return records_in(message)["arrays"]


def _trained_reply(message: Message, lesson: "Lesson", trained: "Trained") -> Message:
    return _reply(message, len(lesson.rows), {"train_loss": trained.loss}, trained.arrays)


def _reply(
    message: Message, examples: int, metrics: dict[str, float], arrays: ArrayRecord | None = None
) -> Message:
    records: dict[str, Any] = {
        "metrics": record(MetricRecord, metrics | {"num-examples": examples})
    }
    if arrays is not None:
        records["arrays"] = arrays
    return reply_to(message, record(RecordDict, records))
