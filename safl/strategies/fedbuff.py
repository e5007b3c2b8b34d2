"""FedBuff: Nguyen et al., arXiv:2106.06639.

After K replies, x ← x + (η / K) Σ s(τ) Δ. K is `semiasync_deg`, and η `server_learning_rate`.
"""

from typing import Any

from safl.staleness import Decay
from safl.strategies.rule import Update, UpdateRule, sum_of_deltas
from safl.strategies.vectors import Vector


class FedBuff(UpdateRule):
    asynchronous = True

    def __init__(self, *, staleness_decay: Decay = "polynomial", **keywords: Any) -> None:
        if "trigger" not in keywords:  # an Experiment knows N, and gives half of it
            keywords.setdefault("semiasync_deg", 10)
        super().__init__(staleness_decay=staleness_decay, **keywords)

    def change(self, model: Vector, updates: list[Update]) -> Vector:
        size = max(self.semiasync_deg, len(updates))  # another trigger may give more
        return sum_of_deltas(updates, [each.weight / size for each in updates])
