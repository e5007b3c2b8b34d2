"""Which rows each client holds."""

import math
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from safl.errors import SaflError
from safl.learning.catalog import DatasetSpec, is_app
from safl.learning.data import Data
from safl.learning.partition import Rows as Rows
from safl.learning.partition import dealt_rows
from safl.learning.settings import DataSettings
from safl.seeds import keyed_rng

MAX_ATTEMPTS = 5000
# If so many attempts have each left so many clients short, the others would fail too.
_TELLING_ATTEMPTS, _HOPELESSLY_MANY = 100, 12
_BATCHES_OF_AN_APP = 100  # in a task, for its time. Only the app knows its shards.
_GAUSSIAN_SPREAD = 0.3
_FEWEST_GAUSSIAN_ROWS = 20


class Shard(NamedTuple):
    train: Rows
    held_out: Rows


def dirichlet_rows(
    labels: NDArray[Any], num_clients: int, alpha: float, min_rows: int, seed: int
) -> list[Rows]:
    """AFL-Sim's label-skewed split: each class is dealt out in Dirichlet(alpha) proportions.

    All classes are dealt again until every client has `min_rows`. If that is hopeless, as with a
    small alpha and many clients, the small shards are filled up from the large ones.
    """
    if num_clients * min_rows > len(labels):
        raise SaflError(
            f"{len(labels):,} rows cannot give {num_clients} clients {min_rows} each (a batch), "
            f"at alpha {alpha} or any other. Use fewer clients or a smaller batch."
        )
    rng = np.random.default_rng(seed)
    classes = [np.flatnonzero(labels == label) for label in np.unique(labels)]
    fewest_short = num_clients
    for attempt in range(MAX_ATTEMPTS):
        dealt = []
        for rows in classes:
            shuffled = rng.permutation(rows)
            cuts = (np.cumsum(rng.dirichlet([alpha] * num_clients)) * len(rows)).astype(int)[:-1]
            dealt.append((shuffled, np.diff(cuts, prepend=0, append=len(rows))))
        counts = np.array([counts for _, counts in dealt])
        fewest_short = min(fewest_short, int((counts.sum(0) < min_rows).sum()))
        if not fewest_short or (attempt >= _TELLING_ATTEMPTS and fewest_short >= _HOPELESSLY_MANY):
            break
    _fill_up(counts, min_rows)
    owners = np.concatenate([np.repeat(range(num_clients), each) for each in counts])
    every_row = np.concatenate([shuffled for shuffled, _ in dealt])
    return np.split(every_row[np.argsort(owners, kind="stable")], np.cumsum(counts.sum(0))[:-1])


def _fill_up(counts: NDArray[Any], min_rows: int) -> None:
    """`counts` is by class and client. A client gets more of its main class, to keep the skew."""
    sizes = counts.sum(0)
    for client in np.flatnonzero(sizes < min_rows):
        while (lacking := min_rows - sizes[client]) > 0:
            spare = np.minimum(counts, np.maximum(sizes - min_rows, 0))
            label = np.lexsort([spare.max(1), counts[:, client], spare.any(1)])[-1]
            moved = min(lacking, spare[label, giver := spare[label].argmax()])
            counts[label, [giver, client]] += -moved, moved
            sizes[[giver, client]] += -moved, moved


def gaussian_rows(spec: DatasetSpec, num_clients: int, batch_size: int, seed: int) -> list[Rows]:
    """SAFA's split: consecutive blocks, with sizes that are normal about an equal share.

    SAFA counts a share of the test rows toward each shard, which must reach a batch and 20 rows.
    """
    fewest = max(_FEWEST_GAUSSIAN_ROWS, batch_size) / (spec.rows + spec.test_rows)
    rng = keyed_rng(seed, "shard sizes")
    sizes, too_small = np.empty(num_clients), np.ones(num_clients, dtype=bool)
    for _ in range(MAX_ATTEMPTS if num_clients * fewest <= 1 else 0):
        sizes[too_small] = rng.normal(1, _GAUSSIAN_SPREAD, too_small.sum())
        too_small = (sizes <= 0) | (sizes < fewest * sizes.sum())
        if not too_small.any():
            counts = np.maximum((sizes / sizes.sum() * spec.rows).astype(int), 2)
            return np.split(np.arange(spec.rows), np.cumsum(counts)[:-1])
    raise SaflError(
        f"{spec.title} is too small for a Gaussian split that gives {num_clients} clients a batch "
        f"({batch_size}) and {_FEWEST_GAUSSIAN_ROWS} rows each. Use fewer clients or a smaller "
        "batch."
    )


