import math
from threading import Timer
from types import SimpleNamespace

from flwr.app import Message, RecordDict

import safl
from safl.server.link import Link, SimulationLink, link_to
from tests.helpers import WallGrid, model


class InMemoryGrid(WallGrid):
    """Named as the grid of Flower's simulation is."""

    def __init__(self, seconds):
        super().__init__(seconds)
        self.state = SimpleNamespace(store_messages=lambda messages: "stored")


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


def test_with_no_polling_interval_a_stored_reply_ends_the_wait(monkeypatch):
    monkeypatch.setattr("safl.server.link._LONGEST_WAIT_SECONDS", 600)
    grid = InMemoryGrid([1])
    link = SimulationLink(grid)
    reply = SimpleNamespace(metadata=SimpleNamespace(reply_to_message_id="1"))
    Timer(0.01, grid.state.store_messages, [[reply]]).start()
    link.wait_for_poll(0, deadline=link.now + 600)
    assert link._replied.is_set()
    link.pull([])
    assert not link._replied.is_set()


def test_an_asynchronous_run_is_evaluated_although_it_ends_with_every_node_at_work():
    strategy = safl.AREA(semiasync_deg=2, polling_interval=0.01)
    result = strategy.start(InMemoryGrid([0.2] * 3), model(0), 2)
    assert result.rounds["evaluated_clients"].tolist() == [3, 3]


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


def test_the_end_of_a_run_does_not_wait_for_a_stragglers_evaluations():
    class Hanging(WallGrid):
        def pull_messages(self, ids):
            straggler = self.get_node_ids()[2]
            return super().pull_messages([key for key in ids if self.open[key] != straggler])

    strategy = safl.FedSaSync(semiasync_deg=2, polling_interval=0.01, max_seconds=0.5)
    result = strategy.start(Hanging([0.01] * 3), model(0), num_rounds=10_000, timeout=math.inf)
    assert set(result.rounds["evaluated_clients"]) == {2}


def test_a_task_ends_soon_after_a_superlink_stops_listing_its_node():
    grid = WallGrid([0.01, 600])
    staying, _ = both = list(grid.get_node_ids())
    grid.get_node_ids = lambda: [staying] if strategy.roster.tasks_sent else both
    strategy = safl.FedSaSync(semiasync_deg=2, fraction_evaluate=0)
    result = strategy.start(grid, model(0), 1, timeout=20)
    assert result.updates["outcome"].tolist() == ["aggregated", "node_left"]
