"""How long clients take. The virtual clock schedules from it; a wall clock sleeps from it."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from flwr.app import ConfigRecord, Context, Message, MessageType
from flwr.clientapp.typing import ClientAppCallable, Mod

from safl.seeds import keyed_rng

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
    startup_seconds: float
    seed: int

    def __call__(self, client: int, task: int) -> float:
        slow = client < self.number_slow
        compute = self.slow_compute_seconds if slow else self.fast_compute_seconds
        compute *= self.relative_shard_sizes[client]
        compute *= keyed_rng(self.seed, "latency", client, task).lognormal(0, self.compute_spread)
        sleep = self.slow_sleep_seconds if slow else 0.0
        startup = self.startup_seconds if task == 0 else 0.0
        return startup + self.local_epochs * (compute + sleep)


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
        time.sleep(max(0.0, started + latency(client, task) - time.monotonic()))
        report_timing(reply, client, time.monotonic() - started)
        return reply

    return delay


def is_training(message: Message) -> bool:
    return message.metadata.message_type.partition(".")[0] == MessageType.TRAIN


def report_timing(reply: Message, client: int, seconds: float) -> None:
    if reply.has_content():
        reply.content[TIMING_RECORD] = ConfigRecord({"client": client, "seconds": seconds})
