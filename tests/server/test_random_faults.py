"""Seeded schedules of every fault at once. SAFL_FAULT_SCHEDULES=1000 runs the full set."""

import math
import os

import numpy as np
import pytest
from flwr.app import Error, Message
from flwr.clientapp import ClientApp
from flwr.serverapp.strategy import FedAvgM

import safl
from safl.seeds import keyed_rng
from tests.helpers import model, reply_with, value

POISON, TIMEOUT = 1e6, 12
ANSWERS = {
    "error": lambda message: 1 / 0,
    "crashed": lambda message: Message(Error(8), reply_to=message),
    "node_left": lambda message: Message(Error(5), reply_to=message),
    "not_finite": lambda message: reply_with(message, model(math.nan)),
    "malformed": lambda message: reply_with(message, model(POISON, POISON)),
    "no_examples": lambda message: reply_with(message, model(POISON), examples=0),
}
FAULTS = [*ANSWERS, "timeout", "rejected"]


class FaultyGrid(safl.VirtualGrid):
    """Decides each task's fate when it is pushed, and remembers it by client and round."""

    def __init__(self, rng, nodes):
        self.rng, self.fates, self.fault_rate = rng, {}, rng.choice([0.05, 0.3, 0.9])
        late = rng.random(nodes) < 0.3
        self.joins = rng.uniform(0, 15, nodes) * late * (np.arange(nodes) > 1)
        self.leaves = np.where(
            rng.random(nodes) < 0.3, self.joins + rng.uniform(1, 40, nodes), math.inf
        )
        app = ClientApp()
        app.train()(self.train)
        app.evaluate()(self.evaluate)
        super().__init__(app, nodes, lambda client, task: self.next_seconds)
        self.clients = {node: client for client, node in enumerate(super().get_node_ids())}

    def train(self, message, context):
        fate = self.fates[context.node_config["partition-id"], int(message.metadata.group_id)]
        if fate in ANSWERS:
            return ANSWERS[fate](message)
        extra = {"extra": 1.0} if self.rng.random() < 0.1 else {}
        return reply_with(message, model(value(message.content["arrays"]) + 1), **extra)

    def evaluate(self, message, context):
        if self.rng.random() < self.fault_rate:
            return ANSWERS[self.rng.choice(["error", "node_left", "no_examples"])](message)
        return reply_with(message, loss=value(message.content["arrays"]))

    def get_node_ids(self):
        return [n for n, c in self.clients.items() if self.joins[c] <= self.now < self.leaves[c]]

    def push_messages(self, messages):
        ids = []
        for message in messages:
            client, fate = self.clients[message.metadata.dst_node_id], "aggregated"
            if message.metadata.message_type == "train":
                self.next_seconds = min(self.rng.exponential(1 + client / 2), TIMEOUT - 1)
                fate = self.rng.choice(FAULTS) if self.rng.random() < self.fault_rate else fate
                if self.now + self.next_seconds >= self.leaves[client] and fate != "rejected":
                    fate = self.rng.choice(["node_left", "timeout"])
                self.next_seconds = math.inf if fate == "timeout" else self.next_seconds
                self.fates[client, int(message.metadata.group_id)] = fate
            ids += [""] if fate == "rejected" else super().push_messages([message])
        return ids

    def pull_messages(self, message_ids):
        replies = super().pull_messages(message_ids)
        return replies + [reply for reply in replies if self.rng.random() < 0.1]


@pytest.mark.parametrize("seed", range(int(os.environ.get("SAFL_FAULT_SCHEDULES", 100))))
def test_invariants_under_faults(seed):
    rng = keyed_rng(seed, "faults")
    grid, rounds = FaultyGrid(rng, nodes=int(rng.integers(2, 9))), int(rng.integers(1, 15))
    degree, rebased = int(rng.integers(1, len(grid.get_node_ids()) + 1)), seed % 2
    options = {"semiasync_deg": degree, "polling_interval": rng.choice([0, 0.05, 3])}
    sampling = {"fraction_train": rng.choice([0.5, 1])}
    if rebased:
        strategy = safl.SemiAsync(FedAvgM(server_learning_rate=0.5, **sampling), **options)
    else:
        strategy = safl.FedSaSync(**options, **sampling)
    result = strategy.start(grid, model(0), rounds, TIMEOUT)

    table = result.rounds.set_index("round")
    tasks = result.updates.query("outcome != 'duplicate'").copy()
    used = tasks.query("outcome == 'aggregated'")
    # It ends, and early only with a reason that is true.
    assert (len(table) == rounds) == (result.stop_reason == "completed")
    if result.stop_reason == "no_nodes":
        assert not grid.get_node_ids()
    elif result.stop_reason != "completed":
        assert result.stop_reason == "all_clients_failing"
        assert not table["updates"].iloc[-1] or len(grid.get_node_ids()) < len(grid.clients)
    # Each task has exactly the outcome that it was dealt.
    outcomes = tasks.set_index(["client", "sent_round"])["outcome"]
    assert sorted(outcomes.droplevel(0).items()) == sorted(
        (r, f) for (_, r), f in grid.fates.items()
    )
    assert outcomes.index.is_unique
    # No node has two tasks, and time never runs backwards.
    tasks["freed_at"] = tasks["arrived_at"].fillna(
        tasks["sent_at"] + TIMEOUT * (tasks["outcome"] == "timeout")
    )
    assert not (tasks["sent_at"] < tasks.groupby("client")["freed_at"].shift() - 1e-5).any()
    assert table["time"].is_monotonic_increasing
    # Only usable replies count toward M, once each, and a round is short only if nobody is out.
    counted = used.groupby("aggregated_round").size().reindex(table.index, fill_value=0)
    assert counted.tolist() == table["updates"].tolist()
    for number, short in table[table["updates"] < degree].iterrows():
        assert (tasks[tasks["sent_round"] <= number]["freed_at"] <= short["time"] + 1e-5).all()
    # The usable replies alone give every round's model.
    versions = [0.0]
    for number in table.index:
        bases = [
            versions[sent - 1] for sent in used[used["aggregated_round"] == number]["sent_round"]
        ]
        merged = versions[-1] + 0.5 if rebased else sum(bases) / max(len(bases), 1) + 1
        versions.append(merged if bases else versions[-1])
    assert value(result.arrays) == pytest.approx(versions[-1], rel=1e-5)
    evaluated = table.dropna(subset="loss")
    assert evaluated["loss"].tolist() == pytest.approx(
        [versions[n] for n in evaluated.index], rel=1e-5
    )
