"""The figures. Each takes runs, and returns the drawing with the numbers behind it.

Lines and cells are means over seeds, and bands span the lowest to the highest seed.
"""

from collections.abc import Sequence

import numpy as np
import pandas as pd
import seaborn as sns
from matplotlib.patches import Patch
from matplotlib.ticker import MaxNLocator

from safl.analysis.metrics import Runs, staleness_by_round, strategy_label
from safl.analysis.replay import round_times
from safl.analysis.style import (
    COLOURS,
    LABELS,
    SPLITS,
    Plot,
    label_rows,
    log_if_wide,
    ordered_colours,
    panels,
    paper_style,
    shared_legend,
)
from safl.learning.splits import shards

_PANELS = ("data_distribution", "number_slow")
_SETTING = ["data_distribution", "number_slow", "proximal_mu", "strategy"]


@paper_style()
def timeline(runs: Runs) -> Plot:
    """Who trains when, with a panel for each run."""
    figure, axes = panels(len(runs), columns=1, size=(6.2, 1.9), sharex=True)
    kinds = {"on time": COLOURS[0], "used in a later round": COLOURS[1], "still open": "0.8"}
    for panel, run in zip(axes, runs, strict=True):
        experiment, end = run.experiment, run.rounds["time"].max()
        tasks = run.updates[run.updates["sent_at"] < end]
        kind = (tasks["staleness"] > 0).astype(int).where(tasks["outcome"] == "aggregated", 2)
        lengths = np.fmin(tasks["duration"], end - tasks["sent_at"])
        colours = [list(kinds.values())[index] for index in kind]
        panel.barh(tasks["client"], lengths, 0.7, tasks["sent_at"], color=colours, ec="white")
        panel.vlines(run.rounds["time"], -0.6, experiment.num_clients - 0.4, "black", lw=0.8)
        label = strategy_label(experiment)
        name = f"{experiment.name}, {label}" if label.startswith("M = ") else label
        title = f"{name}: {len(run.rounds)} rounds in {end:.1f} s"
        panel.set(title=title, ylabel="Client", yticks=range(experiment.num_clients))
        panel.invert_yaxis()
    axes[-1].set_xlabel("Time (s)")
    handles = [Patch(color=colour, label=kind.capitalize()) for kind, colour in kinds.items()]
    line = axes[0].plot([], [], "k|", markersize=9, label="Aggregation")
    figure.legend(handles=[*handles, *line], loc="outside upper center", ncols=4, frameon=False)
    return Plot(figure, runs.updates[["strategy", "client", "sent_at", "duration", "staleness"]])


@paper_style()
def curves(runs: Runs, metric: str, by_mu: bool = False) -> Plot:
    """`metric` against time: a panel for each split and slow count, and a line for each M.

    With `by_mu`, a panel for each M and a line for each μ.
    """
    rounds = runs.lines(*_PANELS, *["proximal_mu", "name"] * by_mu).rounds
    line = rounds["proximal_mu"].map("μ = {:g}".format) if by_mu else rounds["strategy"]
    title = _panel_titles(runs, rounds) + (", " + rounds["strategy"] if by_mu else "")
    colours = ordered_colours(line)
    # Later lines are thinner, so that lines with the same schedule all show.
    widths = dict(zip(line.unique(), np.linspace(2.6, 0.9, line.nunique()), strict=True))
    figure, axes = panels(title.nunique(), sharey=True)
    for panel, (name, shown) in zip(axes, rounds.groupby(title, sort=False), strict=True):
        for label, points in shown.groupby(line, sort=False):
            seeds = points.dropna(subset=metric).groupby("round")
            time, values = seeds["time"].mean(), seeds[metric]
            dashes = (3, 2) if label == "FedAvg" else ()
            panel.plot(
                time,
                values.mean(),
                color=colours[label],
                lw=widths[label],
                dashes=dashes,
                label=label,
            )
            panel.fill_between(
                time, values.min(), values.max(), color=colours[label], alpha=0.15, lw=0
            )
        panel.set(title=name, xlabel="Time (s)", xlim=(0, 1.03 * rounds["time"].max()))
    if metric == "loss":
        log_if_wide(axes, rounds["loss"])
    label_rows(axes, LABELS[metric])
    shared_legend(figure, axes)
    return Plot(figure, rounds[[*_SETTING, "run_id", "round", "time", metric]])


@paper_style()
def against_degree(runs: Runs, metrics: Sequence[str]) -> Plot:
    """A panel for each metric against M, with a line for each split and slow count."""
    lines = runs.lines(*_PANELS)
    summary, plain = lines.summary(), [strategy_label(run.experiment) for run in lines]
    remarks = list(map(str.removeprefix, summary["strategy"], plain))
    summary = summary.assign(
        line=_panel_titles(runs, summary) + remarks,
        M=pd.Series(plain).str.removeprefix("M = ").replace("FedAvg", "Fed-\nAvg"),
    )
    if all(label.startswith("M = ") for label in plain):  # a number line, then
        summary["M"] = summary["semiasync_deg"]
    colours = ordered_colours(summary["line"])
    figure, axes = panels(len(metrics))
    for panel, metric in zip(axes, metrics, strict=True):
        sns.lineplot(
            summary,
            x="M",
            y=metric,
            hue="line",
            style="line",
            palette={name: tuple(colours[name]) for name in summary["line"]},
            markers=True,
            dashes=False,
            errorbar=("pi", 100),
            ax=panel,
        )
        panel.set(xlabel="M (replies that end a round)", ylabel=LABELS[metric])
        top = max(1e-9, summary[metric].max())
        panel.set_ylim(-0.04 * top, 1.08 * top)
        panel.tick_params(axis="x", labelsize=7.5)
        panel.xaxis.set_major_locator(MaxNLocator(integer=True))
    shared_legend(figure, axes)
    return Plot(figure, summary[[*_SETTING, "run_id", *metrics]])


