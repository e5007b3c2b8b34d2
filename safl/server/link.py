"""The server's line to its clients: messages and time, on a virtual or a wall clock."""

import math
import time
from collections import defaultdict, deque
from collections.abc import Collection, Iterable, Iterator
from itertools import count
from logging import getLogger
from typing import Any

from flwr.app import DEFAULT_TTL, Error, Message, RecordDict
from flwr.serverapp import Grid

from safl.errors import SaflError
from safl.flower_internals import (
    FIRST_NODE_ID,
    ErrorCode,
    is_simulation,
    reply_signal,
    retry_downloads_sooner,
)
from safl.records import with_content
from safl.virtual.grid import VirtualGrid

# A SuperLink cannot announce a reply, so reacting at once means polling this often.
_SHORTEST_POLL_SECONDS = 0.005
# The simulation can, and a wait for that still ends now and then.
_LONGEST_WAIT_SECONDS = 0.25
# Flower's simulation registers all of its nodes just after the ServerApp starts.
_REGISTRATION_SECONDS = 5.0
_ROLL_CALL_SECONDS = 1.0

log = getLogger("flwr")


class Link:
    """A grid on the wall clock."""

    nodes_can_join = True
    is_virtual = False
    has_spells = False

    def __init__(self, grid: Grid) -> None:
        self.grid = grid
        self._origin = self._next_roll_call = 0.0
        self._unanswered: dict[str, Message] = {}  # without their content

    @property
    def now(self) -> float:
        return round(self._clock() - self._origin, 6)

    def set_time(self, now: float) -> None:
        self._origin = self._clock() - now

    def _clock(self) -> float:
        return time.monotonic()

    def cpu_seconds(self) -> float:
        return time.process_time()

    def sleep(self, seconds: float) -> None:
        time.sleep(max(seconds, 0.0))

    def wait_for_poll(self, interval: float, deadline: float) -> None:
        self.sleep(min(max(interval, _SHORTEST_POLL_SECONDS), deadline - self.now))

    def nodes(self) -> list[int]:
        return list(self.grid.get_node_ids())

    def comings_and_goings(self) -> dict[int, bool]:
        """Nodes that have come or gone since the last call, each with whether it is in.

        A real grid has none: it only stops listing a node.
        """
        return {}

    @property
    def next_coming_or_going(self) -> float:
        return math.inf

    def wait_for_nodes(self, needed: int, wanted: str, timeout: float) -> None:
        """`wanted` says which settings need so many."""
        deadline = self.now + (timeout if self.nodes_can_join else _REGISTRATION_SECONDS)
        told = None
        while (connected := len(self.nodes())) < needed:
            if self.now >= deadline:
                raise SaflError(
                    f"{wanted}, but the grid has {connected} nodes. Ask for fewer, or add nodes."
                )
            if connected != told and self.nodes_can_join:
                log.warning("Waiting for nodes: %d connected; %s.", told := connected, wanted)
            self.sleep(0.25)

    def outliving(self, messages: list[Message], timeout: float) -> list[Message]:
        """Or Flower would drop those that no node has taken in 12 hours, whatever the timeout."""
        for message in messages if timeout >= DEFAULT_TTL else ():
            if message.metadata.ttl == DEFAULT_TTL:
                message.metadata.ttl = min(2 * timeout, 1e9)
        return messages

    def push(self, messages: list[Message]) -> list[str | None]:
        """Each message's id, or None where the grid refused it."""
        if not messages:
            return []
        ids = [message_id or None for message_id in self.grid.push_messages(messages)]
        for message, message_id in zip(messages, ids, strict=True) if self.nodes_can_join else ():
            if message_id:
                self._unanswered[message_id] = with_content(message, RecordDict())
        return ids

    def pull(self, ids: Collection[str]) -> list[tuple[str, Message]]:
        """Replies, each with the id of the message that it answers."""
        replies = _by_question(self.grid.pull_messages(list(ids)) if ids else [])
        for message_id, _ in replies:
            self._unanswered.pop(message_id, None)
        return replies + self._for_nodes_that_left(ids)

    def _for_nodes_that_left(self, ids: Collection[str]) -> list[tuple[str, Message]]:
        """A SuperLink only stops listing such a node, and never answers its messages."""
        if not self._unanswered or self._clock() < self._next_roll_call:
            return []
        self._next_roll_call, present = self._clock() + _ROLL_CALL_SECONDS, set(self.nodes())
        asked = [(key, self._unanswered[key]) for key in ids if key in self._unanswered]
        error = Error(ErrorCode.NODE_UNAVAILABLE, "the node has left")
        return [
            (key, Message(error, reply_to=self._unanswered.pop(key)))
            for key, message in asked
            if message.metadata.dst_node_id not in present
        ]

    def pull_in_parts(
        self, ids: Collection[str], size: int | None
    ) -> Iterator[list[tuple[str, Message]]]:
        """One pull, in at least one part. A real grid's replies are in memory anyway."""
        yield self.pull(ids)

    def abandon(self, message_id: str) -> None:
        """The server will not pull this reply. Flower has no way to cancel the work."""
        self._unanswered.pop(message_id, None)

    def identity(self) -> dict[str, Any]:
        """What a checkpoint's grid must agree on. Of real nodes the server knows nothing."""
        return {}

    def snapshot(self) -> Any:
        """What a checkpoint keeps of the grid: nothing, for a real one."""

    def restore(self, state: Any) -> None:
        pass


