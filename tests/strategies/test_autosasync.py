"""AutoSaSync: when it ends a round, how it merges, and the rules that it is compared with."""

import math

import numpy as np
import pytest
from flwr.app import ArrayRecord
from flwr.clientapp import ClientApp
from flwr.serverapp.strategy import FedAvgM

import safl
from safl.fleet.speeds import drifting_slow_set
from safl.strategies import levelled
from safl.strategies.fedavgm import SemiAsyncFedAvgM
from safl.strategies.forecast import Forecast
from safl.strategies.levelled import level
from tests.helpers import grid_of, model, reply_with, stored_runs, trajectory

AT_ONCE = {"polling_interval": 0, "fraction_evaluate": 0}
PLAIN = {"server_momentum": 0, "boldness": 0, "settling": math.inf, **AT_ONCE}


def untrained(**settings):
    return safl.run(safl.Experiment(name="AutoSaSync", train=False, **settings))


@pytest.mark.parametrize(("clients", "slow"), [(20, 0), (20, 4), (20, 10), (5, 1), (1000, 200)])
def test_a_round_takes_the_fast_clients_at_their_pace(clients, slow):
    rounds = untrained(num_clients=clients, number_slow=slow, num_server_rounds=16).rounds[4:]
    assert rounds["updates"].median() == pytest.approx(clients - slow, rel=0.1)
    assert rounds["wait_seconds"].median() < 1.5


