import pytest
from hypothesis import settings

import safl

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")


@pytest.fixture
def tiny():
    """A real training of about a second."""
    return safl.Experiment(
        dataset_name="mnist-5k",
        num_clients=8,
        number_slow=1,
        semiasync_deg=3,
        fraction_train=0.5,
        num_server_rounds=3,
    )


@pytest.fixture(autouse=True)
def no_outside_data(monkeypatch):
    monkeypatch.delenv("SAFL_DATA_DIR", raising=False)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")


@pytest.fixture(autouse=True)
def no_waiting_for_the_disk(monkeypatch):
    """Only a power cut would show the difference, and each checkpoint waits three times."""
    monkeypatch.setattr("os.fsync", lambda descriptor: None)
