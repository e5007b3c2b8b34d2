"""Computes the training tasks that are due next, so that they can run side by side.

Replies fall due one by one, but a task's input is fixed once it is sent.
"""

import heapq
from collections.abc import Callable, Sequence
from typing import Any

from flwr.app import Context, Message
from flwr.clientapp import ClientApp

from safl.virtual.execution import Call, NodeWork, execute_here


class StackingApp(ClientApp):
    """A ClientApp without state or mods that can answer `size` training messages in one call."""

    def __init__(
        self, size: int, answer: Callable[[Sequence[tuple[Message, Context]]], list[Message]]
    ) -> None:
        super().__init__()
        self.size, self.answer = size, answer


class Ahead:
    """Tasks in the order in which they fall due. `contexts` is the grid's, by node."""

    def __init__(self, app: Any, contexts: dict[int, Context]) -> None:
        self._app, self._contexts = app, contexts
        self._order: list[tuple[int, int]] = []  # a heap of due ticks, with message numbers
        self._waiting: dict[str, Call] = {}
        self._started: dict[str, Any] = {}

    def offer(self, key: str, call: Call, due_tick: int) -> None:
        self._waiting[key] = call
        heapq.heappush(self._order, (due_tick, int(key)))

    def forget(self, key: str) -> None:
        self._waiting.pop(key, None)
        self._started.pop(key, None)

    def take(self, key: str) -> Message | None:
        """The reply, with the node's state brought up to date. None leaves it to the grid."""
        raise NotImplementedError

    def execute(self, work: list[NodeWork]) -> list[tuple[Context, list[Message]]]:
        """What was not computed ahead: each node's updated context and replies, in that order."""
        return execute_here(self._app, work)

    def _next(self, count: int) -> dict[str, Call]:
        calls: dict[str, Call] = {}
        while self._order and len(calls) < count:
            if (key := str(heapq.heappop(self._order)[1])) in self._waiting:
                calls[key] = self._waiting.pop(key)
        return calls


class InStacks(Ahead):
    def take(self, key: str) -> Message | None:
        while key in self._waiting:
            calls = self._next(self._app.size)
            messages = [call.message for call in calls.values()]
            asked = [(each, self._contexts[each.metadata.dst_node_id]) for each in messages]
            self._started |= dict(zip(calls, self._app.answer(asked), strict=True))
        return self._started.pop(key, None)
