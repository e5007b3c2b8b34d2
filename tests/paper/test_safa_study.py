import json

import numpy as np
import pandas as pd
import pytest
from safl.studies.evidence import Evidence
from safl.studies.safa import outcomes, tables
from safl.studies.safa.bias import bias_by_round
from safl.studies.safa.design import AUTHORS, REAL, SafaDesign

import safl
from safl.analysis.metrics import thrift
from safl.learning import sources
from safl.learning.data import load_data
from safl.learning.splits import shards
from safl.store.store import Store


def cell(task, protocol, accounting, crash_prob, fraction, train=False, **parameters):
    design = SafaDesign({task: 1}, [crash_prob], [fraction], [5], [protocol], [accounting], train)
    (only,) = design.adjusted(**parameters).cells()
    return only


def test_gaussian_shards_are_consecutive_blocks_of_the_right_spread():
    parts = [shard.train for shard in shards(cell(3, "SAFA", REAL, 0, 1).experiment)]
    sizes = np.array(list(map(len, parts[:-1])))
    assert np.array_equal(np.concatenate(parts), np.arange(130_535))
    assert sizes.min() >= 0.7 * 100 - 1
    assert sizes.std() / sizes.mean() == pytest.approx(0.3, abs=0.03)


def test_a_task_takes_the_papers_time():
    """n E / (B s) for a shard of n rows, test rows included, and two transfers of 57.14 s."""
    experiment = cell(1, "FedAvg", REAL, 0, 1).experiment
    first = safl.run(experiment.replace(num_server_rounds=1)).updates.iloc[0]
    rows = first["examples"] * 506 / 354
    assert first["duration"] == pytest.approx(rows * 3 / (5 * 2.026187) + 114.286, abs=1e-2)


def test_the_authors_never_reset_their_count_of_copies():
    theirs, real = (outcomes.play_cell(cell(2, "FedAvg", how, 0, 0.1)) for how in (AUTHORS, REAL))
    assert real["distribution_seconds"] == pytest.approx(10 * 0.008)
    assert theirs["distribution_seconds"] == pytest.approx(10 * 0.008 * 51 / 2)


def test_without_crashes_both_accountings_time_fedavg_alike():
    found = [outcomes.play_cell(cell(2, "FedAvg", how, 0, 0.3)) for how in (AUTHORS, REAL)]
    theirs, real = (each["round_seconds"] - each["distribution_seconds"] for each in found)
    assert theirs == pytest.approx(real, rel=1e-4)


def test_the_authors_accounting_meets_the_formulas():
    safa = outcomes.play_cell(cell(3, "SAFA", AUTHORS, 0.7, 0.1))
    assert safa["effective_update_ratio"] == pytest.approx(0.1)
    assert safa["sync_ratio"] == pytest.approx(0.3 / (1 - 0.7**6), abs=0.01)
    fedavg = outcomes.play_cell(cell(3, "FedAvg", AUTHORS, 0.3, 0.5))
    assert fedavg["futility"] == pytest.approx(0.3 / 2, abs=0.01)


def test_task_1_reaches_the_workbooks_loss_and_accuracy():
    found = outcomes.play_cell(cell(1, "SAFA", AUTHORS, 0.3, 0.3, train=True))
    assert found["best_loss"] == pytest.approx(0.0315, abs=3e-4)
    assert found["best_accuracy"] == pytest.approx(0.642, abs=3e-3)
    assert found["losses"] == sorted(found["losses"], reverse=True)  # the best model is kept


def test_the_metrics_of_a_worked_example():
    """Client 0 is picked, undrafted and picked. Client 1 is picked in round 2, a round late.
    Client 2 is deprecated in round 3, at 2.5 s, and so wastes 2.5 s of its 3.5."""
    experiment = safl.Experiment(
        name="SAFA",
        fleet_seconds=[[1], [2.5], [50]],
        fraction_train=0.3,
        lag_tolerance=1,
        num_server_rounds=3,
        polling_interval=0,
        train=False,
    )
    assert thrift(safl.run(experiment)) == pytest.approx(
        {
            "effective_update_ratio": 1 / 3,
            "sync_ratio": (3 + 1 + 3) / 9,
            "version_variance": (0 + 0.25 + 0) / 3,
            "futility": (0 + 0 + 2.5 / 3.5) / 3,
        }
    )


def test_the_simulated_bias_has_the_derived_limits():
    last = bias_by_round(rounds=14, trials=1500).table.query("round == 14")
    assert last["derived"].tolist() == pytest.approx([1, 1.41, 0.71], abs=0.03)
    assert last["simulation"].tolist() == pytest.approx([1, 1.41, 0.71], abs=0.12)


