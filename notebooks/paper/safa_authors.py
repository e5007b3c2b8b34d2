"""The accounting of SAFA's authors (wingter562/SAFA), from which their tables come.

No server could run it, so it stays out of the server loop. docs/safa.md lists the differences.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from flwr.app import ArrayRecord
from numpy.typing import NDArray

from safl import Experiment
from safl.experiments.assembly import build_clients, build_fleet
from safl.fleet import transfer_seconds
from safl.fleet.speeds import batches_per_second
from safl.learning.data import Data
from safl.learning.splits import shards
from safl.seeds import keyed_rng
from safl.strategies.buffers import buffers_of
from safl.strategies.safa import merge, select
from safl.strategies.sampling import quota, sample
from safl.strategies.vectors import Layout, Vector, mixture
from safl.virtual.execution import isolated

SECONDS_PER_COPY = 0.008  # a model of 10 MB on the server's link of 10 Gbit/s

Mask = NDArray[np.bool_]
_FIRST_SECONDS = 0.01  # where the authors' timers start


@dataclass
class _Round:
    """Who does what, with a mask over the clients for each."""

    synced: Mask  # sent the global model
    deprecated: Mask
    trained: Mask
    picked: Mask
    longest_seconds: float
    version_variance: float = 0.0


def play_as_the_authors(experiment: Experiment, data: Data | None) -> dict[str, Any]:
    """The run's metrics and, with `data`, its kept model's loss after each round."""
    timing = _Timing(experiment)
    rounds = [timing.next_round(number) for number in range(experiment.num_server_rounds)]
    copies = np.array([each.synced.sum() for each in rounds])
    # Their counter of copies is never reset.
    distribution = SECONDS_PER_COPY * np.cumsum(copies).mean()
    sync_ratio, fraction = copies.mean() / experiment.num_clients, experiment.fraction_train
    if experiment.name == "FedAvg":
        sync_ratio = fraction
    elif experiment.name == "FedCS" and sync_ratio > fraction + 1e-9:
        sync_ratio *= fraction / (fraction + 0.1)
    metrics = {
        "round_seconds": distribution + np.mean([each.longest_seconds for each in rounds]),
        "distribution_seconds": distribution,
        "effective_update_ratio": np.mean([each.picked.mean() for each in rounds]),
        "sync_ratio": sync_ratio,
        "version_variance": np.mean([each.version_variance for each in rounds]),
        "futility": np.mean(timing.wasted / timing.busy),
    }
    if data is None:
        return metrics
    with isolated():
        kept = _Training(experiment, data).play(rounds)
    best = {"best_accuracy": kept["accuracy"].max(), "best_loss": kept["loss"].min()}
    return metrics | best | {"losses": kept["loss"].tolist()}


class _Timing:
    def __init__(self, experiment: Experiment) -> None:
        self._experiment, clients = experiment, experiment.num_clients
        self._quota = quota(clients, experiment.fraction_train)
        self._limit = experiment.round_deadline or experiment.timeout
        self._transfer = transfer_seconds(experiment.model_megabytes or 0, experiment.link_mbps)
        latency = build_fleet(experiment, None).latency
        whole = np.array([latency(client, 1) for client in range(clients)])
        self._training, self._charged = whole - 2 * self._transfer, np.minimum(whole, self._limit)
        self._fastest_first = np.argsort(-batches_per_second(experiment))
        self._versions = np.full(clients, -1)
        self._picked: set[int] = set()
        self.busy = np.full(clients, _FIRST_SECONDS)
        self.wasted = np.full(clients, 0.0 if experiment.name == "SAFA" else _FIRST_SECONDS)

    def next_round(self, number: int) -> _Round:
        experiment = self._experiment
        draws = keyed_rng(experiment.timing_seed, "crashes", number).random(experiment.num_clients)
        alive = draws >= experiment.crash_prob
        if experiment.name == "SAFA":
            return self._safa(number, alive)
        return self._baseline(number, alive, progress=draws / (experiment.crash_prob or 1))

    def _safa(self, number: int, alive: Mask) -> _Round:
        lag = number - 1 - self._versions
        deprecated = lag > self._experiment.lag_tolerance
        self._versions[deprecated] = number - 1
        # Crashes are known in advance, and speed stands in for the order of arrival.
        eligible = (alive & (self._training <= self._limit))[self._fastest_first]
        self._picked = select(self._fastest_first[eligible].tolist(), self._picked, self._quota)
        picked = self._mask(list(self._picked))
        variance = self._versions[alive].var() if self._picked else 0.0
        self._versions[alive] = number
        self.busy += self._charged * alive
        self.wasted += self._charged * (alive & deprecated)
        longest = self._charged[picked].max(initial=0)
        return _Round((lag == 0) | deprecated, deprecated, alive, picked, longest, variance)

    def _baseline(self, number: int, alive: Mask, progress: NDArray[np.float64]) -> _Round:
        experiment, nobody = self._experiment, self._mask([])
        everybody = range(experiment.num_clients)
        sampled = self._mask(
            sample(everybody, self._quota, experiment.timing_seed, "train", number + 1)
        )
        seconds = self._charged
        if experiment.name == "FedCS":
            sampled &= self._training + self._transfer <= self._limit
        elif experiment.name == "FedAvg":  # it alone pays the whole limit for a crash
            seconds = np.where(alive, seconds, self._limit)
        self.busy += self._charged * sampled
        self.wasted += progress * self._charged * (sampled & ~alive)
        delivered = sampled & alive & (self._training <= self._limit)
        synced = nobody if experiment.name == "Local" else sampled
        return _Round(synced, nobody, delivered, delivered, seconds[sampled].max(initial=0))

    def _mask(self, clients: list[int]) -> Mask:
        mask = np.zeros(self._experiment.num_clients, dtype=bool)
        mask[clients] = True
        return mask


class _Training:
    def __init__(self, experiment: Experiment, data: Data) -> None:
        from safl.learning.stacking import fastest_trainer
        from safl.learning.training import Learner, initial_arrays

        self._experiment, self._shards = experiment, shards(experiment, data)
        largest = max(len(shard.train) for shard in self._shards)
        self._learner = fastest_trainer(Learner(experiment, data), largest)
        self._warm_up = fastest_trainer(Learner(experiment.replace(local_epochs=1), data), largest)
        self._test = build_clients(experiment, data).test
        self._first = initial_arrays(experiment)
        self._layout = Layout(self._first, buffers_of(self._first))
        sizes = np.array([len(shard.train) for shard in self._shards])
        self._shares = dict(enumerate(sizes / sizes.sum()))

    def play(self, rounds: list[_Round]) -> pd.DataFrame:
        """The loss and accuracy of the model that is kept after each round."""
        name, model = self._experiment.name, self._layout.flatten(self._first)
        starts = dict.fromkeys(self._shares, model)
        # In round 0 every client runs one epoch, crashed or not.
        cache = self._train(self._warm_up, starts, 0)
        own, kept, best_model = dict(cache), [{"loss": np.inf}], model
        for number, each in enumerate(rounds):
            if number:
                own |= dict.fromkeys(_clients(each.synced), model)
                starts = own
            at_work = {client: starts[client] for client in _clients(each.trained)}
            trained = self._train(self._learner, at_work, number)
            own |= trained
            if name == "SAFA":
                cache |= dict.fromkeys(_clients(each.deprecated), model)
                model = merge(cache, self._shares, trained, _clients(each.picked))
            elif name != "Local":  # those who delivered nothing count with the old model
                others = dict.fromkeys(self._shares, model) if number else cache
                model = mixture(others | trained, self._shares)
            elif number == len(rounds) - 1:
                model = mixture(own, self._shares)
            else:
                continue
            # Unless it is the best yet on the test set, the round is undone.
            scores = self._test(self._record(model))
            if scores["loss"] < kept[-1]["loss"]:
                best_model = model
            model, kept = best_model, [*kept, min(kept[-1], scores, key=lambda s: s["loss"])]
        return pd.DataFrame(kept[1:], columns=["loss", "accuracy"])

    def _train(self, learner: Any, starts: dict[int, Vector], number: int) -> dict[int, Vector]:
        from safl.learning.training import Lesson

        experiment = self._experiment
        lessons = [
            Lesson(
                self._record(start),
                self._shards[client].train,
                keyed_rng(experiment.seed, "batches", client, number + 1),
                experiment.learning_rate,
            )
            for client, start in starts.items()
        ]
        trained = learner.train(lessons)
        return {
            c: self._layout.flatten(each.arrays) for c, each in zip(starts, trained, strict=True)
        }

    def _record(self, vector: Vector) -> ArrayRecord:
        return self._layout.unflatten(vector, self._first) or self._first


def _clients(mask: Mask) -> list[int]:
    return np.flatnonzero(mask).tolist()
