"""What Flower's FedAvg trains, every strategy trains, or it stops at once with the cause."""

import logging

import numpy as np
import pytest
from flwr.app import Array, ArrayRecord, MetricRecord
from flwr.client import NumPyClient
from flwr.clientapp import ClientApp
from flwr.serverapp import strategy as flower

import safl
from safl.strategies.buffers import buffers_of
from safl.strategies.catalog import STRATEGIES, built_in
from tests.helpers import grid_of, model, reply_with, toy_app, trajectory, value


def strategy_named(name, **keywords):
    kind = built_in(name)
    degree = {} if "semiasync_deg" in kind.unused else {"semiasync_deg": 3}
    return kind(**{"fraction_evaluate": 0} | degree | keywords)


def record(arrays):
    return ArrayRecord({name: Array(np.asarray(values)) for name, values in arrays.items()})


def grid_for(train, evaluate=dict, nodes=6):
    app = ClientApp()

    @app.train()
    def _(message, context):
        given = {name: array.numpy() for name, array in message.content["arrays"].items()}
        return reply_with(message, record(train(given)), train_loss=[2.0, 1.0])

    app.evaluate()(
        lambda m, context: reply_with(m, **evaluate(context.node_config["partition-id"]))
    )
    return grid_of([1 + client / 20 for client in range(nodes)], app)


@pytest.mark.parametrize("name", STRATEGIES)
def test_masks_statistics_and_every_type_of_number(name):
    """The first six are a dense layer and a BatchNorm, as Keras sends them."""
    first = {"0": np.ones((2, 3)), "1": np.zeros(3), "2": np.ones(3), "3": np.zeros(3)}
    first |= {"4": np.zeros(3), "5": np.ones(3), "mask": np.array([0, -np.inf, np.nan])}
    first |= {"half": np.full(2, 3e4, "f2"), "count": np.int8(0), "flag": np.True_}
    first |= {"none": np.zeros((0, 2))}

    def train(arrays):
        return arrays | {"0": arrays["0"] + 0.1, "5": 0.1 * arrays["5"] + 0.002}

    lowest = []
    result = strategy_named(name).start(
        grid_for(train), record(first), 6, evaluate_fn=lambda _, a: lowest.append(a["5"].numpy()[0])
    )
    assert result.rounds["updates"].all() and min(lowest) > 0
    assert (result.arrays["0"].numpy() > 1.05).all()
    for kept in ("mask", "half", "count", "flag"):
        np.testing.assert_allclose(result.arrays[kept].numpy(), first[kept], 1e-3, strict=True)


@pytest.mark.parametrize("name", ["FedBuff", "AutoSaSync", "SAFA", "CA2FL", "FedAvgM"])
def test_a_strategy_that_steps_averages_the_buffers_that_it_is_told(name):
    strategy = strategy_named(name, buffers=["scale"], server_learning_rate=3)
    grid = grid_for(lambda arrays: {"w": arrays["w"] + 1, "scale": np.full(1, 0.5)})
    result = strategy.start(grid, record({"w": np.ones(1), "scale": np.ones(1)}), 2)
    assert result.arrays["scale"].numpy() == 0.5
    with pytest.raises(safl.SaflError, match="buffers names 'scale'"):
        strategy.start(grid_of([1] * 3), model(0), 1)


@pytest.mark.parametrize(
    ("vectors", "buffers"),
    [
        ("0" + "1001" * 2, {"3", "4", "7", "8"}),
        ("001", {"1", "2"}),
        ("2342", {"2", "3"}),
        ("100110", {"2", "3"}),
        ("01010", set()),
        ("01", set()),
    ],
    ids=[
        "two BatchNorms",
        "one without a scale",
        "a trained one",
        "one before a LayerNorm",
        "two LayerNorms",
        "an RMSNorm",
    ],
)
def test_statistics_in_an_unnamed_list(vectors, buffers):
    assert buffers_of(ArrayRecord([np.full(3, float(each)) for each in vectors])) == buffers


def test_an_infinity_that_was_not_in_the_model_is_still_refused():
    result = safl.FedSaSync(semiasync_deg=2, fraction_evaluate=0).start(
        grid_for(lambda arrays: {"mask": np.full(2, -np.inf)}), record({"mask": [0, -np.inf]}), 1
    )
    assert set(result.updates["outcome"]) == {"not_finite"}


