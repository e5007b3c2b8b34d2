import io
import json

import numpy as np
import pytest
import torch
from datasets import ClassLabel, Dataset, Features, Image
from PIL import Image as Picture
from torch import nn

import safl
from safl.learning.data import load_data
from tests.own_code import Median, Small

BASE = safl.Experiment(
    dataset_name="mnist-5k", num_clients=4, num_server_rounds=2, learning_rate=0.01, name="FedAvg"
)
RNG = np.random.default_rng(0)
POINTS = RNG.normal(size=(300, 5))
SIDES = (POINTS[:, 0] > 0).astype(int)


@pytest.fixture
def private_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("SAFL_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "arrow")


def test_an_own_model_trains_as_a_class_an_instance_or_a_reference():
    base = BASE.replace(batch_size=47)  # 800 rows leave a last batch of one
    run = safl.run(base.replace(model=Small))
    assert run.rounds["accuracy"].iloc[-1] > 0.7
    assert run.arrays["rest.0.num_batches_tracked"].numpy() == 2 * 17
    torch.manual_seed(BASE.seed)
    module = Small()
    for same in (module, lambda: module, "tests.own_code:Small", module):
        assert safl.run(base.replace(model=same)).rounds.equals(run.rounds)


def test_a_stored_run_opens_without_the_users_code(tmp_path):
    safl.run(BASE.replace(name=Median, model=Small, num_server_rounds=1), out=tmp_path)
    settings = json.loads((tmp_path / "config.json").read_text())
    assert (settings["name"], settings["model"]) == (
        "tests.own_code:Median",
        "tests.own_code:Small",
    )
    absent = {"name": "gone:Rule", "model": "gone:Net", "dataset-name": "mine@123"}
    run = safl.Run.load(tmp_path)
    run.experiment = safl.Experiment.from_settings(settings | absent)
    run.save(tmp_path)
    opened = safl.Run.load(tmp_path)
    assert (opened.data_title, opened.experiment.degree) == ("mine", 2)


def test_an_edit_to_the_users_strategy_or_model_outdates_its_runs(tmp_path, monkeypatch):
    experiment = BASE.replace(name=Median, model=Small, num_server_rounds=5, local_steps=2)

    def finished_at():
        return safl.sweep(experiment, store=tmp_path, workers=1)[0].provenance["finished_at"]

    first = finished_at()
    assert finished_at() == first
    change = Median.change  # an edit that shows only from the fifth round

    def edited(self, model, updates):
        self.steps = getattr(self, "steps", 0) + 1
        return change(self, model, updates) * (2 if self.steps == 5 else 1)

    monkeypatch.setattr(Median, "change", edited)
    second = finished_at()
    forward = Small.forward
    monkeypatch.setattr(Small, "forward", lambda self, images: 2 * forward(self, images))
    assert first < second < finished_at()


def test_strategy_options_can_be_swept():
    base = BASE.replace(name=Median, model="logistic", local_steps=2)
    runs = safl.sweep(base, strategy_options=[{"scale": 1}, {"scale": 0.1}], store=None, workers=1)
    summary = runs.summary()
    assert summary["strategy"].tolist() == [
        "Median, scale = 1, M = 2",
        "Median, scale = 0.1, M = 2",
    ]
    assert summary["final_loss"].nunique() == 2


def test_two_objects_of_one_name_are_refused():
    models = [lambda: nn.Linear(5, 2), lambda: nn.Linear(5, 3)]
    with pytest.raises(safl.SaflError, match="both called <lambda>"):
        safl.sweep(BASE, model=models, store=None)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"model": lambda: nn.Linear(3, 10)}, r"does not fit mnist-5k.*\('rows', 1, 28, 28\)"),
        ({"model": lambda: nn.Sequential(nn.Flatten(), nn.Linear(784, 3))}, "3 outputs for 10"),
        ({"model": nn.Linear}, "no arguments"),
        ({"model": dict}, "must give a torch.nn.Module"),
        ({"model": "svm"}, "cannot predict mnist-5k's 10 classes"),
        ({"model": "resnet"}, "Did you mean 'resnet18'"),
        ({"model": "nowhere:Net"}, "Could not import nowhere:Net"),
        ({"model": lambda: Small(), "runtime": "supernodes"}, "top level of a module"),
        ({"name": Small}, "subclass of safl.UpdateRule"),
        ({"name": safl.FedBuff()}, "takes a strategy's class"),
        ({"name": Median, "strategy_options": {"scael": 2}}, "scael"),
    ],
)
def test_code_that_does_not_fit_is_refused_with_the_cause(settings, cause):
    with pytest.raises(safl.SaflError, match=cause):
        safl.run(BASE.replace(**settings))


