"""Which nodes there are, and which are at work. No change to it costs time for every node."""

from bisect import bisect_left, insort
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence, Set
from typing import Protocol

from flwr.app import ArrayRecord
from flwr.serverapp import Grid


class View(Protocol):
    """What a strategy's parts may read of a Roster."""

    @property
    def nodes(self) -> Sequence[int]: ...
    @property
    def free(self) -> Sequence[int]: ...
    @property
    def busy(self) -> Mapping[int, int]: ...
    @property
    def resting(self) -> Set[int]: ...
    @property
    def away(self) -> Set[int]: ...
    @property
    def models(self) -> Mapping[int, ArrayRecord]: ...
    @property
    def tasks_sent(self) -> int: ...
    @property
    def now(self) -> float: ...


class Roster:
    def __init__(self) -> None:
        self.nodes: list[int] = []  # connected, or only away for a spell, in order
        self.away: set[int] = set()
        self.free: list[int] = []  # those that are in and without a training task, in order
        self.busy: dict[int, int] = {}  # by node, the round whose model it trains
        self.resting: set[int] = set()  # these keep failing, so they wait for the next round
        self.rounds_in_use = Counter[int]()
        self.tasks_sent = 0
        self.models: dict[int, ArrayRecord] = {}  # by round: this one's, and those still needed
        self.now = 0.0  # on the run's clock, when a part is asked
        self._listed: Iterable[int] = []
        self._changes: Callable[[], Mapping[int, bool]] | None = None

    def follow(self, nodes: list[int], changes: Callable[[], Mapping[int, bool]]) -> None:
        """From now on these are the nodes, and `changes` tells who has come or gone."""
        self.nodes, self.free, self._changes = nodes, list(nodes), changes

    def call_the_roll(self) -> bool:
        """Whether a node without a task has come since the last call."""
        has_come = False
        for node, is_in in self._changes().items() if self._changes else ():
            if not is_in:
                self.away.add(node)
                _discard(self.free, node)
                continue
            self.away.discard(node)
            if node not in self.busy:
                insort(self.free, node)
                has_come = True
        return has_come

    def refresh(self, grid: Grid) -> None:
        if self._changes:
            self.call_the_roll()
            return
        listed = grid.get_node_ids()
        if listed is not self._listed or not isinstance(listed, tuple):
            self._listed, self.nodes = listed, sorted(set(listed))
            self.free = [node for node in self.nodes if node not in self.busy]

    def keep_models(self, server_round: int, model: ArrayRecord, earlier: Set[int]) -> None:
        if len(self.models) > 1.1 * len(earlier):  # with thousands in use, not in every round
            self.models = {sent: each for sent, each in self.models.items() if sent in earlier}
        self.models[server_round] = model

    def occupy(self, node: int, model_round: int) -> None:
        self._forget_task(node)
        _discard(self.free, node)
        self.busy[node] = model_round
        self.rounds_in_use[model_round] += 1

    def release(self, node: int) -> None:
        if self._forget_task(node) and _holds(self.nodes, node) and node not in self.away:
            insort(self.free, node)

    def _forget_task(self, node: int) -> bool:
        if (model_round := self.busy.pop(node, None)) is None:
            return False
        self.rounds_in_use[model_round] -= 1
        if not self.rounds_in_use[model_round]:
            del self.rounds_in_use[model_round]
        return True


def _discard(ordered: list[int], node: int) -> None:
    index = bisect_left(ordered, node)
    if index < len(ordered) and ordered[index] == node:
        del ordered[index]


def _holds(ordered: list[int], node: int) -> bool:
    index = bisect_left(ordered, node)
    return index < len(ordered) and ordered[index] == node
