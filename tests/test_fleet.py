import pytest
from flwr.app import Context, Message, RecordDict
from flwr.clientapp import ClientApp

import safl
from safl.analysis.runs import Runs
from safl.experiments.assembly import build_fleet
from safl.fleet.emulation import TIMING_RECORD
from safl.flower_internals import claim_server_identity
from tests.helpers import model, reply_with
from tests.paper.notebook_code import definitions

ARTICLE = safl.Experiment(startup_seconds=20.0, evaluation_seconds=0.45)
PREPRINT = definitions("convergence").PREPRINT
EXACT = safl.Experiment(number_slow=1, compute_spread=0, train=False)


def test_worked_times():
    fleet = build_fleet(EXACT.replace(local_epochs=3, startup_seconds=10), None).latency
    assert [fleet(0, 1), fleet(1, 1), fleet(1, 0)] == pytest.approx([16.68, 3.72, 13.72])


def test_computing_follows_the_shard_and_sleep_does_not():
    run = safl.run(EXACT.replace(data_distribution="dirichlet", name="FedAvg", num_server_rounds=1))
    share = run.updates["examples"] / run.updates["examples"].mean()
    assert run.updates["duration"].tolist() == pytest.approx(
        [5 + 0.56 * share[0], *1.24 * share[1:]], abs=1e-5
    )


def test_the_quick_data_has_the_papers_timing():
    paper = ARTICLE.replace(train=False, number_slow=4, num_server_rounds=10)
    assert safl.run(paper).rounds.equals(safl.run(paper.replace(dataset_name="mnist-5k")).rounds)


def test_strategies_meet_the_same_delays():
    first, second = (
        safl.run(safl.Experiment(train=False, num_server_rounds=9, semiasync_deg=degree))
        .updates.query("client == 3")["duration"]
        .tolist()[:3]
        for degree in (10, 20)
    )
    assert first == second
    assert len(set(first)) == 3


@pytest.mark.parametrize(
    ("slow", "degree", "seconds", "updates"),
    [
        (0, 7, 3.52, [10, 10]),
        (1, 9, 3.52, [9, 10]),
        (2, 8, 3.52, [8, 10]),
        (1, 10, 6.52, [10, 10]),
        (2, 9, 6.52, [10, 10]),
    ],
)
def test_the_preprints_logs(slow, degree, seconds, updates):
    rounds = safl.run(PREPRINT.replace(train=False, number_slow=slow, semiasync_deg=degree)).rounds
    assert rounds["time"].diff()[1:].tolist() == pytest.approx([seconds] * 49)
    assert rounds["updates"].tolist() == updates * 25


@pytest.mark.parametrize(
    ("settings", "logged"),
    [
        ({"name": "FedAvg"}, 1.83),
        ({"name": "FedAvg", "number_slow": 4}, 6.09),
        ({"semiasync_deg": 8}, 0.88),
    ],
)
def test_the_articles_calibration_rows(settings, logged):
    summary = Runs([safl.run(ARTICLE.replace(train=False, **settings))]).summary()
    assert summary["round_seconds"].item() == pytest.approx(logged, rel=0.02)


def test_the_mod_holds_each_reply_for_its_tasks_time():
    app = ClientApp(mods=[safl.delay_mod(lambda client, task: 0.01 * client + 0.05 * task)])
    app.train()(lambda message, context: reply_with(message, model(0)))
    context = Context(claim_server_identity(), 5, {"partition-id": 2}, RecordDict(), {})
    reports = [app(Message(RecordDict(), 5, "train"), context).content[TIMING_RECORD] for _ in "ab"]
    assert reports[0]["client"] == 2
    assert reports[0]["seconds"] >= 0.02
    assert reports[1]["seconds"] >= 0.07
