"""Polls for replies, and lets only usable ones through."""

import math
from dataclasses import dataclass
from logging import getLogger
from typing import TYPE_CHECKING, NamedTuple

from flwr.app import ArrayRecord, Message

from safl.server.evaluation import Evaluations
from safl.server.ledger import Ledger, Task
from safl.server.link import Link
from safl.server.replies import Fault, metric_in

if TYPE_CHECKING:
    from safl.strategies.fedsasync import FedSaSync

log = getLogger("flwr")


class Update(NamedTuple):
    task: Task
    reply: Message


@dataclass
class Harvest:
    """One round's usable replies, and what polling for them cost."""

    updates: list[Update]
    out_of_time: bool = False
    polls: int = 0
    pull_seconds: float = 0.0


@dataclass
class Inbox:
    strategy: "FedSaSync"
    link: Link
    ledger: Ledger
    evaluations: Evaluations
    timeout: float
    last_poll: float = 0.0

    def collect(self, server_round: int, model: ArrayRecord, wait_for_all: bool) -> Harvest:
        """Poll until M usable replies have come or none is outstanding. All that came count."""
        enough = math.inf if wait_for_all else self.strategy.semiasync_deg
        harvest = Harvest(updates=[])
        while True:
            self._poll(server_round, model, harvest)
            self._expire_tasks()
            if len(harvest.updates) >= enough or not self.ledger.in_flight:
                return harvest
            if self.link.now >= self.strategy.max_seconds:
                harvest.out_of_time = True
                return harvest
            deadline = min(self.ledger.oldest_dispatch + self.timeout, self.strategy.max_seconds)
            self.link.wait_for_poll(self.strategy.polling_interval, deadline)

    def fail(self, task: Task, fault: Fault) -> None:
        task.outcome = fault.outcome
        self.ledger.failures_in_a_row[task.node] += 1
        if self.ledger.failures_in_a_row[task.node] == 1:
            log.warning("Node %d, task of round %d: %s (%s)", task.node, task.sent_round, *fault)

    def _poll(self, server_round: int, model: ArrayRecord, harvest: Harvest) -> None:
        began = self.link.now
        replies = self.link.pull([*self.evaluations.in_flight, *self.ledger.in_flight])
        now = self.link.now
        harvest.polls += 1
        harvest.pull_seconds += now - began
        for message_id, reply in self.evaluations.take_own(replies):
            if message_id not in self.ledger.in_flight:
                self.ledger.note_repeat(message_id, now)
                continue
            task = self.ledger.close(message_id, reply, server_round, began - self.last_poll, now)
            if self._admit(task, reply, model):
                harvest.updates.append(Update(task, reply))
        self.last_poll = now

    def _admit(self, task: Task, reply: Message, model: ArrayRecord) -> bool:
        if fault := self.strategy.find_fault(reply, model):
            self.fail(task, fault)
            return False
        self.ledger.failures_in_a_row[task.node] = 0
        task.examples = metric_in(reply, self.strategy.weighted_by_key)
        task.staleness_weight = self.strategy.staleness_weight(task.staleness or 0)
        if task.staleness_weight == 0:
            task.outcome = "too_stale"
            return False
        # Staleness comes from the server's record, whatever the client echoed.
        reply.metadata.group_id = str(task.sent_round)
        return True

    def _expire_tasks(self) -> None:
        while self.ledger.oldest_dispatch + self.timeout <= self.link.now + 1e-9:
            message_id = next(iter(self.ledger.in_flight))
            self.link.abandon(message_id)
            fault = Fault("timeout", f"no reply in {self.timeout:g} s")
            self.fail(self.ledger.in_flight.pop(message_id), fault)
