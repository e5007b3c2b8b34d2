"""The papers' tables: means over seeds, with the published value beside each of ours."""

from collections.abc import Sequence

import pandas as pd

from safl.analysis.metrics import (
    MOMENTS,
    TARGETS,
    Runs,
    accuracy_at,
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
    return _beside(ours, ours.assign(dataset_name=ours["dataset_name"].replace(stand_in)), paper)


def _beside(ours: pd.DataFrame, wanted: pd.DataFrame, paper: str) -> pd.DataFrame:
    published = pd.read_csv(resource("data/published") / f"{paper}.csv")
    keys = [key for key in _KEYS if key in published]
    theirs = wanted[keys].merge(published, how="left").drop(columns=keys).add_prefix("published_")
    titles = {name: spec.title for name, spec in DATASETS.items()}
    return ours.join(theirs).assign(
        data=ours["dataset_name"].map(titles), published_on=wanted["dataset_name"].map(titles)
    )


def _show(table: pd.DataFrame, labels: list[str], metrics: list[str]) -> pd.DataFrame:
    """The labels, then each metric and, where there is one, its published value."""
    columns = [*labels, "strategy", "seeds"]
    for metric in metrics:
        columns += [name for name in (metric, f"published_{metric}") if name in table]
    return table[columns]


def preprint_rounds(runs: Runs) -> pd.DataFrame:
    """Round lengths and updates per round, beside the authors' logs."""
    metrics = ["round_seconds", "fewest_updates", "most_updates"]
    return _show(
        with_published(runs.summary(), "preprint"), ["data", "published_on", "number_slow"], metrics
    )


def preprint_efficiency(runs: Runs) -> pd.DataFrame:
    """Tables 3 and 4. Our ratio to each cell is `loss_drop_ratio` divided by `time_ratio`."""
    table = with_published(runs.summary(), "preprint")
    theirs = table["published_first_loss"] - table["published_final_loss"]
    table = table.assign(
        ratio=table["loss_drop_per_second"] / table["published_loss_drop_per_second"],
        loss_drop_ratio=(table["first_loss"] - table["final_loss"]) / theirs,
        time_ratio=table["total_seconds"] / table["published_total_seconds"],
    )
    metrics = ["loss_drop_per_second", "ratio", "loss_drop_ratio", "time_ratio"]
    metrics += ["total_seconds", "final_loss"]
    return _show(table, ["data", "published_on", "number_slow"], metrics)


def efficiency(runs: Runs, targets: tuple[float, ...]) -> pd.DataFrame:
    """The article's table. Each `_n` counts the seeds that reached that target."""
    metrics = ["final_loss_per_second", "final_accuracy", "final_accuracy_sd", "best_accuracy"]
    for target in targets:
        metrics += [article_time(target), f"{article_time(target)}_n"]
    metrics += [f"accuracy_{at}s_after_round_1" for at in MOMENTS]
    labels = ["data", "published_on", "data_distribution", "number_slow"]
    table = _show(with_published(article_summary(runs, targets), "article"), labels, metrics)
    return table.drop(columns=[name for name in table if _is_empty_quote(table[name])])


def _is_empty_quote(column: pd.Series) -> bool:
    return str(column.name).startswith("published_") and column.isna().all()


def scheduler(runs: Runs) -> pd.DataFrame:
    """A fleet of another size stands beside the published row with the nearest shares of N."""
    ours = over_seeds(runs.summary())

    def even_share_of_20(column: str, lowest: int, highest: int) -> pd.Series:
        return (
            (2 * (10 * ours[column] / ours["num_clients"]).round())
            .clip(lowest, highest)
            .astype(int)
        )

    degrees = even_share_of_20("semiasync_deg", 8, 20).map("M = {}".format)
    wanted = ours.assign(
        dataset_name=CIFAR10,
        data_distribution="iid",
        num_clients=20,
        number_slow=even_share_of_20("number_slow", 0, 10),
        strategy=degrees.where(ours["name"] != "FedAvg", "FedAvg"),
    )
    table = _beside(ours, wanted, "article")
    table["published_for"] = (
        wanted["number_slow"].map("{} of 20 slow, ".format) + wanted["strategy"]
    )
    metrics = ["published_for", "polling_calls", "overhead_pct", "server_cpu_pct"]
    return _show(table, ["num_clients", "number_slow"], [*metrics, "replies_per_second"])


def ours(runs: Runs, metrics: list[str], targets: tuple[float, ...] = ()) -> pd.DataFrame:
    """Metrics for which the papers publish no table."""
    table = over_seeds(runs.summary(targets or TARGETS))
    labels = [name for name in ("data_distribution", "proximal_mu") if table[name].nunique() > 1]
    times = [time_column(target) + suffix for target in targets for suffix in ("", "_n")]
    labels += [] if runs[0].experiment.fleet_seconds else ["number_slow"]
    return _show(table, labels, [*metrics, *times])