def participation(runs: Runs) -> Plot:
    """Aggregated updates by client and M. Slow clients are the first ones."""
    return _heatmaps(
        runs, runs.lines(*_PANELS).clients, "client", "participation", "Aggregated updates"
    )


def staleness(runs: Runs) -> Plot:
    """Each round's summed staleness, by M."""
    sums = runs.lines(*_PANELS).join(staleness_by_round)
    return _heatmaps(runs, sums, "round", "staleness", "Summed staleness\n(rounds)")


@paper_style()
def labels_by_client(runs: Runs) -> Plot:
    """How the Dirichlet split deals out the classes, in the first run at each α."""
    firsts = {run.experiment.dirichlet_alpha: run.experiment for run in reversed(runs)}
    figure, axes = panels(len(firsts), size=(5 if len(firsts) == 1 else 3.6, 2.4))
    numbers = []
    for panel, (alpha, experiment) in zip(axes, sorted(firsts.items()), strict=True):
        labels, classes = experiment.dataset.sorted_labels(), len(experiment.dataset.rows_per_class)
        counts = pd.DataFrame(
            np.bincount(labels[np.concatenate(shard)], minlength=classes)
            for shard in shards(experiment)
        ).rename_axis(index="Client", columns="Class")
        sns.heatmap(counts.T, cmap="viridis", vmin=0, cbar_kws={"label": "Examples"}, ax=panel)
        panel.set_title(f"Dirichlet split, α = {alpha:g}")
        panel.tick_params(axis="y", rotation=0)
        numbers.append(counts.add_prefix("class_").reset_index().assign(alpha=alpha))
    return Plot(figure, pd.concat(numbers))


@paper_style()
def size_against_participation(runs: Runs) -> Plot:
    """Each fast client's shard size against its aggregated updates, with every seed shown."""
    fast = runs.lines(*_PANELS).clients.query("not slow")
    title, colours = _panel_titles(runs, fast), ordered_colours(fast["strategy"])
    figure, axes = panels(title.nunique(), sharey=True)
    for panel, (name, shown) in zip(axes, fast.groupby(title, sort=False), strict=True):
        for label, points in shown.groupby("strategy", sort=False):
            x, y = points["shard_examples"], points["participation"]
            panel.scatter(x, y, s=9, color=colours[label], label=label)
        panel.set(
            title=name,
            xlabel="Shard size (training examples)",
            ylim=(0, fast["participation"].max() * 1.05),
        )
    label_rows(axes, "Aggregated updates")
    shared_legend(figure, axes)
    return Plot(figure, fast[[*_SETTING, "run_id", "client", "shard_examples", "participation"]])


@paper_style()
def real_against_virtual(runs: Runs) -> Plot:
    """When rounds ended on each real runtime, and when the virtual clock says that they do."""
    times = round_times(runs)
    title = times["runtime"] + ", " + times["strategy"]
    if times["number_slow"].nunique() > 1:
        title += times["number_slow"].map(", {} slow".format)
    figure, axes = panels(title.nunique())
    sources = ["real", "replay", "prediction", "nominal"]
    for panel, (name, shown) in zip(axes, times.groupby(title, sort=False), strict=True):
        for _, of_one_donor in shown.groupby("delays_of"):  # each prediction has its own line
            sns.lineplot(
                of_one_donor,
                x="round",
                y="time",
                hue="source",
                style="source",
                hue_order=sources,
                style_order=sources,
                palette=["black", *COLOURS[:3]],
                markers=bool(times["round"].max() <= 10),  # more would hide the real line
                errorbar=("pi", 100),
                ax=panel,
            )
        panel.set(title=name, xlabel="Round", ylabel="End of the round (s)", ylim=(0, None))
        panel.xaxis.set_major_locator(MaxNLocator(integer=True))
    shared_legend(figure, axes)
    return Plot(figure, times)


@paper_style()
def _heatmaps(runs: Runs, table: pd.DataFrame, across: str, value: str, unit: str) -> Plot:
    means = table.groupby([*_SETTING, across], sort=False, as_index=False)[value].mean()
    title = _panel_titles(runs, means)
    figure, axes = panels(
        title.nunique(), size=(3.3, 1.3 + 0.15 * min(means["strategy"].nunique(), 12))
    )
    for panel, (name, shown) in zip(axes, means.groupby(title, sort=False), strict=True):
        cells = shown.pivot_table(value, "strategy", across, sort=False)
        ticks = -(-cells.shape[1] // 10)
        scale = {"vmin": 0, "vmax": means[value].max(), "cmap": "viridis", "rasterized": True}
        sns.heatmap(
            cells,
            cbar=False,
            xticklabels=ticks,
            yticklabels=-(-len(cells) // 12),
            ax=panel,
            **scale,
        )
        panel.set(title=name, xlabel=across.capitalize(), ylabel="")
        panel.tick_params(rotation=0)
    figure.colorbar(axes[0].collections[0], ax=axes, label=unit)
    return Plot(figure, means)


def _panel_titles(runs: Runs, table: pd.DataFrame) -> pd.Series:
    if runs[0].experiment.fleet_seconds:
        return pd.Series("Replayed fleet", table.index)
    return table["data_distribution"].map(SPLITS) + table["number_slow"].map(", {} slow".format)
