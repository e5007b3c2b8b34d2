"""A finished run, and its folder on disk. docs/results.md describes the format."""

import json
import platform
import time
from dataclasses import dataclass
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from flwr.serverapp.strategy import Result
from joblib import cpu_count

from safl.errors import SaflError
from safl.experiment import Experiment
from safl.learning.data import Data
from safl.server.tables import ROUND_COLUMNS, UPDATE_COLUMNS, Tables, tidy

FORMAT_VERSION = 1
FILES = ("config.json", "run.json", "rounds.csv", "updates.csv", "model.npz")


class NewerFormatError(SaflError):
    """A run that a later release wrote. It is never overwritten."""


@dataclass(kw_only=True, repr=False, eq=False)
class Run(Tables):
    """An experiment's `rounds` and `updates` tables, and where they came from."""

    experiment: Experiment
    provenance: dict[str, Any]

    @property
    def data_title(self) -> str:
        title, data = self.experiment.dataset.title, self.provenance["data"]
        if data is None:
            return f"no training, sizes as for {title}"
        return f"{title} (lossy JPEG copy)" if data["lossy"] else title

    def save(self, folder: Path | str) -> None:
        folder = Path(folder)
        folder.mkdir(parents=True, exist_ok=True)
        about = {"format": FORMAT_VERSION, "stop_reason": self.stop_reason, **self.provenance}
        for name, content in {"config.json": self.experiment.settings(), "run.json": about}.items():
            (folder / name).write_text(json.dumps(content, indent=1) + "\n")
        for name, table in {"rounds.csv": self.rounds, "updates.csv": self.updates}.items():
            table.to_csv(folder / name, index=False, float_format=_shortest)

    @staticmethod
    def load(folder: Path | str) -> "Run":
        folder = Path(folder)
        try:
            about = json.loads((folder / "run.json").read_bytes())
            if (found := about.pop("format")) > FORMAT_VERSION:
                raise NewerFormatError(
                    f"{folder} has run format {found}, and this safl reads up to "
                    f"{FORMAT_VERSION}. Upgrade safl."
                )
            return Run(
                experiment=Experiment(**json.loads((folder / "config.json").read_bytes())),
                rounds=_read_table(folder / "rounds.csv", ROUND_COLUMNS),
                updates=_read_table(folder / "updates.csv", UPDATE_COLUMNS),
                stop_reason=about.pop("stop_reason"),
                provenance=about,
            )
        except NewerFormatError:
            raise
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise SaflError(f"{folder} does not hold a readable run: {error}") from error


@dataclass(kw_only=True, repr=False, eq=False)
class RunResult(Run, Result):
    """A run that is also a Flower Result, with the final model in `arrays`."""

    def save(self, folder: Path | str) -> None:
        super().save(folder)
        arrays: dict[str, Any] = {name: array.numpy() for name, array in self.arrays.items()}
        np.savez(Path(folder) / "model.npz", **arrays)


def provenance(experiment: Experiment, data: Data | None) -> dict[str, Any]:
    return {
        "clock": "virtual" if experiment.runtime == "virtual" else "wall",
        "seed": experiment.seed,
        "data": data.about if data else None,
        "finished_at": time.time(),
        **_environment(),
    }


@cache
def _environment() -> dict[str, Any]:
    versions = {name: version(name) for name in ("safl", "flwr", "torch", "numpy")}
    return {
        "versions": {"python": platform.python_version(), **versions},
        "hardware": f"{platform.system()} {platform.machine()}, {cpu_count()} cores",
    }


def _shortest(value: float) -> str:
    """Exact, and without the ".0" on counts that are floats only because some are missing."""
    return repr(float(value)).removesuffix(".0")


def _read_table(path: Path, columns: dict[str, str]) -> pd.DataFrame:
    return tidy(pd.read_csv(path, usecols=list(columns)), columns)
