import pytest
from matplotlib import pyplot

import safl
from paper import curves

BASE = safl.Experiment(train=False, num_clients=4, number_slow=1, num_server_rounds=4)


@pytest.fixture(autouse=True)
def _close_figures():
    yield
    pyplot.close("all")


def ends(panel):
    return [line.get_ydata()[-1] for line in panel.lines]


def legend(figure):
    return [text.get_text() for text in figure.legends[0].get_texts()]


@pytest.mark.parametrize(
    "draw", [curves.against_fedavg, curves.by_split, curves.by_degree, curves.by_mu]
)
def test_only_seeds_are_averaged(draw):
    runs = safl.sweep(BASE, slow_sleep_seconds=[2, 9], run_id=[1, 3], store=None)
    for run in runs:
        run.rounds["accuracy"] = (
            run.experiment.slow_sleep_seconds / 10 + run.experiment.run_id / 100
        )
    figure = draw(runs, "accuracy").figure
    assert [end for panel in figure.axes for end in ends(panel)] == pytest.approx([0.22, 0.92])
    names = [panel.get_title() for panel in figure.axes] + legend(figure)
    assert [name.rpartition(", ")[2] for name in names if "sleep" in name] == [
        "slow-sleep-seconds = 2",
        "slow-sleep-seconds = 9",
    ]


def test_each_panel_has_the_fedavg_of_its_own_fleet():
    runs = safl.sweep(BASE, semiasync_deg=[3], number_slow=[1, 2], store=None)
    runs += safl.sweep(BASE, name=["FedAvg"], number_slow=[1, 2, 3], store=None)
    for index, run in enumerate(runs):
        run.rounds["loss"] = index + 1
    figure = curves.against_fedavg(runs, "loss").figure
    assert {panel.get_title(): ends(panel) for panel in figure.axes} == {
        "1 slow, M = 3": [1, 3],
        "2 slow, M = 3": [2, 4],
        "3 slow, FedAvg": [5],
    }
    assert legend(figure) == ["FedSaSync, M ≤ F", "FedSaSync, M > F", "FedAvg"]
    assert [panel.lines[0].get_color() for panel in figure.axes[:2]] == [curves.BLUE, curves.RED]
