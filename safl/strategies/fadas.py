"""FADAS: Wang et al., "Towards Federated Adaptive Asynchronous Optimization", arXiv:2407.18365.

After M replies with the mean delta d, the server takes AMSGrad's step t, and M idle clients start:

    m ← β₁ m + (1 − β₁) d,   v ← β₂ v + (1 − β₂) d²,   v̂ ← max(v̂, v)
    x ← x + η k (m / (1 − β₁ᵗ)) / (√(v̂ / (1 − β₂ᵗ)) + ε)

k is 1 / τ if the largest staleness τ of the M exceeds `delay_threshold`, and otherwise 1.

This follows a description of the authors' code (yujiaw98/FADAS), and not the paper's text. A third
party's summary of the paper has min(η, 1 / τ) and no bias correction, unlike that code. The code
trains most new clients from the step before, yet takes their deltas against the current model.
Here a client starts from the current model, and its delta is against that one.

A step moves each weight by about η, however far the clients went. The authors have η = 0.001 for
500 steps of a ResNet. The default here is ten times that, which suits small models and short runs.
"""

from numbers import Real
from typing import Any

import numpy as np

from safl.errors import SaflError
from safl.strategies.rule import NO_STALENESS_WEIGHT, Update, UpdateRule
from safl.strategies.vectors import Vector


class FADAS(UpdateRule):
    unused = NO_STALENESS_WEIGHT
    tops_up = True

    def __init__(
        self,
        *,
        server_learning_rate: float = 0.01,
        beta_1: float = 0.9,
        beta_2: float = 0.99,
        epsilon: float = 1e-8,
        delay_threshold: float = 1,
        **keywords: Any,
    ) -> None:
        if "trigger" not in keywords:  # an Experiment knows N, and gives half of it
            keywords.setdefault("semiasync_deg", 5)
        super().__init__(server_learning_rate=server_learning_rate, **keywords)
        self.beta_1, self.beta_2 = beta_1, beta_2
        self.epsilon, self.delay_threshold = epsilon, delay_threshold
        for name, beta in (("beta_1", beta_1), ("beta_2", beta_2)):
            if not (isinstance(beta, Real) and 0 <= beta < 1):
                raise SaflError(f"{name} must be 0 or more, and less than 1, not {beta!r}.")
        if not (isinstance(epsilon, Real) and epsilon > 0):
            raise SaflError(f"epsilon must exceed 0, not {epsilon!r}.")
        if not (isinstance(delay_threshold, Real) and delay_threshold >= 0):
            raise SaflError(f"delay_threshold must be 0 or more rounds, not {delay_threshold!r}.")

    def reset(self) -> None:
        self.steps = 0
        self.momentum: Any = 0.0
        self.variance: Any = 0.0
        self.peak_variance: Any = 0.0

    def change(self, model: Vector, updates: list[Update]) -> Vector:
        # Not `sum_of_deltas`: this step would blow up its rounding error in weights that rest.
        delta = sum(each.delta.astype(np.float64) for each in updates) / len(updates)
        self.steps += 1
        self.momentum = self.beta_1 * self.momentum + (1 - self.beta_1) * delta
        self.variance = self.beta_2 * self.variance + (1 - self.beta_2) * delta**2
        self.peak_variance = np.maximum(self.peak_variance, self.variance)
        direction = self.momentum / (1 - self.beta_1**self.steps)
        scale = np.sqrt(self.peak_variance / (1 - self.beta_2**self.steps)) + self.epsilon
        delay = max(each.staleness for each in updates)
        return np.asarray(direction / scale / (delay if delay > self.delay_threshold else 1))
