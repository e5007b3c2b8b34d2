"""The keywords that every strategy takes, whatever its parts."""

import math
from collections.abc import Callable
from numbers import Integral
from pathlib import Path
from typing import Any, Self

from flwr.app import ConfigRecord, Message
from flwr.serverapp.strategy import FedAvg

from safl.errors import SaflError
from safl.server.replies import metric_in, sent_round
from safl.server.tables import Row
from safl.staleness import Decay, as_rule

MAX_ROUNDS = 1_000_000


class Options(FedAvg):
    """Flower's FedAvg, with its keywords and:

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
    - `on_round`: gets each round's row of `rounds` as a dict, once its evaluation has come.
    """

    patience = 3  # a run stops once every node has failed this many tasks in a row
    timeout, train_config = math.inf, ConfigRecord()  # those of `start`
    before_round: Callable[[int], object] = staticmethod(lambda server_round: None)
    run_name: str | None = None  # tells a checkpoint's run, if an experiment vouches for the rest
    given: dict[str, Any]  # the keywords of the outermost `__init__`

    def __new__(cls, *arguments: Any, **keywords: Any) -> Self:
        options = super().__new__(cls)
        options.given = keywords
        return options

    def __init__(
        self,
        *,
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
        on_round: Callable[[Row], object] | None = None,
        **fedavg_keywords: Any,
    ) -> None:
        super().__init__(**fedavg_keywords)
        self.polling_interval = polling_interval
        self.staleness_decay = as_rule(staleness_decay)
        self.max_staleness = math.inf if max_staleness is None else max_staleness
        self.lag_tolerance = lag_tolerance
        self.round_deadline = math.inf if round_deadline is None else round_deadline
        self.evaluate_every = evaluate_every
        self.evaluation_interval = evaluation_interval
        self.max_seconds = math.inf if max_seconds is None else max_seconds
        self.seed, self.on_round = seed, on_round
        if not (on_round is None or callable(on_round)):
            raise SaflError(f"on_round must be a function of a round's row, not {on_round!r}.")
        self.checkpoint_dir = None if checkpoint_dir is None else Path(checkpoint_dir)
        if not isinstance(evaluate_every, Integral) or evaluate_every < 1:
            raise SaflError(f"evaluate_every must be 1, 2, 3, ..., not {evaluate_every!r}.")
        limits = ("max_staleness", "lag_tolerance", "round_deadline", "max_seconds")
        for name in ("polling_interval", "evaluation_interval", *limits):
            if not (getattr(self, name) or 0) >= 0:
                raise SaflError(f"{name} must be 0 or more, not {getattr(self, name)}.")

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

    def stateful_parts(self) -> list[object]:
        """The objects whose attributes a checkpoint keeps."""
        return [self]
