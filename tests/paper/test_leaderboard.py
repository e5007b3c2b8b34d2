import ast

import pandas as pd
import pytest
from safl.studies.evidence import Evidence
from safl.studies.leaderboard import tables
from safl.studies.leaderboard.design import OURS, TUNED, UNHURRIED, Contest
from safl.studies.leaderboard.outcomes import RECIPE, play_cell

import safl
from safl.files import resource
from safl.store.store import Store
from safl.strategies import levelled
from safl.strategies.catalog import STRATEGIES
from tests.own_code import Median

SMALL = Contest(seconds=3, scenarios=["two speeds"], seeds=1, changes={"model": "logistic"})


def evidence(*runs):
    """Each run is a scenario, a contender, a seed, and the time at which it has 95%."""
    rows = [
        {
            **{"scenario": scenario, "contender": contender, "run_id": seed},
            **{"family": contender.partition(", M")[0], "target": 0.9, "max_seconds": 30},
            **{"times": [1, seconds or 30], "accuracies": [0.5, 0.95 if seconds else 0.6]},
            **{"work_seconds": [2, 7], "megabytes": [1, 3], "worst_class_accuracy": 0.4},
        }
        for scenario, contender, seed, seconds in runs
    ]
    return Evidence(pd.DataFrame(rows), str)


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


def test_every_strategy_takes_part_on_seeds_that_tuning_did_not_use():
    experiments = Contest().experiments()
    assert {each.name for each in experiments} >= STRATEGIES.keys()
    assert min(each.run_id for each in experiments) > 11
    assert len({each.polling_interval for each in experiments}) == 1


def test_the_settings_are_those_that_tuning_chose():
    lines = (
        resource("figures/paper/leaderboard_tuning.md").read_text().replace("\\", "").splitlines()
    )
    cells = [line.split("|") for line in lines if "{" in line]
    assert {row[1].strip(): ast.literal_eval(row[4].strip()) for row in cells} == TUNED


def test_costs_count_what_was_sent_and_worked():
    """One round: 20 models go out, 16 come back, and every client works for about all of it."""
    (cell,) = SMALL.only("FedSaSync, M = 16").cells()
    outcome = play_cell(cell)
    assert outcome["megabytes"][0] == round(36 * 7850 * 4 / 1e6, 1)
    assert outcome["work_seconds"][0] == pytest.approx(
        16 * 1.24 + 4 * outcome["times"][0], rel=0.03
    )
    assert 0 <= outcome["worst_class_accuracy"] < outcome["accuracies"][-1]


def test_your_own_strategy_takes_part_and_a_changed_rule_is_noticed(tmp_path, monkeypatch):
    monkeypatch.setattr("safl.studies.outcomes.cpu_count", lambda: 1)
    own = {"name": Median, "semiasync-deg": 4}
    contest = SMALL.adjusted(strategies=OURS, own=own, settings=SMALL.changes)
    (runs,) = RECIPE.collect([contest], Store(tmp_path))
    assert set(tables.ranking(runs)["contender"]) == {OURS, "Yours 1: Median"}
    monkeypatch.setattr(levelled, "_TRUST", 0.2)
    (current,) = RECIPE.collect([contest], Store(tmp_path), play=False)
    assert current.table["contender"].tolist() == ["Yours 1: Median"]
    monkeypatch.setattr(Median, "from_round_9", 2, raising=False)
    assert not RECIPE.collect([contest], Store(tmp_path), play=False)[0]


@pytest.mark.parametrize("bad", [{"scenarios": "drfit"}, {"strategies": "FedBuf"}])
def test_a_misspelt_name_is_met_with_the_nearest(bad):
    with pytest.raises(safl.SaflError, match="Did you mean"):
        Contest().adjusted(**bad)