def test_resnet_18_trains(private_cache):
    images = RNG.integers(256, size=(12, 16, 16, 3), dtype=np.uint8)
    pair = images, np.arange(12) % 2
    name = safl.own_data("noise", pair, pair)
    run = safl.run(BASE.replace(dataset_name=name, model="resnet18", num_server_rounds=1))
    assert sum(array.size for array in run.arrays.to_numpy_ndarrays()) > 11_000_000
    assert run.arrays["bn1.num_batches_tracked"].numpy() == 1


def test_own_data_as_arrays_tensors_or_a_dataset(private_cache):
    test = POINTS[200:], SIDES[200:]
    tensors = torch.tensor(POINTS[:200]), torch.tensor(SIDES[:200])
    forms = [(POINTS[:200], SIDES[:200]), tensors, torch.utils.data.TensorDataset(*tensors)]
    (name,) = {safl.own_data("my points", train, test) for train in forms}
    assert safl.own_data("my points", test, test) != name
    experiment = BASE.replace(
        dataset_name=name, learning_rate=0.5, local_epochs=5, fraction_evaluate=0
    )
    (run,) = safl.sweep(experiment, store=None)
    assert run.rounds["accuracy"].iloc[-1] > 0.9
    assert run.data_title == "my-points"


def test_float_targets_are_a_regression(private_cache):
    pair = POINTS, POINTS @ np.arange(5.0)
    name = safl.own_data("line", pair, pair)
    settings = {"dataset_name": name, "model": lambda: nn.LazyLinear(1), "local_epochs": 20}
    assert safl.run(BASE.replace(**settings)).rounds["loss"].iloc[-1] < 0.1
    assert safl.run(BASE.replace(dataset_name=name)).rounds["accuracy"].isna().all()


@pytest.mark.parametrize(
    ("train", "cause"),
    [
        ((POINTS, SIDES[:5]), "a row of inputs for each target"),
        ((np.where(POINTS > 3, np.nan, POINTS), SIDES), r"Row \d+ of train's inputs has NaN"),
        ((POINTS, 2 * SIDES - 1), "run from -1 to 1"),
        ((POINTS, SIDES.astype(str)), "must be numbers"),
        ((POINTS[:, :3], SIDES), "rows alike"),
        ((np.zeros((300, 3, 8, 8), np.uint8), SIDES), "channels last"),
        (7, r"must be \(inputs, targets\)"),
    ],
)
def test_bad_data_is_refused_with_the_cause(private_cache, train, cause):
    with pytest.raises(safl.SaflError, match=cause):
        safl.own_data("bad", train, (POINTS, SIDES))


def write_image_set(folder, sizes, splits):
    def png(number, size):
        file = io.BytesIO()
        Picture.new("RGB" if number % 2 else "L", size, 200 * (number % 2)).save(file, "PNG")
        return file.getvalue()

    columns = {"photo": [png(n, sizes[n % len(sizes)]) for n in range(60)]}
    columns |= {"coarse": np.arange(60) % 2, "fine": np.arange(60) % 4}
    kinds = {
        "photo": Image(),
        "coarse": ClassLabel(num_classes=2),
        "fine": ClassLabel(num_classes=4),
    }
    for split in splits:
        Dataset.from_dict(columns, Features(kinds)).to_parquet(folder / f"{split}.parquet")


