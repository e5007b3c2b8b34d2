"""The base that notebooks share, and `safl reproduce`."""

import json
import os
import subprocess
import sys
from urllib.parse import unquote

import nbformat
import pandas as pd
import papermill
import pytest

import safl
from paper import reproduce
from paper.claims import Evidence, NotTested, claim
from paper.notebook import Notebook
from paper.options import Options
from paper.results_folder import ResultsFolder
from paper.text import as_csv, as_markdown
from safl.cli import main
from safl.files import resource
from tests.nbval_numbers import differences

TABLE = pd.DataFrame({"seconds": [1.5, 2]})


@pytest.fixture
def shown(tmp_path, monkeypatch):
    """What notebooks display, in a reader's session whose files go to `tmp_path`."""
    monkeypatch.setattr("paper.options.workspace", lambda: tmp_path)
    monkeypatch.setattr("paper.results_folder.workspace", lambda: tmp_path)
    outputs = []
    monkeypatch.setattr("paper.notebook.display", lambda data, **_: outputs.append(data))
    return outputs


@claim("2b", "It is quick.", published="30 s", shown_in="times")
def quick_enough(means):
    """It takes
    under 33 s."""
    if (seconds := means["seconds"]).isna().all():
        raise NotTested("It has no time.")
    return seconds.max() < 33, f"{seconds.max():g} s", {"seconds": seconds}


def evidence_of(*seconds):
    table = pd.DataFrame({"seconds": seconds}, dtype=float)
    return Evidence(table.agg(["mean"]), [table.loc[[seed]] for seed in table.index], "some seeds")


