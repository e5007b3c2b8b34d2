"""Our means over seeds, beside the values that the FedSaSync papers publish."""

from collections.abc import Sequence

import pandas as pd

from paper.claims import Evidence, NotTested
from safl import Runs
from safl.analysis.metrics import (
    MOMENTS,
    TARGETS,
    accuracy_at,
    by_setting,
    over_seeds,
    time_column,
    time_to_accuracy,
)
from safl.files import resource
from safl.learning.catalog import CIFAR10, DATASETS, MNIST, MNIST_5K

_KEYS = ["dataset_name", "data_distribution", "num_clients", "number_slow", "strategy"]


def article_time(target: float) -> str:
    return f"{time_column(target)}_after_round_1"


def article_summary(runs: Runs, targets: Sequence[float] = TARGETS) -> pd.DataFrame:
    """The summary, with the article's times too, which leave out the first round."""

    def after_round_1(rounds: pd.DataFrame) -> dict[str, float]:
        later = rounds.assign(time=rounds["time"] - rounds["time"].min())
        times = {article_time(target): time_to_accuracy(later, target) for target in targets}
        return times | {f"accuracy_{at}s_after_round_1": accuracy_at(later, at) for at in MOMENTS}

    return runs.summary(targets).join(pd.DataFrame(after_round_1(run.rounds) for run in runs))


def with_published(summary: pd.DataFrame, paper: str) -> pd.DataFrame:
    """Our means with `published_` columns, and in `published_on` the data that those are from.

    Runs on mnist-5k stand beside the preprint's MNIST and the article's CIFAR-10.
    """
    ours = over_seeds(summary)
    stand_in = {MNIST_5K: MNIST if paper == "preprint" else CIFAR10}
    return beside(ours, ours.assign(dataset_name=ours["dataset_name"].replace(stand_in)), paper)


def beside(ours: pd.DataFrame, wanted: pd.DataFrame, paper: str) -> pd.DataFrame:
    published = pd.read_csv(resource("data/published") / f"{paper}.csv")
    keys = [key for key in _KEYS if key in published]
    theirs = wanted[keys].merge(published, how="left").drop(columns=keys).add_prefix("published_")
    titles = {name: spec.title for name, spec in DATASETS.items()}
    return ours.join(theirs).assign(
        data=ours["dataset_name"].map(titles), published_on=wanted["dataset_name"].map(titles)
    )


def evidence(runs: Runs, paper: str = "article", targets: Sequence[float] = ()) -> Evidence:
    """All seeds together, and each alone on the settings that have every seed.

    Its tables also have the papers' symbols `F` and `M`, and `fedavg`. They have times to the
    article's accuracies, and to any other `targets`.
    """
    if not runs:
        return Evidence(pd.DataFrame(), [], "")

    def means(summary: pd.DataFrame) -> pd.DataFrame:
        table = with_published(summary, paper)
        fast = table["num_clients"] - table["number_slow"]
        return table.assign(fedavg=table["name"] == "FedAvg", F=fast, M=table["semiasync_deg"])

    summary = article_summary(runs, sorted({*TARGETS, *targets}))
    counts = by_setting(summary)["run_id"].transform("size")
    seeds = summary[counts == counts.max()].groupby("run_id")
    return Evidence(means(summary), [means(table) for _, table in seeds], runs.caption)


def on_cifar(means: pd.DataFrame) -> pd.DataFrame:
    """For a claim about CIFAR-10: its rows, with a time to 50% only where most seeds got there."""
    cifar, time = means[means["dataset_name"] == CIFAR10], article_time(0.5)
    if cifar.empty:
        raise NotTested("It is about learning on CIFAR-10, which these runs did not train on.")
    return cifar.assign(**{time: cifar[time].where(2 * cifar[f"{time}_n"] > cifar["seeds"])})
