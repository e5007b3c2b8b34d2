"""A sweep of too many runs to store whole. It keeps only what its caller says of each."""

import json
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import pandas as pd
from joblib import cpu_count

from safl.errors import SaflError
from safl.experiments.assembly import Work, play_apart
from safl.experiments.cost import Missing, expected_tasks, run_size
from safl.experiments.experiment import Experiment
from safl.experiments.unused import refuse_unused
from safl.learning.data import Data, load_data, slug
from safl.own_code import short_name
from safl.own_code.digest import digest
from safl.own_code.travel import by_value
from safl.processes import spread
from safl.runs.dispatch import check, check_device, workers_for
from safl.runs.jobs import distinct
from safl.runs.progress import progress
from safl.runs.sweep import Base, combinations
from safl.store.fingerprint import Fingerprint, fingerprint
from safl.store.outcome_file import Outcome, Place
from safl.store.record import RunResult, as_run, provenance
from safl.store.store import Store

Kept = dict[str, Any]
Keep = Callable[[RunResult], Mapping[str, Any]]


@dataclass(frozen=True)
class Keeper:
    """The long form of `keep`, for outcomes that are published or need no server loop.

    A plain function is judged by its compiled text, which differs between versions of Python. A
    Keeper is judged as built-in code is, by its `fingerprints`, so they must show any change in it.
    """

    play: Callable[[Experiment, Data | None], Mapping[str, Any]]
    place: Callable[[Experiment], Place]
    fingerprints: Callable[[list[Experiment]], list[Fingerprint]]


def outcomes(
    base: Base,
    *,
    keep: Keep | Keeper,
    store: Store | Path | str | None = "safl-runs",
    workers: int | None = None,
    **axes: Iterable[Any],
) -> pd.DataFrame:
    """As `sweep`, but store only `keep(run)`, a dict of numbers, strings and lists.

    Each row has the `experiment`, its `axes` and what was kept, and its index is the run's position
    in the grid. After an edit to `keep`, the runs are trained again.
    """
    experiments, store = combinations(base, **axes), Store.at(store)
    if any(each.runtime != "virtual" for each in experiments):
        raise SaflError("Outcomes come from the virtual clock. For another runtime, use a sweep.")
    refuse_unused(experiments)
    keeper = keep if isinstance(keep, Keeper) else _keeper_of(keep)
    if store:
        found = _stored_or_played(distinct(experiments), keeper, store, workers or store.workers)
    else:
        each_once = distinct(experiments)
        found = {each_once[index]: kept for index, kept in _play_all(each_once, keeper, workers)}
    rows = {
        position: {"experiment": each, **{name: getattr(each, name) for name in axes}, **kept}
        for position, each in enumerate(experiments)
        if (kept := found.get(each)) is not None
    }
    return pd.DataFrame(rows.values() or {"experiment": []}, index=list(rows))


def whole_run(experiment: Experiment, data: Data | None) -> RunResult:
    return as_run(experiment, data, play_apart(Work(experiment, data)))


def _keeper_of(keep: Keep) -> Keeper:
    if not callable(keep):
        raise SaflError(f"keep must be a function of a run, not {keep!r}.")

    def place(experiment: Experiment) -> Place:
        words = short_name(keep), experiment.dataset_name, short_name(experiment.name or "own")
        return Place(f"outcomes/{'-'.join(map(slug, words)).lower()}.jsonl", experiment.digest())

    def fingerprints(experiments: list[Experiment]) -> list[Fingerprint]:
        text = {"keep": digest(keep)}
        for experiment in experiments:
            check(experiment)
        of_runs = (fingerprint(each, play_apart(Work(each))) for each in experiments)
        return [parts | {"code": parts["code"] | text} for parts in of_runs]

    return Keeper(lambda experiment, data: keep(whole_run(experiment, data)), place, fingerprints)


def _stored_or_played(
    experiments: list[Experiment], keeper: Keeper, store: Store, workers: int | None
) -> dict[Experiment, Kept]:
    prints = dict(zip(experiments, keeper.fingerprints(experiments), strict=True))

    def look_up(loaded: dict[str, Data]) -> tuple[dict[Experiment, Kept], list[Experiment]]:
        found, missing = {}, []
        for each, parts in prints.items():
            data = loaded.get(each.dataset_name) if each.train else None
            if outcome := store.find_outcome(keeper.place(each), each, parts, data):
                found[each] = outcome.kept
            else:
                missing.append(each)
        return found, missing

    found, missing = look_up({})
    if not (missing and store.may_train(Missing(missing, workers=workers))):
        return found
    check_device(store.device)
    # New runs must be on the same copy of the data as the stored ones.
    loaded = {each.dataset_name: load_data(each.dataset_name) for each in missing if each.train}
    if loaded:
        found, missing = look_up(loaded)
    # Seed by seed, so that a stopped study has whole seeds. Long runs first, to fill the cores.
    missing.sort(key=lambda each: (each.run_id, -_size(each)))
    placed = list(map(store.placed, missing))
    for index, kept in _play_all(placed, keeper, workers):
        each = missing[index]
        origin = provenance(placed[index], loaded[each.dataset_name] if each.train else None)
        outcome = Outcome(kept, each.settings(), origin | {"fingerprint": prints[each]})
        store.save_outcome(keeper.place(each), outcome)
        found[each] = kept
    return found


def _play_all(
    experiments: list[Experiment], keeper: Keeper, workers: int | None
) -> Iterator[tuple[int, Kept]]:
    for experiment in experiments:
        check(experiment)
    for device in {each.device for each in experiments if each.train} - {"cpu"}:
        check_device(device)
        workers = workers or 1  # one process fills a GPU
    sizes = list(map(_size, experiments))
    with (
        by_value([keeper.play]) as travels,
        workers_for(experiments, workers if travels else 1) as workers,
        progress(f"Playing {len(experiments)} runs", sum(sizes), delay=2) as bar,
    ):
        for index, kept in spread(partial(_play, keeper.play), experiments, workers or cpu_count()):
            yield index, kept
            bar.update(sizes[index])


def _size(experiment: Experiment) -> int:
    return math.ceil(run_size(experiment) or expected_tasks(experiment))


def _play(play: Callable[..., Mapping[str, Any]], experiment: Experiment) -> Kept:
    """As JSON gives it back, so that a new outcome equals a stored one."""
    kept = play(experiment, load_data(experiment.dataset_name) if experiment.train else None)
    try:
        return dict(json.loads(json.dumps({**kept}, default=lambda array: array.tolist())))
    except (TypeError, AttributeError) as error:
        raise SaflError(
            f"keep must return a dict of numbers, strings and lists ({error})."
        ) from None
