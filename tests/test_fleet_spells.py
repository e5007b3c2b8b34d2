"""An absent client is offered nothing, and its work rests."""

import math

import numpy as np
import pytest
from flwr.serverapp.strategy import FedAdam, FedAvg

import safl
from safl import parts
from safl.fleet.spells import Availability
from safl.strategies.catalog import STRATEGIES
from tests.helpers import model, toy_app, value


def waiting_for_all(**options):
    return safl.Strategy(parts.EachRound(), parts.All(), parts.Mean(), **options)


def grid_with(spells, seconds=1):
    return safl.VirtualGrid(toy_app(), len(spells), safl.Fleet(lambda c, t: seconds, spells=spells))


@pytest.mark.parametrize(
    ("start", "work", "seconds"),
    [(10, 10, 10), (15, 6, 16), (0, 1, 11), (20, 0, 10), (35, 7, 77), (10, 200, 930)],
)
def test_work_rests_and_the_spells_begin_again(start, work, seconds):
    spells = Availability([[(30, 40), (10, 16), (14, 20)], [(100, 100)]])
    assert spells.seconds_for(0, start, work) == seconds
    assert spells.seconds_for(1, start, work) == math.inf


def test_an_endless_spell_stops_the_repeating():
    spells = Availability([[(0, 5)], [(8, None)]])
    assert [spells.seconds_for(client, 0, 6) for client in (0, 1)] == [math.inf, 14]


def test_the_server_waits_for_somebody_and_evaluates_only_those_in():
    strategy = waiting_for_all(polling_interval=0, round_deadline=5)
    result = strategy.start(grid_with([[(100, 102.5)], [(200, 300)], []]), model(0), 4)
    assert result.rounds["time"].tolist() == [101, 102, 107, 112]
    assert result.rounds["evaluated_clients"].tolist() == [1, 1, 0, 0]
    assert result.updates["sent_at"].tolist() == [100, 101, 102]


def test_a_task_that_rests_for_longer_than_the_timeout_is_lost():
    grid = grid_with([[(0, 1.5)], [(200, 300)]])
    result = waiting_for_all(polling_interval=0).start(grid, model(0), 3, timeout=10)
    assert result.updates["outcome"].tolist() == ["aggregated", "timeout", "aggregated"]
    assert result.rounds["time"].tolist() == [1, 11, 201]


def test_an_asynchronous_round_sends_to_whoever_comes_until_it_is_full():
    grid = grid_with([[(0, 1)], [(50, 51)], [(70.5, 99)]])
    result = safl.FedBuff(semiasync_deg=3, polling_interval=0).start(grid, model(0), 1)
    assert result.rounds[["time", "updates"]].values.tolist() == [[71.5, 3]]


def test_max_seconds_ends_the_wait():
    result = waiting_for_all(max_seconds=50).start(grid := grid_with([[(100, 200)]] * 2), model(0))
    assert (result.stop_reason, len(result.rounds), grid.now) == ("max_seconds", 0, 50)


def test_spells_that_are_too_short_for_any_task_end_the_run():
    grid = grid_with([[(0, 1)], [(99, 100)]], seconds=5)
    result = safl.FedBuff(semiasync_deg=2).start(grid, model(0), 1000, timeout=10)
    assert result.stop_reason == "all_clients_failing"


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("name", STRATEGIES)
def test_every_strategy_finishes_and_sends_only_to_those_who_are_in(name, seed):
    rng = np.random.default_rng(seed)
    spells = [np.sort(rng.choice(200, 4, replace=False)).reshape(2, 2).tolist() for _ in range(5)]
    spells.append([(200, 200)])  # never there
    settings = {"crash_prob": 0.1 * seed, "timeout": (3600, 20, 60)[seed], "run_id": seed}
    if name == "FedCompass":  # an epoch is two steps here, and its usual 100 outlast the timeout
        settings["strategy_options"] = {"min_local_steps": 1, "max_local_steps": 3}
    base = safl.Experiment(dataset_name="boston", fleet_spells=spells, num_server_rounds=60)
    run = safl.run(base.replace(name=name, train=False, fast_compute_seconds=3, **settings))
    assert (run.stop_reason, len(run.rounds)) == ("completed", 60)
    assert run.rounds["updates"].sum() >= 30
    for task in run.updates.itertuples():
        assert any(start <= task.sent_at % 200 < end for start, end in spells[task.client])


def test_a_wrapped_flower_strategy_copes():
    strategy = safl.SemiAsync(FedAdam(), semiasync_deg=2, polling_interval=0)
    result = strategy.start(grid_with([[(10, 20)], [(11, 20)], []]), model(0), 3)
    assert result.rounds[["time", "updates"]].values.tolist() == [[11, 1], [12, 2], [13, 2]]


def test_flowers_fedavg_waits_for_its_nodes_in_virtual_time():
    grid = grid_with([[(1000, 9000)], [(5000, 9000)], [(8000, 9000)]])
    result = FedAvg().start(grid, model(0), 3)
    assert (grid.now, value(result.arrays), list(grid.get_node_ids())) == (5003, 3, [2, 3])
    with pytest.raises(safl.SaflError, match="2 nodes, and so many are never available at once"):
        FedAvg().start(grid_with([[(0, 5)], [(5, 9)]]), model(0), 1)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"fleet_spells": [[(5, 4)]]}, "Client 0 has a spell from 5 to 4"),
        ({"fleet_spells": [[], [(3, 3)]]}, "No client is ever available"),
        ({"fleet_spells": [None], "num_clients": 2}, "of 1 clients, and num-clients is 2"),
        ({"fleet_spells": [[(0, 1)]], "offline_prob": 0.1}, "Leave out offline-prob"),
        ({"fleet_spells": [[(0, 1)]], "runtime": "ray"}, "need runtime=virtual"),
    ],
)
def test_spells_that_cannot_be_are_refused(settings, cause):
    with pytest.raises(safl.SaflError, match=cause):
        safl.run(safl.Experiment(train=False, **settings))
