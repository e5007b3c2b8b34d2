"""Tables and phrases about learning, made from the means of `paper.published.evidence`."""

from collections.abc import Sequence

import pandas as pd

from paper.published import article_time
from safl.analysis.metrics import MOMENTS
from safl.analysis.style import full_names


def quoted(means: pd.DataFrame, labels: list[str], metrics: list[str]) -> pd.DataFrame:
    """The labels, then each metric and, where there is one, its published value."""
    columns = [*labels, "strategy", "seeds"]
    for metric in metrics:
        quote = f"published_{metric}"
        columns += [metric, quote] if quote in means and means[quote].notna().any() else [metric]
    return means[columns]


def efficiency(means: pd.DataFrame, targets: Sequence[float]) -> pd.DataFrame:
    """The article's table. Each `_n` counts the seeds that reached that target."""
    metrics = ["final_loss_per_second", "final_accuracy", "final_accuracy_sd", "best_accuracy"]
    for target in targets:
        metrics += [article_time(target), f"{article_time(target)}_n"]
    metrics += [f"accuracy_{at}s_after_round_1" for at in MOMENTS]
    return quoted(means, ["data", "published_on", "data_distribution", "number_slow"], metrics)


def first_data(means: pd.DataFrame) -> pd.DataFrame:
    return means[means["dataset_name"] == means["dataset_name"].iloc[0]]


def main_fleet(means: pd.DataFrame) -> pd.DataFrame:
    """The rows of the first data set in which the share of slow clients is nearest to a fifth."""
    means = first_data(means)
    fifth = means["num_clients"].max() / 5
    slow = min(means["number_slow"], key=lambda count: (not count, abs(count - fifth)))
    return means[means["number_slow"] == slow]


def about(means: pd.DataFrame, caption: str) -> str:
    """The caption of a table that shows only these rows of one data set."""
    first = means.iloc[0]
    fleet = f" with {first['number_slow']} slow clients" * (means["number_slow"].nunique() == 1)
    other = f". Published values are for {first['published_on']}"
    other *= first["published_on"] != first["data"]
    return f"{caption}. Shown here: {first['data']}{fleet}{other}"


def with_quote(means: pd.DataFrame, metric: str, style: str) -> pd.Series:
    """Our value as text, with any published one in brackets."""
    ours = means[metric].map(f"{{:{style}}}".format).where(means[metric].notna(), "–")
    theirs = means.get(f"published_{metric}", pd.Series(index=means.index, dtype=float))
    return ours + theirs.map(f" ({{:{style}}})".format).where(theirs.notna(), "")


def seconds_to(means: pd.DataFrame, target: float) -> pd.Series:
    """As `with_quote`. A dash means that no seed reached the target, and a † that only some did."""
    time = article_time(target)
    only_some = means[f"{time}_n"].between(0, means["seeds"], inclusive="neither")
    return with_quote(means, time, ".0f") + only_some.map({True: " †", False: ""})


def by_slow_count(means: pd.DataFrame, cells: pd.Series) -> pd.DataFrame:
    """`cells` with a row for each contender and a column for each number of slow clients."""
    table = pd.DataFrame({"Strategy": full_names(means), "slow": means["number_slow"], "x": cells})
    wide = table.pivot_table("x", "Strategy", "slow", aggfunc="first", sort=False)
    return wide.sort_index(axis="columns").add_suffix(" slow").reset_index()


def reaches(row: pd.Series, time: str, target: float) -> str:
    """A phrase for the `time` to a target, which counts the seeds that missed it."""
    reached, goal = row[f"{time}_n"], f"{100 * target:g}%"
    if not reached:
        return f"does not reach {goal}"
    some = f" on {reached} of {row['seeds']} seeds" * bool(reached < row["seeds"])
    return f"reaches {goal} in {row[time]:.0f} s{some}"
