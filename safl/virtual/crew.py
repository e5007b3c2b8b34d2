"""This process and some others, which take jobs from one queue."""

import pickle
import sys
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from typing import Any

import cloudpickle

from safl.processes import helper_pool, preload

_COMPILER = "torch._dynamo"  # torch.optim loads it at its first use, which takes over a second


class Crew:
    """Another process takes seconds to start, and this one has begun on the jobs by then."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._jobs = deque[tuple[Future[Any], Callable[[Any], Any], bytes, Any]]()
        # Each of these threads takes a job to a process, and waits for it there.
        self._couriers = ThreadPoolExecutor(size - 1)
        self._is_ready = False

    def submit(self, function: Callable[[Any], Any], items: Sequence[Any]) -> list[Future[Any]]:
        # Now, as a job in this process may change what the function holds while it lasts.
        packed = cloudpickle.dumps(function) if items else b""
        futures = [Future[Any]() for _ in items]
        for future, item in zip(futures, items, strict=True):
            self._jobs.append((future, function, packed, item))
            self._couriers.submit(self._carry, packed)
        return futures

    def lend_a_hand(self) -> bool:
        """Does the next job here. False if none is left to begin."""
        if not (job := self._next()):
            return False
        future, function, _, item = job
        try:
            future.set_result(function(item))
        except BaseException as error:  # after Ctrl-C the others could run for hours
            future.set_exception(error)
            while abandoned := self._next():
                abandoned[0].set_exception(error)
            raise
        return True

    def _carry(self, packed: bytes) -> None:
        if self._jobs and not self._is_ready:  # a job must not wait for a process to start
            with suppress(Exception):  # the job fails likewise
                helper_pool(self._size).submit(_load, packed).result()
                if _COMPILER in sys.modules:  # by now, from the jobs that were done here
                    helper_pool(self._size).submit(preload, _COMPILER).result()
            self._is_ready = True
        if job := self._next():
            future, _, packed, item = job
            try:
                future.set_result(helper_pool(self._size).submit(_call, packed, item).result())
            except BaseException as error:
                future.set_exception(error)

    def _next(self) -> Any:
        with suppress(IndexError):
            while not (job := self._jobs.popleft())[0].set_running_or_notify_cancel():
                pass
            return job
        return None


def in_order[Result](
    function: Callable[[Any], Result], items: Sequence[Any], workers: int
) -> list[Result]:
    if workers == 1 or len(items) <= 1:
        return list(map(function, items))
    futures = (crew := Crew(workers)).submit(function, items)
    while crew.lend_a_hand():
        pass
    return [future.result() for future in futures]


def _load(packed: bytes) -> None:
    pickle.loads(packed)


def _call(packed: bytes, item: Any) -> Any:
    return pickle.loads(packed)(item)
