"""Several runs as one table, labelled by the settings that tell them apart."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Self

import pandas as pd

from safl.analysis.metrics import MOMENTS, TARGETS, by_client, strategy_label, summarize
from safl.learning.data import slug
from safl.store.record import Run

# Every joined table has these, and any other setting that differs among its runs.
SETTINGS = [
    *("dataset_name", "data_distribution", "num_clients", "number_slow"),
    *("name", "semiasync_deg", "proximal_mu", "run_id"),
]
# Runs of separate sweeps may differ in these though the settings that they follow from agree.
_OF_PROVENANCE = {"code": ["name", "model"], "data_copy": ["dataset_name"]}
_LONGEST_VALUE = 24  # in a label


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