def test_a_parameter_follows_the_profile_and_may_be_one_value_or_many():
    notebook = Notebook("mine", "quick")
    assert notebook.values(degrees={"paper": [8], "quick": [4, 2, 4]}) == [4, 2]
    assert notebook.values(degrees=3) == notebook.values(degrees="range(3, 4)") == [3]
    assert notebook.run_ids({"paper": 5, "quick": 2}) == range(1, 3)
    assert notebook.changes({"Local-Epochs": 2}) == {"local_epochs": 2}


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda notebook: notebook.run_ids(0), "seeds is how many"),
        (lambda notebook: notebook.run_ids([1, 2]), "seeds is how many"),
        (lambda notebook: notebook.values(degrees=[]), "degrees needs from 1"),
        (lambda notebook: notebook.values(degrees=range(10**12)), "degrees needs from 1"),
        (lambda notebook: notebook.changes("x"), "settings must be like"),
        (lambda notebook: notebook.changes({"name": "FedAvg"}, ["name"]), "sets name itself"),
        (lambda notebook: Notebook("mine", "quik"), "Did you mean 'quick'"),
        (lambda notebook: Notebook("mine", "quick", "no"), "True or False"),
    ],
)
def test_a_bad_parameter_is_refused(mistake, message):
    with pytest.raises(safl.SaflError, match=message):
        mistake(Notebook("mine", "quick"))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"num_server_rounds": 1}, "a download of uoft-cs/cifar10, so set train_missing = True"),
        ({"train": False, "runtime": "ray", "fast_compute_seconds": 200}, r"about \d.\d hours"),
    ],
)
def test_nothing_long_or_downloaded_starts_unasked(settings, message, shown, tmp_path, monkeypatch):
    monkeypatch.setenv("SAFL_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr("safl.runs.training.play_all", None)  # whatever happens, nothing runs
    with pytest.raises(safl.SaflError, match=message):
        safl.sweep(safl.Experiment(**settings), store=Notebook("mine", "paper").store)


def test_a_readers_results_go_to_drafts_and_are_linked(shown, tmp_path, monkeypatch):
    (tmp_path / "notebooks").mkdir()
    monkeypatch.chdir(tmp_path / "notebooks")
    Notebook("my copy", "paper").table("times", TABLE, TABLE.head(1), "no data")
    assert [path.name for path in (tmp_path / "figures").iterdir()] == ["drafts"]
    link = shown[0]["text/markdown"].partition("[Full table](")[2].removesuffix(")")
    assert link == "../figures/drafts/my%20copy_times.csv"
    assert pd.read_csv(unquote(link)).equals(TABLE)


def test_an_interval_is_over_the_seeds_that_can_test_the_claim():
    found = quick_enough.verdict(evidence_of(30, 32, 34, None), "mine")
    assert (found["verdict"], found["rule"]) == ("holds", "It takes under 33 s.")
    assert found["seeds"] == "seconds 32.0 [27.0, 37.0]. True on 2 of 3 seeds."  # 4.303 × 2 / √3
    found = quick_enough.verdict(evidence_of(34), "mine")
    assert (found["verdict"], found["seeds"]) == ("fails", "One seed, so no interval.")
    assert quick_enough.verdict(evidence_of(None), "mine")["verdict"] == "not tested"


def test_the_report_has_what_each_notebook_last_concluded(shown, tmp_path):
    (out := tmp_path / "figures/quick").mkdir(parents=True)
    released = {"1": {"verdict": "holds"}, "Old": {"finding": "", "runs": "", "figure": ""}}
    (out / "claims.json").write_text(json.dumps(released))
    Notebook("other", "quick").conclude("Theirs", "It stays.", "times", "1 seed")
    notebook = Notebook("mine", "quick")
    notebook.conclude("Ours", "It goes.", "times", "1 seed")
    notebook.judge(evidence_of(34), quick_enough)
    notebook.table("times", TABLE, TABLE, "no data")
    assert json.loads((out / "claims.json").read_text()).keys() == {"Theirs", "Ours", "2b"}
    report = (out / "claims.md").read_text()
    for part in ("Holds: 0, fails: 1", "[table](mine_times.md)", "- 2b: some seeds.", "under 33 s"):
        assert part in report

    Notebook("mine", "quick").table("times", TABLE, TABLE, "no data")
    assert json.loads((out / "claims.json").read_text()).keys() == {"Theirs"}


def test_client_names_stay_text():
    table = pd.DataFrame({"name": ["=cmd()", "<b>a|b</b>"], "seconds": [-1.5, 2]})
    assert as_csv(table) == "name,seconds\n'=cmd(),-1.5\n<b>a|b</b>,2\n"
    assert r"\<b\>a\|b\</b\>" in as_markdown(table)
    row = as_markdown(pd.DataFrame({"name": ["007"], 8: ["0.50"], "seconds": [12345.6]}))
    assert row.splitlines()[2].replace(" ", "") == "|007|0.50|12346|"


def test_null_keeps_a_notebooks_own_value_and_the_environment_is_restored(tmp_path, monkeypatch):
    given = []
    monkeypatch.setattr(reproduce, "_execute", lambda _, own, aloud: given.append(own) or "")
    monkeypatch.delenv("PYTHONPATH", raising=False)
    before = dict(os.environ)
    assert main(["reproduce", "fidelity", "degrees=null", "seeds=2", "--out", str(tmp_path)]) == 0
    assert given == [{"seeds": 2, "profile": "quick"}]
    assert dict(os.environ) == before


def test_saved_notebooks_find_their_helpers_without_a_checkout_on_the_path(tmp_path, monkeypatch):
    monkeypatch.setattr(reproduce, "_execute", lambda *_: "")
    assert main(["reproduce", "tour", "--out", str(tmp_path)]) == 0
    code = f"""
import sys
sys.path = [path for path in sys.path if path != {str(resource("notebooks"))!r}]
from paper import options
"""
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path / "notebooks", check=True)


