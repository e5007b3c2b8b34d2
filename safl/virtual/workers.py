"""Computes a grid's replies in other processes, with the same results as in this one."""

import math
import time
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import replace
from functools import partial
from typing import Any

from flwr.app import Context, Message
from flwr.clientapp import ClientApp

from safl.own_code.travel import modules_of
from safl.processes import forget_edited, in_order, worker_pool
from safl.virtual.ahead import Ahead
from safl.virtual.execution import Call, NodeWork, copy_content, execute_here

_UNTAKEN_PER_WORKER = 8  # bounds the memory of results that are not yet due
_TRIP_SECONDS, _MOST_AT_ONCE = 0.08, 24  # a trip to a worker costs a few milliseconds


class InWorkers(Ahead):
    """A result stands only if nothing has changed its node's state since it was started."""

    _at_once = 1  # short tasks share a trip to a worker

    def __init__(self, app: ClientApp, contexts: dict[int, Context], workers: int) -> None:
        super().__init__(app, contexts)
        self._workers = workers
        forget_edited(modules_of(vars(app)))

    def execute(self, work: list[NodeWork]) -> list[tuple[Context, list[Message]]]:
        if len(work) == 1:
            return super().execute(work)
        # A few chunks for each worker balance uneven tasks without a round trip for each node.
        size = -(-len(work) // (4 * self._workers))
        chunks = [work[start : start + size] for start in range(0, len(work), size)]
        done = in_order(partial(execute_here, self._app), chunks, self._workers)
        return [node for chunk in done for node in chunk]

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
