"""What becomes of each task. The virtual clock schedules from it; a wall clock sleeps from it."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from safl.errors import SaflError
from safl.seeds import keyed_rng

Latency = Callable[[int, int], float]
"""Seconds from dispatch to reply, by client and by that client's task number, both from 0."""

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

    def __post_init__(self) -> None:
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
    def of(cls, latency: "Latency | Fleet") -> "Fleet":
        return latency if isinstance(latency, Fleet) else cls(latency)

    def fate(self, client: int, task: int, sent_at: float, steps: int | None = None) -> Fate:
        """When the task that is sent at this time on the run's clock ends, and how."""
        seconds, crashes = float(self.latency(client, task)), False
        if not seconds >= 0:
            raise SaflError(
                f"latency({client}, {task}) is {seconds}; it must be 0 or more seconds."
            )
        if self.sleep:
            seconds += self.sleep(client, sent_at)
        if steps and (usual := self.steps_per_task):
            seconds *= steps / (usual(client) if callable(usual) else usual)
        if self.drift_std:
            seconds *= self._slowdown(client, sent_at)
        if self.crash_prob:
            draw = keyed_rng(self.seed, "crash", client, task).random()
            if crashes := draw < self.crash_prob:
                seconds *= draw / self.crash_prob
        if self.offline_prob:
            seconds = self._with_absences(client, sent_at, seconds)
        return Fate(seconds, crashes)

    def _slowdown(self, client: int, now: float) -> float:
        """Its logarithm runs straight between normal draws, one every `drift_seconds`."""
        knot, onward = divmod(now / self.drift_seconds, 1)
        before, after = (
            keyed_rng(self.seed, "drift", client, int(knot) + step).normal() for step in (0, 1)
        )
        return math.exp(self.drift_std * (before + onward * (after - before)))

    def _with_absences(self, client: int, sent_at: float, work_seconds: float) -> float:
        """A client's time falls into spells, and its work rests in those that it is offline."""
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
