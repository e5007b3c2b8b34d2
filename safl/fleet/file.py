"""Reads observed task times from a CSV file: `client` and `seconds`, or a run's updates.csv."""

import math
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from statistics import median

from safl.errors import SaflError
from safl.fleet.table import NumberReader, Row, client_name, has_times, natural_order, read, rows_of


def pickup_wait(idle_seconds: float, node_poll_seconds: float) -> float:
    """How long a task waits for a node that has polled at this interval since its reply."""
    return node_poll_seconds - idle_seconds % node_poll_seconds if node_poll_seconds else 0.0


def read_fleet(path: Path, node_poll_seconds: float = 0.0) -> dict[str, tuple[float | None, ...]]:
    """Task times by client name, in natural order: client2 comes before client10."""
    return read(path, lambda text: parse_fleet(text, node_poll_seconds))


def parse_fleet(text: str, node_poll_seconds: float) -> dict[str, tuple[float | None, ...]]:
    separator, rows = rows_of(text)
    if not rows:
        raise SaflError("it has a header, but no task.")
    if not has_times(next(iter(rows.values()))):
        raise SaflError("no row has the column names `client` and `seconds`.")
    number = NumberReader(separator, rows)
    by_client = defaultdict[str, list[int]](list)
    for line, row in rows.items():
        by_client[client_name(line, row)].append(line)
    if "seconds" in next(iter(rows.values())):
        times = {
            name: [number(line, "seconds") for line in lines] for name, lines in by_client.items()
        }
    else:
        times = _observed(by_client, rows, number, node_poll_seconds)
    return {
        name: tuple(None if seconds == math.inf else round(seconds, 6) for seconds in times[name])
        for name in sorted(times, key=natural_order)
    }


def _observed(
    by_client: dict[str, list[int]], rows: dict[int, Row], number: NumberReader, node_poll: float
) -> dict[str, list[float]]:
    """When each reply of a run was ready, which the server knew only to within a poll."""
    windows = {
        name: list(_windows(lines, rows, number, node_poll)) for name, lines in by_client.items()
    }
    if silent := [name for name, found in windows.items() if not found]:
        raise SaflError(f"client {silent[0]} finished no task. Remove its rows, or run for longer.")
    # A first task is not typical: it includes start-up, and an unknown wait for the node.
    typical = [window for found in windows.values() for window in found[1:]]
    excess = [max(low - own, 0) for low, _, own in typical if own >= 0]
    transport = median(excess or [0.0])

    def ready(low: float, high: float, own: float) -> float:
        # A node's polls are counted from this middle, so another guess would add up over tasks.
        if math.isnan(own) or (node_poll and own < low):
            return (low + high) / 2
        low = min(max(low, own), high)
        return min(max(own + transport, low), (low + high) / 2)

    times = {name: [ready(*window) for window in found] for name, found in windows.items()}
    for name, ((_, _, own), *later) in windows.items():
        if node_poll and not later and own >= 0:
            times[name].append(own + transport)
    return times


def _windows(
    lines: list[int], rows: dict[int, Row], number: NumberReader, node_poll: float
) -> Iterator[tuple[float, float, float]]:
    """For each task: the least and the most that it can have taken, and the client's own time."""
    replied_at = None
    for line in lines:
        outcome = rows[line].get("outcome", "")
        if outcome == "timeout":
            yield math.inf, math.inf, math.nan
        if outcome not in ("", "aggregated", "undrafted", "too_stale", "unused", "unfinished"):
            continue
        sent, arrived = number(line, "sent_at"), number(line, "arrived_at", optional=True)
        if math.isnan(arrived):
            continue
        if arrived < sent:
            raise SaflError(f"row {line}: the reply arrived before its task was sent.")
        earliest = min(arrived, number(line, "earliest_at", optional=True))  # min() passes over NaN
        start = sent + (0 if replied_at is None else pickup_wait(sent - replied_at, node_poll))
        yield (
            max(earliest - start, 0),
            max(arrived - start, 0),
            number(line, "duration", optional=True),
        )
        replied_at = (earliest + arrived) / 2
