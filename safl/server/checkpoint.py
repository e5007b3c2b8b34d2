"""Keeps a run's tables and state on disk, so that a kill at any moment can be resumed."""

import time
from collections.abc import Callable
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

from safl.errors import SaflError
from safl.files import atomic_file
from safl.server import codec
from safl.server.identity import Identity
from safl.server.strategy_state import StrategyState
from safl.server.tables import TABLE_FILES, Tables

FORMAT_VERSION = 4
FILE = "checkpoint.npz"

# Saving rewrites whole files. This budget keeps it from outgrowing a run of very many rounds.
_FREE_SECONDS = 2.0
_SHARE_OF_RUN = 0.1


class Checkpoints:
    def __init__(self, folder: Path, identity: Identity) -> None:
        self._path, self._identity = folder / FILE, identity
        self._started = time.monotonic()
        self._seconds_saving = 0.0
        folder.mkdir(parents=True, exist_ok=True)

    def load(self, strategy: StrategyState) -> dict[str, Any] | None:
        path = self._path
        if not path.exists():
            taken = [name for name in TABLE_FILES if path.with_name(name).exists()]
            if taken and not self._identity.is_vouched_for:
                raise SaflError(
                    f"{path.parent} has a {taken[0]} that is not this run's. Use another folder."
                )
            return None
        try:
            saved = codec.load(path)
            version, identity, state = saved["format"], saved["identity"], saved["state"]
        except (BadZipFile, EOFError, KeyError, TypeError, ValueError) as error:
            raise SaflError(f"{path} is not a checkpoint ({error}). Use another folder.") from None
        if version > FORMAT_VERSION:
            raise SaflError(f"{path} has checkpoint format {version}. Upgrade safl to read it.")
        if version < 3:
            raise SaflError(f"{path} is from before safl's first release. Use another folder.")
        if version == 3:
            identity["strategy"] = identity["strategy"][0]
        if difference := self._identity.difference_from(identity):
            raise SaflError(f"{path} is of a run with {difference}")
        return _from_format_3(state, strategy) if version == 3 else state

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
            self._write(state)
        self.save_tables(tables())
        self._seconds_saving += time.monotonic() - began

    def save_tables(self, tables: Tables) -> None:
        if not (self._path.exists() or self._identity.is_vouched_for):
            self._write(None)  # it shows whose tables these are
        tables.write_csv(self._path.parent)

    def _write(self, state: dict[str, Any] | None) -> None:
        saved = {"format": FORMAT_VERSION, "identity": self._identity.lasting, "state": state}
        with atomic_file(self._path) as file:
            codec.dump(saved, file)


def _from_format_3(state: dict[str, Any], strategy: StrategyState) -> dict[str, Any]:
    """There the strategy kept the earlier models, and had no parts."""
    models = state["strategy"][0].pop("_models", {})
    return state | {"models": models, "strategy": strategy.sorted_by_owner(state["strategy"])}
