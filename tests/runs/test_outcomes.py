import json
from dataclasses import replace

import pytest

import safl
from safl.store import outcome_file

TIMED = safl.Experiment(train=False, num_clients=4, semiasync_deg=2, num_server_rounds=3)
TRAINED = safl.Experiment(
    dataset_name="boston", num_clients=2, semiasync_deg=2, num_server_rounds=2
)
SCALE = 1


def ends(run):
    return {"last": SCALE * run.rounds["time"].max(), "updates": run.rounds["updates"].to_numpy()}


@pytest.fixture
def store(tmp_path):
    return safl.Store(tmp_path, workers=1)


def only_stored(store):
    return replace(store, may_train=lambda missing: False)


@pytest.mark.parametrize("workers", [1, 2])
def test_each_row_has_what_was_kept_of_that_run(store, workers):
    found = safl.outcomes(TIMED, keep=ends, store=store, workers=workers, number_slow=[2, 0, 2])
    runs = safl.sweep(TIMED, store=None, number_slow=[2, 0, 2])
    assert found["last"].tolist() == [run.rounds["time"].max() for run in runs]
    assert found["updates"].tolist() == [run.rounds["updates"].tolist() for run in runs]
    assert found["number_slow"].tolist() == [each.number_slow for each in found["experiment"]]
    assert found.equals(safl.outcomes(TIMED, keep=ends, store=None, number_slow=[2, 0, 2]))


def test_the_store_is_asked_for_what_is_missing_and_may_say_no(store):
    first, asked = safl.outcomes(TIMED, keep=ends, store=store, run_id=[2]), []
    refusing = replace(store, may_train=asked.append)
    found = safl.outcomes(TIMED, keep=ends, store=refusing, run_id=[1, 2, 3])
    assert found.equals(first.set_axis([1]))
    assert [[each.run_id for each in missing.experiments] for missing in asked] == [[1, 3]]
    assert list(safl.outcomes(TIMED, keep=ends, store=refusing, run_id=[5])) == ["experiment"]


def test_an_edit_to_keep_is_never_served_the_old_outcome(store, monkeypatch):
    before = safl.outcomes(TIMED, keep=ends, store=store)
    monkeypatch.setitem(globals(), "SCALE", 2)
    assert safl.outcomes(TIMED, keep=ends, store=only_stored(store)).empty
    after = safl.outcomes(TIMED, keep=ends, store=replace(store, precious=True))
    assert after["last"][0] == 2 * before["last"][0]


def test_a_changed_schedule_outdates_an_outcome(store, monkeypatch):
    safl.outcomes(TIMED, keep=ends, store=store)
    monkeypatch.setattr("safl.server.tables.Tables.schedule_digest", lambda self: "another")
    assert safl.outcomes(TIMED, keep=ends, store=only_stored(store)).empty


def test_a_run_on_the_stores_device_is_filed_under_its_own_settings(store):
    elsewhere = TRAINED.replace(device="cuda")
    found = safl.outcomes(elsewhere, keep=ends, store=replace(store, device="cpu"))
    assert found.equals(safl.outcomes(elsewhere, keep=ends, store=only_stored(store)))
    (file,) = store.root.glob("outcomes/*.jsonl")
    assert json.loads(file.read_text().splitlines()[0])["settings"]["device"] == "cuda"


def test_an_outcome_from_another_machine_says_so(store, monkeypatch):
    safl.outcomes(TIMED, keep=ends, store=store)
    monkeypatch.setattr("safl.store.record.environment", lambda device: {"hardware": "an abacus"})
    safl.outcomes(TIMED, keep=ends, store=store, run_id=[1, 2])
    (file,) = store.root.glob("outcomes/*.jsonl")
    first, second = (each.provenance["hardware"] for each in outcome_file.read(file).values())
    assert "cores" in first and second == "an abacus"


@pytest.mark.parametrize(
    ("experiment", "keep", "message"),
    [
        (TIMED, "time", "keep must be a function"),
        (TIMED, lambda run: 3.0, "keep must return a dict"),
        (TIMED, lambda run: {"run": run}, "keep must return a dict"),
        (TIMED.replace(runtime="ray"), ends, "virtual clock"),
        (TIMED.replace(dirichlet_alpha=3), ends, "would do nothing"),
    ],
)
def test_mistakes_are_named(store, experiment, keep, message):
    with pytest.raises(safl.SaflError, match=message):
        safl.outcomes(experiment, keep=keep, store=store)
