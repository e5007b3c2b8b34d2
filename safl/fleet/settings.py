"""The settings that say who the clients are, and how long they take."""

from functools import cached_property
from os import PathLike
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import Field, field_serializer, field_validator, model_validator

from safl import own_code
from safl.errors import SaflError
from safl.fleet import Fleet
from safl.fleet.figures import settings_in
from safl.fleet.own import as_fleet, is_stored, stored_form
from safl.fleet.phones import PHONES
from safl.fleet.table import LINKS, RATES
from safl.settings import Fraction, Group, Positive, Seconds, Seed, kebab

BASE_SEED = 42
USUAL_TIMEOUT = 3600.0  # Flower's

Rates = Positive | tuple[Positive, ...] | None  # for all clients, or for each
Spells = tuple[tuple[Seconds, Seconds | None], ...] | None  # of one client


def _longer_than_any_task(known: dict[str, Any]) -> float:
    observed = (seconds or 0 for times in known["fleet_seconds"] or () for seconds in times)
    longest = max(observed, default=0)
    return USUAL_TIMEOUT if longest < 0.9 * USUAL_TIMEOUT else min(2 * longest, 1e9)


def _megabytes_of_the_model(known: dict[str, Any]) -> float | None:
    """Without links it plays no part, and is the 10 that is in the keys of stored runs."""
    return None if any(known[name] is not None for name in ("fleet", *LINKS)) else 10.0


def _seconds_or_zero(value: Any) -> float:
    """A bad value is refused later, by its own field."""
    try:
        return max(0.0, float(value))
    except TypeError, ValueError:
        return 0.0


class Population(Group):
    """What the other groups build on. Observed delays come first, as N follows from them."""

    node_poll_seconds: Seconds = Field(
        0.0,
        description="on the virtual clock, how often an idle node looks for work; 3 for SuperNodes",
    )
    fleet_file: Path | tuple[Path, ...] | None = Field(
        None, description="CSV files that set task times, speeds, links or spells; see fleet.md"
    )
    fleet_seconds: tuple[Annotated[tuple[Seconds | None, ...], Field(min_length=1)], ...] | None = (
        Field(
            None,
            min_length=1,
            description="each client's task times, replayed in place of the two speeds",
        )
    )
    fleet_spells: tuple[Spells, ...] | None = Field(
        None, min_length=1, description="each client's spells of availability, as (start, end)"
    )
    num_clients: int = Field(
        default_factory=lambda k: len(k["fleet_seconds"] or k["fleet_spells"] or ()) or 20,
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
    batches_per_second: Rates = Field(
        None, description="each client's speed, or the mean of exponential ones (SAFA)"
    )
    link_mbps: Rates = Field(None, description="megabits a second, for all clients or for each")
    down_mbps: Rates = Field(None, description="the same toward the clients alone")
    up_mbps: Rates = Field(None, description="the same from the clients alone")
    model_megabytes: Positive | None = Field(
        default_factory=_megabytes_of_the_model,
        description="what a task sends each way on a link; by default its real size",
    )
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
        fleet = self.fleet
        if is_stored(fleet):
            return list(filter(own_code.is_reference, [fleet.partition("@")[0]]))
        return [] if fleet is None or fleet == PHONES else [fleet]

    def users_fleet(self) -> Fleet | None:
        """That, imported if need be."""
        found = [self.resolved(code) for code in self.own_fleet]
        if is_stored(self.fleet) and self.fleet not in map(
            stored_form, self.own_fleet, found, strict=False
        ):
            raise SaflError(
                f"The run had the fleet {self.fleet}, which "
                f"{'has changed since' if found else 'it could not store'}. Give `fleet` again."
            )
        return as_fleet(found[0]) if found else None

    def in_force(self, name: str) -> Any:
        """A setting that a Fleet has too, from the user's if that gives it."""
        own = self.users_fleet()
        return (own.given if own else {}).get(name, getattr(self, name))

    @cached_property
    def _stored_fleet(self) -> str | None:
        """It is worked out once, so that a function's cache or log does not move the run."""
        fleet = self.fleet
        if not self.own_fleet or is_stored(fleet):
            return fleet
        if self._recorded.get("fleet") is fleet and not self._is_at_hand(fleet):
            return fleet  # a stranger's run must import nothing
        return stored_form(fleet, self.resolved(fleet))

    @field_serializer("fleet")
    def _fleet_as_data(self, fleet: Any) -> str | None:
        return None if fleet is None else self._stored_fleet

    @field_validator("fleet")
    @classmethod
    def _known_fleet(cls, fleet: Any) -> Any:
        if isinstance(fleet, str) and fleet.lower() == PHONES:
            return PHONES
        if not (fleet is None or is_stored(fleet) or own_code.is_reference(fleet)):
            as_fleet(fleet)
        return fleet

    @model_validator(mode="before")
    @classmethod
    def _with_the_files(cls, given: dict[str, Any]) -> dict[str, Any]:
        """A run stores their figures, and not their paths."""
        files, node_poll = given.get("fleet_file"), given.get("node_poll_seconds", 0.0)
        files = files if isinstance(files, list | tuple) else [files]
        if not (files and all(isinstance(file, str | PathLike) for file in files)):
            return given
        found = settings_in(list(map(Path, files)), _seconds_or_zero(node_poll))
        if given.get("num_clients", found["num_clients"]) != found["num_clients"]:
            figures = "times" if "fleet_seconds" in found else "figures"
            raise SaflError(
                f"The fleet file gives the {figures} of {found['num_clients']} clients. Leave out "
                "num-clients, which follows from it."
            )
        for name in sorted(found.keys() - {"num_clients"}):
            if given.get(name) is not None:
                raise SaflError(f"The fleet file gives {kebab(name)}. Leave that setting out.")
        return given | found

    @model_validator(mode="after")
    def _speeds_agree(self) -> Self:
        clients, speeds = self.num_clients, self.batches_per_second
        self._check_count("drifting_slow")
        if self.fleet_seconds and (speeds is not None or self.client_rate_std is not None):
            raise SaflError(
                "The fleet file gives the clients' times. Leave out client-rate-std and "
                "batches-per-second, which would too."
            )
        for name in ("fleet_seconds", "batches_per_second", "client_rate_std"):
            if self.fleet is not None and getattr(self, name) is not None:
                raise SaflError(f"fleet and {kebab(name)} both give the speeds. Keep one.")
        for name in RATES:
            if isinstance(each := getattr(self, name), tuple) and len(each) != clients:
                raise SaflError(
                    f"{kebab(name)} has {len(each)} speeds, and num-clients is {clients}. "
                    "Give one for each client, or one for all."
                )
        if self.fleet_spells and len(self.fleet_spells) != clients:
            raise SaflError(
                f"fleet-spells is of {len(self.fleet_spells)} clients, and num-clients is "
                f"{clients}. Leave that out."
            )
        return self
