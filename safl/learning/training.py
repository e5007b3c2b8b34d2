"""Local training and evaluation."""

from functools import cache
from threading import get_ident

import numpy as np
import torch
from flwr.app import ArrayRecord
from torch import Tensor, nn
from torch.nn.functional import cross_entropy
from torch.optim.sgd import sgd

from safl.experiment import Experiment
from safl.learning.catalog import DatasetSpec
from safl.learning.data import Examples
from safl.learning.model import new_model
from safl.learning.splits import Rows

MOMENTUM = 0.9
_EVALUATION_BATCH = 200


def initial_arrays(experiment: Experiment) -> ArrayRecord:
    return ArrayRecord(new_model(experiment.dataset, experiment.seed).state_dict())


def train(
    arrays: ArrayRecord,
    examples: Examples,
    rows: Rows,
    experiment: Experiment,
    proximal_mu: float,
    rng: np.random.Generator,
) -> tuple[ArrayRecord, float]:
    """SGD from `arrays` with fresh momentum. Returns the new arrays and the mean loss."""
    model = _model_with(arrays, experiment.dataset).train()
    weights: list[Tensor] = list(model.parameters())
    anchors = [weight.detach().clone() for weight in weights] if proximal_mu else []
    velocities: list[Tensor | None] = [None] * len(weights)
    total_loss = 0.0
    for _ in range(experiment.local_epochs):
        for batch in _batches(rng.permutation(rows), experiment.batch_size):
            images, labels = _tensors(examples, batch, experiment.dataset)
            loss = cross_entropy(model(images), labels)
            gradients = list(torch.autograd.grad(loss, weights))
            total_loss += loss.item() * len(batch)
            with torch.no_grad():
                for gradient, weight, anchor in zip(gradients, weights, anchors, strict=False):
                    gradient.add_(weight - anchor, alpha=proximal_mu)
                # torch.optim.SGD's step. That class costs each process over a second to set up.
                sgd(
                    weights,
                    gradients,
                    velocities,
                    lr=experiment.learning_rate,
                    momentum=MOMENTUM,
                    weight_decay=0,
                    dampening=0,
                    nesterov=False,
                    maximize=False,
                    foreach=True,
                )
    return ArrayRecord(model.state_dict()), total_loss / (experiment.local_epochs * len(rows))


@torch.no_grad()
def evaluate(
    arrays: ArrayRecord, examples: Examples, rows: Rows, spec: DatasetSpec
) -> dict[str, float]:
    model = _model_with(arrays, spec).eval()
    loss = correct = 0.0
    for batch in _batches(rows, _EVALUATION_BATCH):
        images, labels = _tensors(examples, batch, spec)
        scores = model(images)
        loss += cross_entropy(scores, labels, reduction="sum").item()
        correct += (scores.argmax(1) == labels).sum().item()
    return {"loss": loss / len(rows), "accuracy": correct / len(rows)}


def _batches(rows: Rows, size: int) -> list[Rows]:
    return [rows[start : start + size] for start in range(0, len(rows), size)]


def _tensors(examples: Examples, rows: Rows, spec: DatasetSpec) -> tuple[Tensor, Tensor]:
    pixels = torch.from_numpy(examples.images[rows]).permute(0, 3, 1, 2).float()
    images = pixels.div_(255).sub_(spec.pixel_mean).div_(spec.pixel_std)
    return images, torch.from_numpy(examples.labels[rows])


def _model_with(arrays: ArrayRecord, spec: DatasetSpec) -> nn.Module:
    model = _reused_model(spec, get_ident())
    model.load_state_dict(arrays.to_torch_state_dict())
    return model


@cache
def _reused_model(spec: DatasetSpec, thread: int) -> nn.Module:
    return new_model(spec, seed=0)
