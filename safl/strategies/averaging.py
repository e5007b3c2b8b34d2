"""The weighted mean of models, which keeps each array's type as Flower's mean does not."""

from collections.abc import Collection, Iterable, Sequence
from typing import Any

import numpy as np
from flwr.app import Array, ArrayRecord
from numpy.typing import NDArray

from safl.arrays import as_array, blocks, values_of


class RunningSum:
    """A weighted sum of models, in double precision."""

    def __init__(self) -> None:
        self.sums: dict[str, NDArray[Any]] = {}
        self.weight = 0.0

    def add(self, model: ArrayRecord, weight: float, names: Iterable[str] | None = None) -> None:
        for name in model if names is None else names:
            values = values_of(model[name])
            kind = np.result_type(values, np.float64)
            if name not in self.sums:
                self.sums[name] = np.zeros(values.shape, kind)
            flat, sums = values.reshape(-1), self.sums[name].reshape(-1)
            for block in blocks(flat.size):
                sums[block] += np.multiply(flat[block], weight, dtype=kind)
        self.weight += weight


def weighted_mean(
    models: Sequence[ArrayRecord],
    weights: Sequence[float],
    names: Collection[str] | None = None,
    total: RunningSum | None = None,
) -> ArrayRecord:
    """Of the arrays with these `names`, or of all, and of those already in `total`."""
    total, mean = total or RunningSum(), ArrayRecord()
    for model, weight in zip(models, weights, strict=True):
        total.add(model, weight, names)
    for name in models[0] if names is None else names:
        sums = total.sums.pop(name)
        mean[name] = cast_like(np.divide(sums, total.weight, out=sums), models, name)
    return mean


def cast_like(values: NDArray[Any], models: Sequence[ArrayRecord], name: str) -> Array:
    """`values` in the type that the models have under `name`. Integers round to the nearest."""
    dtype = np.result_type(*{model[name].dtype for model in models})
    return as_array(
        np.asarray(values if np.issubdtype(dtype, np.inexact) else np.rint(values), dtype)
    )
