"""Every metric, defined once. docs/results.md lists them."""

import math
from collections.abc import Iterable
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from safl.experiments.experiment import Experiment
from safl.own_code import short_name
from safl.staleness import polynomial
from safl.store.record import Run

TARGETS, MOMENTS = (0.5, 0.58), (15, 25)  # a summary's default accuracies and seconds
Marks = tuple[float, ...]


def over_seeds(summary: pd.DataFrame) -> pd.DataFrame:
    """A row for each setting: `seeds`, and each metric's mean, `_sd` and count of values, `_n`.

    A time to target is the mean of the runs that reached it, so show its `_n` beside it.
    """
    labels = summary.columns[: list(summary).index("total_seconds")]
    groups = by_setting(summary.drop_duplicates(list(labels)).drop(columns="run_id"))
    parts = [groups.mean(), groups.std().add_suffix("_sd"), groups.count().add_suffix("_n")]
    return pd.concat([groups.size().rename("seeds"), *parts], axis=1).copy().reset_index()


def by_setting(summary: pd.DataFrame) -> Any:
    """Its rows, grouped so that a group's runs differ only in their seed."""
    labels = summary.columns[: list(summary).index("total_seconds")]
    return summary.groupby([name for name in labels if name != "run_id"], sort=False, dropna=False)


def strategy_name(experiment: Experiment) -> str:
    return short_name(experiment.name) if experiment.name else "the app's own"


def strategy_label(experiment: Experiment) -> str:
    name = strategy_name(experiment)
    if not experiment.name:
        return name
    has_degree = experiment.fixed_degree is None
    parts = [] if has_degree and experiment.is_plain_mean else [name]
    if experiment.is_built_in:  # a stored run's own code is never imported
        parts += [f"memory {experiment.memory}"] * experiment.strategy.takes("memory")
        parts += ["synchronous"] * experiment.is_synchronous
    parts += [f"{key} = {value}" for key, value in (experiment.strategy_options or {}).items()]
    return ", ".join(parts + [f"M = {experiment.degree}"] * has_degree)


def jain_index(values: Iterable[float]) -> float:
    """1 when all values are equal, and 1/n when one holds everything."""
    amounts = np.array(list(values), dtype=float)
    return (
        float(amounts.sum() ** 2 / (len(amounts) * (amounts**2).sum()))
        if amounts.any()
        else math.nan
    )


def in_force(times: Any, values: Any, moments: Any) -> Any:
    """At each moment, the value that was last measured; NaN before the first."""
    times, values = np.asarray(times, float), np.asarray(values, float)
    measured = ~np.isnan(values)
    return np.append(np.nan, values[measured])[times[measured].searchsorted(moments, "right")]


def first_reached(times: Any, accuracies: Any, target: float) -> float:
    """The first of the times with that accuracy; NaN if there is none."""
    return next(iter(np.asarray(times)[np.asarray(accuracies) >= target - 1e-9]), math.nan)


def time_to_accuracy(rounds: pd.DataFrame, target: float) -> float:
    """Counted from the first dispatch, as every time is."""
    return first_reached(rounds["time"], rounds["accuracy"], target)


def accuracy_at(rounds: pd.DataFrame, seconds: float) -> float:
    return in_force(rounds["time"], rounds["accuracy"], seconds)


def evaluated(run: Run) -> NDArray[np.bool_]:
    """For each round, whether its model was measured, be it with a loss of NaN."""
    loss, accuracy, clients = _columns(run.rounds, "loss", "accuracy", "evaluated_clients")
    return ~np.isnan(loss) | ~np.isnan(accuracy) | (clients > 0)


def has_diverged(run: Run) -> bool:
    """Whether a reply or the loss stopped being finite, or the loss ended above twice its first."""
    if (run.updates["outcome"] == "not_finite").any():
        return True
    losses = run.rounds["loss"].to_numpy()[evaluated(run)]
    if np.isnan(losses).all():  # an app need not report one
        return False
    first, last = losses[~np.isnan(losses)][0], losses[-1]
    return bool(np.isinf(losses).any() or np.isnan(last) or last > first + abs(first))


