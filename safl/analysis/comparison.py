"""Contenders side by side: estimates over seeds, with their 95% intervals."""

from typing import Any

import numpy as np
import pandas as pd

from safl.analysis.goal import Goal
from safl.analysis.intervals import arithmetic, geometric, margins
from safl.analysis.metrics import has_diverged, in_force
from safl.errors import unknown


def estimates(entries: pd.DataFrame, goal: Goal, baseline: str | None) -> pd.DataFrame:
    """A row for each contender in each scenario, from the `entries` of `labels`."""
    if baseline is not None and baseline not in set(entries["contender"]):
        raise unknown("baseline", str(baseline), entries["contender"].unique())
    scores = entries.join(pd.DataFrame(map(goal.score, entries["run"]), entries.index))
    # One order for all scenarios, so that they share their first contender wherever they can.
    scores["contender"] = pd.Categorical(scores["contender"], scores["contender"].unique())
    rows = []
    for scenario, rivals in scores.set_index("seed").groupby("scenario", sort=False):
        base = rivals[
            rivals["contender"] == (baseline or rivals["contender"].sort_values().iloc[0])
        ]
        for contender, own in rivals.groupby("contender"):
            rows.append({"scenario": scenario, "contender": contender} | _row(own, base, goal))
    table = pd.DataFrame(rows).set_index(["scenario", "contender"])
    return table if entries["scenario"].any() else table.droplevel("scenario")


def mean_curves(entries: pd.DataFrame, metric: str, x: str) -> pd.DataFrame:
    """Each contender's mean `metric` and its interval, wherever one of its seeds measured it.

    Every point is of all the seeds. In time, a run's last model holds after it, unless it diverged.
    """
    curves = []
    for (scenario, contender), own in entries.groupby(["scenario", "contender"], sort=False):
        seeds = [run.rounds.dropna(subset=metric) for run in own["run"]]
        first = np.max([rounds[x].min() for rounds in seeds])
        holds = [x == "time" and not has_diverged(run) for run in own["run"]]
        last = np.where(holds, np.inf, [rounds[x].max() for rounds in seeds]).min()
        moments = np.unique(np.concatenate([rounds[x] for rounds in seeds]))
        moments = moments[(first <= moments) & (moments <= last)]
        values = np.array([in_force(rounds[x], rounds[metric], moments) for rounds in seeds])
        mean, half = values.mean(0), margins(values)
        labels = {"scenario": scenario, "contender": contender, "seeds": len(seeds)}
        band = {"low": mean - half, "high": mean + half}
        curves.append(pd.DataFrame(labels | {x: moments, metric: mean} | band))
    return pd.concat(curves, ignore_index=True)


def _row(own: pd.DataFrame, base: pd.DataFrame, goal: Goal) -> dict[str, Any]:
    final = _columns(f"final_{goal.metric}", arithmetic(own["final"]))
    diverged = {"diverged": own["diverged"].sum()}
    if goal.target is None:
        return final | {"seeds": len(own)} | diverged
    ratios = (base["seconds"] / own["seconds"]).dropna()  # the index pairs them by seed
    return {
        **_columns("seconds", geometric(own["seconds"].dropna())),
        **_columns("speedup", geometric(ratios)),
        **final,
        **_columns("client_seconds", geometric(own["client_seconds"].dropna())),
        **_columns("models_sent", geometric(own["models_sent"].dropna())),
        "seeds": len(own),
        "pairs": len(ratios),
        "misses": own["seconds"].isna().sum(),
        **diverged,
    }


def _columns(name: str, estimate: tuple[float, float, float]) -> dict[str, float]:
    return dict(zip([name, f"{name}_low", f"{name}_high"], estimate, strict=True))
