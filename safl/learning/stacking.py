"""Trains many clients at once, with `torch.vmap` over their stacked weights.

That pays where a step is mostly overhead: for a small model on the CPU, and for most on a GPU.
"""

import math
from collections import defaultdict
from collections.abc import Iterator
from contextlib import nullcontext, suppress
from itertools import chain, zip_longest
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.func import functional_call, vmap

from safl.arrays import as_record, values_of
from safl.learning.descent import Descent
from safl.learning.network import MISFITS, Network, exactly
from safl.learning.patches import ConvolutionAsProduct
from safl.learning.splits import Rows
from safl.learning.training import Learner, Lesson, Trained, Trainer, initial_arrays

_MOST_CLIENTS, _FEWEST_CLIENTS = 256, 8
_MOST_WORK_ON_CPU = 100_000  # weights × rows in a batch
# On a GPU: values in all clients' weights, and in all their batches.
_MOST_WEIGHTS, _MOST_INPUTS = 200_000_000, 10_000_000
_STEPS_PER_COPY = 256
_ROW_MULTIPLE = 16  # so that each client's rows are aligned alike, and sum to the same bits


class _WithLoss(nn.Module):
    """A model's own loss may use its weights, so it must see each client's."""

    def __init__(self, network: Network) -> None:
        super().__init__()
        self.module, self._loss = network.module, network.loss

    def forward(self, inputs: Tensor, labels: Tensor) -> Tensor:
        return self._loss(self.module(inputs), labels)


def fastest_trainer(learner: Learner, largest_shard: int) -> Trainer:
    """The one place that chooses among trainers."""
    stacker = Stacker(learner, largest_shard)
    return stacker if stacker.size > 1 and stacker.is_right() else learner


