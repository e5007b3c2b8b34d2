"""Every metric, defined once. docs/results.md lists them."""

import math
from collections.abc import Callable, Iterable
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
Columns = dict[str, NDArray[Any]]  # on tables as small as a run's, NumPy is far quicker than pandas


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
    loss, accuracy = run.rounds["loss"].to_numpy(), run.rounds["accuracy"].to_numpy()
    return ~np.isnan(loss) | ~np.isnan(accuracy) | (run.rounds["evaluated_clients"].to_numpy() > 0)


def has_diverged(run: Run) -> bool:
    """Whether a reply or the loss stopped being finite, or the loss ended above twice its first."""
    if "not_finite" in run.updates["outcome"].to_numpy():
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
    return pd.DataFrame(_clients(run, _tasks(run)))


def staleness_by_round(run: Run) -> pd.DataFrame:
    """The summed staleness of each round's aggregated updates, and how many slow clients sent."""
    return pd.DataFrame(_merges(run, _tasks(run)))


def summarize(run: Run, targets: Marks, moments: Marks) -> dict[str, float]:
    tasks = _tasks(run)
    pace = _pace(run, tasks) | _learning(run, targets, moments) | _staleness(run, tasks)
    return pace | _fairness(_clients(run, tasks)) | _thrift(run, tasks) | _scheduler(run)


def spent_by(run: Run, moments: Any) -> tuple[NDArray[Any], NDArray[Any]]:
    """Up to each moment: the seconds that clients have worked, and the models sent either way."""
    tasks, moments = _tasks(run), np.asarray(moments)[:, None]
    sent, returned = tasks["sent_at"], tasks["arrived_at"][tasks["outcome"] != "crashed"]
    worked = np.clip(moments - sent, 0, tasks["at_work"])
    return worked.sum(1), (sent < moments).sum(1) + (returned <= moments).sum(1)


def thrift(run: Run) -> dict[str, float]:
    """SAFA's measures of how well a protocol uses its clients."""
    return _thrift(run, _tasks(run))


def time_column(target: float) -> str:
    return f"seconds_to_{100 * target:g}pct"


def _tasks(run: Run) -> Columns:
    """`updates` without duplicates, and with whether each was `used` and its seconds `at_work`.

    One with no reply lasts until it times out or is replaced, or the run ends.
    """
    is_first = run.updates["outcome"].to_numpy() != "duplicate"
    tasks = {str(name): column.to_numpy()[is_first] for name, column in run.updates.items()}
    sent, order = tasks["sent_at"], tasks["client"].argsort(kind="stable")
    has_next = np.diff(tasks["client"][order]) == 0
    given_up = np.full(len(sent), _length(run))
    given_up[order[:-1][has_next]] = sent[order[1:][has_next]]
    ended = _filled(tasks["arrived_at"], np.minimum(given_up, sent + run.experiment.timeout))
    at_work = _filled(tasks["duration"], ended - sent)
    return tasks | {"used": tasks["outcome"] == "aggregated", "at_work": at_work}


@np.errstate(invalid="ignore", divide="ignore")
def _clients(run: Run, tasks: Columns) -> Columns:
    count, length, owner = run.experiment.num_clients, _length(run), tasks["client"]
    worked = np.minimum(tasks["at_work"], length - tasks["sent_at"]).clip(0)
    examples, staleness = np.full(owner.max(initial=count) + 1, np.nan), tasks["staleness"]
    np.fmax.at(examples, owner, tasks["examples"])
    return {
        "client": np.arange(count),
        "participation": _sums(owner, tasks["used"], count).astype(int),
        "shard_examples": examples[:count],
        "training_seconds": _sums(owner, tasks["duration"], count),
        "idle_share": (1 - _sums(owner, worked, count) / length).clip(0),
        "mean_staleness": _sums(owner, staleness, count) / _sums(owner, staleness >= 0, count),
        "slow": np.arange(count) < run.experiment.number_slow,
    }


def _merges(run: Run, tasks: Columns) -> Columns:
    rounds, used = run.rounds["round"].to_numpy(), tasks["used"]
    merged_in, count = tasks["aggregated_round"][used].astype(int), rounds.max(initial=0) + 1
    is_slow = tasks["client"][used] < run.experiment.number_slow
    return {
        "round": rounds,
        "staleness": _sums(merged_in, tasks["staleness"][used], count)[rounds],
        "slow_updates": _sums(merged_in, is_slow, count)[rounds].astype(int),
    }


@np.errstate(invalid="ignore")
def _thrift(run: Run, tasks: Columns) -> dict[str, float]:
    rounds, count, owner = len(run.rounds), run.experiment.num_clients, tasks["client"]
    slots = count * rounds or math.nan
    delivered = tasks["used"] | (tasks["outcome"] == "undrafted")
    wasted = tasks["at_work"] * (~delivered & (tasks["outcome"] != "unfinished"))
    timed = delivered & ~np.isnan(tasks["staleness"])
    versions = tasks["sent_round"][timed]
    came_in = np.unique_inverse(versions + tasks["staleness"][timed]).inverse_indices
    sizes = np.bincount(came_in)
    squares = (versions - (np.bincount(came_in, versions) / sizes)[came_in]) ** 2
    return {
        "effective_update_ratio": run.rounds["updates"].sum() / slots,
        "sync_ratio": len({*zip(owner.tolist(), tasks["sent_round"].tolist(), strict=True)})
        / slots,
        "version_variance": (squares / sizes[came_in]).sum() / (rounds or math.nan),
        "futility": _of(np.mean, _sums(owner, wasted) / _sums(owner, tasks["at_work"])),
    }


