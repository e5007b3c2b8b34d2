"""Worked examples of FADAS, FedCompass and SASAFL. test_family.py has what all rules must do."""

import math

import numpy as np
import pytest
from flwr.app import MetricRecord
from flwr.clientapp import ClientApp

import safl
from safl.strategies.fadas import FADAS
from safl.strategies.fedcompass import FedCompass
from safl.strategies.sasafl import SASAFL
from tests.helpers import grid_of, model, reply_with, toy_app, trajectory, value

AT_ONCE = {"polling_interval": 0, "fraction_evaluate": 0}


def play(strategy, latency, nodes, rounds, losses=None):
    """Each task adds 1. Returns the models, each client's steps by task, and the result."""
    models, steps = [], [[] for _ in range(nodes)]

    class Noting(safl.Fleet):
        def fate(self, client, task, sent_at, asked=None, *more, **others):
            steps[client].append(asked)
            return super().fate(client, task, sent_at, asked, *more, **others)

    def evaluate(server_round, arrays):
        models.append(value(arrays))
        return MetricRecord({"loss": losses[server_round]}) if losses else None

    grid = safl.VirtualGrid(toy_app(), nodes, Noting(latency, steps_per_task=100))
    result = strategy.start(grid, model(0), rounds, evaluate_fn=evaluate)
    return models[1:], steps, result


def plain_compass(nodes, **keywords):
    """Each fresh delta counts in full."""
    return FedCompass(server_learning_rate=nodes, **AT_ONCE | keywords)


def test_fadas_corrects_the_bias_and_keeps_the_largest_variance():
    """Deltas of 4 and 0 give m = 2, 1 and v = 8, 4, so v̂ stays 8."""
    deltas = iter([3, 5, 1, -1])
    strategy = FADAS(semiasync_deg=2, server_learning_rate=1, beta_1=0.5, beta_2=0.5, **AT_ONCE)
    models, _ = trajectory(strategy, [1, 1], 2, lambda client, w: w + next(deltas))
    assert models == pytest.approx([1, 1 + (1 / 0.75) / math.sqrt(8 / 0.75)])


@pytest.mark.parametrize(("threshold", "last_step"), [(1, 1 / 3), (2, 1 / 3), (3, 1)])
def test_fadas_divides_by_a_delay_over_the_threshold(threshold, last_step):
    """Equal deltas give steps of η. The fourth reply is three steps old."""
    strategy = FADAS(semiasync_deg=1, server_learning_rate=1, delay_threshold=threshold, **AT_ONCE)
    assert trajectory(strategy, [1, 3.5], 4)[0] == pytest.approx([1, 2, 3, 3 + last_step])


def test_fadas_starts_m_clients_after_each_step_and_none_before():
    strategy = FADAS(semiasync_deg=2, fraction_train=0.5, **AT_ONCE)
    _, result = trajectory(strategy, np.linspace(1, 2, 8).round(3) * np.pi, 5)
    starts = result.updates.groupby("sent_at").size()
    assert starts.tolist() == [4, 2, 2, 2, 2]
    assert starts.index[1:].tolist() == result.rounds["time"].tolist()[:-1]


def test_fadas_leaves_alone_a_weight_that_no_client_moves():
    app, first = ClientApp(), model(*np.linspace(0.1, 9, 50))
    app.train()(lambda message, context: reply_with(message, message.content["arrays"]))
    result = FADAS(semiasync_deg=3, **AT_ONCE).start(grid_of([1, 2, 3, 4, 5], app), first, 9)
    assert result.arrays["0"].numpy().tolist() == first["0"].numpy().tolist()


def test_fedcompass_sets_steps_so_that_clients_arrive_together():
    """Client 0 is back at 10 s, and due again at 20. Client 1, back at 12.5, has time for 60."""
    models, steps, result = play(FedCompass(**AT_ONCE), lambda c, task: (10, 12.5)[c], 2, 4)
    assert steps == [[100, 100, 100], [100, 60, 80]]
    assert result.rounds["time"].tolist() == pytest.approx([10, 12.5, 20, 30])
    assert result.rounds["updates"].tolist() == [1, 1, 2, 2]
    assert np.diff([0, *models]) == pytest.approx(0.9 / 2 * np.array([1, 2**-0.5, 2**-0.5 + 1, 2]))


def test_fedcompass_times_a_new_group_for_the_fast_client_to_join():
    """At 25 s, client 1 has no time for 21 steps by 30. That group ends by 35, and client 0's next
    task by 45, which leaves client 1 time for 80. Client 0 joins it at 40, with 50."""
    strategy = FedCompass(min_local_steps=21, **AT_ONCE)
    _, steps, result = play(strategy, lambda c, task: (10, 25)[c], 2, 6)
    assert steps == [[100, 100, 100, 100, 50], [100, 80]]
    assert result.rounds["time"].tolist() == pytest.approx([10, 20, 25, 30, 40, 45])


def test_fedcompass_merges_at_the_deadline_and_keeps_a_late_reply_for_the_next_group():
    """Both are due at 20 s. Client 1 misses the deadline of 25, and restarts when it comes at 26.
    Its 0.154 s a step then leave it time for 58 by 35."""
    latency = lambda client, task: 16 if (client, task) == (1, 1) else 10  # noqa: E731
    models, steps, result = play(plain_compass(2), latency, 2, 3)
    assert result.rounds["time"].tolist() == pytest.approx([10, 25, 35])
    assert steps[1] == [100, 100, 58]
    assert models == pytest.approx([2, 3, 5 + 2**-0.5])


