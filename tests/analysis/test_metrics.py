import math

import pandas as pd
import pytest

import safl
from paper.published import article_summary
from safl import Runs
from safl.analysis.metrics import (
    accuracy_at,
    by_client,
    in_force,
    jain_index,
    over_seeds,
    spent_by,
    time_to_accuracy,
)


@pytest.fixture
def run():
    """Client 0 takes 2.5 s and client 1 takes 1 s. Rounds end at 1, 2, 2.5 and 5 s."""
    result = safl.run(
        safl.Experiment(
            train=False,
            num_clients=2,
            semiasync_deg=1,
            number_slow=1,
            num_server_rounds=4,
            polling_interval=0,
            compute_spread=0,
            fast_compute_seconds=1,
            slow_compute_seconds=0,
            slow_sleep_seconds=2.5,
        )
    )
    assert result.rounds["time"].tolist() == [1, 2, 2.5, 5]
    result.rounds["loss"], result.rounds["accuracy"] = [2, 1.5, 1, 1.25], [0.2, 0.5, 0.7, 0.6]
    return result


def test_jain_index():
    assert [jain_index([3, 3]), jain_index([4, 0, 0, 0]), jain_index([1, 3])] == [1, 0.25, 0.8]


def test_times_count_from_the_first_dispatch(run):
    assert [time_to_accuracy(run.rounds, target) for target in (0.2, 0.5)] == [1, 2]
    assert math.isnan(time_to_accuracy(run.rounds, 0.9))
    assert [accuracy_at(run.rounds, seconds) for seconds in (1, 2.4, 99)] == [0.2, 0.5, 0.6]
    assert math.isnan(accuracy_at(run.rounds, 0.9))


def test_the_articles_times_leave_out_round_one_and_say_so(run):
    summary = article_summary(Runs([run]))
    assert summary.loc[0, ["seconds_to_50pct", "seconds_to_50pct_after_round_1"]].tolist() == [2, 1]


def test_a_value_stays_in_force_until_the_next_is_measured():
    found = in_force([1, 2, 3], [0.2, math.nan, 0.7], [0.5, 1, 2.5, 9])
    assert found.tolist() == pytest.approx([math.nan, 0.2, 0.2, 0.7], nan_ok=True)


def test_work_and_transfers_count_up_to_each_moment(run):
    seconds, transfers = spent_by(run, [0.5, 2, 5])
    assert (seconds.tolist(), transfers.tolist()) == ([1, 4, 8], [2, 5, 10])


def test_worked_summary(run):
    expected = {
        "loss_drop_per_second": 0.15,
        "final_loss_per_second": 0.25,
        "final_accuracy": 0.6,
        "best_accuracy": 0.7,
        "seconds_to_58pct": 2.5,
        "round_seconds": 0.75,
        "total_staleness": 3,  # client 0's first reply is 2 rounds late, and client 1's third is 1
        "oldest_update": 2,
        "slow_update_share": 0.4,
        "jain_index": 25 / 26,
    }
    assert Runs([run]).summary().loc[0, list(expected)].to_dict() == pytest.approx(expected)


def test_idle_time_is_all_time_not_spent_working(run):
    fedavg = safl.run(run.experiment.replace(name="FedAvg"))
    clients = by_client(fedavg)
    assert clients["idle_share"].tolist() == [0, 4 * 1.5 / 10]
    assert clients["training_seconds"].tolist() == [10, 4]


@pytest.mark.parametrize(
    ("settings", "idle"), [({"fraction_train": 0.05}, 0.95), ({"name": "FedBuff"}, 0)]
)
def test_idle_time_counts_clients_that_get_no_task_and_tasks_that_are_open(settings, idle):
    steady = {"compute_spread": 0, "polling_interval": 0, "name": "FedAvg", "num_server_rounds": 9}
    base = safl.Experiment(train=False, num_clients=100, **steady | settings)
    assert safl.sweep(base, store=None).summary()["idle_share"].item() == pytest.approx(
        idle, abs=1e-4
    )


def test_scheduler_measures_are_shares_of_waiting_and_absent_on_the_virtual_clock(run):
    assert "polling_calls" not in Runs([run]).summary()
    run.rounds[["polls", "pull_seconds", "cpu_seconds"]] = [10, 0.01, 0.25]
    measures = ["polling_calls", "overhead_pct", "server_cpu_pct", "replies_per_second"]
    assert Runs([run]).summary().loc[0, measures].tolist() == pytest.approx([40, 0.8, 20, 1])


def test_a_missed_target_is_counted(run):
    missed = safl.run(run.experiment.replace(run_id=2))
    missed.rounds["accuracy"] = 0.1
    means = over_seeds(Runs([run, missed]).summary())
    assert means.loc[0, ["seeds", "seconds_to_50pct", "seconds_to_50pct_n"]].tolist() == [2, 2, 1]


def test_any_setting_that_varies_becomes_a_column(run):
    runs = safl.sweep(run.experiment, max_staleness=[None, 1], store=None)
    means = over_seeds(runs.summary())
    assert pd.isna(means["max_staleness"][0])
    assert means["oldest_update"].tolist() == [2, 0]


def test_a_run_with_no_rounds_still_has_a_summary(run):
    summary = safl.sweep(run.experiment, max_seconds=[0.5], store=None).summary()
    assert math.isnan(summary["total_seconds"].item())
