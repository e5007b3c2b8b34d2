"""Tests why some cells of the preprint's Tables 3 and 4 differ from ours by over 10%.

A cell is (loss after round 1 − last loss) / time. This changes only the order of batches,
and writes figures/paper/preprint_misses.md. It needs the full data, and a few minutes.
"""

import pandas as pd
from joblib import cpu_count

import safl
from safl.files import resource
from safl.learning.client import client_app
from safl.learning.data import load_data
from safl.experiments.assembly import Work, first_model, play
from safl.store.record import as_run
from safl.store.store import Store
from safl.runs.sweep import stored_runs
from safl.fleet.speeds import build_fleet
from safl.studies.profiles import PREPRINT, PROFILES
from safl.studies.tables import preprint_efficiency
from safl.studies.text import as_markdown

DRAWS = 12


def with_batch_order_of_round(experiment, number):
    """The run in which every round shuffles as round `number` would."""

    def pretend(message, context, call_next):
        message.content["config"]["server-round"] = number
        return call_next(message, context)

    data = load_data(experiment.dataset_name)
    app, fleet = client_app(experiment, data, [pretend]), build_fleet(experiment, data)
    grid = safl.VirtualGrid(app, experiment.num_clients, fleet, workers=cpu_count())
    return as_run(experiment, data, play(Work(experiment, data), grid, first_model(experiment)))


def cells_with(dataset, first_loss=None, final_loss=None):
    """Our cells for `dataset` over the published ones, and again with one loss exchanged."""
    authors_seed = PROFILES["paper"]()["preprint"].adjusted(seeds=1).experiments()
    ours = preprint_efficiency(stored_runs(authors_seed, Store(resource("data/runs/paper"))))
    ours = ours[ours["data"] == dataset]
    first = ours["final_loss"] + ours["loss_drop_per_second"] * ours["total_seconds"]
    drop = (first_loss or first) - (final_loss or ours["final_loss"])
    exchanged = drop / ours["total_seconds"] / ours["published_loss_drop_per_second"]
    table = ours[["number_slow", "strategy", "time_ratio", "ratio"]]
    return as_markdown(table.assign(ratio_after_exchange=exchanged))


fedavg = PREPRINT.replace(name="FedAvg")
one_round = fedavg.replace(dataset_name="mnist", num_server_rounds=1)
first = pd.Series(
    with_batch_order_of_round(one_round, number).rounds["loss"].item()
    for number in range(1, DRAWS + 1)
)
repeated = with_batch_order_of_round(fedavg, 1)
loss = repeated.rounds["loss"]

resource("figures/paper/preprint_misses.md").write_text(
    f"""# Why some cells of Tables 3 and 4 differ

Written by `scripts/explain_preprint_misses.py`: FedAvg, seed 42, virtual clock. `ratio` is our cell
over the published one, and `time_ratio` is the same for the run's length.

## {repeated.data_title}: the last loss

The authors' code gives every round the same order of batches, and ours draws a new one. With
one order throughout, our loss is lowest in round {loss.idxmin() + 1} ({loss.min():.3f}) \
and ends at {loss.iloc[-1]:.3f}.
The last column uses that last loss.

{cells_with("CIFAR-10", final_loss=loss.iloc[-1])}
## MNIST: the first loss

From the same initial weights and shards, {DRAWS} orders of batches give a loss after round 1 of
{first.min():.3f} to {first.max():.3f} (mean {first.mean():.3f}, SD {first.std():.3f}). The stored \
runs drew {first[0]:.3f}, and the authors logged 1.558.
The last column uses the mean.

{cells_with("MNIST", first_loss=first.mean())}""",
    encoding="utf-8",
)
