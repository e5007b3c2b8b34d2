"""AFL-Sim's server (chariako/asynchronous_federated_learning_simulation), in its three modes.

After K replies from N clients, by `memory`:

- disabled: x ← x + Σ Δ_i / N, over those replies.
- gradients: x ← x + the mean of all clients' latest Δ.
- models: x ← the mean of all clients' latest models. This is AREA (Iakovidou and Kim,
  arXiv:2405.10123).

AFL-Sim's clients hold this memory and send differences. Here the server does, for any ClientApp.
"""

from collections.abc import Mapping
from typing import Any, ClassVar

from flwr.serverapp import Grid

from safl.errors import unknown
from safl.strategies.rule import RememberingRule, Update, sum_of_deltas
from safl.strategies.sampling import sample
from safl.strategies.vectors import Vector

MEMORIES = ("disabled", "gradients", "models")


class AFLSim(RememberingRule):
    """With `synchronous`, each round samples K clients and waits for them all."""

    asynchronous = True
    restarts_before_step = True

    def __init__(
        self, *, memory: str = "disabled", synchronous: bool = False, **keywords: Any
    ) -> None:
        if memory not in MEMORIES:
            raise unknown("memory", str(memory), MEMORIES)
        super().__init__(**keywords)
        self.memory, self.asynchronous = memory, self.asynchronous and not synchronous

    def reset(self) -> None:
        super().reset()
        self.first_model: Vector | None = None

    def nodes_to_train(self, server_round: int, grid: Grid) -> list[int]:
        if self.asynchronous:
            return super().nodes_to_train(server_round, grid)
        return sample(self.roster.free, self.semiasync_deg, self.seed, "train", server_round)

    def change(self, model: Vector, updates: list[Update]) -> Vector:
        if self.memory == "disabled":
            return sum_of_deltas(updates, [1 / self.num_nodes] * len(updates))
        if self.memory == "gradients":
            for update in updates:
                self.remember(update.node, update.delta)
            return self.total / self.num_nodes
        if self.first_model is None:
            self.first_model = model
        for update in updates:
            self.remember(update.node, update.model - self.first_model)
        return self.first_model + self.total / self.num_nodes - model


class AREA(AFLSim):
    unused: ClassVar[Mapping[str, str]] = {**AFLSim.unused, "memory": "always remembers models"}

    def __init__(self, **keywords: Any) -> None:
        keywords["memory"] = "models"
        super().__init__(**keywords)
