"""The grids, rules and answers of fairness, staleness, heterogeneity and your_fleet."""

import nbformat
import pandas as pd
import pytest

import safl
from paper import published, schedules
from safl.files import resource
from tests.paper.notebook_code import definitions


def planned(name, **parameters):
    """The variables of a notebook once its plan has run with these parameters."""
    names = {}
    for cell in nbformat.read(resource("notebooks") / f"{name}.ipynb", 4).cells:
        if tags := {"parameters", "plan"} & set(cell.metadata.get("tags", ())):
            exec(cell.source, names)
            names |= parameters if "parameters" in tags else {}
    return names


@pytest.fixture(scope="module")
def evidence():
    grid = planned("fairness", seeds=1, rounds=20, degrees=[12, 16], slow_fractions=0.2)["grid"]
    return published.evidence(safl.sweep(grid, store=None, workers=1))


@pytest.mark.parametrize(
    ("notebook", "rule", "measure", "value"),
    [
        ("fairness", "less_idle_time", "idle_share", 0.9),
        ("fairness", "even_within_groups", "jain_index_slow", 0.94),
        ("fairness", "even_within_groups", "updates_per_round", 21),
        ("fairness", "even_within_groups", "participation_slow", 11),
        ("staleness", "larger_degree_is_fresher", "total_staleness", 1000),
        ("staleness", "periodic_spikes", "staleness_without_slow", 9),
        ("staleness", "periodic_spikes", "slow_gap_sd", 3),
    ],
)
def test_each_part_of_a_rule_can_fail_its_claim(evidence, notebook, rule, measure, value):
    claim, means = getattr(definitions(notebook), rule), evidence.means
    bent = means.assign(**{measure: means[measure].mask(means["M"] == 16, value)})
    assert claim.verdict(evidence, notebook)["verdict"] == "holds"
    assert claim.verdict(evidence._replace(means=bent), notebook)["verdict"] == "fails"


def test_one_m_shows_no_trend(evidence):
    alone = evidence._replace(means=evidence.means.query("fedavg"))
    claim = definitions("staleness").larger_degree_is_fresher
    assert claim.verdict(alone, "staleness")["verdict"] == "not tested"


def test_the_answer_is_about_a_mixed_fleet_and_an_m_that_does_not_wait(evidence):
    fleets = pd.DataFrame({"number_slow": [0, 20, 12, 9], "num_clients": 20})
    assert schedules.one_fleet(fleets)["number_slow"].tolist() == [9]
    ours, fedavg = schedules.beside_fedavg(evidence.means)
    assert (ours["strategy"], fedavg["strategy"]) == ("M = 16", "FedAvg")
    assert schedules.beside_fedavg(evidence.means.assign(F=4))[0]["strategy"] == "M = 12"


@pytest.mark.parametrize("name", ["fairness", "staleness"])
def test_parameters_overrule_the_profile(name):
    assert len(planned(name, profile="quick")["grid"]) == 2 * 5 * 2
    settings = {"num-clients": 10, "fraction-slow": 0.3}
    grid = planned(name, seeds=3, rounds=2, degrees=4, settings=settings)["grid"]
    found = [(each.degree, each.number_slow, each.num_server_rounds, each.run_id) for each in grid]
    assert found == [(degree, 3, 2, run_id) for degree in (4, 10) for run_id in (1, 2, 3)]


def test_seeds_and_settings_reach_both_grids_of_heterogeneity():
    quick = planned("heterogeneity", profile="quick")
    assert (len(quick["tested"]), len(quick["grid"])) == (2 * 2, 12 * 2)
    assert {each.dataset_name for each in quick["grid"]} == {"mnist-5k"}
    settings = {"memory": "models", "max-seconds": 2}
    mine = planned("heterogeneity", profile="quick", seeds=1, alphas=1, settings=settings)
    assert [(each.memory, each.max_seconds) for each in mine["grid"]] == [("models", 2)] * 2
    assert [(each.run_id, each.max_seconds) for each in mine["tested"]] == [(1, 2)] * 2


def test_the_finding_names_the_worst_and_the_best():
    effects = pd.DataFrame(
        [(10, 1, "A", 0.9), (10, 1, "B", 0.8), (0.1, 1, "A", 0.5), (0.1, 1, "B", 0.7)],
        columns=["dirichlet_alpha", "client_rate_std", "strategy", "final_accuracy"],
    )
    code = definitions("heterogeneity")
    assert "A: from 50.0% at α = 0.1, σ = 1 to 90.0% at α = 10, σ = 1." in code.finding(effects)
    assert code.winners(effects).endswith("σ = 1: A (90.0%).\n- α = 0.1, σ = 1: B (70.0%).")


def advice_for(seconds, folder):
    file = folder / "fleet.csv"
    file.write_text("client,seconds\n" + "".join(f"{c},{s}\n" for c, s in enumerate(seconds)))
    names = planned("your_fleet", fleet_file=file)
    assert [each.degree for each in names["grid"]] == list(range(1, len(seconds) + 1))
    summary = safl.sweep(names["grid"], store=None, workers=1).summary().set_index("semiasync_deg")
    degree = definitions("your_fleet").recommend(summary)
    return degree, definitions("your_fleet").reason_for(degree, summary)


def test_the_recommended_m_is_the_number_of_fast_clients(tmp_path):
    degree, reason = advice_for([1] * 6 + [10] * 2, tmp_path)
    assert degree == 6 and "Rounds take 1 s against FedAvg's 10 s" in reason


def test_an_even_fleet_is_told_to_use_fedavg(tmp_path):
    degree, reason = advice_for([1, 1, 1.05], tmp_path)
    assert degree == 3 and "That is FedAvg" in reason


@pytest.mark.parametrize(
    ("name", "parameters", "message"),
    [
        ("your_fleet", {"tasks_per_client": 2}, "from 3 to 1000"),
        ("fairness", {"settings": {"number-slow": 2}}, "sets number-slow itself"),
        ("staleness", {"degrees": [30]}, "more than num-clients"),
        ("heterogeneity", {"law_seconds": None}, "may be None"),
        ("heterogeneity", {"rate_stds": [None]}, "takes numbers"),
        ("tour", {"number_slow": 7}, "more than num-clients"),
    ],
)
def test_a_bad_parameter_is_refused_by_the_plan(name, parameters, message):
    with pytest.raises(safl.SaflError, match=message):
        planned(name, **parameters)
