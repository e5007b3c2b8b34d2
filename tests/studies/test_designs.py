import pytest

import safl
from safl.files import resource
from safl.runs.store import Store
from safl.runs.sweep import stored_runs
from safl.studies import tables
from safl.studies.profiles import PROFILES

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


def test_the_committed_preprint_runs_are_current_and_give_the_committed_table(
    tmp_path, monkeypatch
):
    monkeypatch.setenv("SAFL_CACHE_DIR", str(tmp_path))
    store = Store(resource("data/runs/paper"), precious=True)
    table = tables.preprint_efficiency(stored_runs(PAPER["preprint"].experiments(), store))
    committed = resource("figures/paper/convergence_preprint_efficiency.csv").read_text()
    assert len(table) == 30
    assert table.to_csv(index=False, float_format="%.6g") == committed
