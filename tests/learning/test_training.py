import numpy as np
import pytest
import torch
from flwr.serverapp.strategy import FedAvg
from torch import nn

import safl
from safl.experiments.assembly import build_clients
from safl.learning import training
from safl.learning.data import load_data


def papers_cnn(channels, side):
    return nn.Sequential(
        *(nn.Conv2d(channels, 6, 5), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(6, 16, 5), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten()),
        *(nn.Linear(16 * side * side, 120), nn.ReLU(), nn.Linear(120, 84), nn.ReLU()),
        nn.Linear(84, 10),
    )


def flat(arrays):
    return np.concatenate([array.ravel() for array in arrays.to_numpy_ndarrays()])


def test_the_cifar_model_has_the_papers_size_and_initial_weights():
    torch.manual_seed(42)
    expected = nn.utils.parameters_to_vector(papers_cnn(3, 5).parameters()).detach().numpy()
    assert len(expected) == 62_006
    assert np.array_equal(flat(training.initial_arrays(safl.Experiment(run_id=0))), expected)


@pytest.mark.parametrize("mu", [0, 0.5])
def test_training_and_evaluation_equal_a_plain_pytorch_loop(mu):
    experiment = safl.Experiment(dataset_name="mnist-5k", local_epochs=2)
    examples, rows = load_data("mnist-5k").train, np.arange(0, 4000, 57)  # a short last batch
    images = (torch.tensor(examples.inputs).permute(0, 3, 1, 2) / 255 - 0.1307) / 0.3081
    labels = torch.tensor(examples.labels)
    torch.manual_seed(experiment.seed)
    plain, rng = papers_cnn(1, 4), np.random.default_rng(0)
    start = nn.utils.parameters_to_vector(plain.parameters()).detach()
    optimizer = torch.optim.SGD(plain.parameters(), lr=0.05, momentum=0.9)
    for _ in range(2):
        for batch in torch.tensor(rng.permutation(rows)).split(32):
            distance = (nn.utils.parameters_to_vector(plain.parameters()) - start).square().sum()
            optimizer.zero_grad()
            loss = nn.functional.cross_entropy(plain(images[batch]), labels[batch])
            (loss + mu / 2 * distance).backward()
            optimizer.step()

    initial = training.initial_arrays(experiment)
    learner = training.Learner(experiment, load_data("mnist-5k"))
    ((ours, _),) = learner.train(
        [training.Lesson(initial, rows, np.random.default_rng(0), 0.05, mu)]
    )
    expected = nn.utils.parameters_to_vector(plain.parameters()).detach().numpy()
    np.testing.assert_allclose(flat(ours), expected, atol=2e-5)
    scores = plain(images[::7])
    assert learner.evaluate(ours, np.arange(0, 4000, 7)).metrics == pytest.approx(
        {
            "loss": nn.functional.cross_entropy(scores, labels[::7]).item(),
            "accuracy": (scores.argmax(1) == labels[::7]).float().mean().item(),
        },
        abs=2e-3,
    )


@pytest.mark.parametrize("name", ["FedSaSync", "FedBuff"])
def test_each_task_has_its_own_batch_order(tiny, name, monkeypatch):
    draws = []

    def note(learner, lessons):
        draws.extend(lesson.rng.random() for lesson in lessons)
        return [training.Trained(lesson.arrays, 0.0) for lesson in lessons]

    monkeypatch.setattr(training.Learner, "train", note)
    run = safl.run(tiny.replace(name=name, num_clients=3, fraction_train=1))
    assert run.updates["arrived_at"].count() == len(set(draws))


def test_the_fedavg_baseline_equals_flowers_on_the_cnn():
    experiment = safl.Experiment(
        dataset_name="mnist-5k", name="FedAvg", data_distribution="dirichlet", num_server_rounds=1
    )
    grid = safl.VirtualGrid(
        build_clients(experiment, load_data("mnist-5k")).app(), experiment.num_clients
    )
    theirs = FedAvg().start(grid, training.initial_arrays(experiment), num_rounds=1)
    ours = safl.run(experiment)
    np.testing.assert_allclose(flat(ours.arrays), flat(theirs.arrays), atol=1e-6)
    assert ours.rounds["loss"].item() == pytest.approx(theirs.evaluate_metrics_clientapp[1]["loss"])


def test_a_client_smaller_than_a_batch_still_trains(tiny):
    experiment = tiny.replace(batch_size=1000, num_server_rounds=1)
    assert not np.allclose(
        flat(safl.run(experiment).arrays), flat(training.initial_arrays(experiment))
    )


def test_it_learns_by_both_kinds_of_evaluation():
    experiment = safl.Experiment(
        dataset_name="mnist-5k", num_clients=2, num_server_rounds=2, name="FedAvg"
    )
    federated, central = safl.run(experiment), safl.run(experiment.replace(fraction_evaluate=0))
    assert np.array_equal(flat(federated.arrays), flat(central.arrays))
    assert federated.rounds["evaluated_clients"].tolist() == [2, 2]
    assert central.rounds["evaluated_clients"].tolist() == [0, 0]
    assert federated.rounds["loss"].iloc[-1] != central.rounds["loss"].iloc[-1]
    assert min(run.rounds["accuracy"].iloc[-1] for run in (federated, central)) > 0.8
