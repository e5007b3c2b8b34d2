"""A setting means what it says, or is refused."""

import pytest

import safl
from safl.cli import main
from safl.experiments.assembly import strategy_parameters
from safl.experiments.settings_input import experiment_from
from safl.strategies.catalog import STRATEGIES, built_in

BASE = safl.Experiment(
    dataset_name="boston",
    num_clients=6,
    number_slow=2,
    slow_sleep_seconds=2,
    num_server_rounds=6,
    fraction_evaluate=0,
)
TIMED = safl.Experiment(dataset_name="mnist-5k", train=False, num_clients=4, num_server_rounds=3)
CHANGES = {
    "server_learning_rate": 0.1,
    "semiasync_deg": 2,
    "memory": "models",
    "synchronous": True,
    "staleness_decay": [1, 0.1],
    "max_staleness": 0,
    "proximal_mu": 1.0,
    "fraction_train": 0.5,
}


def outcome(experiment):
    run = safl.run(experiment, workers=1)
    return run.schedule_digest(), run.arrays


@pytest.mark.parametrize("name", STRATEGIES)
def test_each_setting_of_a_strategy_changes_the_run_or_is_refused(name):
    base, ignored = BASE.replace(name=name), set()
    base = base.replace(fraction_train=0.3) if name == "SAFA" else base  # or no reply is late
    plain = outcome(base)
    for setting, value in CHANGES.items():
        try:
            ignored |= {setting} if outcome(base.replace(**{setting: value})) == plain else set()
        except safl.SaflError as error:
            assert f"{setting.replace('_', '-')} would do nothing, as " in str(error)
    assert ignored == ({"semiasync_deg"} if name == "FedAvg" else set())  # the authors pass it


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"dirichlet_alpha": 0.05}, "data-distribution is iid"),
        ({"model_megabytes": 500}, "no link-mbps"),
        ({"silent_crashes": True}, "no crash-prob"),
        ({"offline_seconds": 5}, "no offline-prob"),
        ({"drift_seconds": 5}, "no drift-std"),
        ({"slow_sleep_seconds": 50}, "no number-slow"),
        ({"client_rate_std": 1, "fast_compute_seconds": 9}, "client-rate-std gives the speeds"),
        ({"local_steps": 5, "local_epochs": 3}, "local-steps replaces epochs"),
        ({"node_poll_seconds": 3, "runtime": "supernodes"}, "real nodes"),
        ({"evaluate_every": 2, "strategy_options": {"evaluate_every": 3}}, "overrules it"),
        ({"number_slow": 1, "slow_sleep_seconds": 4000}, "default timeout of 3,600 s would drop"),
    ],
)
@pytest.mark.parametrize("call", [safl.run, safl.sweep, safl.estimate])
def test_a_setting_without_its_partner_is_refused(settings, reason, call, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(safl.SaflError, match=reason):
        call(TIMED.replace(**settings))


def test_in_a_sweep_one_run_that_uses_it_is_enough_and_each_can_be_repeated(tmp_path):
    base = TIMED.replace(server_learning_rate=0.5, staleness_decay="hinge")
    unused, _ = safl.sweep(base, name=["SAFA", "FedBuff"], store=tmp_path / "store")
    assert safl.run(unused.experiment).rounds.equals(unused.rounds)
    (config,) = tmp_path.glob("store/*safa*/config.json")
    assert main(["run", str(config), "--out", str(tmp_path / "again")]) == 0
    with pytest.raises(safl.SaflError, match="memory would do nothing"):
        safl.run(experiment_from([str(config), "memory=models"]))
    with pytest.raises(safl.SaflError, match="server-learning-rate would do nothing"):
        safl.sweep(base, name=["FedSaSync", "FedCS"], store=None)


@pytest.mark.parametrize(
    ("kind", "keywords"),
    [
        (safl.FedAsync, {"semiasync_deg": 5}),
        (safl.SAFA, {"semiasync_deg": 5}),
        (safl.FedCS, {"semiasync_deg": 5}),
        (safl.Local, {"max_staleness": 1}),
        (safl.AREA, {"semiasync_deg": 2, "memory": "gradients"}),
    ],
)
def test_a_class_refuses_it_too(kind, keywords):
    with pytest.raises(safl.SaflError, match=f"Leave out {list(keywords)[-1]}"):
        kind(**keywords)


@pytest.mark.parametrize("name", STRATEGIES)
def test_an_empty_subclass_is_its_parent(name):
    parent, child = (BASE.replace(name=n) for n in (name, type("Mine", (built_in(name),), {})))
    assert child.settings() | {"name": name} == parent.settings()
    assert (child.degree, strategy_parameters(child)) == (
        parent.degree,
        strategy_parameters(parent),
    )
    assert outcome(child) == outcome(parent)


def test_a_class_declares_its_defaults_as_keywords():
    class Mine(safl.FedBuff):
        def __init__(self, *, staleness_decay="hinge", semiasync_deg=2, beta=0.5, **keywords):
            super().__init__(
                staleness_decay=staleness_decay, semiasync_deg=semiasync_deg, **keywords
            )

    mine = TIMED.replace(name=Mine, num_clients=10)
    assert (mine.staleness_decay, mine.degree) == ("hinge", 2)
    assert mine.replace(name="FedBuff").staleness_decay == "polynomial"
    assert mine.replace(staleness_decay="constant").staleness_decay == "constant"
    assert safl.run(mine).provenance["parameters"].items() >= {
        ("beta", 0.5),
        ("server_learning_rate", 1),
    }
    assert TIMED.replace(name="FedProxSaSync").proximal_mu == 0.1


def test_a_rule_without_a_change_is_refused_before_any_run():
    with pytest.raises(safl.SaflError, match=r"must define change\("):
        safl.sweep(BASE, name=["FedAvg", type("Mine", (safl.UpdateRule,), {})], store=None)


@pytest.mark.parametrize("name", ["FedAsync", "FedBuff", "FedSaSync", "SAFA"])
def test_max_seconds_alone_runs_until_then(name):
    run = safl.run(safl.Experiment(train=False, num_clients=4, name=name, max_seconds=100))
    assert run.stop_reason == "max_seconds" and 98 < run.rounds["time"].max() <= 100


@pytest.mark.parametrize(
    "fleet", [{"number_slow": 1}, {"client_rate_std": 1}, {"batches_per_second": [1, 2, 3, 4]}]
)
def test_time_follows_the_work(fleet):
    def seconds(**work):
        return safl.run(TIMED.replace(polling_interval=0, **fleet, **work)).rounds["time"].max()

    assert seconds(local_steps=500) == pytest.approx(100 * seconds(local_steps=5), rel=1e-3)
    assert seconds(local_epochs=3) == pytest.approx(3 * seconds(), rel=1e-3)
    if "client_rate_std" not in fleet:  # 25 batches of 32 are a client's 800 rows
        assert seconds(local_steps=25) == pytest.approx(seconds())


def test_numbers_are_read_as_people_mean_them():
    read = experiment_from(
        ["num-clients=010", "name=FedAvgM", "strategy-options={a: 5e-1, b: 1_000}"]
    )
    assert (read.num_clients, read.strategy_options) == (10, {"a": 0.5, "b": 1000})
    with pytest.raises(safl.SaflError, match="max-seconds cannot be '1:30'"):
        experiment_from(["max-seconds=1:30"])
