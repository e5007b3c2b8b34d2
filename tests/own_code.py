"""A user's module: a model and a strategy that other processes can import."""

import numpy as np
import torch
from torch import nn

import safl


class Small(nn.Module):
    """It calls `view`, as Flower's quickstart does, and has BatchNorm and dropout."""

    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(1, 4, 5, stride=4)
        self.rest = nn.Sequential(nn.BatchNorm1d(144), nn.Dropout(0.1), nn.Linear(144, 10))

    def forward(self, images):
        return self.rest(self.conv(images).relu().view(-1, 144))


class Median(safl.UpdateRule):
    asynchronous = True

    def __init__(self, scale=1.0, **keywords):
        super().__init__(**keywords)
        self.scale = scale

    def change(self, model, updates):
        return self.scale * np.median([update.delta for update in updates], axis=0)


def sgd(model, batches, task):
    optimizer = torch.optim.SGD(model.parameters(), task.learning_rate, momentum=0.9)
    for inputs, targets in batches:
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(inputs), targets).backward()
        optimizer.step()


def shift(images, rng):
    return images.roll(int(rng.integers(-1, 2)), -1)


def scaffold(model, batches, task):
    vector = nn.utils.parameters_to_vector
    start = vector(model.parameters()).detach()
    shared, own = task.received.get("c", 0 * start), task.state.get("c", 0 * start)
    for inputs, targets in batches:
        loss = nn.functional.cross_entropy(model(inputs), targets)
        weights = vector(model.parameters())
        gradient = vector(torch.autograd.grad(loss, list(model.parameters())))
        stepped = weights.detach() - task.learning_rate * (gradient + shared - own)
        nn.utils.vector_to_parameters(stepped, model.parameters())
    task.reply["change"] = (start - stepped) / (len(batches) * task.learning_rate) - shared
    task.state["c"] = own + task.reply["change"]


class Scaffold(safl.UpdateRule):
    def reset(self):
        self.c = 0.0

    def to_clients(self, server_round):
        return {"c": self.c}

    def change(self, model, updates):
        self.c = self.c + sum(each.extras["change"] for each in updates) / len(self.roster.nodes)
        return np.mean([each.delta for each in updates], axis=0)
