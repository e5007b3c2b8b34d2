"""Grids of experiments, which a notebook's parameters can adjust."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from safl.analysis.metrics import TARGETS
from safl.experiment import Experiment
from safl.learning.catalog import CIFAR10
from safl.studies.parameters import as_lists, changes_from


class Repeated(NamedTuple):
    """The cells of a design that get more seeds than the others."""

    seeds: int
    dataset: str
    degrees: Sequence[int]
    slow_fractions: Sequence[float]

    def covers(self, experiment: Experiment) -> bool:
        fits = experiment.degree in self.degrees and experiment.fraction_slow in self.slow_fractions
        return fits and experiment.dataset_name == self.dataset


@dataclass(frozen=True)
class Design:
    """Every combination of its axes. Seeds count up from the base's `run-id`."""

    base: Experiment
    degrees: Sequence[int]
    slow_fractions: Sequence[float]
    datasets: Sequence[str] = (CIFAR10,)
    splits: Sequence[str] = ("iid",)
    mus: Sequence[float] = (0.0,)
    runtimes: Sequence[str] = ("virtual",)
    seeds: int = 1
    repeated: Repeated | None = None
    with_fedavg: bool = True
    targets: Sequence[float] = TARGETS  # accuracies whose time is reported

    def adjusted(
        self,
        *,
        seeds: int | None = None,
        rounds: int | None = None,
        settings: Mapping[str, Any] | None = None,
        **axes: Any,
    ) -> "Design":
        """This design with a notebook's parameters. None keeps what the profile has."""
        changes = changes_from(seeds, rounds, settings, fixed=("name", "number_slow"))
        # A setting that is also an axis narrows that axis, or the axis would overrule it.
        narrowed = {axis: changes.pop(name) for name, axis in _AXES.items() if name in changes}
        lists = as_lists(**axes | narrowed)
        lists |= {"seeds": seeds, "repeated": None} if seeds else {}
        return replace(self, base=self.base.replace(**changes), **lists)

    def experiments(self) -> list[Experiment]:
        strategies: list[dict[str, Any]] = [{"semiasync_deg": degree} for degree in self.degrees]
        strategies += [{"name": "FedAvg"}] if self.with_fedavg else []
        axes = (self.runtimes, self.datasets, self.splits, self.slow_fractions, self.mus)
        cells = [
            self.base.replace(
                dataset_name=dataset,
                data_distribution=split,
                fraction_slow=slow,
                proximal_mu=mu,
                runtime=runtime,
                **({"name": "FedProxSaSync"} if mu else {}) | strategy,
            )
            for runtime, dataset, split, slow, mu, strategy in itertools.product(*axes, strategies)
        ]
        return [
            cell.replace(run_id=cell.run_id + more)
            for cell in cells
            for more in range(self._seeds_of(cell))
        ]

    def _seeds_of(self, cell: Experiment) -> int:
        return self.repeated.seeds if self.repeated and self.repeated.covers(cell) else self.seeds


@dataclass(frozen=True)
class Variants:
    """Every combination of the settings in `axes`. Seeds count up from the base's `run-id`."""

    base: Experiment
    axes: Mapping[str, Sequence[Any]]
    seeds: int = 1

    def adjusted(
        self, *, seeds: int | None = None, settings: Mapping[str, Any] | None = None, **axes: Any
    ) -> "Variants":
        changes = changes_from(seeds, None, settings, fixed=())
        narrowed = {name: changes.pop(name) for name in self.axes if name in changes}
        lists = {**self.axes, **as_lists(**axes | narrowed)}
        return Variants(self.base.replace(**changes), lists, seeds or self.seeds)

    def experiments(self) -> list[Experiment]:
        axes = {**self.axes, "run_id": range(self.base.run_id, self.base.run_id + self.seeds)}
        points = itertools.product(*axes.values())
        return [self.base.replace(**dict(zip(axes, point, strict=True))) for point in points]


_AXES = {
    "dataset_name": "datasets",
    "data_distribution": "splits",
    "fraction_slow": "slow_fractions",
    "semiasync_deg": "degrees",
    "proximal_mu": "mus",
    "runtime": "runtimes",
}
