"""Loss and accuracy against time. A line is a mean over seeds, and its band spans them."""

from collections.abc import Callable
from typing import Any

import pandas as pd
import seaborn as sns
from matplotlib import pyplot
from matplotlib.lines import Line2D
from matplotlib.ticker import LogLocator, MaxNLocator, NullFormatter

from paper.notebook import Notebook
from safl import Runs
from safl.analysis.style import COLOURS, LABELS, SPLITS, Plot, colours_for, full_names, paper_style

BLUE, RED = COLOURS[0], COLOURS[3]
_RIVAL = {"color": "black", "lw": 1, "dashes": (3, 2)}
_FLEET = ["data_distribution", "number_slow"]
_NUMBERS = [*_FLEET, "proximal_mu", "strategy", "run_id", "round", "time"]
_MOST_COLUMNS, _WIDEST_INCHES = 7, 8.4

Styles = dict[str, dict[str, Any]]  # Matplotlib's keywords for each line, in the legend's order


def show(
    notebook: Notebook, name: str, draw: Callable[[Runs, str], Plot], runs: Runs, metric: str
) -> None:
    """One figure for each data set among `runs`."""
    by_data = runs.by_data()
    for data, shown in by_data.items():
        stem = f"{name}_{data}" if len(by_data) > 1 else name
        notebook.figure(stem, *draw(shown, metric), caption(shown))


def caption(runs: Runs) -> str:
    has_bands = len({run.experiment.run_id for run in runs}) > 1
    return runs.caption + "; bands span the seeds" * has_bands


def against_fedavg(runs: Runs, metric: str) -> Plot:
    """A panel for each slow count and M, in which FedSaSync meets FedAvg on the same fleet."""
    rounds = runs.lines(*_FLEET).rounds
    points = _with_rival_in_each_panel(rounds)
    waits = points["semiasync_deg"] > points["num_clients"] - points["number_slow"]
    line = points["name"] + waits.map({False: ", M ≤ F", True: ", M > F"})
    is_rival = points["name"] == "FedAvg"
    line = line.mask(is_rival, points["strategy"])
    styles: Styles = {
        name: {"color": RED if ">" in name else BLUE, "lw": 2} for name in line[~is_rival].unique()
    }
    styles |= dict.fromkeys(line[is_rival].unique(), _RIVAL)
    return _small_panels(points.assign(line=line), metric, styles, rounds)


def by_split(runs: Runs, metric: str) -> Plot:
    """The same panels with a colour for each split, and FedAvg on the last split alone."""
    rounds = runs.lines(*_FLEET).rounds
    is_last = rounds["data_distribution"] == rounds["data_distribution"].iloc[-1]
    points = _with_rival_in_each_panel(rounds[is_last | (rounds["name"] != "FedAvg")])
    is_rival, split = points["name"] == "FedAvg", points["data_distribution"].map(SPLITS)
    line = points["strategy"].where(is_rival, points["name"]) + ", " + split
    styles: Styles = {
        name: {"color": BLUE if name.endswith("IID") else RED, "lw": 1.3}
        for name in line[~is_rival].unique()
    }
    styles |= dict.fromkeys(line[is_rival].unique(), _RIVAL)
    return _small_panels(points.assign(line=line), metric, styles, rounds)


def by_degree(runs: Runs, metric: str) -> Plot:
    """A panel for each split and slow count, and a line for each M."""
    rounds = runs.lines(*_FLEET).rounds
    panel = rounds["data_distribution"].map(SPLITS) + rounds["number_slow"].map(", {} slow".format)
    points = rounds.assign(panel=panel, line=full_names(rounds))
    grid = draw(points, metric, _coloured(points["line"]), min(panel.nunique(), 2), 3)
    return Plot(grid.figure, rounds[[*_NUMBERS, metric]])


