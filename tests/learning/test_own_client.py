"""A user's training loop, augmentation and targets."""

import copy

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy

import safl
from tests.own_code import Scaffold, scaffold, sgd, shift

DIGITS = safl.Experiment(dataset_name="mnist-5k", num_clients=4, num_server_rounds=3)
LINEAR = DIGITS.replace(model="logistic", learning_rate=0.01)


def weights(result):
    return np.concatenate([each.ravel() for each in result.arrays.to_numpy_ndarrays()])


@pytest.mark.parametrize("settings", [{}, {"local_epochs": 2}, {"local_steps": 3}])
def test_sgd_as_a_users_loop_is_the_built_in_one(settings):
    base = DIGITS.replace(num_server_rounds=1, learning_rate=0.005, transform=shift, **settings)
    own, built_in = safl.run(base.replace(local_training=sgd)), safl.run(base)
    np.testing.assert_allclose(weights(own), weights(built_in), atol=1e-5)
    assert own.updates.equals(built_in.updates)
    assert np.abs(weights(own) - weights(safl.run(base.replace(transform=None)))).max() > 5e-5


def test_state_config_and_arrays_go_where_they_should():
    def counting(model, batches, task):
        assert len(batches) == len(list(batches)) == 25 and task.config["word"] == "hello"
        task.state["tasks"] = task.state.get("tasks", torch.zeros(1, dtype=torch.bfloat16)) + 1
        task.reply["echo"] = task.received["x"] * task.state["tasks"].item() + task.client
        return {"train_loss": task.state["tasks"][0], "kind": task.state["tasks"].element_size()}

    class Echo(safl.UpdateRule):
        def to_clients(self, server_round):
            return {"word": "hello", "x": np.array([10.0 * server_round])}

        def change(self, model, updates):
            return np.full_like(model, sum(each.extras["echo"][0] for each in updates))

    base = LINEAR.replace(local_training=counting, name=Echo, semiasync_deg=4)
    result = safl.run(base)
    assert result.rounds["train_loss"].tolist() == [1, 2, 3]
    assert result.train_metrics_clientapp[3]["kind"] == 2
    steps = result.rounds["step_size"] / len(weights(result)) ** 0.5
    assert steps.tolist() == pytest.approx([46, 166, 366], 1e-4)


def test_scaffold_is_the_same_on_workers_and_after_a_stop(tmp_path):
    base = LINEAR.replace(local_training=scaffold, transform=shift, name=Scaffold, number_slow=1)
    base = base.replace(data_distribution="dirichlet", semiasync_deg=3, num_server_rounds=8)
    whole = safl.run(base, workers=1)
    with pytest.raises(ZeroDivisionError):
        safl.run(base, out=tmp_path, on_round=lambda row: 1 / (row["round"] - 5))
    for other in (safl.run(base, out=tmp_path), safl.run(base, workers=2)):
        assert other.arrays == whole.arrays and other.rounds.equals(whole.rounds)
    assert whole.rounds["accuracy"].iloc[-1] > 0.7


@pytest.mark.parametrize("name", ["FedSaSync", "FedAvgM", "FedBuff", "SAFA", "AutoSaSync"])
def test_a_strategy_that_wants_no_extra_arrays_leaves_them(name):
    def sending(model, batches, task):
        task.reply |= {"more": np.ones(2)} if task.client else {}
        return sgd(model, batches, task)

    own, plain = (safl.run(LINEAR.replace(name=name, local_training=f)) for f in (sending, sgd))
    assert own.arrays == plain.arrays


@pytest.mark.parametrize("setting", ["local_training", "transform"])
def test_an_edit_retrains_and_a_rerun_does_not(setting, tmp_path):
    def finished_at(factor):
        def local_training(model, batches, task):
            return {"train_loss": factor}

        code = {"local_training": local_training, "transform": lambda x, rng: x * factor}[setting]
        runs = safl.sweep(LINEAR.replace(**{setting: code}), store=tmp_path)
        return runs[0].provenance["finished_at"]

    first, again, edited = map(finished_at, [1, 1, 2])
    assert first == again < edited


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"local_training": 3}, "must be a function"),
        ({"local_training": "nowhere:train"}, "Could not import"),
        ({"local_training": lambda model, batches: None}, "takes 2 positional arguments"),
        ({"local_training": lambda model, batches, task: model}, "in place"),
        ({"local_training": lambda m, b, task: task.state.update(m=m)}, "state_dict"),
        ({"local_training": lambda m, b, task: task.reply.update(a="b")}, "arrays of numbers"),
        ({"local_training": lambda m, b, task: setattr(task, "upload", 1)}, "no attribute"),
        ({"local_training": lambda m, b, task: setattr(task, "upload_bytes", -1)}, "0 or more"),
        ({"local_training": sgd, "momentum": 0.5}, "its own optimiser"),
        ({"transform": lambda inputs, rng: None}, "must return the batch's 32 inputs"),
        ({"transform": lambda inputs, rng: inputs[..., :9]}, "shapes cannot be multiplied"),
    ],
)
@pytest.mark.parametrize("play", [safl.run, lambda each: safl.sweep(each, store=None)])
def test_bad_code_stops_before_any_data_is_loaded(settings, cause, play):
    with pytest.raises(safl.SaflError, match=cause):  # these tests have no CIFAR-10
        play(safl.Experiment(model="logistic", **settings))


