import ast
from dataclasses import replace

import nbformat
import pandas as pd
import pytest

import safl
from paper import leaderboard
from paper.leaderboard import CONTENDERS, CURVES, OURS, TUNED, UNHURRIED
from safl.files import resource
from safl.strategies import levelled
from safl.strategies.catalog import STRATEGIES
from tests.own_code import Median
from tests.paper.notebook_code import definitions

tables = definitions("leaderboard")
BASE = safl.Experiment(dataset_name="mnist-5k", fraction_evaluate=0, max_seconds=3)
DEVELOPMENT_RUN_IDS = {1, 2, 3, 11, 12, 13, 14}


def planned(**parameters):
    """The notebook's grid."""
    names = {}
    for cell in nbformat.read(resource("notebooks") / "leaderboard.ipynb", 4).cells:
        if tags := {"parameters", "plan"} & set(cell.metadata.get("tags", ())):
            exec(cell.source, names)
            names |= parameters if "parameters" in tags else {}
    return names["grid"]


def small(label, settings):
    return leaderboard.entry(BASE, "two speeds", label, settings, model="logistic")


def evidence(*runs):
    """Each run is a scenario, a contender, a seed, and the time at which it has 95%."""
    rows = [
        {
            **{"scenario": scenario, "contender": contender, "run_id": seed, "part": "mnist-5k"},
            **{"target": 0.9, "experiment": BASE.replace(max_seconds=30)},
            **{"times": [1, seconds or 30], "accuracies": [0.5, 0.95 if seconds else 0.6]},
            **{"work_seconds": [2, 7], "megabytes": [1, 3], "worst_class_accuracy": 0.4},
        }
        for scenario, contender, seed, seconds in runs
    ]
    return tables.measured(pd.DataFrame(rows))


def test_a_miss_counts_with_its_whole_length():
    (row,) = tables.standings(
        evidence(("drift", OURS, 1, 10), ("drift", OURS, 2, None))
    ).itertuples()
    assert (row.seeds, row.reached, row.seconds_to_target) == (2, 1, 20)
    assert row.seconds_to_target_margin == pytest.approx(12.706 * 10, rel=1e-4)
    assert (row.accuracy_at_a_third, row.final_accuracy) == pytest.approx((0.725, 0.775))


def test_goals_use_the_best_m_of_each_scenario_and_report_a_loss():
    runs = evidence(
        *[("lognormal", OURS, 1, 2), ("drift", OURS, 1, 10)],
        *[("lognormal", "FedSaSync, M = 2", 1, 18), ("drift", "FedSaSync, M = 2", 1, None)],
        *[("lognormal", "FedSaSync, M = 8", 1, 25), ("drift", "FedSaSync, M = 8", 1, 8)],
        ("drift", UNHURRIED, 1, 100),
    )
    goals = tables.goals(runs)
    assert goals["measured"].tolist() == pytest.approx([(9 * 0.8) ** 0.5, 0.8, 0])
    assert goals["scenario"].tolist() == ["all", "drift", "drift"]
    assert goals["verdict"].tolist() == ["met", "missed", "met"]


@pytest.mark.parametrize("left_out", [OURS, "FedAvg", "FedBuff", "Levelled, M = 2", UNHURRIED])
def test_any_contender_may_be_left_out(left_out):
    labels = {OURS: 5, "FedAvg": 20, "FedBuff": 10, "Levelled, M = 2": 4, UNHURRIED: 100}
    runs = evidence(
        *[("drift", name, 1, time) for name, time in labels.items() if name != left_out]
    )
    assert set(tables.ranking(runs)["contender"]) == labels.keys() - {left_out, UNHURRIED}
    compared = labels.keys() - {left_out, UNHURRIED, OURS} if left_out != OURS else set()
    assert set(tables.speedups(runs).get("best", ())) == compared
    assert tables.goals(runs).empty == tables.ablation(runs).empty == (left_out == OURS)
    assert ("speed-up" in tables.answer(runs)) == (left_out != OURS)
    assert left_out not in set(tables.curves(runs)["contender"])


def test_every_strategy_takes_part_on_seeds_that_tuning_did_not_use():
    experiments = planned(scenarios="two speeds")["experiment"]
    not_entered = {"FADAS", "FedCompass", "SASAFL"}  # as docs/autosasync.md says
    assert STRATEGIES.keys() - {each.name for each in experiments} == not_entered
    assert len({each.polling_interval for each in experiments}) == 1
    run_ids = {each.run_id for each in experiments}
    assert len(run_ids) == 3
    assert run_ids.isdisjoint({*DEVELOPMENT_RUN_IDS, *tables.TUNING_RUN_IDS})


def test_the_settings_are_those_that_tuning_chose():
    table = pd.read_csv(resource("figures/paper/leaderboard_tuning.csv"), index_col="strategy")
    assert table["chosen"].map(ast.literal_eval).to_dict() == TUNED


def test_costs_count_what_was_sent_and_worked():
    """One round: 20 models go out, 16 come back, and every client works for about all of it."""
    experiment = small("FedSaSync, M = 16", CONTENDERS["FedSaSync, M = 16"])
    outcome = safl.outcomes(experiment, keep=CURVES, store=None).iloc[0]
    assert outcome["megabytes"][0] == round(36 * 7850 * 4 / 1e6, 1)
    assert outcome["work_seconds"][0] == pytest.approx(
        16 * 1.24 + 4 * outcome["times"][0], rel=0.03
    )
    assert 0 <= outcome["worst_class_accuracy"] < outcome["accuracies"][-1]


def test_your_own_strategy_takes_part_and_a_changed_rule_is_noticed(tmp_path, monkeypatch):
    entries = leaderboard.contenders([OURS], [{"name": Median, "semiasync-deg": 4}])
    assert list(entries) == [OURS, "Yours 1: Median"]
    grid, store = [small(*each) for each in entries.items()], safl.Store(tmp_path, workers=1)
    assert len(safl.outcomes(grid, keep=CURVES, store=store)) == 2
    store = replace(store, may_train=lambda missing: False)
    monkeypatch.setattr(levelled, "_TRUST", 0.2)
    assert safl.outcomes(grid, keep=CURVES, store=store).index.tolist() == [1]
    monkeypatch.setattr(Median, "from_round_9", 2, raising=False)
    assert safl.outcomes(grid, keep=CURVES, store=store).empty


def test_an_edit_to_what_is_kept_outdates_the_committed_outcomes(monkeypatch):
    grid = planned(scenarios="drift", strategies="Auto M, mean of models", with_cifar10=False)
    store = safl.Store(resource("data/runs/paper"), may_train=lambda missing: False)
    assert len(safl.outcomes(grid["experiment"], keep=CURVES, store=store)) == 3
    keep = leaderboard._keep
    monkeypatch.setattr(leaderboard, "_keep", lambda run: keep(run) | {"megabytes": []})
    assert safl.outcomes(grid["experiment"], keep=CURVES, store=store).empty


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        ({"scenarios": "drfit"}, "Did you mean 'drift'"),
        ({"strategies": "FedBuf"}, "Did you mean 'FedBuff'"),
        ({"strategies": []}, "strategies needs"),
        ({"target": 90}, "target is a share"),
        ({"seconds": "long"}, "max-seconds cannot be"),
        ({"own": 3}, "Unknown name"),
        ({"with_tuning": "no"}, "True or False"),
        ({"settings": {"name": "FedAvg"}}, "sets name itself"),
    ],
)
def test_a_bad_parameter_is_named(bad, message):
    with pytest.raises(safl.SaflError, match=message):
        planned(profile="quick", **bad)
