"""Fully local training, SAFA's lower bound.

Each round samples clients as FedAvg does, and each goes on from its own model. The result is the
mean of all clients' models, weighted by examples. It is formed after every round, so that it can
be evaluated, but no client ever trains from it.
"""

from collections.abc import Mapping
from typing import Any, ClassVar

from flwr.app import ArrayRecord, Message

from safl.server.parts import Merge, Order
from safl.server.replies import metric_in, only
from safl.strategies.averaging import weighted_mean
from safl.strategies.dispatches import EachRound
from safl.strategies.strategy import Strategy
from safl.strategies.triggers import WAITS_FOR_ALL, All
from safl.strategies.vectors import data_shares


class Local(Strategy, EachRound, Merge):
    """Its dispatch and its merge share the clients' models, so it plays both itself."""

    unused: ClassVar[Mapping[str, str]] = {
        **WAITS_FOR_ALL,
        **dict.fromkeys(("staleness_decay", "max_staleness"), "never sends a global model"),
    }
    waits_for_all = remembers_nodes = needs_bases = True

    def __init__(self, **options: Any) -> None:
        super().__init__(self, All(), self, **options)

    def reset(self) -> None:
        self.models: dict[int, ArrayRecord] = {}
        self.examples: dict[int, float] = {}
        self.first_model = ArrayRecord()

    def forget_nodes(self) -> None:
        self.reset()

    def orders(self, server_round: int, nodes: list[int]) -> list[Order]:
        if not self.models:
            self.first_model = self.roster.models[server_round]
        return [Order([node], {}, self._model_of(node), model_round=1) for node in nodes]

    def staleness_weight(self, staleness: int) -> float:
        return 1.0

    def next_model(self, server_round: int, replies: list[Message]) -> ArrayRecord:
        for reply in replies:
            self.models[reply.metadata.src_node_id] = only(reply, ArrayRecord)
            self.examples[reply.metadata.src_node_id] = metric_in(reply, self.weighted_by_key)
        shares = data_shares(self.examples, sorted({*self.roster.nodes, *self.models}))
        return weighted_mean([self._model_of(node) for node in shares], list(shares.values()))

    def _model_of(self, node: int) -> ArrayRecord:
        return self.models.get(node, self.first_model)
