import json

import numpy as np
import pandas as pd
import pytest

import safl
from paper import safa
from paper.claims import Evidence
from paper.safa import AUTHORS, REAL
from safl.analysis.metrics import thrift
from safl.learning import sources
from safl.learning.data import load_data
from safl.learning.splits import shards
from safl.store import outcome_file
from tests.paper.notebook_code import definitions

KEEPERS = {AUTHORS: safa.AS_THE_AUTHORS, REAL: safa.ON_THE_LOOP}


def cell(task, protocol, crash_prob, fraction, train=False, **changes):
    base = safa.task(task, train=train, crash_prob=crash_prob, **changes)
    return safa.protocol(base, protocol, fraction)


def played(accounting, experiment):
    return safl.outcomes(experiment, keep=KEEPERS[accounting], store=None).iloc[0]


def test_gaussian_shards_are_consecutive_blocks_of_the_right_spread():
    parts = [shard.train for shard in shards(cell(3, "SAFA", 0, 1))]
    sizes = np.array(list(map(len, parts[:-1])))
    assert np.array_equal(np.concatenate(parts), np.arange(130_535))
    assert sizes.min() >= 0.7 * 100 - 1
    assert sizes.std() / sizes.mean() == pytest.approx(0.3, abs=0.03)


def test_a_task_takes_the_papers_time():
    """n E / (B s) for a shard of n rows, test rows included, and two transfers of 57.14 s."""
    experiment = cell(1, "FedAvg", 0, 1)
    first = safl.run(experiment.replace(num_server_rounds=1)).updates.iloc[0]
    rows = first["examples"] * 506 / 354
    assert first["duration"] == pytest.approx(rows * 3 / (5 * 2.026187) + 114.286, abs=1e-2)


def test_the_authors_never_reset_their_count_of_copies():
    theirs, real = (played(how, cell(2, "FedAvg", 0, 0.1)) for how in (AUTHORS, REAL))
    assert real["distribution_seconds"] == pytest.approx(10 * 0.008)
    assert theirs["distribution_seconds"] == pytest.approx(10 * 0.008 * 51 / 2)


def test_without_crashes_both_accountings_time_fedavg_alike():
    found = [played(how, cell(2, "FedAvg", 0, 0.3)) for how in (AUTHORS, REAL)]
    theirs, real = (each["round_seconds"] - each["distribution_seconds"] for each in found)
    assert theirs == pytest.approx(real, rel=1e-4)


def test_the_authors_accounting_meets_the_formulas():
    ours = played(AUTHORS, cell(3, "SAFA", 0.7, 0.1))
    assert ours["effective_update_ratio"] == pytest.approx(0.1)
    assert ours["sync_ratio"] == pytest.approx(0.3 / (1 - 0.7**6), abs=0.01)
    fedavg = played(AUTHORS, cell(3, "FedAvg", 0.3, 0.5))
    assert fedavg["futility"] == pytest.approx(0.3 / 2, abs=0.01)


def test_task_1_reaches_the_workbooks_loss_and_accuracy():
    found = played(AUTHORS, cell(1, "SAFA", 0.3, 0.3, train=True))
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
    last = definitions("safa").bias_by_round(rounds=14, trials=1500).query("round == 14")
    assert last["derived"].tolist() == pytest.approx([1, 1.41, 0.71], abs=0.03)
    assert last["simulation"].tolist() == pytest.approx([1, 1.41, 0.71], abs=0.12)


def test_outcomes_are_stored_resumed_and_outdated(tmp_path, monkeypatch):
    def collect(**store):
        store = safl.Store(tmp_path, workers=1, **store)
        return safl.outcomes(grid, keep=safa.AS_THE_AUTHORS, store=store)

    grid = safl.combinations(cell(1, "SAFA", 0.3, 0.3), run_id=[1, 2])
    first = collect()
    (file,) = tmp_path.glob("safa/*.jsonl")
    file.write_text(file.read_text()[:-9])  # as after a kill
    assert len(collect(may_train=lambda missing: False)) == 1
    assert collect().equals(first)
    assert len(collect(may_train=lambda missing: False)) == 2

    monkeypatch.setattr("paper.safa_authors.select", lambda order, *_: set(order[:1]))
    with pytest.raises(safl.SaflError, match="outdated: training now gives other numbers"):
        collect(precious=True)
    assert not collect().equals(first)
    heading, *rows = map(json.loads, file.read_text().splitlines())
    assert (heading["format"], len(rows)) == (2, 2)
    assert heading["settings"] | rows[1]["settings"] == grid[1].settings()
    assert heading["provenance"]["parameters"]["lag_tolerance"] == 5

    file.write_text(file.read_text().replace('"futility":0.', '"futility":1.'))
    with pytest.raises(safl.SaflError, match="it is damaged"):
        collect(precious=True)
    file.write_text("my notes")
    with pytest.raises(safl.SaflError, match="no file of outcomes"):
        collect()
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
    one, keep = cell(1, "SAFA", 0.3, 0.5, train=True, num_server_rounds=2), safa.ON_THE_LOOP
    store, place = safl.Store(tmp_path, precious=True), keep.place(one)
    safl.outcomes(one, keep=keep, store=store)
    stored = outcome_file.read(tmp_path / place.file)[place.key]
    elsewhere = stored.provenance | {"data": {"fingerprint": "0", "lossy": False}}
    store.save_outcome(place, stored._replace(provenance=elsewhere))
    assert len(safl.outcomes(one, keep=keep, store=store)) == 1
    with pytest.raises(safl.SaflError, match="another copy"):
        safl.outcomes(one, keep=keep, store=store, run_id=[1, 2])


