"""A worked example of each update rule, and what all of them must do."""

import math

import numpy as np
import pytest
from flwr.app import Array, ArrayRecord
from flwr.clientapp import ClientApp

import safl
from safl.strategies.catalog import STRATEGIES
from safl.strategies.fadas import FADAS
from safl.strategies.fedcompass import FedCompass
from safl.strategies.sasafl import SASAFL
from tests.helpers import grid_of, model, reply_with, toy_app, trajectory, value

AT_ONCE = {"polling_interval": 0, "fraction_evaluate": 0}
RULES = {
    "FedAsync": lambda **more: safl.FedAsync(**more),
    "FedBuff": lambda **more: safl.FedBuff(semiasync_deg=2, **more),
    "CA2FL": lambda **more: safl.CA2FL(semiasync_deg=2, **more),
    "no memory": lambda **more: safl.AFLSim(semiasync_deg=2, **more),
    "gradients": lambda **more: safl.AFLSim(semiasync_deg=2, memory="gradients", **more),
    "sampled": lambda **more: safl.AFLSim(semiasync_deg=2, synchronous=True, **more),
    "AREA": lambda **more: safl.AREA(semiasync_deg=2, **more),
    "FedSA": lambda **more: safl.FedSA(semiasync_deg=2, lag_tolerance=2, **more),
    "SAFA": lambda **more: safl.SAFA(fraction_train=0.4, lag_tolerance=2, **more),
    "AutoSaSync": lambda **more: safl.AutoSaSync(**more),
    "Levelled": lambda **more: safl.Levelled(semiasync_deg=2, **more),
    "FADAS": lambda **more: FADAS(semiasync_deg=2, **more),
    "FedCompass": lambda **more: FedCompass(**more),
    "SASAFL": lambda **more: SASAFL(semiasync_deg=2, steps_per_epoch=20, **more),
    "FedCS": lambda **more: safl.FedCS(fraction_train=0.6, **more),
    "Local": lambda **more: safl.Local(fraction_train=0.6, **more),
}
each_rule = pytest.mark.parametrize("make", RULES.values(), ids=RULES)


def adds_one_or_ten(client, weight):
    return weight + (1, 10)[client]


@pytest.mark.parametrize(
    ("decay", "weight"), [("constant", 1), ("polynomial", 7**-0.5), ("hinge", 1 / 21)]
)
def test_fedasync_mixes_each_reply_in_by_its_staleness(decay, weight):
    """Client 0 always sends 0. After six of those, client 1 sends 10."""
    strategy = safl.FedAsync(staleness_decay=decay, **AT_ONCE)
    models, result = trajectory(strategy, [1, 6.5], 7, lambda client, w: 10 * client, start=1)
    assert models[:2] == pytest.approx([0.4, 0.16])
    assert models[6] == pytest.approx(models[5] + 0.6 * weight * (10 - models[5]))
    assert result.rounds["time"].tolist() == [1, 2, 3, 4, 5, 6, 6.5]


def test_fedbuff_divides_by_the_buffer_and_not_by_the_weights():
    """The model stays 10 for three steps. Then come two deltas of 1, fresh and three steps old."""
    calls = iter([0] * 6 + [1])
    strategy = safl.FedBuff(semiasync_deg=2, **AT_ONCE)
    step = lambda client, w: w + (1 if client else next(calls))  # noqa: E731
    models, result = trajectory(strategy, [1, 7.5], 4, step, start=10)
    assert models == [10, 10, 10, 10.75]
    assert result.updates.query("aggregated_round == 4")["staleness"].tolist() == [3, 0]


def test_ca2fl_adds_the_cached_mean_to_the_corrections():
    """The corrections are 1 and 0, then 10 and 0, then none; the cached mean is 0, 1/2, 11/2."""
    strategy = safl.CA2FL(semiasync_deg=2, **AT_ONCE)
    models, _ = trajectory(strategy, [1, 2.9], 3, adds_one_or_ten)
    assert models == [0.5, 0.5 + 0.5 + 10 / 2, 6 + 11 / 2]


@pytest.mark.parametrize(
    ("memory", "expected"),
    [
        ("disabled", [1 / 2, 2 / 2, 12 / 2, 13 / 2]),
        ("gradients", [1 / 2, 2 / 2, 13 / 2, 24 / 2]),
        # Client 0 restarts before each step, so it sends 1, 1 and 1.5. Client 1 sends 10.
        ("models", [1 / 2, 1 / 2, 11 / 2, 11.5 / 2]),
    ],
)
def test_afl_sim_in_each_memory_mode(memory, expected):
    strategy = safl.AFLSim(semiasync_deg=1, memory=memory, **AT_ONCE)
    assert trajectory(strategy, [1, 2.5], 4, adds_one_or_ten)[0] == expected


