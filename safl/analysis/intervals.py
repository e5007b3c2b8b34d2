"""95% intervals over seeds."""

import math
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from scipy import stats


def margin(values: Any) -> float:
    """Half the width of the mean's t interval."""
    return stats.t.ppf(0.975, len(values) - 1) * stats.sem(values) if len(values) > 1 else math.nan


def margins(by_seed: NDArray[Any]) -> NDArray[Any]:
    """The `margin` of each column."""
    seeds = len(by_seed)
    if seeds < 2:
        return np.full(by_seed.shape[1:], math.nan)
    with np.errstate(invalid="ignore", over="ignore"):  # a diverged run's loss may be infinite
        return stats.t.ppf(0.975, seeds - 1) * by_seed.std(0, ddof=1) / math.sqrt(seeds)


def arithmetic(by_seed: pd.Series) -> tuple[float, float, float]:
    """The mean and its interval. No seed is left out, so one NaN makes all three NaN."""
    mean, half = float(by_seed.mean(skipna=False)), float(margins(by_seed.to_numpy()))
    return mean, mean - half, mean + half


def geometric(by_seed: pd.Series) -> tuple[float, float, float]:
    """The geometric mean, and its interval over the seeds in the index."""
    logs = np.log(by_seed).groupby(level=0).mean()
    mean, half = logs.mean(), margin(logs)
    return math.exp(mean), math.exp(mean - half), math.exp(mean + half)