def test_fedcompass_holds_a_reply_while_another_step_is_taken():
    """Client 0 is back at 20 s, and waits through client 2's first reply for its deadline."""
    latency = lambda client, task: (10, math.inf if task else 10, 22)[client]  # noqa: E731
    models, _, result = play(plain_compass(3), latency, 3, 3)
    assert result.rounds["time"].tolist() == pytest.approx([10, 22, 25])
    assert np.diff(models) == pytest.approx([2**-0.5, 2**-0.5])
    assert result.updates.query("client == 0")["sent_at"].tolist() == [0, 10]


@pytest.mark.parametrize("silent", [False, True])
def test_fedcompass_merges_each_reply_once_whatever_fails(silent):
    strategy = plain_compass(6, staleness_decay="constant")
    latency = lambda client, task: 1 + (7 * client + 3 * task) % 5  # noqa: E731
    fleet = safl.Fleet(latency, crash_prob=0.3, silent_crashes=silent, steps_per_task=100)
    result = strategy.start(safl.VirtualGrid(toy_app(), 6, fleet), model(0), 60, timeout=12)
    used = result.updates["outcome"].isin(["aggregated", "undrafted"]).sum()
    assert used > 60
    assert value(result.arrays) == pytest.approx(used - len(strategy.on_time) - len(strategy.late))


@pytest.mark.parametrize(
    "make",
    [
        lambda: FADAS(semiasync_deg=2, **AT_ONCE),
        lambda: FedCompass(**AT_ONCE),
        lambda: SASAFL(semiasync_deg=2, **AT_ONCE),
    ],
    ids=["FADAS", "FedCompass", "SASAFL"],
)
def test_nodes_may_come_and_go(make):
    class Changing(safl.VirtualGrid):
        def get_node_ids(self):
            nodes = sorted(super().get_node_ids())
            return nodes[:3] if self.now // 10 % 2 == 0 else nodes[2:]

    grid = Changing(toy_app(), 5, safl.Fleet(lambda c, task: 2 + c / 10, steps_per_task=100))
    result = make().start(grid, model(0), 30)
    assert len(result.rounds) == 30
    assert result.updates.query("outcome == 'aggregated'")["client"].nunique() == 5


def test_sasafl_pulls_a_late_model_toward_the_server():
    """Client 0 always sends 4. Client 1 has thrice the examples, and sends 8 one round late."""
    strategy = SASAFL(semiasync_deg=1, zeta=0.5, **AT_ONCE)
    step, examples = (lambda client, w: (4, 8)[client]), (lambda client: (1, 3)[client])
    assert trajectory(strategy, [1, 2], 2, step, examples=examples)[0] == [4, (4 + 3 * 6) / 4]


@pytest.mark.parametrize(
    ("losses", "starts"),
    [
        (None, [0, 3, 6]),
        ([1, 2, 3, 4, 5, 6, 7, 8], [0, 3, 6]),
        ([8, 7, 6, 5, 4, 3, 2, 1], [0, 3, 4, 5, 6]),
        ([9, 9, 9, 5, 5, 4, 6, 6], [0, 3, 5]),
    ],
    ids=["no loss", "rising", "falling", "falls once"],
)
def test_sasafl_restarts_a_client_that_lags_or_trains_a_worse_model(losses, starts):
    strategy = SASAFL(semiasync_deg=1, lag_tolerance=2, **AT_ONCE)
    _, _, result = play(strategy, lambda c, task: (1, 100)[c], 2, 7, losses)
    assert result.updates.query("client == 1")["sent_at"].tolist() == starts


@pytest.mark.parametrize(
    ("seconds", "expected"), [(2, [100, 80, 60, 40, 100]), (50, [100, 80, 60, 40, 40])]
)
def test_sasafl_cuts_an_epoch_at_each_restart_until_the_client_replies(seconds, expected):
    strategy = SASAFL(semiasync_deg=1, lag_tolerance=0, steps_per_epoch=20, **AT_ONCE)
    _, steps, _ = play(strategy, lambda c, task: (1, seconds)[c], 2, 5)
    assert steps[1] == expected


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("FADAS", {"beta_1": 1}, "beta_1 must be"),
        ("FADAS", {"beta_2": "high"}, "beta_2 must be"),
        ("FADAS", {"epsilon": 0}, "epsilon must exceed 0"),
        ("FADAS", {"delay_threshold": -1}, "delay_threshold must be"),
        ("FedCompass", {"max_local_steps": 10}, "not 20 and 10"),
        ("FedCompass", {"min_local_steps": 2.5}, "whole numbers"),
        ("FedCompass", {"latest_time_factor": 0.9}, "latest_time_factor must be"),
        ("FedCompass", {"speed_momentum": 0}, "speed_momentum must exceed 0"),
        ("SASAFL", {"zeta": 0}, "zeta must exceed 0"),
        ("SASAFL", {"steps_per_epoch": 0}, "steps_per_epoch must be"),
        ("SASAFL", {"epochs": 3}, "without steps_per_epoch"),
    ],
)
def test_a_bad_option_is_refused(name, options, message):
    with pytest.raises(safl.SaflError, match=message):
        safl.run(safl.Experiment(name=name, strategy_options=options, train=False))


@pytest.mark.parametrize(
    ("name", "setting"),
    [
        ("FADAS", {"staleness_decay": "hinge"}),
        ("SASAFL", {"staleness_decay": "hinge"}),
        ("FedCompass", {"semiasync_deg": 3}),
        ("FedCompass", {"fraction_train": 0.5}),
        ("FedCompass", {"round_deadline": 5}),
    ],
)
def test_a_setting_that_it_cannot_use_is_refused(name, setting):
    with pytest.raises(safl.SaflError, match=f"would do nothing, as {name}"):
        safl.run(safl.Experiment(name=name, train=False, **setting))
