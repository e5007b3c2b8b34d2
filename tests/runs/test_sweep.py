import gc
import json
import os
import signal
import subprocess
import sys
import time
from contextlib import suppress

import psutil
import pytest
from flwr.app import Array
from torch.optim.sgd import sgd

import safl
from safl.learning import descent
from safl.runs import training
from safl.store.fingerprint import _remembered_outcome
from safl.store.store import Store
from tests.helpers import still_running, stored_runs, wait_until


@pytest.fixture
def trainings(monkeypatch):
    """The experiments that sweeps in this process train."""
    trained, play = [], training.play_apart

    def noting(work, *rest):
        trained.append(work.experiment)
        return play(work, *rest)

    monkeypatch.setattr(training, "play_apart", noting)
    yield trained
    _remembered_outcome.cache_clear()


def same_tables(first, second):
    return first.rounds.equals(second.rounds) and first.updates.equals(second.updates)


def test_a_list_of_experiments_takes_axes_and_runs_add_up():
    first = safl.Experiment(train=False, num_server_rounds=3)
    both = [first.replace(semiasync_deg=4), first.replace(name="FedAvg")]
    runs = safl.sweep(both, run_id=[1, 2], store=None)
    assert [run.experiment for run in runs] == safl.combinations(both, run_id=[1, 2])
    assert (runs + runs[:1]).summary()["semiasync_deg"].tolist() == [4, 4, 20, 20, 4]
    with pytest.raises(safl.SaflError, match="begins with an Experiment"):
        safl.sweep(["FedAvg"])


def test_a_store_is_asked_before_anything_is_trained_or_downloaded(tiny, tmp_path, monkeypatch):
    monkeypatch.setenv("SAFL_CACHE_DIR", str(tmp_path / "cache"))
    asked = []
    store = Store(tmp_path, may_train=asked.append)
    safl.sweep(tiny, store=tmp_path)
    assert len(safl.sweep(tiny, store=store)) == 1 and not asked
    assert len(safl.sweep(tiny, dataset_name=["mnist-5k", "cifar10"], store=store)) == 1
    (missing,) = asked
    assert (len(missing.experiments), missing.downloads) == (1, ["uoft-cs/cifar10"])
    assert 0.1 < missing.seconds < 600


def test_workers_change_neither_tables_nor_weights(tiny):
    alone, shared = safl.run(tiny, workers=1), safl.run(tiny, workers=2)
    assert same_tables(alone, shared)
    assert alone.arrays == shared.arrays
    swept = safl.sweep(tiny, run_id=[1, 2], store=None, workers=2)
    assert same_tables(alone, swept[0])
    assert not same_tables(alone, swept[1])
    assert swept.rounds["run_id"].tolist() == [1, 1, 1, 2, 2, 2]


def test_a_stored_run_is_reused_whole_until_fresh_is_asked(tiny, tmp_path, trainings):
    (first,), (second,) = (safl.sweep(tiny, store=tmp_path) for _ in range(2))
    assert len(trainings) == 1
    assert same_tables(first, second)
    fresh = Store(tmp_path, fresh_since=time.time())
    safl.sweep(tiny, store=fresh)
    safl.sweep(tiny, store=fresh)
    assert len(trainings) == 2


def test_runs_with_the_same_order_train_once_and_equal_their_own_training(tiny, trainings):
    runs = safl.sweep(tiny.replace(name="FedAvg"), number_slow=[0, 2, 8], store=None)
    assert len(trainings) == 1
    assert all(same_tables(run, safl.run(run.experiment)) for run in runs[1:])


def test_an_estimate_counts_what_would_be_trained_and_trains_nothing(tiny, tmp_path, trainings):
    axes = {"evaluation_seconds": [0, 0.01], "learning_rate": [0.01, 0.02], "store": tmp_path}
    before = safl.estimate(tiny, **axes)
    assert (before[:3], trainings, list(tmp_path.iterdir())) == ((4, 0, 2), [], [])
    assert 0 < before.seconds < safl.estimate(tiny.replace(local_epochs=500), **axes).seconds
    safl.sweep(tiny, workers=1, **axes)
    assert len(trainings) == 2
    assert repr(safl.estimate(tiny, **axes)) == "4 runs: 4 stored, 0 to train, in about 0:00:00"


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"num_server_rounds": 10**6, "num_clients": 1000}, "about 500,000,000 tasks"),
        ({"name": "SAFA", "model": "resnet18", "num_clients": 25_000}, r"\d{4} GB for models"),
    ],
)
def test_a_run_that_cannot_fit_is_refused_with_the_estimate(settings, cause):
    with pytest.raises(safl.SaflError, match=cause):
        safl.run(safl.Experiment(**settings))


