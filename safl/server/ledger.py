"""The server's own record of every training task, which becomes the `updates` table."""

import math
from collections import Counter, OrderedDict
from dataclasses import dataclass, fields, replace
from itertools import count
from operator import attrgetter
from statistics import median
from typing import Any

import numpy as np
import pandas as pd
from flwr.app import Message

from safl.fleet.emulation import TIMING_RECORD
from safl.records import held_in, records_in
from safl.server.roster import Roster
from safl.server.tables import UPDATE_COLUMNS, tidy


@dataclass(slots=True)
class Task:
    node: int
    message_id: str | None
    sent_round: int
    sent_at: float
    earliest_at: float | None = None
    arrived_at: float | None = None
    duration: float | None = None
    aggregated_round: int | None = None
    staleness: int | None = None
    examples: float | None = None
    staleness_weight: float | None = None
    outcome: str = "unfinished"
    ray_node: str | None = None


class Ledger:
    def __init__(self) -> None:
        # A plain dict finds its first entry ever more slowly as earlier ones are removed.
        self.in_flight = OrderedDict[str, Task]()
        self.answered: dict[str, Task] = {}
        self.roster = Roster()
        self.failures_in_a_row = Counter[int]()
        self._tasks: list[Task] = []
        self._reported_clients: dict[int, int] = {}

    def open(self, message_id: str | None, node: int, model_round: int, now: float) -> Task:
        task = Task(node, message_id, model_round, now)
        self._tasks.append(task)
        self.roster.tasks_sent += 1
        if message_id is not None:
            self.in_flight[message_id] = task
            self.roster.occupy(node, model_round)
        return task

    def close(self, message_id: str, reply: Message, unwatched: float, now: float) -> Task:
        """Note a reply's arrival, up to `unwatched` seconds late, and what the client reports."""
        task = self.answered[message_id] = self.in_flight.pop(message_id)
        task.earliest_at, task.arrived_at = max(now - unwatched, task.sent_at), now
        timing = held_in(found) if (found := records_in(reply).get(TIMING_RECORD)) else {}
        client, seconds = timing.get("client"), timing.get("seconds")
        if isinstance(client, int) and isinstance(seconds, float):
            self._reported_clients[task.node] = client
            task.duration, task.ray_node = seconds, timing.get("ray-node")
        return task

    def note_repeat(self, message_id: str, now: float) -> None:
        if first := self.answered.get(message_id):
            repeat = Task(first.node, None, first.sent_round, first.sent_at)
            self._tasks.append(replace(repeat, arrived_at=now, outcome="duplicate"))

    @property
    def oldest_dispatch(self) -> float:
        for task in self.in_flight.values():
            return task.sent_at
        return math.inf

    def silent_nodes(self) -> set[int]:
        """Those whose latest task has had no reply."""
        latest = {task.node: task for task in self._tasks}
        return {node for node, task in latest.items() if task.arrived_at is None}

    def usual_seconds(self) -> float:
        """The median time from dispatch to reply."""
        answered = self.answered.values()
        return median([(task.arrived_at or 0) - task.sent_at for task in answered] or [0.0])

    def table(self, nodes: list[int]) -> pd.DataFrame:
        """A row for each task. Nodes that never told their number get the unused ones in order."""
        taken = set(self._reported_clients.values())
        unused = (number for number in count() if number not in taken)
        columns = self._columns()
        silent = {*nodes, *columns["node"]} - self._reported_clients.keys()
        clients = self._reported_clients | dict(zip(sorted(silent), unused, strict=False))
        columns["client"] = [clients[node] for node in columns["node"]]
        order = np.lexsort([columns["client"], columns["sent_round"]])
        return tidy(columns, UPDATE_COLUMNS).take(order).reset_index(drop=True)

    def snapshot(self) -> dict[str, Any]:
        return {
            "tasks": self._columns(),
            "failures": dict(self.failures_in_a_row),
            "clients": self._reported_clients,
        }

    def restore(self, state: dict[str, Any], tasks_survive: bool) -> None:
        """A real server's messages and node ids end with it, so its open tasks stay unfinished."""
        names, columns = state["tasks"].keys(), state["tasks"].values()
        self._tasks = [
            Task(**dict(zip(names, row, strict=True))) for row in zip(*columns, strict=True)
        ]
        self._reported_clients = state["clients"]
        self.roster.tasks_sent = sum(task.outcome != "duplicate" for task in self._tasks)
        if not tasks_survive:
            return
        self.failures_in_a_row = Counter(state["failures"])
        for task in self._tasks:
            if task.message_id is not None and task.arrived_at is not None:
                self.answered[task.message_id] = task
            elif task.message_id is not None and task.outcome == "unfinished":
                self.in_flight[task.message_id] = task
                self.roster.occupy(task.node, task.sent_round)

    def _columns(self) -> dict[str, list[Any]]:
        return {f.name: list(map(attrgetter(f.name), self._tasks)) for f in fields(Task)}
