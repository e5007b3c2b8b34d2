"""A user's model gives what a plain PyTorch loop gives, which builds it anew for each task."""

import random
from zlib import crc32

import numpy as np
import pytest
import torch
from torch import nn

import safl
from safl.experiments.assembly import build_clients
from safl.learning.data import load_data
from safl.learning.splits import shards
from safl.learning.training import Learner
from tests.learning import zoo

RNG = np.random.default_rng(0)
LABELS = RNG.integers(4, size=130)
IMAGES = (RNG.normal(size=(130, 3, 8, 8)) + LABELS[:, None, None, None] / 4).astype(np.float32)
TEST = slice(104, None)


@pytest.fixture(scope="module")
def base():
    """Eight clients are enough to be stacked, and 13 rows leave each a short last batch."""
    return safl.Experiment(
        dataset_name=safl.own_data(
            "zoo", (IMAGES[:104], LABELS[:104]), (IMAGES[TEST], LABELS[TEST])
        ),
        name="FedAvg",
        num_clients=8,
        num_server_rounds=2,
        batch_size=5,
        learning_rate=0.05,
        weight_decay=0.05,
        shuffle=False,
        held_out_share=0,
        fraction_evaluate=0,
    )


def plain_loop(experiment, build):
    def fresh(state=None):
        torch.manual_seed(experiment.seed)
        model = build()
        model.load_state_dict(state or model.state_dict())
        return model

    def loss_of(model, rows):
        outputs, labels = model(torch.tensor(IMAGES[rows])), torch.tensor(LABELS[rows])
        return getattr(model, "loss", nn.functional.cross_entropy)(outputs, labels).mean()

    def trained(state, client, task, rows):
        model = fresh(state).train()
        optimiser = torch.optim.SGD(model.parameters(), 0.05, momentum=0.9, weight_decay=0.05)
        torch.manual_seed(seed := crc32(repr((experiment.seed, client, task, True)).encode()))
        random.seed(seed)
        for start in range(0, len(rows), 5):
            optimiser.zero_grad()
            loss = loss_of(model, rows[start : start + 5])
            for name, weight in model.named_parameters() if experiment.proximal_mu else ():
                loss = loss + experiment.proximal_mu / 2 * (weight - state[name]).square().sum()
            loss.backward()
            for weight in (each for each in model.parameters() if each.grad is not None):
                weight.grad = weight.grad.to_dense()
            optimiser.step()
        return model.state_dict()

    state, rows = fresh().state_dict(), [shard.train for shard in shards(experiment)]
    for task in range(2):
        states = [trained(state, client, task, own) for client, own in enumerate(rows)]
        state = {name: sum(each[name] for each in states) / len(states) for name in state}
    model, tested = fresh(state).eval(), np.arange(130)[TEST]
    with torch.no_grad():
        batches = [tested[start : start + 5] for start in range(0, len(tested), 5)]
        return state, sum(len(rows) * loss_of(model, rows).item() for rows in batches) / len(tested)


def assert_as_plain(experiment, build, workers=(1, 2)):
    state, loss = plain_loop(experiment, build)
    runs = [safl.run(experiment, workers=count) for count in workers]
    for name, expected in state.items():
        np.testing.assert_allclose(runs[0].arrays[name].numpy(), expected, rtol=1e-4, atol=1e-5)
    assert runs[0].rounds["loss"].iloc[-1] == pytest.approx(loss, rel=1e-4)
    assert all(run.arrays == runs[0].arrays and run.rounds.equals(runs[0].rounds) for run in runs)


@pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")
@pytest.mark.parametrize("model", zoo.MODELS)
def test_a_model_trains_as_in_a_plain_loop_on_any_number_of_workers(base, model):
    assert_as_plain(base.replace(model=model), model)


@pytest.mark.parametrize("model", [zoo.Dense, zoo.ClipsByHooks, zoo.HasASpareLayer])
def test_the_proximal_term_is_a_part_of_the_loss(base, model):
    assert_as_plain(base.replace(model=model, proximal_mu=0.5), model, [1])


@pytest.mark.parametrize("model", [zoo.DecaysByAClosure, zoo.CountsInAList, zoo.Conv, zoo.Dense])
def test_a_module_keeps_its_hooks_and_is_left_as_it_was(base, model):
    torch.manual_seed(base.seed)
    module = model()
    before = {name: values.clone() for name, values in module.state_dict().items()}
    assert_as_plain(base.replace(model=module), model)
    assert_as_plain(base.replace(model=lambda: module), model, [1])
    torch.testing.assert_close(dict(module.state_dict()), before, rtol=0, atol=0)


def test_hooks_that_cannot_reach_real_clients_are_refused(base):
    with pytest.raises(safl.SaflError, match="hooks cannot be sent"):
        safl.run(base.replace(model=zoo.ClipsByHooks(), runtime="ray"))


def test_exactly_the_known_models_take_a_faster_path(base):
    data = load_data(base.dataset_name)
    rewritten = {m for m in zoo.MODELS if Learner(base.replace(model=m), data).network._faster}
    stacked = {m for m in zoo.MODELS if build_clients(base.replace(model=m), data).stack_size > 1}
    assert rewritten == {zoo.Conv, zoo.Residual, zoo.DropsPixels, zoo.PenalisesWeights}
    assert stacked == {zoo.Dense, zoo.Normalises, zoo.HasASpareLayer, zoo.FreezesItsNorm}


def test_a_rule_averages_a_models_own_buffers(base):
    far = base.replace(model=zoo.WritesLate, name="FedBuff", semiasync_deg=8, num_server_rounds=1)
    assert safl.run(far.replace(server_learning_rate=5)).arrays["steps"].numpy() == 3


def test_a_bfloat16_model_trains(base):
    class Coarse(nn.Linear):
        def __init__(self):
            super().__init__(192, 4, dtype=torch.bfloat16)

        def forward(self, images):
            return super().forward(images.flatten(1).bfloat16()).float()

    gentle = base.replace(learning_rate=0.005, num_server_rounds=10)
    fine = safl.run(gentle.replace(model=lambda: nn.Sequential(nn.Flatten(), nn.Linear(192, 4))))
    losses = safl.run(gentle.replace(model=Coarse)).rounds["loss"]
    assert losses.is_monotonic_decreasing
    assert losses.iloc[-1] == pytest.approx(fine.rounds["loss"].iloc[-1], rel=0.02)


def test_state_that_is_no_array_is_refused_with_its_name(base):
    class Chatty(zoo.Dense):
        def get_extra_state(self):
            return {"note": 1}

    with pytest.raises(safl.SaflError, match="_extra_state"):
        safl.run(base.replace(model=Chatty))
