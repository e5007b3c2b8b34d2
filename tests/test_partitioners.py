import numpy as np
import pytest
from datasets import Dataset
from flwr_datasets.partitioner import Partitioner

import safl
from safl.learning.splits import shards


def rows_of(partitioner, labels, shuffle_seed=None):
    dataset = Dataset.from_dict({"row": range(len(labels)), "label": labels})
    partitioner.dataset = dataset if shuffle_seed is None else dataset.shuffle(seed=shuffle_seed)
    assert isinstance(partitioner, Partitioner)
    return [partitioner.load_partition(i)["row"][:] for i in range(partitioner.num_partitions)]


def test_the_dirichlet_split_follows_afl_sims_recipe():
    labels, rng = np.arange(90) % 3, np.random.default_rng(5)
    attempts, expected = 0, [[]]
    while min(map(len, expected)) < 15:
        attempts, expected = attempts + 1, [[], [], [], []]
        for label in range(3):
            rows = np.flatnonzero(labels == label)
            rng.shuffle(rows)
            cuts = np.floor(np.cumsum(rng.dirichlet([0.3] * 4)) * 30).astype(int)[:-1]
            for client, piece in enumerate(np.split(rows, cuts)):
                expected[client] += piece.tolist()
    assert attempts > 1
    assert rows_of(safl.DirichletPartitioner(4, "label", 0.3, 15, seed=5), labels) == expected


@pytest.mark.parametrize("alpha", [0.01, 100])
def test_partitions_are_disjoint_and_cover_all(alpha):
    parts = rows_of(safl.DirichletPartitioner(2, alpha=alpha), [0, 1] * 50)
    assert sorted(parts[0] + parts[1]) == list(range(100))
    assert min(map(len, parts)) >= 32


def test_an_impossible_split_says_why_and_an_unlikely_one_is_filled_up():
    with pytest.raises(safl.SaflError, match="200 rows cannot give 50 clients 32"):
        rows_of(safl.DirichletPartitioner(50, "label", 0.01, 32), [0, 1] * 100)
    parts = rows_of(safl.DirichletPartitioner(50, "label", 0.01, 4), [0, 1] * 100)
    assert list(map(len, parts)) == [4] * 50


@pytest.mark.parametrize("split", ["iid", "dirichlet"])
def test_an_experiment_has_the_partitioners_rows_and_holds_out_a_fifth(split):
    experiment = safl.Experiment(dataset_name="mnist-5k", num_clients=7, data_distribution=split)
    labels = experiment.dataset.sorted_labels()
    if split == "iid":
        parts = rows_of(safl.IidPartitioner(7), labels, shuffle_seed=experiment.seed)
    else:
        parts = rows_of(safl.DirichletPartitioner(7, seed=experiment.seed), labels)
    for part, shard in zip(parts, shards(experiment), strict=True):
        assert sorted(part) == sorted([*shard.train, *shard.held_out])
        assert len(shard.held_out) == -(-len(part) // 5)


@pytest.mark.parametrize("labels", [[[0, 1]] * 40, [0.5] * 40, [None, 1] * 20])
def test_labels_that_are_not_one_class_each_are_refused(labels):
    partitioner = safl.DirichletPartitioner(2, min_partition_size=1)
    partitioner.dataset = Dataset.from_dict({"label": labels})
    with pytest.raises(safl.SaflError, match="one class for each row"):
        partitioner.load_partition(0)
