"""python -m benchmarks.idle_pulls: the time of a pull on Ray while no client works.

It shows how much of the polling overhead needs no contest for cores, and how much is Flower's own
call, which safl's pull includes. It needs an otherwise idle machine for a minute.
"""

import random
import time

import pandas as pd
from flwr.app import Message, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import ServerApp

from safl.runtimes.guarded import guarded
from safl.runtimes.ray_cluster import start_local
from safl.server.link import link_to

CLIENTS, PULLS, INTERVAL = 20, 200, 0.05


def milliseconds(pull, pause):
    time.sleep(pause)
    began = time.perf_counter()
    assert not list(pull())
    return 1000 * (time.perf_counter() - began)


def measure(send):
    """It starts Ray, so it runs only under `guarded`."""
    from flwr.simulation import run_simulation

    server, client = ServerApp(), ClientApp()
    client.train()(lambda message, context: time.sleep(600))

    @server.main()
    def main(grid, context):
        link = link_to(grid)
        link.wait_for_nodes(CLIENTS, f"{CLIENTS} clients", timeout=60)
        tasks = [Message(RecordDict(), node, "train") for node in link.nodes()]
        tickets = link.push(tasks)
        ids = [task.metadata.message_id for task in tasks]
        time.sleep(15)  # until Ray has started, and sleeps too
        pulls = {"Flower's": lambda: grid.pull_messages(ids), "safl's": lambda: link.pull(tickets)}
        # Shuffled, or one kind could keep step with the engine's own poll, every 0.1 s.
        order = random.Random(0).sample([*pulls] * PULLS, 2 * PULLS)
        rows = [(p, name, milliseconds(pulls[name], p)) for p in (INTERVAL, 0) for name in order]
        send(pd.DataFrame(rows, columns=["pause_seconds", "pull", "milliseconds"]))

    start_local(2)
    run_simulation(server, client, CLIENTS, backend_config={"client_resources": {"num_cpus": 1}})


if __name__ == "__main__":
    with guarded(measure) as reports:
        table = next(reports).groupby(["pause_seconds", "pull"], as_index=False).mean()
    table["overhead_pct"] = 100 * table["milliseconds"] / (1000 * INTERVAL + table["milliseconds"])
    print(table.to_markdown(index=False, floatfmt=".2f"))
