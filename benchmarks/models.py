"""Models and training as a user would write them. Both sides of a comparison use these."""

import torch
from torch import nn


def wide_cnn():
    return nn.Sequential(
        *(nn.Conv2d(3, 32, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(32, 64, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten()),
        *(nn.Linear(4096, 128), nn.ReLU(), nn.Linear(128, 10)),
    )


def mlp():
    return nn.Sequential(nn.Flatten(), nn.Linear(3072, 200), nn.ReLU(), nn.Linear(200, 10))


class LSTM(nn.Module):
    """It reads an image row by row."""

    def __init__(self):
        super().__init__()
        self.lstm, self.last = nn.LSTM(96, 64, batch_first=True), nn.Linear(64, 10)

    def forward(self, images):
        return self.last(self.lstm(images.transpose(1, 2).flatten(2))[0][:, -1])


class NextToken(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.lstm = nn.Embedding(64, 8), nn.LSTM(8, 64, batch_first=True)
        self.last = nn.Linear(64, 64)

    def forward(self, tokens):
        return self.last(self.lstm(self.embedding(tokens))[0]).mT


def clipped_adam(model, batches, task):
    optimizer = torch.optim.Adam(model.parameters(), 0.001)
    for inputs, targets in batches:
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(inputs), targets).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()


def shift_and_flip(images, rng):
    shifted = images.roll(rng.integers(-4, 5, 2).tolist(), (2, 3))
    return shifted.flip(3) if rng.random() < 0.5 else shifted
