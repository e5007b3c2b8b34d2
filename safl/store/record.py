"""A finished run, and its folder on disk. docs/results.md describes the format."""

import hashlib
import json
import platform
import time
import zipfile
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
from safl.experiments.assembly import strategy_parameters
from safl.experiments.experiment import Experiment
from safl.files import atomic_file
from safl.learning.catalog import DATASETS, defaults_of
from safl.learning.data import Data
from safl.server import checkpoint
from safl.server.tables import (
    ROUND_COLUMNS,
    TABLE_FILES,
    UPDATE_COLUMNS,
    SemiAsyncResult,
    Tables,
    read_csv,
)
from safl.store import earlier

FORMAT_VERSION = 5
RUNNING = "running"
FILES = ("config.json", "run.json", "rounds.csv", "updates.csv", "model.npz")


class NewerFormatError(SaflError):
    """A run that a later release wrote. It is never overwritten."""


@dataclass(kw_only=True, repr=False, eq=False)
class Run(Tables):
    """An experiment's `rounds` and `updates` tables, and where they came from."""

    experiment: Experiment
    provenance: dict[str, Any]

    def __post_init__(self) -> None:
        self.experiment = self.experiment.as_recorded()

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
        ended_well = self.stop_reason in ("completed", "max_seconds", "should_stop")
        return not (ended_well and self.rounds["updates"].any())

    def save(self, folder: Path | str) -> None:
        folder = Path(folder)
        refuse_others_files(folder)
        folder.mkdir(parents=True, exist_ok=True)
        about = {"format": FORMAT_VERSION, "stop_reason": RUNNING, **self.provenance}
        # Whenever a kill comes, run.json says "running" over any files that are not whole.
        _write_json(folder / "run.json", about)
        written = self._write_files(folder)
        if self.stop_reason != RUNNING:
            checksums = {name: _checksum(folder / name) for name in written}
            ending = {"stop_reason": self.stop_reason, "checksums": checksums}
            _write_json(folder / "run.json", about | ending)

    def _write_files(self, folder: Path) -> list[str]:
        _write_json(folder / "config.json", self.experiment.settings())
        self.write_csv(folder)
        return ["config.json", *TABLE_FILES]

    @staticmethod
    def load(folder: Path | str) -> Run:
        folder = Path(folder)
        about = read_about(folder)
        with _reading(folder):
            checksums = about.pop("checksums", {})
            for name, checksum in checksums.items():
                is_there = name != "model.npz" or (folder / name).exists()  # it may have been moved
                if name in FILES and is_there and _checksum(folder / name) != checksum:
                    raise ValueError(f"{name} is not as it was written")
            run = Run(
                experiment=Experiment.from_settings(
                    json.loads((folder / "config.json").read_bytes())
                ),
                rounds=read_csv(folder / "rounds.csv", ROUND_COLUMNS),
                updates=read_csv(folder / "updates.csv", UPDATE_COLUMNS),
                stop_reason=about.pop("stop_reason"),
                provenance=about,
            )
            if not (
                checksums or run.stop_reason == RUNNING or earlier.is_whole(run, run.experiment)
            ):
                raise ValueError("one of its tables is cut short")
        return run


@dataclass(kw_only=True, repr=False, eq=False)
class RunResult(Run, Result):
    """A run that is also a Flower Result, with the final model in `arrays`."""

    def _write_files(self, folder: Path) -> list[str]:
        # np.savez would take an array named "file" for its own argument.
        with atomic_file(folder / "model.npz") as file, zipfile.ZipFile(file, "w") as archive:
            for name, array in self.arrays.items():
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    np.save(member, array.numpy())
        return [*super()._write_files(folder), "model.npz"]


def refuse_others_files(folder: Path) -> None:
    """Only safl's own run.json shows that files with its names are safl's."""
    taken = [name for name in (*FILES, checkpoint.FILE) if (folder / name).exists()]
    try:
        if taken:
            read_about(folder)
    except NewerFormatError:
        raise
    except SaflError:
        raise SaflError(
            f"{folder} already has a {taken[0]}, and no run.json of safl's shows that safl wrote "
            "it. Move it, or choose another folder."
        ) from None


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
        if not (is_newer or about.keys() >= {"stop_reason", "clock", "finished_at"}):
            raise ValueError("run.json is not safl's")
    if is_newer:
        raise NewerFormatError(
            f"{folder} has run format {found}, and this safl reads up to {FORMAT_VERSION}. "
            "Upgrade safl."
        )
    return earlier.provenance_from_format_3(about)


def provenance(experiment: Experiment, data: Data | None) -> dict[str, Any]:
    return {
        "clock": "virtual" if experiment.runtime == "virtual" else "wall",
        "seed": experiment.seed,
        "parameters": strategy_parameters(experiment),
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


def _checksum(path: Path) -> str:
    content = path.read_bytes()
    if path.suffix != ".npz":  # Git may give a text file the line ends of another system
        content = content.replace(b"\r\n", b"\n")
    return hashlib.sha256(content).hexdigest()[:16]


def _write_json(path: Path, content: dict[str, Any]) -> None:
    with atomic_file(path) as file:
        file.write(json.dumps(content, indent=1).encode() + b"\n")


@contextmanager
def _reading(folder: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise SaflError(f"{folder} does not hold a readable run: {error}") from error
