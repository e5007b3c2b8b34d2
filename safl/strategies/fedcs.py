"""FedCS (Nishio and Yonetani, arXiv:1804.08333), in the form that SAFA compares with.

FedAvg, but a sampled client that expects to miss the `timeout` is left out, and not replaced. The
server asks each node once, by a query, for the "expected-seconds" of a task. A ClientApp that has
no answer is never left out.
"""

from collections.abc import Iterable
from typing import Any

from flwr.app import ArrayRecord, ConfigRecord, Message, MessageType, RecordDict
from flwr.serverapp import Grid

from safl.fleet.emulation import RESOURCES
from safl.server.replies import metric_in
from safl.strategies.fedsasync import Synchronous


class FedCS(Synchronous):
    def __init__(self, **keywords: Any) -> None:
        super().__init__(**keywords)
        self.expected_seconds: dict[int, float] = {}

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        if server_round == 1:
            self.expected_seconds = {}
        sampled = self.nodes_to_train(server_round, grid)
        self._ask(
            [node for node in self.roster.free if node not in self.expected_seconds], config, grid
        )
        kept = [node for node in sampled if not self.expected_seconds[node] > self.timeout]
        return self._messages(MessageType.TRAIN, server_round, arrays, config, kept)

    def _ask(self, nodes: list[int], config: ConfigRecord, grid: Grid) -> None:
        if not nodes:
            return
        self.expected_seconds |= dict.fromkeys(nodes, 0.0)
        content = RecordDict({self.configrecord_key: config})
        queries = [Message(content, node, f"{MessageType.QUERY}.{RESOURCES}") for node in nodes]
        for reply in grid.send_and_receive(queries, timeout=self.timeout):
            if reply.has_content():
                node = reply.metadata.src_node_id
                self.expected_seconds[node] = metric_in(reply, "expected-seconds")
