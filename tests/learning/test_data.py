import io
from dataclasses import replace

import numpy as np
import pytest
from datasets import Dataset, Features, Image, Value
from PIL import Image as Picture

import safl
from safl.learning import data
from safl.learning.catalog import CIFAR10, DATASETS
from safl.learning.splits import shards


@pytest.fixture
def write_cifar(tmp_path, monkeypatch):
    """Writes a 40-row stand-in for CIFAR-10 under SAFL_DATA_DIR, and returns its images."""
    monkeypatch.setenv("SAFL_DATA_DIR", str(tmp_path))
    monkeypatch.setenv("SAFL_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "arrow")
    monkeypatch.setitem(DATASETS, CIFAR10, replace(DATASETS[CIFAR10], rows_per_class=(4,) * 10))

    def write(rows=40, kind="PNG"):
        images = np.random.default_rng(0).integers(256, size=(rows, 32, 32, 3), dtype=np.uint8)
        files = [io.BytesIO() for _ in images]
        for image, file in zip(images, files, strict=True):
            Picture.fromarray(image).save(file, kind)
        columns = {"img": [file.getvalue() for file in files], "label": np.arange(rows) % 10}
        table = Dataset.from_dict(columns, Features({"img": Image(), "label": Value("int64")}))
        for split in ("train", "test"):
            table.to_parquet(tmp_path / CIFAR10 / f"{split}.parquet")
        return images

    return write


def test_the_embedded_digits_are_stratified_and_disjoint():
    digits = data.load_data("mnist-5k")
    assert np.bincount(digits.train.labels).tolist() == [400] * 10
    assert np.bincount(digits.test.labels).tolist() == [100] * 10
    assert not {i.tobytes() for i in digits.train.inputs} & {
        i.tobytes() for i in digits.test.inputs
    }


def test_a_local_copy_is_decoded_once(write_cifar, monkeypatch):
    images = write_cifar()
    first = data.load_data(CIFAR10)
    assert np.array_equal(first.train.inputs, images)
    assert first.about["lossy"] is False
    monkeypatch.delattr("safl.learning.sources.read")
    assert data.load_data(CIFAR10) == first


def test_a_changed_copy_is_noticed_and_a_lossy_one_is_named(write_cifar):
    write_cifar()
    exact = data.load_data(CIFAR10).about
    write_cifar(kind="JPEG")
    run = safl.run(safl.Experiment(num_clients=2, num_server_rounds=1))
    assert run.provenance["data"]["fingerprint"] != exact["fingerprint"]
    assert run.data_title == "CIFAR-10 (lossy JPEG copy)"


def test_shard_sizes_are_the_same_without_the_data(write_cifar):
    write_cifar()
    experiment = safl.Experiment(num_clients=3, batch_size=4, data_distribution="dirichlet")
    real, assumed = shards(experiment, data.load_data(CIFAR10)), shards(experiment)
    assert [len(shard.train) for shard in real] == [len(shard.train) for shard in assumed]


def test_other_data_is_refused(write_cifar):
    write_cifar(rows=30)
    with pytest.raises(safl.SaflError, match="is not CIFAR-10: its 30 training rows"):
        data.load_data(CIFAR10)


def test_missing_or_broken_data_names_the_way_out(write_cifar, tmp_path):
    with pytest.raises(
        safl.SaflError, match=r"uoft-cs/cifar10 does not exist.*unset SAFL_DATA_DIR"
    ):
        safl.run(safl.Experiment())
    write_cifar()
    (tmp_path / CIFAR10 / "train.parquet").write_text("not parquet")
    with pytest.raises(safl.SaflError, match=r"Could not load CIFAR-10.*SAFL_DATA_DIR"):
        safl.run(safl.Experiment())


@pytest.mark.parametrize("split", ["iid", "dirichlet"])
def test_slow_clients_alone_hold_the_first_labels(split):
    experiment = safl.Experiment(
        dataset_name="mnist-5k", data_distribution=split, number_slow=4, slow_only_labels=2
    )
    digits = data.load_data("mnist-5k")
    rows = [np.concatenate(shard) for shard in shards(experiment, digits)]
    assert [(digits.train.labels[own] < 2).sum() for own in rows] == [200] * 4 + [0] * 16
    assert sorted(np.concatenate(rows)) == list(range(4000))
    assert [sum(map(len, shard)) for shard in shards(experiment)] == list(map(len, rows))
    for bad in ({"number_slow": 0}, {"slow_only_labels": 10}):
        with pytest.raises(safl.SaflError, match="slow-only-labels"):
            shards(experiment.replace(**bad))
