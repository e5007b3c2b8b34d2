import gc

import numpy as np
import pytest
import torch
from flwr.app import Array, ArrayRecord, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import strategy as flower
from torch import nn

import safl
from tests.helpers import grid_of, model, reply_with, toy_app, value

KEYS = {"arrayrecord_key": "weights", "configrecord_key": "options", "weighted_by_key": "rows"}

STOCK = {
    "FedAvg": {},
    "FedProx": {"proximal_mu": 0.1},
    "FedAvgM": {"server_learning_rate": 0.7, "server_momentum": 0.9},
    "FedAdam": {},
    "FedYogi": {},
    "FedAdagrad": {},
    "QFedAvg": {"client_learning_rate": 0.1, "q": 0.5},
    "FedMedian": {},
    "FedTrimmedAvg": {"beta": 0.2},
    "Krum": {"num_malicious_nodes": 1},
    "MultiKrum": {"num_malicious_nodes": 1, "num_nodes_to_select": 3},
    "Bulyan": {"num_malicious_nodes": 1},
}


@pytest.fixture(autouse=True)
def quick_collections():
    """QFedAvg and Bulyan collect garbage for every reply, which is slow with torch loaded."""
    gc.freeze()
    yield
    gc.unfreeze()


def regression_app():
    """A user's NumPy-only app, with its own record names: a step of least squares."""
    app = ClientApp()

    def shard(context):
        rng = np.random.default_rng(context.node_config["partition-id"])
        inputs = rng.normal(size=(10 + rng.integers(10), 3))
        return inputs, inputs @ [1, -2, 3] + 4 + rng.normal(size=len(inputs))

    def errors(message, context):
        (inputs, targets), (slope, bias) = (
            shard(context),
            message.content["weights"].to_numpy_ndarrays(),
        )
        return inputs, inputs @ slope + bias - targets, slope, bias

    @app.train()
    def train(message, context):
        inputs, error, slope, bias = errors(message, context)
        rate = 0.1 + message.content["options"].get("proximal-mu", 0)
        trained = ArrayRecord(
            [slope - rate * error @ inputs / len(error), bias - rate * error.mean()]
        )
        metrics = MetricRecord({"rows": len(error), "train_loss": float(np.mean(error**2))})
        return Message(RecordDict({"mine": trained, "numbers": metrics}), reply_to=message)

    @app.evaluate()
    def evaluate(message, context):
        error = errors(message, context)[1]
        metrics = MetricRecord({"rows": len(error), "loss": float(np.mean(error**2))})
        return Message(RecordDict({"numbers": metrics}), reply_to=message)

    return app


def stock(name):
    return getattr(flower, name)(**STOCK[name], **KEYS)


def fit(strategy, rounds=5, seconds=(1, 2, 1, 1.5, 9, 1, 1.2, 1)):
    return strategy.start(
        grid_of(seconds, regression_app()), ArrayRecord([np.zeros(3), np.zeros(1)]), rounds
    )


def flat(arrays):
    return np.concatenate(arrays.to_numpy_ndarrays())


@pytest.mark.parametrize("name", STOCK)
def test_with_m_equal_to_n_it_is_the_stock_strategy(name):
    ours, theirs = fit(safl.SemiAsync(stock(name), semiasync_deg=8)), fit(stock(name))
    np.testing.assert_allclose(flat(ours.arrays), flat(theirs.arrays), rtol=1e-9)
    losses = [metrics["loss"] for metrics in theirs.evaluate_metrics_clientapp.values()]
    assert ours.rounds["loss"].tolist() == pytest.approx(losses)


@pytest.mark.parametrize("name", STOCK)
def test_every_stock_strategy_learns_without_waiting(name):
    rounds = fit(safl.SemiAsync(stock(name), semiasync_deg=7), rounds=12).rounds
    assert rounds["time"].iloc[-2] <= 22
    assert rounds["loss"].iloc[-1] < rounds["loss"].iloc[0]


def late_reply(strategy, **options):
    """Client 0 adds 1 in 1 s. Client 1 adds 10 to the first model, and lands in round 3."""
    app = toy_app(lambda client, weight: weight + [1, 10][client])
    wrapped = safl.SemiAsync(strategy, semiasync_deg=1, **options)
    return value(wrapped.start(grid_of([1, 2.5], app), model(0), 3).arrays)


def test_worked_example_of_rebasing():
    # Half steps give 0.5 and 1. Then the deltas are 1 and 10, and not 1 and 10 − 1.
    assert late_reply(flower.FedAvgM(server_learning_rate=0.5)) == 1 + 0.5 * (1 + 10) / 2
    assert late_reply(flower.FedAvgM(server_learning_rate=0.5), rebase=False) == 3.5
    decayed = late_reply(flower.FedAvgM(server_learning_rate=0.5), staleness_decay=[1, 1, 0.25])
    assert decayed == pytest.approx(1 + 0.5 * (1 + 2.5) / 1.25)
    assert late_reply(flower.FedAvg()) == 6.5  # as FedSaSync


@pytest.mark.parametrize("name", ["FedAvgM", "FedAdam", "FedYogi", "FedAdagrad", "QFedAvg"])
def test_when_every_client_makes_the_same_step_lateness_changes_nothing(name):
    app = ClientApp()

    @app.train()
    def train(message, context):
        return reply_with(message, model(value(message.content["arrays"]) + 1), train_loss=1.0)

    def weight(seconds, degree):
        strategy = getattr(flower, name)(fraction_evaluate=0, **STOCK[name])
        wrapped = safl.SemiAsync(strategy, semiasync_deg=degree)
        return value(wrapped.start(grid_of(seconds, app), model(0), 8).arrays)

    assert weight([1, 3.5], 1) == pytest.approx(weight([1, 1], 2), rel=1e-5)


