"""Which M suits a fleet, from its task times alone."""

import math
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from safl.analysis.metrics import Runs
from safl.errors import SaflError
from safl.experiments.experiment import Experiment
from safl.fleet.file import read_fleet
from safl.runs.sweep import run_all

MAX_DEGREES = 100
RATE_TO_KEEP = 0.95


def describe_fleet(fleet_file: Path | str) -> pd.DataFrame:
    """Each client's number in runs, its name in the file, and its task times in seconds."""
    times = {name: pd.Series(s, dtype=float) for name, s in read_fleet(Path(fleet_file)).items()}
    rows = [
        {
            "name": name,
            "tasks": len(s),
            "fastest": s.min(),
            "median": s.median(),
            "slowest": s.max(),
        }
        for name, s in times.items()
    ]
    return pd.DataFrame(rows).rename_axis("client").reset_index()


def try_every_degree(fleet_file: Path | str, tasks_per_client: int = 10, **settings: Any) -> Runs:
    """A run for each M, or for 100 evenly spaced ones. All aggregate about as many updates."""
    if not isinstance(tasks_per_client, int) or not 3 <= tasks_per_client <= 1000:
        raise SaflError(f"tasks_per_client must be from 3 to 1000, not {tasks_per_client!r}.")
    base = Experiment(fleet_file=fleet_file, train=False, **settings)
    clients = base.num_clients
    degrees = np.unique(np.linspace(1, clients, min(clients, MAX_DEGREES)).round()).astype(int)
    experiments = [
        base.replace(
            semiasync_deg=degree, num_server_rounds=math.ceil(tasks_per_client * clients / degree)
        )
        for degree in degrees.tolist()
    ]
    return run_all(experiments, store=None)


def recommend(runs: Runs) -> tuple[int, str]:
    """The largest M that keeps 95% of the best rate of fresh updates, and the reason in words.

    A plain rate would favour M = 1, whose many updates are old. In the FedSaSync article, a
    larger M also ends more accurate.
    """
    table = runs.summary().set_index("semiasync_deg").sort_index()
    rate = table["fresh_updates_per_second"]
    if not rate.max() > 0:
        raise SaflError("These task times give no rate of updates. Are they all 0, or all inf?")
    degree = int(rate[rate >= RATE_TO_KEEP * rate.max()].index.max())
    chosen, synchronous = table.loc[degree], table.iloc[-1]
    reason = (
        f"It is the largest M that keeps {RATE_TO_KEEP:.0%} of the best rate of fresh updates "
        f"({rate[degree]:.3g} a second; the best is {rate.max():.3g}, at M = {rate.idxmax()})."
    )
    if degree == table.index.max():
        return degree, f"{reason} That is FedAvg: this fleet has no stragglers worth leaving out."
    return degree, (
        f"{reason} Rounds take {chosen['round_seconds']:.3g} s against FedAvg's "
        f"{synchronous['round_seconds']:.3g} s, and clients idle for {chosen['idle_share']:.0%} of "
        f"the run against {synchronous['idle_share']:.0%}. The price: updates up to "
        f"{chosen['oldest_update']:.0f} rounds old; Jain's index is {chosen['jain_index']:.2f}."
    )
