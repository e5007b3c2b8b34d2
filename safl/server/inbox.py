"""Polls for replies, and lets only usable ones through."""

import math
from collections import ChainMap, Counter, deque
from collections.abc import Callable
from dataclasses import dataclass, field
from logging import getLogger
from typing import Any, NamedTuple

from flwr.app import ArrayRecord, Error, Message, MessageType, RecordDict

from safl.errors import SaflError
from safl.server.evaluation import Evaluations
from safl.server.ledger import Ledger, Task
from safl.server.link import Link
from safl.server.options import Options
from safl.server.parts import Part, Parts
from safl.server.replies import Fault, metric_in

log = getLogger("flwr")

_WARNINGS_OF_A_KIND = 5
_REPLIES_QUEUED = 64
_NODES_THAT_SHOW_A_MISFIT = 10


class Arrival(NamedTuple):
    task: Task
    reply: Message


@dataclass
class Harvest:
    """One round's usable replies in the order of arrival, and what polling for them cost."""

    arrivals: list[Arrival] = field(default_factory=list)
    nodes: list[int] = field(default_factory=list)
    folded: int = 0  # the first so many no longer hold their models
    out_of_time: bool = False
    polls: int = 0
    pull_seconds: float = 0.0


@dataclass
class Inbox:
    strategy: Options
    parts: Parts
    listeners: list[Part]
    link: Link
    ledger: Ledger
    evaluations: Evaluations
    timeout: float
    last_poll: float = 0.0
    # Pulled, but beyond what a step takes. Their nodes stay busy, which bounds the queue.
    queue: deque[Arrival] = field(default_factory=deque)
    _warned: Counter[str] = field(default_factory=Counter)
    # Until a reply is usable, the nodes whose replies had each fault.
    _misfits: dict[Fault, set[int]] | None = field(default_factory=dict)

    def collect(
        self, server_round: int, model: ArrayRecord, is_last: bool, dispatch: Callable[[], None]
    ) -> Harvest:
        """Send work. Poll until the strategy has enough, nothing is out, or the time is up."""
        strategy, (sending, trigger, merge), harvest = self.strategy, self.parts, Harvest()
        roster, has_spells, has_any_come = self.ledger.roster, self.link.has_spells, False
        sent_before = roster.tasks_sent
        dispatch()
        round_ends = self.link.now + strategy.round_deadline
        most_held = None if trigger.takes_exactly else merge.most_held(model)
        while True:
            busy_before, has_come = len(roster.busy), has_spells and roster.call_the_roll()
            self._take(server_round, model, harvest, most_held)
            if not self._is_full(harvest):
                self._poll(server_round, model, harvest, most_held)
            if not self._is_full(harvest):  # or a reply that is due may not have been pulled yet
                self._expire_tasks()
            now = roster.now = self.link.now
            is_enough = self._is_full(harvest) or trigger.has_enough(harvest.nodes, is_last)
            refills = sending.asynchronous and (not is_enough or sending.restarts_before_step)
            if refills and is_last and not is_enough:  # or a last wait for all would never end
                refills = not trigger.has_enough(harvest.nodes, False)
            # Even a round that sends only once must find somebody to send to.
            has_begun = roster.tasks_sent > sent_before or harvest.nodes
            invites = has_spells and (refills or not has_begun)
            if (refills and len(roster.busy) < busy_before) or (invites and has_come):
                dispatch()
            has_any_come |= has_come
            # If it wants none of those who have come, no later one is likely to do.
            invites = invites and not (has_any_come and roster.free and not roster.busy)
            next_change = self.link.next_coming_or_going if invites else math.inf
            is_idle = not self.ledger.in_flight and next_change == math.inf
            if is_enough or is_idle or now + 1e-9 >= round_ends:
                return harvest
            if now >= strategy.max_seconds:
                harvest.out_of_time = True
                return harvest
            expiry = self.ledger.oldest_dispatch + self.timeout
            deadline = min(expiry, round_ends, strategy.max_seconds, trigger.ask_again_at)
            self.link.wait_for_poll(strategy.polling_interval, min(deadline, next_change))

    def fail(self, task: Task, fault: Fault) -> None:
        task.outcome = fault.outcome
        failures = self.ledger.failures_in_a_row
        failures[task.node] += 1
        if failures[task.node] >= self.strategy.patience:
            self.ledger.roster.resting.add(task.node)
        if failures[task.node] == 1 and self._warned[fault.outcome] < _WARNINGS_OF_A_KIND:
            self._warned[fault.outcome] += 1
            about = task.node, task.sent_round, *fault
            log.warning("Node %d, task of round %d: %s (%s)", *about, extra=fault._asdict())

    def refuse_misfit(self, is_ending: bool) -> None:
        """Stop if the app cannot work: all its replies so far are malformed in the same way."""
        if len(self._misfits or ()) != 1:
            return
        ((fault, nodes),) = (self._misfits or {}).items()
        enough = min(len(self.link.nodes()), 2 if is_ending else _NODES_THAT_SHOW_A_MISFIT)
        if fault.outcome == "malformed" and len(nodes) >= enough:
            raise SaflError(f"No client's reply can be used: {fault.explanation}.")

    def abandon(self, message_id: str) -> Task:
        self.link.abandon(message_id)
        task = self.ledger.in_flight.pop(message_id)
        self.ledger.roster.release(task.node)
        return task

    def snapshot(self) -> list[tuple[str | None, Any]]:
        return [
            (task.message_id, r.content if r.has_content() else (r.error.code, r.error.reason))
            for task, r in self.queue
        ]

    def restore(self, queued: list[tuple[str, Any]]) -> None:
        self._misfits = None
        for message_id, answer in queued:
            task = self.ledger.answered[message_id]
            question = Message(RecordDict(), task.node, MessageType.TRAIN)
            answer = Error(*answer) if isinstance(answer, tuple) else answer
            self.queue.append(Arrival(task, Message(answer, reply_to=question)))
            self.ledger.roster.occupy(task.node, task.sent_round)

    def _poll(
        self, server_round: int, model: ArrayRecord, harvest: Harvest, most_held: int | None
    ) -> None:
        began = self.link.now
        outstanding: Any = self.ledger.in_flight
        if self.evaluations.in_flight:
            outstanding = ChainMap(outstanding, self.evaluations.in_flight)
        part = _REPLIES_QUEUED if self.parts.trigger.takes_exactly else most_held
        for replies in self.link.pull_in_parts(outstanding.keys(), part):
            now = self.link.now
            for message_id, reply in self.evaluations.take_own(replies):
                if message_id in self.ledger.in_flight:
                    task = self.ledger.close(message_id, reply, began - self.last_poll, now)
                    self.queue.append(Arrival(task, reply))
                else:
                    self.ledger.note_repeat(message_id, now)
            self._take(server_round, model, harvest, most_held)
            if self._is_full(harvest):
                break
        harvest.polls += 1
        harvest.pull_seconds += now - began
        self.last_poll = now

    def _take(
        self, server_round: int, model: ArrayRecord, harvest: Harvest, most_held: int | None
    ) -> None:
        while self.queue and not self._is_full(harvest):
            task, reply = arrival = self.queue.popleft()
            self.ledger.roster.release(task.node)
            task.staleness = server_round - task.sent_round
            if self._admit(task, reply, model):
                harvest.arrivals.append(arrival)
                harvest.nodes.append(task.node)
                for part in self.listeners:
                    part.observe(task)
                if most_held and len(harvest.nodes) > harvest.folded + most_held:
                    held = [each.reply for each in harvest.arrivals[harvest.folded : -1]]
                    self.parts.merge.fold(held, server_round)
                    harvest.folded += most_held

    def _is_full(self, harvest: Harvest) -> bool:
        trigger = self.parts.trigger
        return trigger.takes_exactly and len(harvest.nodes) == trigger.semiasync_deg

    def _admit(self, task: Task, reply: Message, model: ArrayRecord) -> bool:
        if fault := self.parts.merge.find_fault(reply, model):
            if self._misfits is not None:
                self._misfits.setdefault(fault, set()).add(task.node)
            self.fail(task, fault)
            return False
        self._misfits = None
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
            task = self.abandon(next(iter(self.ledger.in_flight)))
            self.fail(task, Fault("timeout", f"no reply in {self.timeout:g} s"))
