"""Keeps a run's tables and state on disk, so that a kill at any moment can be resumed."""

import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

from safl.errors import SaflError
from safl.files import atomic_file
from safl.server import codec
from safl.server.tables import Tables

FORMAT_VERSION = 1
FILE = "checkpoint.npz"

# Saving rewrites whole files. This budget keeps it from outgrowing a run of very many rounds.
_FREE_SECONDS = 2.0
_SHARE_OF_RUN = 0.1

# A resumed run may have other limits and wait for other nodes.
_MAY_CHANGE = {"max_seconds", "min_available_nodes"}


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
        return saved["state"]

    def save_if_affordable(
        self, state: Callable[[], dict[str, Any]], tables: Callable[[], Tables]
    ) -> None:
        began = time.monotonic()
        if self._seconds_saving > _FREE_SECONDS + _SHARE_OF_RUN * (began - self._started):
            return
        with atomic_file(self._folder / FILE) as file:
            codec.dump(
                {"format": FORMAT_VERSION, "identity": self._identity, "state": state()}, file
            )
        self.save_tables(tables())
        self._seconds_saving += time.monotonic() - began

    def save_tables(self, tables: Tables) -> None:
        tables.write_csv(self._folder)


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
