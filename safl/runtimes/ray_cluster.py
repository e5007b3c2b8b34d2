"""Starts Ray or attaches to a cluster, and spreads virtual runs over one. For a guarded child."""

import socket

from safl.errors import SaflError
from safl.experiments.assembly import Work, play_virtually
from safl.experiments.experiment import Experiment
from safl.learning.data import load_data
from safl.privacy import require_guard
from safl.runtimes.guarded import Send
from safl.server.tables import SemiAsyncResult


def start_local(cores: int) -> list[int]:
    """Flower would start Ray too, but then discard the workers that Ray has prepared."""
    require_guard()
    import ray

    ray.init(
        address="local",
        num_cpus=cores,
        num_gpus=0,
        resources={"TPU": 0},  # or it asks a cloud about the TPUs that it finds
        include_dashboard=False,
    )
    return [cores]


def check_address(address: str) -> None:
    """Ray would retry a wrong address for minutes."""
    host, _, port = address.rpartition(":")
    if not (host and port.isdigit() and int(port) < 2**16) or "/" in host:
        raise SaflError(f"A Ray address is the head node's HOST:PORT, not {address!r}.")
    try:
        socket.create_connection((host.strip("[]"), int(port)), timeout=10).close()
    except OSError as error:
        raise SaflError(f"No Ray cluster answers at {address} ({error}). Is it started?") from None


def attach(address: str) -> list[int]:
    """Returns each node's cores."""
    require_guard()
    import ray

    ray.init(address=address)
    cores = [int(node["Resources"].get("CPU", 0)) for node in ray.nodes() if node["Alive"]]
    if not any(cores):
        raise SaflError(f"The Ray cluster at {address} has no CPU. Add a node that has one.")
    return cores


def serve(works: list[Work], cluster: str, send: Send) -> None:
    """A core for each run. Sends (index, result) as each finishes."""
    import ray

    attach(cluster)
    train = ray.remote(num_cpus=1, scheduling_strategy="SPREAD")(_train)
    running = {
        train.remote(work.experiment, str(work.data.about["fingerprint"])): index
        for index, work in enumerate(works)
        if work.data
    }
    while running:
        (finished,), _ = ray.wait(list(running))
        try:
            send((running.pop(finished), ray.get(finished)))
        except SaflError as error:  # Ray's wrapper of it cannot be sent on
            raise SaflError(f"On a node of the cluster: {error.cause}") from None  # type: ignore[attr-defined]


def _train(experiment: Experiment, fingerprint: str) -> SemiAsyncResult:
    import ray

    result = play_virtually(Work(experiment, load_data(experiment.dataset_name, fingerprint)))
    result.updates["ray_node"] = ray.get_runtime_context().get_node_id()[:8]
    return result