def test_metrics_of_any_shape_and_from_few_clients(caplog):
    def evaluate(client):
        metrics = {"accuracy": [float(client), 1.0], "loss": 2.0, "by_epoch": [1.0] * (1 + client)}
        return metrics | ({"rare": float(client)} if client > 3 else {})

    with caplog.at_level(logging.WARNING, "flwr"):
        result = safl.FedSaSync(semiasync_deg=6).start(grid_for(dict, evaluate), model(0), 2)
    found = dict(result.evaluate_metrics_clientapp[2])
    assert found.pop("accuracy") == pytest.approx([2.5, 1])
    assert found == pytest.approx({"loss": 2, "rare": 4.5})
    assert result.rounds["accuracy"].isna().all()
    assert [caplog.text.count(name) for name in ("'by_epoch'", "'accuracy'")] == [1, 1]


def test_the_table_takes_from_the_server_what_clients_do_not_measure():
    result = safl.FedSaSync(semiasync_deg=6).start(
        grid_for(dict, lambda client: {"loss": 2.0}),
        model(0),
        1,
        evaluate_fn=lambda *_: MetricRecord({"loss": 9, "accuracy": 0.5}),
    )
    assert result.rounds.loc[0, ["loss", "accuracy"]].tolist() == pytest.approx([2, 0.5])


@pytest.mark.parametrize("name", STRATEGIES)
def test_clients_that_return_some_layers_stop_the_run_with_the_way_out(name):
    grid = grid_for(lambda arrays: {"body": arrays["body"]})
    with pytest.raises(safl.SaflError, match=r"lacks 'head'.*only those as initial_arrays"):
        strategy_named(name).start(grid, record({"body": [0.0], "head": [0.0]}), 1000)
    assert grid.now < 5


def test_a_numpy_client_is_named():
    app = ClientApp(client_fn=lambda context: NumPyClient().to_client())
    with pytest.raises(safl.SaflError, match=r"NumPyClient.*@app.train"):
        safl.FedSaSync(semiasync_deg=2).start(grid_of([1, 1], app), model(0), 50)


@pytest.mark.parametrize("name", STRATEGIES)
def test_inside_a_privacy_wrapper_it_is_fedavg_or_refused(name):
    wrapped = flower.DifferentialPrivacyServerSideFixedClipping(strategy_named(name), 0.0, 100.0, 6)
    if name in ("FedSaSync", "FedAvg", "FedProxSaSync", "FedCS", "FedAvgM"):
        assert value(wrapped.start(grid_of([1] * 6), model(0), 1).arrays) == pytest.approx(1)
    else:
        with pytest.raises(safl.SaflError, match="needs its own start"):
            wrapped.start(grid_of([1] * 6), model(0), 1)


@pytest.mark.parametrize("wild", [[1e20], [1e30, 1e25, 1e20, 1e15, 1e10, 1e5]])
def test_area_recovers_from_wild_replies(wild):
    replies = iter([1, 1, *wild])
    app = toy_app(lambda client, weight: 1 + client if client else next(replies, 1))
    result = strategy_named("AREA").start(grid_of([1] * 3, app), model(0), 20)
    assert value(result.arrays) == pytest.approx(2)


def test_with_its_steps_turned_off_autosasync_is_plain_averaging():
    step = np.outer(np.arange(64.0), np.ones(64))  # of rank 1, on a layer at zero
    strategy = strategy_named("AutoSaSync", most_boost=1, boldness=0, server_momentum=0)
    grid = grid_for(lambda arrays: {"w": arrays["w"] + step}, nodes=1)
    strategy.min_available_nodes = 1
    result = strategy.start(grid, record({"w": 0 * step}), 3)
    np.testing.assert_allclose(result.arrays["w"].numpy(), 3 * step)


def test_max_seconds_alone_runs_until_then():
    assert len(trajectory(safl.FedAsync(max_seconds=30.5), [1, 1], None)[0]) == 60
    assert len(trajectory(safl.FedAsync(), [1, 1], None)[0]) == 3
