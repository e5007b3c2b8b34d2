"""A user's `local_training(model, batches, task)`, in place of the built-in SGD."""

import io
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from flwr.app import ArrayRecord, ConfigRecord, MetricRecord, RecordDict
from torch import Tensor

from safl.arrays import as_record, values_of
from safl.errors import SaflError
from safl.fleet.emulation import UPLOAD_RECORD
from safl.learning.training import Learner, Lesson, arrays_of, as_numpy
from safl.server import codec
from safl.server.replies import EXTRAS_RECORD

_STATE_RECORD, _TENSOR = "safl.state", "safl.tensor"


@dataclass(slots=True)
class Task:
    """What `local_training` knows of its task, and what it leaves or sends beside the model."""

    client: int
    round: int
    learning_rate: float
    config: dict[str, Any]  # from the server
    rng: np.random.Generator
    received: dict[str, Tensor]  # the server's arrays beside the model
    state: dict[Any, Any] = field(default_factory=dict)  # it stays with this client
    reply: dict[str, Any] = field(default_factory=dict)  # arrays for the server
    upload_bytes: float | None = None  # for a reply that would be compressed


@dataclass(frozen=True)
class Batches:
    """One pass over it is the whole task, with all its epochs. Another pass is drawn afresh."""

    _learner: Learner
    _lesson: Lesson

    def __iter__(self) -> Iterator[tuple[Tensor, Tensor]]:
        for rows in self._learner.batches(self._lesson):
            inputs, targets = self._learner.training_batch(rows, self._lesson)
            yield inputs.contiguous(), targets

    def __len__(self) -> int:
        lesson = self._lesson
        return lesson.steps or len(self._learner.batches(lesson._replace(rng=None)))


def train_by_own_loop(
    learner: Learner, lesson: Lesson, task: Task, kept: RecordDict
) -> dict[str, Any]:
    """The records of the reply. `kept` is the node's state, which Flower keeps between tasks."""
    settings = learner.settings
    if _STATE_RECORD in kept:
        saved: Any = kept[_STATE_RECORD]["data"]
        task.state = _with_tensors(codec.load(io.BytesIO(saved)), learner.device)
    with learner.lent(lesson.arrays) as model:
        told = settings.resolved(settings.local_training)(model, Batches(learner, lesson), task)
        # The reply and the state may hold the model's own tensors, which are about to be reset.
        records = {"arrays": arrays_of(model), "metrics": _metrics(told, len(lesson.rows))}
        if task.reply:
            records[EXTRAS_RECORD] = _extras(task.reply)
        if task.state or _STATE_RECORD in kept:
            kept[_STATE_RECORD] = ConfigRecord({"data": _packed(task.state)})
    if (size := task.upload_bytes) is not None:
        if not 0 <= size < np.inf:
            raise SaflError(f"task.upload_bytes must be 0 or more, not {size}.")
        records[UPLOAD_RECORD] = ConfigRecord({"bytes": float(size)})
    return records


def as_tensors(arrays: Mapping[str, Any], device: torch.device) -> dict[str, Tensor]:
    return {name: torch.tensor(values_of(each), device=device) for name, each in arrays.items()}


def _metrics(told: Any, examples: int) -> MetricRecord:
    try:
        numbers = {n: v.tolist() if hasattr(v, "tolist") else v for n, v in (told or {}).items()}
        return MetricRecord({"num-examples": examples, **numbers})
    except AttributeError, TypeError, RuntimeError:
        raise SaflError(
            "local_training must train the model in place, and return None or a dict of numbers "
            f"such as {{'train_loss': 0.3}}, not {told!r:.80}."
        ) from None


def _extras(reply: Mapping[str, Any]) -> ArrayRecord:
    arrays = {
        n: as_numpy(n, v) if isinstance(v, Tensor) else np.asarray(v) for n, v in reply.items()
    }
    for name, values in arrays.items():
        if not isinstance(name, str) or values.dtype.kind not in "biufc":
            raise SaflError(
                f"task.reply must hold arrays of numbers by name, and {name!r} does not."
            )
    return as_record(arrays.items())


def _packed(state: Any) -> bytes:
    try:
        codec.dump(_without_tensors(state), file := io.BytesIO())
    except TypeError as error:
        raise SaflError(
            f"task.state holds only numbers, strings, arrays, tensors and containers of them. "
            f"{error} Of a model or an optimiser, keep its state_dict()."
        ) from None
    return file.getvalue()


def _without_tensors(value: Any) -> Any:
    if isinstance(value, Tensor):
        return {_TENSOR: (as_numpy("task.state", value), str(value.dtype), value.is_cpu)}
    if isinstance(value, dict):
        return {key: _without_tensors(each) for key, each in value.items()}
    return type(value)(map(_without_tensors, value)) if type(value) in (list, tuple) else value


def _with_tensors(value: Any, device: torch.device) -> Any:
    if isinstance(value, dict) and _TENSOR in value:
        values, kind, is_cpu = value[_TENSOR]
        dtype = getattr(torch, kind.removeprefix("torch."))
        return torch.from_numpy(values).to("cpu" if is_cpu else device, dtype)
    if isinstance(value, dict):
        return {key: _with_tensors(each, device) for key, each in value.items()}
    if type(value) in (list, tuple):
        return type(value)(_with_tensors(each, device) for each in value)
    return value