class Stacker:
    def __init__(self, learner: Learner, largest_shard: int) -> None:
        self._learner, settings = learner, learner.settings
        rows = min(settings.batch_size, math.inf if settings.local_steps else largest_shard)
        self._width = _ROW_MULTIPLE * math.ceil(rows / _ROW_MULTIPLE)
        self._with_loss = _WithLoss(learner.network)
        self.size = self._largest_stack()

    def train(self, lessons: list[Lesson]) -> list[Trained]:
        if self._width < self._learner.settings.batch_size and any(x.steps for x in lessons):
            return self._learner.train(lessons)  # drawn batches are wider than any shard
        plans = list(map(self._learner.batches, lessons))
        # Padding would enter BatchNorm's statistics, so there only equal plans stack.
        exact = self._learner.network.normalises_batches
        groups = defaultdict[Any, list[int]](list)
        for index in sorted(range(len(plans)), key=lambda index: -len(plans[index])):
            sizes = tuple(map(len, plans[index])) if exact else None
            groups[lessons[index].proximal_mu, sizes].append(index)
        trained: dict[int, Trained] = {}
        for group in groups.values():
            for start in range(0, len(group), self.size):
                stack = group[start : start + self.size]
                done = self._train_stack([lessons[i] for i in stack], [plans[i] for i in stack])
                trained |= dict(zip(stack, done, strict=True))
        return [trained[index] for index in range(len(lessons))]

    def _largest_stack(self) -> int:
        learner, settings = self._learner, self._learner.settings
        if not learner.network.can_stack or settings.transform or settings.local_training:
            return 1
        weights = sum(tensor.numel() for tensor in learner.state.values())
        if learner.device.type != "cpu":
            inputs = self._width * math.prod(settings.dataset.row_shape)
            return max(1, min(_MOST_CLIENTS, _MOST_WEIGHTS // weights, _MOST_INPUTS // inputs))
        is_dense = not any(tensor.ndim > 2 for tensor in learner.state.values())
        is_small = is_dense and weights * self._width <= _MOST_WORK_ON_CPU
        return _MOST_CLIENTS if is_small and settings.num_clients >= _FEWEST_CLIENTS else 1

    def is_right(self) -> bool:
        """Whether vmap takes the model, and its kernels agree with the plain ones.

        On the CPU, a client's result must also be the same to the bit in any company.
        """
        learner, arrays = self._learner, initial_arrays(self._learner.settings)
        plan = [np.arange(2), np.arange(2, 4)]
        lesson = Lesson(arrays, np.concatenate(plan), None, 1e-3)
        with suppress(*MISFITS):
            stacks = [self._train_stack([lesson] * size, [plan] * size) for size in (1, 7)]
            first, *others = (trained for stack in stacks for trained in stack)
            plain = learner.train_on(lesson, plan)
            pairs = zip(first.arrays.values(), plain.arrays.values(), strict=True)
            return (
                math.isclose(first.loss, plain.loss, rel_tol=1e-4)
                and all(np.allclose(a.numpy(), b.numpy(), 1e-3, 1e-5) for a, b in pairs)
                and (learner.device.type != "cpu" or all(other == first for other in others))
            )
        return False

    def _train_stack(self, lessons: list[Lesson], plans: list[list[Rows]]) -> list[Trained]:
        """The longest plans come first, so that the stack can narrow as clients finish."""
        learner, module = self._learner, self._learner.network.module
        # A stack of one would take other kernels, so the longest plan always has a twin.
        lessons, plans = [lessons[0], *lessons], [plans[0], *plans]
        whole = self._stacked_state(lessons)
        learnt = [name for name, weight in module.named_parameters() if weight.requires_grad]
        rates = torch.tensor([lesson.learning_rate for lesson in lessons], device=learner.device)
        weights = [whole[name] for name in learnt]
        descent = Descent(weights, learner.settings, rates, lessons[0].proximal_mu)
        # Tied weights stand under several names, and functional_call wants only the first.
        distinct = [name for name, _ in (*module.named_parameters(), *module.named_buffers())]
        losses_by_row = vmap(self._losses_by_row)
        totals, active = torch.zeros(len(lessons), device=learner.device), 0
        with learner.network.borrowed, exactly(learner.device):
            module.train()
            for rows, is_real in self._steps(plans):
                if len(rows) != active:
                    descent.narrow(active := len(rows))
                    state = {name: whole[name][:active] for name in distinct if name in whole}
                    state |= dict(zip(learnt, descent.weights, strict=True))
                sums = losses_by_row(state, *learner.tensors(rows)).where(is_real, 0).sum(1)
                descent.step((sums / is_real.sum(1)).sum())
                totals[:active] += sums.detach()
        values = {name: tensor.numpy(force=True) for name, tensor in whole.items()}
        return [
            Trained(
                as_record((name, stack[index, ...]) for name, stack in values.items()),
                total / sum(map(len, plans[index])),
            )
            for index, total in enumerate(totals.tolist())
        ][1:]

    def _losses_by_row(self, state: dict[str, Tensor], inputs: Tensor, labels: Tensor) -> Tensor:
        named = {f"module.{name}": tensor for name, tensor in state.items()}
        with nullcontext() if inputs.is_cpu else ConvolutionAsProduct():
            losses = functional_call(self._with_loss, named, (inputs, labels))
        return losses.reshape(len(labels), -1).mean(1)

    def _stacked_state(self, lessons: list[Lesson]) -> dict[str, Tensor]:
        by_memory: dict[Any, Tensor] = {}  # tied weights share one stack
        state = {}
        for name, own in self._learner.state.items():
            if (memory := (own.data_ptr(), own.shape)) not in by_memory:
                values = np.stack([values_of(lesson.arrays[name]) for lesson in lessons])
                by_memory[memory] = torch.from_numpy(values).to(own.device, copy=True)
            state[name] = by_memory[memory]
        return state

    def _steps(self, plans: list[list[Rows]]) -> Iterator[tuple[Tensor, Tensor]]:
        """Each step's table of rows, filled up with each batch's first, and which are real.

        They go to the device many steps at a time, as a GPU runs dry during each copy.
        """
        for first in range(0, len(plans[0]), _STEPS_PER_COPY):
            parts = (plan[first : first + _STEPS_PER_COPY] for plan in plans)
            steps = [[each for each in step if each is not None] for step in zip_longest(*parts)]
            batches = list(chain(*steps))
            sizes = np.fromiter(map(len, batches), np.intp, len(batches))
            is_real = np.arange(max(self._width, int(sizes.max()))) < sizes[:, None]
            starts = np.cumsum(sizes) - sizes
            rows = np.concatenate(batches)[starts[:, None] + np.arange(is_real.shape[1]) * is_real]
            tables = (torch.as_tensor(x, device=self._learner.device) for x in (rows, is_real))
            by_step = (table.split(list(map(len, steps))) for table in tables)
            for step, step_rows, step_is_real in zip(steps, *by_step, strict=True):
                width = len(step[0]) if self._learner.network.normalises_batches else self._width
                yield step_rows[:, :width], step_is_real[:, :width]