class _Split(NamedTuple):
    """The settings that shards depend on."""

    num_clients: int
    data_distribution: str
    dirichlet_alpha: float
    batch_size: int
    held_out_share: float
    slow_only_labels: int
    number_slow: int
    partition: str | None


def shards(settings: DataSettings, data: Data | None = None) -> list[Shard]:
    """Each client's rows. Without `data` only their counts mean anything, and those are right."""
    if is_app(settings.dataset_name):
        rows = np.arange(_BATCHES_OF_AN_APP * settings.batch_size)
        return [Shard(rows, rows[:1])] * settings.num_clients
    split = _Split(*(getattr(settings, name) for name in _Split._fields))
    split = split if split.slow_only_labels else split._replace(number_slow=0)
    seed = settings.seed if settings.split_seed is None else settings.split_seed
    if settings.partition:
        return _own_shards(settings.dataset_name, split, seed)
    return _shards(settings.dataset, data, split, seed)


@lru_cache(maxsize=32)
def _own_shards(dataset_name: str, split: _Split, seed: int) -> list[Shard]:
    parts = dealt_rows(str(split.partition), dataset_name)
    return [_hold_out(rows, split.held_out_share, seed, n) for n, rows in enumerate(parts)]


@lru_cache(maxsize=32)
def _shards(spec: DatasetSpec, data: Data | None, split: _Split, seed: int) -> list[Shard]:
    spec.check_clients(split.num_clients)
    labels = data.train.labels if data else spec.sorted_labels()
    parts = (_with_slow_only if split.slow_only_labels else _deal)(spec, labels, split, seed)
    share = split.held_out_share
    return [_hold_out(rows, share, seed, client) for client, rows in enumerate(parts)]


def _deal(spec: DatasetSpec, labels: NDArray[Any], split: _Split, seed: int) -> list[Rows]:
    clients, batch_size = split.num_clients, split.batch_size
    if split.data_distribution == "iid":
        # The rows of a shuffled FederatedDataset's IidPartitioner, without its two-second import.
        return np.array_split(np.random.default_rng(seed).permutation(len(labels)), clients)
    if split.data_distribution == "gaussian":
        return gaussian_rows(spec, clients, batch_size, seed)
    if spec.has_classes:
        return dirichlet_rows(labels, clients, split.dirichlet_alpha, max(batch_size, 2), seed)
    raise SaflError(f"A Dirichlet split needs classes, and {spec.title} has none. Use gaussian.")


def _with_slow_only(
    spec: DatasetSpec, labels: NDArray[Any], split: _Split, seed: int
) -> list[Rows]:
    """The other classes are dealt as usual, and then the slow clients share the first ones."""
    is_theirs = labels < split.slow_only_labels
    others = np.flatnonzero(~is_theirs)
    if not split.number_slow or split.data_distribution == "gaussian":
        raise SaflError("slow-only-labels needs slow clients, and an iid or dirichlet split.")
    if not spec.has_classes or len(others) < 2 * split.num_clients:
        raise SaflError(
            f"slow-only-labels ({split.slow_only_labels}) leaves too few of {spec.title}'s "
            f"classes for {split.num_clients} clients. Use fewer of either."
        )
    parts = [others[rows] for rows in _deal(spec, labels[others], split, seed)]
    theirs = keyed_rng(seed, "slow-only labels").permutation(np.flatnonzero(is_theirs))
    for client, rows in enumerate(np.array_split(theirs, split.number_slow)):
        parts[client] = keyed_rng(seed, "mix", client).permutation([*parts[client], *rows])
    return parts


def _hold_out(rows: Rows, share: float, seed: int, client: int) -> Shard:
    if not share:
        return Shard(train=rows, held_out=rows[:0])
    shuffled = keyed_rng(seed, "hold-out", client).permutation(rows)
    held_out = min(max(math.ceil(round(share * len(rows), 6)), 1), len(rows) - 1)
    return Shard(train=shuffled[held_out:], held_out=shuffled[:held_out])
