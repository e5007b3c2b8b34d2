"""AFL-Sim's laws, and the ways in which fleets compose. Every test is seeded."""

import math
import time
from types import SimpleNamespace

import numpy as np
import pytest
from flwr.app import ConfigRecord, Context, Message, RecordDict
from scipy import stats

import safl
from safl.experiments.assembly import build_fleet
from safl.fleet.speeds import client_rates
from safl.learning.splits import shards
from tests.helpers import grid_of, model, reply_with
from tests.paper.notebook_code import definitions

LOGNORMAL = safl.Experiment(
    name="AFL-Sim",
    num_clients=10,
    client_rate_std=1,
    polling_interval=0,
    data_distribution="dirichlet",
    train=False,
)


@pytest.mark.parametrize("name", ["AFL-Sim", "FedBuff", "FedAsync"])
def test_merged_arrivals_are_poisson_and_shares_follow_the_rates(name):
    run = safl.run(LOGNORMAL.replace(name=name, num_server_rounds=10**6, max_seconds=200))
    laws = SimpleNamespace(**definitions("heterogeneity").arrival_laws(run))
    assert laws.observed_rate == pytest.approx(laws.summed_rate, rel=3 / laws.arrivals**0.5)
    assert min(laws.p_gaps_exponential, laws.p_shares_follow_rates) > 0.01
    counts, _ = np.histogram(run.updates["arrived_at"].dropna(), bins=200, range=(0, 200))
    assert counts.var() / counts.mean() == pytest.approx(1, abs=0.3)


def test_the_laws_tell_a_server_that_keeps_clients_waiting():
    run = safl.run(LOGNORMAL.replace(name="FedSaSync", num_server_rounds=300))
    laws = SimpleNamespace(**definitions("heterogeneity").arrival_laws(run))
    assert max(laws.p_gaps_exponential, laws.p_shares_follow_rates) < 1e-6


@pytest.mark.parametrize("std", [0.01, 0.5, 1])
def test_the_mean_rate(std):
    rates = client_rates(LOGNORMAL.replace(num_clients=20_000, client_rate_std=std))
    assert rates.mean() == pytest.approx(math.exp(std**2 / 2), abs=3 * stats.sem(rates))


def test_the_two_seeds_are_independent():
    def drawn(**seeds):
        experiment = LOGNORMAL.replace(**seeds, crash_prob=0.1, fraction_train=0.5)
        arrivals = safl.run(experiment).updates[["client", "arrived_at", "outcome"]].to_csv()
        return [shard.train.tolist() for shard in shards(experiment)], arrivals

    split, arrivals = drawn(split_seed=1, rate_seed=1)
    assert drawn(split_seed=1, rate_seed=1, run_id=9) == (split, arrivals)
    other_split, same_arrivals = drawn(split_seed=2, rate_seed=1)
    same_split, other_arrivals = drawn(split_seed=1, rate_seed=2)
    assert (same_split, same_arrivals) == (split, arrivals)
    assert other_split != split and other_arrivals != arrivals


def test_batches_link_and_sleep_add_up():
    experiment = safl.Experiment(
        num_clients=2, batches_per_second=[100, 50], batch_size=40, link_mbps=16, number_slow=1
    ).replace(model_megabytes=10)
    latency = build_fleet(experiment, None).latency
    assert [latency(0, 0), latency(1, 0)] == [500 / 100 + 2 * 5 + 5, 500 / 50 + 2 * 5]


def test_a_crash_comes_part_way_and_frees_the_client():
    fates = [safl.Fleet(lambda c, t: 10, crash_prob=0.3).fate(0, task, 0) for task in range(3000)]
    crashed = [seconds for seconds, crashes in fates if crashes]
    assert len(crashed) == pytest.approx(900, abs=75)
    assert stats.kstest(crashed, "uniform", (0, 10)).pvalue > 0.01
    base = safl.Experiment(num_clients=2, crash_prob=0.9, num_server_rounds=300, train=False)
    loud, silent = safl.run(base), safl.run(base.replace(silent_crashes=True, timeout=9))
    assert (loud.stop_reason, silent.stop_reason) == ("completed", "completed")
    assert set(loud.updates["outcome"]) == {"aggregated", "crashed"}
    assert set(silent.updates["outcome"]) == {"aggregated", "timeout"}


def test_work_rests_while_a_client_is_offline():
    fleet = safl.Fleet(lambda c, t: 100, offline_prob=0.2, offline_seconds=5)
    seconds = np.array([fleet.fate(client, 0, 7).seconds for client in range(300)])
    assert seconds.min() >= 100 - 1e-9
    assert seconds.mean() == pytest.approx(100 / 0.8, rel=0.02)
    assert safl.Fleet(lambda c, t: 1, offline_prob=1).fate(0, 0, 0).seconds == math.inf


def test_speeds_drift_smoothly_with_the_clock():
    fleet = safl.Fleet(lambda c, t: 1, drift_std=0.5, drift_seconds=100)
    now, soon, late = (
        np.log([fleet.fate(client, 0, time).seconds for client in range(500)])
        for time in (0, 1, 200)
    )
    assert now.std() == pytest.approx(0.5, abs=0.05)
    assert np.corrcoef(now, soon)[0, 1] > 0.99
    assert abs(np.corrcoef(now, late)[0, 1]) < 0.15


def test_the_mod_meets_the_same_fates_on_the_wall_clock(monkeypatch):
    fleet = safl.Fleet(lambda c, t: 2, 0.4, offline_prob=0.3, offline_seconds=1, drift_std=1)
    grid_of([1])  # lets this process make messages
    sleeps, mod = [], safl.delay_mod(fleet)
    monkeypatch.setattr(time, "sleep", sleeps.append)
    context = Context(1, 1, {"partition-id": 3}, RecordDict(), {})
    crashed = []
    for task in range(20):
        message = Message(RecordDict({"config": ConfigRecord({"sent-at": 9.0 * task})}), 1, "train")
        crashed.append(mod(message, context, lambda m, c: reply_with(m, model(1))).has_error())
    fates = [fleet.fate(3, task, 9.0 * task) for task in range(20)]
    assert crashed == [fate.crashes for fate in fates] and any(crashed)
    assert sleeps == pytest.approx([fate.seconds for fate in fates], abs=0.5)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"batches_per_second": [1, 2]}, "2 speeds, and num-clients is 20"),
        ({"fleet_seconds": [[1], [2]], "client_rate_std": 1}, "Leave out client-rate-std"),
        ({"offline_prob": 0.5, "offline_seconds": 1e-4}, "Use longer spells"),
        ({"crash_prob": 30}, "crash-prob cannot be 30"),
    ],
)
def test_a_fleet_that_cannot_be_is_refused(settings, cause):
    with pytest.raises(safl.SaflError, match=cause):
        safl.run(safl.Experiment(train=False, **settings))
