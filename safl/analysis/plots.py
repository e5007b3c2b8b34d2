"""Figures for any runs. Each returns the drawing with the numbers behind it.

Lines and cells are means over seeds, and bands span the lowest to the highest seed.
"""

import itertools
import math
from collections.abc import Sequence

import numpy as np
import pandas as pd
import seaborn as sns
from matplotlib.lines import Line2D
from matplotlib.patches import Patch
from matplotlib.ticker import MaxNLocator

from safl.analysis.metrics import in_force, staleness_by_round, strategy_label
from safl.analysis.runs import Runs
from safl.analysis.style import (
    COLOURS,
    LABELS,
    SPLITS,
    Plot,
    colours_for,
    finished,
    full_names,
    paper_style,
    wrapped,
)
from safl.learning.splits import shards
from safl.store.record import Run

_FLEET = ["data_distribution", "number_slow"]
_SETTING = [*_FLEET, "proximal_mu", "strategy"]
_SYMBOLS = {"dirichlet_alpha": "α", "client_rate_std": "σ"}
_TASKS = {"On time": COLOURS[0], "Used in a later round": COLOURS[1], "Not used": "0.8"}
_SEEDS = ("pi", 100)  # seaborn's name for a band from the lowest value to the highest
_MARKERS = "o^sDvP*X"  # the first few stay distinct when small
_MOMENTS, _MOST_ROW_LABELS = 41, 24


@paper_style()
def timeline(runs: Runs) -> Plot:
    """Who trains when, with a panel for each run."""
    names = full_names(runs.summary())
    panels = names.reset_index(name="name")
    grid = sns.FacetGrid(panels, row="index", height=1.9, aspect=3.4, sharey=False)
    for panel, name, run in zip(grid.axes.flat, names, runs, strict=True):
        end, clients = run.rounds["time"].max(), run.experiment.num_clients
        tasks = run.updates[run.updates["sent_at"] < end]
        kinds = np.select([tasks["outcome"] != "aggregated", tasks["staleness"] > 0], [2, 1])
        colours = [list(_TASKS.values())[kind] for kind in kinds]
        lengths = np.fmin(tasks["duration"], end - tasks["sent_at"])
        panel.barh(tasks["client"], lengths, 0.7, tasks["sent_at"], color=colours, ec="w", lw=0.4)
        panel.vlines(run.rounds["time"], -0.6, clients - 0.4, "black", lw=0.8)
        panel.set(title=f"{name}: {len(run.rounds)} rounds in {end:.1f} s")
        panel.set_ylim(clients - 0.4, -0.6)
        panel.yaxis.set_major_locator(MaxNLocator(7, integer=True))
    legend = {kind: Patch(color=colour) for kind, colour in _TASKS.items()}
    line = Line2D([], [], color="black", marker="|", markersize=9, linestyle="")
    grid.set_axis_labels("Time (s)", "Client").add_legend(legend | {"Aggregation": line})
    return finished(grid, runs.updates[["strategy", "client", "sent_at", "duration", "staleness"]])


@paper_style()
def over_time(runs: Runs, metric: str = "accuracy", by: Sequence[str] = ()) -> Plot:
    """Each strategy's `metric` at each time. The settings in `by` get panels."""
    moments = np.linspace(0, max(run.rounds["time"].max() for run in runs), _MOMENTS)

    def curve(run: Run) -> pd.DataFrame:
        values = in_force(run.rounds["time"], run.rounds[metric], moments)
        title = ", ".join(
            f"{_SYMBOLS.get(key, key)} = {getattr(run.experiment, key)}".removesuffix(".0")
            for key in by
        )
        return pd.DataFrame({"time": moments, metric: values, "panel": title})

    points = runs.lines(*by).join(curve)
    order = [key for key in (*by, "semiasync_deg") if key in points]
    shown = points.assign(Strategy=full_names(points)).sort_values(order, kind="stable")
    grid = sns.relplot(
        shown,
        kind="line",
        x="time",
        y=metric,
        hue="Strategy",
        style="Strategy",
        palette=colours_for(shown["Strategy"]),
        errorbar=_SEEDS,
        **wrapped(shown, "panel"),
        height=2.6,
        aspect=1.15 if by else 1.6,
    )
    grid.set_titles("{col_name}").set_axis_labels("Time (s)", LABELS[metric])
    return finished(grid, points[["panel", "strategy", "run_id", "time", metric]])


