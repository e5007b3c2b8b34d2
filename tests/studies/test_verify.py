import json
from dataclasses import replace

import pandas as pd
import pytest

import safl
from safl.cli import main
from safl.runs.store import Store
from safl.runs.sweep import run_all
from safl.studies import profiles, verify
from safl.studies.designs import Variants
from safl.studies.safa.design import REAL, SafaDesign
from safl.studies.safa.outcomes import RECIPE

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
def test_a_flattered_run_is_caught(store, column, factor):
    (file,) = store.glob("mnist*/rounds.csv")
    rounds = pd.read_csv(file)
    rounds.assign(**{column: factor * rounds[column]}).to_csv(file, index=False)
    assert verdict(store, "preprint") == 2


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
def test_a_flattered_outcome_is_caught(store, key, forge):
    (file,) = store.glob("safa/*.jsonl")
    about, row = map(json.loads, file.read_text().splitlines())
    file.write_text(f"{json.dumps(about)}\n{json.dumps(row | {key: forge(row[key])})}")
    assert verdict(store, "SAFA-lag") == 2


def test_an_empty_store_and_a_misspelt_study_are_named(store, capsys):
    assert verdict(store / "empty") == verdict(store, "preprnt") == 2
    said = capsys.readouterr().err
    assert "has no such run" in said and "Did you mean 'preprint'" in said


def test_an_outcome_from_another_machine_says_so(store, monkeypatch):
    elsewhere = {"versions": {"torch": "9"}, "hardware": "an abacus"}
    monkeypatch.setattr("safl.studies.outcomes.environment", lambda device: elsewhere)
    monkeypatch.setattr("safl.studies.outcomes.cpu_count", lambda: 1)
    two = replace(OUTCOME, seeds_by_task={1: 2}, changes={"num_server_rounds": 5})
    RECIPE.collect([two], Store(store))
    first, second = (RECIPE.stored(cell, Store(store))[1]["hardware"] for cell in two.cells())
    assert "cores" in first and second == "an abacus"
    assert "origin" not in RECIPE.collect([two], Store(store))[0].table
