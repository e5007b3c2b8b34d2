import shutil

import pytest

import safl
from paper import safa, verify
from safl.cli import main
from safl.files import resource
from safl.store import outcome_file

WHOLE = safl.Experiment(
    dataset_name="mnist-5k", model="logistic", num_clients=10, num_server_rounds=3
)
OUTCOME = safa.protocol(safa.task(1, crash_prob=0.3, num_server_rounds=5), "SAFA", 0.5)
OUTCOME = OUTCOME.replace(lag_tolerance=2)
DISAGREES = "The retrained run does not agree with the stored one."


@pytest.fixture(scope="module")
def honest(tmp_path_factory):
    """A store with one whole run and one outcome."""
    safl.sweep(WHOLE, store=(folder := tmp_path_factory.mktemp("honest")))
    safl.outcomes(OUTCOME, keep=safa.ON_THE_LOOP, store=folder)
    return folder


@pytest.fixture
def store(honest, tmp_path):
    return safl.Store(shutil.copytree(honest, tmp_path / "store"))


@pytest.fixture
def verdict(store, capsys):
    """The exit code and the last line said. Every refusal has the code 2, so the line must tell."""

    def call(*words, folder=store.root):
        code = main(["verify", *words, "--store", str(folder)])
        call.said = "".join(capsys.readouterr())
        return code, call.said.splitlines()[-1].removeprefix("safl: ").removeprefix("error: ")

    return call


def test_draws_reach_every_study_and_an_honest_store_agrees(verdict):
    said = ""
    for draw in range(1, 7):
        assert verdict("--draw", str(draw)) == (0, "They agree.")
        said += verdict.said
    assert "of preprint." in said and "of safa_lag." in said


def test_the_authors_accounting_is_retrained_as_such(verdict, store):
    safl.outcomes(OUTCOME.replace(lag_tolerance=5), keep=safa.AS_THE_AUTHORS, store=store)
    assert verdict("safa_training") == (0, "They agree.")


@pytest.mark.parametrize(("column", "factor"), [("accuracy", 1.1), ("loss", 0.7), ("time", 0.999)])
def test_a_flattered_run_is_caught(store, verdict, column, factor):
    run = safl.Run.load(folder := store.folder(WHOLE))
    run.rounds[column] *= factor
    run.save(folder)
    assert verdict("preprint") == (2, DISAGREES)
    assert ("Times and counts: different." in verdict.said) == (column == "time")


@pytest.mark.parametrize(
    ("key", "forge"),
    [
        ("losses", lambda losses: losses[:-1]),
        ("losses", lambda losses: [0.0] * len(losses)),
        ("best_accuracy", lambda accuracy: accuracy + 0.04),
        ("best_loss", lambda loss: 0.8 * loss),
        ("futility", lambda share: share - 0.001),
    ],
)
def test_a_flattered_outcome_is_caught(store, verdict, key, forge):
    place = safa.ON_THE_LOOP.place(OUTCOME)
    outcome = outcome_file.read(store.root / place.file)[place.key]
    store.save_outcome(place, outcome._replace(kept=outcome.kept | {key: forge(outcome.kept[key])}))
    assert verdict("SAFA-lag") == (2, DISAGREES)
    assert ("Times and counts: different." in verdict.said) == (key == "futility")


def test_an_empty_store_an_absent_study_and_a_misspelt_one_are_named(store, verdict):
    for code, line in (verdict(folder=store.root / "empty"), verdict("scale")):
        assert code == 2 and "has no such run" in line
    code, line = verdict("preprnt")
    assert code == 2 and "Did you mean 'preprint'" in line


def test_a_store_within_the_store_is_left_out(store, verdict):
    (inner := store.root / "exact").mkdir()
    shutil.move(store.folder(WHOLE), inner)
    assert "has no such run" in verdict("preprint")[1]


@pytest.mark.parametrize(
    ("study", "setting", "values"),
    [
        ("preprint", "polling_interval", [3]),
        ("non_iid", "name", ["FedSaSync", "FedAvg"]),
        ("fedprox", "num_server_rounds", [25]),
        ("scale", "local_epochs", [3]),
        ("heterogeneity", "model", ["logistic"]),
        ("leaderboard", "dataset_name", ["mnist-5k"]),
        ("headline", "dataset_name", ["uoft-cs/cifar10"]),
        ("safa_training", "lag_tolerance", [None, 5]),
        ("safa_lag", "dataset_name", ["boston"]),
    ],
)
def test_each_study_has_a_run_in_the_committed_store(study, setting, values):
    _, experiment = verify.choose(resource("data/runs/paper"), [study], draw=1)
    assert getattr(experiment, setting) in values
