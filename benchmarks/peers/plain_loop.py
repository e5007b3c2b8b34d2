"""FedAvg as a plain PyTorch loop over the clients."""

import runpy
import time
from pathlib import Path

import numpy as np
import torch
import work
from torch import nn
from torch.nn.functional import cross_entropy
from work import job


def resnet18():
    from torchvision.models import resnet18

    model = resnet18(num_classes=10)
    model.conv1, model.maxpool = nn.Conv2d(3, 64, 3, 1, 1, bias=False), nn.Identity()
    return model


def squared_hinge(outputs, labels):
    return (1 - (2 * labels - 1) * outputs[:, 0]).relu().square().mean()


def batches(inputs, labels):
    if job.shuffle:
        order = torch.randperm(len(labels))
        inputs, labels = inputs[order], labels[order]
    some = inputs.split(job.batch_size)
    some = (own(job.transform)(each, rng) for each in some) if job.transform else some
    return zip(some, labels.split(job.batch_size), strict=True)


def own(name):
    return builders[name.removeprefix("models:")]


def sgd(model, batches, task):
    optimizer = torch.optim.SGD(model.parameters(), job.learning_rate, job.momentum)
    for inputs, labels in batches:
        optimizer.zero_grad()
        loss_of(model(inputs), labels).backward()
        optimizer.step()


clients, (test_inputs, test_labels) = work.shards(), work.load("test")
builders = {"cnn": work.CNN, "resnet18": resnet18, "svm": lambda: nn.Linear(35, 1)}
builders |= runpy.run_path(Path(__file__).parents[1] / "models.py")
model, rng = own(job.model)(), np.random.default_rng(0)
train = own(job.local_training) if job.local_training else sgd
loss_of = squared_hinge if job.model == "svm" else cross_entropy
rows = sum(len(labels) for _, labels in clients)
torch.optim.SGD(model.parameters())  # its first use loads a compiler
began = time.perf_counter()
for _ in range(job.rounds):
    start = {name: value.clone() for name, value in model.train().state_dict().items()}
    mean = dict.fromkeys(start, 0)
    for inputs, labels in clients:
        model.load_state_dict(start)
        train(model, (batch for _ in range(job.epochs) for batch in batches(inputs, labels)), None)
        for name, value in model.state_dict().items():
            mean[name] += value * (len(labels) / rows)
    model.load_state_dict(mean)
    with torch.no_grad():
        outputs = torch.cat([model.eval()(inputs) for inputs in test_inputs.split(200)])
    guesses = outputs[:, 0] > 0 if job.model == "svm" else outputs.argmax(1)
work.report(began, job.rounds * job.epochs * rows, (guesses == test_labels).float().mean().item())
