"""The code of the notebooks scheduler_overhead and fidelity."""

import pandas as pd
import pytest

import safl
from paper.claims import Evidence
from safl.files import resource
from tests.paper.notebook_code import definitions

overhead, fidelity = definitions("scheduler_overhead"), definitions("fidelity")


def verdict(claim, means):
    return claim.verdict(Evidence(means, [], ""), "")["verdict"]


@pytest.fixture
def article():
    """The authors' scheduler table in the shape of our means."""
    table = pd.read_csv(resource("data/published/article.csv")).dropna(subset="polling_calls")
    degree = pd.to_numeric(table["strategy"].str.removeprefix("M = "), errors="coerce")
    return table.assign(fedavg=degree.isna(), M=degree.fillna(20), F=20 - table["number_slow"])


@pytest.mark.parametrize(
    ("rule", "measure", "factor", "settings"),
    [
        ("fewer_polls", "polling_calls", 10, "M == 8 and number_slow == 4"),
        ("more_cpu", "server_cpu_pct", 0.1, "M == 8 and number_slow == 4"),
        ("reply_rate", "replies_per_second", 0.1, "M == 16 and number_slow == 4"),
        ("reply_rate", "replies_per_second", 2, "M == 10 and number_slow == 0"),
    ],
)
def test_a_rule_passes_the_authors_numbers_and_fails_if_one_changes(
    rule, measure, factor, settings, article
):
    assert verdict(getattr(overhead, rule), article) == "holds"
    article.loc[article.eval(settings), measure] *= factor
    assert verdict(getattr(overhead, rule), article) == "fails"


@pytest.mark.parametrize(
    ("clients", "percent", "expected"),
    [(20, 0.64, "holds"), (20, 0.66, "fails"), (20, 0.34, "fails"), (6, 0.5, "not tested")],
)
def test_the_overhead_is_judged_as_the_article_rounds_it(clients, percent, expected):
    means = pd.DataFrame({"num_clients": clients, "overhead_pct": [0.5, percent]})
    assert verdict(overhead.small_overhead, means) == expected


def test_the_fit_tells_a_pulls_cost_from_a_replys():
    rounds = pd.DataFrame({"polls": [10, 30, 60], "updates": [8, 8, 4], "wait_seconds": [1, 1, 3]})
    rounds["pull_seconds"] = 0.0003 * rounds["polls"] + 0.0001 * rounds["updates"]
    costs = overhead.costs_of_pulling(rounds)
    assert costs["milliseconds"].tolist() == pytest.approx([0.3, 0.1])
    assert costs["overhead_pct"].tolist() == pytest.approx([0.6, 0.04])


def test_a_small_fleet_stands_beside_the_row_with_its_shares():
    base = safl.Experiment(train=False, num_clients=6, number_slow=2, num_server_rounds=3)
    runs = safl.sweep([base.replace(semiasync_deg=4), base.replace(name="FedAvg")], store=None)
    rows = overhead.beside_the_article(runs)["published_for"]
    assert rows.tolist() == ["6 of 20 slow, M = 14", "6 of 20 slow, FedAvg"]


def test_delays_seen_through_polling_nodes_and_transport_predict_another_m():
    base = safl.Experiment(
        train=False, num_clients=6, number_slow=2, num_server_rounds=12, node_poll_seconds=3
    )
    runs = safl.sweep(base, store=None, semiasync_deg=[4, 6])
    for run in runs:
        run.updates["duration"] -= 0.7  # the client does not see its transport
        run.updates["earliest_at"] = run.updates["arrived_at"] - 0.05  # a real server skips no poll
    errors = fidelity.errors_of(fidelity.round_times(runs)).set_index(["strategy", "source"])
    assert errors["verdict"].dropna().tolist() == ["within"] * 4
    assert errors.loc[("M = 6", "prediction"), "delays_of"] == "M = 4"
    assert errors["error_pct"].abs().max() < 3


def test_a_replay_has_a_tighter_limit_than_a_prediction():
    ends = {"real": 100, "nominal": 50, "replay": 94, "prediction": 106}
    times = pd.DataFrame({"source": list(ends), "time": list(ends.values())})
    times = times.assign(runtime="ray", number_slow=1, strategy="M = 2", run_id=1, delays_of="")
    answer = fidelity.answer(fidelity.errors_of(times))
    assert "0 of 1 replays are within 5%; the worst is 6.0% off. 1 of 1 predictions" in answer
