"""How long clients take. The virtual clock schedules from it; a wall clock sleeps from it."""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
from flwr.app import ConfigRecord, Context, Message, MessageType
from flwr.clientapp.typing import ClientAppCallable, Mod

from safl.fleet_file import FleetSeconds
from safl.learning.data import Data
from safl.learning.splits import shards
from safl.seeds import keyed_rng

if TYPE_CHECKING:
    from safl.experiment import Experiment

Latency = Callable[[int, int], float]
"""Seconds from dispatch to reply, by client and by that client's task number, both from 0."""

TIMING_RECORD = "safl.timing"
"""The reply record in which a client tells its number and its task's duration."""


@dataclass(frozen=True)
class TwoSpeedFleet:
    """The FedSaSync papers' fleet: the first `number_slow` clients sleep in every epoch.

    Computing takes longer on a larger shard and varies from task to task. Sleep does neither.
    """

    relative_shard_sizes: Sequence[float]  # 1 is an equal share of the data
    number_slow: int
    local_epochs: int
    fast_compute_seconds: float
    slow_compute_seconds: float
    slow_sleep_seconds: float
    compute_spread: float
    seed: int

    def __call__(self, client: int, task: int) -> float:
        slow = client < self.number_slow
        compute = self.slow_compute_seconds if slow else self.fast_compute_seconds
        compute *= self.relative_shard_sizes[client]
        compute *= keyed_rng(self.seed, "latency", client, task).lognormal(0, self.compute_spread)
        sleep = self.slow_sleep_seconds if slow else 0.0
        return self.local_epochs * (compute + sleep)


@dataclass(frozen=True)
class ReplayedFleet:
    """Observed times, in order and then again. They are never scaled."""

    seconds: FleetSeconds
    cycle_from: int = 0

    def __call__(self, client: int, task: int) -> float:
        times = self.seconds[client]
        once = min(self.cycle_from, len(times) - 1)
        seconds = times[task if task < once else once + (task - once) % (len(times) - once)]
        return math.inf if seconds is None else seconds


def build_fleet(experiment: "Experiment", data: Data | None) -> Latency:
    fleet: Latency
    if experiment.fleet_seconds:
        # On a node that polls, the first time includes a wait for it, so that one is not reused.
        fleet = ReplayedFleet(experiment.fleet_seconds, cycle_from=experiment.node_poll_seconds > 0)
    else:
        fleet = _two_speeds(experiment, data)
    return lambda client, task: fleet(client, task) + (0 if task else experiment.startup_seconds)


def _two_speeds(experiment: "Experiment", data: Data | None) -> Latency:
    sizes = np.array([len(shard.train) for shard in shards(experiment, data)])
    return TwoSpeedFleet(
        relative_shard_sizes=(sizes / sizes.mean()).tolist(),
        number_slow=experiment.number_slow,
        local_epochs=experiment.local_epochs,
        fast_compute_seconds=experiment.fast_compute_seconds,
        slow_compute_seconds=experiment.slow_compute_seconds,
        slow_sleep_seconds=experiment.slow_sleep_seconds,
        compute_spread=experiment.compute_spread,
        seed=experiment.seed,
    )


def delay_mod(latency: Latency) -> Mod:
    """A Flower mod that holds each training reply until `latency` has passed on the wall clock."""

    def delay(message: Message, context: Context, call_next: ClientAppCallable) -> Message:
        if not is_training(message):
            return call_next(message, context)
        started = time.monotonic()
        client = int(context.node_config["partition-id"])
        counter = context.state.config_records.get(TIMING_RECORD, {"tasks": 0})
        task = int(counter["tasks"])  # type: ignore[arg-type]
        context.state[TIMING_RECORD] = ConfigRecord({"tasks": task + 1})
        reply = call_next(message, context)
        if (seconds := latency(client, task)) == math.inf:
            raise TimeoutError("This task is never answered.")  # to sleep would block the node
        time.sleep(max(0.0, started + seconds - time.monotonic()))
        report_timing(reply, client, time.monotonic() - started)
        return reply

    return delay


def is_training(message: Message) -> bool:
    return message.metadata.message_type.partition(".")[0] == MessageType.TRAIN


def report_timing(reply: Message, client: int, seconds: float) -> None:
    if reply.has_content():
        reply.content[TIMING_RECORD] = ConfigRecord({"client": client, "seconds": seconds})
