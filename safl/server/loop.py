"""Dispatch, collect, aggregate, evaluate. The strategy says whom, when and how."""

import time
from collections.abc import Callable
from logging import getLogger
from typing import TYPE_CHECKING, Any

import pandas as pd
from flwr.app import ArrayRecord, ConfigRecord, MetricRecord
from flwr.serverapp import Grid

from safl.errors import SaflError
from safl.server.checkpoint import Checkpoints, StrategyState
from safl.server.evaluation import Evaluations, loss_and_accuracy
from safl.server.inbox import Inbox, Update
from safl.server.ledger import Ledger
from safl.server.link import link_to
from safl.server.replies import Fault, make_alike
from safl.server.tables import ROUND_COLUMNS, SemiAsyncResult, tidy

if TYPE_CHECKING:
    from safl.strategies.fedsasync import FedSaSync

EvaluateFn = Callable[[int, ArrayRecord], MetricRecord | None]

log = getLogger("flwr")

# A run stops once every node has failed this many tasks in a row.
_PATIENCE = 3


class ServerLoop:
    def __init__(
        self,
        strategy: "FedSaSync",
        grid: Grid,
        initial_arrays: ArrayRecord,
        timeout: float,
        train_config: ConfigRecord,
        evaluate_config: ConfigRecord,
        evaluate_fn: EvaluateFn | None,
    ) -> None:
        if not timeout > 0:
            raise SaflError(f"timeout must be more than 0 seconds, not {timeout}.")
        self.strategy = strategy
        self.train_config, self.evaluate_config = train_config, evaluate_config
        self.evaluate_fn = evaluate_fn
        self.link = link_to(grid)
        self.ledger = Ledger()
        self.evaluations = Evaluations(strategy, self.link, timeout)
        self.inbox = Inbox(strategy, self.link, self.ledger, self.evaluations, timeout)
        self.result = SemiAsyncResult(arrays=initial_arrays)
        self._rows: list[dict[str, float]] = []
        self._strategy_state = StrategyState(strategy.stateful_parts())
        self._checkpoints = None
        if strategy.checkpoint_dir:
            self._checkpoints = Checkpoints(strategy.checkpoint_dir, self._identity())

    def _identity(self) -> dict[str, Any]:
        """What a checkpoint must agree on to be of this run."""
        return {
            **self._strategy_state.settings,
            "staleness_decay": [self.strategy.staleness_weight(late) for late in range(8)],
            "model": {name: list(array.shape) for name, array in self.result.arrays.items()},
            "virtual clock": self.link.is_virtual,
        }

    def run(self, num_rounds: int) -> SemiAsyncResult:
        saved = self._checkpoints.load() if self._checkpoints else None
        degree, minimum = self.strategy.semiasync_deg, self.strategy.min_available_nodes
        wanted = f"semiasync_deg is {degree} and min_available_nodes is {minimum}"
        self.link.wait_for_nodes(max(degree, minimum), wanted, self.inbox.timeout)
        if saved:
            self._restore(saved, num_rounds)
        else:
            self._evaluate_centrally(0)
            self.link.set_time(0.0)
        for server_round in range(len(self._rows) + 1, num_rounds + 1):
            if reason := self._reason_to_stop():
                self.result.stop_reason = reason
                break
            if not self._play_round(server_round, is_last=server_round == num_rounds):
                break
            # The last round waits for all. Without it, a virtual run extends to a longer one's.
            is_resumable = server_round < num_rounds or not self.link.is_virtual
            if self._checkpoints and is_resumable:
                self._checkpoints.save_if_affordable(self._snapshot, self._tabulate)
        for message_id in self.ledger.in_flight:
            self.link.abandon(message_id)
        self.evaluations.finish(self.ledger.silent_nodes())
        if self._checkpoints:
            self._checkpoints.save_tables(self._tabulate())
        return self._tabulate()

    def _reason_to_stop(self) -> str | None:
        if self.link.now >= self.strategy.max_seconds:
            return "max_seconds"
        if self.ledger.in_flight:
            return None
        if not (nodes := self.link.nodes()):
            return "no_nodes"
        if all(self.ledger.failures_in_a_row[node] >= _PATIENCE for node in nodes):
            return "all_clients_failing"
        return None

    def _play_round(self, server_round: int, is_last: bool) -> bool:
        """False if time ran out before M replies came: their mean would only spoil the model."""
        began, cpu_before = self.link.now, time.process_time()
        self._dispatch(server_round)
        harvest = self.inbox.collect(server_round, self.result.arrays, wait_for_all=is_last)
        collected, cpu_seconds = self.link.now, time.process_time() - cpu_before
        if harvest.out_of_time:
            self.result.stop_reason = "max_seconds"
            if len(harvest.updates) < self.strategy.semiasync_deg:
                return False
        used = self._aggregate(server_round, harvest.updates)
        self._evaluate(server_round)
        now = self.link.now
        row = {"round": server_round, "time": now, "updates": used}
        row |= {"wait_seconds": collected - began, "server_seconds": now - collected}
        if not self.link.is_virtual:
            row |= {"polls": harvest.polls, "pull_seconds": harvest.pull_seconds}
            row |= {"cpu_seconds": cpu_seconds}
        self._rows.append(row)
        log.info("Round %d: %d updates at %.2f s", server_round, used, now)
        return True

    def _dispatch(self, server_round: int) -> None:
        self.strategy.busy = {task.node: task.sent_round for task in self.ledger.in_flight.values()}
        model, config, grid = self.result.arrays, self.train_config, self.link.grid
        messages = list(self.strategy.configure_train(server_round, model, config, grid))
        sent_at = self.link.now
        for message, message_id in zip(messages, self.link.push(messages), strict=True):
            task = self.ledger.open(message_id, message.metadata.dst_node_id, server_round, sent_at)
            if message_id is None:
                self.inbox.fail(task, Fault("rejected", "the grid did not take the message"))

    def _aggregate(self, server_round: int, updates: list[Update]) -> int:
        """Returns how many updates entered the model."""
        arrays = metrics = None
        if len(updates) >= self.strategy.min_updates:
            # Float sums depend on their order, and the order of arrival should not matter.
            replies = [reply for _, reply in sorted(updates, key=lambda update: update.task.node)]
            make_alike(replies)
            arrays, metrics = self.strategy.aggregate_train(server_round, replies)
        if metrics is not None:
            self.result.train_metrics_clientapp[server_round] = metrics
        for task, _ in updates:
            task.outcome = "unused" if arrays is None else "aggregated"
            task.aggregated_round = None if arrays is None else server_round
        if arrays is None:
            return 0
        self.result.arrays = arrays
        return len(updates)

    def _evaluate(self, server_round: int) -> None:
        model, config, grid = self.result.arrays, self.evaluate_config, self.link.grid
        messages = self.strategy.configure_evaluate(server_round, model, config, grid)
        self.evaluations.send(server_round, list(messages))
        self._evaluate_centrally(server_round)
        self.evaluations.poll()

    def _evaluate_centrally(self, server_round: int) -> None:
        metrics = self.evaluate_fn(server_round, self.result.arrays) if self.evaluate_fn else None
        if metrics is not None:
            self.result.evaluate_metrics_serverapp[server_round] = metrics

    def _tabulate(self) -> SemiAsyncResult:
        result = self.result
        result.evaluate_metrics_clientapp = dict(sorted(self.evaluations.metrics.items()))
        metrics = result.evaluate_metrics_clientapp or result.evaluate_metrics_serverapp
        rows = [
            row
            | loss_and_accuracy(metrics.get(number))
            | {"evaluated_clients": self.evaluations.clients_by_round.get(number, 0)}
            for number, row in enumerate(self._rows, start=1)
        ]
        result.rounds = tidy(pd.DataFrame(rows), ROUND_COLUMNS)
        result.updates = self.ledger.table(self.link.nodes())
        return result

    def _snapshot(self) -> dict[str, Any]:
        return {
            "arrays": self.result.arrays,
            "rows": self._rows,
            "train_metrics": self.result.train_metrics_clientapp,
            "central_metrics": self.result.evaluate_metrics_serverapp,
            "federated_metrics": self.evaluations.metrics,
            "evaluated_clients": self.evaluations.clients_by_round,
            "last_poll": self.inbox.last_poll,
            "ledger": self.ledger.snapshot(),
            "link": self.link.snapshot(),
            "strategy": self._strategy_state.snapshot(),
        }

    def _restore(self, state: dict[str, Any], num_rounds: int) -> None:
        self._rows = state["rows"]
        if len(self._rows) + self.link.is_virtual > num_rounds:
            raise SaflError(
                f"The checkpoint in {self.strategy.checkpoint_dir} is of a run longer than "
                f"{num_rounds} rounds. Ask for more rounds, or use another folder."
            )
        log.info("Resuming after round %d.", len(self._rows))
        self.result.arrays = state["arrays"]
        self.result.train_metrics_clientapp = state["train_metrics"]
        self.result.evaluate_metrics_serverapp = state["central_metrics"]
        self.evaluations.metrics = state["federated_metrics"]
        self.evaluations.clients_by_round = state["evaluated_clients"]
        self.inbox.last_poll = state["last_poll"]
        self.ledger.restore(state["ledger"], tasks_survive=self.link.is_virtual)
        self.link.restore(state["link"])
        self.link.set_time(self._rows[-1]["time"])
        self._strategy_state.restore(state["strategy"])
