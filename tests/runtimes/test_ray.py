"""Flower's Ray simulation. Every Ray here starts in `guarded`, which applies the network guard."""

import ipaddress
import os
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest

import safl
from safl.experiments.assembly import Work
from safl.learning.data import load_data
from safl.privacy import require_guard
from safl.runs.dispatch import play_all
from safl.runtimes.ray_simulation import cores_per_client
from safl.strategies.catalog import STRATEGIES
from tests.helpers import still_running
from tests.own_code import Median, Small, sgd, shift

CLIENTS = 7  # one more than Flower's engine runs at once on two cores
REPLAYED = safl.Experiment(
    dataset_name="mnist-5k",
    runtime="ray",
    train=False,
    num_clients=CLIENTS,
    number_slow=1,
    semiasync_deg=6,
    num_server_rounds=3,
    fast_compute_seconds=0.2,
    slow_sleep_seconds=2,
)
TRAINED = REPLAYED.replace(train=True, name="FedAvg", number_slow=0, num_server_rounds=2)
FAMILY = [
    TRAINED.replace(
        name=name,
        model="logistic",
        semiasync_deg=3,
        crash_prob=0.2,
        local_steps=2,
        polling_interval=0,
    )
    for name in list(STRATEGIES)[3:]
]


def own_experiment():
    """Its classes are local, so no worker could import them."""

    class Rule(Median):
        pass

    class Net(Small):
        pass

    client = {"local_training": lambda *given: sgd(*given), "transform": shift}
    return TRAINED.replace(**client, name=Rule, model=Net, semiasync_deg=3)


@pytest.fixture(scope="module")
def ray():
    others = set(psutil.Process().children(recursive=True))
    results = play_all(
        [
            Work(REPLAYED),
            *(Work(each, load_data("mnist-5k")) for each in (TRAINED, own_experiment(), *FAMILY)),
        ],
        None,
        None,
    )
    _, replayed = next(results)
    processes = still_running(set(psutil.Process().children(recursive=True)) - others)
    sockets = [socket for process in processes for socket in process.net_connections("inet")]
    # Ray's actors overwrite their environment with their title, so ask its daemons.
    environments = [p.environ() for p in processes if p.name() in ("gcs_server", "raylet")]
    guards = [Path(env["HOME"], "ray_bootstrap_config.yaml").exists() for env in environments]
    trained, own, *family = (result for _, result in results)
    return SimpleNamespace(**locals())


def test_slow_clients_really_wait_as_long_as_the_fleet_says(ray):
    virtual = safl.run(REPLAYED.replace(runtime="virtual")).updates
    both = virtual.merge(ray.replayed.updates, on=["client", "sent_round"]).query("sent_round == 1")
    assert len(both) == CLIENTS
    assert (both["duration_y"] >= both["duration_x"] - 1e-5).all()
    assert ray.replayed.updates.query("client == 0")["duration"].min() > 2
    assert set(ray.replayed.updates["outcome"]) == {"aggregated"}
    assert (ray.replayed.rounds[["polls", "pull_seconds"]] > 0).all(axis=None)


def test_it_trains_the_same_model_as_the_virtual_clock(ray):
    virtual = safl.run(TRAINED.replace(runtime="virtual"))
    assert ray.trained.rounds["loss"].tolist() == pytest.approx(virtual.rounds["loss"], abs=0.02)
    assert ray.trained.rounds["evaluated_clients"].tolist() == [CLIENTS] * 2


def test_every_strategy_and_a_users_own_code_run(ray):
    for result in (ray.own, *ray.family):
        assert (len(result.rounds), result.stop_reason) == (2, "completed")
        assert result.rounds["updates"].min() > 0
        assert result.rounds["loss"].iloc[-1] < 3
    outcomes = {outcome for result in ray.family for outcome in result.updates["outcome"]}
    assert (
        {"aggregated", "crashed"}
        <= outcomes
        <= {"aggregated", "crashed", "undrafted", "unfinished"}
    )


def test_ray_is_guarded_and_on_loopback(ray):
    assert ray.guards == [True, True]
    for environment in ray.environments:
        assert environment["HOME"] != os.environ["HOME"]
        assert (
            environment["RAY_USAGE_STATS_ENABLED"] == environment["FLWR_TELEMETRY_ENABLED"] == "0"
        )
    ends = [end.ip for socket in ray.sockets for end in (socket.laddr, socket.raddr) if end]
    assert ends
    assert all(ipaddress.ip_address(ip.removeprefix("::ffff:")).is_loopback for ip in ends)


def test_nothing_is_left_behind(ray):
    assert not still_running(ray.processes)
    assert not Path(ray.environments[0]["HOME"]).exists()


def test_the_guard_is_required(monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    with pytest.raises(RuntimeError, match="metadata"):
        require_guard()


def test_a_fleet_too_large_for_memory_is_refused_before_ray_starts():
    with pytest.raises(safl.SaflError, match="GB for 25000 clients on runtime=ray"):
        safl.run(safl.Experiment(runtime="ray", num_clients=25_000))


@pytest.mark.parametrize(
    ("cores", "clients", "share"),
    [([6], 6, 1), ([64, 64], 4, 32), ([1, 1], 6, 0.3333), ([4, 2], 3, 2)],
)
def test_a_cluster_gets_an_actor_for_each_client(cores, clients, share):
    assert cores_per_client(cores, clients) == share