def test_a_diverged_run_lends_its_numbers_to_no_other(tiny, trainings):
    diverging = tiny.replace(name="FedAvg", learning_rate=1e12, num_server_rounds=1)
    runs = safl.sweep(diverging, number_slow=[0, 8], store=None)
    assert len(trainings) == 2
    assert set(runs.updates["outcome"]) == {"not_finite"}


def slower_fleet(monkeypatch, folder):
    monkeypatch.setattr("safl.fleet.speeds._two_speeds", lambda *_: lambda client, task: 2 + client)


def other_momentum(monkeypatch, folder):
    monkeypatch.setattr(descent, "sgd", lambda *args, lr, **more: sgd(*args, lr=lr * 1.02, **more))
    _remembered_outcome.cache_clear()


def other_data(monkeypatch, folder):
    about = json.loads((folder / "run.json").read_text())
    about["data"]["fingerprint"] = "0" * 16
    (folder / "run.json").write_text(json.dumps(about))


def damage(monkeypatch, folder):
    (folder / "rounds.csv").write_text("")


def other_default(monkeypatch, folder):
    run = safl.Run.load(folder)
    run.experiment = run.experiment.replace(batch_size=64)
    run.save(folder)


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (slower_fleet, "schedule has changed"),
        (other_momentum, "other numbers"),
        (other_data, "another copy of the data"),
        (damage, "damaged"),
        (other_default, "default setting"),
    ],
)
def test_an_outdated_run_is_never_reused(change, reason, tiny, tmp_path, trainings, monkeypatch):
    tiny = tiny.replace(num_server_rounds=1)
    safl.sweep(tiny, store=tmp_path)
    change(monkeypatch, Store(tmp_path).folder(tiny))
    with pytest.raises(safl.SaflError, match=f"{reason}.*FRESH=1"):
        safl.sweep(tiny, store=Store(tmp_path, precious=True))
    assert len(trainings) == 1
    safl.sweep(tiny, store=tmp_path)
    assert len(trainings) == 2


