"""The settings that choose a strategy, and that become its keywords."""

import inspect
import math
from collections.abc import Callable
from typing import Annotated, Any, Literal, Self

from flwr.serverapp.strategy import FedAvg
from pydantic import Field, field_validator, model_validator

from safl import own_code
from safl.errors import SaflError, unknown
from safl.fleet.settings import Population
from safl.server.options import Options
from safl.settings import Fraction, Seconds, choice, is_own
from safl.staleness import RULES
from safl.strategies.catalog import STRATEGIES, built_in
from safl.strategies.sampling import sample_size
from safl.strategies.strategy import Strategy

Decay = str | tuple[Annotated[float, Field(ge=0)], ...] | Callable[[int], float]


def _half_of_a_sample(known: dict[str, Any]) -> int:
    size = sample_size(known["num_clients"], known["fraction_train"], known["min_train_nodes"])
    return math.ceil(size / 2)


class StrategySettings(Population):
    name: str | type | None = Field(
        "FedSaSync", description=f"`{'`, `'.join(STRATEGIES)}`, or your own (own-study.md)"
    )
    strategy_options: dict[str, bool | int | float | str] | None = Field(
        None, description="further keywords of the strategy, such as `{beta: 0.5}`"
    )
    fraction_train: Fraction = Field(
        1.0,
        gt=0,
        description="share of N that a round sends work to, or that works at once; SAFA's C",
    )
    min_train_nodes: int = Field(2, ge=1, description="the fewest that `fraction-train` gives")
    semiasync_deg: int = Field(
        default_factory=_half_of_a_sample,
        ge=1,
        description="M, the replies that end a round or fill a buffer; by default half a sample",
    )
    server_learning_rate: float | None = Field(
        None,
        gt=0,
        description="scales an update rule's step; by default 1, and FedAsync's α of 0.6",
    )
    memory: Literal["disabled", "gradients", "models"] = Field(
        "disabled", description="AFL-Sim's mode: `disabled`, `gradients` or `models`"
    )
    synchronous: bool = Field(False, description="AFL-Sim and AREA sample M clients, and wait")
    staleness_decay: Decay = Field(
        "constant",
        description="`constant`, `polynomial`, `hinge`, weights for staleness 0, 1, ... "
        "(the last repeats) or, in Python, a function; FedAsync and FedBuff have `polynomial`",
    )
    max_staleness: int | None = Field(None, ge=0, description="drop replies more rounds late")
    lag_tolerance: int | None = Field(
        None, ge=0, description="restart tasks more rounds old; by default 5 for SAFA and FedSA"
    )
    round_deadline: Seconds | None = Field(
        None, gt=0, description="seconds after which a round ends with what has come"
    )
    polling_interval: Seconds = Field(0.05, description="seconds between pulls; 0 reacts at once")
    min_available_nodes: int | None = Field(
        None, ge=1, description="nodes to wait for before round 1; by default all N"
    )
    fraction_evaluate: Fraction = Field(
        1.0,
        description="share of N that evaluates on held-out rows; 0 uses the test set, centrally",
    )
    evaluate_every: int = Field(1, ge=1, description="rounds between evaluations; the last has one")
    evaluation_interval: Seconds = Field(
        0.0, description="evaluate only the first such round in each so many seconds"
    )
    max_seconds: Seconds | None = Field(None, description="stop at this time on the run's clock")

    @property
    def strategy(self) -> type[Strategy]:
        return strategy_class(
            self.resolved(self.name) or "FedAvg"
        )  # an app's own is taken for that

    @property
    def degree(self) -> int:
        """The fewest replies that end a round: all for FedAvg, and its quota for SAFA."""
        return self.fixed_degree or self.semiasync_deg

    @property
    def fixed_degree(self) -> int | None:
        """Of a strategy that has no M to choose. No code of a stored run is imported to ask."""
        if self._recorded and is_own(self.name) and not self._is_at_hand(self.name):
            return None
        return self.strategy.fixed_degree(self.num_clients, self.fraction_train)

    @property
    def is_built_in(self) -> bool:
        return not is_own(self.name)

    @property
    def is_plain_mean(self) -> bool:
        """A user's subclass may have changed anything."""
        return isinstance(self.name, str) and self.is_built_in and self.strategy.is_plain_mean

    @property
    def is_synchronous(self) -> bool:
        return self.synchronous and self.strategy.takes("synchronous")

    @field_validator("name", mode="before")
    @classmethod
    def _known_name(cls, value: Any) -> Any:
        return checked_name(value)

    @field_validator("memory", mode="before")
    @classmethod
    def _known_memory(cls, value: Any, info: Any) -> str:
        return cls._among_literals(value, info)

    @field_validator("staleness_decay")
    @classmethod
    def _known_decay(cls, decay: Any) -> Any:
        decay = decay.lower() if isinstance(decay, str) else decay
        if not decay or (isinstance(decay, str) and decay not in RULES):
            raise unknown("staleness-decay", str(decay), RULES)
        return decay

    @model_validator(mode="after")
    def _replies_can_come(self) -> Self:
        self._check_count("min_available_nodes")
        if not self.is_built_in or self.fixed_degree:
            return self
        if getattr(self.strategy, "asynchronous", False) and not self.is_synchronous:
            return self  # a client can reply more than once in an asynchronous round
        clients = self.num_clients
        sampled = sample_size(clients, self.fraction_train, self.min_train_nodes)
        if self.degree > clients:
            raise SaflError(
                f"semiasync-deg ({self.degree}) is more than num-clients ({clients}), so that "
                f"many replies never come. Use {clients} or less."
            )
        if sampled < self.degree < clients:
            raise SaflError(
                f"semiasync-deg ({self.degree}) is more than the {sampled} clients that "
                f"fraction-train samples. Use {sampled} or less, or raise fraction-train."
            )
        return self


_SHARED = {
    *inspect.signature(Options.__init__).parameters,
    *inspect.signature(FedAvg.__init__).parameters,
}
_KEYWORDS = [n for n in StrategySettings.own_fields() if n not in ("name", "strategy_options")]
OF_THE_LOOP = [name for name in _KEYWORDS if name in _SHARED]
# A strategy is given one of these only if its class names it. Clients apply the last one anyway.
OF_SOME_STRATEGIES = [*(name for name in _KEYWORDS if name not in _SHARED), "proximal_mu"]


def checked_name(name: Any) -> Any:
    if name is None or is_own(name):
        return name
    if hasattr(name, "aggregate_train"):
        raise SaflError("name takes a strategy's class, as each run needs a new instance.")
    return choice("name", name, STRATEGIES)


def strategy_class(name: Any) -> type[Strategy]:
    kind = built_in(name) if isinstance(name, str) else name
    if not (isinstance(kind, type) and issubclass(kind, Strategy)):
        raise SaflError(
            f"name must be a subclass of safl.UpdateRule or safl.Strategy, and "
            f"{own_code.short_name(name)} is not."
        )
    return kind