def test_any_image_set_goes_through(private_cache, tmp_path, monkeypatch):
    monkeypatch.setenv("SAFL_DATA_DIR", str(tmp_path))
    write_image_set(tmp_path / "someone/things", [(24, 18)], ["train", "validation"])
    experiment = BASE.replace(dataset_name="someone/things")
    assert (experiment.dataset.input_shape, experiment.dataset.test_rows) == ((3, 18, 24), 60)
    assert experiment.dataset.rows_per_class == (15,) * 4
    coarse = experiment.replace(dataset_name="someone/things?label=coarse", local_epochs=30)
    assert safl.run(coarse).rounds["accuracy"].iloc[-1] == 1


def image_folder(folder, *pictures, suffix="png", **options):
    """The first is 120 times in the first class, and the others are in the second."""
    for number, picture in enumerate([pictures[0]] * 119 + list(pictures)):
        file = folder / "train" / ("a" if number < 120 else "b") / f"{number}.{suffix}"
        file.parent.mkdir(parents=True, exist_ok=True)
        picture.save(file, **options if number >= 120 else {})
    return str(folder)


@pytest.mark.parametrize(
    ("mode", "colour", "kept"),
    [
        ("RGB", (200, 30, 9), [200, 30, 9]),
        ("RGBA", (200, 30, 9, 255), [200, 30, 9]),
        ("RGBA", (200, 30, 9, 100), [200, 30, 9, 100]),
        ("LA", (200, 100), [200, 100]),
    ],
)
def test_no_channel_is_lost_behind_many_grey_images(mode, colour, kept, private_cache, tmp_path):
    pictures = Picture.new("L", (4, 4)), Picture.new(mode, (4, 4), colour)
    data = load_data(image_folder(tmp_path / "set", *pictures))
    images, labels = map(np.concatenate, zip(data.train, data.test, strict=True))
    assert images[labels == 1][0, 0, 0].tolist() == kept


def test_depth_and_frames_are_not_lost_unsaid(private_cache, tmp_path):
    grey, deep = Picture.new("L", (4, 4)), Picture.new("I;16", (4, 4), 4000)
    with pytest.raises(safl.SaflError, match=r"120.png has over 8 bits.*own_data"):
        load_data(image_folder(tmp_path / "deep", grey, deep))
    stack = {"suffix": "tiff", "save_all": True, "append_images": [grey]}
    with pytest.raises(safl.SaflError, match="several frames"):
        load_data(image_folder(tmp_path / "stack", grey, grey, **stack))


def test_a_damaged_cache_is_noticed(private_cache):
    name = safl.own_data("points", (POINTS, SIDES), (POINTS, SIDES))
    file = load_data(name).folder / "train-labels.npy"
    file.write_bytes(file.read_bytes()[:-80] + bytes(80))
    with pytest.raises(safl.SaflError, match=r"Call safl\.own_data for it again"):
        load_data(name)
    safl.own_data("points", (POINTS, SIDES), (POINTS, SIDES))
    assert np.array_equal(load_data(name).train.labels, SIDES)


def test_a_folder_with_one_split_and_images_of_several_sizes(private_cache, tmp_path):
    write_image_set(folder := tmp_path / "mixed", [(20, 20), (31, 17), (9, 9)], ["train"])
    with pytest.raises(safl.SaflError, match=r"differ in size.*\?size="):
        load_data(str(folder))
    with pytest.raises(safl.SaflError, match="its columns are photo, coarse, fine"):
        load_data(f"{folder}?label=kind")
    data = load_data(f"{folder}?size=16")
    assert (data.train.inputs.shape, len(data.test.labels)) == ((54, 16, 16, 3), 6)
