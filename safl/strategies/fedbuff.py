"""FedBuff: Nguyen et al., arXiv:2106.06639.

After K replies, x ← x + (η / K) Σ s(τ) Δ. K is `semiasync_deg`, and η `server_learning_rate`.
"""

from typing import Any

import numpy as np

from safl.staleness import Decay
from safl.strategies.rule import Update, UpdateRule
from safl.strategies.vectors import Vector


class FedBuff(UpdateRule):
    asynchronous = True

    def __init__(self, *, staleness_decay: Decay = "polynomial", **keywords: Any) -> None:
        keywords.setdefault("semiasync_deg", 10)  # an Experiment knows N, and takes half of it
        super().__init__(staleness_decay=staleness_decay, **keywords)

    def change(self, model: Vector, updates: list[Update]) -> Vector:
        return np.asarray(sum(each.weight * each.delta for each in updates)) / self.semiasync_deg
