"""SAFA's tables: means over seeds."""

import pandas as pd

from safl.files import resource
from safl.studies.evidence import Evidence
from safl.studies.safa.design import AUTHORS, REAL, SILENT

CELL = ["task", "accounting", "protocol", "crash_prob", "fraction"]
METRICS = [
    *("round_seconds", "distribution_seconds", "effective_update_ratio", "sync_ratio"),
    *("version_variance", "futility", "best_accuracy", "best_loss"),
]


def means(runs: Evidence) -> pd.DataFrame:
    groups = runs.table.groupby([*CELL, "lag_tolerance"], sort=False, dropna=False)
    table = groups[[name for name in METRICS if name in runs.table]].mean()
    spread = groups["round_seconds"].std().rename("round_seconds_sd")
    return pd.concat([groups.size().rename("seeds"), table, spread], axis=1).reset_index()


def by_fraction(runs: Evidence, metric: str) -> pd.DataFrame:
    """In the paper's layout: a row for each crash probability, and a column for each C."""
    table = runs.table.pivot_table(metric, CELL[:-1], "fraction", sort=False)
    return table.rename(columns=lambda fraction: f"{metric}, C = {fraction:g}").reset_index()


def accuracy(runs: Evidence) -> pd.DataFrame:
    """Best accuracy in the paper's layout. Every task has the rows of all, trained or not."""
    table = by_fraction(runs, "best_accuracy").set_index(CELL[:-1])
    every_row = pd.MultiIndex.from_product(map(table.index.unique, CELL[:-1]))
    shown = table.reindex(every_row).map("{:.4f}".format, na_action="ignore")
    return shown.fillna("not trained").reset_index()


def speed_ups(runs: Evidence) -> pd.DataFrame:
    """Each baseline's mean round length as a multiple of SAFA's."""
    keys = ["task", "accounting", "crash_prob", "fraction"]
    lengths = runs.table.pivot_table("round_seconds", keys, "protocol", sort=False)
    baselines = lengths[[name for name in ("FedAvg", "FedCS") if name in lengths]]
    ratios = baselines.div(lengths["SAFA"], axis=0).rename_axis(columns="baseline")
    return ratios.stack().dropna().rename("speed_up").reset_index()


def headlines(runs: Evidence) -> pd.DataFrame:
    """The paper's headline speed-ups, beside ours under each accounting."""
    published = pd.read_csv(resource("data/published") / "safa.csv")
    published["published"] = published.pop("baseline_seconds") / published.pop("safa_seconds")
    keys = ["task", "baseline", "crash_prob", "fraction"]
    ours = speed_ups(runs).pivot_table("speed_up", keys, "accounting", sort=False)
    ours = ours[[name for name in (AUTHORS, REAL, SILENT) if name in ours]]
    return published.merge(ours.reset_index(), on=keys)


def finding(runs: Evidence) -> str:
    rows = headlines(runs).query("task == 2 and baseline == 'FedAvg'")
    if rows.empty or REAL not in rows.dropna(axis=1):
        return "These runs do not include the cell of the paper's 27×."
    row = rows.iloc[0]
    how = {
        AUTHORS: "under the authors' accounting",
        REAL: "on a real server loop, which hears of each crash",
        SILENT: "on that loop when crashes are silent",
    }
    ours = [f"**{row[name]:.1f}×** {words}" for name, words in how.items() if name in row.dropna()]
    ratios = speed_ups(runs).query("baseline == 'FedAvg'")
    theirs, every_cell = (
        ratios["speed_up"][ratios["accounting"] == name] for name in (AUTHORS, REAL)
    )
    cell = runs.where(task=2, protocol="SAFA", accounting=REAL, **row[["crash_prob", "fraction"]])
    return (
        f"On Task 2, with crash probability {row['crash_prob']:g} and C = {row['fraction']:g}, the "
        f"paper's FedAvg round is {row['published']:.1f} times as long as SAFA's. We find "
        f"{'; '.join(ours)}. The real SAFA gains by letting tasks span rounds, and in that cell "
        f"throws away {cell.table['futility'].mean():.0%} of its clients' work. Over all "
        f"{len(every_cell)} cells the median ratio is {theirs.median():.2f} under the authors' "
        f"accounting and {every_cell.median():.2f} on the real loop, where SAFA's round is the "
        f"longer one in {(every_cell < 1).sum()}."
    )
