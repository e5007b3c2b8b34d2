"""The leaderboard's tables. A run that misses the target counts with its whole length."""

import math
from collections.abc import Collection
from typing import Any

import numpy as np
import pandas as pd

from safl.analysis.intervals import geometric, margin
from safl.analysis.metrics import first_reached, in_force
from safl.studies.evidence import Evidence
from safl.studies.leaderboard.design import ABLATED, OURS, RIVALS, UNHURRIED, UNSTEADY

FIXED_M = ("FedSaSync", "FedAvg")
_MEASURES = (
    *("seconds_to_target", "accuracy_at_a_third", "final_accuracy", "worst_class_accuracy"),
    *("client_seconds_to_target", "megabytes_to_target"),
)


def by_run(runs: Evidence) -> pd.DataFrame:
    labels = runs.table[["scenario", "contender", "family", "run_id", "worst_class_accuracy"]]
    return labels.join(pd.DataFrame(map(_measures, runs.table.itertuples()), index=labels.index))


def _measures(run: Any) -> dict[str, float]:
    times, accuracies = [0, *run.times], [0, *run.accuracies]
    seconds = first_reached(times, accuracies, run.target)
    reached = not math.isnan(seconds)
    until = seconds if reached else math.inf
    return {
        "reached": reached,
        "seconds_to_target": seconds if reached else run.max_seconds,
        "accuracy_at_a_third": in_force(times, accuracies, run.max_seconds / 3),
        "final_accuracy": accuracies[-1],
        "best_accuracy": max(accuracies),
        "client_seconds_to_target": in_force(run.times, run.work_seconds, until),
        "megabytes_to_target": in_force(run.times, run.megabytes, until),
    }


def standings(runs: Evidence) -> pd.DataFrame:
    """Each contender in each scenario: means over seeds, each with its 95% margin."""
    groups = _timed(runs).groupby(["scenario", "contender"], sort=False)
    columns: dict[str, Any] = {"seeds": ("run_id", "size"), "reached": ("reached", "sum")}
    for name in _MEASURES:
        columns |= {name: (name, "mean"), f"{name}_margin": (name, margin)}
    return groups.agg(**columns).reset_index()


def ranking(runs: Evidence) -> pd.DataFrame:
    """Over all scenarios: geometric means of the costs, and means of the accuracies."""

    def overall(own: pd.DataFrame) -> pd.Series:
        seconds, low, high = geometric(own.set_index("run_id")["seconds_to_target"])
        row = {"runs": len(own), "reached": own["reached"].sum(), "seconds_to_target": seconds}
        row |= {"seconds_low": low, "seconds_high": high}
        row |= {name: own[name].mean() for name in _MEASURES[1:4]}
        return pd.Series(row | {name: np.exp(np.log(own[name]).mean()) for name in _MEASURES[4:]})

    table = _timed(runs).groupby("contender").apply(overall)
    order = table.sort_values(["seconds_to_target", "final_accuracy"], ascending=[True, False])
    return order.astype({"runs": int, "reached": int}).reset_index()


def best_in_hindsight(table: pd.DataFrame, families: Collection[str]) -> pd.DataFrame:
    """In each scenario, the runs of whichever such contender was soonest at the target."""
    among = table[table["family"].isin(families)]
    means = among.groupby(["scenario", "contender"])[["seconds_to_target", "final_accuracy"]].mean()
    order = means.sort_values(["seconds_to_target", "final_accuracy"], ascending=[True, False])
    return among.merge(order.groupby("scenario").head(1).index.to_frame(index=False))


