"""Reads the rows and numbers of a fleet's CSV file, however a person or a program saved it."""

import csv
import io
import math
import re
from collections.abc import Callable, Collection, Iterator
from functools import partial
from pathlib import Path
from unicodedata import normalize

from safl.errors import SaflError

MAX_BYTES = 20_000_000

Row = dict[str, str]

LINKS = ("link_mbps", "down_mbps", "up_mbps")
RATES = ("batches_per_second", *LINKS)
TIMES = ({"seconds"}, {"sent_at", "arrived_at"})
SPELL = {"start", "end"}

_SEPARATORS = ",;\t|"
_SUMMARY = r"((grand |sub)?totals?|sum|average|avg|mean|median|min|max):?"
_LAYOUTS = (*TIMES, SPELL, *({name} for name in RATES))  # each beside `client`


def read[Parsed](path: Path, parse: Callable[[str], Parsed]) -> Parsed:
    try:
        if path.stat().st_size > MAX_BYTES:
            raise SaflError(f"{path} is over {MAX_BYTES:,} bytes. Keep a sample of its rows.")
        text = path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise SaflError(
            f"Could not read the fleet file {path.absolute()}: {error.strerror}."
        ) from None
    except UnicodeDecodeError:
        raise SaflError(f"{path} is not UTF-8 text. Save it as CSV UTF-8.") from None
    try:
        return parse(text)
    except (SaflError, csv.Error) as error:
        raise SaflError(f"{path}: {error}") from None


def rows_of(text: str) -> tuple[str, dict[int, Row]]:
    """The separator, and the rows below the header by line number."""
    lines = io.StringIO(text, newline="").readlines()
    for start, line in enumerate(lines[:1000]):
        for separator in _SEPARATORS:
            header = _cells(
                next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])
            )
            if "client" in header and any(each <= set(_names(header)) for each in _LAYOUTS):
                return separator, _below(header, lines, start + 1, separator)
    raise SaflError(
        "no row has the column names `client` and `seconds`, or `client` with `start` and `end`, "
        "`batches_per_second`, `down_mbps` or `up_mbps`."
    )


def _names(header: list[str]) -> list[str]:
    """`Up Mbps` and `up-mbps` are `up_mbps`."""
    return [re.sub("[ -]", "_", cell) for cell in header]


def has_times(columns: Collection[str]) -> bool:
    return any(layout <= set(columns) for layout in TIMES)


def _columns_in_use(columns: Collection[str]) -> tuple[str, ...]:
    """Beside a task's time, a start, an end and a speed would be that task's."""
    if has_times(columns):
        return ("seconds", "sent_at", "earliest_at", "arrived_at", "duration", *LINKS)
    return ("start", "end", *RATES)


def _below(header: list[str], lines: list[str], start: int, separator: str) -> dict[int, Row]:
    names = _names(header)
    if repeated := [name for name in ("client", *_columns_in_use(names)) if names.count(name) > 1]:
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
        rows[line] = dict.fromkeys(names, "") | dict(zip(names, cells, strict=False))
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


def client_name(line: int, row: Row) -> str:
    if not row["client"]:
        raise SaflError(f"row {line} has no client.")
    if re.fullmatch(_SUMMARY, row["client"]):
        raise SaflError(f"row {line} looks like a summary. Delete it, or rename that client.")
    whole = re.fullmatch(r"0*(\d+)(?:[.,]0+)?", row["client"])  # 7, 07 and 7.0 are one client
    return whole[1] if whole else row["client"]


def natural_order(name: str) -> list[tuple[int, str]]:
    parts = [part.lstrip("0") if part.isdigit() else part for part in re.split(r"(\d+)", name)]
    return [(len(part) if part.isdigit() else 0, part) for part in parts]


class NumberReader:
    """Reads a file's numbers with one decimal mark, or refuses where that is not clear."""

    def __init__(self, separator: str, rows: dict[int, Row]) -> None:
        self._rows = rows
        columns = _columns_in_use(next(iter(rows.values())))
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
                f"row {line}: {cell!r} could be a decimal or a thousands mark. Write numbers with "
                "one decimal mark and no thousands mark."
            )
        try:
            seconds = float(cell.replace(",", ".").replace("_", "?"))
        except ValueError:
            seconds = math.nan
        if 1e9 < seconds < math.inf:
            raise SaflError(
                f"row {line}: `{column}` is {cell!r}, which is over a billion. Count times in "
                "seconds from the start of the run."
            )
        if not seconds >= 0:
            raise SaflError(f"row {line}: `{column}` is {cell!r}, not a number of 0 or more.")
        return seconds


def _is_grouped(cell: str) -> bool:
    return re.fullmatch(r"[1-9]\d{0,2}[.,]\d{3}", cell) is not None
