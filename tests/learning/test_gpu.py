"""What only a GPU can show. Without one, these are skipped."""

import numpy as np
import pytest
import torch

import safl
from safl.experiments.assembly import build_clients
from safl.learning.data import load_data
from safl.store.store import Store
from tests.helpers import grid_of, model, stored_runs, toy_app, value
from tests.own_code import Scaffold, Small, scaffold, shift

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")

SMALL = safl.Experiment(
    dataset_name="mnist-5k",
    num_clients=8,
    number_slow=2,
    data_distribution="dirichlet",
    learning_rate=0.005,
    num_server_rounds=3,
)


def flat(run):
    return np.concatenate([array.ravel() for array in run.arrays.to_numpy_ndarrays()])


@pytest.mark.parametrize(
    "changes",
    [{}, {"name": "FedBuff", "proximal_mu": 0.1, "fraction_evaluate": 0}, {"model": "logistic"}],
)
def test_a_gpu_repeats_itself_and_agrees_with_the_cpu(changes):
    on_gpu = SMALL.replace(device="cuda", **changes)
    assert build_clients(on_gpu, load_data("mnist-5k")).stack_size > 1
    first, again, on_cpu = map(safl.run, [on_gpu, on_gpu, SMALL.replace(**changes)])
    assert first.arrays == again.arrays
    assert first.updates.equals(on_cpu.updates)
    np.testing.assert_allclose(flat(first), flat(on_cpu), atol=1e-3)
    np.testing.assert_allclose(first.rounds["loss"], on_cpu.rounds["loss"], rtol=1e-3)


def test_a_run_placed_on_a_gpu_names_it_and_serves_its_own_settings(tmp_path):
    safl.sweep(SMALL, store=Store(tmp_path, device="cuda"))
    (stored,) = stored_runs([SMALL], tmp_path)
    assert torch.cuda.get_device_name() in stored.provenance["hardware"]


def test_a_virtual_grid_seeds_the_gpus_generator():
    def drawn():
        app = toy_app(lambda client, weight: torch.rand(1, device="cuda").item())
        return value(
            safl.FedSaSync(semiasync_deg=2).start(grid_of([1, 1], app), model(0), 2).arrays
        )

    assert drawn() == drawn()


@pytest.mark.parametrize("own", [Small, "resnet18"])
def test_a_model_with_dropout_or_batchnorm_repeats_itself(own):
    on_gpu = SMALL.replace(device="cuda", model=own, local_steps=2, num_server_rounds=1)
    assert safl.run(on_gpu).arrays == safl.run(on_gpu).arrays


def test_a_users_loop_with_state_extras_and_a_transform_agrees_with_the_cpu():
    own = SMALL.replace(name=Scaffold, semiasync_deg=8, local_training=scaffold, transform=shift)
    first, again, on_cpu = (safl.run(own.replace(device=each)) for each in ("cuda", "cuda", "cpu"))
    assert first.arrays == again.arrays
    np.testing.assert_allclose(flat(first), flat(on_cpu), atol=1e-3)
    np.testing.assert_allclose(first.rounds["loss"], on_cpu.rounds["loss"], rtol=1e-3)
