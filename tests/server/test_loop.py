import math

import numpy as np
import pytest
from flwr.app import ArrayRecord, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp.strategy import FedAvg

import safl
from tests.helpers import grid_of, model, play, reply_with, toy_app, value


def crash(message):
    raise RuntimeError("out of battery")


@pytest.mark.parametrize(
    ("answer", "outcome"),
    [
        (crash, "error"),
        (lambda message: None, "error"),
        (lambda message: reply_with(message, model(math.nan)), "not_finite"),
        (lambda message: reply_with(message, model(math.inf)), "not_finite"),
        (lambda message: reply_with(message, model(1, 2)), "malformed"),
        (lambda message: reply_with(message, ArrayRecord([np.array(["a"])])), "malformed"),
        (lambda message: reply_with(message, ArrayRecord()), "malformed"),
        (lambda message: reply_with(message), "malformed"),
        (lambda message: Message(RecordDict({"arrays": model(9)}), reply_to=message), "malformed"),
        (lambda message: reply_with(message, model(9), examples=0), "no_examples"),
    ],
)
def test_a_bad_reply_neither_counts_nor_touches_the_model(answer, outcome):
    app = ClientApp()

    @app.train()
    def train(message, context):
        client = context.node_config["partition-id"]
        return reply_with(message, model(2 * client - 1)) if client else answer(message)

    result = play([0.5, 1, 2], degree=2, rounds=2, app=app, fraction_evaluate=0)
    assert result.rounds.loc[0, ["time", "updates"]].tolist() == [2, 2]
    assert value(result.arrays) == 2
    assert result.updates.query("client == 0")["outcome"].tolist() == [outcome] * 2


def test_a_silent_node_is_abandoned_and_freed():
    result = play([1, 1, math.inf], degree=3, rounds=2, timeout=10)
    assert result.rounds[["time", "updates"]].values.tolist() == [[10, 2], [20, 2]]
    assert result.updates.query("client == 2")["outcome"].tolist() == ["timeout"] * 2


def test_when_all_fail_the_run_stops_with_a_reason_and_keeps_its_model():
    app = toy_app(lambda client, weight: weight + 1 if weight < 2 else 1 / 0)
    result = play([1, 1], degree=2, rounds=50, app=app)
    assert result.stop_reason == "all_clients_failing"
    assert result.rounds["updates"].tolist() == [2, 2, 0, 0, 0]
    assert value(result.arrays) == 2


def test_with_no_reply_at_all_the_result_has_the_initial_model():
    strategy = safl.FedSaSync(semiasync_deg=2)
    result = strategy.start(grid_of([math.inf] * 2), model(7), num_rounds=1, timeout=5)
    assert value(result.arrays) == 7


def test_max_seconds_leaves_out_a_round_that_is_short_of_m():
    result = play([1, 2], degree=2, rounds=50, max_seconds=5.5)
    assert (result.stop_reason, result.rounds["time"].tolist()) == ("max_seconds", [2, 4])
    assert result.updates["outcome"].tolist()[-2:] == ["unfinished"] * 2
    assert value(result.arrays) == 2


def test_a_repeated_reply_with_a_false_round_counts_once_at_its_true_staleness():
    class Unreliable(safl.VirtualGrid):
        def pull_messages(self, message_ids):
            replies = super().pull_messages(message_ids)
            for reply in replies:
                reply.metadata.group_id = "99"
            return replies * 2

    app = toy_app(lambda client, weight: weight + [1, 10][client])
    grid = Unreliable(app, 2, lambda client, task: [1, 2.5][client])
    strategy = safl.FedSaSync(semiasync_deg=1, staleness_decay=[1, 1, 0.25])
    result = strategy.start(grid, model(0), 3)
    assert result.rounds["updates"].tolist() == [1, 1, 2]
    assert result.updates["outcome"].value_counts().to_dict() == {"aggregated": 4, "duplicate": 4}
    assert value(result.arrays) == pytest.approx(4.4)


def test_a_message_that_the_grid_refuses_is_recorded():
    class WithGhost(safl.VirtualGrid):
        def get_node_ids(self):
            return [*super().get_node_ids(), 999]

    result = safl.FedSaSync(semiasync_deg=3).start(WithGhost(toy_app(), 2), model(0), 1)
    assert result.updates["outcome"].tolist() == ["aggregated", "aggregated", "rejected"]


def test_evaluation_includes_busy_nodes_and_does_not_wait_for_them():
    result = play([1, 1, 100], degree=2, rounds=3)
    assert result.rounds["time"].tolist() == [1, 2, 100]
    assert result.rounds["evaluated_clients"].tolist() == [3, 3, 3]
    assert result.rounds["accuracy"].tolist() == pytest.approx([1, 1, 1])  # clients 0, 1 and 2
    assert result.rounds["loss"].tolist() == pytest.approx([1, 2, 7 / 3])


