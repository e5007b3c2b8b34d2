import gc
import math
import random

import numpy as np
import pytest
import torch
from flwr.app import Array, ConfigRecord, Message, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp.strategy import FedAvg

import safl
from tests.helpers import grid_of, model, play, reply_with, toy_app, value


def training(grid, client=0, weight=0):
    return Message(RecordDict({"arrays": model(weight)}), grid.get_node_ids()[client], "train")


def test_a_reply_comes_once_and_not_before_it_is_due():
    grid = grid_of([2])
    ids = grid.push_messages([training(grid)])
    grid.sleep(1.999)
    assert grid.pull_messages(ids) == []
    grid.sleep(0.001)
    (reply,) = grid.pull_messages(ids)
    assert reply.metadata.reply_to_message_id == ids[0]
    assert grid.pull_messages(ids) == []


def test_a_task_sees_the_content_as_it_was_pushed():
    grid = grid_of([0])
    message = training(grid, weight=5)
    ids = grid.push_messages([message])
    message.content["arrays"]["0"] = Array(np.array([100.0]))
    assert value(grid.pull_messages(ids)[0].content["arrays"]) == 6


@pytest.mark.parametrize(("poll", "seen_at"), [(0, 1.01), (0.05, 1.05), (0.101, 1.01), (3, 3)])
def test_a_reply_is_seen_at_the_next_poll(poll, seen_at):
    assert play([1.01, 1.01], 2, 1, polling_interval=poll).rounds["time"].item() == seen_at


def test_a_stock_strategy_waits_for_the_slowest_or_the_timeout():
    grid = grid_of([1, 4])
    FedAvg().start(grid, model(0), num_rounds=2)
    assert grid.now == 8
    grid = grid_of([1, math.inf])
    assert value(FedAvg().start(grid, model(0), num_rounds=2, timeout=7).arrays) == 2
    assert grid.now == 14


def test_waiting_for_ever_is_an_error():
    grid = grid_of([math.inf])
    message = training(grid)
    with pytest.raises(safl.SaflError, match="never comes"):
        grid.send_and_receive([message])


def test_as_in_flower_a_ttl_does_not_limit_a_task_that_was_delivered():
    grid = grid_of([100])
    message = training(grid)
    message.metadata.ttl = 5
    ids = grid.push_messages([message])
    grid.sleep(100)
    (reply,) = grid.pull_messages()
    assert reply.has_content() and [reply.metadata.reply_to_message_id] == ids


def test_a_timeout_beyond_flowers_usual_ttl_holds():
    assert (
        play([50_000, 1], 2, 1, timeout=100_000).updates["outcome"].tolist() == ["aggregated"] * 2
    )


@pytest.mark.parametrize("seconds", [-1, math.nan])
def test_an_impossible_latency_is_named(seconds):
    with pytest.raises(safl.SaflError, match=r"latency\(1, 0\)"):
        play([1, seconds], 2, 1)


def test_lost_work_is_never_computed():
    computed = []
    app = toy_app(lambda client, weight: computed.append(client) or weight)
    play([1, 20], degree=1, rounds=2, app=app, timeout=10)
    assert computed == [0, 0]


def test_only_models_in_use_are_kept():
    def arrays_alive(rounds):
        grid = grid_of([1, 1, 500, math.inf])
        safl.FedSaSync(semiasync_deg=2).start(grid, model(0), rounds, timeout=5)
        gc.collect()
        return sum(type(thing) is Array for thing in gc.get_objects())

    assert arrays_alive(300) <= arrays_alive(10)


def unseeded_stateful_app():
    app = ClientApp()

    @app.train()
    def train(message, context):
        tasks = context.state.get("memory", {"tasks": 0})["tasks"] + 1
        context.state["memory"] = ConfigRecord({"tasks": tasks})
        noise = random.random() + np.random.rand() + torch.rand(1).item()  # noqa: NPY002
        weight = value(message.content["arrays"]) + noise * context.run_config["scale"]
        return reply_with(message, model(weight), examples=tasks)

    return app


def test_the_seed_and_not_the_workers_decides_the_result():
    def result(**options):
        grid = grid_of([1, 1, 1, 2.5], unseeded_stateful_app(), run_config={"scale": 2}, **options)
        return safl.FedSaSync(semiasync_deg=3, fraction_evaluate=0).start(grid, model(0), 4)

    before = random.getstate(), torch.get_rng_state().tolist(), torch.get_num_threads()
    alone, shared = result(workers=1), result(workers=2)
    assert alone.updates.query("client == 0")["examples"].tolist() == [1, 2, 3, 4]
    assert alone.updates.equals(shared.updates)
    assert value(alone.arrays) == value(shared.arrays) != value(result(seed=1).arrays)
    assert before == (random.getstate(), torch.get_rng_state().tolist(), torch.get_num_threads())


def test_a_task_computed_ahead_is_redone_if_its_nodes_state_has_changed():
    app = ClientApp()

    @app.train()
    @app.evaluate()
    def count(message, context):
        seen = context.state.config_records.get("calls", {"seen": 0})["seen"] + 1
        context.state["calls"] = ConfigRecord({"seen": seen})
        return reply_with(message, model(seen), loss=seen)

    def play(workers):
        strategy = safl.FedSaSync(semiasync_deg=2)
        return strategy.start(grid_of([1, 1.5, 4, 7], app, workers=workers), model(0), 6)

    alone, ahead = play(1), play(2)
    assert ahead.arrays == alone.arrays
    assert ahead.rounds.equals(alone.rounds)
