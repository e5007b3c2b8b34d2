"""Wall-clock runs on Flower's Ray simulation, one after another on one warm Ray."""

import math
from dataclasses import replace
from functools import partial
from typing import Any

from flwr.app import Context
from flwr.serverapp import Grid, ServerApp

from safl.experiments.assembly import Work
from safl.runtimes.guarded import Send, send_row
from safl.runtimes.ray_cluster import attach, start_local


def serve(works: list[Work], cluster: str | None, send: Send) -> None:
    """Runs in a guarded child. Sends (index, row) after each round, and (index, result)."""
    from flwr.simulation import run_simulation

    from safl.runtimes.flower_app import client, server

    num_clients = works[0].experiment.num_clients
    # A local Ray is told of a core for each client, so that sleeping clients hold nobody up.
    cores = attach(cluster) if cluster else start_local(num_clients)
    server_app = ServerApp()

    @server_app.main()
    def main(grid: Grid, context: Context) -> None:
        for index, work in enumerate(works):
            telling = replace(work, on_round=partial(send_row, send, index))
            send((index, server.play_on_wall_clock(telling, grid)))

    resources: Any = {"num_cpus": cores_per_client(cores, num_clients), "num_gpus": 0}
    client_app = client.new_app([work.experiment for work in works])
    run_simulation(
        server_app, client_app, num_clients, backend_config={"client_resources": resources}
    )


def cores_per_client(cores_by_node: list[int], num_clients: int) -> float:
    """The largest share that gives every client an actor, as Flower fills a cluster with them."""
    for cores in range(max(cores_by_node), 0, -1):
        if sum(node // cores for node in cores_by_node) >= num_clients:
            return cores
    return math.floor(1e4 / math.ceil(num_clients / sum(cores_by_node))) / 1e4  # Ray's precision
