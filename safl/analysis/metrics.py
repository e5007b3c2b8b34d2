"""Every metric, defined once. docs/results.md lists them."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Self

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from safl.experiments.experiment import Experiment
from safl.learning.data import slug
from safl.own_code import short_name
from safl.staleness import polynomial
from safl.store.record import Run
from safl.strategies.catalog import AVERAGING

# What tells the papers' runs apart. Any other setting that differs in a sweep is added.
SETTINGS = [
    *("dataset_name", "data_distribution", "num_clients", "number_slow"),
    *("name", "semiasync_deg", "proximal_mu", "run_id"),
]
# Runs of separate sweeps may differ in these though the settings that they follow from agree.
_OF_PROVENANCE = {"code": ["name", "model"], "data_copy": ["dataset_name"]}
TARGETS, MOMENTS = (0.5, 0.58), (15, 25)  # the article's accuracies, and its times in seconds
_LONGEST_VALUE = 24  # in a label
Marks = tuple[float, ...]


class Runs(list[Run]):
    """A list of runs, which joins their tables with the settings that tell them apart."""

    _remarks: Sequence[str] = ()  # on each run's `strategy`, from `lines`

    def __add__(self, other: list[Run]) -> Self:  # type: ignore[override]
        return type(self)([*self, *other])

    @property
    def rounds(self) -> pd.DataFrame:
        return self.join(lambda run: run.rounds)

    @property
    def updates(self) -> pd.DataFrame:
        return self.join(lambda run: run.updates)

    @property
    def clients(self) -> pd.DataFrame:
        return self.join(by_client)

    def summary(
        self, targets: Iterable[float] = TARGETS, moments: Iterable[float] = MOMENTS
    ) -> pd.DataFrame:
        """A row for each run, with its time to each target accuracy and accuracy at each moment."""
        targets, moments = tuple(targets), tuple(moments)
        return self.join(lambda run: pd.DataFrame([summarize(run, targets, moments)]))

    @property
    def caption(self) -> str:
        """Which data, which clock and how many seeds."""
        data = " and ".join(dict.fromkeys(run.data_title for run in self))
        clocks = " and ".join(dict.fromkeys(run.provenance["clock"] for run in self))
        sizes = ", ".join(dict.fromkeys(str(run.experiment.num_clients) for run in self))
        counts = Counter(run.experiment.run_id for run in self)
        seeds, is_partial = len(counts), len(set(counts.values())) > 1
        lengths = sorted({len(run.rounds) for run in self})
        rounds = " to ".join(map(str, dict.fromkeys([lengths[0], lengths[-1]])))
        plural = "s" * (seeds > 1) + " in some settings, and fewer in others" * is_partial
        return f"{data}; {sizes} clients; {rounds} rounds; {clocks} clock; {seeds} seed{plural}"

    def where(self, **settings: Any) -> Self:
        """The runs whose settings have these values."""
        return type(self)(
            run
            for run in self
            if all(getattr(run.experiment, name) == value for name, value in settings.items())
        )

    def by_data(self) -> dict[str, Self]:
        names = dict.fromkeys(run.experiment.dataset_name for run in self)
        return {slug(name): self.where(dataset_name=name) for name in names}

    def lines(self, *shown: str) -> Self:
        """Each run once, with a `strategy` that only its other seeds share.

        That names every setting in which it differs from another, but for those that a figure or
        table has `shown` in some other way.
        """
        settings = self._settings().drop_duplicates()
        keys = ["strategy", *shown]
        counts = settings.groupby(keys, dropna=False).nunique(dropna=False).drop(columns="run_id")
        differing = counts.columns[(counts > 1).any()]
        once = type(self)(self[index] for index in settings.index)
        once._remarks = [
            "".join(
                f", {name.replace('_', '-')} = {_brief(row[name], settings[name])}"
                for name in differing
            )
            for _, row in settings.iterrows()
        ]
        return once

    def join(self, table_of: Callable[[Run], pd.DataFrame]) -> pd.DataFrame:
        settings = self._settings()
        if self._remarks:
            settings["strategy"] += pd.Series(self._remarks)
        varying = [name for name in settings if settings[name].nunique(dropna=False) > 1]
        labels = settings[list(dict.fromkeys([*SETTINGS, "strategy", *varying]))]
        tables = [table_of(run) for run in self]
        labels = labels.loc[labels.index.repeat([len(table) for table in tables])]
        return labels.reset_index(drop=True).join(pd.concat(tables, ignore_index=True))

    def _settings(self) -> pd.DataFrame:
        settings = pd.DataFrame([_settings(run) for run in self])
        for name, sources in _OF_PROVENANCE.items():
            if settings.groupby(sources, dropna=False)[name].nunique().max() < 2:
                del settings[name]
        return settings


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


def _settings(run: Run) -> dict[str, Any]:
    experiment = run.experiment
    code = (run.provenance.get("fingerprint") or {}).get("code", {})
    settings = {key.replace("-", "_"): _hashable(v) for key, v in experiment.settings().items()}
    return settings | {
        "semiasync_deg": experiment.degree,
        "fleet_seconds": experiment.fleet_seconds,
        "strategy": strategy_label(experiment),
        "code": "/".join(text[:6] for part, text in code.items() if not part.endswith("built")),
        "data_copy": (run.provenance["data"] or {}).get("fingerprint"),
    }


def _brief(value: Any, among: pd.Series) -> str:
    text = "none" if value != value or value is None else str(value).removesuffix(".0")
    return text if len(text) <= _LONGEST_VALUE else f"no. {list(among.unique()).index(value) + 1}"


def _hashable(value: Any) -> Any:
    if isinstance(value, dict):
        return ", ".join(f"{key} = {each}" for key, each in value.items())
    return tuple(value) if isinstance(value, list) else value


def strategy_label(experiment: Experiment) -> str:
    name = short_name(experiment.name)
    has_degree = experiment.fixed_degree is None
    parts = [] if has_degree and experiment.name in AVERAGING else [name]
    parts += [f"memory {experiment.memory}"] * (name == "AFL-Sim")
    parts += ["synchronous"] * (experiment.synchronous and name in ("AFL-Sim", "AREA"))
    parts += [_hashable(experiment.strategy_options)] if experiment.strategy_options else []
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


def _last(values: pd.Series) -> float:
    return values.iloc[-1] if len(values) else math.nan
