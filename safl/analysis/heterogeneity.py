"""Arrivals under AFL-Sim's model, and learning curves of strategies whose rounds differ."""

import math
from collections.abc import Sequence

import numpy as np
import pandas as pd
import seaborn as sns
from matplotlib.ticker import MaxNLocator
from scipy import stats

from safl.analysis.metrics import Runs, in_force
from safl.analysis.style import (
    COLOURS,
    LABELS,
    Plot,
    label_rows,
    panels,
    paper_style,
    shared_legend,
)
from safl.fleet.speeds import client_rates
from safl.store.record import Run

_SYMBOLS = {"dirichlet_alpha": "α", "client_rate_std": "σ"}
_MOMENTS = 41


@paper_style()
def arrivals(runs: Runs) -> Plot:
    """When each client's replies come, with a panel for each run."""
    figure, axes = panels(len(runs), columns=1, size=(6.2, 1.8))
    for panel, run in zip(axes, runs, strict=True):
        experiment, tasks = run.experiment, run.updates.dropna(subset="arrived_at")
        panel.scatter(
            tasks["arrived_at"], tasks["client"], 30, COLOURS[:1], marker="|", linewidths=1
        )
        mode = "Asynchronous"
        if experiment.synchronous:
            mode = f"Synchronous samples of {experiment.degree}, with a line where each round ends"
            panel.vlines(run.rounds["time"], -0.6, experiment.num_clients - 0.4, "0.6", lw=0.6)
        title = f"{mode}; σ = {experiment.client_rate_std:g}: {len(tasks)} replies"
        panel.set(title=title, ylabel="Client", ylim=(experiment.num_clients - 0.4, -0.6))
        panel.yaxis.set_major_locator(MaxNLocator(integer=True))
    axes[-1].set_xlabel("Time (s)")
    numbers = runs.join(lambda run: run.updates[["client", "arrived_at"]].dropna())
    return Plot(figure, numbers[["strategy", "client", "arrived_at"]])


def arrival_laws(runs: Runs) -> pd.DataFrame:
    """Asynchronous arrivals against AFL-Sim's laws. A p-value near 0 would refute its law."""
    return pd.DataFrame(map(_laws, runs))


def _laws(run: Run) -> dict[str, float]:
    experiment, rates = run.experiment, client_rates(run.experiment)
    tasks = run.updates.dropna(subset="arrived_at")
    gaps = np.diff(np.sort(tasks["arrived_at"]), prepend=0)
    counts = np.bincount(tasks["client"], minlength=experiment.num_clients)
    return {
        "client_rate_std": experiment.client_rate_std or 0,
        "run_id": experiment.run_id,
        "arrivals": len(tasks),
        "summed_rate": rates.sum(),
        "observed_rate": 1 / gaps.mean(),
        "p_gaps_exponential": stats.kstest(gaps * rates.sum(), "expon").pvalue,
        "p_shares_follow_rates": stats.chisquare(counts, len(tasks) * rates / rates.sum()).pvalue,
        "mean_rate": rates.mean(),
        "expected_mean_rate": math.exp((experiment.client_rate_std or 0) ** 2 / 2),
    }


@paper_style()
def over_time(runs: Runs, metric: str = "accuracy", by: Sequence[str] = ()) -> Plot:
    """Each strategy's `metric` at each time. The settings in `by` get panels."""
    end = max(run.rounds["time"].max() for run in runs)
    moments = np.linspace(0, end, _MOMENTS)

    def curve(run: Run) -> pd.DataFrame:
        values = in_force(run.rounds["time"], run.rounds[metric], moments)
        title = ", ".join(
            f"{_SYMBOLS.get(key, key)} = {getattr(run.experiment, key)}".removesuffix(".0")
            for key in by
        )
        return pd.DataFrame({"time": moments, metric: values, "panel": title})

    points = runs.lines(*by).join(curve)[["panel", "strategy", "run_id", "time", metric]]
    groups = points.groupby("panel", sort=False)
    figure, axes = panels(len(groups), sharey=True, sharex=True)
    lines = {"hue": "strategy", "style": "strategy", "palette": "colorblind"}
    for panel, (title, shown) in zip(axes, groups, strict=True):
        sns.lineplot(shown, x="time", y=metric, errorbar=("pi", 100), ax=panel, **lines)
        panel.set(title=title, xlabel="Time (s)", ylabel="")
    label_rows(axes, LABELS[metric])
    shared_legend(figure, axes)
    return Plot(figure, points)


def effects(runs: Runs) -> pd.DataFrame:
    """Final accuracy and loss by α, σ and strategy: means, and the range over seeds."""
    runs = runs.lines(*_SYMBOLS)
    summary = runs.summary().assign(
        **{name: [getattr(run.experiment, name) for run in runs] for name in _SYMBOLS}
    )
    groups = summary.groupby([*_SYMBOLS, "strategy"], sort=False)
    return groups.agg(
        seeds=("run_id", "size"),
        final_accuracy=("final_accuracy", "mean"),
        lowest_accuracy=("final_accuracy", "min"),
        highest_accuracy=("final_accuracy", "max"),
        final_loss=("final_loss", "mean"),
        jain_index=("jain_index", "mean"),
    ).reset_index()


def finding(runs: Runs) -> str:
    table = effects(runs)
    lines = [
        f"- α = {alpha:g}, σ = {std:g}: "
        + "; ".join(f"{row.strategy} {row.final_accuracy:.1%}" for row in rows.itertuples())
        for (alpha, std), rows in table.groupby(list(_SYMBOLS), sort=False)
    ]
    return "\n".join([f"Final accuracy ({runs.caption}):", "", *lines])
