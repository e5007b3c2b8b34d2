"""The training step: SGD with fresh momentum, for one client or for a stack of them."""

import torch
from torch import Tensor
from torch.optim.sgd import sgd

from safl.learning.settings import TrainingSettings


class Descent:
    """In a stack, every weight has the clients as its first dimension, and so has `rate`.

    `is_usual` says that weights and gradients are float32 and laid out alike, as torch's step in
    one call needs them.
    """

    def __init__(
        self,
        weights: list[Tensor],
        settings: TrainingSettings,
        rate: float | Tensor,
        mu: float,
        is_usual: bool = False,
    ) -> None:
        self._is_usual = is_usual
        self.weights, self._rate, self._mu = weights, rate, mu
        self._momentum, self._decay = settings.momentum, settings.weight_decay
        self._anchors = [weight.detach().clone() for weight in weights] if mu else []
        self._velocities = [torch.zeros_like(weight) for weight in weights]

    def step(self, loss: Tensor) -> None:
        """As `zero_grad`, `backward` and `step` do: a weight with no gradient stays as it is."""
        if self._mu:
            pairs = zip(self.weights, self._anchors, strict=True)
            loss = loss + self._mu / 2 * sum((now - first).square().sum() for now, first in pairs)
        for weight in self.weights:
            weight.grad = None
        loss.backward()
        moving = [
            (weight, weight.grad, velocity)
            for weight, velocity in zip(self.weights, self._velocities, strict=True)
            if weight.grad is not None
        ]
        if moving:
            self._move(*map(list, zip(*moving, strict=True)))

    def narrow(self, clients: int) -> None:
        """Go on with only the first so many clients of a stack."""
        self.weights = [weight.detach()[:clients].requires_grad_() for weight in self.weights]
        self._anchors = [anchor[:clients] for anchor in self._anchors]
        self._velocities = [velocity[:clients] for velocity in self._velocities]
        self._rate = self._rate[:clients] if isinstance(self._rate, Tensor) else self._rate

    @torch.no_grad()
    def _move(
        self, weights: list[Tensor], gradients: list[Tensor], velocities: list[Tensor]
    ) -> None:
        rate, decay = self._rate, self._decay
        gradients = [each.to_dense() if each.is_sparse else each for each in gradients]
        if isinstance(rate, Tensor):
            gradients = [
                gradient.add(weight, alpha=decay) * rate.view(-1, *[1] * (weight.ndim - 1))
                for weight, gradient in zip(weights, gradients, strict=True)
            ]
            rate, decay = 1.0, 0.0
        # torch.optim.SGD's step. That class costs each process over a second to set up.
        sgd(
            weights,
            gradients,
            velocities,  # type: ignore[arg-type]
            lr=rate,
            momentum=self._momentum,
            weight_decay=decay,
            dampening=0,
            nesterov=False,
            maximize=False,
            fused=self._is_usual,
            foreach=not self._is_usual,
        )
