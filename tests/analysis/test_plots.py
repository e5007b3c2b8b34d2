"""The general plots, with values that a reader might sweep: unsorted, one, and twenty."""

import pytest
from matplotlib import pyplot

import safl
from safl.analysis import plots

BASE = safl.Experiment(train=False, num_server_rounds=3)


def swept(degrees, slow=(4,), fedavg=True):
    strategies = [BASE.replace(name="FedAvg")] * fedavg
    strategies += safl.combinations(BASE, semiasync_deg=degrees)
    runs = safl.sweep(strategies, number_slow=slow, store=None, workers=1)
    for run in runs:
        run.rounds["accuracy"] = run.experiment.degree / 20
    return runs


@pytest.fixture(scope="module")
def unsorted():
    return swept([16, 4, 10], slow=[10, 2])


def texts(labels):
    return [label.get_text() for label in labels]


def test_lines_run_along_m_and_the_legend_names_both_strategies(unsorted):
    figure, numbers = plots.against_degree(unsorted, ["round_seconds"])
    drawn = [line for line in figure.axes[0].lines if len(line.get_xdata())]
    assert [list(line.get_xdata()) for line in drawn] == [[4, 10, 16], [20]] * 2
    expected = numbers.query("number_slow == 2").set_index("strategy")["round_seconds"]
    assert list(drawn[0].get_ydata()) == expected[["M = 4", "M = 10", "M = 16"]].tolist()
    assert texts(figure.legends[0].get_texts()) == [
        *("Clients", "IID, 2 slow", "IID, 10 slow"),
        *("Strategy", "FedSaSync", "FedAvg"),
    ]


def test_heat_maps_are_in_order_and_each_row_has_its_own_numbers(unsorted):
    figure, numbers = plots.participation(unsorted)
    assert [panel.get_title() for panel in figure.axes[:2]] == ["IID, 2 slow", "IID, 10 slow"]
    names = [f"FedSaSync, M = {degree}" for degree in (4, 10, 16)]
    assert texts(figure.axes[0].get_yticklabels()) == [*names, "FedAvg"]
    expected = numbers.query("number_slow == 10 and strategy == 'M = 4'")["participation"]
    assert figure.axes[1].collections[0].get_array()[0].tolist() == expected.tolist()


def test_curves_are_in_order_of_m(unsorted):
    figure = plots.over_time(unsorted, by=["number_slow"]).figure
    names = [f"FedSaSync, M = {degree}" for degree in (4, 10, 16)]
    assert texts(figure.legends[0].get_texts()) == [*names, "FedAvg"]
    ends = [line.get_ydata()[-1] for line in figure.axes[0].lines if len(line.get_ydata())]
    assert ends == [0.2, 0.5, 0.8, 1]


def test_one_run_draws_and_leaves_no_figure_with_pyplot():
    one, before = swept([16], fedavg=False), pyplot.get_fignums()
    for draw in (plots.timeline, plots.over_time, plots.participation, plots.staleness):
        assert draw(one).figure.axes[0].has_data()
    point = plots.against_degree(one, ["jain_index"]).figure.axes[0].lines[0]
    assert list(point.get_xdata()) == [16] and point.get_marker() == "o"
    assert pyplot.get_fignums() == before


def test_twenty_values_keep_their_own_colours_and_legible_labels():
    runs = swept(range(20, 0, -1), fedavg=False)
    lines = plots.over_time(runs).figure.axes[0].lines
    assert len({line.get_color() for line in lines}) == 20
    figure = plots.staleness(runs).figure
    boxes = [label.get_window_extent() for label in figure.axes[0].get_yticklabels()]
    assert len(boxes) == 20 and all(box.count_overlaps(boxes) == 1 for box in boxes)


def test_the_timeline_colours_the_tasks_that_were_used_late():
    run = safl.run(BASE.replace(num_clients=3, number_slow=1, semiasync_deg=2))
    bars = plots.timeline(safl.Runs([run])).figure.axes[0].patches
    late = [bar.get_facecolor()[:3] == plots.COLOURS[1] for bar in bars]
    assert any(late) and late == (run.updates["staleness"] > 0).tolist()
