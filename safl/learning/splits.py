"""Which rows each client holds."""

import math
from functools import lru_cache
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from safl.errors import SaflError
from safl.learning.catalog import DATASETS
from safl.learning.data import Data
from safl.seeds import keyed_rng

if TYPE_CHECKING:
    from safl.experiment import Experiment

Rows = NDArray[np.intp]

HELD_OUT_SHARE = 0.2
MAX_ATTEMPTS = 5000


class Shard(NamedTuple):
    train: Rows
    held_out: Rows


def dirichlet_rows(
    labels: NDArray[Any], num_clients: int, alpha: float, min_rows: int, seed: int
) -> list[Rows]:
    """AFL-Sim's label-skewed split: each class is dealt out in Dirichlet(alpha) proportions.

    All classes are dealt again until every client has `min_rows`.
    """
    if num_clients * min_rows > len(labels):
        raise SaflError(
            f"{len(labels):,} rows cannot give {num_clients} clients {min_rows} each (a batch), "
            f"at alpha {alpha} or any other. Use fewer clients or a smaller batch."
        )
    rng = np.random.default_rng(seed)
    classes = [np.flatnonzero(labels == label) for label in np.unique(labels)]
    for _ in range(MAX_ATTEMPTS):
        dealt = []
        for rows in classes:
            shuffled = rng.permutation(rows)
            cuts = (np.cumsum(rng.dirichlet([alpha] * num_clients)) * len(rows)).astype(int)[:-1]
            dealt.append((shuffled, np.diff(cuts, prepend=0, append=len(rows))))
        sizes = np.sum([counts for _, counts in dealt], axis=0)
        if sizes.min() >= min_rows:
            owners = np.concatenate([np.repeat(range(num_clients), counts) for _, counts in dealt])
            every_row = np.concatenate([shuffled for shuffled, _ in dealt])
            return np.split(every_row[np.argsort(owners, kind="stable")], np.cumsum(sizes)[:-1])
    raise SaflError(
        f"In {MAX_ATTEMPTS:,} attempts, no Dirichlet split at alpha {alpha} gave each of "
        f"{num_clients} clients {min_rows} rows (a batch). Use a larger alpha, fewer clients or "
        "a smaller batch."
    )


def shards(experiment: "Experiment", data: Data | None = None) -> list[Shard]:
    """Each client's rows. Without `data` only their counts mean anything, and those are right."""
    alpha = experiment.dirichlet_alpha if experiment.data_distribution == "dirichlet" else None
    source = data or experiment.dataset_name
    return _shards(source, experiment.num_clients, alpha, experiment.batch_size, experiment.seed)


@lru_cache(maxsize=32)
def _shards(
    source: Data | str, num_clients: int, alpha: float | None, batch_size: int, seed: int
) -> list[Shard]:
    labels = source.train.labels if isinstance(source, Data) else DATASETS[source].sorted_labels()
    if alpha is None:
        # The rows of a shuffled FederatedDataset's IidPartitioner, without its two-second import.
        parts = np.array_split(np.random.default_rng(seed).permutation(len(labels)), num_clients)
    else:
        parts = dirichlet_rows(labels, num_clients, alpha, max(batch_size, 2), seed)
    return [_hold_out(rows, seed, client) for client, rows in enumerate(parts)]


def _hold_out(rows: Rows, seed: int, client: int) -> Shard:
    shuffled = keyed_rng(seed, "hold-out", client).permutation(rows)
    held_out = math.ceil(round(HELD_OUT_SHARE * len(rows), 6))
    return Shard(train=shuffled[held_out:], held_out=shuffled[:held_out])
