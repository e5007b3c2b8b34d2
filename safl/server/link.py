"""The server's line to its clients: messages and time, on a virtual or a wall clock."""

import time
from collections import defaultdict, deque
from collections.abc import Iterable
from itertools import count

from flwr.app import Message
from flwr.serverapp import Grid

from safl.runtimes.flower_internals import is_simulation
from safl.runtimes.virtual import VirtualGrid

# Flower cannot announce a reply, so reacting at once means polling this often.
_SHORTEST_POLL_SECONDS = 0.005


class Link:
    """A grid on the wall clock."""

    nodes_can_join = True
    measures_machine = True

    def __init__(self, grid: Grid) -> None:
        self.grid = grid

    @property
    def now(self) -> float:
        return time.monotonic()

    def sleep(self, seconds: float) -> None:
        time.sleep(max(seconds, 0.0))

    def wait_for_poll(self, interval: float, deadline: float) -> None:
        self.sleep(min(max(interval, _SHORTEST_POLL_SECONDS), deadline - self.now))

    def push(self, messages: list[Message]) -> list[str | None]:
        """Each message's id, or None where the grid refused it."""
        if not messages:
            return []
        ids = list(self.grid.push_messages(messages))
        if len(ids) != len(messages):  # the simulation leaves refused messages out
            accepted = set(ids)
            ids = [
                m.metadata.message_id if m.metadata.message_id in accepted else "" for m in messages
            ]
        return [message_id or None for message_id in ids]

    def pull(self, ids: Iterable[str]) -> list[tuple[str, Message]]:
        """Replies, each with the id of the message that it answers."""
        ids = list(ids)
        replies = self.grid.pull_messages(ids) if ids else []
        return [(reply.metadata.reply_to_message_id, reply) for reply in replies]

    def abandon(self, message_id: str) -> None:
        """The server will not pull this reply. Flower has no way to cancel the work."""


class VirtualLink(Link):
    """A VirtualGrid, which keeps its own time."""

    grid: VirtualGrid
    nodes_can_join = False
    measures_machine = False

    @property
    def now(self) -> float:
        return self.grid.now

    def sleep(self, seconds: float) -> None:
        self.grid.sleep(seconds)

    def wait_for_poll(self, interval: float, deadline: float) -> None:
        self.grid.wait_for_poll(interval, deadline)

    def abandon(self, message_id: str) -> None:
        self.grid.abandon(message_id)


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

    def sleep(self, seconds: float) -> None:
        end = self.now + seconds
        while any(self._held.values()) and self.now < end:
            super().sleep(min(_SHORTEST_POLL_SECONDS, end - self.now))
            self._advance()
        super().sleep(end - self.now)

    def push(self, messages: list[Message]) -> list[str | None]:
        nodes = set(self.grid.get_node_ids())
        tickets = [
            next(self._tickets) if m.metadata.dst_node_id in nodes else None for m in messages
        ]
        for ticket, message in zip(tickets, messages, strict=True):
            if ticket:
                self._held[message.metadata.dst_node_id].append((ticket, message))
        self._release()
        return tickets

    def pull(self, ids: Iterable[str]) -> list[tuple[str, Message]]:
        self._advance()
        return [(ticket, self._replies.pop(ticket)) for ticket in ids if ticket in self._replies]

    def abandon(self, message_id: str) -> None:
        self._replies.pop(message_id, None)
        self._running = {key: run for key, run in self._running.items() if run[0] != message_id}
        for node, queue in self._held.items():
            self._held[node] = deque(held for held in queue if held[0] != message_id)

    def _advance(self) -> None:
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


def link_to(grid: Grid) -> Link:
    if isinstance(grid, VirtualGrid):
        return VirtualLink(grid)
    return SimulationLink(grid) if is_simulation(grid) else Link(grid)
