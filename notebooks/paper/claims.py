"""A claim, its verdict, and the helpers that judges share."""

import inspect
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from safl.analysis.intervals import margin

Finding = tuple[bool, str, dict[str, Any]]
"""Whether the claim holds, our figures, and by name the values whose mean gets an interval."""

Judge = Callable[[pd.DataFrame], Finding]
"""Takes a row of means for each setting. Its docstring is the rule that claims.md prints."""


class NotTested(Exception):
    """These runs cannot test the claim, for the reason given."""


class Evidence(NamedTuple):
    means: pd.DataFrame  # over all seeds; empty if no run is stored
    by_seed: Sequence[pd.DataFrame]  # the same for each seed alone
    caption: str  # which data, which clock and how many seeds


@dataclass(frozen=True)
class Claim:
    id: str
    statement: str
    published: str
    shown_in: str  # the notebook's name for the figure or table
    judge: Judge

    def verdict(self, evidence: Evidence, notebook: str) -> dict[str, str]:
        """All that claims.md says of it."""
        about = {
            "statement": self.statement,
            "published": self.published,
            "rule": " ".join((inspect.getdoc(self.judge) or "").split()),
            "figure": f"{notebook}_{self.shown_in}",
        }
        try:
            if evidence.means.empty:
                raise NotTested("No run for this is stored.")
            holds, ours, _ = self.judge(evidence.means)
        except NotTested as reason:
            return about | {"verdict": "not tested", "ours": str(reason), "seeds": "", "runs": ""}
        found = {"verdict": "holds" if holds else "fails", "ours": ours}
        return about | found | {"seeds": self._over(evidence.by_seed), "runs": evidence.caption}

    def _over(self, by_seed: Iterable[pd.DataFrame]) -> str:
        """Each measure with its interval, and on how many single seeds the claim holds."""
        findings = []
        for means in by_seed:
            with suppress(NotTested):
                findings.append(self.judge(means))
        if len(findings) < 2:
            return "One seed, so no interval."
        measures = pd.DataFrame(
            {name: np.asarray(values, float).mean() for name, values in found.items()}
            for *_, found in findings
        )
        intervals = "; ".join(f"{name} {_interval(measures[name])}" for name in measures)
        held = sum(bool(holds) for holds, *_ in findings)
        return f"{intervals}. True on {held} of {len(findings)} seeds."


def claim(id: str, statement: str, *, published: str, shown_in: str) -> Callable[[Judge], Claim]:
    return partial(Claim, id, statement, published, shown_in)


def _interval(values: pd.Series) -> str:
    if values.isna().any():
        return f"has no value on {values.isna().sum()} of the seeds"
    mean, half = values.mean(), margin(values)
    digits = 1 if abs(mean) >= 10 else 2 if abs(mean) >= 1 else 3
    return f"{mean:.{digits}f} [{mean - half:z.{digits}f}, {mean + half:z.{digits}f}]"


def rows(means: pd.DataFrame, condition: str) -> pd.DataFrame:
    chosen = means.query(condition)
    if chosen.empty:
        raise NotTested(f"No run has `{condition}`.")
    return chosen


def paired(
    means: pd.DataFrame, metric: str, these: str, those: str, within: Iterable[str]
) -> pd.DataFrame:
    """`metric` of `these` rows as `value`, and of the matching one of `those` as `base`."""
    keys = ["dataset_name", *within]
    values = rows(means, these)[[*keys, metric]].rename(columns={metric: "value"})
    pairs = values.merge(rows(means, those)[[*keys, metric]].rename(columns={metric: "base"}))
    if pairs.empty:
        raise NotTested(f"No run with `{these}` has a counterpart with `{those}`.")
    return pairs


def over_fedavg(means: pd.DataFrame, metric: str, condition: str) -> pd.Series:
    """`metric` as a multiple of FedAvg's on the same data and fleet."""
    within = ["data_distribution", "number_slow"]
    pairs = paired(means, metric, f"not fedavg and ({condition})", "fedavg", within)
    return pairs["value"] / pairs["base"]


def smallest_degree(means: pd.DataFrame) -> str:
    return f"M == {rows(means, 'M < num_clients')['M'].min()}"


def near(values: pd.Series, target: float, share: float) -> bool:
    """False for a missing value too, such as the time to a target that was never reached."""
    return bool(values.between(target * (1 - share), target * (1 + share)).all())


def span(values: pd.Series, style: str = ".2f") -> str:
    if values.isna().all():
        return "(no value)"
    ends = dict.fromkeys(format(end, style) for end in (values.min(), values.max()))
    missing = f" ({values.isna().sum()} missing)" if values.isna().any() else ""
    return " to ".join(ends) + missing