SCALE = 1.0


class Tempered(nn.Module):
    shift = 0.0

    def __init__(self):
        super().__init__()
        self.conv, self.pool, self.temperature = nn.Conv2d(1, 2, 3), nn.MaxPool2d(2), 1.0

    def forward(self, images):
        return (
            self.pool(self.conv(images).relu()).flatten(1) * SCALE / self.temperature + self.shift
        )


CHANGES = {
    "a hook": lambda model: model.conv.register_forward_hook(lambda *call: -call[2]),
    "an attribute": lambda model: setattr(model, "temperature", 2.0),
    "an attribute of its class": lambda model: setattr(model, "shift", 1.0),
    "a layer": lambda model: setattr(model, "pool", nn.AvgPool2d(2)),
    "a layer's setting": lambda model: setattr(model.pool, "stride", 1),
    "a weight": lambda model: setattr(model.conv, "bias", nn.Parameter(torch.ones(2))),
    "a parametrisation": lambda model: nn.utils.parametrizations.spectral_norm(model.conv).eval(),
}


@pytest.mark.parametrize("change", [*CHANGES, "a global"])
def test_the_faster_pass_follows_any_later_change(change, monkeypatch):
    model, images = Tempered(), torch.randn(3, 1, 8, 8)
    forward = safl.faster(model)
    assert forward is not model and not torch.equal(before := forward(images), images)
    CHANGES.get(change, lambda _: monkeypatch.setitem(globals(), "SCALE", 3.0))(model)
    assert torch.equal(after := forward(images), model(images))
    assert after.shape != before.shape or not torch.allclose(after, before)


def test_a_loop_may_flatten_the_gradients_of_a_cnn():
    result = safl.run(DIGITS.replace(name=Scaffold, semiasync_deg=4, local_training=scaffold))
    assert result.rounds["loss"].is_monotonic_decreasing


def test_in_a_users_loop_the_model_is_fused_and_can_be_copied_and_transformed():
    def checking(model, batches, task):
        inputs, targets = next(iter(batches))
        assert inputs.is_contiguous()
        twin = copy.deepcopy(model)
        nn.init.zeros_(twin.fc3.weight), nn.init.zeros_(twin.fc3.bias)
        assert not twin(inputs).any() and model(inputs).any()
        named = dict(model.named_parameters())
        loss = lambda w: cross_entropy(torch.func.functional_call(model, w, inputs), targets)  # noqa: E731
        with torch.profiler.profile() as profile:
            cross_entropy(model(inputs), targets).backward()
        torch.testing.assert_close(
            torch.func.grad(loss)(named)["conv1.bias"], model.conv1.bias.grad
        )
        return {"train_loss": sum(event.name == "_Fused" for event in profile.events())}

    result = safl.run(DIGITS.replace(local_training=checking, num_server_rounds=1))
    assert result.rounds["train_loss"].tolist() == [2]


class NextToken(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Embedding(5, 8), nn.Linear(8, 5))


def test_targets_by_token_are_learnt_and_padding_is_left_out():
    tokens = np.random.default_rng(0).integers(5, size=(200, 6))
    targets = np.where(np.arange(6) < 4, (tokens + 1) % 5, -100)
    name = safl.own_data("tokens", (tokens, targets), (tokens[:50], targets[:50]))
    base = safl.Experiment(dataset_name=name, num_clients=2, fraction_evaluate=0, name="FedAvg")
    result = safl.run(base.replace(model=NextToken, learning_rate=0.5, num_server_rounds=5))
    model = NextToken()
    model.load_state_dict(result.arrays.to_torch_state_dict())
    loss = cross_entropy(model(torch.tensor(tokens[:50])).mT, torch.tensor(targets[:50]))
    assert result.rounds.iloc[-1][["accuracy", "loss"]].tolist() == pytest.approx(
        [1, loss.item()], 1e-3
    )
    with pytest.raises(safl.SaflError, match="a class for each token"):
        safl.run(base)
