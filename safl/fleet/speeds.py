"""How long a task takes in each paper's model, and an experiment's fleet made from those."""

import math
from collections.abc import Callable
from dataclasses import fields
from functools import lru_cache, partial

import numpy as np
from numpy.typing import NDArray

from safl.experiments.experiment import Experiment
from safl.fleet import Fleet, Latency
from safl.learning.data import Data
from safl.learning.splits import shards
from safl.seeds import keyed_rng

_STEPS_PER_TASK = 100  # AFL-Sim's default, to which its rates are taken to refer


def build_fleet(experiment: Experiment, data: Data | None) -> Fleet:
    working = _working(experiment, data)
    sleep = _epochs(experiment, data) * experiment.slow_sleep_seconds
    transfers = 2 * transfer_seconds(experiment.model_megabytes, experiment.link_mbps)
    number_slow, startup = experiment.number_slow, experiment.startup_seconds

    def latency(client: int, task: int) -> float:
        waiting = transfers + sleep * (client < number_slow) + startup * (task == 0)
        return working(client, task) + waiting

    shared = {field.name for field in fields(Fleet)} & Experiment.model_fields.keys()
    settings = {name: getattr(experiment, name) for name in shared}
    drifting = _drifting_sleep(experiment, sleep) if experiment.drifting_slow else None
    return Fleet(latency, seed=experiment.timing_seed, sleep=drifting, **settings)


def drifting_slow_set(experiment: Experiment, spell: int) -> frozenset[int]:
    """Who is slow in that span of `drift-seconds`. Each count up to the most is as likely."""
    rng = keyed_rng(experiment.timing_seed, "slow set", spell)
    count = rng.integers(experiment.drifting_slow, endpoint=True)
    return frozenset(rng.choice(experiment.num_clients, count, replace=False).tolist())


def _drifting_sleep(experiment: Experiment, seconds: float) -> Callable[[int, float], float]:
    slow_in = lru_cache(maxsize=1)(partial(drifting_slow_set, experiment))
    return lambda client, now: seconds * (client in slow_in(int(now / experiment.drift_seconds)))


def transfer_seconds(megabytes: float, mbps: float | None) -> float:
    return 8 * megabytes / mbps if mbps else 0.0


def client_rates(experiment: Experiment) -> NDArray[np.float64]:
    """AFL-Sim's replies per second: lognormal, and for a given seed the very ones that it draws."""
    rng = np.random.default_rng(experiment.timing_seed)
    return rng.lognormal(0, experiment.client_rate_std or 0, experiment.num_clients)


def batches_per_second(experiment: Experiment) -> NDArray[np.float64]:
    """SAFA's speeds: exponential about the mean that is given, unless each is given."""
    if isinstance(speeds := experiment.batches_per_second, tuple):
        return np.array(speeds)
    rng = keyed_rng(experiment.timing_seed, "speeds")
    return rng.exponential(speeds or 1, experiment.num_clients)


def _working(experiment: Experiment, data: Data | None) -> Latency:
    if experiment.fleet_seconds:
        return _replayed(experiment)
    if experiment.batches_per_second is None and experiment.client_rate_std is None:
        return _two_speeds(experiment, data)
    steps = experiment.local_steps
    seconds = [
        steps / _STEPS_PER_TASK if steps else experiment.local_epochs
    ] * experiment.num_clients
    if experiment.batches_per_second is not None:
        rows = experiment.local_epochs * _shard_sizes(experiment, data)
        batches = experiment.local_steps or rows / experiment.batch_size
        seconds = (batches / batches_per_second(experiment)).tolist()
    if experiment.client_rate_std is None:
        return lambda client, task: seconds[client]
    means, seed = (seconds / client_rates(experiment)).tolist(), experiment.timing_seed
    return lambda client, task: keyed_rng(seed, "delay", client, task).exponential(means[client])


def _two_speeds(experiment: Experiment, data: Data | None) -> Latency:
    """The FedSaSync papers' computing time: longer on a larger shard, and varying by task."""
    sizes = _shard_sizes(experiment, data)
    is_slow = np.arange(len(sizes)) < experiment.number_slow
    epoch = np.where(is_slow, experiment.slow_compute_seconds, experiment.fast_compute_seconds)
    shares = 1 if experiment.local_steps else sizes / sizes.mean()
    medians = (_epochs(experiment, data) * epoch * shares).tolist()
    seed, spread = experiment.timing_seed, experiment.compute_spread

    def latency(client: int, task: int) -> float:
        return medians[client] * keyed_rng(seed, "latency", client, task).lognormal(0, spread)

    return latency


def _epochs(experiment: Experiment, data: Data | None) -> float:
    """A task's work, in passes over an equal share of the data."""
    if not experiment.local_steps:
        return experiment.local_epochs
    return experiment.examples_per_task / _shard_sizes(experiment, data).mean().item()


def _replayed(experiment: Experiment) -> Latency:
    """Observed times, in order and then again. They are never scaled."""
    observed = experiment.fleet_seconds or ()
    # On a node that polls, the first time includes a wait for it, so that one is not reused.
    cycle_from = int(experiment.node_poll_seconds > 0)

    def latency(client: int, task: int) -> float:
        times = observed[client]
        once = min(cycle_from, len(times) - 1)
        seconds = times[task if task < once else once + (task - once) % (len(times) - once)]
        return math.inf if seconds is None else seconds

    return latency


def _shard_sizes(experiment: Experiment, data: Data | None) -> NDArray[np.int64]:
    return np.array([len(shard.train) for shard in shards(experiment, data)])
