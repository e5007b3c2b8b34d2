"""A whole Flower app, unedited, on the virtual clock."""

import shutil

import numpy as np
import pytest
from flwr.app import ArrayRecord
from flwr.serverapp import strategy as flower

import safl
from safl.apps.project import Project
from safl.cli import main
from safl.files import resource


@pytest.fixture
def app(tmp_path):
    return shutil.copytree(resource("examples/numpy-app"), tmp_path / "my-app")


def edit(app, file, old, new):
    path = app / "numpy_app" / file
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))


def run(app, workers=1, **settings):
    return safl.run(safl.Experiment(app=app, **settings), workers=workers)


@pytest.mark.parametrize("kind", ["FedAvg", "FedAdam", "FedMedian"])
def test_without_a_name_it_gives_what_flowers_own_loop_does(app, kind):
    edit(app, "server_app.py", "FedAvg", kind)
    project = Project(app)
    grid = safl.VirtualGrid(project.load("clientapp"), 10, run_config=project.run_config({}))
    theirs = getattr(flower, kind)().start(grid, ArrayRecord([np.zeros(3)]), 5)
    ours = run(app, number_slow=2)
    np.testing.assert_allclose(*(r.arrays.to_numpy_ndarrays() for r in (ours, theirs)), 1e-12)
    losses = [metrics["loss"] for metrics in theirs.evaluate_metrics_clientapp.values()]
    assert ours.rounds["loss"].tolist() == pytest.approx(losses)
    assert ours.rounds["time"].iloc[-1] > 5 * 5 and len(ours.updates) == 50
    assert not list(app.glob("final_model*"))


def test_the_command_puts_a_strategy_in_its_place_and_writes_the_tables(app, monkeypatch):
    monkeypatch.chdir(app.parent)
    assert main(["run", "app=./my-app", "number-slow=2", "name=FedSaSync", "semiasync-deg=8"]) == 0
    (folder,) = (app.parent / "safl-runs").iterdir()
    stored = safl.Run.load(folder)
    assert stored.rounds["updates"].tolist()[:3] == [8, 8, 8] and len(stored.rounds) == 5
    assert stored.rounds["time"][2] < 5 and stored.rounds["loss"][:4].is_monotonic_decreasing
    assert stored.data_title == "the app my-app"


@pytest.mark.parametrize(("name", "least"), [("torch-app", 0.8), ("sklearn-app", 0.85)])
def test_the_other_quickstarts_learn_alike_on_any_number_of_workers(name, least):
    folder = resource(f"examples/{name}")
    alone, shared = (
        run(folder, workers, name="FedBuff", number_slow=2, max_seconds=20) for workers in (1, 2)
    )
    assert alone.arrays == shared.arrays and alone.rounds["accuracy"].iloc[-1] > least
    assert run(folder).rounds["accuracy"].iloc[-1] > least


def test_a_sweep_is_stored_until_the_app_is_edited(app, tmp_path):
    base = safl.Experiment(app=app, number_slow=2)
    contenders = [base, *safl.combinations(base, name=["FedSaSync", "FedAvgM"], semiasync_deg=[8])]

    def swept():
        runs = safl.sweep(contenders, run_id=[1, 2], store=app / "runs", workers=1)
        return runs, {run.provenance["finished_at"] for run in runs}

    (runs, first), (_, again) = swept(), swept()
    edit(app, "client_app.py", "-2.0", "-4.0")
    edited, later = swept()
    assert first == again and min(later) > max(first) and len(runs.summary()) == 6
    moved = shutil.copytree(app, tmp_path / "moved" / app.name)
    (found,) = safl.sweep(base.replace(app=moved), store=app / "runs")
    assert found.provenance["finished_at"] in later
    with pytest.raises(safl.SaflError, match="have one name"):
        safl.sweep(base, app=[app, moved], store=None)
    assert runs.compare(metric="loss", target=2).index[0] == "the app's own"
    assert edited[0].rounds["loss"][0] > 2 * runs[0].rounds["loss"][0]


def test_a_stopped_run_goes_on_exactly(app, tmp_path):
    edit(app, "server_app.py", "FedAvg()", "FedAdam(fraction_train=0.5)")
    edit(app, "server_app.py", "import FedAvg", "import FedAdam")
    experiment = safl.Experiment(app=app, app_config={"num-server-rounds": 8})
    with pytest.raises(safl.SaflError, match="ZeroDivisionError"):
        safl.run(
            experiment, out=tmp_path / "out", workers=1, on_round=lambda r: 1 / (r["round"] - 4)
        )
    rows = []
    resumed = safl.run(experiment, out=tmp_path / "out", workers=1, on_round=rows.append)
    assert len(rows) == 4 and resumed.arrays == safl.run(experiment, workers=1).arrays


def test_its_own_semi_asynchronous_strategy_is_kept(app):
    edit(app, "server_app.py", "FedAvg()", "__import__('safl').FedBuff(semiasync_deg=3)")
    assert run(app).rounds["updates"].tolist() == [3] * 5


def test_two_apps_with_one_package_name_stay_apart(app, tmp_path):
    other = shutil.copytree(app, tmp_path / "other")
    edit(other, "client_app.py", "[1.0, -2.0, 0.5]", "[0.0, 0.0, 0.0]")
    losses = [run(each).rounds["loss"][0] for each in (app, other, app)]
    assert losses[0] == losses[2] > losses[1] == 0


@pytest.mark.parametrize(
    ("file", "old", "new", "cause"),
    [
        ("client_app.py", "import numpy as np", "import nowhere", "No module named 'nowhere'"),
        ("client_app.py", '"learning-rate"', '"rate"', "warnings above"),
        ("server_app.py", "@app.main()", "", "older interface"),
        ("server_app.py", "FedAvg()", "1 / 0", "failed with ZeroDivisionError"),
        ("server_app.py", "strategy = FedAvg()", "return", "ended without starting"),
        (
            "server_app.py",
            "strategy = FedAvg()",
            "from flwr.app import Message, RecordDict; "
            "grid.send_and_receive([Message(RecordDict(), 2, 'train')])",
            "sends training messages itself",
        ),
        ("../pyproject.toml", "clientapp =", "client =", "names no serverapp and clientapp"),
    ],
)
def test_an_app_that_cannot_run_is_told_why(app, file, old, new, cause):
    edit(app, file, old, new)
    with pytest.raises(safl.SaflError, match=cause):
        run(app)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"semiasync_deg": 8}, "keeps its own strategy"),
        ({"learning_rate": 0.1}, "app-config can change"),
        ({"dataset_name": "mnist"}, "its own data"),
        ({"app_config": {"learning_rate": 1}}, "learning-rate"),
        ({"runtime": "ray"}, "virtual clock"),
        ({"app": "nowhere"}, "Could not read"),
    ],
)
def test_settings_that_do_not_suit_an_app_are_refused(app, settings, cause):
    with pytest.raises(safl.SaflError, match=cause):
        run(**{"app": app} | settings)


def test_a_privacy_wrapper_runs_as_it_is(app):
    wrapped = "flower.DifferentialPrivacyServerSideFixedClipping(FedAvg(), 0.0, 0.1, 10)"
    edit(app, "server_app.py", "FedAvg()", wrapped)
    edit(app, "server_app.py", "app = ", "import flwr.serverapp.strategy as flower\napp = ")
    assert run(app).rounds["step_size"].between(0.09, 0.1).all()
