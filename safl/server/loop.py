"""Dispatch, collect, aggregate, evaluate. A strategy's parts say whom, when and how."""

import math
from collections.abc import Callable, Iterable, Set
from functools import partial
from logging import getLogger
from typing import Any, NamedTuple

import pandas as pd
from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord
from flwr.serverapp import Grid

from safl.arrays import distance
from safl.errors import SaflError
from safl.fleet.emulation import SENT_AT
from safl.records import held_in, record
from safl.server.checkpoint import Checkpoints
from safl.server.evaluation import Evaluations
from safl.server.identity import Identity
from safl.server.inbox import Harvest, Inbox
from safl.server.ledger import Ledger
from safl.server.link import link_to
from safl.server.metrics import Metrics, with_rare
from safl.server.options import Options
from safl.server.parts import Parts
from safl.server.replies import Fault
from safl.server.strategy_state import StrategyState
from safl.server.tables import ROUND_COLUMNS, Row, SemiAsyncResult, tidy

EvaluateFn = Callable[[int, ArrayRecord], MetricRecord | None]
ShouldStop = Callable[[int, SemiAsyncResult], bool]

log = getLogger("flwr")


class _Moment(NamedTuple):
    round: int
    time: float


class ServerLoop:
    def __init__(
        self,
        strategy: Options,
        parts: Parts,
        grid: Grid,
        initial_arrays: ArrayRecord,
        timeout: float,
        train_config: ConfigRecord,
        evaluate_config: ConfigRecord,
        evaluate_fn: EvaluateFn | None,
    ) -> None:
        if not timeout > 0:
            raise SaflError(f"timeout must be more than 0 seconds, not {timeout}.")
        self.strategy, self.parts = strategy, parts
        self.train_config, self.evaluate_config = train_config, evaluate_config
        self.evaluate_fn = evaluate_fn
        self.link = link_to(grid)
        self.ledger = Ledger()
        if self.link.has_spells:
            self.ledger.roster.follow(self.link.nodes(), self.link.comings_and_goings)
        parts.trigger.ask_again_at = math.inf
        for part in parts.distinct():
            part.options, part.roster = strategy, self.ledger.roster
            part.reset()
        self._reported = Metrics(strategy.weighted_by_key)
        self.evaluations = Evaluations(strategy, self.link, timeout, self._reported)
        self.inbox = Inbox(
            strategy, parts, parts.distinct(), self.link, self.ledger, self.evaluations, timeout
        )
        self.result = SemiAsyncResult(arrays=initial_arrays)
        self._rows: list[Row] = []
        self._rounds_told = 0
        self._evaluated = _Moment(0, 0.0)
        self._strategy_state = StrategyState(strategy.stateful_parts())
        self._checkpoints = None
        if strategy.checkpoint_dir:
            configs = {"train_config": train_config, "evaluate_config": evaluate_config}
            identity = Identity(strategy, self._strategy_state, self.link, initial_arrays, configs)
            self._checkpoints = Checkpoints(strategy.checkpoint_dir, identity)

    def run(self, num_rounds: int, should_stop: ShouldStop | None = None) -> SemiAsyncResult:
        saved = self._checkpoints.load(self._strategy_state) if self._checkpoints else None
        strategy = self.strategy
        degree, minimum = self.parts.trigger.semiasync_deg, strategy.min_available_nodes
        wanted = f"semiasync_deg is {degree} and min_available_nodes is {minimum}"
        # An asynchronous node can reply more than once in a round.
        needed = max(1 if self.parts.dispatch.asynchronous else degree, minimum)
        self.link.wait_for_nodes(needed, wanted, self.inbox.timeout)
        if saved:
            self._restore(saved, num_rounds)
        else:
            self._evaluate_centrally(0)
            self.link.set_time(0.0)
        for server_round in range(len(self._rows) + 1, num_rounds + 1):
            if self.link.has_spells:
                self._wait_for_somebody()
            if reason := self._reason_to_stop():
                self.result.stop_reason = reason
                break
            if not self._play_round(server_round, is_last=server_round == num_rounds):
                break
            self.inbox.refuse_misfit(is_ending=False)
            self._checkpoint(rounds_left=num_rounds - server_round)
            self._tell_rounds()
            if should_stop and should_stop(server_round, self._so_far()):
                self.result.stop_reason = "should_stop"
                break
        for message_id in self.ledger.in_flight:
            self.link.abandon(message_id)
        self.inbox.refuse_misfit(is_ending=True)
        if self._evaluated.round < len(self._rows):
            self._evaluate(len(self._rows))
        # An asynchronous run ends with every node at work: allow for a task and an evaluation.
        self.evaluations.finish(self.ledger.silent_nodes(), 2 * self.ledger.usual_seconds())
        self._tell_rounds()
        if self._checkpoints:
            self._checkpoints.save_tables(self._tabulate())
        return self._tabulate()

    def _checkpoint(self, rounds_left: int) -> None:
        """A virtual run keeps no round that its end has shaped, so it extends to a longer one."""
        is_ending = not rounds_left or self.link.now >= self.strategy.max_seconds
        if self._checkpoints and not (is_ending and self.link.is_virtual):
            self._checkpoints.save(self._snapshot, self._tabulate, at_any_cost=rounds_left == 1)

    def _wait_for_somebody(self) -> None:
        """A round does not begin, nor its deadline run, while all are away and none has a task."""
        link, roster, end = self.link, self.ledger.roster, self.strategy.max_seconds
        roster.call_the_roll()
        while not (roster.free or roster.busy) and link.now < end:
            link.wait_for_poll(0, min(link.next_coming_or_going, end))
            roster.call_the_roll()

    def _without_the_absent(self, messages: Iterable[Message]) -> list[Message]:
        if not self.link.has_spells:
            return list(messages)
        roster = self.ledger.roster
        roster.call_the_roll()
        return [each for each in messages if each.metadata.dst_node_id not in roster.away]

    def _reason_to_stop(self) -> str | None:
        if self.link.now >= self.strategy.max_seconds:
            return "max_seconds"
        if self.ledger.roster.busy:
            return None
        if not (nodes := self.link.nodes()):
            return "no_nodes"
        if all(self.ledger.failures_in_a_row[node] >= self.strategy.patience for node in nodes):
            return "all_clients_failing"
        return None

    def _play_round(self, server_round: int, is_last: bool) -> bool:
        """False if time ran out before enough replies came: they would only spoil the model."""
        began, cpu_before = self.link.now, self.link.cpu_seconds()
        self.strategy.before_round(server_round)
        self.ledger.roster.resting.clear()
        self._restart_laggards(server_round)
        self._keep_models(server_round)
        dispatch = partial(self._dispatch, server_round)
        harvest = self.inbox.collect(server_round, self.result.arrays, is_last, dispatch)
        collected, cpu_seconds = self.link.now, self.link.cpu_seconds() - cpu_before
        if harvest.out_of_time:
            self.result.stop_reason = "max_seconds"
            if not self.parts.trigger.has_enough(harvest.nodes, is_last=False):
                return False
        before, used = self.result.arrays, self._aggregate(server_round, harvest)
        if is_last or self._is_due_for_evaluation(server_round):
            self._evaluate(server_round)
        now = self.link.now
        row = {"round": server_round, "time": now, "updates": used}
        row |= {"wait_seconds": collected - began, "server_seconds": now - collected}
        trained = self.result.train_metrics_clientapp.get(server_round)
        row |= {"train_loss": Metrics.train_loss(trained)}
        row |= {"step_size": distance(self.result.arrays, before)}
        if not self.link.is_virtual:
            row |= {"polls": harvest.polls, "pull_seconds": harvest.pull_seconds}
            row |= {"cpu_seconds": cpu_seconds}
        self._rows.append(row)
        log.info("Round %d: %d updates at %.2f s", server_round, used, now)
        return True

    def _restart_laggards(self, server_round: int) -> None:
        tolerance = self.strategy.lag_tolerance
        named = set(self.parts.dispatch.nodes_to_restart(server_round))
        if tolerance is None and not named:
            return
        oldest = -math.inf if tolerance is None else server_round - tolerance
        for message_id, task in list(self.ledger.in_flight.items()):
            if task.sent_round < oldest or task.node in named:
                self.inbox.abandon(message_id).outcome = "deprecated"

    def _keep_models(self, server_round: int) -> None:
        roster = self.ledger.roster
        needed: Set[int] = roster.rounds_in_use.keys() if self.parts.merge.needs_bases else set()
        if kept := self.parts.dispatch.rounds_to_keep():
            needed |= set(kept)
        roster.keep_models(server_round, self.result.arrays, needed)

    def _dispatch(self, server_round: int) -> None:
        model, grid = self.result.arrays, self.link.grid
        now = self.ledger.roster.now = self.link.now
        config = record(ConfigRecord, held_in(self.train_config) | {SENT_AT: now})
        offered = self.strategy.configure_train(server_round, model, config, grid)
        messages = self._without_the_absent(offered)
        nodes = [message.metadata.dst_node_id for message in messages]
        for part in self.inbox.listeners:
            part.note_dispatch(nodes)
        messages, sent_at = self.link.outliving(messages, self.inbox.timeout), self.link.now
        ids = self.link.push(messages)
        for node, message, message_id in zip(nodes, messages, ids, strict=True):
            group = message.metadata.group_id
            # A strategy that sends an earlier round's model names that round as the group.
            model_round = min(int(group), server_round) if group.isdecimal() else server_round
            task = self.ledger.open(message_id, node, model_round, sent_at)
            if message_id is None:
                self.inbox.fail(task, Fault("rejected", "the grid did not take the message"))

    def _aggregate(self, server_round: int, harvest: Harvest) -> int:
        """Returns how many updates entered the model."""
        arrays = metrics = None
        picked = self.parts.trigger.pick(harvest.nodes)
        if len(harvest.arrivals) >= self.parts.merge.min_updates:
            # Float sums depend on their order, and the order of arrival should not matter.
            replies = [reply for _, reply in sorted(harvest.arrivals, key=lambda a: a.task.node)]
            rare = self._reported.make_alike(replies)
            self.parts.trigger.note_round(replies)
            arrays, metrics = self.strategy.aggregate_train(server_round, replies)
            metrics = with_rare(metrics, rare)
        if metrics is not None:
            self.result.train_metrics_clientapp[server_round] = metrics
        for task, _ in harvest.arrivals:
            if arrays is None:
                task.outcome = "unused"
            elif task.node in picked:
                task.outcome, task.aggregated_round = "aggregated", server_round
            else:
                task.outcome = "undrafted"
        if arrays is not None:
            self.result.arrays = arrays
        return sum(task.outcome == "aggregated" for task, _ in harvest.arrivals)

    def _is_due_for_evaluation(self, server_round: int) -> bool:
        interval = self.strategy.evaluation_interval
        is_later = not interval or self.link.now // interval > self._evaluated.time // interval
        return is_later and server_round % self.strategy.evaluate_every == 0

    def _evaluate(self, server_round: int) -> None:
        self._evaluated = _Moment(server_round, self.link.now)
        model, config, grid = self.result.arrays, self.evaluate_config, self.link.grid
        messages = self.strategy.configure_evaluate(server_round, model, config, grid)
        self.evaluations.send(server_round, self._without_the_absent(messages))
        self._evaluate_centrally(server_round)
        self.evaluations.poll()
        if not math.isnan(loss := self._measures(server_round)["loss"]):
            for part in self.inbox.listeners:
                part.note_loss(server_round, loss)

    def _measures(self, server_round: int) -> Row:
        sources = self.evaluations.metrics, self.result.evaluate_metrics_serverapp
        found = ({server_round: each[server_round]} for each in sources if server_round in each)
        columns = self._reported.columns(*found).items()
        measures = {name: by_round.get(server_round, math.nan) for name, by_round in columns}
        clients = self.evaluations.clients_by_round.get(server_round, 0)
        return measures | {"evaluated_clients": clients}

    def _tell_rounds(self) -> None:
        while (on_round := self.strategy.on_round) and self._rounds_told < len(self._rows):
            if self.evaluations.awaits(number := self._rounds_told + 1):
                return
            row, self._rounds_told = self._rows[number - 1] | self._measures(number), number
            on_round({name: row.get(name, math.nan) for name in ROUND_COLUMNS})

    def _evaluate_centrally(self, server_round: int) -> None:
        metrics = self.evaluate_fn(server_round, self.result.arrays) if self.evaluate_fn else None
        if metrics is not None:
            self.result.evaluate_metrics_serverapp[server_round] = metrics

    def _so_far(self) -> SemiAsyncResult:
        self.result.evaluate_metrics_clientapp = dict(sorted(self.evaluations.metrics.items()))
        return self.result

    def _tabulate(self) -> SemiAsyncResult:
        result = self._so_far()
        columns = self._reported.columns(
            result.evaluate_metrics_clientapp, result.evaluate_metrics_serverapp
        )
        rows = [
            row
            | {name: by_round.get(number, math.nan) for name, by_round in columns.items()}
            | {"evaluated_clients": self.evaluations.clients_by_round.get(number, 0)}
            for number, row in enumerate(self._rows, start=1)
        ]
        result.rounds = tidy(pd.DataFrame(rows), ROUND_COLUMNS)
        result.updates = self.ledger.table(self.link.nodes())
        return result

    def _snapshot(self) -> dict[str, Any] | None:
        """None if a virtual run could not go on from it exactly. It then starts over instead."""
        if self.link.is_virtual and not self._strategy_state.is_storable():
            return None
        return {
            "arrays": self.result.arrays,
            "rows": self._rows,
            "train_metrics": self.result.train_metrics_clientapp,
            "central_metrics": self.result.evaluate_metrics_serverapp,
            "federated_metrics": self.evaluations.metrics,
            "evaluated_clients": self.evaluations.clients_by_round,
            "evaluated": tuple(self._evaluated),
            "last_poll": self.inbox.last_poll,
            "queue": self.inbox.snapshot() if self.link.is_virtual else [],
            "ledger": self.ledger.snapshot(),
            "link": self.link.snapshot(),
            "models": self.ledger.roster.models,
            "strategy": self._strategy_state.snapshot(),
        }

    def _restore(self, state: dict[str, Any], num_rounds: int) -> None:
        self._rows, self._rounds_told = state["rows"], len(state["rows"])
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
        self._evaluated = _Moment(*state["evaluated"])
        self.inbox.last_poll = state["last_poll"]
        self.ledger.restore(state["ledger"], tasks_survive=self.link.is_virtual)
        self.inbox.restore(state["queue"])
        self.link.restore(state["link"])
        self.link.set_time(self._rows[-1]["time"])
        self.ledger.roster.models = state["models"]
        self._strategy_state.restore(state["strategy"])
        if not self.link.is_virtual:
            for part in self.parts.distinct():
                part.forget_nodes()
