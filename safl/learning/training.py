"""Local training and evaluation."""

import math
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from flwr.app import ArrayRecord
from numpy.typing import NDArray
from torch import Tensor

from safl.arrays import as_record, values_of
from safl.errors import SaflError
from safl.experiment import Experiment
from safl.learning.data import Data, Examples
from safl.learning.descent import Descent
from safl.learning.models import new_model
from safl.learning.network import Network, exactly
from safl.learning.splits import Rows

_EVALUATION_ROWS, _EVALUATION_VALUES = 200, 150_000  # a batch has at least so many of both
_GPU_BATCH_FACTOR = 5


class Lesson(NamedTuple):
    """One client's task."""

    arrays: ArrayRecord
    rows: Rows
    rng: np.random.Generator | None  # needed only if rows are shuffled or drawn
    learning_rate: float
    proximal_mu: float = 0.0


class Trained(NamedTuple):
    arrays: ArrayRecord
    loss: float  # the mean over the task's examples


class Scores(NamedTuple):
    loss: float  # the mean over the rows
    accuracies: NDArray[np.float64]  # of each row

    @property
    def metrics(self) -> dict[str, float]:
        accuracy = round(float(self.accuracies.sum()), 9) / len(self.accuracies)
        return {"loss": self.loss, "accuracy": accuracy}


def initial_arrays(experiment: Experiment) -> ArrayRecord:
    return _arrays_of(new_model(experiment.model, experiment.dataset, experiment.seed).state_dict())


class Learner:
    """One model in memory, which takes each client's weights in turn."""

    def __init__(self, experiment: Experiment, data: Data) -> None:
        self.experiment, self.device = experiment, _device(experiment.device)
        self._data, self._spec = data, experiment.dataset
        model = new_model(experiment.model, self._spec, experiment.seed).to(self.device)
        self._takes_raw_pixels = getattr(model, "takes_raw_pixels", False)
        self.network = Network(model, self._spec, *self._sample())
        self.state = self.network.module.state_dict()

    def train(self, lesson: Lesson) -> Trained:
        return self.train_on(lesson, self.batches(lesson))

    def train_on(self, lesson: Lesson, batches: list[Rows]) -> Trained:
        network = self._network_with(lesson.arrays, training=True)
        weights: list[Tensor] = [each for each in network.module.parameters() if each.requires_grad]
        descent = Descent(weights, self.experiment, lesson.learning_rate, lesson.proximal_mu)
        losses = []
        if self.device.type == "cuda":  # for dropout
            torch.cuda.manual_seed(torch.initial_seed())
        with exactly(self.device):
            for batch in batches:
                inputs, labels = self.tensors(batch)
                loss = network.loss(network(inputs), labels).mean()
                descent.step(loss)
                losses.append(loss.detach())
        mean = np.average(torch.stack(losses).tolist(), weights=list(map(len, batches)))
        return Trained(_arrays_of(self.state), float(mean))

    @torch.no_grad()
    def evaluate(self, arrays: ArrayRecord, rows: Rows, split: str = "train") -> Scores:
        network = self._network_with(arrays, training=False)
        size = max(_EVALUATION_ROWS, _EVALUATION_VALUES // math.prod(self._spec.row_shape))
        size *= 1 if self.device.type == "cpu" else _GPU_BATCH_FACTOR
        losses, accuracies = [], []
        with exactly(self.device):
            for batch in _cut(rows, size):
                inputs, labels = self.tensors(batch, split)
                outputs = network(inputs)
                losses.append(network.loss(outputs, labels).float().mean().expand(len(batch)))
                accuracies.append(_by_row(network.accuracy(outputs, labels), len(batch)))
        both = torch.stack([torch.cat(losses), torch.cat(accuracies)]).cpu().double().numpy()
        return Scores(float(both[0].mean()), both[1])

    def batches(self, lesson: Lesson) -> list[Rows]:
        experiment, rows, rng = self.experiment, lesson.rows, lesson.rng
        if rng and experiment.local_steps:
            return list(rng.choice(rows, (experiment.local_steps, experiment.batch_size)))
        if rng and experiment.shuffle:
            orders = (rng.permutation(rows) for _ in range(experiment.local_epochs))
            return [batch for order in orders for batch in self._epoch(order)]
        return self._epoch(rows) * experiment.local_epochs

    def tensors(self, rows: Rows | Tensor, split: str = "train") -> tuple[Tensor, Tensor]:
        """`rows` may have any shape, which the inputs and labels then begin with."""
        inputs, labels = (_take(values, rows) for values in self._examples[split])
        return self._as_input(inputs), labels

    def _epoch(self, rows: Rows) -> list[Rows]:
        batches = _cut(rows, self.experiment.batch_size)
        if self.network.normalises_batches and len(batches) > 1 and len(batches[-1]) == 1:
            batches[-2:] = [np.concatenate(batches[-2:])]  # one row has no variance
        return batches

    def _as_input(self, inputs: Tensor) -> Tensor:
        if inputs.dtype != torch.uint8:
            return inputs
        pixels = inputs.float()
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

    def _network_with(self, arrays: ArrayRecord, training: bool) -> Network:
        for name, tensor in self.state.items():
            tensor.copy_(torch.from_numpy(values_of(arrays[name]).copy()), non_blocking=True)
        self.network.module.train(training)
        return self.network


def _device(name: str) -> torch.device:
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


def _arrays_of(state: dict[str, Tensor]) -> ArrayRecord:
    return as_record((name, tensor.numpy(force=True)) for name, tensor in state.items())


def _cut(rows: Rows, size: int) -> list[Rows]:
    return [rows[start : start + size] for start in range(0, len(rows), size)]
