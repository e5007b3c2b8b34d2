"""The settings that say who the clients are, and how long they take."""

from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import Field, model_validator

from safl.errors import SaflError
from safl.fleet.file import FleetSeconds, read_fleet
from safl.settings import Fraction, Group, Positive, Seconds, Seed, kebab

BASE_SEED = 42
USUAL_TIMEOUT = 3600.0  # Flower's


def _longer_than_any_task(known: dict[str, Any]) -> float:
    observed = (seconds or 0 for times in known["fleet_seconds"] or () for seconds in times)
    longest = max(observed, default=0)
    return USUAL_TIMEOUT if longest < 0.9 * USUAL_TIMEOUT else min(2 * longest, 1e9)


def _seconds_in_the_file(known: dict[str, Any]) -> FleetSeconds | None:
    file = known["fleet_file"]
    return file and tuple(read_fleet(file, known["node_poll_seconds"]).values())


class Population(Group):
    """What the other groups build on. Observed delays come first, as N follows from them."""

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
    num_clients: int = Field(
        default_factory=lambda known: len(known["fleet_seconds"] or ()) or 20,
        ge=1,
        le=1_000_000,
        description="N; by default 20, or the clients in `fleet-file`",
    )
    fraction_slow: Fraction | None = Field(
        None, description="sets `number-slow` to this share of N"
    )
    number_slow: int = Field(
        default_factory=lambda known: round((known["fraction_slow"] or 0) * known["num_clients"]),
        ge=0,
        description="the first so many clients are slow; by default none",
    )
    run_id: int = Field(1, ge=0, lt=2**31, description="the seed is 42 + `run-id`")
    rate_seed: Seed | None = Field(
        None, description="for speeds, delays, faults and sampling alone; by default the seed"
    )

    @property
    def seed(self) -> int:
        return BASE_SEED + self.run_id

    @property
    def timing_seed(self) -> int:
        return self.seed if self.rate_seed is None else self.rate_seed

    @model_validator(mode="after")
    def _clients_agree(self) -> Self:
        clients, share = self.num_clients, self.fraction_slow
        self._check_count("number_slow")
        if share is not None and self.number_slow != round(share * clients):
            raise SaflError("number-slow and fraction-slow disagree. Give only one of them.")
        if self.fleet_seconds and (self.number_slow or len(self.fleet_seconds) != clients):
            raise SaflError(
                f"The fleet file gives the times of {len(self.fleet_seconds)} clients. Leave out "
                "num-clients and the slow clients, which follow from it."
            )
        return self

    def _check_count(self, name: str) -> None:
        if (count := getattr(self, name) or 0) > self.num_clients:
            raise SaflError(
                f"{kebab(name)} ({count}) is more than num-clients ({self.num_clients}). "
                f"Use {self.num_clients} or less."
            )


class FleetSettings(Population):
    fleet: Any = Field(None, description="`phones`, a `Fleet` or a latency function; see fleet.md")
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
    timeout: Seconds = Field(
        default_factory=_longer_than_any_task,
        gt=0,
        description="seconds after which a task is abandoned; by default 3600, or twice the "
        "longest time in a fleet file that needs more",
    )

    @property
    def own_fleet(self) -> list[Any]:
        """The user's fleet as it was given, if there is one. Other processes need it."""
        return []

    @model_validator(mode="after")
    def _speeds_agree(self) -> Self:
        clients, speeds = self.num_clients, self.batches_per_second
        self._check_count("drifting_slow")
        if self.fleet_seconds and (speeds is not None or self.client_rate_std is not None):
            raise SaflError(
                "The fleet file gives the clients' times. Leave out client-rate-std and "
                "batches-per-second, which would too."
            )
        if isinstance(speeds, tuple) and len(speeds) != clients:
            raise SaflError(
                f"batches-per-second has {len(speeds)} speeds, and num-clients is {clients}. "
                "Give one for each client, or one mean."
            )
        return self
