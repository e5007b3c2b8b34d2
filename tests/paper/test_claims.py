import pandas as pd
import pytest
from safl.studies.claims import CLAIMS
from safl.studies.report import record

from paper.results_folder import ResultsFolder
from safl.files import resource

BY_ID = {claim.id: claim for claim in CLAIMS}


def published(paper, condition):
    """The authors' table in the shape of our means."""
    table = pd.read_csv(resource("data/published") / f"{paper}.csv")
    table = table.join(table.add_prefix("published_"))
    if paper == "preprint":
        table = table.assign(num_clients=10, data_distribution="iid")
    fedavg = table["strategy"] == "FedAvg"
    degree = pd.to_numeric(table["strategy"].str.removeprefix("M = "), errors="coerce")
    return table.assign(
        name=fedavg.map({True: "FedAvg", False: "FedSaSync"}),
        semiasync_deg=degree.fillna(table["num_clients"]).astype(int),
        seeds=1,
        seconds_to_50pct_after_round_1_n=1,
    ).query(condition)


CIFAR = "dataset_name == 'uoft-cs/cifar10' and num_clients == 20"
IID = f"{CIFAR} and data_distribution == 'iid'"
CASES = [
    *(("preprint", "seeds == 1", id) for id in ("P1", "P2", "P2r", "P2t")),
    *(("article", IID, id) for id in ("1", "2a", "2b", "3b", "4", "7a", "8", "9")),
    ("article", CIFAR, "10b"),
    ("article", "num_clients == 100", "12"),
]


@pytest.mark.parametrize(("paper", "condition", "id"), CASES)
def test_a_rule_passes_the_authors_numbers_and_fails_other_ones(paper, condition, id):
    means = published(paper, condition)
    assert BY_ID[id].verdict(means)[0] == "holds"
    measures = [name for name in means.select_dtypes("float") if not name.startswith("published_")]
    verdicts = set()
    for power in (-3, 3):  # bend every measure one way or the other along M
        bend = (means["semiasync_deg"] / means["num_clients"]) ** power
        bend *= means["name"].map({"FedAvg": 1, "FedSaSync": 1.5**power})
        bent = means.assign(**{name: means[name] * bend for name in measures})
        verdicts.add(BY_ID[id].verdict(bent)[0])
    assert "fails" in verdicts


def test_other_data_or_missing_runs_leave_a_claim_untested():
    means = published("article", IID)
    assert BY_ID["4"].verdict(means.assign(dataset_name="mnist-5k"))[0] == "not tested"
    assert BY_ID["4"].verdict(means.query("number_slow == 0"))[0] == "not tested"


def test_a_missed_target_fails_a_claim():
    means = published("article", IID)
    means.loc[means["strategy"] == "M = 8", "seconds_to_50pct_after_round_1_n"] = 0
    assert [BY_ID[id].verdict(means)[0] for id in ("2b", "4")] == ["fails", "fails"]


def test_an_interval_is_over_the_seeds_that_can_test_the_claim():
    means = published("article", IID)
    seeds = [means.assign(seconds_to_50pct_after_round_1=seconds) for seconds in (30, 32, 34)]
    found = BY_ID["2b"].over_seeds([*seeds, means.assign(dataset_name="mnist-5k")])
    assert found == "seconds 32.0 [27.0, 37.0]. True on 3 of 3 seeds."  # 4.303 × 2 / √3 is 4.97
    assert BY_ID["2b"].over_seeds(seeds[:1]) == "One seed, so no interval."


def test_the_report_lists_every_claim_of_both_papers(tmp_path):
    for id, verdict in [("P1", "holds"), ("12", "fails")]:
        found = {"verdict": verdict, "ours": "7 s", "runs": "3 seeds"}
        (tmp_path / f"{BY_ID[id].figure}_mnist.png").touch()
        record(ResultsFolder(tmp_path), "quick", {id: found})
    report = (tmp_path / "claims.md").read_text()
    assert f"Holds: 1, fails: 1, not tested: {len(CLAIMS) - 2}" in report
    assert "[mnist](scalability_accuracy_mnist.png)" in report and "- 12: 3 seeds." in report
    assert {id.rstrip("abrt") for id in BY_ID} == {
        "P1",
        "P2",
        "P3",
        *map(str, range(1, 13)),
        *(f"S{number}" for number in range(1, 11)),
    }
    assert all(claim.rule and claim.rule in report for claim in CLAIMS)