@pytest.mark.parametrize("named", [True, False])
@pytest.mark.parametrize(
    "strategy",
    [lambda: flower.FedAvgM(server_learning_rate=2), flower.FedAdam, lambda: flower.QFedAvg(0.1)],
)
def test_batchnorm_buffers_are_averaged_and_not_stepped(strategy, named):
    def arrays(**changes):
        state = nn.BatchNorm1d(1).state_dict() | {k: torch.tensor(v) for k, v in changes.items()}
        return ArrayRecord(state if named else [tensor.numpy() for tensor in state.values()])

    app = ClientApp()

    @app.train()
    def train(message, context):
        client = context.node_config["partition-id"]
        buffers = {"running_mean": [2.0 * client], "running_var": [0.1]}
        trained = arrays(weight=[1.5], **buffers, num_batches_tracked=3 + client)
        assert list(message.content["arrays"]) == list(trained)
        return reply_with(message, trained, train_loss=1.0)

    result = safl.SemiAsync(strategy(), semiasync_deg=2).start(grid_of([1, 1], app), arrays(), 2)
    weight, _, mean, variance, batches = result.arrays.to_numpy_ndarrays()
    assert weight.item() != 1.5
    assert (mean.item(), variance.item()) == pytest.approx((1, 0.1))
    assert (batches.tolist(), batches.dtype, weight.dtype) == (4, np.int64, np.float32)


def test_a_named_buffer_is_averaged():
    assert late_reply(flower.FedAvgM(server_learning_rate=0.5), buffers=["0"]) == 6.5
    with pytest.raises(safl.SaflError, match="no such array"):
        late_reply(flower.FedAdam(), buffers=["1"])


def test_a_robust_rule_never_merges_too_few_replies():
    app = toy_app(lambda client, weight: 1 / 0 if client == 0 else 1000)
    result = safl.SemiAsync(flower.FedMedian(), semiasync_deg=3).start(
        grid_of([1] * 3, app), model(5), 1
    )
    assert value(result.arrays) == 5
    assert result.updates["outcome"].tolist() == ["error", "unused", "unused"]


def test_qfedavg_stops_at_an_app_that_reports_no_loss():
    with pytest.raises(safl.SaflError, match="needs a 'train_loss'"):
        safl.SemiAsync(flower.QFedAvg(0.1), semiasync_deg=2).start(grid_of([1, 1]), model(5), 1)


def test_sampling_follows_the_wrapped_strategy_and_leaves_it_as_it_was():
    strategy = flower.FedAdam(fraction_train=0.5, fraction_evaluate=0.25, **KEYS)
    first = fit(safl.SemiAsync(strategy, semiasync_deg=2))
    assert first.updates.groupby("sent_round").size().max() == 4
    assert set(first.rounds["evaluated_clients"]) == {2}
    assert (strategy.fraction_train, strategy.min_train_nodes) == (0.5, 2)


def test_only_versions_still_in_use_are_kept():
    alive = []

    def count(number, arrays):
        if number in (100, 2000):
            gc.collect()
            alive.append(sum(type(thing) is Array for thing in gc.get_objects()))

    wrapped = safl.SemiAsync(flower.FedAdam(fraction_evaluate=0), semiasync_deg=1)
    wrapped.start(grid_of([1, np.inf]), model(0), 2001, evaluate_fn=count)
    assert alive[1] <= alive[0]


@pytest.mark.parametrize(
    ("strategy", "options", "reason"),
    [
        (flower.Krum(num_malicious_nodes=1), {}, "needs 5 replies .* semiasync_deg is 4"),
        (flower.MultiKrum(num_nodes_to_select=5), {}, "needs 5 replies"),
        (flower.Bulyan(num_malicious_nodes=1), {}, "needs 7 replies"),
        (flower.FedTrimmedAvg(beta=0.2), {}, "nothing is trimmed"),
        (flower.FedMedian(), {"semiasync_deg": 2}, "needs 3 replies"),
        (flower.FedMedian(), {"staleness_decay": "hinge"}, "ignores weights"),
        (
            flower.DifferentialPrivacyServerSideFixedClipping(flower.FedAvg(), 1, 1, 4),
            {},
            "privacy",
        ),
        (
            flower.DifferentialPrivacyClientSideFixedClipping(flower.FedAvg(), 1, 1, 4),
            {},
            "privacy",
        ),
        (
            flower.DifferentialPrivacyServerSideAdaptiveClipping(flower.FedAvg(), 0.1, 40),
            {},
            "privacy",
        ),
        (
            flower.DifferentialPrivacyClientSideAdaptiveClipping(flower.FedAvg(), 0.1, 40),
            {},
            "privacy",
        ),
        (flower.FedXgbBagging(), {}, "trees"),
        (flower.FedXgbCyclic(), {}, "trees"),
        (safl.FedSaSync(semiasync_deg=1), {}, "already"),
        (flower.FedAdam, {}, "not an instance"),
        (flower.FedAdam(), {"fraction_train": 0.5}, "Give fraction_train to FedAdam"),
    ],
)
def test_what_would_be_silently_wrong_is_refused_at_construction(strategy, options, reason):
    with pytest.raises(safl.SaflError, match=reason):
        safl.SemiAsync(strategy, **{"semiasync_deg": 4} | options)
