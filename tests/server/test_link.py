import time

from flwr.app import Message, RecordDict

import safl
from safl.server.link import Link, SimulationLink, link_to
from tests.helpers import grid_of, model


class WallGrid:
    """A VirtualGrid behind another type, whose clock follows the wall's."""

    def __init__(self, seconds):
        self.inner, self.started = grid_of(seconds), time.monotonic()
        self.open, self.most_for_one_node = {}, 0

    def get_node_ids(self):
        return self.inner.get_node_ids()

    def push_messages(self, messages):
        self.inner.sleep(time.monotonic() - self.started - self.inner.now)
        ids = self.inner.push_messages(messages)
        self.open |= {m.metadata.message_id: m.metadata.dst_node_id for m in messages}
        nodes = list(self.open.values())
        self.most_for_one_node = max(self.most_for_one_node, *map(nodes.count, nodes))
        return ids

    def pull_messages(self, ids):
        self.inner.sleep(time.monotonic() - self.started - self.inner.now)
        replies = self.inner.pull_messages(ids)
        for reply in replies:
            del self.open[reply.metadata.reply_to_message_id]
        return replies


class InMemoryGrid(WallGrid):
    """Named as the grid of Flower's simulation is."""


def test_on_a_wall_clock_the_rounds_table_measures_the_machine():
    grid = WallGrid([0.02, 0.02])
    assert type(link_to(grid)) is Link
    result = safl.FedSaSync(semiasync_deg=2, polling_interval=0).start(grid, model(0), 2)
    assert (result.rounds[["polls", "pull_seconds", "wait_seconds"]] > 0).all(axis=None)
    assert result.rounds["loss"].tolist() == [1, 2]


def test_a_simulated_node_never_has_two_messages_yet_evaluates_every_round():
    grid = InMemoryGrid([0.01, 0.01, 0.3])
    result = safl.FedSaSync(semiasync_deg=2, polling_interval=0.01).start(grid, model(0), 4)
    assert grid.most_for_one_node == 1
    assert result.rounds["evaluated_clients"].tolist() == [3] * 4


def test_abandoning_a_task_lets_the_nodes_next_message_through():
    grid = InMemoryGrid([1000])
    link, (node,) = SimulationLink(grid), grid.get_node_ids()
    content = RecordDict({"arrays": model(0)})
    training, evaluation = link.push(
        [Message(content, node, kind) for kind in ("train", "evaluate")]
    )
    assert link.pull([evaluation]) == []
    link.abandon(training)
    link.sleep(0.02)
    assert [ticket for ticket, _ in link.pull([evaluation])] == [evaluation]
