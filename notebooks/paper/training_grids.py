"""How a reader's parameters reach the grids of the notebooks that train the papers' model."""

from collections.abc import Iterable, Sized
from typing import Any

import safl
from paper.notebook import Notebook
from safl.learning.catalog import CIFAR10


class Overrules:
    """The parameters that overrule every grid of a notebook. None overrules nothing."""

    def __init__(
        self,
        notebook: Notebook,
        settings: Any = None,
        seeds: Any = None,
        rounds: Any = None,
        learning_rate: Any = None,
        degrees: Any = None,
        slow_fractions: Any = None,
    ) -> None:
        self._notebook, self._seeds = notebook, notebook.value(seeds)
        self._axes = self._given(num_server_rounds=rounds, learning_rate=learning_rate)
        if degrees is not None:
            self._axes["semiasync_deg"] = notebook.values(degrees=degrees)
        if slow_fractions is not None:
            self._axes["fraction_slow"] = notebook.values(slow_fractions=slow_fractions)
        changes = notebook.changes(settings, fixed=["name", "number_slow", "train"])
        self._first_seed = None
        if "run_id" in changes:
            self._first_seed = safl.Experiment(run_id=changes.pop("run_id")).run_id  # checks it
        self._axes |= {name: [value] for name, value in changes.items()}
        self._degrees = self._axes.pop("semiasync_deg", None)  # FedAvg has no use for it
        # On the virtual clock, a run without training is quicker to repeat than to store.
        self.store_for_untrained = notebook.store if "runtime" in changes else None

    def axes(
        self, seeds: Any, rounds: Any = None, first_seed: int = 1, **axes: list[Any]
    ) -> dict[str, Any]:
        """A grid's own seeds, rounds and axes, with the reader's in their place."""
        own = axes | self._given(num_server_rounds=rounds)
        return own | self._axes | {"run_id": self.run_ids(seeds, first_seed)}

    def degrees(self, **parameter: Any) -> list[Any]:
        return self._degrees or self._notebook.values(**parameter)

    def run_ids(self, seeds: Any, first: int = 1) -> range:
        first = first if self._first_seed is None else self._first_seed
        return self._notebook.run_ids(seeds if self._seeds is None else self._seeds, first)

    def _given(self, **parameters: Any) -> dict[str, list[Any]]:
        values = {name: self._notebook.value(given) for name, given in parameters.items()}
        return {name: [value] for name, value in values.items() if value is not None}


def accuracies(notebook: Notebook, targets: Any) -> list[float]:
    found = notebook.values(targets=targets)
    if not all(type(each) in (int, float) and 0 < each <= 1 for each in found):
        raise safl.SaflError(f"targets are accuracies from 0 to 1, such as [0.5], not {found}.")
    return found


def core_repeated(grid: Iterable[safl.Experiment], run_ids: range) -> list[safl.Experiment]:
    """The settings that the main result rests on, with each of these seeds."""
    return [
        each.replace(run_id=run_id)
        for each in grid
        if each.dataset_name == CIFAR10
        if each.degree in (8, 16, 20) and each.fraction_slow in (0, 0.2)
        for run_id in run_ids
    ]


def in_order(grid: list[safl.Experiment]) -> list[safl.Experiment]:
    """Each experiment once, in the order of the papers' tables."""
    datasets = [each.dataset_name for each in grid]

    def position(each: safl.Experiment) -> tuple[Any, ...]:
        data = datasets.index(each.dataset_name), each.data_distribution != "iid"
        contender = each.proximal_mu, each.name == "FedAvg", each.degree
        return *data, each.number_slow, *contender, each.run_id

    return sorted(dict.fromkeys(grid), key=position)


def say_if_missing(notebook: Notebook, runs: Sized, grid: Sized) -> None:
    if missing := len(grid) - len(runs):
        notebook.say(f"{missing} of these {len(grid)} runs are not stored, and are left out.")
