from dataclasses import replace

import pytest
from safl.studies import profiles, verify
from safl.studies.designs import Variants
from safl.studies.safa.design import REAL, SafaDesign
from safl.studies.safa.outcomes import RECIPE

import safl
from safl.cli import main
from safl.runs.sweep import run_all
from safl.store.store import Store

WHOLE = safl.Experiment(dataset_name="mnist-5k", model="logistic", num_server_rounds=3)
OUTCOME = SafaDesign({1: 1}, [0.3], [0.5], protocols=["SAFA"], accountings=[REAL], train=True)


@pytest.fixture
def store(tmp_path, monkeypatch):
    """Of a paper profile with one whole run and one outcome."""
    outcome = replace(OUTCOME, changes={"num_server_rounds": 5})
    designs = {"preprint": Variants(WHOLE, {}), "safa_lag": outcome}
    monkeypatch.setitem(profiles.PROFILES, "paper", lambda: designs)
    monkeypatch.setattr(verify, "STUDIES", tuple(designs))
    run_all([WHOLE], Store(tmp_path))
    RECIPE.collect([outcome], Store(tmp_path))
    return tmp_path


def verdict(store, *words):
    return main(["verify", *words, "--store", str(store)])


def test_draws_reach_every_study_and_an_honest_store_agrees(store, capsys):
    assert [verdict(store, "--draw", str(draw)) for draw in range(1, 7)] == [0] * 6
    said = capsys.readouterr().out
    assert said.count("They agree.") == 6
    assert "of preprint." in said and "of safa_lag." in said


@pytest.mark.parametrize(("column", "factor"), [("accuracy", 1.1), ("loss", 0.8), ("time", 0.999)])
def test_a_flattered_run_is_caught(store, column, factor, capsys):
    run = safl.Run.load(folder := Store(store).folder(WHOLE))
    run.rounds[column] *= factor
    run.save(folder)
    assert verdict(store, "preprint") == 2
    assert "does not agree" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("key", "forge"),
    [
        ("losses", lambda losses: losses[:-1]),
        ("losses", lambda losses: [0.0] * len(losses)),
        ("best_accuracy", lambda accuracy: accuracy + 0.04),
        ("best_loss", lambda loss: 0.8 * loss),
        ("futility", lambda share: share - 0.001),
    ],
)
def test_a_flattered_outcome_is_caught(store, key, forge, capsys):
    (cell,) = replace(OUTCOME, changes={"num_server_rounds": 5}).cells()
    outcome = RECIPE.stored(cell, Store(store))
    forged = outcome._replace(kept=outcome.kept | {key: forge(outcome.kept[key])})
    Store(store).save_outcome(RECIPE.place(cell), forged)
    assert verdict(store, "SAFA-lag") == 2
    assert "does not agree" in capsys.readouterr().err


def test_an_empty_store_and_a_misspelt_study_are_named(store, capsys):
    assert verdict(store / "empty") == verdict(store, "preprnt") == 2
    said = capsys.readouterr().err
    assert "has no such run" in said and "Did you mean 'preprint'" in said


def test_an_outcome_from_another_machine_says_so(store, monkeypatch):
    elsewhere = {"versions": {"torch": "9"}, "hardware": "an abacus"}
    monkeypatch.setattr("safl.store.record.environment", lambda device: elsewhere)
    monkeypatch.setattr("safl.studies.outcomes.cpu_count", lambda: 1)
    two = replace(OUTCOME, seeds_by_task={1: 2}, changes={"num_server_rounds": 5})
    RECIPE.collect([two], Store(store))
    first, second = (
        RECIPE.stored(cell, Store(store)).provenance["hardware"] for cell in two.cells()
    )
    assert "cores" in first and second == "an abacus"