def speedups(runs: Evidence) -> pd.DataFrame:
    """How many times sooner AutoSaSync reaches the target than the best of each group."""
    groups = {"FedSaSync": FIXED_M, "rivals": RIVALS, "Levelled": ["Levelled"]}
    return pd.DataFrame(
        {
            "against": group,
            "scenario": scenario,
            "best": pairs["contender"].iloc[0],
            "its_seconds": pairs["seconds_to_target"].mean(),
            "its_misses": (~pairs["reached"]).sum(),
            "our_seconds": pairs["seconds_to_target_ours"].mean(),
            "our_misses": (~pairs["reached_ours"]).sum(),
            **_speedup(pairs),
        }
        for group, families in groups.items()
        for scenario, pairs in _paired(runs, families).groupby("scenario", sort=False)
    )


def ablation(runs: Evidence) -> pd.DataFrame:
    """Each way to choose M with each way to merge, against AutoSaSync over all scenarios."""
    parts = {"FedSaSync": ("best fixed M", "mean of models"), "Levelled": ("best fixed M", "ours")}
    return pd.DataFrame(
        {
            "choice_of_M": choice,
            "merge_rule": rule,
            "runs": len(pairs),
            "reached": pairs["reached"].sum(),
            "final_accuracy": pairs["final_accuracy"].mean(),
            **_speedup(pairs),
        }
        for family, (choice, rule) in ({OURS: ("ours", "ours")} | parts | ABLATED).items()
        if len(pairs := _paired(runs, FIXED_M if family == "FedSaSync" else [family]))
    )


def goals(runs: Evidence) -> pd.DataFrame:
    """What AutoSaSync set out to do, for the goals whose contenders ran."""
    rows = []

    def judge(goal: str, pairs: pd.DataFrame, least: float, each: bool = False) -> None:
        parts = dict(iter(pairs.groupby("scenario"))) if each else {"all": pairs}
        found: list[dict[str, Any]] = [
            {"scenario": name, **_speedup(part)} for name, part in parts.items() if len(part)
        ]
        if found:
            worst = min(found, key=lambda row: row["speedup"])
            rows.append([goal, *worst.values(), worst["speedup"] >= least])

    fixed, levelled = _paired(runs, FIXED_M), _paired(runs, ["Levelled"])
    judge("2× sooner than FedSaSync's best M", fixed, 2)
    judge("in no scenario slower than that", fixed, 1, each=True)
    judge("1.2× sooner than the best tuned rival", _paired(runs, RIVALS), 1.2)
    steady = levelled[~levelled["scenario"].isin(UNSTEADY)]
    judge("within 10% of Levelled's best M on each steady fleet", steady, 1 / 1.1, each=True)
    judge(
        "ahead of that under drift", levelled[levelled["scenario"] == "drift"], 1 + 1e-9, each=True
    )
    if len(pairs := _paired(runs, [UNHURRIED])):
        leads = 100 * (pairs["final_accuracy_ours"] - pairs["best_accuracy"])
        scenario, points = min(leads.groupby(pairs["scenario"]), key=lambda each: each[1].mean())
        mean, half = points.mean(), margin(points)
        goal = "ends within 1 point of FedAvg's best in 50 rounds (points)"
        rows.append([goal, scenario, mean, mean - half, mean + half, mean >= -1])
    table = pd.DataFrame(rows, columns=["goal", "scenario", "measured", "low", "high", "verdict"])
    return table.assign(verdict=table["verdict"].map({True: "met", False: "missed"}))


def _timed(runs: Evidence) -> pd.DataFrame:
    table = by_run(runs)
    return table[table["family"] != UNHURRIED]


def _paired(runs: Evidence, families: Collection[str]) -> pd.DataFrame:
    """The best of those families beside AutoSaSync, seed by seed."""
    table = by_run(runs)
    ours = table[table["family"] == OURS]
    best = best_in_hindsight(table, families)
    return best.merge(ours, on=["scenario", "run_id"], suffixes=("", "_ours"))


def _speedup(pairs: pd.DataFrame) -> dict[str, float]:
    by_seed = pairs.set_index("run_id")
    ratios = by_seed["seconds_to_target"] / by_seed["seconds_to_target_ours"]
    return dict(zip(("speedup", "speedup_low", "speedup_high"), geometric(ratios), strict=True))
