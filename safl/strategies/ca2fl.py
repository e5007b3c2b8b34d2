"""CA²FL: Wang et al., "Tackling the Data Heterogeneity in Asynchronous Federated Learning with
Cached Update Calibration", ICLR 2024.

The server keeps each client's latest delta h_i, and their mean h. After K replies,
x ← x + η (h + Σ (Δ_i − h_i) / K), with h as it was before them.
"""

from safl.strategies.rule import RememberingRule, Update
from safl.strategies.vectors import Vector


class CA2FL(RememberingRule):
    asynchronous = True

    def change(self, model: Vector, updates: list[Update]) -> Vector:
        mean_before = self.total / self.num_nodes
        corrections = sum(self.remember(update.node, update.delta) for update in updates)
        return mean_before + corrections / max(self.semiasync_deg, len(updates))
