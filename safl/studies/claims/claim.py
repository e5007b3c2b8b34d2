"""A claim, its verdict, and the helpers that judges share."""

import inspect
import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from safl.analysis.intervals import margin

Finding = tuple[bool, str, dict[str, Any]]
"""Whether the claim holds, our figures, and by name the values whose mean gets an interval."""

Judge = Callable[[pd.DataFrame], Finding]
"""Takes a row of means for each setting. Its docstring is the rule that claims.md prints."""


class NotTested(Exception):
    """These runs cannot test the claim, for the reason given."""


@dataclass(frozen=True)
class Claim:
    id: str
    evidence: str  # names the runs that test it; see Study.judge
    figure: str  # the stem of the file that shows it
    statement: str
    published: str
    judge: Judge

    @property
    def rule(self) -> str:
        return " ".join((inspect.getdoc(self.judge) or "").split())

    @property
    def position(self) -> tuple[int, int, str]:
        """The preprint's claims come first, then the article's by number, then SAFA's."""
        return {"P": 0, "S": 2}.get(self.id[0], 1), int(re.sub(r"\D", "", self.id)), self.id

    def verdict(self, means: pd.DataFrame) -> tuple[str, str]:
        """The verdict and our figures, or why there are none."""
        try:
            holds, ours, _ = self._find(means)
        except NotTested as reason:
            return "not tested", str(reason)
        return "holds" if holds else "fails", ours

    def over_seeds(self, by_seed: Iterable[pd.DataFrame]) -> str:
        """Each measure with its interval, and on how many single seeds the claim holds."""
        findings = []
        for means in by_seed:
            with suppress(NotTested):
                findings.append(self._find(means))
        if len(findings) < 2:
            return "One seed, so no interval."
        measures = pd.DataFrame(
            {name: np.asarray(values, float).mean() for name, values in found.items()}
            for *_, found in findings
        )
        intervals = "; ".join(f"{name} {_interval(measures[name])}" for name in measures)
        held = sum(bool(holds) for holds, *_ in findings)
        return f"{intervals}. True on {held} of {len(findings)} seeds."

    def _find(self, means: pd.DataFrame) -> Finding:
        if "semiasync_deg" in means:  # the FedSaSync papers' symbols
            fast = means["num_clients"] - means["number_slow"]
            means = means.assign(fedavg=means["name"] == "FedAvg", F=fast, M=means["semiasync_deg"])
        return self.judge(means)


def _interval(values: pd.Series) -> str:
    if values.isna().any():
        return f"has no value on {values.isna().sum()} of the seeds"
    mean, half = values.mean(), margin(values)
    digits = 1 if abs(mean) >= 10 else 2 if abs(mean) >= 1 else 3
    return f"{mean:.{digits}f} [{mean - half:z.{digits}f}, {mean + half:z.{digits}f}]"


def claim(claims: list[Claim], *about: str) -> Callable[[Judge], Judge]:
    """`about` has a Claim's first five fields."""

    def register(judge: Judge) -> Judge:
        id, evidence, figure, statement, published = about
        claims.append(Claim(id, evidence, figure, statement, published, judge))
        return judge

    return register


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
