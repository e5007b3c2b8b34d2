"""In the style of FedSA: Ma et al., IEEE JSAC 39(12), 2021, doi:10.1109/JSAC.2021.3118435.

After the first M replies, x ← x + Σ (n_i / n) (y_i − x). A client more than `lag_tolerance` rounds
behind starts afresh. Client i's learning rate is scaled by 1 / (N f_i), where f_i is its share of
all updates; it reads that factor from the config's "learning-rate-scale".

The paper picks M from a convergence bound, and takes f from known client times. Here M is given,
and f is counted as the run goes on.
"""

from typing import Any

import numpy as np

from safl.server.parts import Order
from safl.strategies.rule import NO_STALENESS_WEIGHT, Update, UpdateRule
from safl.strategies.vectors import Vector, data_shares

# Without a cap, the rate of a client that never gets through would grow without end.
LARGEST_SCALE = 4.0


class FedSA(UpdateRule):
    unused = NO_STALENESS_WEIGHT

    def __init__(self, *, lag_tolerance: int = 5, **keywords: Any) -> None:
        super().__init__(lag_tolerance=lag_tolerance, **keywords)

    def reset(self) -> None:
        self.examples: dict[int, float] = {}
        self.participations: dict[int, int] = {}

    def forget_nodes(self) -> None:
        self.reset()

    def orders(self, server_round: int, nodes: list[int]) -> list[Order]:
        # Each count starts at 1, so that all rates start at the plain one.
        mean = 1 + sum(self.participations.values()) / max(len(self.roster.nodes), 1)
        scales = {node: mean / (1 + self.participations.get(node, 0)) for node in nodes}
        return [
            Order([node], {"learning-rate-scale": min(scale, LARGEST_SCALE)})
            for node, scale in scales.items()
        ]

    def change(self, model: Vector, updates: list[Update]) -> Vector:
        for update in updates:
            self.examples[update.node] = update.examples
            self.participations[update.node] = self.participations.get(update.node, 0) + 1
        shares = data_shares(self.examples, {*self.roster.nodes, *self.examples})
        return np.asarray(sum(shares[each.node] * (each.model - model) for each in updates))