@pytest.mark.parametrize("name", ["rounds.csv", "updates.csv", "config.json", "run.json"])
@pytest.mark.parametrize(
    "spoil",
    [
        lambda text: text[: text.rfind("\n", 0, -1) + 1],
        lambda text: text[: len(text) // 2],
        lambda text: text.replace("3", "4"),
        lambda text: "[]",
    ],
)
def test_a_damaged_file_is_never_served(name, spoil, tiny, tmp_path):
    (whole,) = safl.sweep(tiny.replace(train=False), store=tmp_path)
    (file,) = tmp_path.glob(f"*/{name}")
    file.write_text(spoil(file.read_text()))
    (again,) = safl.sweep(whole.experiment, store=tmp_path)
    assert same_tables(whole, again)
    assert again.provenance["finished_at"] > whole.provenance["finished_at"]


def test_an_outdated_run_stays_until_its_successor_is_whole(tiny, tmp_path, monkeypatch):
    (old,) = safl.sweep(tiny.replace(train=False), store=tmp_path)
    folder = Store(tmp_path).folder(old.experiment)
    (folder / "notes.txt").write_text("mine")
    slower_fleet(monkeypatch, folder)
    with monkeypatch.context() as patched, pytest.raises(ZeroDivisionError):
        patched.setattr(safl.Run, "write_csv", lambda *_: 1 / 0)
        safl.sweep(old.experiment, store=tmp_path)
    assert same_tables(safl.Run.load(folder), old)
    safl.sweep(old.experiment, store=tmp_path)
    assert not same_tables(safl.Run.load(folder), old)
    assert (folder / "notes.txt").read_text() == "mine"


def test_two_sweeps_share_a_store(tmp_path):
    base = safl.Experiment(dataset_name="boston", num_clients=4, num_server_rounds=20)
    code = (
        "import safl, safl.runs.dispatch as d; d._LARGE_RUN_EXAMPLES = 0;"  # so they are resumable
        f"print(safl.sweep(safl.{base!r}, run_id=range(6), store={str(tmp_path)!r}, workers=1)"
        ".rounds.to_csv())"
    )
    both = [subprocess.Popen([sys.executable, "-c", code], stdout=subprocess.PIPE) for _ in "12"]
    tables = {process.communicate()[0].decode().strip() for process in both}
    assert tables == {
        safl.sweep(base, run_id=range(6), store=None, workers=1).rounds.to_csv().strip()
    }
    assert len(list(tmp_path.glob("[!.]*"))) == 6


def test_a_cached_download_outdates_precious_runs_only_when_others_must_join_them(
    tmp_path, monkeypatch
):
    monkeypatch.setenv("SAFL_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr("safl.learning.data._EMBEDDED", ())  # as if it were downloaded
    first = safl.Experiment(dataset_name="boston", num_server_rounds=1)
    safl.sweep(first, store=tmp_path)
    other_data(monkeypatch, Store(tmp_path).folder(first))
    assert not stored_runs([first], tmp_path)
    assert safl.sweep(first, store=Store(tmp_path, precious=True))
    with pytest.raises(safl.SaflError, match="another copy"):
        safl.sweep(first, run_id=[1, 2], store=Store(tmp_path, precious=True))


def test_a_run_saved_with_no_fingerprint_is_played_again(tiny, tmp_path):
    (run,) = safl.sweep(tiny.replace(train=False), store=None)
    Store(tmp_path).save(run)
    (again,) = safl.sweep(run.experiment, store=tmp_path)
    assert again.provenance["finished_at"] > run.provenance["finished_at"]


def test_a_failed_measurement_is_not_reused(tiny, tmp_path):
    (run,) = safl.sweep(tiny.replace(train=False), store=tmp_path)
    store, run.experiment = Store(tmp_path), run.experiment.replace(runtime="ray")
    store.save(run)
    assert store.find(run.experiment, run.provenance["fingerprint"])
    run.stop_reason = "all_clients_failing"
    store.save(run)
    assert store.find(run.experiment, run.provenance["fingerprint"]) is None


def test_a_newer_format_is_left_alone(tiny, tmp_path):
    schedule = tiny.replace(train=False)
    safl.sweep(schedule, store=tmp_path)
    file = Store(tmp_path).folder(schedule) / "run.json"
    file.write_text('{"format": 99}')
    with pytest.raises(safl.SaflError, match="Upgrade safl"):
        safl.sweep(schedule, store=tmp_path)
    assert file.read_text() == '{"format": 99}'


@pytest.mark.parametrize(
    ("axes", "message"),
    [
        ({"semiasync_deg": [2, 9]}, "more than num-clients"),
        ({"batch_size": [32, 600], "data_distribution": ["dirichlet"]}, "smaller batch"),
        ({"dataset_name": ["mnist-5k", "mnist"]}, "does not exist"),
        ({"seeds": [1]}, "Unknown setting 'seeds'"),
        ({"name": "FedAvg"}, "list of values"),
        ({"run_id": []}, "0 run_id"),
        ({"run_id": range(10**12)}, "1 to 100,000 runs"),
    ],
)
def test_bad_sweeps_stop_before_any_training(axes, message, tiny, tmp_path, trainings, monkeypatch):
    monkeypatch.setenv("SAFL_DATA_DIR", str(tmp_path))
    with pytest.raises(safl.SaflError, match=message):
        safl.sweep(tiny, store=None, workers=1, **axes)
    assert trainings == []


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGKILL])
def test_a_stopped_sweep_leaves_no_worker_and_goes_on(stop, tiny, tmp_path, trainings):
    code = (
        "import signal, safl; signal.signal(signal.SIGINT, signal.default_int_handler);"
        f"safl.sweep(safl.{tiny!r}, run_id=range(200), store={str(tmp_path)!r}, workers=2)"
    )
    sweeping = subprocess.Popen([sys.executable, "-c", code], stderr=subprocess.DEVNULL)
    try:
        wait_until(lambda: any(tmp_path.glob("mnist*")))
        workers = psutil.Process(sweeping.pid).children(recursive=True)
        os.kill(sweeping.pid, stop)
        sweeping.wait(60)
    finally:
        with suppress(ProcessLookupError):
            sweeping.kill()
    wait_until(lambda: not still_running(workers), seconds=20)

    done = [safl.Run.load(folder).experiment.run_id for folder in tmp_path.glob("mnist*")]
    missing = min(set(range(200)) - set(done))
    runs = safl.sweep(tiny, run_id=[*done, missing], store=tmp_path, workers=1)
    assert [experiment.run_id for experiment in trainings] == [missing]
    assert same_tables(runs[0], safl.run(runs[0].experiment))


def test_many_runs_in_one_process_keep_no_models_and_add_no_workers(tiny):
    def footprint_after(run_ids):
        for run_id in run_ids:
            safl.run(tiny.replace(num_server_rounds=1, run_id=run_id), workers=2)
        gc.collect()
        arrays = sum(type(thing) is Array for thing in gc.get_objects())
        return arrays, len(still_running(psutil.Process().children(recursive=True)))

    (arrays, workers), (later_arrays, later_workers) = map(footprint_after, (range(2), range(18)))
    assert later_arrays <= arrays and later_workers <= workers
