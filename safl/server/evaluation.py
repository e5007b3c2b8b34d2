"""Federated evaluation that never holds up training."""

import math
from collections import Counter, defaultdict
from logging import getLogger
from typing import NamedTuple

from flwr.app import Message, MetricRecord

from safl.server.link import Link
from safl.server.metrics import Metrics, with_rare
from safl.server.options import Options
from safl.server.replies import find_fault

log = getLogger("flwr")


class _Request(NamedTuple):
    node: int
    server_round: int
    deadline: float


class Evaluations:
    """Collects replies whenever they come, and credits them to the round that they evaluate."""

    def __init__(self, strategy: Options, link: Link, timeout: float, reported: Metrics) -> None:
        self._reported = reported
        self.metrics: dict[int, MetricRecord] = {}
        self.clients_by_round: dict[int, int] = {}
        self.in_flight: dict[str, _Request] = {}
        self._strategy = strategy
        self._link = link
        self._timeout = timeout
        self._outstanding = Counter[int]()
        self._replies = defaultdict[int, list[Message]](list)
        self._faults_told: set[str] = set()

    def send(self, server_round: int, messages: list[Message]) -> None:
        deadline = self._link.now + self._timeout
        for message, message_id in zip(
            messages, self._link.push(self._link.outliving(messages, self._timeout)), strict=True
        ):
            if message_id is None:
                continue
            self.in_flight[message_id] = _Request(
                message.metadata.dst_node_id, server_round, deadline
            )
            self._outstanding[server_round] += 1

    def take_own(self, replies: list[tuple[str, Message]]) -> list[tuple[str, Message]]:
        """Files the replies that answer evaluations, and returns the others."""
        others = []
        for message_id, reply in replies:
            if message_id in self.in_flight:
                self._receive(message_id, reply)
            else:
                others.append((message_id, reply))
        while self._next_deadline <= self._link.now + 1e-9:
            self._give_up(next(iter(self.in_flight)))
        return others

    def awaits(self, server_round: int) -> bool:
        return self._outstanding[server_round] > 0

    def poll(self) -> None:
        if self.in_flight:
            self.take_own(self._link.pull(self.in_flight.keys()))

    def finish(self, silent_nodes: set[int], grace_seconds: float) -> None:
        """Wait for the last evaluations, but briefly for nodes whose training is unanswered."""
        self._wait_until(self._link.now + grace_seconds)
        for message_id, request in list(self.in_flight.items()):
            if request.node in silent_nodes:
                self._give_up(message_id)
        self._wait_until(math.inf)

    def _wait_until(self, end: float) -> None:
        while self.in_flight and self._link.now < end:
            self._link.wait_for_poll(self._strategy.polling_interval, min(end, self._next_deadline))
            self.poll()

    @property
    def _next_deadline(self) -> float:
        return next((request.deadline for request in self.in_flight.values()), math.inf)

    def _receive(self, message_id: str, reply: Message) -> None:
        server_round = self.in_flight[message_id].server_round
        fault = find_fault(reply, self._strategy.weighted_by_key)
        if fault is None:
            self._replies[server_round].append(reply)
        elif fault.outcome not in self._faults_told:
            self._faults_told.add(fault.outcome)
            log.warning("Round %d: an evaluation was left out: %s", server_round, fault.explanation)
        self._settle(message_id)

    def _give_up(self, message_id: str) -> None:
        self._link.abandon(message_id)
        self._settle(message_id)

    def _settle(self, message_id: str) -> None:
        server_round = self.in_flight.pop(message_id).server_round
        self._outstanding[server_round] -= 1
        if self._outstanding[server_round] or not (replies := self._replies.pop(server_round, [])):
            return
        replies.sort(key=lambda reply: reply.metadata.src_node_id)
        rare = self._reported.make_alike(replies)
        self.clients_by_round[server_round] = len(replies)
        metrics = with_rare(self._strategy.aggregate_evaluate(server_round, replies), rare)
        if metrics is not None:
            self.metrics[server_round] = metrics
