"""Turns fleet files into settings: each client's task times, speed, links and spells."""

import math
from collections import defaultdict
from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any

from safl.errors import SaflError
from safl.fleet.file import parse_fleet
from safl.fleet.table import (
    LINKS,
    RATES,
    SPELL,
    NumberReader,
    Row,
    client_name,
    has_times,
    natural_order,
    read,
    rows_of,
)
from safl.settings import kebab

ByClient = dict[str, Any]


def settings_in(paths: Sequence[Path], node_poll_seconds: float) -> dict[str, Any]:
    """The files are joined by their clients' names."""
    clients: set[str] = set()
    found: dict[str, tuple[Path, ByClient]] = {}
    for path in paths:
        named, figures = read(path, lambda text: _parse(text, node_poll_seconds))
        if twice := sorted(figures.keys() & found.keys()):
            raise SaflError(f"{found[twice[0]][0]} and {path} both give {kebab(twice[0])}.")
        clients |= named
        found |= {setting: (path, values) for setting, values in figures.items()}
    order = sorted(clients, key=natural_order)
    settings: dict[str, Any] = {"num_clients": len(order)}
    for setting, (path, values) in found.items():
        if setting != "fleet_spells" and len(values) < len(order):
            lacking = next(name for name in order if name not in values)
            raise SaflError(f"{path}: client {lacking} has no {kebab(setting)}, and others do.")
        settings[setting] = tuple(map(values.get, order))
    return settings


@lru_cache(maxsize=4)  # a sweep reads the same files for each of its runs
def _parse(text: str, node_poll_seconds: float) -> tuple[set[str], dict[str, ByClient]]:
    separator, rows = rows_of(text)
    if not rows:
        raise SaflError("it has a header, but no task or client.")
    columns, number = next(iter(rows.values())).keys(), NumberReader(separator, rows)
    clients = {line: client_name(line, row) for line, row in rows.items()}
    is_timed = has_times(columns)
    rates = (name for name in (LINKS if is_timed else RATES) if name in columns)
    figures = {name: _rates(name, clients, number) for name in rates}
    if is_timed:
        figures["fleet_seconds"] = parse_fleet(text, node_poll_seconds)
    elif columns & SPELL:
        figures["fleet_spells"] = _spells(rows, clients, number)
    if not any(figures.values()):
        raise SaflError("it names clients, but has no figure for any.")
    return set(clients.values()), {name: values for name, values in figures.items() if values}


def _rates(column: str, clients: dict[int, str], number: NumberReader) -> ByClient:
    """A client with many rows may have its figure in one of them, or in all."""
    rates: ByClient = {}
    for line, name in clients.items():
        if math.isnan(rate := number(line, column, optional=True)):
            continue
        if not 0 < rate < math.inf:
            raise SaflError(f"row {line}: `{column}` is {rate:g}, not a number above 0.")
        if rates.setdefault(name, rate) != rate:
            raise SaflError(
                f"row {line}: client {name} has `{column}` {rate:g}, and {rates[name]:g} above."
            )
    return rates


def _spells(rows: dict[int, Row], clients: dict[int, str], number: NumberReader) -> ByClient:
    spells = defaultdict[str, list[tuple[float, float]]](list)
    for line, row in rows.items():
        if any(map(row.get, SPELL)):
            start, end = number(line, "start"), number(line, "end")
            if end < start or start == math.inf:
                raise SaflError(f"row {line}: the spell ends before it starts.")
            spells[clients[line]].append((start, end))
    return {
        name: tuple((start, None if end == math.inf else end) for start, end in sorted(own))
        for name, own in spells.items()
    }