def by_mu(runs: Runs, metric: str) -> Plot:
    """A panel for each M, and a line for each μ."""
    rounds = runs.lines(*_FLEET, "proximal_mu", "name").rounds
    line = rounds["name"] + rounds["proximal_mu"].map(", μ = {:g}".format)
    points = rounds.assign(panel=_panel(rounds), line=line)
    grid = draw(points, metric, _coloured(line), min(points["panel"].nunique(), 4), 2.2)
    return Plot(grid.figure, rounds[[*_NUMBERS, metric]])


@paper_style()
def draw(
    points: pd.DataFrame, metric: str, styles: Styles, columns: int = 1, inches: float = 3
) -> sns.FacetGrid:
    """`points` are rounds, each with the name of its `panel` and its `line`."""

    def line_and_band(data: pd.DataFrame, label: str, **_: Any) -> None:
        seeds = data.dropna(subset=metric).groupby("round")
        time, values, style = seeds["time"].mean(), seeds[metric], styles[label]
        pyplot.plot(time, values.mean(), label=label, **style)
        if data["run_id"].nunique() > 1:
            pyplot.fill_between(time, values.min(), values.max(), fc=style["color"], alpha=0.2)

    grid = sns.FacetGrid(
        points, col="panel", hue="line", hue_order=list(styles), col_wrap=columns, height=inches
    )
    grid.figure.set_figwidth(min(max(1.1 * inches * columns, 6), _WIDEST_INCHES))
    grid.map_dataframe(line_and_band).set_axis_labels("Time (s)", "")
    grid.set_titles("{col_name}", size="small" if columns > 4 else "medium")
    shared = grid.axes[0]
    shared.set_xlim(0, 1.03 * points["time"].max())
    shared.xaxis.set_major_locator(MaxNLocator(round(2.2 * inches), steps=[1, 2, 2.5, 5]))
    # Otherwise a loss that falls tenfold hides where its curves end.
    if metric == "loss" and points["loss"].max() > 10 * points["loss"].min() > 0:
        shared.set_yscale("log")
        shared.yaxis.set(major_formatter="{x:g}", minor_formatter=NullFormatter())
        shared.yaxis.set_minor_locator(LogLocator(subs=[3]))
    grid.figure.supylabel(LABELS[metric], fontsize="medium")
    grid.figure.tight_layout(w_pad=0.4, h_pad=0.6)
    handles = [Line2D([], [], label=name, **style) for name, style in styles.items()]
    above = {"loc": "lower center", "bbox_to_anchor": (0.5, 0.99), "frameon": False}
    grid.figure.legend(handles=handles, ncols=3 if len(styles) > 4 else 4, **above)
    return grid


def _small_panels(points: pd.DataFrame, metric: str, styles: Styles, rounds: pd.DataFrame) -> Plot:
    columns = min(points.groupby("number_slow")["panel"].nunique().max(), _MOST_COLUMNS)
    grid = draw(points, metric, styles, columns, 2 if columns <= 4 else 1.35)
    return Plot(grid.figure, rounds[[*_NUMBERS, metric]])


def _with_rival_in_each_panel(rounds: pd.DataFrame) -> pd.DataFrame:
    """FedAvg has a panel of its own only on a fleet that nobody else ran on."""
    points = rounds.assign(panel=_panel(rounds))
    ours, rival = points[points["name"] != "FedAvg"], points[points["name"] == "FedAvg"]
    panels = ours[["number_slow", "panel"]].drop_duplicates()
    rival = rival.merge(panels, "left", on="number_slow", suffixes=("_alone", ""))
    return pd.concat([ours, rival.fillna({"panel": rival["panel_alone"]})], ignore_index=True)


def _panel(rounds: pd.DataFrame) -> pd.Series:
    return rounds["number_slow"].map("{} slow, ".format) + rounds["strategy"]


def _coloured(lines: pd.Series) -> Styles:
    """Later lines are thinner, so that lines on top of each other all show."""
    colours = colours_for(lines.unique())
    return {
        name: {"color": colour, "lw": 2.2 - 1.2 * index / max(len(colours) - 1, 1)}
        for index, (name, colour) in enumerate(colours.items())
    }
