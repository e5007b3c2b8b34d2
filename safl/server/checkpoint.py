"""Keeps a run's tables and state on disk, so that a kill at any moment can be resumed."""

import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

from safl.errors import SaflError
from safl.files import atomic_file
from safl.server import codec
from safl.server.roster import Roster
from safl.server.tables import Tables

FORMAT_VERSION = 3
FILE = "checkpoint.npz"

# Saving rewrites whole files. This budget keeps it from outgrowing a run of very many rounds.
_FREE_SECONDS = 2.0
_SHARE_OF_RUN = 0.1

# A resumed run may have other limits and wait for other nodes.
_MAY_CHANGE = {"max_seconds", "min_available_nodes", "timeout"}


class Checkpoints:
    def __init__(self, folder: Path, identity: dict[str, Any]) -> None:
        self._folder = folder
        self._identity = identity
        self._started = time.monotonic()
        self._seconds_saving = 0.0
        folder.mkdir(parents=True, exist_ok=True)

    def load(self) -> dict[str, Any] | None:
        path = self._folder / FILE
        if not path.exists():
            return None
        try:
            saved = codec.load(path)
            version, identity = saved["format"], saved["identity"]
        except (BadZipFile, EOFError, KeyError, TypeError, ValueError) as error:
            raise SaflError(f"{path} is not a checkpoint ({error}). Use another folder.") from None
        if version > FORMAT_VERSION:
            raise SaflError(f"{path} has checkpoint format {version}. Upgrade safl to read it.")
        # Only shared keys count, so that a setting which a later release adds is no obstacle.
        if changed := [key for key, now in self._identity.items() if identity.get(key, now) != now]:
            raise SaflError(
                f"{path} is of a run with another {changed[0]}. Restore it, or change folder."
            )
        state = saved["state"]
        for migrate in (_from_format_1, _from_format_2)[version - 1 :]:
            state = migrate(state)
        return state

    def save(
        self,
        snapshot: Callable[[], dict[str, Any] | None],
        tables: Callable[[], Tables],
        at_any_cost: bool = False,
    ) -> None:
        began = time.monotonic()
        budget = _FREE_SECONDS + _SHARE_OF_RUN * (began - self._started)
        if self._seconds_saving > budget and not at_any_cost:
            return
        if state := snapshot():
            with atomic_file(self._folder / FILE) as file:
                codec.dump(
                    {"format": FORMAT_VERSION, "identity": self._identity, "state": state}, file
                )
        self.save_tables(tables())
        self._seconds_saving += time.monotonic() - began

    def save_tables(self, tables: Tables) -> None:
        tables.write_csv(self._folder)


def _from_format_1(state: dict[str, Any]) -> dict[str, Any]:
    """Format 1 had no queue of replies, and no task that crashes."""
    if grid := state["link"]:
        grid["pending"] = [(*task, False) for task in grid["pending"]]
    return state | {"queue": []}


def _from_format_2(state: dict[str, Any]) -> dict[str, Any]:
    """Format 2 had no evaluation by time, so the time of the last one does not matter."""
    last = max([0, *state["central_metrics"], *state["evaluated_clients"]])
    return state | {"evaluated": (last, 0.0)}


class StrategyState:
    """What strategies remember between rounds, such as a server optimiser's moments.

    Scalars that an object starts with are its settings. Its state is every other attribute
    that holds plain data or arrays, and any scalar that has changed since.
    """

    def __init__(self, parts: Sequence[object]) -> None:
        self._parts = parts
        self._initial = [
            {name: value for name, value in vars(part).items() if type(value) in codec.SCALARS}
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
            for value in vars(part).values()
        )

    def snapshot(self) -> list[dict[str, Any]]:
        return [
            {
                name: value
                for name, value in vars(part).items()
                if not (name in initial and initial[name] is value) and codec.can_store(value)
            }
            for part, initial in zip(self._parts, self._initial, strict=True)
        ]

    def restore(self, states: list[dict[str, Any]]) -> None:
        for part, state in zip(self._parts, states, strict=True):
            vars(part).update(state)
