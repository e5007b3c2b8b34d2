"""Dispatch, collect, aggregate, evaluate. The strategy says whom, when and how."""

import math
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass
from logging import getLogger
from typing import TYPE_CHECKING

import pandas as pd
from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord
from flwr.serverapp import Grid

from safl.errors import SaflError
from safl.server.evaluation import Evaluations, loss_and_accuracy
from safl.server.ledger import Ledger, Task
from safl.server.link import link_to
from safl.server.replies import examples_in, find_fault
from safl.server.tables import ROUND_COLUMNS, SemiAsyncResult, tidy

if TYPE_CHECKING:
    from safl.strategies.fedsasync import FedSaSync

EvaluateFn = Callable[[int, ArrayRecord], MetricRecord | None]

log = getLogger("flwr")

# A run stops once every node has failed this many tasks in a row.
_PATIENCE = 3
# Flower's simulation registers all of its nodes just after the ServerApp starts.
_REGISTRATION_SECONDS = 5.0


@dataclass
class _Cost:
    """What one round's wait cost the server's machine."""

    polls: int = 0
    pull_seconds: float = 0.0
    cpu_seconds: float = 0.0


class ServerLoop:
    def __init__(
        self, strategy: "FedSaSync", grid: Grid, initial_arrays: ArrayRecord, timeout: float
    ) -> None:
        if not timeout > 0:
            raise SaflError(f"timeout must be more than 0 seconds, not {timeout}.")
        self.strategy = strategy
        self.timeout = timeout
        self.link = link_to(grid)
        self.ledger = Ledger()
        self.evaluations = Evaluations(strategy, self.link, timeout)
        self.result = SemiAsyncResult(arrays=initial_arrays)
        self._rows: list[dict[str, float]] = []
        self._started_at = 0.0

    @property
    def now(self) -> float:
        """Seconds since the first dispatch."""
        return round(self.link.now - self._started_at, 6)

    def run(
        self,
        num_rounds: int,
        train_config: ConfigRecord,
        evaluate_config: ConfigRecord,
        evaluate_fn: EvaluateFn | None,
    ) -> SemiAsyncResult:
        self._wait_for_nodes()
        self._evaluate_centrally(0, evaluate_fn)
        self._started_at = self.link.now
        for server_round in range(1, num_rounds + 1):
            if reason := self._reason_to_stop():
                self.result.stop_reason = reason
                break
            began, cost = self.now, _Cost(cpu_seconds=-time.process_time())
            self._dispatch(server_round, train_config)
            ready = self._collect(server_round, cost, wait_for_all=server_round == num_rounds)
            if ready is None:
                break
            collected = self.now
            cost.cpu_seconds += time.process_time()
            self._aggregate(server_round, ready)
            self._evaluate(server_round, evaluate_config)
            self._evaluate_centrally(server_round, evaluate_fn)
            self._rows.append(
                {
                    "round": server_round,
                    "time": self.now,
                    "updates": len(ready),
                    "wait_seconds": collected - began,
                    "server_seconds": self.now - collected,
                    **(asdict(cost) if self.link.measures_machine else {}),
                }
            )
            log.info("Round %d: %d updates at %.2f s", server_round, len(ready), self.now)
        return self._finish()

    def _wait_for_nodes(self) -> None:
        degree, minimum = self.strategy.semiasync_deg, self.strategy.min_available_nodes
        wanted = f"semiasync_deg is {degree} and min_available_nodes is {minimum}"
        patience = self.timeout if self.link.nodes_can_join else _REGISTRATION_SECONDS
        deadline, told = self.link.now + patience, None
        while (connected := len(self._nodes())) < max(degree, minimum):
            if self.link.now >= deadline:
                raise SaflError(
                    f"{wanted}, but the grid has {connected} nodes. Lower them, or add nodes."
                )
            if connected != told:
                log.info("Waiting for nodes: %d connected; %s.", told := connected, wanted)
            self.link.sleep(0.25)

    def _nodes(self) -> list[int]:
        return list(self.link.grid.get_node_ids())

    def _reason_to_stop(self) -> str | None:
        if self.now >= self.strategy.max_seconds:
            return "max_seconds"
        if self.ledger.in_flight:
            return None
        if not (nodes := self._nodes()):
            return "no_nodes"
        if all(self.ledger.failures_in_a_row[node] >= _PATIENCE for node in nodes):
            return "all_clients_failing"
        return None

    def _dispatch(self, server_round: int, config: ConfigRecord) -> None:
        self.strategy.busy_nodes = {task.node for task in self.ledger.in_flight.values()}
        messages = list(
            self.strategy.configure_train(server_round, self.result.arrays, config, self.link.grid)
        )
        sent_at = self.now
        for message, message_id in zip(messages, self.link.push(messages), strict=True):
            task = self.ledger.open(message_id, message.metadata.dst_node_id, server_round, sent_at)
            if message_id is None:
                self._fail(task, "rejected", "the grid did not take the message")

    def _collect(
        self, server_round: int, cost: _Cost, wait_for_all: bool
    ) -> list[tuple[Task, Message]] | None:
        """Poll until M usable replies have come or none is outstanding. All that came count.

        None means that time ran out first: the mean of a few would only spoil the last model.
        """
        enough = math.inf if wait_for_all else self.strategy.semiasync_deg
        ready: list[tuple[Task, Message]] = []
        while True:
            for message_id, reply in self._pull(cost):
                task = self.ledger.close(message_id, reply, server_round, self.now)
                if self._admit(task, reply):
                    ready.append((task, reply))
            self._expire_tasks()
            if len(ready) >= enough or not self.ledger.in_flight:
                return ready
            if self.now >= self.strategy.max_seconds:
                self.result.stop_reason = "max_seconds"
                return ready if len(ready) >= self.strategy.semiasync_deg else None
            deadline = min(self.ledger.oldest_dispatch + self.timeout, self.strategy.max_seconds)
            self.link.wait_for_poll(self.strategy.polling_interval, self._started_at + deadline)

    def _pull(self, cost: _Cost) -> list[tuple[str, Message]]:
        """New training replies. Evaluation replies are filed on the way; repeats are ignored."""
        began = self.link.now
        replies = self.link.pull([*self.evaluations.in_flight, *self.ledger.in_flight])
        cost.polls += 1
        cost.pull_seconds += self.link.now - began
        training: dict[str, Message] = {}
        for message_id, reply in replies:
            if message_id in self.evaluations.in_flight:
                self.evaluations.receive(message_id, reply)
            elif message_id in self.ledger.in_flight:
                training.setdefault(message_id, reply)
        self.evaluations.expire()
        return list(training.items())

    def _admit(self, task: Task, reply: Message) -> bool:
        if fault := find_fault(reply, self.strategy.weighted_by_key, self.result.arrays):
            self._fail(task, *fault)
            return False
        self.ledger.failures_in_a_row[task.node] = 0
        task.examples = examples_in(reply, self.strategy.weighted_by_key)
        task.staleness_weight = self.strategy.staleness_weight(task.staleness or 0)
        if task.staleness_weight == 0:
            task.outcome = "too_stale"
            return False
        # Staleness comes from the server's record, whatever the client echoed.
        reply.metadata.group_id = str(task.sent_round)
        return True

    def _expire_tasks(self) -> None:
        while self.ledger.oldest_dispatch + self.timeout <= self.now + 1e-9:
            message_id = next(iter(self.ledger.in_flight))
            self.link.abandon(message_id)
            self._fail(self.ledger.in_flight.pop(message_id), "timeout", f"{self.timeout} s passed")

    def _fail(self, task: Task, outcome: str, explanation: str) -> None:
        task.outcome = outcome
        self.ledger.failures_in_a_row[task.node] += 1
        if self.ledger.failures_in_a_row[task.node] == 1:
            log.warning(
                "Node %d, task of round %d: %s (%s)",
                task.node,
                task.sent_round,
                outcome,
                explanation,
            )

    def _aggregate(self, server_round: int, ready: list[tuple[Task, Message]]) -> None:
        if not ready:
            return
        # Float sums depend on their order, and the order of arrival should not matter.
        ready.sort(key=lambda update: update[0].node)
        arrays, metrics = self.strategy.aggregate_train(server_round, [reply for _, reply in ready])
        for task, _ in ready:
            task.aggregated_round, task.outcome = server_round, "aggregated"
        if arrays is not None:
            self.result.arrays = arrays
        if metrics is not None:
            self.result.train_metrics_clientapp[server_round] = metrics

    def _evaluate(self, server_round: int, config: ConfigRecord) -> None:
        messages = self.strategy.configure_evaluate(
            server_round, self.result.arrays, config, self.link.grid
        )
        self.evaluations.send(server_round, list(messages))

    def _evaluate_centrally(self, server_round: int, evaluate_fn: EvaluateFn | None) -> None:
        if evaluate_fn and (metrics := evaluate_fn(server_round, self.result.arrays)) is not None:
            self.result.evaluate_metrics_serverapp[server_round] = metrics

    def _finish(self) -> SemiAsyncResult:
        for message_id in self.ledger.in_flight:
            self.link.abandon(message_id)
        self.ledger.in_flight.clear()
        self._pull(_Cost())
        while self.evaluations.in_flight:
            self.link.wait_for_poll(self.strategy.polling_interval, self.evaluations.next_deadline)
            self._pull(_Cost())
        result = self.result
        result.evaluate_metrics_clientapp = dict(sorted(self.evaluations.metrics.items()))
        metrics = result.evaluate_metrics_clientapp or result.evaluate_metrics_serverapp
        rows = [
            row
            | loss_and_accuracy(metrics.get(number))
            | {"evaluated_clients": self.evaluations.clients_by_round[number]}
            for number, row in enumerate(self._rows, start=1)
        ]
        result.rounds = tidy(pd.DataFrame(rows), ROUND_COLUMNS)
        result.updates = self.ledger.table(self._nodes())
        return result
