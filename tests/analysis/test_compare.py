import math
from dataclasses import replace

import pandas as pd
import pytest

import safl
from safl import Runs, SaflError
from safl.analysis.labels import brief
from safl.analysis.metrics import over_seeds

BASE = safl.Experiment(train=False, num_clients=2, semiasync_deg=2, num_server_rounds=3)
NAN = math.nan


def made_up(seconds, run_id=1, accuracy=(0.5, 0.9, 0.8), loss=(2, 1, 1), **settings):
    """Its three rounds end at a half, one and two times `seconds`. Two clients work throughout."""
    run = safl.run(BASE.replace(run_id=run_id, **settings))
    run.rounds = run.rounds.assign(
        time=[seconds / 2, seconds, 2 * seconds], accuracy=accuracy, loss=list(map(float, loss))
    ).assign(evaluated_clients=2)
    starts = run.updates["sent_round"].map({1: 0, 2: seconds / 2, 3: seconds})
    ends = run.updates["sent_round"].map({1: seconds / 2, 2: seconds, 3: 2 * seconds})
    run.updates = run.updates.assign(sent_at=starts, arrived_at=ends, duration=ends - starts)
    return run


def clipped(inputs, rng):
    return inputs


@pytest.fixture(scope="module")
def runs():
    slow = [made_up(seconds, seed, name="FedAvg") for seed, seconds in [(1, 10.0), (2, 40.0)]]
    return Runs([*slow, made_up(10.0, 2), made_up(5.0, 1)])


def test_speed_ups_are_paired_by_seed(runs):
    table = runs.compare(target=0.9)
    assert list(table.index) == ["FedAvg", "FedSaSync"]
    assert table["seconds"].tolist() == pytest.approx([20, 50**0.5])
    assert table["client_seconds"].tolist() == pytest.approx([40, 2 * 50**0.5])
    assert table["models_sent"].tolist() == pytest.approx([8, 8])
    # The speed-ups are 2 and 4, and t is 12.706 for two seeds.
    found = table.loc["FedSaSync", ["speedup_low", "speedup", "speedup_high"]].tolist()
    assert found == pytest.approx([2 ** (1.5 + t / 2) for t in (-12.7062, 0, 12.7062)], rel=1e-4)
    assert runs.compare(0.9, baseline="FedSaSync")["speedup"].tolist() == pytest.approx(
        [8**-0.5, 1]
    )
    assert "over FedAvg" in table.caption and "virtual clock; 2 seeds" in table.caption


def test_misses_are_counted_and_marked(runs):
    table = Runs([*runs, made_up(1.0, 3, accuracy=(0.1, 0.1, 0.2), loss=(2, 3, 9))]).compare(0.9)
    row = table.loc["FedSaSync"]
    assert row[["seeds", "pairs", "misses", "diverged"]].tolist() == [3, 2, 1, 1]
    assert row["final_accuracy"] == pytest.approx(0.6)
    assert "7.07†" in repr(table) and "†" in table.caption
    never = runs.compare(0.95)
    assert never["misses"].tolist() == [2, 2] and never["speedup"].isna().all()


def test_a_run_listed_twice_is_one_seed_and_has_no_interval(runs):
    twice = runs[:1] + runs[:1]
    table = twice.compare(0.9)
    assert table["seeds"].tolist() == [1] and table.filter(regex="_low|_high").isna().all(axis=None)
    assert "[" not in repr(table) and twice.plot().numbers["low"].isna().all()


def test_a_loss_can_be_the_target(runs):
    assert runs.compare(1.5, metric="loss")["seconds"].iloc[0] == pytest.approx(20)
    assert Runs([made_up(1.0, accuracy=NAN)]).compare()["final_loss"].tolist() == [1]


def test_speed_ups_stay_within_a_scenario(runs):
    other = [made_up(30.0, number_slow=1), made_up(90.0, number_slow=1, name="FedAvg")]
    table = (runs + other).compare(0.9)
    assert table.loc["number-slow = 1", "speedup"].to_dict() == pytest.approx(
        {"FedAvg": 1, "FedSaSync": 3}
    )
    together = (runs + other).compare(0.9, by=[])
    assert together.loc["FedSaSync, number-slow = 1", "speedup"] == pytest.approx(1 / 3)
    assert len((runs + other).plot().figure.axes) == 2


