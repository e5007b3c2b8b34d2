"""Any of Flower's strategies on FedSaSync's loop.

The wrapped strategy builds the messages and is the merge. The dispatch and the trigger are
FedSaSync's, unless others are given.
"""

from collections.abc import Callable, Collection, Iterable
from typing import Any

import numpy as np
from flwr.app import Array, ArrayRecord, ConfigRecord, Message, MetricRecord
from flwr.serverapp import Grid
from flwr.serverapp import strategy as flower
from flwr.serverapp.strategy import FedAvgM, QFedAvg

from safl.errors import SaflError
from safl.server.parts import Dispatch, Trigger
from safl.server.replies import (
    EXTRAS_RECORD,
    Fault,
    find_array_fault,
    metric_in,
    only,
    records_of,
    sent_round,
)
from safl.strategies import stock
from safl.strategies.averaging import cast_like, weighted_mean
from safl.strategies.buffers import Stepping
from safl.strategies.dispatches import EachRound
from safl.strategies.strategy import Strategy
from safl.strategies.triggers import AtLeast, checked_degree

SHARED_SETTINGS = (
    *("fraction_train", "fraction_evaluate", "min_train_nodes", "min_evaluate_nodes"),
    *("min_available_nodes", "weighted_by_key", "arrayrecord_key", "configrecord_key"),
)


