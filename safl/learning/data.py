"""Finds a data set, decodes it once into a cache, and maps it into each process from there."""

import hashlib
import json
import os
import shutil
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path
from typing import Any
from uuid import uuid4

import numpy as np

from safl.errors import SaflError
from safl.files import atomic_folder, cache_root
from safl.learning.catalog import (
    BOSTON,
    DATASETS,
    KDD,
    MNIST_5K,
    DatasetSpec,
    defaults_of,
    is_app,
    is_own,
)
from safl.learning.examples import Examples, Splits

_CACHE_FORMAT, _IMAGE_CACHE_FORMAT = 2, 3
_EMBEDDED = (MNIST_5K, BOSTON)
FEW_ROWS = 60


@dataclass(frozen=True)
class Data:
    """A decoded data set. It is only a path, so it is cheap to send to another process."""

    folder: Path

    @property
    def train(self) -> Examples:
        return _map(self.folder, "train")

    @property
    def test(self) -> Examples:
        return _map(self.folder, "test")

    @property
    def about(self) -> dict[str, str | bool]:
        """A `fingerprint` of inputs and labels, and whether the source was `lossy`."""
        return json.loads((self.folder / "about.json").read_text())

    @classmethod
    def write(cls, folder: Path, splits: Splits) -> Data:
        with atomic_folder(folder, replace=False) as draft:
            for split, examples in {"train": splits.train, "test": splits.test}.items():
                for name, values in examples._asdict().items():
                    np.save(draft / f"{split}-{name}.npy", np.ascontiguousarray(values))
            about = {"fingerprint": splits.fingerprint, "lossy": splits.lossy}
            (draft / "about.json").write_text(json.dumps(about))
        return cls(folder)


class DataInMemory(Data):
    """A few rows, for this process alone."""

    def __init__(self, examples: Examples) -> None:
        super().__init__(Path(uuid4().hex))  # it only tells them from others
        self._examples = examples

    @property
    def train(self) -> Examples:
        return self._examples

    test = train


class AppData(Data):
    """It has no rows, as an app's own code loads them."""

    @property
    def about(self) -> dict[str, str | bool]:
        return {"fingerprint": "", "lossy": False}


@lru_cache(maxsize=8)
def _map(folder: Path, split: str) -> Examples:
    arrays = (np.load(folder / f"{split}-{name}.npy", mmap_mode="r") for name in Examples._fields)
    return Examples(*map(np.asarray, arrays))


def spec_of(name: str) -> DatasetSpec:
    """A set that is not built in has to be loaded for this."""
    is_known = name in DATASETS or is_app(name)
    return defaults_of(name) if is_known else _measured(name, load_data(name))


@lru_cache(maxsize=8)
def _measured(name: str, data: Data) -> DatasetSpec:
    (inputs, labels), test_labels = data.train, data.test.labels
    counts, model = [len(labels)], "linear"
    classes = max(labels.max(), test_labels.max()) + 1 if labels.dtype == np.int64 else 0
    if classes and labels.ndim == 1:
        counts = np.bincount(labels, minlength=max(classes, 2)).tolist()
        model = "cnn" if inputs.ndim == 4 else "logistic"
    return replace(
        defaults_of(name),
        row_shape=inputs.shape[1:],
        row_type=str(inputs.dtype),
        rows_per_class=tuple(counts),
        test_rows=len(test_labels),
        model=model,
        vocabulary=int(classes) * (labels.ndim > 1),
    )


def load_data(name: str, fingerprint: str | None = None) -> Data:
    """From the folder SAFL_DATA_DIR/`name` if that variable is set, and otherwise from its source.

    On another machine, `fingerprint` makes sure that its copy is the server's.
    """
    data = AppData(Path()) if is_app(name) else _find_or_decode(name)
    if fingerprint and fingerprint != data.about["fingerprint"]:
        raise SaflError(f"This node's {name} is not the server's. Give every node the same copy.")
    return data


