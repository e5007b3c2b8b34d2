"""Two published ways to choose M, on AutoSaSync's merge rule, so that only that choice differs."""

import math
from collections.abc import Iterable
from typing import Any

import numpy as np
from flwr.app import ArrayRecord, ConfigRecord, Message
from flwr.serverapp import Grid

from safl.errors import SaflError
from safl.fleet.emulation import SENT_AT
from safl.strategies.forecast import Forecasting
from safl.strategies.levelled import Levelled
from safl.strategies.rule import Update
from safl.strategies.vectors import Vector


class AdaSync(Levelled):
    """Dutta, Wang and Joshi, arXiv:2003.10579: M = M₀ √(first loss / current loss).

    M₀ is `semiasync_deg`. M is set in each round, where the paper sets it at intervals.
    """

    def reset(self) -> None:
        super().reset()
        self.losses: list[float] = []  # the first and the latest

    def has_enough(self, nodes: list[int], is_last: bool) -> bool:
        first, latest = self.losses or (1, 1)
        return len(nodes) >= max(1, round(self.semiasync_deg * math.sqrt(first / latest)))

    def change(self, model: Vector, updates: list[Update]) -> Vector:
        loss = _training_loss(updates)
        self.losses = [*(self.losses[:1] or [loss]), loss]
        return super().change(model, updates)


class BackupWorkers(Forecasting):
    """The blind rule of Xu, Neglia and Sebastianelli, arXiv:2004.14696: M maximises k / T(k).

    T(k) is the forecast time to k replies. After a loss that rose by over 1%, M must grow. The
    first round waits for all, since no time is known.
    """

    def reset(self) -> None:
        super().reset()
        self.degree, self.fewest, self.loss = math.inf, 1, math.inf

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        messages = list(super().configure_train(server_round, arrays, config, grid))
        out = [*self.roster.busy, *(message.metadata.dst_node_id for message in messages)]
        if not self.forecast.log_seconds.keys().isdisjoint(out):
            now: Any = config[SENT_AT]
            left = self.forecast.tasks_of(out)[0] - self.forecast.ages(out, now)
            # An overdue reply is taken to need as long again.
            rates = np.arange(1, len(out) + 1) / np.sort(np.abs(left) + 1e-9)
            fewest = min(self.fewest, len(out))
            self.degree = fewest + int(rates[fewest - 1 :].argmax())
        return messages

    def has_enough(self, nodes: list[int], is_last: bool) -> bool:
        return len(nodes) >= self.degree

    def change(self, model: Vector, updates: list[Update]) -> Vector:
        before, self.loss = self.loss, _training_loss(updates)
        self.fewest = len(updates) + 1 if self.loss > 1.01 * before else 1
        return super().change(model, updates)


def _training_loss(updates: list[Update]) -> float:
    if any("train_loss" not in each.metrics for each in updates):
        if not updates[0].model.size:  # a run without training
            return 1.0
        raise SaflError("This strategy needs a metric named train_loss in each training reply.")
    losses = [np.mean(each.metrics["train_loss"]) for each in updates]  # it may be a list
    mean = float(np.average(losses, weights=[each.examples for each in updates]))
    return mean if 1e-12 < mean < math.inf else 1e-12
