"""The base for strategies that are one formula over models as vectors."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord
from flwr.serverapp import Grid

from safl.errors import SaflError
from safl.server.replies import metric_in, only, sent_round
from safl.server.tables import SemiAsyncResult
from safl.strategies.averaging import weighted_mean
from safl.strategies.history import KeepingModels
from safl.strategies.vectors import Layout, Vector

NO_STALENESS_WEIGHT: Mapping[str, str] = {
    "staleness_decay": "has no staleness weight, though max_staleness drops late replies"
}
# A sum that has fallen to this share of its peak has few of its digits left.
_LEAST_SHARE_OF_PEAK = 1e-6


@dataclass(frozen=True)
class Update:
    """One usable reply."""

    node: int
    examples: float
    staleness: int
    weight: float  # what `staleness_decay` gives for that staleness
    metrics: MetricRecord
    _layout: Layout
    _trained: ArrayRecord
    _base: ArrayRecord

    @property
    def model(self) -> Vector:
        return self._layout.flatten(self._trained)

    @property
    def delta(self) -> Vector:
        """`model`, less the one that the client started from."""
        return self._layout.difference(self._trained, self._base)


class UpdateRule(KeepingModels):
    """Each round moves the model by `server_learning_rate` × `change(model, updates)`.

    Takes FedSaSync's keywords. Only weights are in the vectors: buffers, such as BatchNorm's
    statistics, are averaged over the round's replies, as a step could make a variance negative.
    """

    takes_exactly = True

    def __init__(self, *, server_learning_rate: float = 1.0, **schedule: Any) -> None:
        super().__init__(**schedule)
        self.server_learning_rate = server_learning_rate
        if not 0 < server_learning_rate < np.inf:
            raise SaflError(f"server_learning_rate must exceed 0, not {server_learning_rate}.")
        merging = ("change", "aggregate_train")
        if all(getattr(type(self), name) is getattr(UpdateRule, name) for name in merging):
            raise SaflError(
                f"{type(self).__name__} must define change(self, model, updates), which returns "
                "the step as a vector."
            )

    def change(self, model: Vector, updates: list[Update]) -> Vector:
        raise NotImplementedError

    def reset(self) -> None:
        """Set up what the rule remembers. Checkpoints keep attributes of plain data and arrays."""

    def arrays_in(self, vector: Vector) -> list[Vector]:
        """Views of a vector in the shapes of the model's arrays."""
        return list(self._layout_of(next(reversed(self._models.values()))).split(vector).values())

    def start(self, *arguments: Any, **keywords: Any) -> SemiAsyncResult:
        self.reset()
        return super().start(*arguments, **keywords)

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        self._keep_model(server_round, arrays)
        return super().configure_train(server_round, arrays, config, grid)

    def _keep_model(self, server_round: int, arrays: ArrayRecord) -> None:
        self._require_own_loop()
        super()._keep_model(server_round, arrays)

    def _layout_of(self, model: ArrayRecord) -> Layout:
        return Layout(model, self._buffers_of(model))

    def _next_model(self, server_round: int, replies: list[Message]) -> ArrayRecord | None:
        current, trained = self._models[server_round], [only(r, ArrayRecord) for r in replies]
        if trained[0] and not current:
            raise SaflError(f"{type(self).__name__} needs initial arrays, and was given none.")
        layout = self._layout_of(current)
        updates = [self._as_update(reply, server_round, layout) for reply in replies]
        model = layout.flatten(current)
        change = self.change(model, updates)
        if np.shape(change) != model.shape:
            raise SaflError(f"change() must return an array of the model's shape, {model.shape}.")
        buffers = weighted_mean(trained, [update.examples for update in updates], layout.buffers)
        return layout.unflatten(model + self.server_learning_rate * change, buffers)

    def _as_update(self, reply: Message, server_round: int, layout: Layout) -> Update:
        sent = sent_round(reply, server_round)
        return Update(
            node=reply.metadata.src_node_id,
            examples=metric_in(reply, self.weighted_by_key),
            staleness=server_round - sent,
            weight=self.staleness_weight(server_round - sent),
            metrics=only(reply, MetricRecord),
            _layout=layout,
            _trained=only(reply, ArrayRecord),
            _base=self._models[sent],
        )


class RememberingRule(UpdateRule):
    """A rule that keeps a vector for each node, at first 0, and their sum."""

    unused = NO_STALENESS_WEIGHT

    def reset(self) -> None:
        self.latest: dict[int, Vector] = {}
        self.total: Any = np.float64(0)
        self.peak = 0.0

    def forget_nodes(self) -> None:
        self.reset()

    def remember(self, node: int, vector: Vector) -> Vector:
        """Returns by how much that changes the node's vector."""
        difference = vector.astype(np.float64) - self.latest.get(node, 0)
        self.latest[node], self.total = vector, self.total + difference
        size = float(np.abs(self.total).max(initial=0))
        if size < _LEAST_SHARE_OF_PEAK * self.peak:
            self.total, self.peak = sum(v.astype(np.float64) for v in self.latest.values()), 0.0
        self.peak = max(self.peak, size)
        return difference

    @property
    def num_nodes(self) -> int:
        return max(len(self.roster.nodes), len(self.latest))
