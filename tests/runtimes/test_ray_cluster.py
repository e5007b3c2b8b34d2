"""An existing cluster: two Ray nodes on loopback, started here under the network guard."""

import time

import pytest

import safl
from safl.privacy import require_guard
from safl.runtimes.federation import _free_port
from safl.runtimes.guarded import guarded


def two_nodes(send):
    require_guard()
    from ray.cluster_utils import Cluster  # `ray start` adds no node while Ray is on loopback

    node = {"num_cpus": 1, "num_gpus": 0, "resources": {"TPU": 0}, "node_ip_address": "127.0.0.1"}
    cluster = Cluster(initialize_head=True, head_node_args={**node, "include_dashboard": False})
    cluster.add_node(**node)
    send(cluster.address)
    time.sleep(3600)


@pytest.fixture(scope="module")
def address():
    with guarded(two_nodes) as reports:
        yield next(reports)


def test_a_sweep_is_spread_over_both_nodes_with_the_same_results(address, tiny, tmp_path):
    runs = safl.sweep(tiny, run_id=[1, 2, 3], store=tmp_path, ray_address=address)
    assert runs.updates["ray_node"].nunique() == 2
    assert runs[2].rounds.equals(safl.run(runs[2].experiment).rounds)
    assert len(list(tmp_path.iterdir())) == 3


def test_a_wall_clock_run_has_clients_on_both_nodes(address, tiny):
    fleet = {
        "num_clients": 4,
        "fraction_train": 1,
        "fast_compute_seconds": 0.2,
        "slow_sleep_seconds": 1,
    }
    run = safl.run(tiny.replace(runtime="ray", train=False, **fleet), ray_address=address)
    assert run.updates.query("outcome == 'aggregated'")["ray_node"].nunique() == 2
    assert len(run.rounds) == 3


@pytest.mark.parametrize(
    ("wrong", "message"), [("127.0.0.1:{}", "No Ray cluster answers"), ("auto", "HOST:PORT")]
)
def test_a_wrong_address_is_refused_at_once(wrong, message, tiny):
    with pytest.raises(safl.SaflError, match=message):
        safl.run(tiny, ray_address=wrong.format(_free_port()))
