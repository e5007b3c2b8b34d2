"""Computes the training tasks that are due next, so that they can run side by side.

Replies fall due one by one, but a task's input is fixed once it is sent.
"""

import heapq
import math
import time
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import replace
from typing import Any

from flwr.app import Context, Message
from flwr.clientapp import ClientApp

from safl.processes import worker_pool
from safl.virtual.execution import Call, NodeWork, copy_content, execute_here

_UNTAKEN_PER_WORKER = 8  # bounds the memory of results that are not yet due
_TRIP_SECONDS, _MOST_AT_ONCE = 0.08, 24  # a trip to a worker costs a few milliseconds


class StackingApp(ClientApp):
    """A ClientApp without state or mods that can answer `size` training messages in one call."""

    def __init__(
        self, size: int, answer: Callable[[Sequence[tuple[Message, Context]]], list[Message]]
    ) -> None:
        super().__init__()
        self.size, self.answer = size, answer


class Ahead:
    """Tasks in the order in which they fall due. `contexts` is the grid's, by node."""

    def __init__(self, app: Any, contexts: dict[int, Context], workers: int) -> None:
        self._app, self._contexts, self._workers = app, contexts, workers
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


class InWorkers(Ahead):
    """A result stands only if nothing has changed its node's state since it was started."""

    _at_once = 1  # short tasks share a trip to a worker

    def take(self, key: str) -> Message | None:
        if not self._started and len(self._waiting) <= _UNTAKEN_PER_WORKER * self._workers:
            # The server may wait for all of these. Those due last are likely the longest, and
            # would leave the other workers idle if they came last.
            for waiting in reversed(self._next(len(self._waiting)).items()):
                self._start(dict([waiting]))
        while key in self._waiting:
            self._start_next()
        if key not in self._started:
            return None
        future, index, state_before = self._started[key]
        while (running := self._keep_workers_busy()) and not future.done():
            wait(running, return_when=FIRST_COMPLETED)
        done, seconds = future.result()
        self._at_once = min(math.ceil(_TRIP_SECONDS * len(done) / seconds), _MOST_AT_ONCE)
        context, (reply,) = done[index]
        del self._started[key]
        if self._contexts[context.node_id].state != state_before:
            return None
        self._contexts[context.node_id] = context
        return reply

    def forget(self, key: str) -> None:
        started = self._started.get(key)
        super().forget(key)
        if started and all(future is not started[0] for future, *_ in self._started.values()):
            started[0].cancel()

    def _keep_workers_busy(self) -> list[Future[Any]]:
        running = [f for f in {future for future, *_ in self._started.values()} if not f.done()]
        most = _UNTAKEN_PER_WORKER * self._workers * self._at_once
        while self._waiting and len(running) < 2 * self._workers and len(self._started) < most:
            running.append(self._start_next())
        return running

    def _start_next(self) -> Future[Any]:
        fair_share = math.ceil(len(self._waiting) / (2 * self._workers))
        return self._start(self._next(min(self._at_once, fair_share)))

    def _start(self, calls: dict[str, Call]) -> Future[Any]:
        work = []
        for call in calls.values():
            context = self._contexts[call.message.metadata.dst_node_id]
            work.append(NodeWork(replace(context, state=copy_content(context.state)), [call]))
        future = worker_pool(self._workers).submit(_timed, self._app, work)
        for index, (key, (context, _)) in enumerate(zip(calls, work, strict=True)):
            self._started[key] = future, index, context.state
        return future


def _timed(app: ClientApp, work: list[NodeWork]) -> tuple[Any, float]:
    began = time.perf_counter()
    return execute_here(app, work), time.perf_counter() - began


def ahead_for(app: ClientApp, contexts: dict[int, Context], workers: int) -> Ahead | None:
    if isinstance(app, StackingApp):
        return InStacks(app, contexts, workers)
    return InWorkers(app, contexts, workers) if workers > 1 else None
