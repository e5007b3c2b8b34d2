"""The base for strategies that are one formula over models as vectors."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from flwr.app import ArrayRecord, Message, MetricRecord
from flwr.serverapp import Grid

from safl.errors import SaflError
from safl.server.parts import Dispatch, Trigger
from safl.server.replies import extras_of, metric_in, only, sent_round
from safl.strategies.averaging import weighted_mean
from safl.strategies.buffers import Stepping
from safl.strategies.dispatches import replacements, sample_of_free
from safl.strategies.strategy import Strategy
from safl.strategies.triggers import checked_degree
from safl.strategies.vectors import Layout, Vector

NO_STALENESS_WEIGHT: Mapping[str, str] = {
    "staleness_decay": "has no staleness weight, though max_staleness drops late replies"
}
# A sum that has fallen to this share of its peak has few of its digits left.
_LEAST_SHARE_OF_PEAK = 1e-6


@dataclass(frozen=True, slots=True)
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
    _extras: ArrayRecord | None = None

    @property
    def extras(self) -> dict[str, Vector]:
        """The arrays that the client sent beside its model."""
        return {name: array.numpy() for name, array in (self._extras or {}).items()}

    @property
    def model(self) -> Vector:
        return self._layout.flatten(self._trained)

    @property
    def delta(self) -> Vector:
        """`model`, less the one that the client started from."""
        return self._layout.difference(self._trained, self._base)


def sum_of_deltas(updates: Sequence[Update], weights: Sequence[float]) -> Vector:
    """Σ weight × delta, in one pass over the replies and the models that they started from."""
    terms: dict[int, tuple[ArrayRecord, float]] = {}
    for update, weight in zip(updates, weights, strict=True):
        _, so_far = terms.get(id(update._base), (None, 0))
        terms[id(update._base)] = update._base, so_far - weight
    bases, against = zip(*terms.values(), strict=True)
    models = [*(update._trained for update in updates), *bases]
    return updates[0]._layout.combination(models, [*weights, *against])


class UpdateRule(Strategy, Dispatch, Trigger, Stepping):
    """Each round moves the model by `server_learning_rate` × `change(model, updates)`.

    Only weights are in the vectors: buffers, such as BatchNorm's statistics, are averaged over the
    round's replies, as a step could make a variance negative.

    A rule is a merge. Unless it is given a `dispatch` and a `trigger` it plays those parts too, so
    it may override their hooks. It then sends work each round, and takes exactly M replies.
    """

    takes_exactly = True
    tops_up = False  # as `TopUp` does

    def __init__(
        self,
        *,
        semiasync_deg: int | None = None,
        server_learning_rate: float = 1.0,
        buffers: Collection[str] | None = None,
        dispatch: Dispatch | None = None,
        trigger: Trigger | None = None,
        **options: Any,
    ) -> None:
        if not (trigger or "semiasync_deg" in self.unused):
            self.semiasync_deg = checked_degree(semiasync_deg)
        elif (
            trigger
            and self.takes("semiasync_deg")
            and semiasync_deg not in (None, trigger.semiasync_deg)
        ):
            raise SaflError(
                "The trigger says when a round ends. Leave out semiasync_deg, or list it in the "
                "class's `unused`."
            )
        super().__init__(dispatch or self, trigger or self, self, **options)
        self._name_buffers(buffers)
        self.server_learning_rate = server_learning_rate
        if not 0 < server_learning_rate < np.inf:
            raise SaflError(f"server_learning_rate must exceed 0, not {server_learning_rate}.")
        merging = ("change", "aggregate_train")
        if all(getattr(type(self), name) is getattr(UpdateRule, name) for name in merging):
            raise SaflError(
                f"{type(self).__name__} must define change(self, model, updates), which returns "
                "the step as a vector."
            )

    @classmethod
    def tasks_per_round(cls, degree: int, at_work: int, num_nodes: int) -> int:
        return degree if cls.asynchronous else super().tasks_per_round(degree, at_work, num_nodes)

    def change(self, model: Vector, updates: list[Update]) -> Vector:
        raise NotImplementedError

    def nodes_to_train(self, server_round: int, grid: Grid) -> list[int]:
        is_steady = self.asynchronous or self.tops_up
        return replacements(self) if is_steady else sample_of_free(self, server_round)

    def has_enough(self, nodes: list[int], is_last: bool) -> bool:
        return len(nodes) >= self.semiasync_deg and (self.takes_exactly or not is_last)

    def arrays_in(self, vector: Vector) -> list[Vector]:
        """Views of a vector in the shapes of the model's arrays."""
        return list(self._layout_in(next(reversed(self.roster.models))).split(vector).values())

    def next_model(self, server_round: int, replies: list[Message]) -> ArrayRecord | None:
        current = self.roster.models[server_round]
        trained = [only(reply, ArrayRecord) for reply in replies]
        if trained[0] and not current:
            raise SaflError(f"{type(self).__name__} needs initial arrays, and was given none.")
        layout = self._layout_in(server_round)
        updates = [self._as_update(reply, server_round, layout) for reply in replies]
        model = layout.flatten(current)
        change = self.change(model, updates)
        if np.shape(change) != model.shape:
            raise SaflError(f"change() must return an array of the model's shape, {model.shape}.")
        buffers = weighted_mean(trained, [update.examples for update in updates], layout.buffers)
        return layout.unflatten(model, buffers, np.asarray(change), self.server_learning_rate)

    def _layout_in(self, server_round: int) -> Layout:
        model = self.roster.models[server_round]
        return Layout(model, self._buffers_of(model, server_round))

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
            _base=self.roster.models[sent],
            _extras=extras_of(reply),
        )


class RememberingRule(UpdateRule):
    """A rule that keeps a vector for each node, at first 0, and their sum."""

    unused = NO_STALENESS_WEIGHT
    remembers_nodes = True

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
