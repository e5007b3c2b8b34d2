"""FedCS (Nishio and Yonetani, arXiv:1804.08333), in the form that SAFA compares with.

FedAvg, but a sampled client that expects to miss the `timeout` is left out, and not replaced. The
server asks each node once, by a query, for the "expected-seconds" of a task. A ClientApp that has
no answer is never left out.
"""

from typing import Any

from flwr.app import Message, MessageType, RecordDict
from flwr.serverapp import Grid

from safl.fleet.emulation import RESOURCES
from safl.server.replies import metric_in
from safl.strategies.dispatches import EachRound
from safl.strategies.mean import Mean
from safl.strategies.strategy import Strategy
from safl.strategies.triggers import WAITS_FOR_ALL, All


class FedCS(Strategy):
    unused = WAITS_FOR_ALL
    waits_for_all = True

    def __init__(self, **options: Any) -> None:
        super().__init__(WithinTimeout(), All(), Mean(), **options)


class WithinTimeout(EachRound):
    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self.expected_seconds: dict[int, float] = {}

    def nodes_to_train(self, server_round: int, grid: Grid) -> list[int]:
        self._ask([node for node in self.roster.free if node not in self.expected_seconds], grid)
        sampled = super().nodes_to_train(server_round, grid)
        return [node for node in sampled if not self.expected_seconds[node] > self.options.timeout]

    def _ask(self, nodes: list[int], grid: Grid) -> None:
        if not nodes:
            return
        self.expected_seconds |= dict.fromkeys(nodes, 0.0)
        content = RecordDict({self.options.configrecord_key: self.options.train_config})
        queries = [Message(content, node, f"{MessageType.QUERY}.{RESOURCES}") for node in nodes]
        for reply in grid.send_and_receive(queries, timeout=self.options.timeout):
            if reply.has_content():
                node = reply.metadata.src_node_id
                self.expected_seconds[node] = metric_in(reply, "expected-seconds")