def _pace(run: Run, tasks: Columns) -> dict[str, float]:
    # The first round includes start-up, and the last waits for everybody.
    lengths, updates = np.diff(run.rounds["time"])[:-1], run.rounds["updates"].to_numpy()[1:-1]
    is_inner = (tasks["aggregated_round"] > 1) & (tasks["aggregated_round"] < len(run.rounds))
    staleness: Any = tasks["staleness"][is_inner]
    return {
        "total_seconds": _length(run),
        "round_seconds": _of(np.mean, lengths),
        "updates_per_round": _of(np.mean, updates),
        "fresh_updates_per_second": np.nansum(polynomial()(staleness)) / (lengths.sum() or np.nan),
        "fewest_updates": _of(np.min, updates),
        "most_updates": _of(np.max, updates),
    }


def _staleness(run: Run, tasks: Columns) -> dict[str, float]:
    rounds = _merges(run, tasks)
    staleness, with_slow = rounds["staleness"], rounds["slow_updates"] > 0
    gaps = np.diff(rounds["round"][with_slow])
    return {
        "total_staleness": staleness.sum(),
        "peak_round_staleness": _of(np.max, staleness),
        "stale_round_share": _of(np.mean, staleness > 0),
        "mean_staleness": staleness.sum() / max(run.rounds["updates"].sum(), 1),
        "oldest_update": _of(np.max, tasks["staleness"][tasks["used"]]),
        "staleness_with_slow": _of(np.mean, staleness[with_slow]),
        "staleness_without_slow": _of(np.mean, staleness[~with_slow]),
        "slow_gap_rounds": _of(np.mean, gaps),
        "slow_gap_sd": gaps.std(ddof=1) if len(gaps) > 1 else math.nan,
    }


@np.errstate(invalid="ignore")
def _learning(run: Run, targets: Marks, moments: Marks) -> dict[str, float]:
    times, loss, accuracy = (run.rounds[name].to_numpy() for name in ("time", "loss", "accuracy"))
    first_loss, final_loss, total = _last(loss[:1]), _last(loss), _length(run) or math.nan
    return {
        "first_loss": first_loss,
        "final_loss": final_loss,
        "loss_drop_per_second": (first_loss - final_loss) / total,
        "final_loss_per_second": final_loss / total,
        "final_accuracy": _last(accuracy),
        "best_accuracy": _of(np.max, accuracy),
        "accuracy_roughness": _of(np.mean, np.abs(np.diff(accuracy, 2))),
        "diverged": has_diverged(run),
        **{time_column(target): first_reached(times, accuracy, target) for target in targets},
        **{f"accuracy_at_{moment:g}s": in_force(times, accuracy, moment) for moment in moments},
    }


def _fairness(clients: Columns) -> dict[str, float]:
    used, idle, slow = clients["participation"], clients["idle_share"], clients["slow"]
    sizes, fast = clients["shard_examples"], ~slow
    return {
        "jain_index": jain_index(used),
        "jain_index_fast": jain_index(used[fast]),
        "jain_index_slow": jain_index(used[slow]),
        "participation_fast": _of(np.mean, used[fast]),
        "participation_slow": _of(np.mean, used[slow]),
        "slow_update_share": used[slow].sum() / (used.sum() or math.nan),
        "idle_share": _of(np.mean, idle),
        "idle_share_fast": _of(np.mean, idle[fast]),
        "idle_share_slow": _of(np.mean, idle[slow]),
        "size_participation_correlation": _rank_correlation(sizes[fast], used[fast]),
    }


def _rank_correlation(*pair: NDArray[Any]) -> float:
    return pd.DataFrame(np.transpose(pair)).corr(method="spearman").to_numpy()[0, 1]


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


def _length(run: Run) -> float:
    return _of(np.max, run.rounds["time"].to_numpy())


def _of(statistic: Callable[[NDArray[Any]], Any], values: NDArray[Any]) -> float:
    """Of the values that are not NaN; NaN if there are none."""
    known = values[~np.isnan(values)]
    return statistic(known) if len(known) else math.nan


def _sums(groups: NDArray[Any], values: NDArray[Any], count: int | None = None) -> NDArray[Any]:
    """For each of the first `count` groups. NaN adds nothing."""
    return np.bincount(groups, _filled(values, 0), count or 0)[:count].astype(float)


def _filled(values: NDArray[Any], otherwise: Any) -> NDArray[Any]:
    return np.where(np.isnan(values), otherwise, values)


def _last(values: NDArray[Any]) -> float:
    return values[-1] if len(values) else math.nan
