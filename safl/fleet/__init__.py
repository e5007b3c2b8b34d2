"""What becomes of each task. The virtual clock schedules from it; a wall clock sleeps from it."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields
from functools import cached_property
from numbers import Real
from typing import Any, NamedTuple

from safl.errors import SaflError
from safl.fleet.spells import Availability, Spells
from safl.seeds import keyed_rng

Latency = Callable[[int, int], float]
"""Seconds from dispatch to reply, by client and by that client's task number, both from 0."""

Mbps = float | Sequence[float] | None
"""Megabits a second, for all clients or for each. None takes no time."""

MAX_SPELLS = 100_000  # in one timeout; each costs a draw


class Fate(NamedTuple):
    seconds: float
    crashes: bool


@dataclass(frozen=True)
class Fleet:
    """Clients that need `latency` for a task, and whose speeds drift, who go away, and who crash.

    The fields are the settings of the same names; see docs/fleet.md.
    """

    latency: Latency
    crash_prob: float = 0.0
    silent_crashes: bool = False
    offline_prob: float = 0.0
    offline_seconds: float = 60.0
    drift_std: float = 0.0
    drift_seconds: float = 60.0
    timeout: float = 3600.0
    seed: int = 0
    sleep: Callable[[int, float], float] | None = None  # by client and the time of dispatch
    # The steps that `latency` is the time of, for all or by client. A server may ask for others.
    steps_per_task: float | Callable[[int], float] | None = None
    overhead: Latency | None = None  # the part of `latency` that more steps do not lengthen
    down_mbps: Mbps = None
    up_mbps: Mbps = None
    model_megabytes: float | None = None  # each way, in place of the real sizes
    spells: Spells | None = None

    def __post_init__(self) -> None:
        if not callable(self.latency):
            raise SaflError(f"latency must be a function of (client, task), not {self.latency!r}.")
        for name in ("down_mbps", "up_mbps"):
            object.__setattr__(self, name, _checked_mbps(name, getattr(self, name)))
        if self.model_megabytes is not None and not self.model_megabytes > 0:
            raise SaflError("model-megabytes must be more than 0.")
        if self.availability and self.offline_prob:
            raise SaflError("The spells say when clients are away. Leave out offline-prob.")
        if not (0 <= self.crash_prob <= 1 and 0 <= self.offline_prob <= 1):
            raise SaflError("crash-prob and offline-prob must be from 0 to 1.")
        if not (self.offline_seconds > 0 and self.drift_seconds > 0):
            raise SaflError("offline-seconds and drift-seconds must be more than 0.")
        if self.offline_prob and self.timeout > MAX_SPELLS * self.offline_seconds:
            raise SaflError(
                f"timeout ({self.timeout:g}) is over {MAX_SPELLS:,} times offline-seconds "
                f"({self.offline_seconds:g}). Use longer spells, or a shorter timeout."
            )

    @classmethod
    def of(cls, latency: Latency | Fleet) -> Fleet:
        return latency if isinstance(latency, Fleet) else cls(latency)

    @property
    def given(self) -> dict[str, Any]:
        """The fields that differ from their defaults."""
        values = ((field, getattr(self, field.name)) for field in fields(self))
        return {f.name: v for f, v in values if not (isinstance(v, Real | None) and v == f.default)}

    @cached_property
    def availability(self) -> Availability | None:
        return None if self.spells is None else Availability(self.spells)

    @property
    def needs_sizes(self) -> bool:
        """Whether a task's time follows from the bytes that it really sends."""
        return bool(self.down_mbps or self.up_mbps) and not self.model_megabytes

    def check_clients(self, num_clients: int) -> None:
        for name in ("down_mbps", "up_mbps", "spells"):
            each = getattr(self, name)
            if not isinstance(each, float | None) and len(each) != num_clients:
                raise SaflError(
                    f"The fleet has {name} for {len(each)} clients, and there are {num_clients}. "
                    "Give as many."
                )

    def fate(
        self,
        client: int,
        task: int,
        sent_at: float,
        steps: int | None = None,
        sent_bytes: float = 0,
    ) -> Fate:
        """When the task that is sent at this time on the run's clock ends, and how.

        If the fleet `needs_sizes`, `upload_seconds` follow, once the reply is known.
        """
        seconds, crashes = float(self.latency(client, task)), False
        if not seconds >= 0:
            raise SaflError(
                f"latency({client}, {task}) is {seconds}; it must be 0 or more seconds."
            )
        if self.sleep:
            seconds += self.sleep(client, sent_at)
        if steps and (usual := self.steps_per_task):
            fixed = self.overhead(client, task) if self.overhead else 0.0
            share = steps / (usual(client) if callable(usual) else usual)
            seconds = fixed + (seconds - fixed) * share
        if self.down_mbps or self.up_mbps:
            megabytes = self.model_megabytes or sent_bytes / 1e6
            seconds += transfer_seconds(megabytes, self.down_mbps, client)
            if self.model_megabytes:
                seconds += transfer_seconds(megabytes, self.up_mbps, client)
        if self.drift_std:
            seconds *= self._slowdown(client, sent_at)
        if self.crash_prob:
            draw = keyed_rng(self.seed, "crash", client, task).random()
            if crashes := draw < self.crash_prob:
                seconds *= draw / self.crash_prob
        if self.offline_prob or self.availability:
            seconds = self._with_absences(client, sent_at, seconds)
        return Fate(seconds, crashes)

    def upload_seconds(self, client: int, size: float, sent_at: float, ready_at: float) -> float:
        """For a reply of `size` bytes, from when it is ready."""
        seconds = transfer_seconds(size / 1e6, self.up_mbps, client)
        if self.drift_std:
            seconds *= self._slowdown(client, sent_at)
        if seconds and (self.offline_prob or self.availability):
            seconds = self._with_absences(client, ready_at, seconds)
        return seconds

    def _slowdown(self, client: int, now: float) -> float:
        """Its logarithm runs straight between normal draws, one every `drift_seconds`."""
        knot, onward = divmod(now / self.drift_seconds, 1)
        before, after = (
            keyed_rng(self.seed, "drift", client, int(knot) + step).normal() for step in (0, 1)
        )
        return math.exp(self.drift_std * (before + onward * (after - before)))

    def _with_absences(self, client: int, sent_at: float, work_seconds: float) -> float:
        """A client's time falls into spells, and its work rests in those that it is offline."""
        if self.availability:
            return self.availability.seconds_for(client, sent_at, work_seconds)
        length = self.offline_seconds
        phase = keyed_rng(self.seed, "spells", client).random()
        spell, into = divmod(sent_at + phase * length, length)
        elapsed, spell_left = 0.0, length - into
        while elapsed + work_seconds <= self.timeout:
            if keyed_rng(self.seed, "offline", client, int(spell)).random() >= self.offline_prob:
                if work_seconds <= spell_left:
                    return elapsed + work_seconds
                work_seconds -= spell_left
            elapsed, spell, spell_left = elapsed + spell_left, spell + 1, length
        return math.inf


def transfer_seconds(megabytes: float, mbps: Mbps, client: int = 0) -> float:
    if not mbps:
        return 0.0
    return 8 * megabytes / (mbps[client] if isinstance(mbps, Sequence) else mbps)


def _checked_mbps(name: str, given: Any) -> Mbps:
    if given is None:
        return None
    try:
        speeds = tuple(map(float, [given] if isinstance(given, Real | str) else given))
    except TypeError, ValueError:
        speeds = ()
    if isinstance(given, str | dict) or not (speeds and all(speed > 0 for speed in speeds)):
        raise SaflError(f"{name} must be a number above 0, or a list with one for each client.")
    return speeds[0] if isinstance(given, Real) else speeds