def test_a_cell_that_was_not_trained_says_so():
    cells = [(1, 0.1, 0.3), (1, 0.1, 1.0), (1, 0.7, 0.3), (1, 0.7, 1.0), (2, 0.7, 0.3)]
    runs = pd.DataFrame(cells, columns=["task", "crash_prob", "fraction"])
    runs = runs.assign(accounting=REAL, protocol="SAFA", best_accuracy=0.5)
    shown = definitions("safa").accuracy(runs).iloc[:, -2:].to_numpy().tolist()
    assert shown == [["0.5000"] * 2] * 2 + [["not trained"] * 2, ["0.5000", "not trained"]]


def verdict(rule, runs):
    return getattr(definitions("safa"), rule).verdict(Evidence(runs, [], ""), "safa")["verdict"]


def table(metric, task, cells, accounting=AUTHORS):
    """`cells` has the values of SAFA, FedAvg and FedCS by crash probability and fraction."""
    rows = [
        (task, accounting, protocol, *point, value)
        for point, values in cells.items()
        for protocol, value in zip(safa.PROTOCOLS, values, strict=False)
    ]
    columns = ["task", "accounting", "protocol", "crash_prob", "fraction", metric]
    return pd.DataFrame(rows, columns=columns)


@pytest.mark.parametrize(
    ("rule", "metric", "task", "cells", "factor"),
    [
        ("task_1_rounds", "round_seconds", 1, {(0.5, 0.1): (169, 372, 200)}, 1.45),
        ("task_2_rounds", "round_seconds", 2, {(0.5, 0.1): (203, 5602, 1273)}, 1.35),
        ("task_2_rounds_for_real", "round_seconds", 2, {(0.5, 0.1): (203, 5602, 1273)}, 1.35),
        (
            *("task_3_rounds", "round_seconds", 3),
            *({(0.7, 0.1): (213, 1640, 900), (0.1, 0.3): (354, 1640, 1319)}, 1.35),
        ),
        ("little_waste", "futility", 3, {(0.1, 0.1): (0.039, 0.3, 0.3)}, 1.05),
        ("effective_updates", "effective_update_ratio", 2, {(0.7, 0.5): (0.3, 0.15, 0.1)}, 1.2),
        ("task_1_accuracy", "best_accuracy", 1, {(0.7, 0.1): (0.64, 0.61, 0.5)}, 0.98),
        ("task_2_accuracy", "best_accuracy", 2, {(0.3, 0.3): (0.97, 0.97, 0.97)}, 0.98),
        ("task_3_accuracy", "best_accuracy", 3, {(0.3, 0.3): (0.995, 0.995, 0.995)}, 0.99),
    ],
)
def test_a_claim_holds_until_safa_is_a_little_worse(rule, metric, task, cells, factor):
    runs = table(metric, task, cells, REAL if rule.endswith("real") else AUTHORS)
    assert verdict(rule, runs) == "holds"
    assert verdict(rule, runs.query("protocol != 'FedCS'")) == "not tested"
    runs[metric] *= np.where(runs["protocol"] == "SAFA", factor, 1)
    assert verdict(rule, runs) == "fails"


def test_the_claims_on_lag_and_bias_can_hold_and_fail():
    lags = pd.DataFrame({"lag_tolerance": [1, 10], "sync_ratio": [0.58, 0.31]})
    lags = lags.assign(version_variance=[0.05, 1.47], effective_update_ratio=0.3)
    lags = lags.assign(accounting=AUTHORS, crash_prob=0.7, fraction=0.5)
    assert verdict("lag_tolerance_trades", lags) == "holds"
    for metric in ("sync_ratio", "version_variance", "effective_update_ratio"):
        values = [1, 0] if metric == "version_variance" else [0, 1]
        assert verdict("lag_tolerance_trades", lags.assign(**{metric: values})) == "fails"
    biases = pd.DataFrame({"case": 2, "simulation": [1.4, 0.53], "derived": 1.4})
    assert [verdict("less_bias", each) for each in (biases, biases[:1])] == ["holds", "fails"]
