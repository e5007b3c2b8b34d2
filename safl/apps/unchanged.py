"""Any Flower strategy as it is, on safl's loop, which keeps the two tables."""

from collections.abc import Iterable
from typing import Any

from flwr.app import ArrayRecord, Message, MetricRecord
from flwr.serverapp import strategy as flower

from safl.server.parts import Merge
from safl.server.replies import Fault, find_fault
from safl.strategies.dispatches import EachRound
from safl.strategies.strategy import Strategy
from safl.strategies.triggers import All


class Unchanged(Strategy, Merge):
    """As Flower's own loop: the strategy builds the messages, and a round waits for them all."""

    def __init__(self, strategy: flower.Strategy, **options: Any) -> None:
        super().__init__(EachRound(), All(), self, **options)
        self.strategy = strategy

    def stateful_parts(self) -> list[object]:
        return [*super().stateful_parts(), self.strategy]

    def find_fault(self, reply: Message, model: ArrayRecord) -> Fault | None:
        """Its arrays are the strategy's to judge. They may be trees, or only some layers."""
        return find_fault(reply, self.weighted_by_key)

    def configure_train(self, *arguments: Any) -> Iterable[Message]:
        return self.strategy.configure_train(*arguments)

    def aggregate_train(self, *arguments: Any) -> Any:
        return self.strategy.aggregate_train(*arguments)

    def configure_evaluate(self, *arguments: Any) -> Iterable[Message]:
        return self.strategy.configure_evaluate(*arguments)

    def aggregate_evaluate(self, *arguments: Any) -> MetricRecord | None:
        return self.strategy.aggregate_evaluate(*arguments)
