"""A user's split of the rows. It is dealt once, and then known by a name that changes with it."""

import hashlib
import re
from copy import deepcopy
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from safl import own_code
from safl.errors import SaflError
from safl.files import atomic_file, cache_root
from safl.learning.catalog import DATASETS, is_own
from safl.learning.data import load_data, local_source, spec_of

Rows = NDArray[np.intp]

_NAME = re.compile(r"(?P<label>.*)@(?P<clients>\d+)x(?P<digest>[0-9a-f]{12})")
_ROW = "safl-row"
_SHUFFLE_SEED = 42  # FederatedDataset's, so that the shards are those of a Flower app


class Dealt(str):
    """A partition's name. It remembers what was given, in case the data set changes."""

    given: Any
    dataset_name: str

    def __reduce__(self) -> Any:
        return str, (str(self),)

    def __deepcopy__(self, memo: Any) -> Dealt:
        return self


def deal(given: Any, dataset_name: str) -> str:
    """`given` is a partitioner, an id for each training row, a reference to one, or a name."""
    if isinstance(given, Dealt) and given.dataset_name != dataset_name:
        given = given.given
    if isinstance(given, str) and _NAME.fullmatch(given):
        return given
    source = own_code.resolve(given) if own_code.is_reference(given) else given
    is_partitioner = hasattr(source, "load_partition")
    shards = (_by_partitioner if is_partitioner else _by_id)(source, dataset_name)
    sizes, rows = np.array(list(map(len, shards))), np.concatenate(shards).astype(np.int64)
    if not sizes.all():
        raise SaflError(
            f"The partition gives client {sizes.argmin()} no rows. Ask it for at least one each, "
            "or use data-distribution=dirichlet, which fills up small shards."
        )
    total = spec_of(dataset_name).rows
    label = given if isinstance(given, str) else type(source).__name__ if is_partitioner else "ids"
    digest = hashlib.sha256(b"%d " % total + sizes.tobytes() + rows.tobytes()).hexdigest()[:12]
    name = Dealt(f"{label}@{len(sizes)}x{digest}")
    name.given, name.dataset_name = given, dataset_name
    _file(name).parent.mkdir(parents=True, exist_ok=True)
    with atomic_file(_file(name)) as file:
        np.savez(file, sizes=sizes, rows=rows, total=total)
    return name


def clients_in(name: str) -> int:
    return int(_parts(name)["clients"])


def dealt_rows(name: str, dataset_name: str) -> list[Rows]:
    if not _file(name).exists():
        label = _parts(name)["label"]
        if not (own_code.is_reference(label) and deal(label, dataset_name) == name):
            raise SaflError(
                f"The partition {name} is not in this machine's cache. Give it again, and for "
                "other machines as module:name, with a seed."
            )
    with np.load(_file(name)) as saved:
        if saved["total"] != spec_of(dataset_name).rows:
            raise SaflError(f"The partition {name} was not made for {dataset_name}.")
        return np.split(saved["rows"], np.cumsum(saved["sizes"])[:-1])


def _parts(name: str) -> re.Match[str]:
    if not (parts := _NAME.fullmatch(name)):
        raise SaflError(f"{name!r} is not the name of a partition.")
    return parts


def _file(name: str) -> Path:
    return cache_root() / "partitions" / f"{_parts(name)['digest']}.npz"


def _by_id(given: Any, dataset_name: str) -> list[Rows]:
    spec = spec_of(dataset_name)
    ids = np.asarray(given)
    if ids.shape != (spec.rows,):
        found = f"ids of the shape {ids.shape}" if ids.ndim else f"{given!r:.60}"
        raise SaflError(
            "partition must be a flwr-datasets partitioner, or a client id for each of "
            f"{spec.title}'s {spec.rows:,} training rows, not {found}."
        )
    clients, _ = pd.factorize(ids, sort=True)
    if clients.min() < 0:
        raise SaflError(f"Row {clients.argmin()} has no client id in the partition.")
    return np.split(np.argsort(clients, kind="stable"), np.cumsum(np.bincount(clients))[:-1])


def _by_partitioner(given: Any, dataset_name: str) -> list[Rows]:
    if isinstance(given, type) or given.is_dataset_assigned():
        raise SaflError("partition must be a new partitioner, which has no data set yet.")
    table = _columns(dataset_name)
    try:
        partitioner = deepcopy(given)
        partitioner.dataset = table.add_column(_ROW, np.arange(len(table))).shuffle(_SHUFFLE_SEED)
        parts = map(partitioner.load_partition, range(partitioner.num_partitions))
        return [part.with_format("numpy", [_ROW])[:][_ROW] for part in parts]
    except Exception as error:  # each partitioner refuses in its own way
        raise SaflError(
            f"{type(given).__name__} could not split {spec_of(dataset_name).title}, whose columns "
            f"are {', '.join(table.column_names)}: {error}"
        ) from error


def _columns(dataset_name: str) -> Any:
    """All but the inputs. A set on the hub may have its writers among them."""
    from datasets import Dataset

    if dataset_name in DATASETS or is_own(dataset_name):
        return Dataset.from_dict({"label": load_data(dataset_name).train.labels})
    from safl.learning.hub import columns_beside_images

    return columns_beside_images(dataset_name, local_source(dataset_name))
