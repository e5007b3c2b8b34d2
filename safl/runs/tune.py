"""Finds each contender's best settings, with one budget for all, on seeds of its own."""

import itertools
import math
from collections import Counter
from collections.abc import Iterable, Mapping
from numbers import Real
from pathlib import Path
from typing import Any, NamedTuple, overload

import pandas as pd

from safl.analysis.goal import Goal, check_goal, goal_of
from safl.analysis.intervals import geometric
from safl.analysis.metrics import strategy_name
from safl.errors import SaflError
from safl.experiments.experiment import Experiment, by_field_name
from safl.experiments.unused import refuse_unused
from safl.runs.sweep import MAX_RUNS, sweep
from safl.seeds import keyed_rng
from safl.store.record import Run
from safl.store.store import Store

TUNING_RUN_IDS = range(1_000_000, 1_001_000)
_OPTION = "strategy_options."  # begins the name of an axis that is one of those

Axes = dict[str, list[Any]]
Contender = Experiment | tuple[Experiment, Mapping[str, Any]]  # perhaps with axes of its own


class Candidate(NamedTuple):
    point: dict[str, Any]  # its value on each axis that it can use
    experiment: Experiment


@overload
def tune(base: Experiment, **search: Any) -> Experiment: ...
@overload
def tune(base: Iterable[Contender], **search: Any) -> list[Experiment]: ...
def tune(base: Experiment | Iterable[Contender], **search: Any) -> Experiment | list[Experiment]:
    """`base`, or each contender in it, with the best settings that `trials` finds.

    It takes the arguments of `trials`, and prints each choice with any reason to doubt it.
    """
    chosen = []
    for _, tried in trials(base, **search).groupby("contender"):
        best = tried.iloc[0]
        name = strategy_name(best["experiment"])
        if (tried["diverged"] == tried["seeds"]).all():
            raise SaflError(f"Every run of {name} diverged. Try lower learning rates.")
        print(f"{name}: {_verdict(best, len(tried))}")
        chosen.append(best["experiment"])
    return chosen[0] if isinstance(base, Experiment) else chosen


def trials(
    base: Experiment | Iterable[Contender],
    *,
    target: float | None = None,
    metric: str | None = None,
    budget: int | None = None,
    seeds: int = 2,
    store: Store | Path | str | None = "safl-runs",
    workers: int | None = None,
    **axes: Any,
) -> pd.DataFrame:
    """Try `budget` points of `axes` for each contender. A row for each, a contender's best first.

    The best has the fewest diverged runs, then the fewest misses of `target`, then the shortest
    time to it, and then the best final `metric`. By default `budget` is the size of the smallest
    grid. A contender may be a pair of an experiment and a dict of axes for it alone.
    """
    check_goal(metric, target)
    _check_count("seeds", seeds, len(TUNING_RUN_IDS))
    searches = [(each, _checked(axes) | _checked(own)) for each, own in _contenders(base)]
    grids = _grids(searches)
    if budget is None:  # one with nothing to choose must not hold back the others
        budget = min((len(grid) for grid in grids if len(grid) > 1), default=1)
    _check_count("budget", budget, MAX_RUNS)
    tried = [(number, each) for number, grid in enumerate(grids) for each in _draw(grid, budget)]

    experiments = [each.experiment for _, each in tried]
    runs = sweep(experiments, store=store, workers=workers, run_id=TUNING_RUN_IDS[:seeds])
    if len(runs) < len(tried) * seeds:
        raise SaflError("Tuning needs every run, and the store's may_train refused some.")
    goal = goal_of(runs, metric, target)
    rows = [
        {"contender": number, "settings": each.point}
        | _outcome(own_runs, goal)
        | {"on_edge": _edges(each.point, searches[number][1]), "experiment": each.experiment}
        for (number, each), own_runs in zip(
            tried, itertools.batched(runs, seeds, strict=True), strict=True
        )
    ]
    table = pd.DataFrame(rows)
    order = [name for name in ("contender", "diverged", "misses", "seconds") if name in table]
    ascending = [True] * len(order) + [goal.sign < 0]
    return table.sort_values(
        [*order, f"final_{goal.metric}"], ascending=ascending, ignore_index=True
    )


def _contenders(base: Any) -> list[tuple[Experiment, Mapping[str, Any]]]:
    given = [base] if isinstance(base, Experiment) or not isinstance(base, Iterable) else base
    pairs: list[Any] = [each if isinstance(each, tuple) else (each, {}) for each in given]
    for pair in pairs or [()]:
        if not (len(pair) == 2 and all(map(isinstance, pair, (Experiment, Mapping), strict=False))):
            raise SaflError(
                "tune takes an Experiment, or a list of them. One with axes of its own is a "
                'pair in that list: (experiment, {"learning_rate": [0.01, 0.1]}).'
            )
        if not pair[0].train:
            raise SaflError("With train=False nothing is learnt, so there is nothing to tune for.")
        if pair[0].run_id in TUNING_RUN_IDS:
            raise SaflError(f"run-id {pair[0].run_id} is kept for tuning. Report a lower one.")
    return pairs


def _check_count(name: str, value: Any, most: int) -> None:
    if type(value) is not int or not 1 <= value <= most:
        raise SaflError(f"{name} is a whole number from 1 to {most:,}, not {value!r}.")


