import pytest

import safl
from safl import SaflError
from safl.experiments.unused import refuse_unused

BASE = safl.Experiment(
    dataset_name="boston",
    num_clients=4,
    number_slow=1,
    semiasync_deg=3,
    num_server_rounds=4,
    fraction_evaluate=0,
    run_id=7,
)
QUICK = {"store": None, "workers": 1, "seeds": 1}


def test_the_best_is_chosen_on_other_seeds_and_stored(tmp_path, capsys):
    search = {"learning_rate": [1e-5, 0.01, 1e6], "workers": 1}
    best = safl.tune(BASE, store=tmp_path, **search)
    assert best == BASE.replace(learning_rate=0.01)
    assert "learning_rate=0.01 is the best of 3 tried." in capsys.readouterr().out
    seeds = {safl.Run.load(path.parent).experiment.run_id for path in tmp_path.glob("*/run.json")}
    assert seeds == {1_000_000, 1_000_001}
    tried = safl.trials(BASE, store=safl.Store(tmp_path, may_train=lambda _: False), **search)
    assert tried["diverged"].tolist() == [0, 0, 2]
    assert tried["on_edge"].tolist() == [[], ["learning_rate"], ["learning_rate"]]


def test_with_a_target_the_soonest_wins_and_a_miss_loses():
    axes = {"learning_rate": [1e-7, 0.01], "semiasync_deg": [4, 3]}
    tried = safl.trials(BASE, target=0.07, metric="loss", **axes, **QUICK)
    assert tried["settings"][0] == {"learning_rate": 0.01, "semiasync_deg": 3}
    assert tried["misses"].tolist() == [0, 0, 1, 1]


def test_contenders_share_a_budget_and_waste_none_of_it():
    contenders = [BASE.replace(name="FedAvg"), (BASE.replace(name="FedBuff"), {"batch_size": [8]})]
    axes = {"learning_rate": [0.001, 0.003, 0.01], "semiasync_deg": [1, 2, 3]}
    tried = safl.trials(contenders, server_learning_rate=[0.5, 1], **axes, **QUICK)
    fedavg, fedbuff = (rows["settings"].tolist() for _, rows in tried.groupby("contender"))
    assert [list(point) for point in fedavg] == [["learning_rate"]] * 3
    assert len(fedbuff) == 3 and {point["batch_size"] for point in fedbuff} == {8}
    assert all(sorted(point[name] for point in fedbuff) == axes[name] for name in axes)
    for experiment in tried["experiment"]:
        refuse_unused([experiment])


def test_an_option_is_searched_for_those_that_take_it():
    contenders = [BASE, BASE.replace(name="FedAvgM")]
    options = {"server_momentum": [0.0, 0.5]}
    plain, momentum = safl.tune(contenders, strategy_options=options, **QUICK)
    assert plain == BASE and momentum.strategy_options["server_momentum"] in (0, 0.5)


def test_nothing_is_chosen_if_every_run_diverges():
    with pytest.raises(SaflError, match="Every run of FedSaSync diverged"):
        safl.tune(BASE, learning_rate=[1e6, 1e7], **QUICK)


@pytest.mark.parametrize(
    ("base", "search", "cause"),
    [
        (BASE, {}, "values to try"),
        (BASE, {"learning_rate": 0.1}, "a list of values"),
        (BASE, {"learning_rat": [0.1]}, "learning-rate"),
        (BASE, {"learning_rate": [0.1, -1]}, "cannot be -1"),
        (BASE, {"learning_rate": [0.1], "target": 90}, "up to 1"),
        (BASE, {"learning_rate": [0.1], "budget": 0}, "budget"),
        (BASE, {"learning_rate": [0.1], "metric": "f1"}, "metric"),
        (BASE, {"run_id": [1, 2]}, "run ids of its own"),
        (BASE, {"dirichlet_alpha": [0.1, 1]}, "would do nothing"),
        (BASE, {"strategy_options": {"beta": [1, 2]}}, "No contender takes 'beta'"),
        (BASE.replace(train=False), {"learning_rate": [0.1]}, "nothing to tune"),
        (BASE.replace(run_id=1_000_000), {"learning_rate": [0.1]}, "kept for tuning"),
        (["FedAvg"], {"learning_rate": [0.1]}, "takes an Experiment"),
    ],
)
def test_bad_input_stops_before_training(base, search, cause, tmp_path):
    store = safl.Store(tmp_path, may_train=lambda missing: pytest.fail("It began to train."))
    with pytest.raises(SaflError, match=cause):
        safl.tune(base, store=store, **search)
