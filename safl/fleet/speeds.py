"""How long a task takes in each paper's model, and the fleet that the settings make of those."""

import math
from collections.abc import Callable
from dataclasses import fields
from functools import lru_cache, partial
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from safl.fleet import Fleet, Latency
from safl.fleet.settings import FleetSettings
from safl.seeds import keyed_rng

_STEPS_PER_TASK = 100  # AFL-Sim's default, to which its rates are taken to refer


class Workload(NamedTuple):
    """What a task is made of."""

    shard_sizes: NDArray[np.int64]
    local_epochs: int
    local_steps: int | None
    batch_size: int
    payload_bytes: Callable[[], int] | None = None  # each way, if it is known beforehand

    @property
    def epochs(self) -> float:
        """In passes over an equal share of the data."""
        if not self.local_steps:
            return self.local_epochs
        return self.local_steps * self.batch_size / self.shard_sizes.mean().item()


def fleet_for(settings: FleetSettings, work: Workload) -> Fleet:
    working = _working(settings, work)
    sleep = work.epochs * settings.slow_sleep_seconds
    transfers = 2 * transfer_seconds(settings.model_megabytes, settings.link_mbps)
    number_slow, startup = settings.number_slow, settings.startup_seconds

    def latency(client: int, task: int) -> float:
        waiting = transfers + sleep * (client < number_slow) + startup * (task == 0)
        return working(client, task) + waiting

    shared = {field.name for field in fields(Fleet)} & FleetSettings.model_fields.keys()
    faults = {name: getattr(settings, name) for name in shared}
    drifting = _drifting_sleep(settings, sleep) if settings.drifting_slow else None
    batches = (work.local_epochs * work.shard_sizes / work.batch_size).tolist()
    faults["steps_per_task"] = work.local_steps or batches.__getitem__
    return Fleet(latency, seed=settings.timing_seed, sleep=drifting, **faults)


def drifting_slow_set(settings: FleetSettings, spell: int) -> frozenset[int]:
    """Who is slow in that span of `drift-seconds`. Each count up to the most is as likely."""
    rng = keyed_rng(settings.timing_seed, "slow set", spell)
    count = rng.integers(settings.drifting_slow, endpoint=True)
    return frozenset(rng.choice(settings.num_clients, count, replace=False).tolist())


def _drifting_sleep(settings: FleetSettings, seconds: float) -> Callable[[int, float], float]:
    slow_in = lru_cache(maxsize=1)(partial(drifting_slow_set, settings))
    return lambda client, now: seconds * (client in slow_in(int(now / settings.drift_seconds)))


def transfer_seconds(megabytes: float, mbps: float | None) -> float:
    return 8 * megabytes / mbps if mbps else 0.0


def client_rates(settings: FleetSettings) -> NDArray[np.float64]:
    """AFL-Sim's replies per second: lognormal, and for a given seed the very ones that it draws."""
    rng = np.random.default_rng(settings.timing_seed)
    return rng.lognormal(0, settings.client_rate_std or 0, settings.num_clients)


def batches_per_second(settings: FleetSettings) -> NDArray[np.float64]:
    """SAFA's speeds: exponential about the mean that is given, unless each is given."""
    if isinstance(speeds := settings.batches_per_second, tuple):
        return np.array(speeds)
    rng = keyed_rng(settings.timing_seed, "speeds")
    return rng.exponential(speeds or 1, settings.num_clients)


def _working(settings: FleetSettings, work: Workload) -> Latency:
    if settings.fleet_seconds:
        return _replayed(settings)
    if settings.batches_per_second is None and settings.client_rate_std is None:
        return _two_speeds(settings, work)
    steps = work.local_steps
    seconds = [steps / _STEPS_PER_TASK if steps else work.local_epochs] * settings.num_clients
    if settings.batches_per_second is not None:
        rows = work.local_epochs * work.shard_sizes
        batches = work.local_steps or rows / work.batch_size
        seconds = (batches / batches_per_second(settings)).tolist()
    if settings.client_rate_std is None:
        return lambda client, task: seconds[client]
    means, seed = (seconds / client_rates(settings)).tolist(), settings.timing_seed
    return lambda client, task: keyed_rng(seed, "delay", client, task).exponential(means[client])


def _two_speeds(settings: FleetSettings, work: Workload) -> Latency:
    """The FedSaSync papers' computing time: longer on a larger shard, and varying by task."""
    sizes = work.shard_sizes
    is_slow = np.arange(len(sizes)) < settings.number_slow
    epoch = np.where(is_slow, settings.slow_compute_seconds, settings.fast_compute_seconds)
    shares = 1 if work.local_steps else sizes / sizes.mean()
    medians = (work.epochs * epoch * shares).tolist()
    seed, spread = settings.timing_seed, settings.compute_spread

    def latency(client: int, task: int) -> float:
        return medians[client] * keyed_rng(seed, "latency", client, task).lognormal(0, spread)

    return latency


def _replayed(settings: FleetSettings) -> Latency:
    """Observed times, in order and then again. They are never scaled."""
    observed = settings.fleet_seconds or ()
    # On a node that polls, the first time includes a wait for it, so that one is not reused.
    cycle_from = int(settings.node_poll_seconds > 0)

    def latency(client: int, task: int) -> float:
        times = observed[client]
        once = min(cycle_from, len(times) - 1)
        seconds = times[task if task < once else once + (task - once) % (len(times) - once)]
        return math.inf if seconds is None else seconds

    return latency
