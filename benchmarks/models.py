"""Models as a user would write them, for CIFAR-10. Both sides of a comparison build these."""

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