def test_labels_name_only_what_tells_contenders_apart():
    plain = made_up(1.0)
    changes = [{"learning_rate": 0.5}, {"name": "FedBuff", "learning_rate": 0.2}]
    changes += [{"transform": clipped, "learning_rate": 0.3}, {"learning_rate": 0.1}]
    runs = Runs(replace(plain, experiment=BASE.replace(**each)) for each in changes)
    labels = ["FedSaSync, lr = 0.5", "FedBuff", "FedSaSync, clipped", "FedSaSync, lr = 0.1"]
    assert list(runs.compare().index) == labels


def test_an_app_may_keep_its_own_strategy():
    run = made_up(1.0)
    own = replace(run, experiment=run.experiment.model_copy(update={"name": None}))
    assert list(Runs([own, run]).compare(0.9).index) == ["the app's own", "FedSaSync"]
    assert Runs([own]).summary()["strategy"].tolist() == ["the app's own"]


def test_a_curve_ends_where_a_seed_diverges():
    plot = Runs([made_up(2.0, 1, loss=(2, 2000, NAN)), made_up(2.0, 2)]).plot("loss")
    assert plot.numbers["loss"].tolist() == [2, 1000.5]
    assert plot.figure.axes[0].get_yscale() == "log"


def test_a_digest_shows_only_as_a_number_where_labels_are_alike():
    fleets = pd.Series(["phones@1a", "mine@2b", "mine@3c"], name="fleet")
    assert [brief(each, fleets) for each in fleets] == ["phones", "mine no. 2", "mine no. 3"]


def test_latex_keeps_text_as_text(runs):
    latex = runs.compare(0.9, names={"FedSaSync": "top_5% & $x^2$"}).to_latex(label="tab:a_b")
    assert r"top\_5\% \& \$x\textasciicircum{}2\$ & " in latex
    assert r"90\% accuracy" in latex and r"\label{tab:a_b}" in latex
    assert r"2.83\\\scriptsize {[}0.03, 231.22{]}" in latex


def test_a_reshaped_table_still_shows(runs):
    table = Runs([*runs, made_up(30.0, number_slow=1)]).compare(0.9)
    for shaped in (table.T, table.unstack(), table.reset_index(), table[["speedup"]]):
        assert "2.83" in repr(shaped) and "2.83" in shaped._repr_html_()


def test_a_curve_is_the_mean_of_all_seeds(runs, tmp_path):
    plot = runs.plot(target=0.9, names=["theirs", "ours"])
    ours = plot.numbers.query("contender == 'ours'")
    assert ours["time"].tolist() == [5, 10, 20]
    assert ours["accuracy"].tolist() == pytest.approx([0.7, 0.85, 0.8])
    assert ours["high"].iloc[1] == pytest.approx(0.85 + 12.7062 * 0.05, rel=1e-4)
    assert runs.plot("loss", x="round").numbers["loss"].tolist() == [2, 1, 1] * 2
    plot.savefig(tmp_path / "curves.pdf")
    assert (tmp_path / "curves.pdf").read_bytes()[:4] == b"%PDF"
    assert plot._repr_png_()[1:4] == b"PNG"


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda runs: runs.compare(90), "up to 1"),
        (lambda runs: runs.compare([0.9]), "one number"),
        (lambda runs: runs.compare(0.9, baseline="FedAvgg"), "FedAvg"),
        (lambda runs: runs.compare(by="flet"), "fleet"),
        (lambda runs: runs.compare(names=["one"]), "a name for each"),
        (lambda runs: runs.compare(names=["one", "one"]), "one name"),
        (lambda runs: runs[:0].compare(), "no runs"),
        (lambda runs: runs.plot("acuracy"), "accuracy"),
        (lambda runs: runs.plot(x="rounds"), "round"),
        (lambda runs: runs.plot("polls"), "measured no polls"),
    ],
)
def test_bad_input_gets_its_cause(runs, call, cause):
    with pytest.raises(SaflError, match=cause):
        call(runs)


@pytest.mark.parametrize(
    ("loss", "diverged"),
    [
        ((2, 9, 3.9), False),
        ((2, 1, 4.1), True),
        ((2, 1, NAN), True),
        ((2, math.inf, 1), True),
        ((NAN, NAN, NAN), False),
    ],
)
def test_a_summary_says_whether_the_loss_diverged(loss, diverged):
    summary = Runs([made_up(1.0, loss=loss)]).summary()
    assert summary["diverged"].tolist() == [diverged]
    assert over_seeds(summary)["diverged"].tolist() == [float(diverged)]


def test_a_reply_that_is_not_finite_is_a_divergence():
    run = made_up(1.0)
    run.updates.loc[0, "outcome"] = "not_finite"
    assert Runs([run]).summary()["diverged"].tolist() == [True]
