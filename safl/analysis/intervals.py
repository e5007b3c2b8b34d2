"""95% intervals over seeds."""

import math
from typing import Any

import numpy as np
import pandas as pd
from scipy import stats


def margin(values: Any) -> float:
    """Half the width of the mean's t interval."""
    return stats.t.ppf(0.975, len(values) - 1) * stats.sem(values) if len(values) > 1 else math.nan


def geometric(by_seed: pd.Series) -> tuple[float, float, float]:
    """The geometric mean, and its interval over the seeds in the index."""
    logs = np.log(by_seed).groupby(level=0).mean()
    mean, half = logs.mean(), margin(logs)
    return math.exp(mean), math.exp(mean - half), math.exp(mean + half)
