"""Fully local training, SAFA's lower bound.

Each round samples clients as FedAvg does, and each goes on from its own model. The result is the
mean of all clients' models, weighted by examples. It is formed after every round, so that it can
be evaluated, but no client ever trains from it.
"""

from collections.abc import Iterable, Mapping
from typing import Any, ClassVar

from flwr.app import ArrayRecord, ConfigRecord, Message, MessageType
from flwr.serverapp import Grid

from safl.server.replies import metric_in, only
from safl.strategies.averaging import weighted_mean
from safl.strategies.fedsasync import Synchronous
from safl.strategies.vectors import data_shares


class Local(Synchronous):
    unused: ClassVar[Mapping[str, str]] = {
        **Synchronous.unused,
        **dict.fromkeys(("staleness_decay", "max_staleness"), "never sends a global model"),
    }

    def __init__(self, **keywords: Any) -> None:
        super().__init__(**keywords)
        self.forget_nodes()

    def forget_nodes(self) -> None:
        self.models: dict[int, ArrayRecord] = {}
        self.examples: dict[int, float] = {}
        self.first_model = ArrayRecord()

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        self._require_own_loop()
        if server_round == 1:
            self.forget_nodes()
        if not self.models:
            self.first_model = arrays
        return [
            message
            for node in self.nodes_to_train(server_round, grid)
            for message in self._messages(
                MessageType.TRAIN, server_round, self._model_of(node), config, [node], model_round=1
            )
        ]

    def staleness_weight(self, staleness: int) -> float:
        return 1.0

    def _next_model(self, server_round: int, replies: list[Message]) -> ArrayRecord:
        for reply in replies:
            self.models[reply.metadata.src_node_id] = only(reply, ArrayRecord)
            self.examples[reply.metadata.src_node_id] = metric_in(reply, self.weighted_by_key)
        shares = data_shares(self.examples, sorted({*self.roster.nodes, *self.models}))
        return weighted_mean([self._model_of(node) for node in shares], list(shares.values()))

    def _model_of(self, node: int) -> ArrayRecord:
        return self.models.get(node, self.first_model)
