"""A Flower strategy that is made of a dispatch, a trigger and a merge."""

import inspect
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, ClassVar

import numpy as np
from flwr.app import (
    Array,
    ArrayRecord,
    ConfigRecord,
    Message,
    MessageType,
    MetricRecord,
    RecordDict,
)
from flwr.serverapp import Grid

from safl.errors import SaflError
from safl.records import held_in, instruction, record
from safl.server.loop import EvaluateFn, ServerLoop, ShouldStop
from safl.server.options import MAX_ROUNDS, Options
from safl.server.parts import Dispatch, Merge, Parts, Trigger
from safl.server.replies import EXTRAS_RECORD
from safl.server.roster import Roster
from safl.server.tables import SemiAsyncResult
from safl.strategies.sampling import sample, sample_size
from safl.strategies.triggers import All

_HOOKS = {
    "dispatch": ("nodes_to_train", "orders"),
    "trigger": ("has_enough", "pick"),
    "merge": ("next_model", "change"),
}
_NEUTRAL = {"semiasync_deg": 1, "staleness_decay": "constant", "max_staleness": None}


class Strategy(Options):
    """`Strategy(EachRound(), AtLeast(8), Mean())`. It takes the keywords of `Options`.

    A subclass declares its settings and their defaults as the keywords of its `__init__`, and the
    rest in the attributes below. An Experiment reads both, and never asks for a strategy's name.
    """

    unused: ClassVar[Mapping[str, str]] = {}  # settings that it refuses, each with the reason
    waits_for_all = False  # so no reply is late, unless a round has a deadline
    is_plain_mean = False  # so runs with the same order of updates train the same models
    remembers_nodes = False  # it keeps a model's worth of memory for each node
    sees_matrices = False  # so a rehearsal gives it one, in place of a vector
    roster: Any

    def __init__(self, dispatch: Dispatch, trigger: Trigger, merge: Merge, **options: Any) -> None:
        for name, reason in self.unused.items():
            given = self.given | {key: options[key] for key in _NEUTRAL if key in options}
            if name in given and given[name] != _NEUTRAL.get(name, ...):
                raise SaflError(f"{type(self).__name__} {reason}. Leave out {name}.")
        if "semiasync_deg" in self.unused:
            options.pop("semiasync_deg", None)
        super().__init__(**options)
        self.parts = Parts(dispatch, trigger, merge)
        self._check_parts()
        self.semiasync_deg = trigger.semiasync_deg
        self.roster = Roster()  # for a wrapper's loop; safl's own brings another
        for part in self.parts:
            part.options, part.roster = self, self.roster

    @classmethod
    def keywords(cls) -> dict[str, Any]:
        """Those that its classes add, or give another default. A required one has `empty`."""
        found: dict[str, Any] = {}
        for parent in cls.__mro__[: cls.__mro__.index(Strategy)]:
            if "__init__" in vars(parent):
                found = _keywords(inspect.unwrap(vars(parent)["__init__"])) | found
        return found

    @classmethod
    def takes(cls, keyword: str) -> bool:
        return keyword in cls.keywords() and keyword not in cls.unused

    @classmethod
    def fixed_degree(cls, num_nodes: int, fraction_train: float) -> int | None:
        """The fewest replies that end a round, if `semiasync_deg` does not say."""
        if cls.waits_for_all:
            return num_nodes
        return None if cls.takes("semiasync_deg") else 1

    @classmethod
    def tasks_per_round(cls, degree: int, at_work: int, num_nodes: int) -> int:
        """Roughly, for estimates and limits."""
        return min(degree, at_work) if cls.takes("semiasync_deg") else at_work

    def start(
        self,
        grid: Grid,
        initial_arrays: ArrayRecord,
        num_rounds: int | None = None,
        timeout: float = 3600,
        train_config: ConfigRecord | None = None,
        evaluate_config: ConfigRecord | None = None,
        evaluate_fn: EvaluateFn | None = None,
        should_stop: ShouldStop | None = None,
    ) -> SemiAsyncResult:
        """As Flower's `start`, but `timeout` is for each task, and the result has two tables.

        Without `num_rounds`, it runs until `max_seconds` or else for Flower's three rounds.
        """
        if num_rounds is None:
            num_rounds = MAX_ROUNDS if self.max_seconds < math.inf else 3
        configs = train_config or ConfigRecord(), evaluate_config or ConfigRecord()
        if not all(isinstance(each, ConfigRecord) for each in configs):
            raise SaflError("train_config and evaluate_config must each be a ConfigRecord.")
        self.timeout, self.train_config = timeout, configs[0]
        loop = ServerLoop(self, self.parts, grid, initial_arrays, timeout, *configs, evaluate_fn)
        self.roster = loop.ledger.roster
        try:
            return loop.run(num_rounds, should_stop)
        finally:
            self.roster.models = {}

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        dispatch, messages = self.parts.dispatch, []
        if self.parts.merge.needs_bases and not self.roster.models:
            raise SaflError(
                f"{type(self).__name__} needs its own start(), and a wrapper runs Flower's "
                "synchronous loop in its place. A privacy wrapper's noise is also scaled for a "
                "plain mean. Wrap Flower's FedAvg, or clip and add noise in a ClientApp's mod."
            )
        self.roster.refresh(grid)
        told, extras = _config_and_arrays(self.to_clients(server_round))
        for order in dispatch.orders(server_round, dispatch.nodes_to_train(server_round, grid)):
            own = told | held_in(ConfigRecord({**order.config})) if order.config else {**told}
            own["server-round"] = server_round
            if dispatch.asynchronous:  # tells a round's tasks apart
                own["dispatch"] = self.roster.tasks_sent
            model = arrays if order.model is None else order.model
            content, group = self._content(model, config, own), order.model_round or server_round
            if extras:
                content[EXTRAS_RECORD] = extras
            messages += _messages(MessageType.TRAIN, content, order.nodes, group)
        return messages

    def to_clients(self, server_round: int) -> Mapping[str, Any]:
        """Its numbers and strings join each training config, and its arrays go beside the model."""
        return {}

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord | None, MetricRecord | None]:
        if not (valid := [reply for reply in replies if reply.has_content()]):
            return None, None
        model = self.parts.merge.next_model(server_round, valid)
        contents = [reply.content for reply in valid]
        return model, self.train_metrics_aggr_fn(contents, self.weighted_by_key)

    def configure_evaluate(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        if not (nodes := self.nodes_to_evaluate(server_round, grid)):
            return []
        content = self._content(arrays, config, {"server-round": server_round})
        return _messages(MessageType.EVALUATE, content, nodes, server_round)

    def nodes_to_evaluate(self, server_round: int, grid: Grid) -> list[int]:
        """Busy nodes too, or the measure would drift toward the fast clients' data."""
        if not self.fraction_evaluate:
            return []
        self.roster.refresh(grid)
        nodes = self.roster.nodes
        size = sample_size(len(nodes), self.fraction_evaluate, self.min_evaluate_nodes)
        return sample(nodes, size, self.seed, "evaluate", server_round)

    def stateful_parts(self) -> list[object]:
        return [self, *(part for part in self.parts.distinct() if id(part) != id(self))]

    def _content(self, model: ArrayRecord, config: ConfigRecord, own: dict[str, Any]) -> RecordDict:
        if not isinstance(model, ArrayRecord):
            raise SaflError(f"A model must be an ArrayRecord, not a {type(model).__name__}.")
        # A copy, as a straggler must not see a later round's number.
        config = record(ConfigRecord, held_in(config) | own)
        return record(RecordDict, {self.arrayrecord_key: model, self.configrecord_key: config})

    def _check_parts(self) -> None:
        """A hook that nothing calls would give another method's results under this one's name."""
        kind = type(self)
        own = [vars(each) for each in kind.__mro__ if not each.__module__.startswith("safl.")]
        for (role, hooks), part, wanted in zip(
            _HOOKS.items(), self.parts, (Dispatch, Trigger, Merge), strict=True
        ):
            if not isinstance(part, wanted):
                raise SaflError(f"The {role} must be a safl.parts.{wanted.__name__}, not {part!r}.")
            if ignored := [
                name for name in hooks if id(part) != id(self) and any(name in o for o in own)
            ]:
                raise SaflError(
                    f"{kind.__name__}'s {role} is {type(part).__name__}, so its own {ignored[0]} "
                    f"would never be called. Define that in a {role}, or subclass safl.UpdateRule."
                )
        if self.parts.dispatch.asynchronous and isinstance(self.parts.trigger, All):
            raise SaflError("Work that is sent at once is never all done. Use another trigger.")


def _config_and_arrays(given: Mapping[str, Any]) -> tuple[dict[str, Any], ArrayRecord | None]:
    if not given:
        return {}, None
    try:
        arrays = {name: Array(np.asarray(v)) for name, v in given.items() if getattr(v, "ndim", 0)}
        plain = {
            n: getattr(v, "item", lambda v=v: v)() for n, v in given.items() if n not in arrays
        }
        return held_in(ConfigRecord(plain)), ArrayRecord(arrays)
    except (AttributeError, TypeError, ValueError) as error:
        raise SaflError(
            f"to_clients must return a dict of numbers, strings and arrays: {error}"
        ) from None


def _messages(kind: str, content: RecordDict, nodes: Sequence[int], group: int) -> list[Message]:
    return [instruction(content, node, kind, str(group)) for node in nodes]


def _keywords(function: Any) -> dict[str, Any]:
    """`inspect.signature` would take longer than the rest of an Experiment."""
    code = function.__code__
    names = code.co_varnames[1 : code.co_argcount + code.co_kwonlyargcount]
    last_first = (
        reversed(code.co_varnames[: code.co_argcount]),
        reversed(function.__defaults__ or ()),
    )
    defaults = dict(zip(*last_first, strict=False)) | (function.__kwdefaults__ or {})
    return {name: defaults.get(name, inspect.Parameter.empty) for name in names}
