"""The model, the data, and how to train and test."""

from functools import cache

import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, Subset, TensorDataset

TRAIN_ROWS = 1400


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.last = nn.Conv2d(1, 8, 3, padding=1), nn.Linear(128, 10)

    def forward(self, images):
        return self.last(nn.functional.max_pool2d(self.conv(images).relu(), 2).flatten(1))


@cache
def digits():
    pixels, labels = load_digits(return_X_y=True)
    images = torch.tensor(pixels / 16, dtype=torch.float32).reshape(-1, 1, 8, 8)
    order = torch.randperm(len(labels), generator=torch.Generator().manual_seed(0))
    return TensorDataset(images[order], torch.tensor(labels)[order])


def load_data(partition_id, num_partitions, batch_size):
    rows = range(partition_id, TRAIN_ROWS, num_partitions)
    cut = len(rows) * 4 // 5
    training = DataLoader(Subset(digits(), rows[:cut]), batch_size, shuffle=True)
    return training, DataLoader(Subset(digits(), rows[cut:]), batch_size)


def load_test_data():
    return DataLoader(Subset(digits(), range(TRAIN_ROWS, len(digits()))), 128)


def train(model, loader, epochs, learning_rate):
    optimizer = torch.optim.SGD(model.parameters(), learning_rate, momentum=0.9)
    losses = []
    for _ in range(epochs):
        for images, labels in loader:
            optimizer.zero_grad()
            (loss := nn.functional.cross_entropy(model(images), labels)).backward()
            optimizer.step()
            losses.append(loss.item())
    return sum(losses) / len(losses)


@torch.no_grad()
def test(model, loader):
    loss = right = 0
    for images, labels in loader:
        scores = model(images)
        loss += nn.functional.cross_entropy(scores, labels, reduction="sum").item()
        right += (scores.argmax(1) == labels).sum().item()
    return loss / len(loader.dataset), right / len(loader.dataset)
