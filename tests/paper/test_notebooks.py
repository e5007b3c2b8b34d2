import subprocess
import sys

import nbformat
import pandas as pd
import papermill
import pytest
from safl.studies.study import Study

import safl
from paper.options import Options
from paper.reproduce import NOTEBOOKS
from paper.results_folder import ResultsFolder
from safl.cli import main
from safl.files import resource
from tests.nbval_numbers import differences

FOLDER = resource("notebooks")


def test_reproduce_runs_every_notebook():
    assert {path.stem for path in FOLDER.glob("*.ipynb")} == set(NOTEBOOKS)


@pytest.mark.parametrize("name", NOTEBOOKS)
def test_a_notebook_is_committed_executed_and_papermill_sees_its_parameters(name):
    path = FOLDER / f"{name}.ipynb"
    code = [cell for cell in nbformat.read(path, 4).cells if cell.cell_type == "code"]
    assert all(cell.execution_count for cell in code)  # nbval compares nothing in an unrun cell
    assert not any("injected-parameters" in cell.metadata.get("tags", []) for cell in code)
    assigned = {}
    exec(code[0].source, {}, assigned)
    assert assigned["profile"] == "paper"
    assert papermill.inspect_notebook(path).keys() == assigned.keys()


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


def test_a_readers_edits_leave_the_committed_figures_alone(tmp_path, monkeypatch):
    monkeypatch.setattr("paper.options.workspace", lambda: tmp_path)
    runs = safl.sweep(safl.Experiment(train=False, num_server_rounds=2), store=None)
    Study("tour", "paper").table("rounds", lambda runs: runs.rounds, runs)
    assert [path.name for path in (tmp_path / "figures").iterdir()] == ["drafts"]


def test_nbval_fails_when_one_stored_accuracy_changes(tmp_path):
    source = f"""
import safl
from safl.analysis import plots
from paper.options import Options
from safl.studies.study import Study
experiment = safl.Experiment(dataset_name="mnist-5k", num_server_rounds=3)
runs = safl.sweep(experiment, store={str(tmp_path)!r})
with Options(out={str(tmp_path)!r}).in_environment():
    Study("small", "quick").figure("accuracy", plots.curves, runs, "accuracy")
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
