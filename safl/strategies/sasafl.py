"""SASAFL: Journal of Parallel and Distributed Computing, 2024, doi:10.1016/j.jpdc.2024.104950.

After at least M replies, each is pulled toward the server, ỹ = ζ^τ y + (1 − ζ^τ) x, and x becomes
the mean of the ỹ, weighted by examples. A busy client then restarts if it is over `lag_tolerance`
rounds behind, or if the new model's loss is below that of the model that it trains. Until it has
replied, each restart cuts its `epochs` by one, to at least 2.

This follows a description of the authors' code (MiiiRiii/FedMPI), and not the paper's text.

- Their ⌊C N⌋ is M. They mean to scale it by each round's change in loss, but their code never
  does, and nor does this.
- They restart a client that lags by their tolerance or more, so their 2 is `lag_tolerance=1`.
- Their client restarts when its next epoch begins, with an optimiser that still steps the old
  model. Here it restarts at once, and trains the new one. A real node cannot be interrupted, so it
  first finishes the abandoned task.
- The loss is the run's own evaluation. Where either model has none, only the lag counts. That is
  so for the first model.
- The server does not know how long an epoch is, so it cuts epochs only if given `steps_per_epoch`.
- Buffers are averaged, and not pulled toward the server.
"""

import math
from collections.abc import Collection, Mapping
from numbers import Integral, Real
from typing import Any, ClassVar

import numpy as np

from safl.errors import SaflError
from safl.fleet.emulation import LOCAL_STEPS
from safl.server.ledger import Task
from safl.server.parts import Order
from safl.strategies.rule import Update, UpdateRule
from safl.strategies.vectors import Vector

FEWEST_EPOCHS = 2
USUAL_EPOCHS = 5


class SASAFL(UpdateRule):
    unused: ClassVar[Mapping[str, str]] = {
        "dispatch": "restarts its clients itself",
        "staleness_decay": "weighs a late reply by its option zeta",
    }
    takes_exactly = False

    def __init__(
        self,
        *,
        lag_tolerance: int = 1,
        zeta: float = 0.9,
        epochs: int = USUAL_EPOCHS,
        steps_per_epoch: int | None = None,
        **keywords: Any,
    ) -> None:
        super().__init__(lag_tolerance=lag_tolerance, **keywords)
        self.zeta, self.epochs, self.steps_per_epoch = zeta, epochs, steps_per_epoch
        if not (isinstance(zeta, Real) and 0 < zeta <= 1):
            raise SaflError(f"zeta must exceed 0, and be at most 1, not {zeta!r}.")
        for name, count in (("epochs", epochs), ("steps_per_epoch", steps_per_epoch)):
            if count is not None and not (isinstance(count, Integral) and count > 0):
                raise SaflError(f"{name} must be 1, 2, 3, ..., not {count!r}.")
        if epochs != USUAL_EPOCHS and not steps_per_epoch:
            raise SaflError("epochs would do nothing without steps_per_epoch. Give that too.")

    def reset(self) -> None:
        self.losses: dict[int, float] = {}  # by the round that sends the model out
        self.restarts: dict[int, int] = {}  # since each node's last reply

    def forget_nodes(self) -> None:
        self.restarts = {}

    def note_loss(self, server_round: int, loss: float) -> None:
        self.losses[server_round + 1] = loss

    def observe(self, task: Task) -> None:
        self.restarts.pop(task.node, None)

    def nodes_to_restart(self, server_round: int) -> Collection[int]:
        tolerance = math.inf if self.lag_tolerance is None else self.lag_tolerance
        loss = self.losses.get(server_round, math.inf)
        outdated = [
            node
            for node, sent in self.roster.busy.items()
            if server_round - sent > tolerance or loss < self.losses.get(sent, -math.inf)
        ]
        self.restarts |= {node: self.restarts.get(node, 0) + 1 for node in outdated}
        return outdated

    def orders(self, server_round: int, nodes: list[int]) -> list[Order]:
        if not (steps := self.steps_per_epoch):
            return [Order(nodes)]
        fewest = min(FEWEST_EPOCHS, self.epochs)
        epochs = {node: max(self.epochs - self.restarts.get(node, 0), fewest) for node in nodes}
        return [Order([node], {LOCAL_STEPS: count * steps}) for node, count in epochs.items()]

    def has_enough(self, nodes: list[int], is_last: bool) -> bool:
        return len(nodes) >= self.semiasync_deg

    def change(self, model: Vector, updates: list[Update]) -> Vector:
        examples = sum(each.examples for each in updates)
        pulls = (
            self.zeta**u.staleness * u.examples / examples * (u.model - model) for u in updates
        )
        return np.asarray(sum(pulls))
