"""A finished run, and its folder on disk. docs/results.md describes the format."""

import json
import platform
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
from flwr.app import Array, ArrayRecord
from flwr.serverapp.strategy import Result
from joblib import cpu_count

from safl.errors import SaflError
from safl.experiment import Experiment
from safl.files import atomic_file
from safl.learning.catalog import DATASETS, defaults_of
from safl.learning.data import Data
from safl.server.tables import ROUND_COLUMNS, UPDATE_COLUMNS, SemiAsyncResult, Tables, read_csv

FORMAT_VERSION = 3
RUNNING = "running"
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
        title, data = defaults_of(self.experiment.dataset_name).title, self.provenance["data"]
        if data is None and self.experiment.fleet_seconds:
            return "no training, task times from a fleet file"
        if data is None:
            return f"no training, sizes as for {title}"
        # Other sets may be JPEG files from the start.
        is_copy = data["lossy"] and self.experiment.dataset_name in DATASETS
        return f"{title} (lossy JPEG copy)" if is_copy else title

    @property
    def has_failed(self) -> bool:
        """Whether it stopped for want of working clients, or aggregated nothing."""
        ended_well = self.stop_reason in ("completed", "max_seconds")
        return not (ended_well and self.rounds["updates"].any())

    def save(self, folder: Path | str) -> None:
        folder = Path(folder)
        folder.mkdir(parents=True, exist_ok=True)
        about = {"format": FORMAT_VERSION, "stop_reason": self.stop_reason, **self.provenance}
        # Whenever a kill comes, run.json says "running" over any files that are not whole.
        if self.stop_reason == RUNNING:
            _write_json(folder / "run.json", about)
        _write_json(folder / "config.json", self.experiment.settings())
        self.write_csv(folder)
        _write_json(folder / "run.json", about)

    @staticmethod
    def load(folder: Path | str) -> "Run":
        folder = Path(folder)
        about = read_about(folder)
        with _reading(folder):
            return Run(
                experiment=Experiment.from_settings(
                    json.loads((folder / "config.json").read_bytes())
                ),
                rounds=read_csv(folder / "rounds.csv", ROUND_COLUMNS),
                updates=read_csv(folder / "updates.csv", UPDATE_COLUMNS),
                stop_reason=about.pop("stop_reason"),
                provenance=about,
            )


@dataclass(kw_only=True, repr=False, eq=False)
class RunResult(Run, Result):
    """A run that is also a Flower Result, with the final model in `arrays`."""

    def save(self, folder: Path | str) -> None:
        Path(folder).mkdir(parents=True, exist_ok=True)
        arrays: dict[str, Any] = {name: array.numpy() for name, array in self.arrays.items()}
        with atomic_file(Path(folder) / "model.npz") as file:
            np.savez(file, **arrays)
        super().save(folder)


def as_run(experiment: Experiment, data: Data | None, result: SemiAsyncResult) -> RunResult:
    # On the virtual clock an error reply can only come from the model or the training step.
    if experiment.runtime == "virtual" and (result.updates["outcome"] == "error").any():
        raise SaflError("Training raised an exception; the warnings above say why.")
    return RunResult(**vars(result), experiment=experiment, provenance=provenance(experiment, data))


def load_result(folder: Path) -> SemiAsyncResult:
    """The tables and the model of a run that another process saved."""
    run = Run.load(folder)
    with np.load(folder / "model.npz") as arrays:
        model = ArrayRecord({name: Array(arrays[name]) for name in arrays.files})
    return SemiAsyncResult(
        model, rounds=run.rounds, updates=run.updates, stop_reason=run.stop_reason
    )


def read_about(folder: Path) -> dict[str, Any]:
    with _reading(folder):
        about = json.loads((folder / "run.json").read_bytes())
        is_newer = (found := about.pop("format")) > FORMAT_VERSION
    if is_newer:
        raise NewerFormatError(
            f"{folder} has run format {found}, and this safl reads up to {FORMAT_VERSION}. "
            "Upgrade safl."
        )
    return about


def provenance(experiment: Experiment, data: Data | None) -> dict[str, Any]:
    return {
        "clock": "virtual" if experiment.runtime == "virtual" else "wall",
        "seed": experiment.seed,
        "data": data.about if data else None,
        "finished_at": time.time(),
        **environment(experiment.device),
    }


@cache
def environment(device: str) -> dict[str, Any]:
    versions = {name: version(name) for name in ("safl", "flwr", "torch", "numpy")}
    hardware = f"{platform.system()} {platform.machine()}, {cpu_count()} cores"
    if device != "cpu":
        from torch import cuda

        hardware += f", {cuda.get_device_name(device) if device.startswith('cuda') else device}"
    return {"versions": {"python": platform.python_version(), **versions}, "hardware": hardware}


def _write_json(path: Path, content: dict[str, Any]) -> None:
    with atomic_file(path) as file:
        file.write(json.dumps(content, indent=1).encode() + b"\n")


@contextmanager
def _reading(folder: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise SaflError(f"{folder} does not hold a readable run: {error}") from error
