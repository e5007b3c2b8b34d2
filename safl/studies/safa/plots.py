"""SAFA's figures."""

import pandas as pd
import seaborn as sns
from matplotlib.colors import LogNorm
from matplotlib.ticker import MaxNLocator

from safl.analysis.style import (
    COLOURS,
    Plot,
    label_rows,
    log_if_wide,
    panels,
    paper_style,
    shared_legend,
)
from safl.studies.evidence import Evidence
from safl.studies.safa.design import AUTHORS, PROTOCOLS, REAL
from safl.studies.safa.tables import means, speed_ups

_TITLES = {AUTHORS: "authors' accounting", REAL: "real server"}
_PALETTE = dict(zip(PROTOCOLS, [COLOURS[0], "black", COLOURS[1], COLOURS[2]], strict=True))
_DASHES = dict.fromkeys(PROTOCOLS, "") | {"FedCS": (3, 3)}  # it often lies on FedAvg
_LAG_METRICS = {
    "best_loss": "Best test loss",
    "sync_ratio": "Synchronisation ratio",
    "effective_update_ratio": "Effective update ratio",
    "version_variance": "Version variance",
}


@paper_style()
def speed_up(runs: Evidence) -> Plot:
    """FedAvg's round length over SAFA's in each cell, by task and accounting."""
    ratios = speed_ups(runs).query("baseline == 'FedAvg'")
    tasks, accountings = ratios["task"].unique(), ratios["accounting"].unique()
    figure, axes = panels(len(tasks) * len(accountings), len(tasks), size=(3.0, 2.2))
    scale = {"norm": LogNorm(1 / 60, 60), "cmap": "vlag_r", "annot": True, "fmt": ".1f"}
    places = [(accounting, task) for accounting in accountings for task in tasks]
    for panel, (accounting, task) in zip(axes, places, strict=True):
        shown = ratios[(ratios["accounting"] == accounting) & (ratios["task"] == task)]
        if shown.empty:
            panel.set_axis_off()
            continue
        cells = shown.pivot_table("speed_up", "crash_prob", "fraction")
        sns.heatmap(cells, cbar=False, ax=panel, **scale)
        title = f"Task {task}, {_TITLES[accounting]}"
        panel.set(title=title, xlabel="C", ylabel="Crash probability")
        panel.tick_params(rotation=0)
    figure.suptitle("FedAvg's round length as a multiple of SAFA's")
    return Plot(figure, ratios)


@paper_style()
def losses(runs: Evidence) -> Plot:
    """Test loss by round, for each accounting and crash probability."""
    keys = ["task", "accounting", "crash_prob", "protocol", "run_id"]
    curves = runs.table[[*keys, "losses", "rounds"]].explode("losses").dropna(subset="losses")
    to_go = curves.groupby(level=0).cumcount(ascending=False)
    curves = curves[keys].assign(
        round=curves["rounds"] - to_go, loss=curves["losses"].astype(float)
    )
    curves = curves.reset_index(drop=True)
    groups = curves.groupby(keys[:3], sort=False)
    figure, axes = panels(len(groups), curves["crash_prob"].nunique(), size=(2.5, 2.2), sharey=True)
    for panel, ((task, accounting, crash_prob), shown) in zip(axes, groups, strict=True):
        lines = {"x": "round", "y": "loss", "hue": "protocol", "palette": _PALETTE, "ax": panel}
        sns.lineplot(shown, errorbar=("pi", 100), style="protocol", dashes=_DASHES, **lines)
        if accounting == AUTHORS:  # they average local models only once, at the end
            last = shown.query("protocol == 'Local'")
            panel.scatter(last["round"], last["loss"], s=14, color=_PALETTE["Local"])
        title = f"Task {task}, crashes {crash_prob:g}\n{_TITLES[accounting]}"
        panel.set(title=title, xlabel="Round", ylabel="")
    log_if_wide(axes, curves["loss"])
    label_rows(axes, "Test loss")
    shared_legend(figure, axes)
    return Plot(figure, curves)


@paper_style()
def lag_tolerance(runs: Evidence) -> Plot:
    """Each metric against τ, with a row for each accounting."""
    table = means(runs)
    line = table["crash_prob"].map("crashes {:g}".format) + table["fraction"].map(
        ", C = {:g}".format
    )
    groups = table.assign(line=line).groupby("accounting", sort=False)
    figure, axes = panels(len(groups) * len(_LAG_METRICS), len(_LAG_METRICS), size=(2.3, 2.2))
    remaining = iter(axes)
    for accounting, shown in groups:
        for (metric, label), panel in zip(_LAG_METRICS.items(), remaining, strict=False):
            marks = {"hue": "line", "style": "line", "markers": True, "dashes": False}
            sns.lineplot(
                shown, x="lag_tolerance", y=metric, palette="colorblind", ax=panel, **marks
            )
            panel.set(
                title=_TITLES[accounting].capitalize(), xlabel="Lag tolerance τ", ylabel=label
            )
            panel.xaxis.set_major_locator(MaxNLocator(5, integer=True))
    shared_legend(figure, axes)
    return Plot(
        figure, table[["accounting", "crash_prob", "fraction", "lag_tolerance", *_LAG_METRICS]]
    )


@paper_style()
def bias(evidence: Evidence) -> Plot:
    table: pd.DataFrame = evidence.table
    figure, axes = panels(table["case"].nunique(), sharey=True)
    for panel, ((case, fraction), shown) in zip(
        axes, table.groupby(["case", "fraction"]), strict=True
    ):
        rounds = shown["round"]
        panel.axhline(1, color="black", lw=0.8, label="FedAvg")
        panel.plot(rounds, shown["derived"], color=COLOURS[0], label="Derived here")
        panel.plot(
            rounds, shown["recalled"], "--", color=COLOURS[1], label="The paper's, as recalled"
        )
        panel.plot(rounds, shown["simulation"], "o", ms=4, color=COLOURS[2], label="Simulation")
        panel.set(title=f"Case {case}: C = {fraction:g}", xlabel="Round")
        panel.xaxis.set_major_locator(MaxNLocator(integer=True))
    label_rows(axes, "Bias (fastest over slowest)")
    shared_legend(figure, axes)
    return Plot(figure, table)
