"""What earlier releases stored still opens and goes on. Each folder is named for its format."""

import shutil
from pathlib import Path

import pytest
from flwr.serverapp.strategy import FedAvgM

import safl
from tests.helpers import grid_of, model

HERE = Path(__file__).parent


def with_a_server_optimiser(**options):
    return safl.SemiAsync(FedAvgM(server_momentum=0.5), semiasync_deg=2, **options)


def with_a_cache(**options):
    return safl.CA2FL(semiasync_deg=2, evaluate_every=2, **options)


@pytest.mark.parametrize(
    ("name", "make", "rounds_saved"),
    [("checkpoint-1", with_a_server_optimiser, 3), ("checkpoint-2", with_a_cache, 5)],
)
def test_a_checkpoint_with_tasks_in_flight(name, make, rounds_saved, tmp_path):
    def play(**options):
        strategy = make(**options)
        rounds = []
        strategy.on_round = lambda: rounds.append(1)
        return strategy.start(grid_of([1, 1.5, 4, 7]), model(0), 9), len(rounds)

    folder = shutil.copytree(HERE / name, tmp_path / "copy")
    (resumed, played), (whole, _) = play(checkpoint_dir=folder), play()
    assert played == 9 - rounds_saved
    assert resumed.arrays == whole.arrays
    assert resumed.rounds.equals(whole.rounds) and resumed.updates.equals(whole.updates)


@pytest.mark.parametrize("name", ["stopped-run-1", "stopped-run-2"])
def test_a_stopped_run(name, tmp_path):
    folder = shutil.copytree(HERE / name, tmp_path / "copy")
    stopped, rounds = safl.Run.load(folder), []
    assert (stopped.stop_reason, len(stopped.rounds)) == ("running", 3)
    resumed = safl.run(stopped.experiment, out=folder, on_round=lambda: rounds.append(1))
    assert len(rounds) == 8 - 3
    assert resumed.updates.equals(safl.run(stopped.experiment).updates)