def by_client(run: Run) -> pd.DataFrame:
    """Each client's aggregated updates, its time at work, and the share of the run spent idle.

    A client idles whenever it does not work on a task, before its first and after its last too.
    """
    updates, length = _tasks(run), run.rounds["time"].max()
    tasks = updates.assign(
        used=updates["outcome"] == "aggregated",
        worked=np.minimum(seconds_at_work(run), length - updates["sent_at"]).clip(lower=0),
    ).groupby("client")
    clients = pd.RangeIndex(run.experiment.num_clients, name="client")
    table = pd.DataFrame(
        {
            "participation": tasks["used"].sum().reindex(clients, fill_value=0),
            "shard_examples": tasks["examples"].max(),
            "training_seconds": tasks["duration"].sum().reindex(clients, fill_value=0),
            "idle_share": (1 - tasks["worked"].sum().reindex(clients, fill_value=0) / length).clip(
                0
            ),
            "mean_staleness": tasks["staleness"].mean(),
        },
        index=clients,
    )
    return table.assign(slow=clients < run.experiment.number_slow).reset_index()


def staleness_by_round(run: Run) -> pd.DataFrame:
    """The summed staleness of each round's aggregated updates, and how many slow clients sent."""
    used = _aggregated(run)
    used = used.assign(slow_updates=used["client"] < run.experiment.number_slow)
    sums = used.groupby(used["aggregated_round"].astype(int))[["staleness", "slow_updates"]].sum()
    return sums.reindex(pd.Index(run.rounds["round"]), fill_value=0).reset_index()


def summarize(run: Run, targets: Marks, moments: Marks) -> dict[str, float]:
    learning = _learning(run, targets, moments)
    pace = _pace(run) | learning | _staleness(run)
    return pace | _fairness(run) | thrift(run) | _scheduler(run)


def seconds_at_work(run: Run) -> pd.Series:
    """For each task. One with no reply lasts until it times out or is replaced, or the run ends."""
    tasks = _tasks(run)
    given_up = tasks.groupby("client")["sent_at"].shift(-1).fillna(run.rounds["time"].max())
    ended = tasks["arrived_at"].fillna(
        given_up.clip(upper=tasks["sent_at"] + run.experiment.timeout)
    )
    return tasks["duration"].fillna(ended - tasks["sent_at"])


def spent_by(run: Run, moments: Any) -> tuple[NDArray[Any], NDArray[Any]]:
    """Up to each moment: the seconds that clients have worked, and the models sent either way."""
    tasks, moments = _tasks(run), np.asarray(moments)[:, None]
    sent = tasks["sent_at"].to_numpy()
    returned = tasks["arrived_at"].where(tasks["outcome"] != "crashed").to_numpy()
    worked = np.clip(moments - sent, 0, seconds_at_work(run).to_numpy())
    return worked.sum(1), (sent < moments).sum(1) + (returned <= moments).sum(1)


def thrift(run: Run) -> dict[str, float]:
    """SAFA's measures of how well a protocol uses its clients."""
    tasks, rounds = _tasks(run), len(run.rounds)
    slots = run.experiment.num_clients * rounds or math.nan
    delivered = tasks[tasks["outcome"].isin(["aggregated", "undrafted"])]
    versions = delivered["sent_round"].groupby(delivered["sent_round"] + delivered["staleness"])
    busy = seconds_at_work(run)[tasks.index]
    wasted = busy * ~tasks["outcome"].isin(["aggregated", "undrafted", "unfinished"])
    by_client = wasted.groupby(tasks["client"]).sum() / busy.groupby(tasks["client"]).sum()
    return {
        "effective_update_ratio": run.rounds["updates"].sum() / slots,
        "sync_ratio": len(tasks[["client", "sent_round"]].drop_duplicates()) / slots,
        "version_variance": versions.var(ddof=0).sum() / (rounds or math.nan),
        "futility": by_client.mean(),
    }


def _pace(run: Run) -> dict[str, float]:
    # The first round includes start-up, and the last waits for everybody.
    lengths, updates = run.rounds["time"].diff().iloc[1:-1], run.rounds["updates"].iloc[1:-1]
    used = run.updates[run.updates["aggregated_round"].between(2, len(run.rounds) - 1)]
    freshness = used["staleness"].map(polynomial())
    return {
        "total_seconds": run.rounds["time"].max(),
        "round_seconds": lengths.mean(),
        "updates_per_round": updates.mean(),
        "fresh_updates_per_second": freshness.sum() / lengths.sum() if lengths.sum() else math.nan,
        "fewest_updates": updates.min(),
        "most_updates": updates.max(),
    }


