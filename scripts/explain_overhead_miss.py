"""Tests why our polling overhead is above the article's, by what a pull's time is made of.

It times pulls while no client works, and sets them beside the stored runs'.
It writes figures/paper/overhead_miss.md, and needs an otherwise idle machine for a minute.
"""

import random
import time

import numpy as np
import pandas as pd
from flwr.app import Message, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import ServerApp

from safl.files import resource
from safl.store.store import Store
from safl.runs.sweep import stored_runs
from safl.runtimes.guarded import guarded
from safl.runtimes.ray_cluster import start_local
from safl.server.link import link_to
from safl.studies.profiles import PROFILES
from safl.studies.text import as_markdown

CLIENTS, PULLS, PAUSE = 20, 200, 0.05


def milliseconds(pull, pause):
    time.sleep(pause)
    began = time.perf_counter()
    assert not list(pull())
    return 1000 * (time.perf_counter() - began)


def measure(send):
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
        rows = [(p, name, milliseconds(pulls[name], p)) for p in (PAUSE, 0) for name in order]
        send(pd.DataFrame(rows, columns=["pause_seconds", "pull", "milliseconds"]))

    start_local(2)
    run_simulation(server, client, CLIENTS, backend_config={"client_resources": {"num_cpus": 1}})


with guarded(measure) as reports:
    table = next(reports).groupby(["pause_seconds", "pull"], as_index=False).mean()
table["overhead_pct"] = 100 * table["milliseconds"] / (1000 * PAUSE + table["milliseconds"])
runs = stored_runs(
    PROFILES["paper"]()["overhead"].experiments(), Store(resource("data/runs/paper"))
)
rounds = runs.rounds
counts = rounds[["polls", "updates"]]
per_pull, per_reply = np.linalg.lstsq(counts, 1000 * rounds["pull_seconds"])[0]
pulls_pct, replies_pct = counts.sum() * [per_pull, per_reply] / rounds["wait_seconds"].sum() / 10

resource("figures/paper/overhead_miss.md").write_text(
    f"""# Why our polling overhead is higher

Written by `scripts/explain_overhead_miss.py`: wall clock, Ray, no data, one run.

Each row is the mean of {PULLS} pulls for {CLIENTS} open tasks, with no reply due and no client
at work. safl's pull includes Flower's. `overhead_pct` is the cost of one every {PAUSE} s.

{as_markdown(table)}
In the stored runs ({runs.caption}), a least-squares fit over all rounds gives
{per_pull:.2f} ms for a pull and {per_reply:.2f} ms more for each reply in it. Those are
{pulls_pct:.2f}% and {replies_pct:.2f}% of the waiting.
""",
    encoding="utf-8",
)
