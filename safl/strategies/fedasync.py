"""FedAsync: Xie, Koyejo and Gupta, arXiv:1903.03934.

On each reply y with staleness τ, x ← (1 − α s(τ)) x + α s(τ) y. α is `server_learning_rate`.
"""

from collections.abc import Mapping
from typing import Any, ClassVar

from safl.staleness import Decay
from safl.strategies.rule import Update, UpdateRule
from safl.strategies.vectors import Vector


class FedAsync(UpdateRule):
    unused: ClassVar[Mapping[str, str]] = {"semiasync_deg": "steps on each reply"}
    asynchronous = True

    def __init__(
        self,
        *,
        server_learning_rate: float = 0.6,
        staleness_decay: Decay = "polynomial",
        **keywords: Any,
    ) -> None:
        super().__init__(
            server_learning_rate=server_learning_rate, staleness_decay=staleness_decay, **keywords
        )

    def change(self, model: Vector, updates: list[Update]) -> Vector:
        (update,) = updates
        return update.weight * (update.model - model)