def _staleness(run: Run) -> dict[str, float]:
    rounds = staleness_by_round(run)
    staleness, with_slow = rounds["staleness"], rounds["slow_updates"] > 0
    gaps = rounds["round"][with_slow].diff()
    return {
        "total_staleness": staleness.sum(),
        "peak_round_staleness": staleness.max(),
        "stale_round_share": (staleness > 0).mean(),
        "mean_staleness": staleness.sum() / max(run.rounds["updates"].sum(), 1),
        "oldest_update": _aggregated(run)["staleness"].max(),
        "staleness_with_slow": staleness[with_slow].mean(),
        "staleness_without_slow": staleness[~with_slow].mean(),
        "slow_gap_rounds": gaps.mean(),
        "slow_gap_sd": gaps.std(),
    }


def _learning(run: Run, targets: Marks, moments: Marks) -> dict[str, float]:
    rounds, total = run.rounds, run.rounds["time"].max()
    first_loss, final_loss = _last(rounds["loss"].head(1)), _last(rounds["loss"])
    return {
        "first_loss": first_loss,
        "final_loss": final_loss,
        "loss_drop_per_second": (first_loss - final_loss) / total if total else math.nan,
        "final_loss_per_second": final_loss / total if total else math.nan,
        "final_accuracy": _last(rounds["accuracy"]),
        "best_accuracy": rounds["accuracy"].max(),
        "accuracy_roughness": rounds["accuracy"].diff().diff().abs().mean(),
        "diverged": has_diverged(run),
        **{time_column(target): time_to_accuracy(rounds, target) for target in targets},
        **{f"accuracy_at_{moment:g}s": accuracy_at(rounds, moment) for moment in moments},
    }


def time_column(target: float) -> str:
    return f"seconds_to_{100 * target:g}pct"


def _fairness(run: Run) -> dict[str, float]:
    clients = by_client(run)
    slow, fast = clients[clients["slow"]], clients[~clients["slow"]]
    used = clients["participation"].sum()
    return {
        "jain_index": jain_index(clients["participation"]),
        "jain_index_fast": jain_index(fast["participation"]),
        "jain_index_slow": jain_index(slow["participation"]),
        "participation_fast": fast["participation"].mean(),
        "participation_slow": slow["participation"].mean(),
        "slow_update_share": slow["participation"].sum() / used if used else math.nan,
        "idle_share": clients["idle_share"].mean(),
        "idle_share_fast": fast["idle_share"].mean(),
        "idle_share_slow": slow["idle_share"].mean(),
        "size_participation_correlation": _rank_correlation(
            fast[["shard_examples", "participation"]]
        ),
    }


def _rank_correlation(pair: pd.DataFrame) -> float:
    return pair.corr(method="spearman").iloc[0, 1]


def _scheduler(run: Run) -> dict[str, float]:
    """Shares of W, the time spent sending and awaiting training replies. Wall clock only."""
    if run.rounds["polls"].isna().all():
        return {}
    sums = run.rounds[["wait_seconds", "polls", "pull_seconds", "cpu_seconds"]].sum()
    return {
        "polling_calls": sums["polls"],
        "overhead_pct": 100 * sums["pull_seconds"] / sums["wait_seconds"],
        "server_cpu_pct": 100 * sums["cpu_seconds"] / sums["wait_seconds"],
        "replies_per_second": run.updates["arrived_at"].count() / sums["wait_seconds"],
    }


def _tasks(run: Run) -> pd.DataFrame:
    return run.updates[run.updates["outcome"] != "duplicate"]


def _aggregated(run: Run) -> pd.DataFrame:
    return run.updates[run.updates["outcome"] == "aggregated"]


def _columns(table: pd.DataFrame, *names: str) -> list[NDArray[Any]]:
    return [table[name].to_numpy() for name in names]


def _last(values: pd.Series) -> float:
    return values.iloc[-1] if len(values) else math.nan
