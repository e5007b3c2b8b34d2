"""The weighted mean of models, which keeps each array's type as Flower's mean does not."""

from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
from flwr.app import Array, ArrayRecord
from numpy.typing import NDArray

from safl.arrays import as_array, values_of, weighted_sum
from safl.records import record


class RunningSum:
    """A weighted sum of models, in double precision."""

    def __init__(self) -> None:
        self.sums: dict[str, NDArray[Any]] = {}
        self.weight = 0.0

    def add(self, models: Sequence[ArrayRecord], weights: Sequence[float]) -> None:
        for name in models[0]:
            arrays = [values_of(model[name]) for model in models]
            if name not in self.sums:
                self.sums[name] = np.zeros(arrays[0].shape, np.result_type(arrays[0], np.float64))
            weighted_sum([self.sums[name], *arrays], [1, *weights], self.sums[name])
        self.weight += sum(weights)


def weighted_mean(
    models: Sequence[ArrayRecord],
    weights: Sequence[float],
    names: Collection[str] | None = None,
    total: RunningSum | None = None,
) -> ArrayRecord:
    """Of the arrays with these `names`, or of all, and of those already in `total`."""
    mean, whole = {}, sum(weights) + (total.weight if total else 0)
    shares = [weight / whole for weight in [*weights, *([1] if total else [])]]
    for name in models[0] if names is None else names:
        arrays = [values_of(model[name]) for model in models]
        kind = np.result_type(*{each.dtype for each in arrays})
        out = np.empty(arrays[0].shape, kind if kind.kind in "fc" else np.float64)
        arrays += [total.sums.pop(name)] if total else []
        mean[name] = cast_like(weighted_sum(arrays, shares, out), models, name)
    return record(ArrayRecord, mean)


def cast_like(values: NDArray[Any], models: Sequence[ArrayRecord], name: str) -> Array:
    """`values` in the type that the models have under `name`. Integers round to the nearest."""
    dtype = np.result_type(*{model[name].dtype for model in models})
    return as_array(
        np.asarray(values if np.issubdtype(dtype, np.inexact) else np.rint(values), dtype)
    )