class SemiAsync(Strategy, Stepping):
    """`SemiAsync(FedAdam(), semiasync_deg=8)`. Takes FedSaSync's own keywords and:

    - `rebase`: the strategy steps along (reply − its current model), so a late reply is first
      moved from the model that it started from onto the current one. Known for Flower's own.
    - `buffers`: names of arrays to average, which the strategy never sees. One that steps sees
      none of those that `safl.strategies.buffers` recognises either.
    """

    def __init__(
        self,
        strategy: flower.Strategy,
        *,
        semiasync_deg: int | None = None,
        buffers: Collection[str] | None = None,
        dispatch: Dispatch | None = None,
        trigger: Trigger | None = None,
        rebase: bool | None = None,
        **schedule: Any,
    ) -> None:
        self.strategy = stock.checked(strategy)
        if misplaced := schedule.keys() & {*SHARED_SETTINGS, *vars(self.strategy)}:
            raise SaflError(
                f"Give {min(misplaced)} to {type(strategy).__name__}, not to SemiAsync."
            )
        if trigger and semiasync_deg:
            raise SaflError("The trigger says when a round ends. Leave out semiasync_deg.")
        if dispatch and type(dispatch).orders is not Dispatch.orders:
            raise SaflError("The wrapped strategy builds the messages, so orders would go unused.")
        if type(self).to_clients is not Strategy.to_clients:
            raise SaflError(
                "The wrapped strategy builds the messages, so to_clients would go unused."
            )
        trigger = trigger or AtLeast(checked_degree(semiasync_deg), last_waits=True)
        shared = {name: getattr(strategy, name) for name in SHARED_SETTINGS}
        super().__init__(dispatch or EachRound(), trigger, self, **schedule, **shared)
        self._name_buffers(buffers)
        self.min_updates = stock.fewest_replies(self.strategy, self.semiasync_deg)
        stock.check_decay(self.strategy, schedule.get("staleness_decay", "constant"))
        self.rebase = stock.steps_along_deltas(self.strategy) if rebase is None else rebase
        self.needs_bases = self.rebase

    def stateful_parts(self) -> list[object]:
        return [*super().stateful_parts(), self.strategy]

    def summary(self) -> None:
        self.strategy.summary()

    def find_fault(self, reply: Message, model: ArrayRecord) -> Fault | None:
        if (fault := super().find_fault(reply, model)) or not isinstance(self.strategy, QFedAvg):
            return fault
        key = self.strategy.train_loss_key
        usable = 0 <= metric_in(reply, key) < np.inf
        return None if usable else Fault("malformed", f"QFedAvg needs a {key!r} of 0 or more")

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        self.roster.refresh(grid)
        nodes = self.parts.dispatch.nodes_to_train(server_round, grid)
        if self.parts.dispatch.asynchronous:  # tells a round's tasks apart
            config = ConfigRecord({**config, "dispatch": self.roster.tasks_sent})
        configure = self.strategy.configure_train
        if not self.rebase:
            return self._configure(configure, server_round, arrays, config, grid, nodes)
        if not self.roster.tasks_sent:  # as under a wrapper's loop, which keeps no models
            self.roster.models = {server_round: arrays}
        if isinstance(self.strategy, FedAvgM):  # or it goes on from its own last output
            self.strategy.current_arrays = None
        buffers = self._buffers_of(arrays, server_round)
        weights = ArrayRecord(
            {name: array for name, array in arrays.items() if name not in buffers}
        )
        messages = self._configure(configure, server_round, weights, config, grid, nodes)
        for message in messages:
            message.content[self.arrayrecord_key] = arrays
        return messages

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord | None, MetricRecord | None]:
        valid = [reply for reply in replies if reply.has_content()]
        if not valid:
            return None, None
        # Copies, since several strategies empty the replies' records.
        models = [only(reply, ArrayRecord).copy() for reply in valid]
        weights = [self.weight_of(reply, server_round) for reply in valid]
        like = self.roster.models[server_round] if self.rebase else models[0]
        order, buffers = list(like), self._buffers_of(like, server_round)
        for reply, model, weight in zip(valid, models, weights, strict=True):
            reply.content.pop(EXTRAS_RECORD, None)  # Flower's strategies take one ArrayRecord
            (record_name,) = records_of(reply, ArrayRecord)
            stepped = {name: model[name] for name in order if name not in buffers}
            reply.content[record_name] = self._rebased(stepped, reply, server_round)
            only(reply, MetricRecord)[self.weighted_by_key] = weight
        merged, metrics = self.strategy.aggregate_train(server_round, valid)
        if merged is None or find_array_fault([merged], ArrayRecord()):
            return None, metrics
        averaged = weighted_mean(models, weights, buffers)
        arrays = {
            name: averaged[name]
            if name in buffers
            else cast_like(merged[name].numpy(), models, name)
            for name in order
        }
        return ArrayRecord(arrays), metrics

    def configure_evaluate(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        if not (nodes := self.nodes_to_evaluate(server_round, grid)):
            return []
        configure = self.strategy.configure_evaluate
        return self._configure(configure, server_round, arrays, config, grid, nodes)

    def aggregate_evaluate(
        self, server_round: int, replies: Iterable[Message]
    ) -> MetricRecord | None:
        return self.strategy.aggregate_evaluate(server_round, replies)

    def _configure(
        self,
        configure: Callable[[int, ArrayRecord, ConfigRecord, Any], Iterable[Message]],
        server_round: int,
        arrays: ArrayRecord,
        config: ConfigRecord,
        grid: Grid,
        nodes: list[int],
    ) -> list[Message]:
        """The strategy's messages for exactly `nodes`: it sees only them, and samples them all."""
        everybody = {"fraction_train": 1.0, "fraction_evaluate": 1.0}
        no_waiting = {"min_train_nodes": 0, "min_evaluate_nodes": 0, "min_available_nodes": 0}
        settings = {name: getattr(self.strategy, name) for name in everybody | no_waiting}
        vars(self.strategy).update(everybody | no_waiting)
        try:
            messages = list(configure(server_round, arrays, config.copy(), _GridOf(nodes, grid)))
        finally:
            vars(self.strategy).update(settings)
        for message in messages:
            message.metadata.group_id = str(server_round)
        return sorted(messages, key=lambda message: message.metadata.dst_node_id)

    def _rebased(self, arrays: dict[str, Array], reply: Message, server_round: int) -> ArrayRecord:
        sent = sent_round(reply, server_round)
        if not self.rebase or sent == server_round:
            return ArrayRecord(arrays)
        then, now = self.roster.models[sent], self.roster.models[server_round]
        return ArrayRecord(
            {
                name: Array(np.asarray(now[name].numpy() + (array.numpy() - then[name].numpy())))
                for name, array in arrays.items()
            }
        )


class _GridOf:
    """A grid that shows only some of its nodes."""

    def __init__(self, nodes: list[int], grid: Grid) -> None:
        self._nodes, self._grid = nodes, grid

    def get_node_ids(self) -> list[int]:
        return list(self._nodes)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._grid, name)
