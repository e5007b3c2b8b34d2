"""SAFA: Wu et al., IEEE Transactions on Computers 70(5), 2021, arXiv:1910.01355.

Every client trains. A round picks a quota of ⌈C × N⌉ replies, with C in `fraction_train`, and the
model becomes the mean of a cache that has an entry for every client. This is the protocol as a
real server can run it: it learns of replies and crashes only when they come.
"""

from collections.abc import Collection, Mapping, Sequence
from typing import Any, ClassVar

from flwr.serverapp import Grid

from safl.server.parts import Order
from safl.strategies.rule import NO_STALENESS_WEIGHT, Update, UpdateRule
from safl.strategies.sampling import quota
from safl.strategies.vectors import Vector, data_shares, mixture


def select(arrivals: Sequence[int], picked_before: Collection[int], size: int) -> set[int]:
    """CFCFM: first come, first merged, but those not picked last round come before the others."""
    return set(sorted(arrivals, key=picked_before.__contains__)[:size])


def merge(
    cache: dict[int, Vector],
    shares: Mapping[int, float],
    trained: Mapping[int, Vector],
    picked: Collection[int],
) -> Vector:
    """The three steps. Undrafted models bypass this mean, and are in the cache for the next."""
    cache.update({node: trained[node] for node in picked})
    model = mixture(cache, shares)
    cache.update(trained)
    return model


class SAFA(UpdateRule):
    """Its parts share the cache and the last round's picks, so it plays all three itself."""

    unused: ClassVar[Mapping[str, str]] = {
        **dict.fromkeys(("dispatch", "trigger"), "plays all three parts itself"),
        **NO_STALENESS_WEIGHT,
        **dict.fromkeys(
            ("semiasync_deg", "min_train_nodes"), "takes its quota from fraction_train"
        ),
    }
    takes_exactly = False
    remembers_nodes = True

    def __init__(self, *, lag_tolerance: int = 5, **keywords: Any) -> None:
        super().__init__(lag_tolerance=lag_tolerance, **keywords)

    @classmethod
    def fixed_degree(cls, num_nodes: int, fraction_train: float) -> int:
        return quota(num_nodes, fraction_train)

    @classmethod
    def tasks_per_round(cls, degree: int, at_work: int, num_nodes: int) -> int:
        return num_nodes

    def reset(self) -> None:
        self.cache: dict[int, Vector] = {}
        self.examples: dict[int, float] = {}
        self.picked: set[int] = set()
        self.working_from: dict[int, int] = {}  # the round of a node's model, until it delivers

    def forget_nodes(self) -> None:
        self.reset()

    def nodes_to_train(self, server_round: int, grid: Grid) -> list[int]:
        return list(self.roster.free)

    def orders(self, server_round: int, nodes: list[int]) -> list[Order]:
        """Lag-tolerant distribution. A tolerable client goes on from the model that it has."""
        models = self.roster.models
        model = self._layout_in(server_round).flatten(models[server_round])
        by_round: dict[int, list[int]] = {}
        for node in nodes:
            lag = server_round - self.working_from.setdefault(node, server_round)
            if lag > (self.lag_tolerance or 0) or node not in self.cache:  # deprecated, or new
                self.working_from[node], self.cache[node] = server_round, model
            by_round.setdefault(self.working_from[node], []).append(node)
        return [Order(some, {}, models[sent], sent) for sent, some in by_round.items()]

    def rounds_to_keep(self) -> Collection[int]:
        return self.working_from.values()

    def has_enough(self, nodes: list[int], is_last: bool) -> bool:
        """A quota of priority clients, or a quota of any once no priority client is at work."""
        if len(nodes) < (size := self._quota):
            return False
        return len(set(nodes) - self.picked) >= size or self.roster.busy.keys() <= self.picked

    def pick(self, nodes: list[int]) -> Collection[int]:
        self.picked = select(nodes, self.picked, self._quota)
        return self.picked

    def change(self, model: Vector, updates: list[Update]) -> Vector:
        for update in updates:
            self.examples[update.node] = update.examples
            del self.working_from[update.node]
        trained = {update.node: update.model for update in updates}
        shares = data_shares(self.examples, self.cache)
        return merge(self.cache, shares, trained, self.picked) - model

    @property
    def _quota(self) -> int:
        return quota(len(self.roster.nodes), self.fraction_train)
