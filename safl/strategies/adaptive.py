"""Two published ways to choose M, on AutoSaSync's merge rule, so that only that choice differs."""

import math
from collections.abc import Mapping
from typing import Any, ClassVar

import numpy as np
from flwr.app import Message, MetricRecord

from safl.errors import SaflError
from safl.server.parts import Trigger
from safl.server.replies import metric_in, only
from safl.strategies.forecast import CHOOSES_M, Forecast
from safl.strategies.levelled import Levelled
from safl.strategies.triggers import checked_degree


class AdaSync(Levelled):
    unused: ClassVar[Mapping[str, str]] = {"trigger": "sets M by the loss"}

    def __init__(self, *, semiasync_deg: int, **keywords: Any) -> None:
        keywords["trigger"] = ByLoss(semiasync_deg)
        super().__init__(**keywords)


class BackupWorkers(Levelled):
    unused = CHOOSES_M

    def __init__(self, **keywords: Any) -> None:
        keywords["trigger"] = ByThroughput()
        super().__init__(**keywords)


class ByLoss(Trigger):
    """Dutta, Wang and Joshi, arXiv:2003.10579: M = M₀ √(first loss / current loss).

    M₀ is `semiasync_deg`. M is set in each round, where the paper sets it at intervals.
    """

    def __init__(self, semiasync_deg: int) -> None:
        self.semiasync_deg = checked_degree(semiasync_deg)

    def reset(self) -> None:
        self.losses: list[float] = []  # the first and the latest

    def has_enough(self, nodes: list[int], is_last: bool) -> bool:
        first, latest = self.losses or (1, 1)
        return len(nodes) >= max(1, round(self.semiasync_deg * math.sqrt(first / latest)))

    def note_round(self, replies: list[Message]) -> None:
        loss = _training_loss(self, replies)
        self.losses = [*(self.losses[:1] or [loss]), loss]


class ByThroughput(Forecast):
    """The blind rule of Xu, Neglia and Sebastianelli, arXiv:2004.14696: M maximises k / T(k).

    T(k) is the forecast time to k replies. After a loss that rose by over 1%, M must grow. The
    first round waits for all, since no time is known.
    """

    def reset(self) -> None:
        super().reset()
        self.degree, self.fewest, self.loss = math.inf, 1, math.inf

    def note_dispatch(self, nodes: list[int]) -> None:
        super().note_dispatch(nodes)
        out = [*self.roster.busy, *nodes]
        if not self.log_seconds.keys().isdisjoint(out):
            left = self.tasks_of(out)[0] - self.ages(out, self.roster.now)
            # An overdue reply is taken to need as long again.
            rates = np.arange(1, len(out) + 1) / np.sort(np.abs(left) + 1e-9)
            fewest = min(self.fewest, len(out))
            self.degree = fewest + int(rates[fewest - 1 :].argmax())

    def has_enough(self, nodes: list[int], is_last: bool) -> bool:
        return len(nodes) >= self.degree

    def note_round(self, replies: list[Message]) -> None:
        before, self.loss = self.loss, _training_loss(self, replies)
        self.fewest = len(replies) + 1 if self.loss > 1.01 * before else 1


def _training_loss(trigger: Trigger, replies: list[Message]) -> float:
    metrics: list[Any] = [only(reply, MetricRecord) for reply in replies]
    if any("train_loss" not in each for each in metrics):
        if not any(trigger.roster.models.values()):  # a run without training
            return 1.0
        raise SaflError("This strategy needs a metric named train_loss in each training reply.")
    losses = [np.mean(each["train_loss"]) for each in metrics]  # it may be a list
    examples = [metric_in(reply, trigger.options.weighted_by_key) for reply in replies]
    mean = float(np.average(losses, weights=examples))
    return mean if 1e-12 < mean < math.inf else 1e-12