def _checked(given: Mapping[str, Any]) -> Axes:
    axes = by_field_name(given.items())
    if "run_id" in axes:
        raise SaflError("Tuning has run ids of its own. Say how many, such as seeds=3.")
    if not isinstance(options := axes.pop("strategy_options", {}), Mapping):
        raise SaflError('Give a list for each option: strategy_options={"beta": [0.5, 0.9]}.')
    axes |= {_OPTION + name: values for name, values in options.items()}
    for name, values in axes.items():
        is_list = isinstance(values, Iterable) and not isinstance(values, str)
        axes[name] = list(itertools.islice(values, MAX_RUNS + 1)) if is_list else []
        if not axes[name]:
            raise SaflError(f"tune takes a list of values for {name}, not {values!r}.")
    return axes


def _grids(searches: list[tuple[Experiment, Axes]]) -> list[list[Candidate]]:
    """Each contender's distinct candidates. Only a setting that none can use is refused."""
    names = {name for _, axes in searches for name in axes}
    if not names:
        raise SaflError("Give tune values to try, such as learning_rate=[0.01, 0.03, 0.1].")
    whole = [[Candidate(p, _at(base, p)) for p in _points(base, axes)] for base, axes in searches]
    candidates = [each for grid in whole for each in grid]
    refuse_unused([each.experiment for each in candidates])
    for name in sorted(names.difference(*(each.point for each in candidates))):
        raise SaflError(f"No contender takes {name.removeprefix(_OPTION)!r} as a strategy option.")
    return [
        list({each.experiment: each for each in (_pruned(base, c) for c in grid)}.values())
        for (base, _), grid in zip(searches, whole, strict=True)
    ]


def _points(base: Experiment, axes: Axes) -> list[dict[str, Any]]:
    def is_taken(option: str) -> bool:
        given = base.strategy_options or {}
        return option in given or bool(base.name and base.strategy.takes(option))

    names = [n for n in axes if not n.startswith(_OPTION) or is_taken(n.removeprefix(_OPTION))]
    if (size := math.prod(len(axes[name]) for name in names)) > MAX_RUNS:
        raise SaflError(f"A grid has at most {MAX_RUNS:,} points, and this one has {size:,}.")
    points = itertools.product(*(axes[name] for name in names))
    return [dict(zip(names, values, strict=True)) for values in points]


def _at(base: Experiment, point: dict[str, Any]) -> Experiment:
    changes = {name: value for name, value in point.items() if not name.startswith(_OPTION)}
    if options := {n.removeprefix(_OPTION): v for n, v in point.items() if n not in changes}:
        changes["strategy_options"] = (base.strategy_options or {}) | options
    return base.replace(**changes)


def _pruned(base: Experiment, candidate: Candidate) -> Candidate:
    """Without the settings that would do nothing for it."""
    point, experiment = candidate
    unused = {name for name in experiment.asked_for() if _is_unused(name, experiment)}
    if not unused:
        return candidate
    if unused & base.model_fields_set:
        base = Experiment(**{name: getattr(base, name) for name in base.model_fields_set - unused})
    point = {name: value for name, value in point.items() if name not in unused}
    return Candidate(point, _at(base, point))


def _is_unused(name: str, experiment: Experiment) -> bool:
    if name == "semiasync_deg" and (not experiment.name or experiment.fixed_degree is not None):
        return True  # a sweep lets it pass, so that FedAvg can share a grid with the others
    try:
        refuse_unused([experiment], among=[name])
    except SaflError:
        return True
    return False


def _draw(grid: list[Candidate], budget: int) -> list[Candidate]:
    """Each next point has the values that were tried least, so that few points cover every axis."""
    if len(grid) <= budget:
        return grid
    values = [[(name, repr(value)) for name, value in each.point.items()] for each in grid]
    left = keyed_rng(0, "tune", len(grid)).permutation(len(grid)).tolist()
    uses: Counter[tuple[str, str]] = Counter()
    drawn = []
    for _ in range(budget):
        drawn.append(index := min(left, key=lambda i: sum(uses[value] for value in values[i])))
        left.remove(index)
        uses.update(values[index])
    return [grid[index] for index in sorted(drawn)]


def _outcome(runs: Iterable[Run], goal: Goal) -> dict[str, Any]:
    scores = pd.DataFrame(map(goal.score, runs))
    row = {"seeds": len(scores), "diverged": scores["diverged"].sum()}
    if goal.target is not None:
        seconds = scores["seconds"]
        row |= {"misses": seconds.isna().sum(), "seconds": geometric(seconds.dropna())[0]}
    return row | {f"final_{goal.metric}": scores["final"].mean(skipna=False)}


def _edges(point: dict[str, Any], axes: Axes) -> list[str]:
    """The axes of numbers on which `point` is the lowest or the highest."""
    ranges = {name: axes[name] for name in point if len(axes[name]) > 1}
    return [
        name
        for name, values in ranges.items()
        if all(isinstance(each, Real) and not isinstance(each, bool) for each in values)
        if point[name] in (min(values), max(values))
    ]


def _verdict(best: pd.Series, count: int) -> str:
    settings = ", ".join(f"{name}={value!r}" for name, value in best["settings"].items())
    parts = [f"{settings} is the best of {count} tried" if settings else "nothing to tune"]
    if best["on_edge"]:
        parts.append(f"on the edge of the grid in {' and '.join(best['on_edge'])}")
    for column, what in {"misses": "missed the target", "diverged": "diverged"}.items():
        if best.get(column):
            parts.append(f"{what} on {best[column]} of {best['seeds']} seeds")
    return "; ".join(parts) + "."
