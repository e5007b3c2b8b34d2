"""The CPU time of a ServerApp's thread on Flower's Ray simulation, for two server loops.

`compare` starts Ray, so it runs only under `guarded`.
"""

import time
from functools import partial

import numpy as np
from flwr.app import ConfigRecord, Message, MessageType, RecordDict
from flwr.serverapp import ServerApp
from flwr.serverapp.strategy import FedAvg

import safl
from safl.experiments.assembly import first_model
from safl.fleet.emulation import TIMING_RECORD
from safl.runtimes.ray_cluster import start_local

EXPERIMENT = safl.Experiment(train=False, num_clients=10, number_slow=2, semiasync_deg=8)
POLLING_INTERVAL = 0.05
OUR_INTERVALS = (POLLING_INTERVAL, 0)
PARTS = ("grid", "mean", "checks")


class Watched:
    """Notes the thread's CPU time, and how long after the M-th reply each aggregation ended."""

    def __init__(self, grid):
        self.notes, self.parts = [], dict.fromkeys(PARTS, 0.0)
        for name in ("push_messages", "pull_messages", "get_node_ids"):
            setattr(grid, name, partial(self.timed, "grid", getattr(type(grid), name), grid))

    def timed(self, part, call, *arguments):
        began = time.thread_time()
        result = call(*arguments)
        self.parts[part] += time.thread_time() - began
        return result

    def aggregate(self, aggregate_train, server_round, replies):
        # A reply is made at once, and then held for its task's time.
        sent = sorted(r.metadata.created_at + r.content[TIMING_RECORD]["seconds"] for r in replies)
        result = self.timed("mean", aggregate_train, server_round, replies)
        delay = time.time() - sent[EXPERIMENT.degree - 1]
        self.notes.append((time.thread_time(), len(replies), delay, *self.parts.values()))
        return result

    def summary(self):
        """Without the first round, and the last, in which FedSaSync waits for all."""
        cpu, updates, delays, *parts = np.array(self.notes[:-1]).T
        count = updates[1:].sum()
        return {
            "cpu": np.ptp(cpu) / count,
            **{name: np.ptp(part) / count for name, part in zip(PARTS, parts, strict=True)},
            "delay": delays[1:].mean(),
        }


def plain_loop(grid, config, rounds):
    strategy, arrays, watched, busy = FedAvg(), first_model(EXPERIMENT), Watched(grid), {}
    for server_round in range(1, rounds + 1):
        content = RecordDict({"arrays": arrays, "config": config})
        free = [node for node in grid.get_node_ids() if node not in busy.values()]
        messages = [Message(content, node, MessageType.TRAIN) for node in free]
        busy |= dict(zip(grid.push_messages(messages), free, strict=True))
        replies = []
        while busy and (len(replies) < EXPERIMENT.degree or server_round == rounds):
            time.sleep(POLLING_INTERVAL)
            for reply in grid.pull_messages(list(busy)):
                replies.append(reply)
                del busy[reply.metadata.reply_to_message_id]
        arrays, _ = watched.aggregate(strategy.aggregate_train, server_round, replies)
    return watched.summary()


def our_loop(grid, config, rounds, polling_interval):
    strategy, watched = (
        safl.FedSaSync(
            semiasync_deg=EXPERIMENT.degree, fraction_evaluate=0, polling_interval=polling_interval
        ),
        Watched(grid),
    )
    aggregate_train = strategy.aggregate_train
    strategy.aggregate_train = lambda *arguments: watched.aggregate(aggregate_train, *arguments)
    merge = strategy.parts.merge
    merge.find_fault = partial(watched.timed, "checks", merge.find_fault)
    strategy.start(grid, first_model(EXPERIMENT), rounds, train_config=ConfigRecord({**config}))
    return watched.summary()


def compare(rounds, send):
    from flwr.simulation import run_simulation

    from safl.runtimes.flower_app import client, server

    start_local(EXPERIMENT.num_clients)
    server_app, config = ServerApp(), client.describe(EXPERIMENT, None)

    @server_app.main()
    def main(grid, context):
        ours = [partial(our_loop, polling_interval=each) for each in OUR_INTERVALS]
        for loop in (plain_loop, *ours):
            server.warm_up(grid, EXPERIMENT.num_clients, config)
            send(loop(grid, config, rounds))

    resources = {"client_resources": {"num_cpus": 1, "num_gpus": 0}}
    run_simulation(server_app, client.app, EXPERIMENT.num_clients, backend_config=resources)
