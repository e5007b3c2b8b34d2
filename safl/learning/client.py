"""The built-in ClientApp, the same on every runtime."""

import math
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from threading import get_ident
from typing import TYPE_CHECKING, Any, cast
from uuid import uuid4

import numpy as np
from flwr.app import ArrayRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.clientapp.typing import Mod

from safl.arrays import as_record, values_of
from safl.errors import SaflError
from safl.fleet import Fleet
from safl.fleet.emulation import LOCAL_STEPS, RESOURCES
from safl.learning.catalog import CNN_BYTES
from safl.learning.data import FEW_ROWS, Data, few_rows
from safl.learning.settings import TrainingSettings
from safl.learning.splits import Rows, Shard, shards
from safl.records import held_in, record, records_in, reply_to
from safl.seeds import keyed_rng
from safl.server.replies import EXTRAS_RECORD
from safl.virtual.ahead import StackingApp
from safl.virtual.crew import in_order
from safl.virtual.execution import isolated, seeded

if TYPE_CHECKING:
    from safl.learning.training import Learner, Lesson, Scores, Trained, Trainer

# A client's estimate of its time comes from tasks that no run reaches, so it foresees nothing.
_TRIAL_TASKS = range(2**30, 2**30 + 16)
_UNTRAINED_AT_ONCE = 16
_ROUNDS_TRIED = 64  # a rehearsal tries the user's code once in each of so many
_TEST_BLOCK_VALUES, _FEWEST_TEST_BLOCK_ROWS = 4_000_000, 150


