"""Tells a strategy's settings from its state, by its attributes."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from safl.server import codec
from safl.server.roster import Roster

# A resumed run may have other limits and wait for other nodes.
_MAY_CHANGE = {"max_seconds", "min_available_nodes", "timeout"}
_OF_THE_CALL = {"given", "is_started"}


class StrategyState:
    """What strategies remember between rounds, such as a server optimiser's moments.

    Scalars that an object starts with are its settings. Its state is every other attribute
    that holds plain data or arrays, and any scalar that has changed since.
    """

    def __init__(self, parts: Sequence[object]) -> None:
        self._parts = parts
        self._initial = [
            {
                name: value
                for name, value in _attributes(part).items()
                if type(value) in codec.SCALARS
            }
            for part in parts
        ]

    @property
    def settings(self) -> dict[str, Any]:
        scalars = {name: value for initial in self._initial for name, value in initial.items()}
        kept = {name: value for name, value in scalars.items() if name not in _MAY_CHANGE}
        return {"strategy": [type(part).__name__ for part in self._parts], **kept}

    def is_storable(self) -> bool:
        return all(
            callable(value)
            or isinstance(value, Path | Roster)
            or any(value is part for part in self._parts)
            or codec.can_store(value)
            for part in self._parts
            for value in _attributes(part).values()
        )

    def snapshot(self) -> list[dict[str, Any]]:
        return [
            {
                name: value
                for name, value in _attributes(part).items()
                if not (name in initial and initial[name] is value) and codec.can_store(value)
            }
            for part, initial in zip(self._parts, self._initial, strict=True)
        ]

    def restore(self, states: list[dict[str, Any]]) -> None:
        for part, state in zip(self._parts, states, strict=True):
            vars(part).update(state)


def _attributes(part: object) -> dict[str, Any]:
    return {name: value for name, value in vars(part).items() if name not in _OF_THE_CALL}
