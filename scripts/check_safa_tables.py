"""Checks the SAFA authors' accounting against all 180 round lengths in their workbook.

    python scripts/check_safa_tables.py FOLDER

FOLDER has safa.csv (task, metric, protocol, crash_prob, fraction, value) and the authors' speeds
in clients_perf_{5,100,500}.csv. A published value is a hit if it is within 2.5 standard deviations
of our 20 shard draws, plus 1%, of their mean.
"""

import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import pandas as pd

from safl.store.store import Store
from safl.studies.safa.design import AUTHORS, TASKS, SafaDesign
from safl.studies.safa.outcomes import RECIPE

DRAWS, REQUIRED_SHARE = 20, 0.85
PROTOCOLS = ("SAFA", "FedAvg", "FedCS")
TASK_NUMBERS = {"boston": 1, "mnist": 2, "kdd": 3}
METRICS = {"round_length": "round_seconds", "t_dist": "distribution_seconds"}
CELL = ["task", "protocol", "crash_prob", "fraction"]


def hits(folder):
    speeds = {
        number: pd.read_csv(folder / f"clients_perf_{task.settings['num_clients']}.csv")
        .pop("batches_per_second")
        .tolist()
        for number, task in TASKS.items()
    }
    draws = dict.fromkeys(TASKS, DRAWS)
    design = SafaDesign(draws, protocols=PROTOCOLS, accountings=[AUTHORS], speeds=speeds)
    with TemporaryDirectory() as scratch:
        (runs,) = RECIPE.collect([design], Store(Path(scratch)))
    ours = runs.table.melt(CELL, list(METRICS.values()), "metric", "ours")
    ours = ours.groupby([*CELL, "metric"])["ours"].agg(["mean", "std"]).reset_index()
    published = pd.read_csv(folder / "safa.csv")
    published["task"] = published["task"].map(TASK_NUMBERS)
    published["metric"] = published["metric"].map(METRICS)
    published["protocol"] = published["protocol"].map({name.lower(): name for name in PROTOCOLS})
    both = ours.merge(published)
    band = 2.5 * both["std"] + 0.01 * both["value"]
    return both.assign(hit=(both["value"] - both["mean"]).abs() <= band)


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    table = hits(Path(sys.argv[1]))
    print(table.pivot_table("hit", ["metric", "protocol"], "task", aggfunc="sum", margins=True))
    lengths = table.query("metric == 'round_seconds'")["hit"]
    print(
        f"{lengths.sum()} of {len(lengths)} round lengths are in the band ({lengths.mean():.0%})."
    )
    sys.exit(int(not (len(lengths) == 180 and lengths.mean() >= REQUIRED_SHARE)))