@paper_style()
def against_degree(runs: Runs, metrics: Sequence[str]) -> Plot:
    """A panel for each metric against M, with a colour for each split and slow count.

    Each strategy has its marker. One that has no M to choose stands at the replies it waits for.
    """
    lines = runs.lines(*_FLEET)
    summary = lines.summary()
    plain = summary.assign(strategy=[strategy_label(run.experiment) for run in lines])
    remarks = list(map(str.removeprefix, summary["strategy"], plain["strategy"], strict=False))
    named = summary.assign(
        Clients=_fleet_titles(runs, summary) + remarks,
        Strategy=full_names(plain).str.replace(r", M = \d+$", "", regex=True),
    )
    labels = ["Clients", "Strategy", "semiasync_deg"]
    points = _in_order(named).melt(labels, list(metrics), "metric")
    grid = sns.relplot(
        points,
        kind="line",
        x="semiasync_deg",
        y="value",
        hue="Clients",
        style="Strategy",
        palette=colours_for(points["Clients"]),
        markers=dict(zip(points["Strategy"].unique(), itertools.cycle(_MARKERS))),
        markeredgewidth=0,  # seaborn's white rim blurs the shapes
        dashes=False,
        markersize=6 if points["semiasync_deg"].nunique() < 25 else 3,
        errorbar=_SEEDS,
        legend=named["Clients"].nunique() > 1 or named["Strategy"].nunique() > 1,
        **wrapped(points, "metric"),
        height=2.5,
        aspect=1.15,
        facet_kws={"sharey": False},
    )
    for metric, panel in grid.axes_dict.items():
        top = max(1e-9, summary[metric].max())
        panel.set(title="", ylabel=LABELS[metric], ylim=(-0.04 * top, 1.08 * top))
        panel.yaxis.label.set_visible(True)  # seaborn shows it in the first column only
        panel.xaxis.set_major_locator(MaxNLocator(7, integer=True, min_n_ticks=1))
    grid.set_xlabels("M (replies that end a round)")
    return finished(grid, summary[[*_SETTING, "run_id", *metrics]])


def participation(runs: Runs) -> Plot:
    """Aggregated updates by client and strategy. Slow clients are the first ones."""
    clients = runs.lines(*_FLEET).clients
    return _by_strategy(runs, clients, "client", "participation", "Aggregated\nupdates")


def staleness(runs: Runs) -> Plot:
    """Each round's summed staleness, by strategy."""
    sums = runs.lines(*_FLEET).join(staleness_by_round)
    return _by_strategy(runs, sums, "round", "staleness", "Summed staleness\n(rounds)")


def labels_by_client(runs: Runs) -> Plot:
    """How the Dirichlet split deals out the classes, in the first run at each α."""
    firsts = {run.experiment.dirichlet_alpha: run.experiment for run in reversed(runs)}
    tables = []
    for alpha, experiment in sorted(firsts.items()):
        labels, classes = experiment.dataset.sorted_labels(), len(experiment.dataset.rows_per_class)
        counts = pd.DataFrame(
            np.bincount(labels[np.concatenate(shard)], minlength=classes)
            for shard in shards(experiment)
        )
        tables.append(counts.add_prefix("class_").reset_index(names="Client").assign(alpha=alpha))
    numbers = pd.concat(tables)
    cells = numbers.melt(["alpha", "Client"], var_name="row")
    cells["row"] = cells["row"].str.replace("class_", "Class ")
    cells["panel"] = cells["alpha"].map("Dirichlet split, α = {:g}".format)
    return _heatmaps(cells, "Client", "value", "Examples", numbers)


def _by_strategy(runs: Runs, table: pd.DataFrame, across: str, value: str, unit: str) -> Plot:
    means = table.groupby([*_SETTING, across], sort=False, as_index=False)[value].mean()
    cells = _in_order(table.assign(panel=_fleet_titles(runs, table), row=full_names(table)))
    return _heatmaps(cells, across, value, unit, means)


@paper_style()
def _heatmaps(
    cells: pd.DataFrame, across: str, value: str, unit: str, numbers: pd.DataFrame
) -> Plot:
    """The mean `value` of each `row`, in each `panel`, on one scale of colours."""
    means = cells.pivot_table(value, ["panel", "row"], across)
    rows = cells["row"].unique()
    height = 1.2 + 0.14 * min(len(rows), _MOST_ROW_LABELS)
    width = 3.1 if cells["panel"].nunique() > 1 else 5.5
    grid = sns.FacetGrid(cells, **wrapped(cells, "panel"), height=height, aspect=width / height)
    for name, panel in grid.axes_dict.items():
        sns.heatmap(
            means.loc[name].reindex(rows),
            vmin=0,
            vmax=max(1, means.max(axis=None)),
            cmap="viridis",
            cbar=False,
            xticklabels=math.ceil(means.shape[1] / 10),
            yticklabels=math.ceil(len(rows) / _MOST_ROW_LABELS),
            rasterized=True,
            ax=panel,
        )
        panel.tick_params(rotation=0)
    grid.set_titles("{col_name}").set_axis_labels(across.capitalize(), "")
    plot = finished(grid, numbers)
    plot.figure.colorbar(panel.collections[0], ax=grid.axes, label=unit, fraction=0.08, pad=0.02)
    return plot


def _fleet_titles(runs: Runs, table: pd.DataFrame) -> pd.Series:
    if runs[0].experiment.fleet_seconds:
        return pd.Series("Replayed fleet", table.index)
    return table["data_distribution"].map(SPLITS) + table["number_slow"].map(", {} slow".format)


def _in_order(table: pd.DataFrame) -> pd.DataFrame:
    """By slow count and M, in whichever order those were swept. Splits keep theirs."""
    splits = pd.factorize(table["data_distribution"])[0]
    return table.iloc[np.lexsort([table["semiasync_deg"], table["number_slow"], splits])]
