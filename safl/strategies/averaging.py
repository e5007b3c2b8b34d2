"""The weighted mean of models, which keeps each array's type as Flower's mean does not."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from flwr.app import Array, ArrayRecord
from numpy.typing import NDArray


def weighted_mean(
    models: Sequence[ArrayRecord], weights: Sequence[float], names: Iterable[str] | None = None
) -> ArrayRecord:
    """Of the arrays with these `names`, or of all."""
    shares = np.asarray(weights, dtype=np.float64) / sum(weights)
    mean = ArrayRecord()
    for name in models[0] if names is None else names:
        terms = (model[name].numpy() * share for model, share in zip(models, shares, strict=True))
        mean[name] = cast_like(np.asarray(sum(terms)), models, name)
    return mean


def cast_like(values: NDArray[Any], models: Sequence[ArrayRecord], name: str) -> Array:
    """`values` in the type that the models have under `name`. Integers round to the nearest."""
    dtype = np.result_type(*{model[name].dtype for model in models})
    return Array(np.asarray(values if np.issubdtype(dtype, np.inexact) else np.rint(values), dtype))
