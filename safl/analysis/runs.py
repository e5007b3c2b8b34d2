"""Several runs as one table, labelled by the settings that tell them apart."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any, Self, SupportsIndex, overload

import pandas as pd

from safl.analysis.goal import goal_of
from safl.analysis.labels import Names, brief, entries, settings_of
from safl.analysis.metrics import MOMENTS, TARGETS, by_client, summarize
from safl.analysis.table import Comparison
from safl.learning.data import slug
from safl.store.record import Run

if TYPE_CHECKING:
    from safl.analysis.style import Plot

# Every joined table has these, and any other setting that differs among its runs.
SETTINGS = [
    *("dataset_name", "data_distribution", "num_clients", "number_slow"),
    *("name", "semiasync_deg", "proximal_mu", "run_id"),
]


class Runs(list[Run]):
    """A list of runs, which joins their tables with the settings that tell them apart."""

    _remarks: Sequence[str] = ()  # on each run's `strategy`, from `lines`

    def __add__(self, other: list[Run]) -> Self:  # type: ignore[override]
        return type(self)([*self, *other])

    @overload
    def __getitem__(self, index: SupportsIndex) -> Run: ...
    @overload
    def __getitem__(self, index: slice) -> Self: ...
    def __getitem__(self, index: SupportsIndex | slice) -> Run | Self:
        if not isinstance(index, slice):
            return super().__getitem__(index)
        part = type(self)(super().__getitem__(index))
        part._remarks = self._remarks[index]
        return part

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
        return self._labels().join(pd.DataFrame([summarize(run, targets, moments) for run in self]))

    def compare(
        self,
        target: float | None = None,
        *,
        metric: str | None = None,
        baseline: str | None = None,
        by: str | Sequence[str] | None = None,
        names: Names = None,
    ) -> Comparison:
        """A row for each contender: its time and cost to `target`, speed-up and final `metric`.

        `metric` is "accuracy", or "loss" where there is none. Speed-ups are over `baseline`, or
        else the first contender, within each scenario. The settings in `by` make the scenarios;
        by default, those of the data and the fleet. `names` is a list or dict of new labels.
        """
        from safl.analysis.comparison import estimates  # SciPy is slow to load

        entered = entries(self, by, names)
        goal = goal_of(self, metric, target)
        table = Comparison(estimates(entered, goal, baseline))
        what = f"Final {goal.metric}"
        if target is not None:
            first = "each scenario's first contender" if table.index.nlevels > 1 else table.index[0]
            over = baseline or first
            what = f"Time and cost to {goal}, and speed-up over {over}, paired by seed"
        intervals = " Brackets hold 95% intervals over seeds." * (int(table["seeds"].max()) > 1)
        table.attrs["caption"] = f"{what}. {Runs(entered['run']).caption}.{intervals}"
        return table

    def plot(
        self,
        metric: str | None = None,
        *,
        x: str = "time",
        target: float | None = None,
        by: str | Sequence[str] | None = None,
        names: Names = None,
    ) -> Plot:
        """Each contender's mean `metric`, a column of `rounds`, against "time" or "round".

        Bands are 95% intervals over seeds. `by` and `names` are as in `compare`.
        """
        from safl.analysis.curves import curves  # so is seaborn

        return curves(entries(self, by, names), metric, x, target)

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
        rounds += " round" + "s" * (lengths != [1])
        plural = "s" * (seeds > 1) + " in some settings, and fewer in others" * is_partial
        return f"{data}; {sizes} clients; {rounds}; {clocks} clock; {seeds} seed{plural}"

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
        settings = settings_of(self).drop_duplicates()
        keys = ["strategy", *shown]
        counts = settings.groupby(keys, dropna=False).nunique(dropna=False).drop(columns="run_id")
        differing = counts.columns[(counts > 1).any()]
        once = type(self)(self[index] for index in settings.index)
        once._remarks = [
            "".join(
                f", {name.replace('_', '-')} = {brief(row[name], settings[name])}"
                for name in differing
            )
            for _, row in settings.iterrows()
        ]
        return once

    def join(self, table_of: Callable[[Run], pd.DataFrame]) -> pd.DataFrame:
        labels, tables = self._labels(), [table_of(run) for run in self]
        labels = labels.loc[labels.index.repeat([len(table) for table in tables])]
        return labels.reset_index(drop=True).join(pd.concat(tables, ignore_index=True))

    def _labels(self) -> pd.DataFrame:
        settings = settings_of(self)
        if self._remarks:
            settings["strategy"] += pd.Series(self._remarks)
        varying = [name for name in settings if settings[name].nunique(dropna=False) > 1]
        return settings[list(dict.fromkeys([*SETTINGS, "strategy", *varying]))]