def test_central_evaluation_fills_the_table_when_clients_do_not_evaluate():
    result = safl.FedSaSync(semiasync_deg=2, fraction_evaluate=0).start(
        grid_of([1, 1]),
        model(0),
        num_rounds=2,
        evaluate_fn=lambda number, arrays: MetricRecord({"loss": value(arrays), "accuracy": 0.5}),
    )
    assert list(result.evaluate_metrics_serverapp) == [0, 1, 2]
    assert result.rounds[["loss", "accuracy"]].values.tolist() == [[1, 0.5], [2, 0.5]]


def test_it_waits_for_nodes_to_connect():
    class SlowToConnect(safl.VirtualGrid):
        def get_node_ids(self):
            return super().get_node_ids()[: int(self.now)]

    result = safl.FedSaSync(semiasync_deg=3).start(SlowToConnect(toy_app(), 3), model(0), 1)
    assert result.rounds[["time", "updates"]].values.tolist() == [[1, 3]]


def test_a_client_dropped_as_stale_gets_the_current_model_and_is_accepted_again():
    grid = safl.VirtualGrid(
        toy_app(), 3, lambda client, task: 10 if (client, task) == (0, 0) else 1
    )
    result = safl.FedSaSync(semiasync_deg=2, max_staleness=1).start(grid, model(0), 14)
    outcomes = result.updates.query("client == 0")["outcome"].tolist()
    assert outcomes == ["too_stale"] + ["aggregated"] * 4
    assert value(result.arrays) == 14


def test_a_reply_with_other_record_names_or_metrics_does_not_end_the_run():
    app = ClientApp()

    @app.train()
    def train(message, context):
        if context.node_config["partition-id"]:
            return reply_with(message, model(1), loss=1.0)
        metrics = MetricRecord({"num-examples": 1, "loss": 3.0, "extra": [1, 2]})
        return Message(RecordDict({"a": model(3), "b": metrics}), reply_to=message)

    result = safl.SemiAsync(FedAvg(), semiasync_deg=2).start(grid_of([1, 1], app), model(0), 1)
    assert value(result.arrays) == 2
    assert dict(result.train_metrics_clientapp[1]) == {"loss": 2, "extra": [1, 2]}


@pytest.mark.parametrize("polling_interval", [0, 5])
def test_a_large_round_holds_few_models_and_has_the_same_mean(polling_interval, monkeypatch):
    def result():
        app = toy_app(lambda client, weight: weight / 2 + client, lambda client: 1 + client % 7)
        options = {"polling_interval": polling_interval, "staleness_decay": "polynomial"}
        options["fraction_evaluate"] = 0
        return play([1 + client / 10 for client in range(50)], 20, 4, app, **options)

    plain, held = result(), []
    monkeypatch.setattr("safl.parts.Mean.bytes_held", 0)
    monkeypatch.setattr("safl.parts.Mean.replies_held", 4)
    monkeypatch.setattr(
        "safl.server.loop.Metrics.make_alike",
        lambda _, replies: held.append(sum(len(reply.content["arrays"]) for reply in replies)),
    )
    folded = result()
    assert held == [(count - 1) % 4 + 1 for count in plain.rounds["updates"]]
    np.testing.assert_allclose(*(r.arrays.to_numpy_ndarrays() for r in (folded, plain)), 1e-14)
    assert folded.updates.equals(plain.updates)


def test_evaluation_by_time_takes_the_first_round_of_each_interval_and_the_last(tmp_path):
    def evaluated(**limit):
        options = {"evaluation_interval": 2.5, "checkpoint_dir": tmp_path}
        rounds = play([1, 1], 2, 100, **options, **limit).rounds
        return rounds.dropna(subset="loss")["time"].tolist()

    assert evaluated(max_seconds=4.5) == [3, 4]
    assert evaluated(max_seconds=9.5) == [3, 5, 8, 9]


def test_on_round_gets_each_row_and_should_stop_ends_the_run_as_in_flower():
    rows = []
    strategy = safl.FedSaSync(semiasync_deg=2, polling_interval=0, on_round=rows.append)
    result = strategy.start(
        grid_of([1, 1]),
        model(0),
        9,
        should_stop=lambda number, result: 3 in result.evaluate_metrics_clientapp[number].values(),
    )
    assert result.stop_reason == "should_stop"
    assert [(row["round"], row["loss"], row["step_size"]) for row in rows] == [
        (number, number, 1) for number in (1, 2, 3)
    ]
    assert list(rows[0]) == list(result.rounds)