@dataclass
class _Prepared:
    """What a process works out once for a run. An app may be sent to it anew with each message."""

    run: str
    settings: TrainingSettings
    data: Data | None
    build_fleet: Callable[[], Fleet]
    fusing: bool
    tried: dict[int, Any] = field(default_factory=dict)  # by round
    trial_state: RecordDict = field(default_factory=RecordDict)

    @cached_property
    def trial(self) -> tuple[Learner, ArrayRecord]:
        from safl.learning.training import Learner, initial_arrays

        settings = self.settings
        return Learner(settings, few_rows(settings.dataset_name), False), initial_arrays(settings)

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
    def learner(self) -> Learner:
        from safl.learning.training import Learner

        return Learner(self.settings, cast(Data, self.data), self.fusing)

    @cached_property
    def trainer(self) -> Trainer:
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
        if self._settings.local_training:
            records = self._by_own_loop(self._prepared().learner, lesson, message, context)
            return reply_to(message, record(RecordDict, records))
        return _trained_reply(message, lesson, *self._prepared().learner.train([lesson]))

    def answer_all(self, asked: Sequence[tuple[Message, Context]]) -> list[Message]:
        if not self._data:
            return [self.pretend(*each) for each in asked]
        lessons = [self._lesson(*each) for each in asked]
        with isolated():
            trained = self._prepared().trainer.train(lessons)
        return list(
            map(_trained_reply, [message for message, _ in asked], lessons, trained, strict=True)
        )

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

    def _test_on(self, arrays: ArrayRecord, rows: Rows) -> Scores:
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
        reply = _reply(message, examples, {"train_loss": own / config["server-round"]}, moved)
        if self._settings.local_training or self._settings.transform:
            metrics, others = self._tried(message, context)
            records_in(reply).update(others)
            held_in(records_in(reply)["metrics"]).update(metrics)
        return reply

    def _tried(self, message: Message, context: Context) -> tuple[dict[str, Any], dict[str, Any]]:
        """The form of what the user's code adds to a reply, from one step on a few rows."""
        tried = self._prepared().tried
        number = min(records_in(message)["config"]["server-round"], _ROUNDS_TRIED)
        if number not in tried:
            try:
                tried[number] = _emptied(self._on_trial(message, context, steps=1))
            except Exception:  # it may need more batches than one
                with _blaming_own_code():
                    records = self._on_trial(message, context)
                tried |= dict.fromkeys(range(number, _ROUNDS_TRIED + 1), _emptied(records))
        return tried[number]

    def _on_trial(self, message: Message, context: Context, **changes: int) -> dict[str, Any]:
        prepared, lesson = self._prepared(), self._lesson(message, context)
        learner, arrays = prepared.trial
        rows, rng = np.arange(len(lesson.rows)) % FEW_ROWS, np.random.default_rng(0)
        lesson = lesson._replace(arrays=arrays, rows=rows, rng=rng, **changes)  # type: ignore[arg-type]
        with seeded(0):
            if self._settings.local_training:
                on_trial = replace(context, state=prepared.trial_state)
                return self._by_own_loop(learner, lesson, message, on_trial)
            return {"metrics": {}, "arrays": learner.train([lesson])}

    def _by_own_loop(
        self, learner: Learner, lesson: Lesson, message: Message, context: Context
    ) -> dict[str, Any]:
        from safl.learning.own_loop import Task, as_tensors, train_by_own_loop

        sent, client = records_in(message), _client(context)
        config = dict(sent["config"])
        rng = keyed_rng(self._settings.seed, "own loop", client, *_task_key(config))
        received = as_tensors(sent.get(EXTRAS_RECORD, {}), learner.device)
        task = Task(client, config["server-round"], lesson.learning_rate, config, rng, received)
        return train_by_own_loop(learner, lesson, task, context.state)

    def evaluate(self, message: Message, context: Context) -> Message:
        if not len(rows := self._shard(context).held_out):
            return _reply(message, 0, {})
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

    def _lesson(self, message: Message, context: Context) -> Lesson:
        from safl.learning.training import Lesson

        settings, config = self._settings, held_in(records_in(message)["config"])
        rows = self._shard(context).train
        task = _client(context), *_task_key(config)
        rate = settings.learning_rate * config.get("learning-rate-scale", 1)
        if settings.scale_by_shard:
            rate *= len(rows) / self._prepared().training_rows
        steps = config.get(LOCAL_STEPS, settings.local_steps)
        rng = keyed_rng(settings.seed, "batches", *task) if settings.shuffle or steps else None
        changes = keyed_rng(settings.seed, "transform", *task) if settings.transform else None
        mu = config.get("proximal-mu", settings.proximal_mu)
        return Lesson(_model_in(message), rows, rng, rate, mu, steps, changes)

    def _prepared(self) -> _Prepared:
        prepared = _latest.get(get_ident())
        if prepared is None or prepared.run != self._run:
            prepared = _latest[get_ident()] = _Prepared(
                self._run, self._settings, self._data, self._build_fleet, self._fusing
            )
        return prepared


def _task_key(config: dict[str, Any]) -> list[int]:
    return [config[key] for key in ("server-round", "dispatch") if key in config]


@contextmanager
def _blaming_own_code() -> Iterator[None]:
    try:
        yield
    except SaflError:
        raise
    except Exception as error:
        place = traceback.extract_tb(error.__traceback__)[-1]
        raise SaflError(
            f"Your local_training or transform failed on a trial batch, in {place.name} at line "
            f"{place.lineno}: {type(error).__name__}: {error}"
        ) from error


def _emptied(records: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Its metrics and further records with plain values, as real ones differ by processor."""
    told = {n: v for n, v in records["metrics"].items() if n not in ("num-examples", "train_loss")}
    others = {name: each for name, each in records.items() if name not in ("metrics", "arrays")}
    if extras := others.get(EXTRAS_RECORD):
        others[EXTRAS_RECORD] = as_record(
            (n, np.ones_like(values_of(x))) for n, x in extras.items()
        )
    return {name: np.ones_like(value).tolist() for name, value in told.items()}, others


def _client(context: Context) -> int:
    return int(context.node_config["partition-id"])


def _model_in(message: Message) -> ArrayRecord:
    return records_in(message)["arrays"]


def _trained_reply(message: Message, lesson: Lesson, trained: Trained) -> Message:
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
