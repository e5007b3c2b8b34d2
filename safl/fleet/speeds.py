"""How long a task takes in each paper's model, and the fleet that the settings make of those."""

import math
from collections.abc import Callable
from dataclasses import fields
from functools import lru_cache, partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from safl.errors import SaflError
from safl.fleet import Fleet, Latency, Mbps, transfer_seconds
from safl.fleet.own import explaining, is_stored
from safl.fleet.phones import PHONES, phone_latency, phone_links
from safl.fleet.settings import FleetSettings
from safl.seeds import keyed_rng
from safl.settings import kebab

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

    @property
    def batches(self) -> list[float]:
        """In each client's task."""
        if self.local_steps:
            return [self.local_steps] * len(self.shard_sizes)
        return (self.local_epochs * self.shard_sizes / self.batch_size).tolist()


def fleet_for(settings: FleetSettings, work: Workload) -> Fleet:
    """Transfers whose size is known beforehand become part of its `latency`."""
    chosen = _chosen(settings)
    working = chosen.pop("latency", None) or _working(settings, work)
    transfers = _take_known_transfers(chosen, work)
    sleep = work.epochs * settings.slow_sleep_seconds
    number_slow, startup = settings.number_slow, settings.startup_seconds
    own_overhead, own_sleep = chosen.pop("overhead", None), chosen.pop("sleep", None)

    def latency(client: int, task: int) -> float:
        waiting = transfers[client] + sleep * (client < number_slow) + startup * (task == 0)
        return working(client, task) + waiting

    def overhead(client: int, task: int) -> float:
        own = own_overhead(client, task) if own_overhead else 0.0
        return own + transfers[client] + startup * (task == 0)

    if own_sleep and settings.drifting_slow:
        raise SaflError("The fleet has its own sleep. Leave out drifting-slow.")
    drifting = _drifting_sleep(settings, sleep) if settings.drifting_slow else own_sleep
    chosen.setdefault("steps_per_task", work.local_steps or work.batches.__getitem__)
    return Fleet(latency, sleep=drifting, overhead=overhead, **chosen)


def _chosen(settings: FleetSettings) -> dict[str, Any]:
    """A Fleet's fields, from the settings and from the user's own. Only one may give each."""
    shared = {field.name for field in fields(Fleet)} & FleetSettings.model_fields.keys()
    chosen = {name: getattr(settings, name) for name in shared}
    chosen |= {"seed": settings.timing_seed, "spells": settings.fleet_spells}
    links: tuple[Mbps, Mbps] = settings.link_mbps, settings.link_mbps
    if settings.fleet == PHONES and not settings.link_mbps:
        links = phone_links(settings.num_clients, settings.timing_seed)
    for name, mbps in zip(("down_mbps", "up_mbps"), links, strict=True):
        chosen[name] = chosen[name] or mbps
    if not (own := settings.users_fleet()):
        return chosen
    own.check_clients(settings.num_clients)
    _refuse_clashes(own, chosen, settings)
    latency = explaining(own.latency)
    for client in (0, settings.num_clients - 1):  # a wrong signature or a short list shows at once
        latency(client, 0)
    return chosen | own.given | {"latency": latency}


def _refuse_clashes(own: Fleet, chosen: dict[str, Any], settings: FleetSettings) -> None:
    # A stored run has every setting, so there a default does not count as given.
    asked = set() if is_stored(settings.fleet) else settings.model_fields_set
    for name, value in own.given.items():
        if name == "seed" or chosen.get(name) is None or chosen[name] == value:
            continue
        if name == "timeout":
            raise SaflError(f"The fleet's timeout is {value:g}. Give the experiment the same.")
        if name in asked or chosen[name] != getattr(Fleet, name):
            raise SaflError(f"The fleet and the settings both give {kebab(name)}. Keep one.")


def _take_known_transfers(chosen: dict[str, Any], work: Workload) -> list[float]:
    """Each client's seconds both ways. Links stay in `chosen` if messages must be measured."""
    clients, megabytes = range(len(work.shard_sizes)), chosen["model_megabytes"]
    has_links = chosen["down_mbps"] or chosen["up_mbps"]
    if has_links and not megabytes and work.payload_bytes:
        megabytes = work.payload_bytes() / 1e6
    if not has_links or megabytes is None:
        return [0.0] * len(clients)
    links = chosen.pop("down_mbps"), chosen.pop("up_mbps")
    return [sum(transfer_seconds(megabytes, mbps, client) for mbps in links) for client in clients]


def drifting_slow_set(settings: FleetSettings, spell: int) -> frozenset[int]:
    """Who is slow in that span of `drift-seconds`. Each count up to the most is as likely."""
    rng = keyed_rng(settings.timing_seed, "slow set", spell)
    count = rng.integers(settings.drifting_slow, endpoint=True)
    return frozenset(rng.choice(settings.num_clients, count, replace=False).tolist())


def _drifting_sleep(settings: FleetSettings, seconds: float) -> Callable[[int, float], float]:
    slow_in = lru_cache(maxsize=1)(partial(drifting_slow_set, settings))
    return lambda client, now: seconds * (client in slow_in(int(now / settings.drift_seconds)))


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
    if settings.fleet == PHONES:
        return phone_latency(work.batches, settings.timing_seed)
    if settings.batches_per_second is None and settings.client_rate_std is None:
        return _two_speeds(settings, work)
    steps = work.local_steps
    seconds = [steps / _STEPS_PER_TASK if steps else work.local_epochs] * settings.num_clients
    if settings.batches_per_second is not None:
        seconds = (np.array(work.batches) / batches_per_second(settings)).tolist()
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
