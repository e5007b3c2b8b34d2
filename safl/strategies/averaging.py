"""The weighted mean of models."""

from collections.abc import Sequence

import numpy as np
from flwr.app import Array, ArrayRecord


def weighted_mean(models: Sequence[ArrayRecord], weights: Sequence[float]) -> ArrayRecord:
    """Keeps each array's type, which Flower's mean does not: integers round to the nearest."""
    shares = np.asarray(weights, dtype=np.float64) / sum(weights)
    mean = ArrayRecord()
    for name, first in models[0].items():
        total = sum(
            model[name].numpy() * share for model, share in zip(models, shares, strict=True)
        )
        if not np.issubdtype(first.dtype, np.inexact):
            total = np.rint(total)
        mean[name] = Array(np.asarray(total, dtype=first.dtype))
    return mean
