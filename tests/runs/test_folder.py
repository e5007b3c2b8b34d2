import subprocess
import sys

import numpy as np
import pytest

import safl
from safl.learning import network, training
from safl.store.fingerprint import _remembered_outcome
from safl.store.store import Store
from tests.helpers import wait_until


class Killed(BaseException):
    pass


def stop_after_two_rounds(experiment, out):
    rounds = iter([None, None])

    def on_round(row):
        if next(rounds, Killed):
            raise Killed

    with pytest.raises(Killed):
        safl.run(experiment, out=out, on_round=on_round)


def test_after_sigkill_the_same_command_gives_the_uninterrupted_result(tiny, tmp_path):
    experiment = tiny.replace(num_server_rounds=12)
    settings = [f"{name}={getattr(experiment, name)}" for name in experiment.model_fields_set]
    code = "import sys, safl.cli; sys.exit(safl.cli.main())"
    process = subprocess.Popen([sys.executable, "-c", code, "run", *settings, "--out", tmp_path])
    try:
        wait_until((tmp_path / "checkpoint.npz").exists)
    finally:
        process.kill()
        process.wait()
    assert safl.Run.load(tmp_path).stop_reason == "running"

    rounds = []
    resumed = safl.run(experiment, out=tmp_path, on_round=lambda _: rounds.append(1))
    whole = safl.run(experiment)
    assert 0 < len(rounds) < 12
    assert resumed.arrays == whole.arrays
    stored = safl.Run.load(tmp_path)
    assert stored.rounds.equals(whole.rounds) and stored.updates.equals(whole.updates)
    assert np.array_equal(
        np.load(tmp_path / "model.npz")["fc3.bias"], whole.arrays["fc3.bias"].numpy()
    )


@pytest.mark.parametrize(
    ("shorter", "longer"),
    [
        ({"num_server_rounds": 1}, {}),
        ({"num_server_rounds": 4}, {}),
        ({"max_seconds": 3}, {"max_seconds": 5}),
    ],
)
@pytest.mark.parametrize("name", ["FedSaSync", "AREA"])
def test_a_finished_run_is_extended_to_the_longer_one(tiny, name, shorter, longer, tmp_path):
    base = tiny.replace(name=name, model="logistic", num_server_rounds=7, evaluate_every=3)
    first, rounds = safl.run(base.replace(**shorter), out=tmp_path), []
    extended = safl.run(base.replace(**longer), out=tmp_path, on_round=lambda _: rounds.append(1))
    whole = safl.run(base.replace(**longer))
    assert len(rounds) <= len(whole.rounds) - len(first.rounds) + 1
    assert extended.arrays == whole.arrays
    assert safl.Run.load(tmp_path).rounds.equals(whole.rounds)
    assert safl.Run.load(tmp_path).updates.equals(whole.updates)
    assert whole.rounds["loss"].notna().iloc[-1]
    for other in (base.replace(**shorter), base.replace(num_server_rounds=9, learning_rate=0.1)):
        with pytest.raises(safl.SaflError, match="already has"):
            safl.run(other, out=tmp_path)


def test_a_stopped_run_goes_on_only_with_the_same_settings_and_code(tiny, tmp_path, monkeypatch):
    stop_after_two_rounds(tiny, tmp_path)
    with pytest.raises(safl.SaflError, match="other settings"):
        safl.run(tiny.replace(learning_rate=0.01), out=tmp_path)
    with monkeypatch.context() as patched, pytest.raises(safl.SaflError, match="other numbers"):
        patched.setattr(network, "cross_entropy", lambda outputs, *_, **__: outputs.square())
        _remembered_outcome.cache_clear()
        safl.run(tiny, out=tmp_path)
    _remembered_outcome.cache_clear()
    assert len(safl.Run.load(tmp_path).rounds) == 2
    assert (
        len(safl.run(tiny.replace(num_server_rounds=1), out=tmp_path, overwrite=True).rounds) == 1
    )


@pytest.mark.parametrize("name", ["config.json", "run.json", "model.npz", "checkpoint.npz"])
def test_a_file_that_safl_did_not_write_is_never_replaced(name, tiny, tmp_path):
    (tmp_path / name).write_text('{"format": 1}')
    timing = tiny.replace(train=False)
    with pytest.raises(safl.SaflError, match="Move it"):
        safl.run(timing, out=tmp_path, overwrite=True)
    with pytest.raises(safl.SaflError, match="Move it"):
        safl.run(timing).save(tmp_path)
    assert [file.read_text() for file in tmp_path.iterdir()] == ['{"format": 1}']


def test_an_overwritten_run_is_kept_until_its_successor_is_whole(tiny, tmp_path):
    timing = tiny.replace(train=False)
    old = safl.run(timing, out=tmp_path)
    for run_id in (2, 3):
        with pytest.raises(ZeroDivisionError):
            safl.run(
                timing.replace(run_id=run_id),
                out=tmp_path,
                overwrite=True,
                on_round=lambda _: 1 / 0,
            )
    assert safl.Run.load(tmp_path / ".replaced").rounds.equals(old.rounds)
    safl.run(timing.replace(run_id=3), out=tmp_path)
    assert not list(tmp_path.glob(".*"))


def test_one_folder_takes_one_run_at_a_time_and_only_its_own_checkpoint(tiny, tmp_path):
    timing = tiny.replace(train=False)
    with pytest.raises(safl.SaflError, match="Another run is writing"):
        safl.run(
            timing, out=tmp_path / "a", on_round=lambda _: safl.run(timing, out=tmp_path / "a")
        )
    safl.run(timing.replace(run_id=2), out=tmp_path / "b")
    (tmp_path / "b/checkpoint.npz").replace(tmp_path / "a/checkpoint.npz")
    with pytest.raises(safl.SaflError, match="another experiment"):
        safl.run(timing, out=tmp_path / "a")


def test_a_sweep_resumes_a_large_run_in_its_middle(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr("safl.runs.dispatch._LARGE_RUN_EXAMPLES", 0)
    whole, trained = safl.run(tiny, workers=1), []
    train = training.Learner.train

    def dying(*arguments):
        if any(tmp_path.glob(".*/checkpoint.npz")) and not trained:
            trained.append("killed")
            raise Killed
        trained.extend([1] if trained else [])
        return train(*arguments)

    monkeypatch.setattr(training.Learner, "train", dying)
    with pytest.raises(Killed):
        safl.sweep(tiny, store=tmp_path, workers=1)
    (run,) = safl.sweep(tiny, store=tmp_path, workers=1)
    assert run.rounds.equals(whole.rounds)
    assert trained.count(1) == whole.rounds["updates"][1:].sum()
    assert list(tmp_path.iterdir()) == [Store(tmp_path).folder(tiny)]
