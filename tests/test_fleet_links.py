"""Transfer time follows each client's links, and the size of what is sent."""

import time

import numpy as np
import pytest
from flwr.app import Array, ArrayRecord, ConfigRecord, Context, Message, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp.strategy import FedAvg

import safl
from safl.fleet.emulation import UPLOAD_RECORD
from safl.fleet.speeds import Workload, fleet_for
from tests.helpers import grid_of, reply_with

MODEL = ArrayRecord([np.zeros(250, np.float32)])  # 1,000 bytes, or 1 s at 0.008 megabits a second
LINKS = {"down_mbps": 0.008, "up_mbps": [0.004, 0.002, 0.001]}


def two_seconds(client, task):
    return 2


def sender(extra_values=0, told=None):
    """It counts its tasks in its state, and `told(count)` is what it claims to upload."""
    app = ClientApp()

    @app.train()
    def train(message, context):
        count = context.state.config_records.get("own", {"count": 0})["count"] + 1
        context.state["own"] = ConfigRecord({"count": count})
        (weights,) = message.content["arrays"].to_numpy_ndarrays()
        reply = reply_with(message, ArrayRecord([weights + count]))
        if extra_values:
            reply.content["extras"] = ArrayRecord({"c": Array(np.zeros(extra_values, np.float32))})
        if told:
            reply.content[UPLOAD_RECORD] = ConfigRecord({"bytes": told(count)})
        return reply

    return app


def messages():
    grid_of([1])  # lets this process make messages
    return [Message(RecordDict({"arrays": MODEL}), node, "train") for node in (2, 3, 4)]


CASES = [
    ({}, {}, [5, 7, 11]),
    ({"extra_values": 250}, {}, [7, 11, 19]),
    ({"told": lambda count: 250}, {}, [3.5, 4, 5]),
    ({"told": lambda count: 250}, {"model_megabytes": 0.002}, [8, 12, 20]),
    ({}, {"spells": [None, None, [(0, 4), (104, None)]]}, [5, 7, 111]),
]


@pytest.mark.parametrize(("app", "fleet", "expected"), CASES)
def test_on_the_virtual_clock(app, fleet, expected):
    grid = safl.VirtualGrid(sender(**app), 3, safl.Fleet(two_seconds, **LINKS, **fleet))
    replies = grid.send_and_receive(messages())
    assert [reply.content["safl.timing"]["seconds"] for reply in replies] == expected
    assert grid.now == expected[-1]


@pytest.mark.parametrize(("app", "fleet", "expected"), CASES)
def test_on_the_wall_clock(app, fleet, expected, monkeypatch):
    sleeps, mod = [], safl.delay_mod(safl.Fleet(two_seconds, **LINKS, **fleet))
    monkeypatch.setattr(time, "sleep", sleeps.append)
    monkeypatch.setattr(time, "monotonic", lambda: 0.0)
    for client, message in enumerate(messages()):
        mod(message, Context(1, 1, {"partition-id": client}, RecordDict(), {}), sender(**app))
    assert sleeps == expected


def test_a_timeout_may_fall_in_the_upload():
    grid = safl.VirtualGrid(sender(), 3, safl.Fleet(two_seconds, **LINKS))
    assert (len(grid.send_and_receive(messages(), timeout=8)), grid.now) == (2, 8)


def test_flowers_fedavg_waits_for_the_slowest_upload():
    grid = safl.VirtualGrid(sender(), 3, safl.Fleet(two_seconds, **LINKS))
    FedAvg(fraction_evaluate=0).start(grid, MODEL, 2)
    assert grid.now == 22


def played(rounds=12, workers=1, told=lambda count: 1000 / count, fleet=None, **options):
    fleet = safl.Fleet(two_seconds, **LINKS, **fleet or {})
    grid = safl.VirtualGrid(sender(told=told), 3, fleet, workers=workers)
    result = safl.FedBuff(semiasync_deg=2, fraction_evaluate=0, **options).start(
        grid, MODEL, rounds
    )
    return result.updates.to_csv(), result.arrays["0"].data


@pytest.mark.parametrize("polling_interval", [0, 0.7])
def test_a_measured_size_gives_the_run_of_that_size_given(polling_interval):
    same = {"told": None, "polling_interval": polling_interval}
    assert played(**same) == played(**same, fleet={"model_megabytes": 0.001})


def test_workers_change_nothing():
    assert played(workers=2) == played()


@pytest.mark.parametrize("stop", [2, 3, 4, 7])
def test_a_checkpoint_with_uploads_under_way_resumes_exactly(stop, tmp_path):
    fleet = {"crash_prob": 0.1, "spells": [[(0, 9), (12, 20)], None, [(3, 15)]]}
    played(stop, fleet=fleet, checkpoint_dir=tmp_path)
    assert played(fleet=fleet, checkpoint_dir=tmp_path) == played(fleet=fleet)
    with pytest.raises(safl.SaflError, match="another set of links or spells"):
        played(fleet={"crash_prob": 0.1}, checkpoint_dir=tmp_path)


def test_an_upload_of_no_size_is_refused():
    with pytest.raises(safl.SaflError, match="upload is -1 bytes"):
        played(told=lambda count: -1)


def built(payload, **settings):
    experiment = safl.Experiment(num_clients=2, batches_per_second=[1, 2], **settings)
    return fleet_for(experiment, Workload(np.array([320, 320]), 1, None, 32, payload))


def test_settings_give_links_and_a_given_size_overrules_the_real_one():
    def seconds(payload, **settings):
        return [built(payload, **settings).fate(client, 0, 0).seconds for client in (0, 1)]

    assert seconds(lambda: 10**6, link_mbps=8) == [12, 7]
    assert seconds(lambda: 10**6, link_mbps=8, up_mbps=[1, 2]) == [19, 10]
    assert seconds(pytest.fail, down_mbps=8, model_megabytes=3) == [13, 8]
    assert seconds(pytest.fail) == [10, 5]
    assert built(None, link_mbps=8).needs_sizes


def test_more_steps_lengthen_computing_and_sleep_but_not_transfers_or_startup():
    fleet = built(lambda: 10**6, link_mbps=8, startup_seconds=100, number_slow=1)
    assert [fleet.fate(0, 0, 0, steps).seconds for steps in (None, 10, 30)] == [117, 117, 147]


def test_the_built_in_client_sends_its_model():
    base = safl.Experiment(
        dataset_name="boston", num_clients=2, fleet=two_seconds, name="FedAvg", polling_interval=0
    )
    run = safl.run(base.replace(link_mbps=8e-6, num_server_rounds=1, fraction_evaluate=0))
    assert run.rounds["time"].item() == 2 + 2 * 13 * 4  # 12 weights and a bias, at a byte a second


@pytest.mark.parametrize("mbps", [0, -1, [1, 0], [], "8", float("nan"), {0: 1}])
def test_a_link_that_cannot_be_is_refused(mbps):
    with pytest.raises(safl.SaflError, match="up_mbps must be a number above 0"):
        safl.Fleet(two_seconds, up_mbps=mbps)
