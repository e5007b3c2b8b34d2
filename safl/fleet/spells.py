"""When each client is available. Time is in whole microseconds inside, so that edges are exact."""

import heapq
import math
from bisect import bisect_right
from collections.abc import Sequence

from safl.errors import SaflError

Spells = Sequence[Sequence[tuple[float, float | None]] | None]
"""Each client's (start, end) in seconds. An end of None is never; a client of None is always in."""

_TICKS = 1_000_000  # in a second


def _ticks(seconds: float) -> float:
    return seconds if seconds == math.inf else round(seconds * _TICKS)


class Availability:
    """The spells begin again once the last of them has ended."""

    def __init__(self, spells: Spells) -> None:
        checked = [None if own is None else _checked(n, own) for n, own in enumerate(spells)]
        self._period = max((end for own in checked for _, end in own or ()), default=0) or math.inf
        edges = (None if own is None else _edges(own) for own in checked)
        # A client is in from each even edge to the next.
        self._edges = [None if own == [0, self._period] else own for own in edges]
        if all(own == [] for own in self._edges):
            raise SaflError("No client is ever available. Give one a spell that has a length.")

    def __len__(self) -> int:
        return len(self._edges)

    @property
    def period_seconds(self) -> float:
        return self._period / _TICKS

    def state(self, client: int, tick: float) -> tuple[bool, float]:
        """Whether the client is in, and the next tick at which that may change."""
        if not (edges := self._edges[client]):
            return edges is None, math.inf
        into = tick % self._period
        passed = bisect_right(edges, into)
        coming = edges[passed] if passed < len(edges) else self._period + edges[0]
        return passed % 2 == 1, tick - into + coming

    def seconds_for(self, client: int, start: float, work_seconds: float) -> float:
        """How long that work takes, as it rests while the client is away."""
        if (edges := self._edges[client]) is None:
            return work_seconds
        if not edges or work_seconds == math.inf:
            return math.inf
        tick, left = _ticks(start), _ticks(work_seconds)
        if left > self._period:
            in_a_period = sum(edges[1::2]) - sum(edges[::2])
            periods = (left - 1) // in_a_period
            tick, left = tick + periods * self._period, left - periods * in_a_period
        while tick < math.inf:
            is_in, until = self.state(client, tick)
            if is_in and tick + left <= until:
                return (tick + left - _ticks(start)) / _TICKS
            tick, left = until, left - (until - tick if is_in else 0)
        return math.inf


class Attendance:
    """Who is away as time goes on. It costs time only for the clients that come or go."""

    def __init__(self, availability: Availability) -> None:
        self.away: set[int] = set()
        self._availability = availability
        self._changes = [(0.0, client) for client in range(len(availability))]  # a heap

    @property
    def next_change(self) -> float:
        """In seconds."""
        return self._changes[0][0] / _TICKS

    def advance(self, now: float) -> list[int]:
        """The clients that have come or gone since the last call."""
        tick, changed = _ticks(now), []
        while self._changes[0][0] <= tick:
            client = self._changes[0][1]
            is_in, until = self._availability.state(client, tick)
            heapq.heapreplace(self._changes, (until, client))
            if is_in == (client in self.away):
                self.away ^= {client}
                changed.append(client)
        return changed


def _checked(client: int, own: Sequence[tuple[float, float | None]]) -> list[tuple[float, float]]:
    try:
        spells = [(float(start), math.inf if end is None else float(end)) for start, end in own]
    except TypeError, ValueError:
        raise SaflError(f"Client {client}'s spells must be a list of (start, end).") from None
    for start, end in spells:
        if not (0 <= start <= end and start < math.inf):
            raise SaflError(
                f"Client {client} has a spell from {start:g} to {end:g}. It must start at 0 or "
                "later, and not end before that."
            )
    return [(_ticks(start), _ticks(end)) for start, end in spells]


def _edges(spells: list[tuple[float, float]]) -> list[float]:
    """Spells that touch or overlap become one."""
    edges: list[float] = []
    for start, end in sorted(spells):
        if edges and start <= edges[-1]:
            edges[-1] = max(edges[-1], end)
        elif start < end:
            edges += [start, end]
    return edges
