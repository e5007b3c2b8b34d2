"""The leaderboard's figures."""

from typing import Any

import numpy as np
import pandas as pd
import seaborn as sns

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
from safl.speeds import drifting_slow_set
from safl.studies.evidence import Evidence
from safl.studies.leaderboard.design import OURS, RIVALS
from safl.studies.leaderboard.tables import FIXED_M, best_in_hindsight, by_run

_MOMENTS = 31


@paper_style()
def curves(runs: Evidence) -> Plot:
    """Accuracy against time: AutoSaSync, the best of its two groups of rivals, and your own."""
    table = by_run(runs)
    groups = {OURS: [OURS], "best tuned rival": RIVALS, "FedSaSync, best M": FIXED_M}
    lines: dict[str, Any] = groups | {f: [f] for f in table["family"] if f.startswith("Yours")}
    keys = ["scenario", "contender", "run_id"]
    points = pd.concat(
        _curve(run).assign(line=line)
        for line, families in lines.items()
        for run in best_in_hindsight(table, families)[keys].merge(runs.table).itertuples()
    ).reset_index(drop=True)
    scenarios = points.groupby("scenario", sort=False)
    figure, axes = panels(len(scenarios), columns=4 if len(scenarios) > 6 else 3, sharey=True)
    style = {"hue": "line", "style": "line", "palette": dict(zip(lines, COLOURS * 9, strict=False))}
    for panel, (scenario, shown) in zip(axes, scenarios, strict=True):
        sns.lineplot(shown, x="time", y="accuracy", errorbar=("pi", 100), ax=panel, **style)
        panel.axhline(runs.table["target"].iloc[0], color="0.6", lw=0.6, zorder=0)
        panel.set(title=scenario, xlabel="Time (s)", ylabel="")
    label_rows(axes, LABELS["accuracy"])
    shared_legend(figure, axes)
    return Plot(figure, points[["scenario", "line", "contender", "run_id", "time", "accuracy"]])


def _curve(run: Any) -> pd.DataFrame:
    moments = np.linspace(0, run.max_seconds, _MOMENTS)
    labels = {name: getattr(run, name) for name in ("scenario", "contender", "run_id")}
    accuracy = in_force(run.times, run.accuracies, moments)
    return pd.DataFrame({**labels, "time": moments, "accuracy": accuracy})


@paper_style()
def following(runs: Runs) -> Plot:
    """The replies in each round of the first run, beside the number of clients that are fast."""
    experiment, rounds = runs[0].experiment, runs[0].rounds
    starts = np.arange(0, rounds["time"].max(), experiment.drift_seconds)
    slow = [len(drifting_slow_set(experiment, spell)) for spell in range(len(starts))]
    fast = experiment.num_clients - np.array(slow)
    figure, (panel,) = panels(1, size=(6.4, 2.6))
    edges = [*starts, rounds["time"].max()]
    panel.stairs(fast, edges, baseline=None, color="0.3", label="fast clients")
    panel.scatter(rounds["time"], rounds["updates"], 9, COLOURS[:1], label="a round's M", zorder=3)
    panel.set(xlabel="Time (s)", ylabel="Clients", ylim=(0, experiment.num_clients + 1))
    panel.yaxis.get_major_locator().set_params(integer=True)  # type: ignore[call-arg]
    shared_legend(figure, [panel])
    spells = np.searchsorted(starts, rounds["time"]) - 1
    return Plot(figure, rounds[["time", "updates"]].assign(fast_clients=fast[spells]))
