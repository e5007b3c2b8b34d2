"""AutoSaSync: semi-asynchrony with no M. docs/autosasync.md explains it.

The server waits while it expects examples to come in at more than half the rate that the fleet
would deliver if nobody idled. Then it merges as `Levelled` does.
"""

import math
from collections.abc import Iterable
from typing import Any

import numpy as np

from safl.errors import SaflError
from safl.strategies.forecast import CHOOSES_M, Forecast
from safl.strategies.levelled import Levelled
from safl.strategies.rule import Update
from safl.strategies.vectors import Vector

_WAITS_TRIED = np.geomspace(0.01, 1, 24)  # as shares of the longest that could pay
# These two keep the cost of an update the same in a large fleet.
_NODES_SAMPLED, _SHARE_STILL_OUT = 256, 0.95


class AutoSaSync(Levelled):
    """Takes Levelled's keywords, and `least_rate`: the share of the full rate worth waiting for."""

    unused = CHOOSES_M

    def __init__(self, *, least_rate: float = 0.5, **keywords: Any) -> None:
        keywords["trigger"] = ByForecast(least_rate)
        super().__init__(**keywords)


class AutoMean(AutoSaSync):
    """AutoSaSync's timing with FedSaSync's mean of models."""

    def change(self, model: Vector, updates: list[Update]) -> Vector:
        total = sum(each.examples for each in updates)
        return sum(each.examples / total * each.model for each in updates) - model


class ByForecast(Forecast):
    def __init__(self, least_rate: float = 0.5) -> None:
        self.least_rate = least_rate
        if not 0 < least_rate < math.inf:
            raise SaflError(f"least_rate must exceed 0, not {least_rate}.")

    def reset(self) -> None:
        super().reset()
        self.out_when_asked, self.ask_again_at = 0, math.inf

    def has_enough(self, nodes: list[int], is_last: bool) -> bool:
        out, now = self.roster.busy, self.roster.now
        if not nodes or not out:
            self.ask_again_at = math.inf
            return bool(nodes)
        if now < self.ask_again_at < math.inf and len(out) > _SHARE_STILL_OUT * self.out_when_asked:
            return False
        wait = self._best_wait(nodes, out, now)
        if step := self.options.polling_interval:
            wait = step * math.ceil(wait / step)
        self.ask_again_at = round(now + wait, 6) if wait else math.inf
        self.out_when_asked = len(out)
        return not wait

    def _best_wait(self, replied: Iterable[int], out: Iterable[int], now: float) -> float:
        """The wait whose expected examples most exceed its cost, or 0 if none pays."""
        (out, for_each_out), (replied, for_each_replied) = _sample(out), _sample(replied)
        seconds, examples = self.tasks_of([*out, *replied])
        examples *= np.repeat([for_each_out, for_each_replied], [len(out), len(replied)])
        cost_per_second = self.least_rate * (examples / seconds).sum()
        seconds, examples = seconds[: len(out)], examples[: len(out)]
        waits = examples.sum() / cost_per_second * _WAITS_TRIED
        expected = examples @ self.chances(seconds, self.ages(out, now), waits)
        gains = expected - cost_per_second * waits
        return float(waits[gains.argmax()]) if gains.max() > 0 else 0.0


def _sample(nodes: Iterable[int]) -> tuple[list[int], float]:
    """Evenly spaced nodes, and how many each stands for."""
    everyone = list(nodes)
    some = everyone[:: -(-len(everyone) // _NODES_SAMPLED)]
    return some, len(everyone) / len(some)