def test_area_is_the_mean_of_the_latest_models_however_often_each_comes():
    strategy = safl.AREA(semiasync_deg=3, **AT_ONCE)
    models, _ = trajectory(strategy, [0.1, 1, 7], 40, lambda client, w: (3, 6, 12)[client])
    assert models[-1] == pytest.approx(7)


def test_a_synchronous_round_lasts_as_long_as_the_slowest_of_its_sample():
    seconds = [1, 2, 3, 4, 5, 6]
    strategy = safl.AFLSim(semiasync_deg=2, synchronous=True, **AT_ONCE)
    models, result = trajectory(strategy, seconds, 300)
    by_round = result.updates.groupby("sent_round")
    assert (by_round.size() == 2).all()
    assert by_round["duration"].max().tolist() == result.rounds["wait_seconds"].tolist()
    assert result.updates["client"].value_counts().between(70, 130).all()
    assert models[0] == pytest.approx(2 / 6)


def test_fedsa_mixes_by_data_share_restarts_laggards_and_scales_rates():
    scales = []
    app = ClientApp()

    @app.train()
    def train(message, context):
        client = context.node_config["partition-id"]
        scales.append((client, message.content["config"]["learning-rate-scale"]))
        return reply_with(message, model(8), examples=(1, 3, 2)[client])

    strategy = safl.FedSA(semiasync_deg=2, lag_tolerance=1, **AT_ONCE)
    first = strategy.start(grid_of([1, 1, 9], app), model(0), 1)
    assert value(first.arrays) == pytest.approx(8 * (1 + 3) / 6)  # client 2 counts as the mean
    scales.clear()
    result = strategy.start(grid_of([1, 1, 9], app), model(0), 3)
    assert result.updates.query("client == 2")["outcome"].tolist() == ["deprecated", "unfinished"]
    # Counts start at 1: (1, 1, 1), then (2, 2, 1), then (3, 3, 1).
    assert [s for client, s in scales if client == 0] == pytest.approx([1, 5 / 6, 7 / 9])


def test_fedcs_leaves_out_clients_that_expect_to_miss_the_timeout():
    base = safl.Experiment(
        num_clients=4, number_slow=1, timeout=3, num_server_rounds=2, train=False
    )
    fedavg, fedcs = (safl.run(base.replace(name=name)) for name in ("FedAvg", "FedCS"))
    assert fedavg.updates.query("client == 0")["outcome"].tolist() == ["timeout"] * 2
    assert set(fedcs.updates["client"]) == {1, 2, 3}
    assert fedcs.rounds["time"].max() < 3 < fedavg.rounds["time"].max()


def test_local_clients_never_see_the_mean():
    strategy = safl.Local(**AT_ONCE)
    step, examples = (lambda client, w: w * (2, 3)[client]), (lambda client: (3, 1)[client])
    models, _ = trajectory(strategy, [1, 2], 2, step, start=1, examples=examples)
    assert models == [(3 * 2 + 3) / 4, (3 * 4 + 9) / 4]


@pytest.mark.parametrize("name", ["FedAsync", "FedBuff", "CA2FL", "gradients"])
@pytest.mark.parametrize("polling_interval", [0, 5])
def test_a_step_takes_exactly_its_number_with_no_final_wait(name, polling_interval):
    strategy = RULES[name](polling_interval=polling_interval, fraction_evaluate=0)
    _, result = trajectory(strategy, [1, 1, 1, 1, 1, 1000], 9)
    assert set(result.rounds["updates"]) == {strategy.semiasync_deg}
    assert result.rounds["time"].max() < 1000


def test_a_crowd_of_replies_is_pulled_in_parts_and_used_in_order(monkeypatch):
    def play():
        strategy = safl.FedBuff(semiasync_deg=4, polling_interval=5, fraction_evaluate=0)
        return trajectory(strategy, [1 + client / 50 for client in range(30)], 20)

    models, whole = play()
    monkeypatch.setattr("safl.server.inbox._REPLIES_QUEUED", 3)
    same_models, in_parts = play()
    assert same_models == models
    assert in_parts.rounds.equals(whole.rounds)


def test_a_finished_client_is_replaced_at_once():
    strategy = safl.FedBuff(semiasync_deg=7, fraction_train=0.3, **AT_ONCE)
    tasks = trajectory(strategy, np.linspace(1, 2, 10).round(3) * np.pi, 8)[1].updates
    ends = tasks["arrived_at"].fillna(math.inf)
    assert {((tasks["sent_at"] <= t) & (t < ends)).sum() for t in tasks["sent_at"]} == {3}
    assert tasks["client"].nunique() == 10


