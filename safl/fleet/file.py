"""Reads observed task times from a CSV file: `client` and `seconds`, or a run's updates.csv."""

import csv
import io
import math
import re
from collections import defaultdict
from collections.abc import Iterator
from functools import lru_cache, partial
from pathlib import Path
from statistics import median
from unicodedata import normalize

from safl.errors import SaflError

MAX_BYTES = 20_000_000

FleetSeconds = tuple[tuple[float | None, ...], ...]
"""Each client's task times in order. None is a task that was never answered."""

Row = dict[str, str]

_SEPARATORS = ",;\t|"
_SUMMARY = r"((grand |sub)?totals?|sum|average|avg|mean|median|min|max):?"
_LAYOUTS = ({"client", "seconds"}, {"client", "sent_at", "arrived_at"})


def pickup_wait(idle_seconds: float, node_poll_seconds: float) -> float:
    """How long a task waits for a node that has polled at this interval since its reply."""
    return node_poll_seconds - idle_seconds % node_poll_seconds if node_poll_seconds else 0.0


def read_fleet(path: Path, node_poll_seconds: float = 0.0) -> dict[str, tuple[float | None, ...]]:
    """Task times by client name, in natural order: client2 comes before client10."""
    try:
        if path.stat().st_size > MAX_BYTES:
            raise SaflError(f"{path} is over {MAX_BYTES:,} bytes. Keep a sample of its tasks.")
        text = path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise SaflError(
            f"Could not read the fleet file {path.absolute()}: {error.strerror}."
        ) from None
    except UnicodeDecodeError:
        raise SaflError(f"{path} is not UTF-8 text. Save it as CSV UTF-8.") from None
    try:
        return parse_fleet(text, node_poll_seconds)
    except (SaflError, csv.Error) as error:
        raise SaflError(f"{path}: {error}") from None


@lru_cache(maxsize=2)  # a sweep reads the same file for each of its runs
def parse_fleet(text: str, node_poll_seconds: float) -> dict[str, tuple[float | None, ...]]:
    separator, rows = _rows(text)
    if not rows:
        raise SaflError("it has a header, but no task.")
    number = _NumberReader(separator, rows)
    by_client = defaultdict[str, list[int]](list)
    for line, row in rows.items():
        by_client[_client_name(line, row)].append(line)
    if "seconds" in next(iter(rows.values())):
        times = {
            name: [number(line, "seconds") for line in lines] for name, lines in by_client.items()
        }
    else:
        times = _observed(by_client, rows, number, node_poll_seconds)
    return {
        name: tuple(None if seconds == math.inf else round(seconds, 6) for seconds in times[name])
        for name in sorted(times, key=_natural_order)
    }


def _rows(text: str) -> tuple[str, dict[int, Row]]:
    """The separator, and the rows below the header by line number."""
    lines = io.StringIO(text, newline="").readlines()
    for start, line in enumerate(lines[:1000]):
        for separator in _SEPARATORS:
            header = _cells(
                next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])
            )
            if any(layout <= set(header) for layout in _LAYOUTS):
                return separator, _below(header, lines, start + 1, separator)
    raise SaflError("no row has the column names `client` and `seconds`.")


def _below(header: list[str], lines: list[str], start: int, separator: str) -> dict[int, Row]:
    if repeated := [name for name in ("client", "seconds") if header.count(name) > 1]:
        raise SaflError(f"row {start} has two columns named `{repeated[0]}`.")
    rows = {}
    for line, cells in _records(lines, start, separator):
        if not any(cells) or cells == header or (cells[0].startswith("#") and not any(cells[1:])):
            continue
        if any(cells[len(header) :]) or (header[-1] == "" and any(cells[header.index("", 1) :])):
            raise SaflError(
                f"row {line} has more cells than the header. With decimal commas, separate "
                "the columns with semicolons."
            )
        rows[line] = dict.fromkeys(header, "") | dict(zip(header, cells, strict=False))
    return rows


def _records(lines: list[str], start: int, separator: str) -> Iterator[tuple[int, list[str]]]:
    """Each with the line on which it begins. A stray quote would swallow the rows below it."""
    read = partial(csv.reader, delimiter=separator, skipinitialspace=True)
    reader, first = read(lines[start:]), start
    try:
        for cells in reader:
            if (end := start + reader.line_num) > first + 1:
                next(read(lines[first:end], strict=True))
            yield first + 1, _cells(cells)
            first = end
    except csv.Error:
        raise SaflError(f'row {first + 1} opens a quote (") that it does not close.') from None


def _cells(row: list[str]) -> list[str]:
    return [" ".join(normalize("NFKC", cell).split()).casefold() for cell in row]


def _client_name(line: int, row: Row) -> str:
    if not row["client"]:
        raise SaflError(f"row {line} has no client.")
    if re.fullmatch(_SUMMARY, row["client"]):
        raise SaflError(f"row {line} looks like a summary. Delete it, or rename that client.")
    whole = re.fullmatch(r"0*(\d+)(?:[.,]0+)?", row["client"])  # 7, 07 and 7.0 are one client
    return whole[1] if whole else row["client"]


def _natural_order(name: str) -> list[tuple[int, str]]:
    parts = [part.lstrip("0") if part.isdigit() else part for part in re.split(r"(\d+)", name)]
    return [(len(part) if part.isdigit() else 0, part) for part in parts]


class _NumberReader:
    """Reads a file's times with one decimal mark, or refuses where that is not clear."""

    def __init__(self, separator: str, rows: dict[int, Row]) -> None:
        self._rows = rows
        columns = ("seconds", "sent_at", "earliest_at", "arrived_at", "duration")
        cells = [row[name] for row in rows.values() for name in columns if name in row]
        # 1,234 and 1.234 may be thousands, so they show nothing about the decimal mark.
        self._clear = {
            mark for cell in cells if not _is_grouped(cell) for mark in ",." if mark in cell
        }
        self._all = {mark for cell in cells for mark in ",." if mark in cell}
        self._usual = {";": ",", ",": "."}.get(separator, ".")

    def __call__(self, line: int, column: str, optional: bool = False) -> float:
        cell = self._rows[line].get(column, "")
        if optional and not cell:
            return math.nan
        if _is_grouped(cell) and (
            len(self._all) > 1 or cell[-4] not in {*self._clear, self._usual}
        ):
            raise SaflError(
                f"row {line}: {cell!r} could be a decimal or a thousands mark. Write times with "
                "one decimal mark and no thousands mark."
            )
        try:
            seconds = float(cell.replace(",", ".").replace("_", "?"))
        except ValueError:
            seconds = math.nan
        if not (0 <= seconds <= 1e9 or seconds == math.inf):
            raise SaflError(f"row {line}: `{column}` is {cell!r}, not a number of 0 or more.")
        return seconds


def _is_grouped(cell: str) -> bool:
    return re.fullmatch(r"[1-9]\d{0,2}[.,]\d{3}", cell) is not None


def _observed(
    by_client: dict[str, list[int]], rows: dict[int, Row], number: _NumberReader, node_poll: float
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
    lines: list[int], rows: dict[int, Row], number: _NumberReader, node_poll: float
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
