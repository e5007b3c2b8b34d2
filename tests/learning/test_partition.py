"""A user's split of the rows, and Dirichlet splits that need filling up."""

import numpy as np
import pytest
from datasets import Dataset, Features, Image, Value
from flwr_datasets import partitioner as flower
from PIL.Image import new as new_image

import safl
from safl.learning.data import load_data
from safl.learning.splits import dirichlet_rows, shards

DIGITS = safl.Experiment(dataset_name="mnist-5k", model="logistic", num_server_rounds=2)
WRITERS = np.array(["ann", "bob", "cy"])[np.arange(4000) % 3]


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setattr("safl.learning.partition.cache_root", lambda: tmp_path / "cache")
    safl.learning.splits._own_shards.cache_clear()


def rows_of(experiment):
    return [sorted(np.concatenate(shard)) for shard in shards(experiment)]


def test_ids_give_the_clients_in_their_order_and_the_stored_run_opens(tmp_path):
    experiment = DIGITS.replace(partition=WRITERS.tolist())
    assert rows_of(experiment) == [list(range(first, 4000, 3)) for first in range(3)]
    (run,) = safl.sweep(experiment, run_id=[2], store=tmp_path / "store")
    assert set(run.updates["examples"]) == {1066, 1067}
    (folder,) = (tmp_path / "store").glob("[!.]*")
    assert safl.Run.load(folder).experiment == run.experiment
    assert experiment != DIGITS.replace(partition=np.roll(WRITERS, 1))


def test_a_partitioner_gives_the_shards_of_a_federated_dataset():
    def pathological():
        return flower.PathologicalPartitioner(5, "label", 2, "deterministic")

    labels, theirs = load_data("mnist-5k").train.labels, pathological()
    theirs.dataset = Dataset.from_dict({"label": labels, "row": range(4000)}).shuffle(42)
    rows = rows_of(DIGITS.replace(partition=pathological()))
    assert rows == [sorted(theirs.load_partition(client)["row"][:]) for client in range(5)]
    assert [len(set(labels[each])) for each in rows] == [2] * 5


def test_an_image_set_is_split_by_its_own_column(tmp_path):
    columns = {"image": [new_image("L", (4, 4), n) for n in range(12)], "label": [0, 1] * 6}
    kinds = Features(image=Image(), label=Value("int64"), writer=Value("string"))
    rows = Dataset.from_dict(columns | {"writer": list("aaaaabbbbbbc")}, kinds)
    for split in ("train", "test"):
        rows.to_parquet(tmp_path / "set" / f"{split}.parquet")
    by_writer = flower.NaturalIdPartitioner("writer")
    experiment = DIGITS.replace(dataset_name=str(tmp_path / "set"), partition=by_writer)
    assert sorted(rows_of(experiment)) == [[0, 1, 2, 3, 4], [5, 6, 7, 8, 9, 10], [11]]
    assert safl.run(experiment).rounds["evaluated_clients"].tolist() == [2, 2]


def test_a_machine_without_it_deals_a_reference_again_and_refuses_the_rest(tmp_path):
    given = [DIGITS.replace(partition=each) for each in (f"{__name__}:WRITERS", WRITERS[::-1])]
    for file in (tmp_path / "cache" / "partitions").iterdir():
        file.unlink()
    by_name, by_value = (safl.Experiment.from_settings(each.settings()) for each in given)
    assert len(rows_of(by_name)) == 3
    with pytest.raises(safl.SaflError, match="not in this machine's cache"):
        rows_of(by_value)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"partition": [0, 1]}, "each of mnist-5k's 4,000 training rows"),
        ({"partition": "iid"}, "a flwr-datasets partitioner"),
        ({"partition": [None, *WRITERS[1:]]}, "Row 0 has no client id"),
        ({"partition": flower.IidPartitioner}, "a new partitioner"),
        ({"partition": flower.NaturalIdPartitioner("writer")}, "whose columns are label"),
        ({"partition": flower.DirichletPartitioner(50, "label", 0.001, 0)}, "no rows"),
        ({"partition": WRITERS, "num_clients": 4}, "has 3 clients"),
        ({"partition": WRITERS, "data_distribution": "dirichlet"}, "would do nothing"),
    ],
)
def test_a_bad_partition_is_refused_with_its_cause(settings, cause):
    with pytest.raises(safl.SaflError, match=cause):
        safl.run(DIGITS.replace(**settings))


@pytest.mark.parametrize(("alpha", "clients"), [(0.05, 100), (0.1, 500)])
def test_a_very_skewed_dirichlet_split_has_a_batch_for_all_and_stays_skewed(alpha, clients):
    labels = np.repeat(np.arange(10), 5000)
    parts = dirichlet_rows(labels, clients, alpha, 32, seed=1)
    assert sorted(np.concatenate(parts)) == list(range(50_000))
    assert min(map(len, parts)) == 32
    main_shares = [np.bincount(labels[rows]).max() / len(rows) for rows in parts]
    assert np.mean(main_shares) > 0.65
