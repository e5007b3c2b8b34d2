"""Tells a strategy's settings from its state, by its attributes."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from safl.server import codec

# A resumed run may have other limits and wait for other nodes.
_MAY_CHANGE = {"max_seconds", "min_available_nodes", "timeout"}
_OF_THE_CALL = {"given", "on_round", "options", "parts", "roster", "train_config"}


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
        strategy, *parts = (type(part).__name__ for part in self._parts)
        return {"strategy": strategy, "part of the strategy": parts, **kept}

    def is_storable(self) -> bool:
        return all(
            callable(value)
            or isinstance(value, Path)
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

    def sorted_by_owner(self, states: list[dict[str, Any]]) -> list[dict[str, Any]]:
        """Format 3 had the strategy's attributes, and perhaps one helper's, whatever their part."""
        owned: list[dict[str, Any]] = [{} for _ in self._parts]
        places = range(len(owned))
        for state, order in zip(states, (places, places[::-1]), strict=False):
            for name, value in state.items():
                owners = (place for place in order if hasattr(self._parts[place], name))
                owned[next(owners, order[0])][name] = value
        return owned


def _attributes(part: object) -> dict[str, Any]:
    return {name: value for name, value in vars(part).items() if name not in _OF_THE_CALL}
