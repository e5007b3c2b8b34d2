"""Local training and evaluation."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from flwr.app import ArrayRecord
from numpy.typing import NDArray
from torch import Tensor, nn

from safl.arrays import as_record, values_of
from safl.errors import SaflError
from safl.learning.data import Data
from safl.learning.descent import Descent
from safl.learning.examples import Examples
from safl.learning.models import new_model
from safl.learning.network import Network, exactly
from safl.learning.settings import TrainingSettings
from safl.learning.splits import Rows
from safl.own_code.snapshot import Snapshot

_EVALUATION_ROWS, _EVALUATION_VALUES = 200, 150_000  # a batch has at least so many of both
_GPU_BATCH_FACTOR = 5


class Lesson(NamedTuple):
    """One client's task."""

    arrays: ArrayRecord
    rows: Rows
    rng: np.random.Generator | None  # needed only if rows are shuffled or drawn
    learning_rate: float
    proximal_mu: float = 0.0
    steps: int | None = None  # in place of epochs
    transform_rng: np.random.Generator | None = None


class Trained(NamedTuple):
    arrays: ArrayRecord
    loss: float  # the mean over the task's examples


class Trainer(Protocol):
    size: int  # how many lessons it is best given at once

    def train(self, lessons: list[Lesson]) -> list[Trained]: ...


class Scores(NamedTuple):
    loss: float  # the mean over the rows
    accuracies: NDArray[np.float64]  # of each row

    @property
    def metrics(self) -> dict[str, float]:
        accuracy = round(float(self.accuracies.sum()), 9) / len(self.accuracies)
        return {"loss": self.loss, "accuracy": accuracy}


def initial_arrays(settings: TrainingSettings) -> ArrayRecord:
    return arrays_of(model_of(settings))


def model_of(settings: TrainingSettings) -> nn.Module:
    return new_model(settings.resolved(settings.model), settings.dataset, settings.seed)


def buffer_names(settings: TrainingSettings) -> set[str]:
    """The model's arrays that are not weights."""
    model = model_of(settings)
    return model.state_dict().keys() - dict(model.named_parameters(remove_duplicate=False)).keys()


