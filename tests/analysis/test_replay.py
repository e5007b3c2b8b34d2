import pytest

import safl

BASE = safl.Experiment(
    train=False,
    num_clients=6,
    number_slow=2,
    semiasync_deg=4,
    num_server_rounds=12,
    evaluation_seconds=0.45,
)


@pytest.mark.parametrize("poll", [0, 0.05, 3])
def test_a_runs_updates_file_gives_that_run_again(poll, tmp_path):
    run = safl.run(BASE.replace(polling_interval=poll), out=tmp_path)
    again = safl.run(run.experiment.replace(number_slow=0, fleet_file=tmp_path / "updates.csv"))
    assert again.rounds.equals(run.rounds)
    assert safl.run(safl.replay(run)).rounds.equals(run.rounds)


def test_a_node_that_polls_makes_its_tasks_wait():
    fleet = {"fleet_seconds": [[1], [5]], "node_poll_seconds": 3, "polling_interval": 0}
    run = safl.run(safl.Experiment(train=False, name="FedAvg", num_server_rounds=2, **fleet))
    # Round 2 starts at 5 s. Client 0 has looked at 4 s and looks at 7 s; client 1 looks at 8 s.
    assert run.updates["arrived_at"].tolist() == [1, 5, 8, 13]


def test_a_replay_of_polling_nodes_does_not_drift_from_the_run():
    """Client 1's transport is slower than the others', so the usual one says nothing of it."""
    polling = BASE.replace(node_poll_seconds=3, evaluation_seconds=0)
    run = safl.run(polling.replace(semiasync_deg=1, num_server_rounds=60))
    run.updates["earliest_at"] = run.updates["arrived_at"] - 0.05
    run.updates["duration"] -= 0.2 + 0.5 * (run.updates["client"] == 1)
    again = safl.run(safl.replay(run))
    assert again.rounds["updates"].equals(run.rounds["updates"])
    assert again.rounds["time"].to_numpy() == pytest.approx(run.rounds["time"], abs=0.051)


def test_a_replay_has_the_real_servers_pulls_and_its_pause_before_sending():
    run = safl.run(BASE)
    run.rounds[["polls", "pull_seconds"]] = 10, 0.3
    run.updates["sent_at"] += 0.04
    again = safl.replay(run)
    assert (again.polling_interval, again.evaluation_seconds) == (0.08, 0.49)
