"""The server's own record of every training task, which becomes the `updates` table."""

import math
from collections import Counter
from dataclasses import dataclass
from itertools import count

import pandas as pd
from flwr.app import Message

from safl.fleet import TIMING_RECORD
from safl.server.tables import UPDATE_COLUMNS, tidy


@dataclass(slots=True)
class Task:
    node: int
    sent_round: int
    sent_at: float
    arrived_at: float | None = None
    duration: float | None = None
    aggregated_round: int | None = None
    staleness: int | None = None
    examples: float | None = None
    staleness_weight: float | None = None
    outcome: str = "unfinished"


class Ledger:
    def __init__(self) -> None:
        self.in_flight: dict[str, Task] = {}
        self.failures_in_a_row = Counter[int]()
        self._tasks: list[Task] = []
        self._reported_clients: dict[int, int] = {}

    def open(self, message_id: str | None, node: int, server_round: int, now: float) -> Task:
        task = Task(node, server_round, now)
        self._tasks.append(task)
        if message_id is not None:
            self.in_flight[message_id] = task
        return task

    def close(self, message_id: str, reply: Message, server_round: int, now: float) -> Task:
        """Note a reply's arrival, and what the client says about itself."""
        task = self.in_flight.pop(message_id)
        task.arrived_at = now
        task.staleness = server_round - task.sent_round
        timing = reply.content.config_records.get(TIMING_RECORD) if reply.has_content() else None
        match dict(timing or {}):
            case {"client": int(client), "seconds": float(seconds)}:
                self._reported_clients[task.node] = client
                task.duration = seconds
        return task

    @property
    def oldest_dispatch(self) -> float:
        return next((task.sent_at for task in self.in_flight.values()), math.inf)

    def table(self, nodes: list[int]) -> pd.DataFrame:
        """A row for each task. Nodes that never told their number get the unused ones in order."""
        taken = set(self._reported_clients.values())
        unused = (number for number in count() if number not in taken)
        silent = {*nodes, *(task.node for task in self._tasks)} - self._reported_clients.keys()
        clients = self._reported_clients | dict(zip(sorted(silent), unused, strict=False))
        columns = {
            name: [getattr(task, name) for task in self._tasks]
            for name in UPDATE_COLUMNS
            if name != "client"
        }
        columns["client"] = [clients[task.node] for task in self._tasks]
        table = tidy(pd.DataFrame(columns), UPDATE_COLUMNS)
        return table.sort_values(["sent_round", "client"], ignore_index=True)
