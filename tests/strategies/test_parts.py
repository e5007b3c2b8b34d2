"""A dispatch, a trigger and a merge combine freely."""

import itertools

import pytest
from flwr.clientapp import ClientApp
from flwr.serverapp.strategy import FedAvgM

import safl
from safl import parts
from tests.helpers import grid_of, model, reply_with, trajectory, value

SECONDS = [1, 1.5, 4, 7]
DISPATCHES = [parts.EachRound, parts.TopUp, parts.AtOnce, parts.WithinTimeout]
TRIGGERS = {
    "at least": lambda: parts.AtLeast(2),
    "exactly": lambda: parts.Exactly(2),
    "all": parts.All,
    "by loss": lambda: parts.ByLoss(2),
    "by forecast": parts.ByForecast,
    "by throughput": parts.ByThroughput,
}
MERGES = {
    "mean": lambda d, t, **options: safl.Strategy(d, t, parts.Mean(), **options),
    "formula": lambda d, t, **options: safl.FedBuff(dispatch=d, trigger=t, **options),
    "levelled": lambda d, t, **options: safl.Levelled(dispatch=d, trigger=t, **options),
    "flower": lambda d, t, fraction_evaluate, **options: safl.SemiAsync(
        FedAvgM(fraction_evaluate=fraction_evaluate), dispatch=d, trigger=t, **options
    ),
}


def toward_ten():
    """The loss falls to a quarter after round 1."""
    app = ClientApp()

    @app.train()
    def train(message, context):
        loss = 4.0 if message.content["config"]["server-round"] == 1 else 1.0
        return reply_with(message, model(value(message.content["arrays"]) / 2 + 5), train_loss=loss)

    return app


def play(strategy, rounds):
    return strategy.start(grid_of(SECONDS, toward_ten()), model(1), rounds)


@pytest.mark.parametrize(
    ("dispatch", "trigger", "merge"),
    [c for c in itertools.product(DISPATCHES, TRIGGERS, MERGES) if c[:2] != (parts.AtOnce, "all")],
)
def test_every_combination_learns_and_resumes_exactly(dispatch, trigger, merge, tmp_path):
    def make(**options):
        return MERGES[merge](dispatch(), TRIGGERS[trigger](), fraction_evaluate=0, **options)

    whole = play(make(), 24)
    assert len(whole.rounds) == 24 and abs(value(whole.arrays) - 10) < 4
    play(make(checkpoint_dir=tmp_path), 4)
    resumed = play(make(checkpoint_dir=tmp_path), 24)
    assert resumed.arrays == whole.arrays and resumed.updates.equals(whole.updates)


def test_fedsasync_is_its_three_parts():
    trigger = parts.AtLeast(2, last_waits=True)
    joined = safl.Strategy(parts.EachRound(), trigger, parts.Mean())
    alike = safl.FedSaSync(semiasync_deg=2)
    assert trajectory(joined, SECONDS, 6)[0] == trajectory(alike, SECONDS, 6)[0]


def test_adasyncs_m_with_a_plain_mean():
    strategy = safl.Strategy(parts.TopUp(), parts.ByLoss(1), parts.Mean(), fraction_evaluate=0)
    result = strategy.start(grid_of([1, 20, 30], toward_ten()), model(0), 3)
    assert result.rounds["updates"].tolist() == [1, 1, 2]  # M doubles with a quarter of the loss
    assert value(result.arrays) == (8.75 + 5) / 2


class AdaMean(safl.Strategy):
    def __init__(self, *, semiasync_deg, **options):
        super().__init__(parts.TopUp(), parts.ByLoss(semiasync_deg), parts.Mean(), **options)


class AllMean(safl.Strategy):
    def __init__(self, **options):
        super().__init__(parts.EachRound(), parts.All(), parts.Mean(), **options)


def test_an_experiment_takes_a_class_of_parts(tmp_path):
    base = safl.Experiment(dataset_name="boston", num_clients=4, num_server_rounds=3)
    ada, everyone = safl.sweep(base, name=[AdaMean, AllMean], semiasync_deg=[1], store=tmp_path)
    assert ada.rounds["updates"].iloc[0] < 4
    assert everyone.rounds["loss"].equals(safl.run(base.replace(name="FedAvg")).rounds["loss"])
    with pytest.raises(safl.SaflError, match="AllMean has no such setting"):
        safl.run(base.replace(name=AllMean, semiasync_deg=2))


def test_a_hook_that_no_part_would_call_is_refused():
    class Impatient(safl.FedSaSync):
        def has_enough(self, nodes, is_last):
            return True

    with pytest.raises(safl.SaflError, match="own has_enough would never be called"):
        Impatient(semiasync_deg=2)


@pytest.mark.parametrize("kind", [safl.AutoSaSync, safl.BackupWorkers, safl.SAFA])
def test_a_strategy_that_is_named_for_its_trigger_takes_no_other(kind):
    with pytest.raises(safl.SaflError, match="Leave out trigger"):
        kind(trigger=parts.All())


def test_no_round_goes_on_for_ever():
    with pytest.raises(safl.SaflError, match="never all done"):
        safl.Strategy(parts.AtOnce(), parts.All(), parts.Mean())
    trigger = parts.AtLeast(2, last_waits=True)
    result = play(safl.Strategy(parts.AtOnce(), trigger, parts.Mean(), fraction_evaluate=0), 2)
    assert set(result.updates["outcome"]) == {"aggregated"}


def test_parts_in_the_wrong_order_are_refused():
    with pytest.raises(safl.SaflError, match=r"dispatch must be a safl\.parts\.Dispatch"):
        safl.Strategy(parts.Mean(), parts.All(), parts.EachRound())
