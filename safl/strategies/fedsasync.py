"""FedSaSync: Hidalgo-Izquierdo, Carrión and Caminero, arXiv:2606.24230.

Each round sends the model to free nodes, waits for at least M replies of any round, and
replaces the model with their mean, weighted by examples. The last round waits for all.
"""

import math
from collections.abc import Callable, Collection, Iterable, Mapping
from numbers import Integral
from pathlib import Path
from typing import Any, ClassVar, Self

from flwr.app import ArrayRecord, ConfigRecord, Message, MessageType, MetricRecord, RecordDict
from flwr.serverapp import Grid
from flwr.serverapp.strategy import FedAvg

from safl.errors import SaflError
from safl.server.ledger import Task
from safl.server.loop import MAX_ROUNDS, EvaluateFn, ServerLoop
from safl.server.replies import (
    Fault,
    find_array_fault,
    find_fault,
    metric_in,
    only,
    records_of,
    sent_round,
)
from safl.server.roster import Roster
from safl.server.tables import SemiAsyncResult
from safl.staleness import Decay, as_rule
from safl.strategies.averaging import RunningSum, weighted_mean
from safl.strategies.sampling import sample, sample_size


class FedSaSync(FedAvg):
    """FedAvg that aggregates once `semiasync_deg` replies have come, and uses late ones later.

    Takes FedAvg's keywords and:

    - `semiasync_deg`: M, the fewest replies that end a round. With M = N this is FedAvg.
    - `polling_interval`: seconds between pulls; 0 reacts at once.
    - `staleness_decay`: scales a late reply's weight; see `safl.staleness`.
    - `max_staleness`: a reply that is more rounds late is dropped, and does not count toward M.
    - `lag_tolerance`: a task that is more rounds old is abandoned, and its node starts afresh.
    - `round_deadline`: a round ends after so many seconds, with what has come.
    - `evaluate_every`: evaluate after every so many rounds, and after the last.
    - `evaluation_interval`: of those rounds, only the first in each so many seconds.
    - `max_seconds`: stop at this time on the run's clock.
    - `seed`: for sampling nodes.
    - `checkpoint_dir`: a folder for the tables and a checkpoint, from which `start` resumes.

    A subclass declares its settings and their defaults as the keywords of its `__init__`, and in
    `unused` those of its parents that it has no use for. An Experiment reads both.
    """

    unused: ClassVar[Mapping[str, str]] = {}  # each with the reason
    waits_for_all = False  # so no reply is late, unless a round has a deadline
    min_updates = 1  # with fewer usable replies, a round leaves the model as it is
    patience = 3  # a run stops once every node has failed this many tasks in a row
    takes_exactly = False  # replies beyond M wait for the next round, and the last is as any other
    asynchronous = False  # a free node is sent work at once, and not when the next round begins
    restarts_before_step = False  # even the node whose reply ends the round
    tops_up = False  # as when asynchronous, `fraction_train` is the share of nodes at work
    timeout = math.inf  # that of `start`
    ask_again_at = math.inf  # `has_enough` is asked at this time even if no reply has come
    _folded: RunningSum | None = None
    on_round: Callable[[], object] = staticmethod(lambda: None)
    before_round: Callable[[int], object] = staticmethod(lambda server_round: None)
    run_name: str | None = None  # tells a checkpoint's run, if an experiment vouches for the rest
    is_started = False
    given: dict[str, Any]  # the keywords of the outermost `__init__`

    def __new__(cls, *arguments: Any, **keywords: Any) -> Self:
        strategy = super().__new__(cls)
        strategy.given = keywords
        return strategy

    def __init__(
        self,
        *,
        semiasync_deg: int,
        polling_interval: float = 0.05,
        staleness_decay: Decay = "constant",
        max_staleness: int | None = None,
        lag_tolerance: int | None = None,
        round_deadline: float | None = None,
        evaluate_every: int = 1,
        evaluation_interval: float = 0.0,
        max_seconds: float | None = None,
        seed: int = 42,
        checkpoint_dir: Path | str | None = None,
        **fedavg_keywords: Any,
    ) -> None:
        super().__init__(**fedavg_keywords)
        self.semiasync_deg = semiasync_deg
        self.polling_interval = polling_interval
        self.staleness_decay = as_rule(staleness_decay)
        self.max_staleness = math.inf if max_staleness is None else max_staleness
        self.lag_tolerance = lag_tolerance
        self.round_deadline = math.inf if round_deadline is None else round_deadline
        self.evaluate_every = evaluate_every
        self.evaluation_interval = evaluation_interval
        self.max_seconds = math.inf if max_seconds is None else max_seconds
        self.seed = seed
        self.checkpoint_dir = None if checkpoint_dir is None else Path(checkpoint_dir)
        self.roster = Roster()  # the loop keeps it current
        is_set = {
            "semiasync_deg": semiasync_deg != 1,
            "staleness_decay": staleness_decay != "constant",
            "max_staleness": max_staleness is not None,
        }
        for name, reason in self.unused.items():
            if is_set.get(name, name in self.given):
                raise SaflError(f"{type(self).__name__} {reason}. Leave out {name}.")
        if not isinstance(semiasync_deg, Integral) or semiasync_deg < 1:
            raise SaflError(
                f"semiasync_deg must be a whole number from 1 to the number of nodes, "
                f"not {semiasync_deg!r}."
            )
        if not isinstance(evaluate_every, Integral) or evaluate_every < 1:
            raise SaflError(f"evaluate_every must be 1, 2, 3, ..., not {evaluate_every!r}.")
        limits = ("max_staleness", "lag_tolerance", "round_deadline", "max_seconds")
        for name in ("polling_interval", "evaluation_interval", *limits):
            if not (getattr(self, name) or 0) >= 0:
                raise SaflError(f"{name} must be 0 or more, not {getattr(self, name)}.")

    @classmethod
    def fixed_degree(cls, num_nodes: int, fraction_train: float) -> int | None:
        """The fewest replies that end a round, if `semiasync_deg` does not say."""
        return 1 if "semiasync_deg" in cls.unused else None

    def start(
        self,
        grid: Grid,
        initial_arrays: ArrayRecord,
        num_rounds: int | None = None,
        timeout: float = 3600,
        train_config: ConfigRecord | None = None,
        evaluate_config: ConfigRecord | None = None,
        evaluate_fn: EvaluateFn | None = None,
    ) -> SemiAsyncResult:
        """As Flower's `start`, but `timeout` is for each task, and the result has two tables.

        Without `num_rounds`, it runs until `max_seconds` or else for Flower's three rounds.
        """
        if num_rounds is None:
            num_rounds = MAX_ROUNDS if self.max_seconds < math.inf else 3
        self.timeout, self._folded, self.ask_again_at = timeout, None, math.inf
        configs = train_config or ConfigRecord(), evaluate_config or ConfigRecord()
        loop = ServerLoop(self, grid, initial_arrays, timeout, *configs, evaluate_fn)
        self.is_started = True
        try:
            return loop.run(num_rounds)
        finally:
            self.is_started = False

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        nodes = self.nodes_to_train(server_round, grid)
        return self._messages(MessageType.TRAIN, server_round, arrays, config, nodes)

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord | None, MetricRecord | None]:
        if not (valid := [reply for reply in replies if reply.has_content()]):
            return None, None
        model, contents = self._next_model(server_round, valid), [reply.content for reply in valid]
        return model, self.train_metrics_aggr_fn(contents, self.weighted_by_key)

    def _next_model(self, server_round: int, replies: list[Message]) -> ArrayRecord | None:
        folded, self._folded = self._folded, None
        whole = [reply for reply in replies if not folded or only(reply, ArrayRecord)]
        models = [only(reply, ArrayRecord) for reply in whole]
        weights = [self.weight_of(reply, server_round) for reply in whole]
        return weighted_mean(models, weights, total=folded)

    @property
    def can_fold(self) -> bool:
        merging = ("aggregate_train", "_next_model")
        return all(getattr(type(self), name) is getattr(FedSaSync, name) for name in merging)

    def fold(self, reply: Message, server_round: int) -> None:
        """Add the reply's model to this round's mean now, and free its memory."""
        self._folded = self._folded or RunningSum()
        ((name, model),) = records_of(reply, ArrayRecord).items()
        self._folded.add(model, self.weight_of(reply, server_round))
        reply.content[name] = ArrayRecord()

    def configure_evaluate(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        nodes = self.nodes_to_evaluate(server_round, grid)
        return self._messages(MessageType.EVALUATE, server_round, arrays, config, nodes)

    def nodes_to_train(self, server_round: int, grid: Grid) -> list[int]:
        roster = self.roster
        roster.refresh(grid)
        size = sample_size(len(roster.nodes), self.fraction_train, self.min_train_nodes)
        if not (self.asynchronous or self.tops_up):
            return sample(roster.free, size, self.seed, "train", server_round)
        free = (
            [n for n in roster.free if n not in roster.resting] if roster.resting else roster.free
        )
        return sample(free, size - len(roster.busy), self.seed, "replace", roster.tasks_sent)

    def nodes_to_evaluate(self, server_round: int, grid: Grid) -> list[int]:
        """Busy nodes too, or the measure would drift toward the fast clients' data."""
        if not self.fraction_evaluate:
            return []
        self.roster.refresh(grid)
        nodes = self.roster.nodes
        size = sample_size(len(nodes), self.fraction_evaluate, self.min_evaluate_nodes)
        return sample(nodes, size, self.seed, "evaluate", server_round)

    def observe(self, task: Task) -> None:
        """A usable reply has come. This is the server's record of it, with its times."""

    def has_enough(self, nodes: list[int], is_last: bool) -> bool:
        """Whether usable replies from these nodes end the round."""
        return len(nodes) >= self.semiasync_deg and (self.takes_exactly or not is_last)

    def pick(self, nodes: list[int]) -> Collection[int]:
        """Of the nodes that replied, in that order, those whose updates count in this round."""
        return set(nodes)

    def find_fault(self, reply: Message, model: ArrayRecord) -> Fault | None:
        """Why a training reply must not be used, if there is a reason."""
        fault = find_fault(reply, self.weighted_by_key)
        return fault or find_array_fault(list(records_of(reply, ArrayRecord).values()), model)

    def weight_of(self, reply: Message, server_round: int) -> float:
        staleness = server_round - sent_round(reply, server_round)
        return metric_in(reply, self.weighted_by_key) * self.staleness_weight(staleness)

    def staleness_weight(self, staleness: int) -> float:
        """The factor on a reply's examples. A reply with weight 0 is dropped."""
        weight = 0.0 if staleness > self.max_staleness else float(self.staleness_decay(staleness))
        if not 0 <= weight < math.inf:
            raise SaflError(
                f"staleness_decay gives {weight} at staleness {staleness}. "
                "Weights must be finite and 0 or more."
            )
        return weight

    def forget_nodes(self) -> None:
        """A real server has resumed, and its nodes may have new ids: drop what is kept by id."""

    def stateful_parts(self) -> list[object]:
        """The objects whose attributes a checkpoint keeps."""
        return [self]

    def _require_own_loop(self) -> None:
        if not self.is_started:
            raise SaflError(
                f"{type(self).__name__} needs its own start(), and a wrapper runs Flower's "
                "synchronous loop in its place. A privacy wrapper's noise is also scaled for a "
                "plain mean. Wrap Flower's FedAvg, or clip and add noise in a ClientApp's mod."
            )

    def _messages(
        self,
        kind: str,
        server_round: int,
        arrays: ArrayRecord,
        config: ConfigRecord,
        nodes: list[int],
        model_round: int | None = None,
    ) -> list[Message]:
        if not nodes:
            return []
        # A new record each round: a straggler must not see a later round's number.
        config = config.copy()
        config["server-round"] = server_round
        if self.asynchronous and kind == MessageType.TRAIN:  # tells a round's tasks apart
            config["dispatch"] = self.roster.tasks_sent
        content = RecordDict({self.arrayrecord_key: arrays, self.configrecord_key: config})
        group = str(model_round or server_round)
        return [Message(content, node, kind, group_id=group) for node in nodes]


class Synchronous(FedSaSync):
    """A round waits for every task that it sent, however many those are."""

    unused: ClassVar[Mapping[str, str]] = {"semiasync_deg": "waits for every task that it sent"}
    waits_for_all = True

    def __init__(self, *, semiasync_deg: int = 1, **keywords: Any) -> None:
        super().__init__(semiasync_deg=semiasync_deg, **keywords)

    @classmethod
    def fixed_degree(cls, num_nodes: int, fraction_train: float) -> int:
        return num_nodes

    def has_enough(self, nodes: list[int], is_last: bool) -> bool:
        return False