def test_m_follows_a_slow_set_that_drifts():
    run = untrained(drifting_slow=12, drift_seconds=30, max_seconds=180, num_server_rounds=999)
    found = run.rounds.groupby(run.rounds["time"] // 30)["updates"].median()
    fast = [20 - len(drifting_slow_set(run.experiment, int(spell))) for spell in found.index]
    assert len(set(fast)) > 3
    assert found.to_numpy() == pytest.approx(fast, abs=2.5)  # slow replies join them


def test_a_client_that_falls_silent_costs_less_than_a_task_even_in_the_last_round():
    latency = lambda client, task: math.inf if (client, task) == (0, 3) else 1  # noqa: E731
    grid = safl.VirtualGrid(grid_of([1])._client_app, 5, latency)
    rounds = safl.AutoSaSync(**AT_ONCE).start(grid, model(0), 8).rounds
    assert rounds["updates"].tolist() == [5, 5, 5, 4, 4, 4, 4, 4]
    assert rounds["time"].max() < 9


def test_it_looks_for_replies_only_when_the_others_would():
    times = untrained(number_slow=4, polling_interval=0.25, num_server_rounds=12).rounds["time"]
    assert (times % 0.25 == 0).all()


def test_fraction_train_is_the_share_at_work():
    tasks = untrained(client_rate_std=1, fraction_train=0.25, num_server_rounds=40).updates
    ends = tasks["arrived_at"].fillna(math.inf)
    assert {((tasks["sent_at"] <= t) & (t < ends)).sum() for t in tasks["sent_at"]} == {5}


def test_a_forecast_drops_the_first_task_and_expects_an_overdue_reply_to_take_as_long_again():
    forecast = Forecast()
    forecast.reset()
    for seconds in (20, 1, 4):
        forecast.learn(7, seconds, examples=30)
    seconds, examples = forecast.tasks_of([7, 8])
    assert (seconds, examples.tolist()) == (pytest.approx([2, 2]), [30, 30])
    forecast.errors = []
    chances = forecast.chances(seconds, np.array([1e-9, 2.4]), np.array([0.48, 2]))
    assert (chances[0, 1], chances[1, 0]) == pytest.approx((0.5, 0.45), abs=0.02)


def test_levelling_raises_weak_directions_up_to_a_limit():
    step = np.diag([1, 0.5, 0.01, 0])
    assert np.diag(level(step, 1, 60, limit=9)) == pytest.approx([1, 1, 0.6, 0], abs=1e-5)
    assert level(step, 2, 1, limit=9) == pytest.approx(2 * step, abs=1e-5)
    assert np.diag(level(np.diag([4.0, 3]), 3, 60, limit=0)) == pytest.approx([5 / 2**0.5] * 2)
    assert level(1e200 * step, 1, 1, limit=math.inf) == pytest.approx(1e200 * step, rel=1e-5)


def test_levelling_fades_with_each_tasks_time():
    """Each delta has a strong direction and one that is a thousand times weaker."""
    app = ClientApp()

    @app.train()
    def train(message, context):
        (weights,) = message.content["arrays"].to_numpy_ndarrays()
        return reply_with(message, ArrayRecord([weights + np.diag([1, 1e-3])]))

    strategy = safl.Levelled(semiasync_deg=2, most_boost=8, fading=0.5, **PLAIN)
    result = strategy.start(grid_of([1, 1], app), ArrayRecord([np.full((2, 2), 9.0)]), 5)
    moved = np.diag(result.arrays.to_numpy_ndarrays()[0]) - 9
    assert moved == pytest.approx([5, (8 + 4 + 2 + 1 + 1) * 1e-3], rel=1e-4)


@pytest.mark.parametrize(("name", "value"), [("fading", 1.0), ("most_boost", 50.0)])
def test_another_default_boost_outdates_even_a_short_stored_run(name, value, tmp_path, monkeypatch):
    short = safl.Experiment(name="AutoSaSync", dataset_name="boston", num_server_rounds=2)
    safl.sweep(short, store=tmp_path)
    assert stored_runs([short], tmp_path)
    monkeypatch.setitem(safl.Levelled.__init__.__kwdefaults__, name, value)
    assert not stored_runs([short], tmp_path)


def test_momentum_by_hand():
    """Each delta is 1, so the velocity is 1, 1.5, 1.75, and a step is (1 + velocity / 2) / 2."""
    strategy = safl.Levelled(semiasync_deg=2, boldness=0, **AT_ONCE)
    assert trajectory(strategy, [1, 1], 3)[0] == [0.75, 0.75 + 0.875, 1.625 + 0.9375]


def test_the_model_moves_as_far_in_a_tasks_time_under_any_m():
    seconds = 1 + np.arange(8) / 1000
    for degree in (1, 2, 4, 8):
        strategy = safl.Levelled(semiasync_deg=degree, **PLAIN)
        models, _ = trajectory(strategy, seconds, 80 // degree)
        assert models[-1] - models[-1 - 8 // degree] == pytest.approx(1)


def test_steps_shorten_with_time_only_in_small_rounds():
    def last_step(degree, rounds):
        strategy = safl.Levelled(semiasync_deg=degree, **PLAIN | {"settling": 3})
        models, _ = trajectory(strategy, 1 + np.arange(2) / 10_000, rounds)
        return models[-1] - models[-2]

    assert last_step(2, 100) == 1
    # 180 rounds of half the fleet add up to 45, and 1 + 45 / 3 is 4².
    assert last_step(1, 180) == pytest.approx((1 / 2 + 1 / 2 / 4) / 2, rel=0.01)


def test_a_late_delta_counts_in_full_against_its_own_base():
    step = lambda client, w: w + (1, 1, 1, 12)[client]  # noqa: E731
    models, _ = trajectory(safl.Levelled(semiasync_deg=3, **PLAIN), [1, 1, 1, 3], 3, step)
    assert models == [1, 2, 2 + (3 + 12) / 4]


@pytest.mark.parametrize("closes", [0.05, 0.5, 1])
@pytest.mark.parametrize("fleet", [[1] * 6, [1, 1, 1, 1, 5, 5], [0.3, 0.7, 1, 1.6, 2.2, 3.1]])
def test_it_settles_on_a_convex_problem_with_arrays_of_any_shape(closes, fleet, monkeypatch):
    """A task closes this share of the way to the goal."""
    monkeypatch.setattr(levelled, "_BLOCK_ROWS", 3)
    rng = np.random.default_rng(0)
    goals = [rng.normal(size=shape) for shape in [(), (0,), (5,), (9, 4), (3, 2, 2, 2)]]
    app = ClientApp()

    @app.train()
    def train(message, context):
        arrays = zip(message.content["arrays"].to_numpy_ndarrays(), goals, strict=True)
        return reply_with(
            message, ArrayRecord([np.asarray(x + closes * (g - x)) for x, g in arrays])
        )

    start = ArrayRecord([np.zeros_like(goal) for goal in goals])
    result = safl.AutoSaSync(max_seconds=150, **AT_ONCE).start(grid_of(fleet, app), start, 10_000)
    for found, goal in zip(result.arrays.to_numpy_ndarrays(), goals, strict=True):
        assert found == pytest.approx(goal, abs=0.02)


def test_its_result_does_not_depend_on_the_workers(tiny):
    experiment = tiny.as_recorded().replace(name="AutoSaSync")
    assert safl.run(experiment, workers=1).arrays == safl.run(experiment, workers=2).arrays


def app_with_losses(losses):
    app = ClientApp()

    @app.train()
    def train(message, context):
        loss = losses[message.content["config"]["server-round"] - 1]
        return reply_with(message, model(1), train_loss=loss)

    return app


def test_adasync_doubles_m_when_the_loss_is_a_quarter():
    strategy = safl.AdaSync(semiasync_deg=1, **AT_ONCE)
    grid = grid_of([1, 9.1, 9.2], app_with_losses([4, 4, 1, 1]))
    assert strategy.start(grid, model(0), 4).rounds["updates"].tolist() == [1, 1, 1, 2]
    with pytest.raises(safl.SaflError, match="needs a metric named train_loss"):
        strategy.start(grid_of([1, 2]), model(0), 2)


def test_backup_workers_drop_the_slow_client_until_the_loss_rises():
    grid = grid_of([1, 1.1, 1.2, 9], app_with_losses([4, 3, 3.1, 2]))
    rounds = safl.BackupWorkers(**AT_ONCE).start(grid, model(0), 4).rounds
    assert rounds["updates"].tolist() == [4, 3, 3, 4]


def test_fedavgm_by_name_is_the_wrapped_stock_strategy():
    rates = {"server_learning_rate": 0.5, "server_momentum": 0.6, "fraction_train": 0.8}
    named = SemiAsyncFedAvgM(semiasync_deg=2, **rates)
    wrapped = safl.SemiAsync(FedAvgM(**rates), semiasync_deg=2)
    assert trajectory(named, [1, 2, 3, 4, 5], 6)[0] == trajectory(wrapped, [1, 2, 3, 4, 5], 6)[0]


@pytest.mark.parametrize(
    "bad",
    [
        {"semiasync_deg": 8},
        {"server_momentum": 1},
        {"most_boost": 0},
        {"fading": 2},
        {"least_rate": 0},
    ],
)
def test_a_bad_keyword_is_named(bad):
    with pytest.raises(safl.SaflError, match=next(iter(bad))):
        safl.AutoSaSync(**bad)
