"""Checks the SAFA authors' accounting against all 180 round lengths in their workbook.

    python scripts/check_safa_tables.py FOLDER

FOLDER has safa.csv (task, metric, protocol, crash_prob, fraction, value) and the authors' speeds
in clients_perf_{5,100,500}.csv. A published value is a hit if it is within 2.5 standard deviations
of our 20 shard draws, plus 1%, of their mean.
"""

import sys
from pathlib import Path

import pandas as pd

import safl
from safl.files import resource

sys.path.insert(0, str(resource("notebooks")))

from paper import safa

DRAWS, REQUIRED_SHARE = 20, 0.85
PROTOCOLS = ("SAFA", "FedAvg", "FedCS")
TASK_NUMBERS = {"boston": 1, "mnist": 2, "kdd": 3}
METRICS = {"round_length": "round_seconds", "t_dist": "distribution_seconds"}
CELL = ["task", "protocol", "crash_prob", "fraction"]


def grid(folder, task):
    file = folder / f"clients_perf_{safa.TASKS[task].settings['num_clients']}.csv"
    base = safa.task(task, pd.read_csv(file)["batches_per_second"].tolist(), train=False)
    fractions = (0.1, 0.3, 0.5, 0.7, 1.0)
    return [safa.protocol(base, name, fraction) for name in PROTOCOLS for fraction in fractions]


def hits(folder):
    cells = [each for task in safa.TASKS for each in grid(folder, task)]
    axes = {"crash_prob": (0.1, 0.3, 0.5, 0.7), "run_id": range(1, DRAWS + 1)}
    runs = safa.labelled(authors=safl.outcomes(cells, keep=safa.AS_THE_AUTHORS, store=None, **axes))
    ours = runs.melt(CELL, list(METRICS.values()), "metric", "ours")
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
