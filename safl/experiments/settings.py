"""Every setting, defined once. Kebab-case in files and commands; snake_case in Python."""

import math
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field

from safl.fleet.file import FleetSeconds, read_fleet
from safl.learning.catalog import CIFAR10, defaults_of
from safl.server.loop import MAX_ROUNDS
from safl.strategies.catalog import STRATEGIES
from safl.strategies.sampling import sample_size

USUAL_TIMEOUT = 3600.0  # Flower's

Seconds = Annotated[float, Field(ge=0, le=1e9)]
Fraction = Annotated[float, Field(ge=0, le=1)]
Positive = Annotated[float, Field(gt=0)]
Seed = Annotated[int, Field(ge=0, lt=2**32)]
Decay = str | tuple[Annotated[float, Field(ge=0)], ...] | Callable[[int], float]


def _half_of_a_sample(known: dict[str, Any]) -> int:
    size = sample_size(known["num_clients"], known["fraction_train"], known["min_train_nodes"])
    return math.ceil(size / 2)


def _rounds_of_a_run(known: dict[str, Any]) -> int:
    is_timed = known["max_seconds"] is not None
    return MAX_ROUNDS if is_timed else defaults_of(known["dataset_name"]).num_rounds


def _longer_than_any_task(known: dict[str, Any]) -> float:
    observed = (seconds or 0 for times in known["fleet_seconds"] or () for seconds in times)
    longest = max(observed, default=0)
    return USUAL_TIMEOUT if longest < 0.9 * USUAL_TIMEOUT else min(2 * longest, 1e9)


def _seconds_in_the_file(known: dict[str, Any]) -> FleetSeconds | None:
    file = known["fleet_file"]
    return file and tuple(read_fleet(file, known["node_poll_seconds"]).values())


