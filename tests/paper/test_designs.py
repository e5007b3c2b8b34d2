import nbformat
import pytest
from safl.studies.profiles import PROFILES

import safl
from safl.files import resource

PAPER, QUICK = PROFILES["paper"](), PROFILES["quick"]()


def test_the_paper_profile_has_the_papers_grids():
    sizes = {
        name: len(PAPER[name].experiments()) for name in ("preprint", "article", "fedprox", "scale")
    }
    assert sizes == {"preprint": 3 * 30, "article": 96 + 2 * 8, "fedprox": 12, "scale": 10}
    assert len(PAPER["article"].adjusted(seeds=5).experiments()) == 5 * 96


def test_the_quick_profile_trains_only_on_the_embedded_data():
    assert QUICK.keys() == PAPER.keys()
    experiments = [each for design in QUICK.values() for each in design.experiments()]
    assert {each.dataset_name for each in experiments if each.train} == {"mnist-5k", "boston"}


def test_parameters_overrule_the_profile():
    design = QUICK["article"].adjusted(
        seeds=3,
        rounds=2,
        degrees=4,
        slow_fractions=None,
        settings={"num-clients": 10, "fraction-slow": 0.3},
    )
    found = [(e.degree, e.number_slow, e.num_server_rounds, e.run_id) for e in design.experiments()]
    assert found == [(degree, 3, 2, run_id) for degree in (4, 10) for run_id in (1, 2, 3)]


@pytest.mark.parametrize(
    "parameters",
    [
        {"seeds": 0},
        {"seeds": [1, 2]},
        {"degrees": []},
        {"settings": "x"},
        {"settings": {"name": "FedAvg"}},
    ],
)
def test_bad_parameters_are_refused(parameters):
    with pytest.raises(
        safl.SaflError, match=next(iter(parameters)).replace("settings", "settings|name")
    ):
        QUICK["article"].adjusted(**parameters)


def test_the_committed_tables_are_those_in_the_committed_notebooks():
    """nbval holds the notebooks to the stored runs, and this holds figures/paper to those."""
    shown = {
        output.data["text/plain"]
        for path in resource("notebooks").glob("*.ipynb")
        for cell in nbformat.read(path, 4).cells
        for output in cell.get("outputs", [])
    }
    tables = list(resource("figures/paper").glob("*.csv"))
    assert len(tables) > 50
    assert [path.name for path in tables if path.read_text("utf-8") not in shown] == []


def test_the_stored_runs_are_tables_of_30_mb_at_most():
    files = list(resource("data/runs/paper").glob("[!.]*/*"))
    assert {path.suffix for path in files} == {".csv", ".json", ".jsonl"}
    assert sum(path.stat().st_size for path in files) <= 30e6
