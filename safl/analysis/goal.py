"""What runs are judged by: a column of `rounds`, and perhaps a value of it to reach."""

import math
from collections.abc import Iterable
from numbers import Real
from typing import NamedTuple

from safl.analysis.metrics import evaluated, first_reached, has_diverged, spent_by
from safl.errors import SaflError, unknown
from safl.store.record import Run

_SIGNS = {"accuracy": 1, "loss": -1}


class Goal(NamedTuple):
    metric: str
    target: float | None

    @property
    def sign(self) -> int:
        """1 if higher is better, and -1 if lower is."""
        return _SIGNS[self.metric]

    def __str__(self) -> str:
        if self.target is None:
            return f"final {self.metric}"
        return f"{100 * self.target:g}% accuracy" if self.sign > 0 else f"a loss of {self.target:g}"

    def score(self, run: Run) -> dict[str, float]:
        """How `run` ended, and what it had spent on reaching the target: NaN if it never did."""
        values = run.rounds[self.metric].to_numpy()
        measured = values[evaluated(run)]
        final = measured[-1] if len(measured) else math.nan
        ending = {"final": final, "diverged": has_diverged(run)}
        if self.target is None:
            return ending
        seconds = first_reached(run.rounds["time"], self.sign * values, self.sign * self.target)
        (worked,), (sent,) = spent_by(run, [seconds])
        costs = {"seconds": seconds, "client_seconds": worked, "models_sent": sent}
        return ending | (dict.fromkeys(costs, math.nan) if math.isnan(seconds) else costs)


def check_goal(metric: str | None, target: float | None) -> None:
    if metric is not None and metric not in _SIGNS:
        raise unknown("metric", str(metric), _SIGNS)
    if target is None:
        return
    if isinstance(target, bool) or not isinstance(target, Real) or not math.isfinite(target):
        raise SaflError(f"target is one number, such as 0.9, not {target!r}.")
    if metric != "loss" and not 0 < target <= 1:
        raise SaflError(
            f"A target accuracy is above 0 and up to 1, such as 0.9, not {target:g}. "
            'For a loss, add metric="loss".'
        )


def goal_of(runs: Iterable[Run], metric: str | None, target: float | None) -> Goal:
    check_goal(metric, target)
    return Goal(measured_metric(runs, metric), target)


def measured_metric(runs: Iterable[Run], metric: str | None) -> str:
    """`metric`, or else accuracy, or else loss: the first that some run has values of."""
    wanted, tables = [metric] if metric else list(_SIGNS), [run.rounds for run in runs]
    for name in wanted:
        if name not in tables[0]:
            raise unknown("column of rounds", name, list(tables[0]))
        if any(rounds[name].notna().any() for rounds in tables):
            return name
    raise SaflError(f"These runs measured no {' or '.join(wanted)}. See their summary() instead.")
