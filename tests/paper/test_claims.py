import json

import pandas as pd
import pytest

import safl
from paper.claims import Claim, Evidence
from paper.published import evidence
from paper.report import record
from paper.reproduce import NOTEBOOKS
from paper.results_folder import ResultsFolder
from safl.files import resource
from tests.paper.notebook_code import definitions

TIME, EFFICIENCY = "seconds_to_50pct_after_round_1", "loss_drop_per_second"
CIFAR = "dataset_name == 'uoft-cs/cifar10' and num_clients == 20"
IID = f"{CIFAR} and data_distribution == 'iid'"


def claims_of(notebook):
    values = vars(definitions(notebook)).values()
    return {each.id: each for each in values if isinstance(each, Claim)}


def judged(id, means, by_seed=(), notebook="convergence"):
    return claims_of(notebook)[id].verdict(Evidence(means, by_seed, "3 seeds"), notebook)


def verdict(id, means, notebook="convergence"):
    return judged(id, means, notebook=notebook)["verdict"]


def authors(paper, condition="seeds == 1"):
    """Their table in the shape of our means, with no `published_` copy to compare itself with."""
    table = pd.read_csv(resource("data/published") / f"{paper}.csv")
    if paper == "preprint":
        table = table.assign(num_clients=10, data_distribution="iid")
    degree = pd.to_numeric(table["strategy"].str.removeprefix("M = "), errors="coerce")
    return table.assign(
        fedavg=table["strategy"] == "FedAvg",
        M=degree.fillna(table["num_clients"]).astype(int),
        F=table["num_clients"] - table["number_slow"],
        seeds=1,
        **{f"{TIME}_n": 1},
    ).query(condition)


@pytest.mark.parametrize(
    ("notebook", "id", "paper", "condition"),
    [
        *(("convergence", id, "preprint", "seeds == 1") for id in ("P1", "P2")),
        *(("convergence", id, "article", IID) for id in ("1", "2a", "2b", "4")),
        *(("scheduler_overhead", id, "article", IID) for id in ("7a", "8", "9")),
        ("non_iid", "10b", "article", CIFAR),
        ("scalability", "12", "article", "num_clients == 100"),
    ],
)
def test_a_rule_passes_the_authors_numbers_and_fails_other_ones(notebook, id, paper, condition):
    means = authors(paper, condition)
    assert verdict(id, means, notebook) == "holds"
    verdicts = set()
    for power in (-3, 3):  # bend every measure one way or the other along M
        bend = (means["M"] / means["num_clients"]) ** power
        bend *= means["fedavg"].map({True: 1, False: 1.5**power})
        bent = means.assign(**{name: means[name] * bend for name in means.select_dtypes("float")})
        verdicts.add(verdict(id, bent, notebook))
    assert "fails" in verdicts


# Three rules compare ours with a published column. Each gets numbers from another source here.


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, "holds"),
        ({"evaluation_seconds": 0.7}, "fails"),  # rounds that are 6% longer
        ({"number_slow": 1}, "fails"),  # rounds as long, with more updates than two slow ones give
    ],
)
def test_the_logged_rounds_judge_a_simulated_fleet(settings, expected):
    base = definitions("convergence").PREPRINT.replace(train=False, num_server_rounds=6)
    runs = safl.sweep(
        base.replace(**{"number_slow": 2} | settings), semiasync_deg=[8, 10], store=None
    )
    for run in runs:
        run.experiment = run.experiment.replace(number_slow=2)
    assert verdict("P2r", evidence(runs, "preprint").means) == expected


@pytest.mark.parametrize(("one_cell", "expected"), [(1, "holds"), (1.13, "fails"), (0.87, "fails")])
def test_tables_3_and_4_judge_cells_worked_out_from_the_authors_logs(one_cell, expected):
    means = authors("preprint").rename(columns={EFFICIENCY: f"published_{EFFICIENCY}"})
    means[EFFICIENCY] = (means["first_loss"] - means["final_loss"]) / means["total_seconds"]
    means.loc[0, EFFICIENCY] *= one_cell
    assert verdict("P2t", means) == expected


@pytest.mark.parametrize(
    ("seconds", "expected"),
    [
        ([10, 18, 32], "holds"),  # the article has 36, 65 and 114
        ([10, 13, 32], "fails"),
        ([10, 18, 41], "fails"),
        ([36, 36, 36], "fails"),
    ],
)
def test_the_stall_is_judged_by_the_published_multiples(seconds, expected):
    means = authors("article", f"{IID} and number_slow == 4 and M >= 16 and not fedavg")
    means = means.rename(columns={TIME: f"published_{TIME}"}).assign(**{TIME: seconds})
    assert verdict("3b", means) == expected


def test_other_data_or_missing_runs_leave_a_claim_untested():
    means = authors("article", IID)
    assert verdict("4", means.assign(dataset_name="mnist-5k")) == "not tested"
    assert verdict("4", means.query("number_slow == 0")) == "not tested"
    assert verdict("4", evidence(safl.Runs()).means) == "not tested"


def test_a_missed_target_fails_a_claim():
    means = authors("article", IID)
    means.loc[means["strategy"] == "M = 8", f"{TIME}_n"] = 0
    assert [verdict(id, means) for id in ("2b", "4")] == ["fails", "fails"]


def test_an_interval_is_over_the_seeds_that_can_test_the_claim():
    means = authors("article", IID)
    seeds = [means.assign(**{TIME: seconds}) for seconds in (30, 32, 34)]
    found = judged("2b", means, [*seeds, means.assign(dataset_name="mnist-5k")])["seeds"]
    assert found == "seconds 32.0 [27.0, 37.0]. True on 3 of 3 seeds."  # 4.303 × 2 / √3 is 4.97
    assert judged("2b", means, seeds[:1])["seeds"] == "One seed, so no interval."


def test_the_report_has_each_verdict_with_its_rule_figure_and_runs(tmp_path):
    at_scale = authors("article", "num_clients == 100")
    found = {
        "convergence": {"P1": judged("P1", authors("preprint")), "4": judged("4", pd.DataFrame())},
        "scalability": {"12": judged("12", at_scale.assign(**{TIME: 9}), notebook="scalability")},
    }
    (tmp_path / "scalability_accuracy_mnist.png").touch()
    for notebook, verdicts in found.items():
        record(ResultsFolder(tmp_path), "quick", notebook, verdicts)
    report = (tmp_path / "claims.md").read_text()
    assert "Holds: 1, fails: 1, not tested: 1" in report
    assert "[mnist](scalability_accuracy_mnist.png)" in report and "- 12: 3 seeds." in report
    assert "Every M's loss drop per second is within 10% of FedAvg's." in report


def test_every_claim_of_the_three_papers_has_one_rule_and_is_judged():
    claims = [each for notebook in NOTEBOOKS for each in claims_of(notebook).values()]
    ids = [each.id for each in claims]
    assert len(ids) == len(set(ids)) and all(each.judge.__doc__ for each in claims)
    assert {id.rstrip("abrt") for id in ids} == {
        *("P1", "P2", "P3"),
        *map(str, range(1, 13)),
        *(f"S{number}" for number in range(1, 11)),
    }
    committed = json.loads(resource("figures/paper/claims.json").read_bytes())
    assert [
        id for id in ids if committed.get(id, {}).get("verdict") not in ("holds", "fails")
    ] == []
