"""A Flower app's folder: its pyproject.toml, its text, and its two components."""

import hashlib
import os
import pkgutil
import sys
import tomllib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from importlib import invalidate_caches
from pathlib import Path
from typing import Any

from safl.errors import SaflError, unknown

MAX_FILES = 100_000
_SOURCE = {".py", ".toml", ".yaml", ".yml", ".json"}
_DATA = {".csv", ".tsv", ".txt", ".jsonl", ".parquet", ".npy", ".npz", ".pt", ".safetensors"}
_USUAL_NODES, _USUAL_ROUNDS = 10, 3

_imported: set[str] = set()  # the modules of the app that was loaded last


@dataclass(frozen=True)
class Project:
    folder: Path

    @property
    def declared(self) -> dict[str, Any]:
        """Its `tool.flwr` table."""
        file = self.folder / "pyproject.toml"
        try:
            flower = tomllib.loads(file.read_text("utf-8-sig"))["tool"]["flwr"]
            for component in ("serverapp", "clientapp"):
                flower["app"]["components"][component]
        except (OSError, ValueError) as error:
            raise SaflError(
                f"app must be a Flower app's folder. Could not read {file}: {error}"
            ) from None
        except KeyError, TypeError:
            raise SaflError(
                f"{file} names no serverapp and clientapp under [tool.flwr.app.components]."
            ) from None
        return flower

    @property
    def num_nodes(self) -> int:
        federations = self.declared.get("federations", {})
        options = federations.get(federations.get("default"), {}).get("options", {})
        return options.get("num-supernodes", _USUAL_NODES)

    def run_config(self, changes: Mapping[str, Any] | None) -> dict[str, Any]:
        config = dict(_flat(self.declared["app"].get("config", {})))
        for key in (changes or {}).keys() - config.keys():
            raise unknown("key of app-config", key, config)
        return config | dict(changes or {})

    def likely_rounds(self, changes: Mapping[str, Any] | None) -> int:
        """Only its ServerApp knows, and Flower's templates take it from this key."""
        rounds = self.run_config(changes).get("num-server-rounds")
        return rounds if isinstance(rounds, int) and rounds > 0 else _USUAL_ROUNDS

    def digest(self) -> str:
        """Of its source by content, and of its data files by size and time."""
        summary = hashlib.sha256()
        for count, file in enumerate(self._files()):
            if count > MAX_FILES:
                raise SaflError(f"{self.folder} has over {MAX_FILES:,} files. Move its data away.")
            if file.suffix in _SOURCE | _DATA:
                about = file.stat().st_size, file.stat().st_mtime_ns
                content = file.read_bytes() if file.suffix in _SOURCE else about
                summary.update(repr((file.relative_to(self.folder).parts, content)).encode())
        return summary.hexdigest()[:16]

    def load(self, component: str) -> Any:
        """Imported afresh, so that an edit counts and nothing is left of another run."""
        reference = self.declared["app"]["components"][component]
        own = [name for name, module in list(sys.modules.items()) if self._holds(name, module)]
        for name in {*own, *_imported}:
            sys.modules.pop(name, None)
        sys.path[:] = [str(self.folder), *(each for each in sys.path if each != str(self.folder))]
        invalidate_caches()
        _imported.clear()
        try:
            return pkgutil.resolve_name(reference)
        except Exception as error:  # its modules may raise anything
            raise SaflError(
                f"Could not load the app's {reference} ({type(error).__name__}: {error}). What it "
                "depends on must be installed beside safl."
            ) from error
        finally:
            _imported.update(n for n, module in list(sys.modules.items()) if self._holds(n, module))

    def _holds(self, name: str, module: Any) -> bool:
        """Whether it is one of the packages that the components are in, or lies beside them."""
        top = name.partition(".")[0]
        file = vars(module).get("__file__") if hasattr(module, "__dict__") else None
        homes = (f"{self.folder}{os.sep}{top}{end}" for end in (".py", os.sep))
        return top != "safl" and isinstance(file, str) and file.startswith(tuple(homes))

    def _files(self) -> Iterator[Path]:
        for folder, inner, files in self.folder.walk():
            if "pyvenv.cfg" in files or "run.json" in files:  # an environment, or a run of safl's
                inner.clear()
                continue
            inner[:] = sorted(name for name in inner if not name.startswith((".", "safl-runs")))
            yield from (folder / name for name in sorted(files) if not name.startswith("."))


def _flat(table: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in table.items():
        if isinstance(value, dict):
            yield from _flat(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value
