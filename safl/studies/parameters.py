"""Checks the parameters that notebooks share."""

import re
from collections.abc import Collection, Iterable, Mapping
from itertools import islice
from typing import Any

from safl.errors import SaflError
from safl.experiment import by_field_name, kebab

_MOST_VALUES = 1000


def changes_from(
    seeds: int | None,
    rounds: int | None,
    settings: Mapping[str, Any] | None,
    fixed: Collection[str],
) -> dict[str, Any]:
    """The settings to change. Those in `fixed` are the study's own."""
    if seeds is not None and (not isinstance(seeds, int) or not 1 <= seeds <= 1000):
        raise SaflError(f"seeds is how many seeds to run, from 1 to 1000, not {seeds!r}.")
    if not isinstance(settings or {}, Mapping):
        raise SaflError(f"settings must be like {{'local-epochs': 2}}, not {settings!r}.")
    changes = by_field_name((settings or {}).items())
    if taken := changes.keys() & fixed:
        raise SaflError(
            f"The study sets {kebab(min(taken))} itself. Use the notebook's parameters."
        )
    return changes if rounds is None else changes | {"num_server_rounds": rounds}


def as_lists(**axes: Any) -> dict[str, Any]:
    """The axes that are given, each value once. A single value is a list of one."""
    lists = {name: _as_list(name, values) for name, values in axes.items() if values is not None}
    if not all(lists.values()):
        raise SaflError(f"Each of {', '.join(lists)} needs at least one value.")
    return lists


def _as_list(name: str, values: Any) -> list[Any]:
    if isinstance(values, str) and re.fullmatch(r"range\(\d+(, ?\d+)?(, ?[1-9]\d*)?\)", values):
        values = range(*map(int, re.findall(r"\d+", values)))  # as typed on a command line
    if isinstance(values, str | Mapping) or not isinstance(values, Iterable):
        return [values]
    first = list(islice(values.tolist() if hasattr(values, "tolist") else values, _MOST_VALUES + 1))
    if len(first) > _MOST_VALUES:
        raise SaflError(f"{name} has over {_MOST_VALUES:,} values. Use fewer.")
    return [value for index, value in enumerate(first) if value not in first[:index]]
