import pytest

import safl
from safl import Runs
from safl.analysis import heterogeneity, plots
from safl.analysis.metrics import over_seeds

BASE = safl.Experiment(train=False, num_clients=4, number_slow=1, num_server_rounds=4)


@pytest.fixture(scope="module")
def runs():
    found = safl.sweep(BASE, slow_sleep_seconds=[2, 9], run_id=[1, 2], store=None)
    for run in found:
        run.rounds["accuracy"] = run.experiment.slow_sleep_seconds / 10
    return found


def test_each_setting_has_its_own_line(runs):
    figure = heterogeneity.over_time(runs).figure
    ends = [line.get_ydata()[-1] for line in figure.axes[0].lines if len(line.get_ydata())]
    assert ends == pytest.approx([0.2, 0.9])
    labels = [text.get_text() for text in figure.legends[0].get_texts()]
    assert [label.rpartition(", ")[2] for label in labels] == [
        "slow-sleep-seconds = 2",
        "slow-sleep-seconds = 9",
    ]


def test_each_setting_has_its_own_line_against_m(runs):
    lines = plots.against_degree(runs, ["jain_index"]).figure.axes[0].lines
    means = over_seeds(runs.summary())["jain_index"].tolist()
    assert [y for line in lines for y in line.get_ydata()] == pytest.approx(means)


@pytest.mark.parametrize("draw", [plots.participation, plots.staleness])
def test_each_setting_has_its_own_row_of_a_heat_map(runs, draw):
    assert draw(runs).numbers["strategy"].nunique() == 2


@pytest.mark.parametrize(
    "axes", [{"fraction_slow": [0.25, 0.3]}, {"name": ["FedAvg"], "semiasync_deg": [2, 3]}]
)
def test_one_run_that_is_listed_twice_is_one_seed(axes):
    twice = safl.sweep(BASE, store=None, **axes)
    assert over_seeds(twice.summary())["seeds"].tolist() == [1]
    assert len(twice.lines()) == 1


def test_two_versions_of_a_rule_are_not_averaged(tmp_path):
    def swept(size):
        class Mine(safl.FedBuff):
            step = size

        return safl.sweep(BASE, name=[Mine], run_id=[size], store=tmp_path)

    assert over_seeds(Runs([*swept(1), *swept(2)]).summary())["seeds"].tolist() == [1, 1]
