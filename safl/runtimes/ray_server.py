"""The child process of `ray_session`: it starts Ray once and plays what the parent sends."""

import os
import sys
import time
import traceback
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import numpy as np
from flwr.app import ConfigRecord, Context, Message, MessageType, RecordDict
from flwr.serverapp import Grid, ServerApp

from safl.errors import SaflError
from safl.processes import exit_with, kill_descendants
from safl.runs.assembly import first_model, play
from safl.runtimes import ray_client
from safl.runtimes.flower_internals import allow_concurrent_clients

_WARM_UP_ATTEMPTS = 10
_WARM_UP_TIMEOUT_SECONDS = 600


def serve(parent: Connection, num_clients: int) -> None:
    if not Path("~/ray_bootstrap_config.yaml").expanduser().exists():
        raise RuntimeError("Ray would probe cloud metadata addresses. Use ray_session to start it.")
    import ray
    from flwr.simulation import run_simulation

    server_app = ServerApp()

    @server_app.main()
    def main(grid: Grid, context: Context) -> None:
        while True:
            experiment, data = parent.recv()
            config = ray_client.describe(experiment, data)
            try:
                _warm_up(grid, num_clients, config)
                arrays = first_model(experiment)
                parent.send(play(experiment, data, grid, arrays, config, lambda: parent.send(None)))
            except SaflError as error:
                parent.send(error)

    allow_concurrent_clients(num_clients)
    # Started here, since Flower's start discards the workers that Ray has prepared.
    ray.init(
        address="local",
        num_cpus=num_clients,  # so that sleeping clients hold nobody up
        num_gpus=0,
        resources={"TPU": 0},  # or it asks a cloud about the TPUs that it finds
        include_dashboard=False,
        _temp_dir=str(Path.home() / "ray"),
    )
    one_core: Any = {"client_resources": {"num_cpus": 1, "num_gpus": 0}}
    run_simulation(server_app, ray_client.app, num_clients, backend_config=one_core)


def _warm_up(grid: Grid, num_clients: int, config: ConfigRecord) -> None:
    """Returns once all clients have run at the same moment, so that no run measures a queue."""
    while len(list(grid.get_node_ids())) < num_clients:  # they register as this thread starts
        time.sleep(0.05)
    for _ in range(_WARM_UP_ATTEMPTS):
        content = RecordDict({"config": config})
        queries = [Message(content, node, MessageType.QUERY) for node in grid.get_node_ids()]
        replies = list(grid.send_and_receive(queries, timeout=_WARM_UP_TIMEOUT_SECONDS))
        if failure := next((reply for reply in replies if reply.has_error()), None):
            raise RuntimeError(f"A client could not start: {failure.error.reason}")
        spans = np.array([reply.content["metrics"]["span"] for reply in replies])
        if len(spans) == num_clients and spans[:, 0].max() < spans[:, 1].min():
            return
    raise SaflError(f"Ray could not run {num_clients} clients at once here. Use fewer clients.")


if __name__ == "__main__":
    descriptor, clients, parent_pid = map(int, sys.argv[1:])
    exit_with(parent_pid)
    os.set_inheritable(descriptor, False)
    try:
        serve(Connection(descriptor), clients)
    except BaseException:
        traceback.print_exc()
    finally:  # the server's thread would otherwise keep this process alive
        kill_descendants(os.getpid())
        os._exit(1)