def test_parameters_reach_the_figures(tmp_path, capsys):
    words = ["staleness", "seeds=1", "rounds=4", "degrees=range(3, 4)", "settings={num-clients: 5}"]
    assert main(["reproduce", *words, "--out", str(tmp_path)]) == 0
    assert Options.from_environment() == Options()
    assert "PROFILE=paper" in capsys.readouterr().out
    numbers = pd.read_csv(tmp_path / "staleness_by_round_data.csv")
    assert (set(numbers["strategy"]), numbers["round"].max()) == ({"M = 3", "FedAvg"}, 4)
    for name in ["staleness_by_round.png", "staleness_by_round.pdf", "staleness_summary.csv"]:
        assert (tmp_path / name).stat().st_size
    assert (
        "5 clients; 4 rounds; virtual clock; 1 seed"
        in (tmp_path / "staleness_summary.md").read_text()
    )


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["scenarios=drfit"], "leaderboard: Unknown scenario 'drfit'"),
        (["fleet_file=nowhere.csv"], "your_fleet: Could not read the fleet file /"),
        (["convergence", "fairness", "settings={memory: models}"], "memory would do nothing"),
        (["--device", "abacus"], "device=abacus cannot be used"),
    ],
)
def test_a_mistake_stops_the_command_before_any_notebook(words, message, tmp_path, capsys):
    assert main(["reproduce", *words, "--out", str(tmp_path), "--store", str(tmp_path)]) == 2
    said = capsys.readouterr()
    assert message in said.err
    assert not said.out and not list(tmp_path.iterdir())


def test_only_files_that_safl_wrote_are_replaced(tmp_path, capsys):
    (tmp_path / "notebooks").mkdir()
    (tmp_path / "notebooks/tour.ipynb").write_text("mine")
    assert main(["reproduce", "tour", "--fresh", "--out", str(tmp_path)]) == 2
    assert "tour.ipynb is not as safl wrote it" in capsys.readouterr().err
    assert (tmp_path / "notebooks/tour.ipynb").read_text() == "mine"
    folder = ResultsFolder(tmp_path)
    for text in ("first", "second"):
        folder.write("table.md", text)
    (tmp_path / "table.md").write_text("second, with my notes")
    with pytest.raises(safl.SaflError, match="not as safl wrote it"):
        folder.write("table.md", "third")


def test_numbers_may_differ_only_in_their_last_digit():
    stored = "time,accuracy\n1.5,0.80\n"
    assert not differences("time,accuracy\n1.5,0.800001\n", stored)
    assert differences("time,accuracy\n1.5,0.81\n", stored) == ["accuracy, row 0: 0.8 is now 0.81"]
    assert differences("time\n1.5\n", stored)
    assert differences("It holds.", "It fails.")


def test_nbval_fails_when_one_stored_accuracy_changes(tmp_path):
    source = f"""
import safl
from paper.notebook import Notebook
from paper.options import Options
experiment = safl.Experiment(dataset_name="mnist-5k", num_server_rounds=3)
runs = safl.sweep(experiment, store={str(tmp_path)!r})
with Options(out={str(tmp_path)!r}).in_environment():
    Notebook("small", "quick").table("accuracy", runs.rounds, runs.rounds, runs.caption)
"""
    path = tmp_path / "small.ipynb"
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(source)])
    papermill.execute_notebook(
        notebook, path, kernel_name="python3", language="python", progress_bar=False
    )
    (folder,) = tmp_path.glob("mnist*")
    run = safl.Run.load(folder)
    run.rounds.loc[1, "accuracy"] += 0.001
    run.save(folder)

    options = [
        "-c",
        resource("pyproject.toml"),
        "--nbval",
        "--nbval-current-env",
        "-pno:cacheprovider",
    ]
    nbval = subprocess.run(
        [sys.executable, "-m", "pytest", *options, path], capture_output=True, text=True
    )
    assert nbval.returncode == 1
    assert [line.split(":")[0] for line in nbval.stdout.splitlines() if " is now " in line][:1] == [
        "accuracy, row 1"
    ]