class VirtualLink(Link):
    """A VirtualGrid, which keeps its own time."""

    grid: VirtualGrid
    nodes_can_join = False
    is_virtual = True

    def __init__(self, grid: VirtualGrid) -> None:
        super().__init__(grid)
        self._attendance = grid.attendance()
        self.has_spells = self._attendance is not None

    def nodes(self) -> list[int]:
        """Those that are away too."""
        return list(self.grid.all_node_ids) if self.has_spells else super().nodes()

    def comings_and_goings(self) -> dict[int, bool]:
        if not self._attendance:
            return {}
        changed = self._attendance.advance(self.grid.now)
        return {FIRST_NODE_ID + client: client not in self._attendance.away for client in changed}

    @property
    def next_coming_or_going(self) -> float:
        return self._attendance.next_change - self._origin if self._attendance else math.inf

    def _clock(self) -> float:
        return self.grid.now

    def cpu_seconds(self) -> float:
        return 0.0

    def sleep(self, seconds: float) -> None:
        self.grid.sleep(seconds)

    def wait_for_poll(self, interval: float, deadline: float) -> None:
        self.grid.wait_for_poll(interval, deadline - self.now)

    def pull(self, ids: Collection[str]) -> list[tuple[str, Message]]:
        return _by_question(self.grid.pull_messages(ids))  # a set of ids need not be listed

    def pull_in_parts(
        self, ids: Collection[str], size: int | None
    ) -> Iterator[list[tuple[str, Message]]]:
        due = self.grid.due_among(ids) if size else []
        if not size or len(due) <= size:
            yield self.pull(ids)
            return
        for start in range(0, len(due), size):
            yield self.pull(due[start : start + size])

    def abandon(self, message_id: str) -> None:
        self.grid.abandon(message_id)

    def identity(self) -> dict[str, Any]:
        return self.grid.identity()

    def snapshot(self) -> Any:
        return self.grid.snapshot()

    def restore(self, state: Any) -> None:
        self.grid.restore(state)


class SimulationLink(Link):
    """Flower's simulation engine, with each node given its messages in turn, as a SuperNode is.

    The engine runs two messages for one node at once, and then keeps only one's changes to
    `context.state`. So an evaluation for a node that still trains is held back here.
    """

    nodes_can_join = False

    def __init__(self, grid: Grid) -> None:
        super().__init__(grid)
        self._tickets = map(str, count())
        self._held = defaultdict[int, deque[tuple[str, Message]]](deque)
        self._running: dict[str, tuple[str, int]] = {}  # ticket and node, by Flower's id
        self._replies: dict[str, Message] = {}
        self._replied = reply_signal(grid)

    def wait_for_poll(self, interval: float, deadline: float) -> None:
        if interval:
            super().wait_for_poll(interval, deadline)
        else:
            self._replied.wait(min(_LONGEST_WAIT_SECONDS, deadline - self.now))

    def sleep(self, seconds: float) -> None:
        end = self.now + seconds
        while any(self._held.values()) and self.now < end:
            self.wait_for_poll(0, end)
            self._advance()
        super().sleep(end - self.now)

    def push(self, messages: list[Message]) -> list[str | None]:
        nodes = set(self.nodes())
        tickets = [
            next(self._tickets) if m.metadata.dst_node_id in nodes else None for m in messages
        ]
        for ticket, message in zip(tickets, messages, strict=True):
            if ticket:
                self._held[message.metadata.dst_node_id].append((ticket, message))
        self._release()
        return tickets

    def pull(self, ids: Collection[str]) -> list[tuple[str, Message]]:
        self._advance()
        return [(ticket, self._replies.pop(ticket)) for ticket in ids if ticket in self._replies]

    def abandon(self, message_id: str) -> None:
        self._replies.pop(message_id, None)
        self._running = {key: run for key, run in self._running.items() if run[0] != message_id}
        for node, queue in self._held.items():
            self._held[node] = deque(held for held in queue if held[0] != message_id)

    def _advance(self) -> None:
        self._replied.clear()
        for message_id, reply in super().pull(self._running):
            ticket, _ = self._running.pop(message_id)
            self._replies[ticket] = reply
        self._release()

    def _release(self) -> None:
        busy = {node for _, node in self._running.values()}
        for node, queue in self._held.items():
            if queue and node not in busy:
                ticket, message = queue.popleft()
                if message_id := super().push([message])[0]:
                    self._running[message_id] = ticket, node


def _by_question(replies: Iterable[Message]) -> list[tuple[str, Message]]:
    return [(reply.metadata.reply_to_message_id, reply) for reply in replies]


def link_to(grid: Grid) -> Link:
    if isinstance(grid, VirtualGrid):
        return VirtualLink(grid)
    if is_simulation(grid):
        return SimulationLink(grid)
    retry_downloads_sooner()
    return Link(grid)
