"""What can be checked of the notebooks and of figures/paper without running a notebook."""

import re

import nbformat
import papermill
import pytest

import safl
from paper.notebook import MOST_ROWS, Notebook
from paper.reproduce import NOTEBOOKS, _check
from safl.files import resource

FOLDER, FIGURES = resource("notebooks"), resource("figures/paper")
RELEASED_PARAMETERS = {
    "tour": "num_clients number_slow semiasync_deg seconds",
    "fairness": "seeds rounds degrees slow_fractions settings",
    "staleness": "seeds rounds degrees slow_fractions settings",
    "your_fleet": "fleet_file tasks_per_client server_seconds node_poll_seconds",
    "convergence": "seeds rounds degrees slow_fractions settings",
    "non_iid": "seeds rounds degrees slow_fractions settings",
    "scalability": "seeds rounds degrees slow_fractions settings ray_address",
    "heterogeneity": "seeds alphas rate_stds settings",
    "safa": "seeds rounds crash_probs fractions timed_tasks trained_tasks settings",
    "leaderboard": "seeds scenarios strategies own settings",
    "scheduler_overhead": "seeds rounds degrees slow_fractions settings",
    "fidelity": "seeds rounds degrees slow_fractions settings",
}
MOST_COLUMNS, MOST_CHARACTERS = 8, 130  # what a window of 1280 pixels shows

each_notebook = pytest.mark.parametrize("name", NOTEBOOKS)


def code_cells(name):
    cells = nbformat.read(FOLDER / f"{name}.ipynb", 4).cells
    return [cell for cell in cells if cell.cell_type == "code"]


def outputs(name, kind):
    shown = [output.get("data", {}) for cell in code_cells(name) for output in cell.outputs]
    return [data[kind] for data in shown if kind in data]


def parameters(name):
    return papermill.inspect_notebook(FOLDER / f"{name}.ipynb").keys()


def test_reproduce_runs_every_notebook():
    assert {path.stem for path in FOLDER.glob("*.ipynb")} == set(NOTEBOOKS)


@each_notebook
def test_it_is_committed_as_executed_with_its_own_parameters(name):
    cells = code_cells(name)
    assert all(cell.execution_count for cell in cells)  # nbval compares nothing in an unrun cell
    assert not any("injected-parameters" in cell.metadata.get("tags", []) for cell in cells)


@each_notebook
def test_papermill_sees_its_parameters_and_the_released_ones_are_among_them(name):
    (cell,) = [cell for cell in code_cells(name) if "parameters" in cell.metadata.get("tags", [])]
    exec(cell.source, {}, assigned := {})
    assert assigned["profile"] == "paper"
    assert parameters(name) == assigned.keys() >= set(RELEASED_PARAMETERS.get(name, "").split())


@each_notebook
def test_its_quick_plan_needs_no_download(name, monkeypatch):
    grids = []
    monkeypatch.setattr(Notebook, "check", staticmethod(lambda *checked: grids.extend(checked)))
    _check(name, {"profile": "quick"})
    trained = {each.dataset_name for grid in grids for each in grid if each.train}
    assert trained <= {"mnist-5k", "boston"}


@each_notebook
def test_its_plan_refuses_each_parameter_that_makes_no_sense(name):
    for parameter in parameters(name) - {"ray_address"}:  # only a sweep can try an address
        with pytest.raises(safl.SaflError) as refusal:
            _check(name, {"profile": "quick", parameter: [{"nonsense": -1}]})
            pytest.fail(f"{name} took nonsense as {parameter}")
        assert "\n" not in str(refusal.value)


@each_notebook
def test_its_tables_fit_a_screen(name):
    for text in outputs(name, "text/markdown"):
        for table in re.findall(r"(?:^\|.*\n?)+", text, re.MULTILINE):
            header, _, *rows = (re.split(r"(?<!\\)\|", line)[1:-1] for line in table.splitlines())
            assert len(header) <= MOST_COLUMNS and len(rows) <= MOST_ROWS, header
            assert not any("_" in title for title in header), header
            # Headers and sentences wrap between words.
            widths = [
                max(len(cell.strip()) for cell in column) for column in zip(*rows, strict=True)
            ]
            assert sum(min(width, 40) + 2 for width in widths) <= MOST_CHARACTERS, header


@each_notebook
def test_its_links_lead_to_committed_files(name):
    links = re.findall(r"\[Full table\]\((.*?)\)", "\n".join(outputs(name, "text/markdown")))
    assert [link for link in links if not (FOLDER / link).is_file()] == []


@each_notebook
def test_its_files_are_the_figures_and_tables_that_it_shows(name):
    """nbval holds a notebook to the stored runs, and this holds figures/paper to the notebook."""
    shown, expected = outputs(name, "text/plain"), set()
    for numbers in FIGURES.glob(f"{name}_*.csv"):
        assert numbers.read_text("utf-8") in shown, numbers.name
        stem = numbers.stem.removesuffix("_data")
        suffixes = ["md"] if stem == numbers.stem else ["png", "pdf"]
        expected |= {numbers.name, *(f"{stem}.{suffix}" for suffix in suffixes)}
    assert {path.name for path in FIGURES.glob(f"{name}_*")} == expected
    assert len(list(FIGURES.glob(f"{name}_*.png"))) == len(outputs(name, "image/png")) > 0


def test_every_committed_file_belongs_to_a_notebook():
    beginnings = (*(f"{name}_" for name in NOTEBOOKS), "claims.")
    files = [path.name for path in FIGURES.glob("[!.]*") if path.is_file()]
    assert [file for file in files if not file.startswith(beginnings)] == []


def test_the_stored_runs_are_tables_of_30_mb_at_most():
    store = resource("data/runs/paper")
    files = [path for path in store.glob("**/[!.]*/[!.]*") if path.is_file()]
    files = [path for path in files if not path.parent.name.startswith(".")]
    assert {path.suffix for path in files} == {".csv", ".json", ".jsonl"}
    assert sum(path.stat().st_size for path in files) <= 30e6