def data_at_hand(name: str, downloaded: bool = True) -> Data | None:
    """The data set, if it is embedded, in a local folder or, with `downloaded`, in the cache."""
    folder = local_source(name) or (downloaded and cache_folder(name))
    return load_data(name) if name in _EMBEDDED or (folder and folder.exists()) else None


def needs_download(name: str) -> bool:
    is_here = name in _EMBEDDED or is_own(name) or is_app(name) or local_source(name)
    return not (is_here or cache_folder(name).exists())


def few_rows(name: str) -> Data:
    """For trials. A built-in set's are synthetic, as its stored runs must open without it."""
    spec, rng = spec_of(name), np.random.default_rng(0)
    if name not in DATASETS:
        inputs, labels = load_data(name).train
        rows = rng.integers(len(labels), size=FEW_ROWS)
        return DataInMemory(Examples(inputs[rows], labels[rows]))
    labels = np.minimum(rng.integers(10, size=FEW_ROWS), 3)  # skewed, so that there is a lesson
    inputs = rng.integers(256, size=(FEW_ROWS, *spec.row_shape), dtype=np.uint8)
    if spec.row_type != "uint8":
        inputs = inputs / np.float32(255)
    labels = labels % len(spec.rows_per_class) if spec.has_classes else labels.astype(np.float32)
    return DataInMemory(Examples(inputs, labels))


def cache_folder(name: str, source: Path | None = None) -> Path:
    paths = [source, *sorted(source.rglob("*"))] if source else []
    files = [(p, p.stat().st_size, p.stat().st_mtime_ns) for p in paths if p.is_file()]
    version = _CACHE_FORMAT if name in DATASETS or is_own(name) else _IMAGE_CACHE_FORMAT
    digest = hashlib.sha256(repr([version, name, source, files]).encode()).hexdigest()[:12]
    return cache_root() / f"{slug(name)}-{digest}"


def slug(name: str) -> str:
    """The end of a name, in characters that any file may have."""
    words = name.partition("?")[0].rstrip("/").rpartition("/")[2]
    return "".join(c if c.isalnum() or c in "-_" else "-" for c in words)[:40]


def _find_or_decode(name: str) -> Data:
    source = local_source(name)
    if source and not source.exists():
        raise SaflError(
            f"SAFL_DATA_DIR is set, but {source} does not exist. Put the data set there, or "
            "unset SAFL_DATA_DIR to download it."
        )
    folder = cache_folder(name, source)
    if is_cached(folder):
        return Data(folder)
    from safl.learning import sources

    return Data.write(folder, sources.read(name, source))


def is_cached(folder: Path) -> bool:
    """A damaged copy is removed, so that it is made again."""
    files = tuple(
        (file.name, file.stat().st_size, file.stat().st_mtime_ns) for file in folder.glob("*")
    )
    if files and _is_whole(folder, files):
        return True
    if files:
        _map.cache_clear()
        shutil.rmtree(folder, ignore_errors=True)
    return False


@lru_cache(maxsize=32)
def _is_whole(folder: Path, files: tuple[Any, ...]) -> bool:
    """It reads every row only once after they were written, and then notes their state."""
    _map.cache_clear()
    data, note = Data(folder), folder.with_name(f".{folder.name}.checked")
    try:
        if not (note.exists() and note.read_text() == repr(sorted(files))):
            if Splits(data.train, data.test).fingerprint != data.about["fingerprint"]:
                return False
            with suppress(OSError):  # the cache may be read-only
                note.write_text(repr(sorted(files)))
    except FileNotFoundError, EOFError, KeyError, ValueError:
        return False
    return True


def local_source(name: str) -> Path | None:
    path = name.partition("?")[0]
    if name in _EMBEDDED or is_own(name) or is_app(name):
        return None
    if name not in DATASETS and Path(path).is_dir():
        return Path(path).resolve()
    root = os.environ.get("SAFL_DATA_DIR")
    path = "tabular/kddcup99.parquet" if name == KDD else path
    return Path(root).expanduser().resolve() / path if root else None