def test_outcomes_are_stored_resumed_and_outdated(tmp_path, monkeypatch):
    monkeypatch.setattr("safl.studies.outcomes.cpu_count", lambda: 1)
    design = SafaDesign({1: 2}, [0.3], [0.3], protocols=["SAFA"], accountings=[AUTHORS])
    (first,) = outcomes.RECIPE.collect([design], Store(tmp_path))
    (file,) = tmp_path.glob("safa/*.jsonl")
    file.write_text(file.read_text()[:-9])  # as after a kill
    assert len(outcomes.RECIPE.collect([design], Store(tmp_path), play=False)[0]) == 1
    assert outcomes.RECIPE.collect([design], Store(tmp_path))[0].table.equals(first.table)
    assert len(outcomes.RECIPE.collect([design], Store(tmp_path), play=False)[0]) == 2

    monkeypatch.setattr("safl.studies.safa.authors.select", lambda order, *_: set(order[:1]))
    with pytest.raises(safl.SaflError, match="outdated: training now gives other numbers"):
        outcomes.RECIPE.collect([design], Store(tmp_path, precious=True))
    assert not outcomes.RECIPE.collect([design], Store(tmp_path))[0].table.equals(first.table)
    heading, *rows = map(json.loads, file.read_text().splitlines())
    assert (heading["format"], len(rows)) == (2, 2)
    assert heading["settings"] | rows[1]["settings"] == design.experiments()[1].settings()
    assert heading["provenance"]["parameters"]["lag_tolerance"] == 5

    file.write_text(file.read_text().replace('"futility":0.', '"futility":1.'))
    with pytest.raises(safl.SaflError, match="it is damaged"):
        outcomes.RECIPE.collect([design], Store(tmp_path, precious=True))
    file.write_text("my notes")
    with pytest.raises(safl.SaflError, match="no file of outcomes"):
        outcomes.RECIPE.collect([design], Store(tmp_path))
    assert file.read_text() == "my notes"


def test_boston_is_scaled_and_cut_as_in_the_paper():
    data = load_data("boston")
    assert (data.train.inputs.shape, data.test.inputs.shape) == ((354, 12), (152, 12))
    every_row = np.vstack([np.column_stack(data.train), np.column_stack(data.test)])
    assert (set(every_row.min(axis=0)), set(every_row.max(axis=0))) == ({0}, {1})


def test_the_kdd_download_is_cut_to_the_papers_subset(monkeypatch):
    table = pd.DataFrame(
        {
            "protocol_type": [b"tcp", b"udp", b"tcp", b"tcp"],
            "service": b"http",
            "flag": b"SF",
            "src_bytes": [1, 2, 30_001, 30_000],
            "dst_bytes": [5, 6, 7, 8],
            "wrong_fragment": [0, 1, 0, 0],
            "labels": [b"normal.", b"normal.", b"back.", b"neptune."],
        },
        dtype=object,
    )
    bunch = type("Bunch", (), {"frame": table})
    monkeypatch.setattr("sklearn.datasets.fetch_kddcup99", lambda **options: bunch)
    assert sources._download_kdd().to_dict("list") == {
        "src_bytes": [1, 30_000],
        "dst_bytes": [5, 8],
        "label": [-1, 1],
    }


def test_new_outcomes_never_join_those_from_another_copy_of_the_data(tmp_path, monkeypatch):
    monkeypatch.setenv("SAFL_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr("safl.learning.data._EMBEDDED", ())  # as if it were downloaded
    design = SafaDesign({1: 1}, [0.3], [0.5], [5], ["SAFA"], [REAL], train=True).adjusted(rounds=2)
    store = Store(tmp_path, precious=True)
    outcomes.RECIPE.collect([design], store)
    (cell,) = design.cells()
    stored = outcomes.RECIPE.stored(cell, store)
    elsewhere = stored.provenance | {"data": {"fingerprint": "0", "lossy": False}}
    store.save_outcome(outcomes.RECIPE.place(cell), stored._replace(provenance=elsewhere))
    assert all(outcomes.RECIPE.collect([design], store))
    with pytest.raises(safl.SaflError, match="another copy"):
        outcomes.RECIPE.collect([design.adjusted(seeds=2, rounds=2)], store)


def test_a_cell_that_was_not_trained_says_so():
    cells = [(1, 0.1, 0.3), (1, 0.1, 1.0), (1, 0.7, 0.3), (1, 0.7, 1.0), (2, 0.7, 0.3)]
    runs = pd.DataFrame(cells, columns=["task", "crash_prob", "fraction"])
    runs = runs.assign(accounting=REAL, protocol="SAFA", best_accuracy=0.5)
    shown = tables.accuracy(Evidence(runs, str)).iloc[:, -2:].to_numpy().tolist()
    assert shown == [["0.5000"] * 2] * 2 + [["not trained"] * 2, ["0.5000", "not trained"]]
