"""When nodes will reply, learnt from the server's own times of dispatch and arrival."""

import math
from collections.abc import Mapping, Sequence
from statistics import median
from typing import Any

import numpy as np
from numpy.typing import NDArray

from safl.server.ledger import Task
from safl.server.parts import Trigger

CHOOSES_M: Mapping[str, str] = dict.fromkeys(("semiasync_deg", "trigger"), "chooses M itself")

_SHORTEST_SECONDS = 1e-6
_FIRST_SPREAD, _LEAST_SPREAD = 0.1, 0.05  # of a task's log time about its forecast
_ERRORS_KEPT = 40


class Forecast(Trigger):
    """The base for triggers that have no M, and learn when nodes will reply instead.

    A task's log time is taken to be Cauchy about that of the node's recent tasks. The heavy tail
    means that a reply which is overdue is expected to take about as long again.
    """

    def reset(self) -> None:
        self.forget_nodes()

    def forget_nodes(self) -> None:
        self.sent_at: dict[int, float] = {}
        self.log_seconds: dict[int, float] = {}
        self.examples: dict[int, float] = {}
        self.settled: set[int] = set()  # past their first task, which includes start-up
        self.errors: list[float] = []

    def note_dispatch(self, nodes: list[int]) -> None:
        self.sent_at |= dict.fromkeys(nodes, self.roster.now)

    def observe(self, task: Task) -> None:
        self.learn(task.node, (task.arrived_at or 0) - task.sent_at, task.examples or 0)

    def learn(self, node: int, seconds: float, examples: float) -> None:
        seen = math.log(max(seconds, _SHORTEST_SECONDS))
        if node in self.settled:
            self.errors = [*self.errors[1 - _ERRORS_KEPT :], abs(seen - self.log_seconds[node])]
            seen = (seen + self.log_seconds[node]) / 2
        elif node in self.log_seconds:
            self.settled.add(node)
        self.log_seconds[node], self.examples[node] = seen, examples

    def tasks_of(self, nodes: Sequence[int]) -> tuple[NDArray[Any], NDArray[Any]]:
        """Each one's seconds and examples. One that has never replied has the median."""
        log_seconds, examples = (
            np.array([known.get(node, math.nan) for node in nodes], float)
            for known in (self.log_seconds, self.examples)
        )
        for values in (log_seconds, examples):
            values[np.isnan(values)] = np.nanmedian(values)
        return np.exp(log_seconds), examples

    def ages(self, nodes: Sequence[int], now: float) -> NDArray[Any]:
        return np.maximum([now - self.sent_at[node] for node in nodes], _SHORTEST_SECONDS)

    def chances(self, seconds: NDArray[Any], ages: NDArray[Any], waits: NDArray[Any]) -> Any:
        """That each open task (a row) ends within each wait (a column)."""
        spread = max(median(self.errors or [_FIRST_SPREAD]), _LEAST_SPREAD)

        def outlasts(age: NDArray[Any]) -> Any:
            return 0.5 - np.arctan(np.log(age / seconds[:, None]) / spread) / np.pi

        return 1 - outlasts(ages[:, None] + waits) / outlasts(ages[:, None])
