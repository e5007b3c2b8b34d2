"""Computes a grid's replies in other processes, with the same results as in this one."""

import math
import time
from dataclasses import replace
from functools import partial
from typing import Any

from flwr.app import Context, Message
from flwr.clientapp import ClientApp

from safl.own_code.travel import modules_of
from safl.processes import forget_edited
from safl.records import copy_content
from safl.virtual.ahead import Ahead
from safl.virtual.crew import Crew, in_order
from safl.virtual.execution import Call, NodeWork, execute_here

_UNTAKEN_PER_WORKER = 8  # bounds the memory of results that are not yet due
_TRIP_SECONDS, _MOST_AT_ONCE = 0.08, 24  # a trip to a worker costs a few milliseconds


class InWorkers(Ahead):
    """A result stands only if nothing has changed its node's state since it was started."""

    _at_once = 1  # short tasks share a trip to a worker

    def __init__(self, app: ClientApp, contexts: dict[int, Context], workers: int) -> None:
        super().__init__(app, contexts)
        self._workers, self._crew = workers, Crew(workers)
        forget_edited(modules_of(vars(app)))

    def execute(self, work: list[NodeWork]) -> list[tuple[Context, list[Message]]]:
        # A few chunks for each worker balance uneven tasks without a round trip for each node.
        size = -(-len(work) // (4 * self._workers))
        chunks = [work[start : start + size] for start in range(0, len(work), size)]
        done = in_order(partial(execute_here, self._app), chunks, self._workers)
        return [node for chunk in done for node in chunk]

    def take(self, key: str) -> Message | None:
        if not self._started and len(self._waiting) <= _UNTAKEN_PER_WORKER * self._workers:
            # The server may wait for all of these. Those due last are likely the longest, and
            # would leave the other workers idle if they came last.
            self._start([dict([each]) for each in reversed(self._next(len(self._waiting)).items())])
        while key in self._waiting:
            self._start([self._next_trip()])
        if key not in self._started:
            return None
        future, index, state_before = self._started[key]
        while not future.done():
            self._keep_workers_busy()
            if not self._crew.lend_a_hand():
                break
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

    def _keep_workers_busy(self) -> None:
        running = sum(not f.done() for f in {future for future, *_ in self._started.values()})
        room = _UNTAKEN_PER_WORKER * self._workers - len(self._started) // self._at_once
        trips = (self._next_trip() for _ in range(min(3 * self._workers - running, room)))
        self._start(list(filter(None, trips)))

    def _next_trip(self) -> dict[str, Call]:
        fair_share = math.ceil(len(self._waiting) / (2 * self._workers))
        return self._next(min(self._at_once, fair_share))

    def _start(self, trips: list[dict[str, Call]]) -> None:
        works = [list(map(self._on_a_copy, calls.values())) for calls in trips]
        states = [[copy_content(context.state) for context, _ in work] for work in works]
        futures = self._crew.submit(partial(_timed, self._app), works)
        for future, calls, before in zip(futures, trips, states, strict=True):
            self._started |= {key: (future, n, before[n]) for n, key in enumerate(calls)}

    def _on_a_copy(self, call: Call) -> NodeWork:
        context = self._contexts[call.message.metadata.dst_node_id]
        return NodeWork(replace(context, state=copy_content(context.state)), [call])


def _timed(app: ClientApp, work: list[NodeWork]) -> tuple[Any, float]:
    began = time.perf_counter()
    return execute_here(app, work), time.perf_counter() - began
