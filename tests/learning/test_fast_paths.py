"""Every faster path against the plain one."""

import numpy as np
import pytest
import torch
from torch import nn

import safl
from safl.arrays import as_record
from safl.learning import stacking, training
from safl.learning.data import load_data
from safl.learning.patches import ConvolutionAsProduct
from safl.learning.stacking import Stacker
from safl.learning.training import Learner, Lesson, initial_arrays
from tests.own_code import Small

DIGITS = safl.Experiment(dataset_name="mnist-5k", local_epochs=2, weight_decay=0.01)
BOSTON = DIGITS.replace(dataset_name="boston", batch_size=5)


def flat(arrays):
    return np.concatenate([array.ravel() for array in arrays.to_numpy_ndarrays()])


def learner_for(experiment):
    return Learner(experiment, load_data(experiment.dataset_name))


def lessons(experiment, sizes):
    """Each has its own model, rows, order and rate."""
    first = initial_arrays(experiment)
    return [
        Lesson(
            as_record(
                (name, (a.numpy() * (1 + n / 50)).astype(a.dtype)) for name, a in first.items()
            ),
            np.random.default_rng(n).choice(350, size, replace=False),
            np.random.default_rng(n),
            learning_rate=0.002 * (1 + n),
            proximal_mu=0.1,
        )
        for n, size in enumerate(sizes)
    ]


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second, self.last = nn.Linear(12, 12), nn.Linear(12, 12), nn.Linear(12, 1)
        self.second.weight = self.first.weight
        self.last.bias.requires_grad_(False)

    def forward(self, rows):
        return self.last(self.second(self.first(rows).tanh()))


def normalised():
    return nn.Sequential(nn.Linear(12, 4), nn.BatchNorm1d(4), nn.Linear(4, 1))


@pytest.mark.parametrize(
    "experiment",
    [BOSTON, BOSTON.replace(model=Tied), BOSTON.replace(model=normalised), DIGITS],
    ids=["linear", "tied and frozen", "batchnorm", "cnn"],
)
def test_a_stack_trains_as_its_clients_do_alone(experiment, monkeypatch):
    """The stack is forced, so this is also the path that a GPU takes."""
    monkeypatch.setattr(stacking, "_STEPS_PER_COPY", 3)
    learner, sizes = learner_for(experiment), [3, 44, 9, 44, 70, 18]
    stacker = Stacker(learner, max(sizes))
    stacker.size = 4
    together = stacker.train(lessons(experiment, sizes))
    for stacked, alone in zip(together, learner.train(lessons(experiment, sizes)), strict=True):
        np.testing.assert_allclose(flat(stacked.arrays), flat(alone.arrays), atol=2e-5)
        assert stacked.loss == pytest.approx(alone.loss, rel=1e-4)


@pytest.mark.parametrize(
    ("options", "is_replaced"),
    [
        ({}, True),
        ({"stride": (2, 1), "padding": (1, 2), "bias": False}, True),
        ({"padding": 1, "padding_mode": "reflect"}, True),
        ({"padding": "same"}, False),
        ({"dilation": 2}, False),
        ({"groups": 2}, False),
    ],
)
def test_a_convolution_as_a_product_has_the_same_values_and_gradients(options, is_replaced):
    torch.manual_seed(0)
    layer, images = nn.Conv2d(4, 6, (3, 5), **options), torch.randn(3, 4, 11, 12).requires_grad_()
    with ConvolutionAsProduct():
        ours = layer(images)
    plain = layer(images)
    assert ("Convolution" not in ours.grad_fn.name()) == is_replaced
    found = [
        (output, *torch.autograd.grad(output.square().sum(), [images, *layer.parameters()]))
        for output in (ours, plain)
    ]
    torch.testing.assert_close(*found, rtol=1e-4, atol=1e-4)


def test_only_a_small_model_without_randomness_is_stacked_on_the_cpu():
    def with_dropout():
        return nn.Sequential(nn.Dropout(), nn.Linear(12, 1))

    def stacks(experiment):
        return stacking.fastest_trainer(learner_for(experiment), 20).size > 1

    assert stacks(BOSTON)
    assert not stacks(BOSTON.replace(model=with_dropout))
    assert not stacks(DIGITS)


@pytest.mark.parametrize("name", ["FedSaSync", "FedBuff", "SAFA"])
def test_a_run_does_not_depend_on_its_stacks(name, monkeypatch):
    experiment = BOSTON.replace(
        name=name, data_distribution="gaussian", num_clients=12, num_server_rounds=4, crash_prob=0.2
    )
    found = []
    for size in (256, 3, 1):
        monkeypatch.setattr(stacking, "_MOST_CLIENTS", size)
        found.append(safl.run(experiment))
    assert found[0].arrays == found[1].arrays
    assert found[0].updates.equals(found[2].updates)
    np.testing.assert_allclose(flat(found[0].arrays), flat(found[2].arrays), atol=1e-6)


@pytest.mark.parametrize("name", ["FedBuff", "SAFA"])
def test_workers_that_compute_ahead_change_nothing(name):
    experiment = DIGITS.replace(
        name=name, model=Small, num_clients=8, local_steps=2, num_server_rounds=5, number_slow=2
    ).replace(
        crash_prob=0.2, fraction_train=0.5, lag_tolerance=2, fraction_evaluate=0, local_epochs=1
    )
    alone, spread = (safl.run(experiment, workers=workers) for workers in (1, 2))
    assert alone.arrays == spread.arrays
    assert alone.rounds.equals(spread.rounds) and alone.updates.equals(spread.updates)


def test_nothing_stays_on_the_cpu_when_the_device_is_another(monkeypatch):
    """torch's `meta` device holds no values, but refuses tensors from elsewhere as a GPU does."""
    monkeypatch.setattr(training, "usable_device", torch.device)
    stacker = Stacker(learner_for(DIGITS.replace(device="meta")), 70)
    assert stacker.size > 100
    assert all(tensor.is_meta for tensor in stacker._learner.tensors(np.arange(3)))
    for train, given in [
        (stacker.train, lessons(DIGITS, [9, 70])),
        (stacker._learner.train, lessons(DIGITS, [40])),
    ]:
        with pytest.raises(NotImplementedError, match="Cannot copy out of meta"):  # the last line
            train(given)


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a GPU")
def test_a_missing_gpu_is_named():
    with pytest.raises(safl.SaflError, match="device=cuda cannot be used here"):
        safl.run(DIGITS.replace(device="cuda"))