@each_rule
def test_a_model_that_all_agree_on_stays_and_another_moves_it(make):
    assert trajectory(make(**AT_ONCE), [1, 2, 3, 4, 5], 3, lambda c, w: w, 5)[0] == [5, 5, 5]
    assert trajectory(make(**AT_ONCE), [1, 2, 3, 4, 5], 1, lambda c, w: w + 1, 5)[0][0] > 5


@each_rule
def test_a_reply_with_nan_enters_no_model_or_cache(make):
    step = lambda client, w: math.nan if client == 0 else 2  # noqa: E731
    models, result = trajectory(make(**AT_ONCE), [1, 2, 3, 4, 5], 12, step)
    assert np.isfinite(models).all()
    assert set(result.updates.query("client == 0")["outcome"]) <= {"not_finite", "unfinished"}


@each_rule
def test_it_stops_when_every_client_keeps_failing_at_once(make):
    result = make(**AT_ONCE).start(grid_of([0] * 5, toy_app(lambda c, w: 1 / 0)), model(3), 500)
    assert (result.stop_reason, value(result.arrays)) == ("all_clients_failing", 3)


def test_buffers_are_averaged_and_not_stepped():
    def state(weight, variance, count):
        arrays = {
            "w": np.float32(weight),
            "running_var": np.float32(variance),
            "n": np.int64(count),
        }
        return ArrayRecord({name: Array(np.asarray(each)) for name, each in arrays.items()})

    app = ClientApp()
    app.train()(lambda message, context: reply_with(message, state(2, 0.1, 4)))
    strategy = safl.FedBuff(semiasync_deg=2, server_learning_rate=2, **AT_ONCE)
    arrays = strategy.start(grid_of([1, 1], app), state(1, 1, 3), 1).arrays.to_numpy_ndarrays()
    assert [(each.item(), each.dtype, each.shape) for each in arrays] == [
        (3, np.float32, ()),
        (np.float32(0.1), np.float32, ()),
        (4, np.int64, ()),
    ]


@each_rule
@pytest.mark.parametrize("polling_interval", [0, 3])
def test_a_finished_run_extends_to_exactly_a_longer_one(make, polling_interval, tmp_path):
    def play(rounds, folder=None):
        latency = lambda client, task: 1 + (7 * client + 3 * task) % 5  # noqa: E731
        fleet = safl.Fleet(latency, crash_prob=0.3, offline_prob=0.2, offline_seconds=4)
        grid = safl.VirtualGrid(toy_app(lambda c, w: w / 2 + c, lambda c: c + 1), 6, fleet)
        strategy = make(polling_interval=polling_interval, checkpoint_dir=folder)
        return strategy.start(grid, model(0), rounds)

    longer = play(12)
    for rounds in (3, 4, 8):
        play(rounds, tmp_path)
    extended = play(12, tmp_path)
    assert extended.rounds.equals(longer.rounds)
    assert extended.updates.equals(longer.updates)
    assert value(extended.arrays) == value(longer.arrays)


def test_state_that_no_checkpoint_can_hold_makes_a_run_start_over(tmp_path):
    class Counting(safl.UpdateRule):
        def reset(self):
            self.steps = iter(range(100))

        def change(self, model, updates):
            return model * 0 + next(self.steps)

    for rounds in (3, 5):
        strategy = Counting(semiasync_deg=1, checkpoint_dir=tmp_path, **AT_ONCE)
        result = strategy.start(grid_of([1, 2]), model(0), rounds)
    assert value(result.arrays) == 0 + 1 + 2 + 3 + 4


def test_only_the_versions_in_use_are_kept():
    strategy = safl.FedAsync(**AT_ONCE)
    kept = []
    strategy.on_round = lambda _: kept.append(len(strategy.roster.models))
    trajectory(strategy, [1, 1.3, math.inf], 2000)
    assert 1 < max(kept) <= 4


@pytest.mark.parametrize("name", STRATEGIES)
def test_every_name_trains(name):
    experiment = safl.Experiment(
        name=name,
        dataset_name="mnist-5k",
        model="logistic",
        learning_rate=0.003,
        num_clients=4,
        number_slow=1,
        num_server_rounds=4,
        fraction_evaluate=0,
    )
    assert safl.run(experiment).rounds["accuracy"].iloc[-1] > 0.7


def test_a_weight_that_would_do_nothing_is_refused():
    with pytest.raises(safl.SaflError, match="CA2FL has no staleness weight"):
        safl.run(safl.Experiment(name="CA2FL", staleness_decay="hinge", train=False))
