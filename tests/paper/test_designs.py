"""The grids that convergence, non_iid and scalability plan."""

import nbformat
import pytest

import safl
from paper.notebook import Notebook
from safl.files import resource


@pytest.fixture(autouse=True)
def _unchecked(monkeypatch):
    """Checking each experiment deals out its shards, which would take most of these tests' time."""
    monkeypatch.setattr(Notebook, "check", staticmethod(lambda *grids: None))


def planned(name, **parameters):
    """The variables of a notebook's `plan` cells, with these parameters."""
    variables = {"__name__": "__main__"}
    for cell in nbformat.read(resource("notebooks") / f"{name}.ipynb", 4).cells:
        if tags := {"parameters", "plan"} & set(cell.metadata.get("tags", ())):
            exec(cell.source, variables)
            variables |= parameters if "parameters" in tags else {}
    return variables


def grids(name, **parameters):
    variables = planned(name, **parameters)
    return {key.removesuffix("_grid"): v for key, v in variables.items() if key.endswith("_grid")}


@pytest.mark.parametrize(
    ("name", "sizes"),
    [
        ("convergence", {"article": 96 + 2 * 8, "preprint": 3 * 30, "polling": 100, "fedprox": 12}),
        ("non_iid", {"training": 2 * (96 + 2 * 8), "schedule": 2 * 24 * 5}),
        ("scalability", {"schedule": 12 * 5, "training": 10}),
    ],
)
def test_the_paper_profile_has_the_papers_grids(name, sizes):
    assert {key: len(grid) for key, grid in grids(name).items()} == sizes


def test_seeds_overrule_the_core_settings_too():
    found = grids("convergence", seeds=2, datasets="cifar10", degrees=[8, 10], slow_fractions=0.2)
    assert [each.run_id for each in found["article"]] == [1, 2] * 3
    assert {each.run_id for each in found["preprint"] + found["polling"]} == {0, 1}


def test_quick_notebooks_share_their_iid_runs_at_any_alpha():
    training = grids("non_iid", profile="quick", alpha=0.1)["training"]
    iid = {each for each in training if each.data_distribution == "iid"}
    assert len(iid) == 6 and iid <= {*grids("convergence", profile="quick")["article"]}
    assert {each.dirichlet_alpha for each in {*training} - iid} == {0.1}


def test_parameters_overrule_the_profile():
    settings = {"num-clients": 10, "fraction-slow": 0.3, "run-id": 4}
    found = grids(
        "non_iid", profile="quick", seeds=3, rounds=2, degrees=[6, 4, 6], settings=settings
    )
    for grid in found.values():
        cells = [(e.degree, e.number_slow, e.num_server_rounds, e.run_id) for e in grid]
        assert cells == 2 * [(m, 3, 2, run_id) for m in (4, 6, 10) for run_id in (4, 5, 6)]


@pytest.mark.parametrize("name", ["convergence", "non_iid", "scalability"])
@pytest.mark.parametrize(
    ("parameters", "word"),
    [
        ({"seeds": 0}, "seeds"),
        ({"seeds": [1, 2]}, "seeds"),
        ({"rounds": "many"}, "rounds"),
        ({"degrees": []}, "degrees"),
        ({"slow_fractions": 2}, "fraction-slow"),
        ({"targets": 50}, "targets"),
        ({"settings": "x"}, "settings"),
        ({"settings": {"name": "FedAvg"}}, "name"),
        ({"settings": {"run-id": "x"}}, "run-id"),
    ],
)
def test_bad_parameters_are_refused(name, parameters, word):
    with pytest.raises(safl.SaflError, match=word):
        planned(name, profile="quick", **parameters)


def test_the_exact_store_has_no_run_on_a_lossy_copy():
    runs = list(map(safl.Run.load, resource("data/runs/paper/exact").glob("[!.]*")))
    assert {run.data_title for run in runs} == {"CIFAR-10", "MNIST"}
