"""Tunes the leaderboard's contenders on mnist-5k, and writes figures/paper/leaderboard_tuning.md.

Every setting in a strategy's grid plays one scenario. The best two for each M (or staleness rule,
or fraction) then play three more. The best two of those also try higher client rates, as every
winner had the grid's highest. The chosen one has the lowest mean log error over its four runs.
"""

from ast import literal_eval
from dataclasses import replace
from itertools import product
from pathlib import Path

import numpy as np
import pandas as pd

from safl.store.store import Store
from safl.studies.leaderboard.design import OURS, Contender, Contest
from safl.studies.leaderboard.outcomes import RECIPE
from safl.studies.text import as_markdown

RATES, HIGHER_RATES = (0.5, 1, 1.5), (2.2, 3.2)
MOMENTA = [{"server_momentum": each} for each in (0.3, 0.6, 0.8)]
# The last axis of each is the one whose values all get through to the second stage.
GRIDS = {
    OURS: {"rate": RATES},
    "FedAvgM": {
        "rate": RATES,
        "server_learning_rate": (0.5, 1),
        "strategy_options": MOMENTA,
        "semiasync_deg": (4, 10, 16),
    },
    "FedBuff": {
        "rate": RATES,
        "server_learning_rate": (0.25, 0.5, 1, 2),
        "semiasync_deg": (2, 5, 10, 16),
    },
    "CA2FL": {
        "rate": RATES,
        "server_learning_rate": (0.12, 0.25, 0.5, 1),
        "semiasync_deg": (2, 5, 10, 16),
    },
    "FedAsync": {
        "rate": RATES,
        "server_learning_rate": (0.1, 0.3, 0.6, 0.9),
        "staleness_decay": ("constant", "polynomial", "hinge"),
    },
    "AFL-Sim": {"rate": RATES, "server_learning_rate": (0.5, 1), "semiasync_deg": (3,)},
    "AREA": {"rate": RATES, "server_learning_rate": (0.5, 1), "semiasync_deg": (3,)},
    "FedSA": {"rate": RATES, "server_learning_rate": (1, 1.5), "semiasync_deg": (12,)},
    "SAFA": {"rate": RATES, "server_learning_rate": (1, 1.5), "fraction_train": (0.5,)},
}
FIRST = Contest(seconds=20, scenarios=["two speeds"], seeds=1, first_run_id=1)
SECOND = ("two speeds", "two speeds, Dirichlet", "lognormal", "slow-only labels")
STORE = Store(Path("data/runs/paper"), precious=True)


def log_error(run):
    moments = np.linspace(0, run["max_seconds"], 100)
    return np.log(1 - np.interp(moments, [0, *run["times"]], [0.1, *run["accuracies"]])).mean()


def scores(entries, scenarios):
    (runs,) = RECIPE.collect([replace(FIRST, entries=entries, scenarios=scenarios)], STORE)
    return runs.table.apply(log_error, axis=1).groupby(runs.table["contender"]).mean().sort_values()


def tune(name):
    def entries(points):
        return {str(point): Contender(name, {"name": name, **point}) for point in points}

    grid = GRIDS[name]
    points = [dict(zip(grid, values, strict=True)) for values in product(*grid.values())]
    first = scores(entries(points), FIRST.scenarios)
    best = first.groupby(lambda label: literal_eval(label)[list(grid)[-1]]).head(2).index
    second = scores(entries(map(literal_eval, best)), SECOND)
    faster = [literal_eval(label) | {"rate": r} for label in second.index[:2] for r in HIGHER_RATES]
    third = scores(entries(faster), SECOND)
    final = pd.concat([second, third])
    return {
        "strategy": name,
        "settings_tried": len(first) + len(third),
        "runs": len(first) - len(second) + len(final) * len(SECOND),
        "chosen": final.idxmin(),
        "typical_error": np.exp(final.min()),
    }


if __name__ == "__main__":
    table = as_markdown(pd.DataFrame(map(tune, GRIDS)))
    caption = (
        "Data: mnist-5k; 20 clients; virtual clock; 1 seed, which the leaderboard does not use."
    )
    Path("figures/paper/leaderboard_tuning.md").write_text(f"{caption}\n\n{table}")
    print(table)