class Learner:
    """One model in memory. Each task finds it as it was built, and loads its weights into it."""

    size = 1

    def __init__(self, settings: TrainingSettings, data: Data, fusing: bool = True) -> None:
        self.settings, self.device = settings, usable_device(settings.device)
        # Once it has freed so much, glibc keeps each batch's memory for the next one.
        np.empty(30_000_000, np.uint8)
        self._data, self._spec = data, settings.dataset
        model = model_of(settings).to(self.device)
        self._takes_raw_pixels = getattr(model, "takes_raw_pixels", False)
        self.network = Network(model, self._spec, *self._sample(), fusing)
        self._transform = settings.resolved(settings.transform)
        self._own_code = Snapshot([self._transform, settings.resolved(settings.local_training)])
        self.state = self.network.module.state_dict()

    def train(self, lessons: list[Lesson]) -> list[Trained]:
        return [self.train_on(lesson, self.batches(lesson)) for lesson in lessons]

    def train_on(self, lesson: Lesson, batches: list[Rows]) -> Trained:
        losses = []
        with self._network_with(lesson.arrays, training=True) as network:
            weights: list[Tensor] = list(network.module.parameters())
            descent = Descent(
                weights,
                self.settings,
                lesson.learning_rate,
                lesson.proximal_mu,
                network.is_known and self.device.type == "cpu",
            )
            for batch in batches:
                inputs, labels = self.training_batch(batch, lesson)
                loss = network.loss(network(inputs), labels).mean()
                descent.step(loss)
                losses.append(loss.detach())
            arrays = arrays_of(network.module)
        mean = np.average(torch.stack(losses).tolist(), weights=list(map(len, batches)))
        return Trained(arrays, float(mean))

    @torch.no_grad()
    def evaluate(self, arrays: ArrayRecord, rows: Rows, split: str = "train") -> Scores:
        losses, accuracies = [], []
        with self._network_with(arrays, training=False) as network:
            for batch in _cut(rows, self._evaluation_rows()):
                inputs, labels = self.tensors(batch, split)
                outputs = network(inputs)
                losses.append(network.loss(outputs, labels).float().mean().expand(len(batch)))
                accuracies.append(_by_row(network.accuracy(outputs, labels), len(batch)))
        both = torch.stack([torch.cat(losses), torch.cat(accuracies)]).cpu().double().numpy()
        return Scores(float(both[0].mean()), both[1])

    def batches(self, lesson: Lesson) -> list[Rows]:
        settings, rows, rng = self.settings, lesson.rows, lesson.rng
        if rng and (steps := lesson.steps or settings.local_steps):
            return list(rng.choice(rows, (steps, settings.batch_size)))
        if rng and settings.shuffle:
            orders = (rng.permutation(rows) for _ in range(settings.local_epochs))
            return [batch for order in orders for batch in self._epoch(order)]
        return self._epoch(rows) * settings.local_epochs

    def tensors(self, rows: Rows | Tensor, split: str = "train") -> tuple[Tensor, Tensor]:
        """`rows` may have any shape, which the inputs and labels then begin with."""
        inputs, labels = (_take(values, rows) for values in self._examples[split])
        return self._as_input(inputs), labels

    def training_batch(self, rows: Rows, lesson: Lesson) -> tuple[Tensor, Tensor]:
        inputs, labels = self.tensors(rows)
        if not self._transform:
            return inputs, labels
        changed = self._transform(inputs.contiguous(), lesson.transform_rng)
        if isinstance(changed, np.ndarray):
            changed = torch.from_numpy(changed.copy())
        if not (isinstance(changed, Tensor) and changed.shape[:1] == inputs.shape[:1]):
            found = getattr(changed, "shape", type(changed).__name__)
            raise SaflError(f"transform must return the batch's {len(rows)} inputs, not {found}.")
        return changed.to(inputs), labels

    @contextmanager
    def lent(self, arrays: ArrayRecord) -> Iterator[nn.Module]:
        """The model itself with these weights, for a user's loop."""
        with self._network_with(arrays, training=True) as network:
            if network.watched:
                vars(network.module)["forward"] = network.watched
            yield network.module

    def _evaluation_rows(self) -> int:
        """A larger batch is faster, but may change what a model or its loss gives."""
        if not self.network.is_by_row:
            return self.settings.batch_size
        rows = max(_EVALUATION_ROWS, _EVALUATION_VALUES // math.prod(self._spec.row_shape))
        return rows * (1 if self.device.type == "cpu" else _GPU_BATCH_FACTOR)

    def _epoch(self, rows: Rows) -> list[Rows]:
        batches = _cut(rows, self.settings.batch_size)
        if self.network.normalises_batches and len(batches) > 1 and len(batches[-1]) == 1:
            batches[-2:] = [np.concatenate(batches[-2:])]  # one row has no variance
        return batches

    def _as_input(self, inputs: Tensor) -> Tensor:
        if inputs.dtype != torch.uint8:
            return inputs
        # NumPy converts bytes several times as fast.
        pixels = (
            torch.from_numpy(inputs.numpy().astype(np.float32)) if inputs.is_cpu else inputs.float()
        )
        if not self._takes_raw_pixels:
            mean, std = self._spec.pixel_mean, self._spec.pixel_std
            pixels.mul_(1 / (255 * std)).sub_(mean / std)
        return pixels.movedim(-1, -3)

    def _sample(self) -> tuple[Tensor, Tensor]:
        """Six rows. Images are noise, so that no two are alike anywhere."""
        inputs, labels = (values[np.arange(6) % len(values)] for values in self._data.train)
        if inputs.ndim == 4:
            inputs = np.random.default_rng(0).integers(256, size=inputs.shape).astype(inputs.dtype)
        batch, targets = (torch.as_tensor(each, device=self.device) for each in (inputs, labels))
        return self._as_input(batch).clone(memory_format=torch.contiguous_format), targets

    @cached_property
    def _examples(self) -> dict[str, Any]:
        """A GPU holds them all. On the CPU, processes share the mapped files."""
        splits: dict[str, Examples] = {"train": self._data.train, "test": self._data.test}
        if self.device.type == "cpu":
            return splits
        return {
            name: [torch.tensor(values, device=self.device) for values in examples]
            for name, examples in splits.items()
        }

    @contextmanager
    def _network_with(self, arrays: ArrayRecord, training: bool) -> Iterator[Network]:
        state = {name: torch.from_numpy(values_of(each).copy()) for name, each in arrays.items()}
        with self.network.borrowed, self._own_code, exactly(self.device):
            self.network.module.load_state_dict(state)
            self.network.module.train(training)
            yield self.network


def usable_device(name: str) -> torch.device:
    try:
        return torch.empty(0, device=name).device
    except (RuntimeError, AssertionError) as error:
        cause = str(error).strip().splitlines()[0]
        raise SaflError(f"device={name} cannot be used here: {cause} Use device=cpu.") from None


def _take(values: Any, rows: Rows | Tensor) -> Tensor:
    if isinstance(values, Tensor):
        return values[torch.as_tensor(rows).to(values.device, non_blocking=True)]
    return torch.from_numpy(values.take(np.asarray(rows), axis=0))


def _by_row(values: Tensor, rows: int) -> Tensor:
    values = values.float()
    return values.reshape(rows, -1).mean(1) if values.ndim else values.expand(rows)


def arrays_of(model: nn.Module) -> ArrayRecord:
    return as_record((name, as_numpy(name, each)) for name, each in model.state_dict().items())


def as_numpy(name: str, tensor: Any) -> NDArray[Any]:
    if not isinstance(tensor, Tensor) or tensor.is_sparse or tensor.is_quantized:
        raise SaflError(
            f"Flower sends only dense arrays, and {name!r} is none. Make it one or, in a model, "
            "a buffer with persistent=False."
        )
    # NumPy has no bfloat16, and float32 holds each of its values.
    return (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).numpy(force=True)


def _cut(rows: Rows, size: int) -> list[Rows]:
    return [rows[start : start + size] for start in range(0, len(rows), size)]