class Settings(BaseModel):
    """The defaults are the FedSaSync article's. A default may follow from those above it."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    # Observed delays. They come first because N follows from them.
    node_poll_seconds: Seconds = Field(
        0.0,
        description="on the virtual clock, how often an idle node looks for work; 3 for SuperNodes",
    )
    fleet_file: Path | None = Field(
        None, description="sets `fleet-seconds` from a CSV file; see fleet.md"
    )
    fleet_seconds: tuple[Annotated[tuple[Seconds | None, ...], Field(min_length=1)], ...] | None = (
        Field(
            default_factory=_seconds_in_the_file,
            min_length=1,
            description="each client's task times, replayed in place of the two speeds",
        )
    )

    # Data and training
    dataset_name: str = Field(
        CIFAR10, description="a built-in set, an image set on the hub, or your own; see data.md"
    )
    model: str | Callable[..., Any] | None = Field(
        None, description="a built-in model or your own (data.md); by default the data set's"
    )
    num_clients: int = Field(
        default_factory=lambda known: len(known["fleet_seconds"] or ()) or 20,
        ge=1,
        le=1_000_000,
        description="N; by default 20, or the clients in `fleet-file`",
    )
    data_distribution: Literal["iid", "dirichlet", "gaussian"] = Field(
        "iid", description="`iid`, `dirichlet` or `gaussian`"
    )
    dirichlet_alpha: float = Field(0.5, gt=0, description="smaller gives more skewed labels")
    slow_only_labels: int = Field(
        0, ge=0, description="the first so many classes are dealt out to the slow clients alone"
    )
    held_out_share: Fraction = Field(0.2, lt=1, description="of each shard, for evaluation")
    local_epochs: int = Field(1, ge=1, le=10_000, description="passes over its shard in a task")
    local_steps: int | None = Field(
        None, ge=1, le=1_000_000, description="in place of epochs: batches drawn with replacement"
    )
    shuffle: bool = Field(True, description="`false` takes a shard's rows in order in each epoch")
    batch_size: int = Field(32, ge=1, description="also the smallest Dirichlet shard")
    learning_rate: float = Field(
        default_factory=lambda known: defaults_of(known["dataset_name"]).learning_rate,
        gt=0,
        description="by default the data set's: 0.01 for CIFAR-10 and 0.05 for MNIST",
    )
    scale_by_shard: bool = Field(
        False,
        description="multiply a client's learning rate by its share of the data, as AFL-Sim does",
    )
    momentum: Fraction = Field(
        0.9, lt=1, description="of the clients' SGD; each task starts it afresh"
    )
    weight_decay: float = Field(0.0, ge=0, description="of the clients' SGD")
    run_id: int = Field(1, ge=0, lt=2**31, description="the seed is 42 + `run-id`")
    split_seed: Seed | None = Field(None, description="for the shards alone; by default the seed")
    rate_seed: Seed | None = Field(
        None, description="for speeds, delays, faults and sampling alone; by default the seed"
    )
    device: str = Field(
        "cpu",
        pattern=r"^[a-z]+(:\d+)?$",
        description="`cpu`, or torch's name for a GPU: `cuda`",
    )
    train: bool = Field(True, description="`false` gives the timing alone, and needs no data")

    # Strategy
    name: str | type = Field(
        "FedSaSync", description=f"`{'`, `'.join(STRATEGIES)}`, or your own (own-study.md)"
    )
    strategy_options: dict[str, bool | int | float | str] | None = Field(
        None, description="keywords for a strategy of your own, such as `{beta: 0.5}`"
    )
    max_seconds: Seconds | None = Field(None, description="stop at this time on the run's clock")
    num_server_rounds: int = Field(
        default_factory=_rounds_of_a_run,
        ge=1,
        le=MAX_ROUNDS,
        description="by default as many as fit in `max-seconds`, or else the data set's: 50 for "
        "CIFAR-10 and 25 for MNIST",
    )
    fraction_train: Fraction = Field(
        1.0,
        gt=0,
        description="share of N that a round sends work to, or that works at once; SAFA's C",
    )
    min_train_nodes: int = Field(2, ge=1, description="the fewest that `fraction-train` gives")
    fraction_evaluate: Fraction = Field(
        1.0,
        description="share of N that evaluates on held-out rows; 0 uses the test set, centrally",
    )
    evaluate_every: int = Field(1, ge=1, description="rounds between evaluations; the last has one")
    evaluation_interval: Seconds = Field(
        0.0, description="evaluate only the first such round in each so many seconds"
    )
    semiasync_deg: int = Field(
        default_factory=_half_of_a_sample,
        ge=1,
        description="M, the replies that end a round or fill a buffer; by default half a sample",
    )
    proximal_mu: float = Field(
        0.0, ge=0, description="FedProx's μ, under any `name`; FedProxSaSync has 0.1"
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
    min_available_nodes: int | None = Field(
        None, ge=1, description="nodes to wait for before round 1; by default all N"
    )
    polling_interval: Seconds = Field(0.05, description="seconds between pulls; 0 reacts at once")
    timeout: Seconds = Field(
        default_factory=_longer_than_any_task,
        gt=0,
        description="seconds after which a task is abandoned; by default 3600, or twice the "
        "longest time in a fleet file that needs more",
    )
    round_deadline: Seconds | None = Field(
        None, gt=0, description="seconds after which a round ends with what has come"
    )

    # Fleet and clock
    fraction_slow: Fraction | None = Field(
        None, description="sets `number-slow` to this share of N"
    )
    number_slow: int = Field(
        default_factory=lambda known: round((known["fraction_slow"] or 0) * known["num_clients"]),
        ge=0,
        description="the first so many clients are slow; by default none",
    )
    fast_compute_seconds: Seconds = Field(
        1.24, description="a fast client's median epoch on an equal share of the data"
    )
    slow_compute_seconds: Seconds = Field(
        0.56, description="the same for a slow client, less sleep"
    )
    slow_sleep_seconds: Seconds = Field(5.0, description="a slow client's sleep in each epoch")
    compute_spread: float = Field(0.05, ge=0, le=10, description="σ of a task's log computing time")
    client_rate_std: float | None = Field(
        None, ge=0, le=10, description="σ of lognormal rates, with exponential delays (AFL-Sim)"
    )
    batches_per_second: Positive | tuple[Positive, ...] | None = Field(
        None, description="each client's speed, or the mean of exponential ones (SAFA)"
    )
    link_mbps: Positive | None = Field(None, description="a client's link, in megabits a second")
    model_megabytes: Positive = Field(10.0, description="what a task sends each way on that link")
    crash_prob: Fraction = Field(0.0, description="the chance that a task crashes part-way")
    silent_crashes: bool = Field(False, description="a crash gives no error reply")
    offline_prob: Fraction = Field(0.0, description="the chance that a client is away for a spell")
    offline_seconds: Positive = Field(60.0, description="the length of a spell")
    drift_std: float = Field(0.0, ge=0, le=10, description="σ of the drift in a client's log speed")
    drift_seconds: Positive = Field(60.0, description="the time between its independent values")
    drifting_slow: int = Field(
        0, ge=0, description="every `drift-seconds`, a new set of up to so many clients turns slow"
    )
    startup_seconds: Seconds = Field(0.0, description="added to each client's first task")
    evaluation_seconds: Seconds = Field(0.0, description="the server's pause for an evaluation")
    runtime: Literal["virtual", "ray", "flwr-ray", "supernodes"] = Field(
        "virtual", description="`virtual`, `ray`, `flwr-ray` or `supernodes`; see runtimes.md"
    )
