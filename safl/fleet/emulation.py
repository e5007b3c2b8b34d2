"""Makes a real client as slow and as unreliable as a fleet says."""

import math
import time
from typing import Any

from flwr.app import ArrayRecord, ConfigRecord, Context, Error, Message, MessageType
from flwr.clientapp.typing import ClientAppCallable, Mod

from safl.arrays import values_of
from safl.errors import SaflError
from safl.fleet import Fleet, Latency
from safl.flower_internals import SType, seconds_spent_starting
from safl.records import held_in, record, records_in

TIMING_RECORD = "safl.timing"
"""The reply record in which a client tells its number and its task's duration."""

SENT_AT = "sent-at"
"""The key in a training config that has the time on the run's clock."""

LOCAL_STEPS = "local-steps"
"""The key in a training config by which a server sets a task's length, as FedCompass does."""

UPLOAD_RECORD = "safl.upload"
"""The reply record in which a client that compresses tells the "bytes" that it would send."""

RESOURCES = "resources"
"""The action of the query in which FedCS asks a client for its "expected-seconds"."""

CRASH = 8, "an emulated crash"  # an error's code, which Flower does not use, and its reason


def delay_mod(latency: Latency | Fleet) -> Mod:
    """A Flower mod that holds each training reply until `latency` has passed on the wall clock.

    A SuperNode starts a process for each message. That counts as part of the task, as training
    does, because it takes longer when emulated nodes share cores.
    """
    fleet = Fleet.of(latency)

    def delay(message: Message, context: Context, call_next: ClientAppCallable) -> Message:
        if not is_training(message):
            return call_next(message, context)
        started = time.monotonic() - seconds_spent_starting()
        client = int(context.node_config["partition-id"])
        counter: Any = context.state.config_records.get(TIMING_RECORD, {"tasks": 0})
        context.state[TIMING_RECORD] = ConfigRecord({"tasks": counter["tasks"] + 1})
        sent_at, steps = in_config(message, SENT_AT) or 0.0, in_config(message, LOCAL_STEPS)
        size = bytes_in(message) if fleet.needs_sizes else 0
        seconds, crashes = fleet.fate(client, counter["tasks"], sent_at, steps, size)
        reply = Message(Error(*CRASH), reply_to=message) if crashes else call_next(message, context)
        if fleet.needs_sizes and seconds < math.inf:
            seconds += fleet.upload_seconds(client, bytes_in(reply), sent_at, sent_at + seconds)
        is_away = (fleet.offline_prob or fleet.availability) and seconds > fleet.timeout
        if (crashes and fleet.silent_crashes) or is_away:
            seconds = fleet.timeout + 0.1  # by then the server has given up
        if seconds == math.inf:
            raise TimeoutError("This task is never answered.")  # to sleep would block the node
        time.sleep(max(0.0, started + seconds - time.monotonic()))
        report_timing(reply, client, time.monotonic() - started)
        return reply

    return delay


def is_training(message: Message) -> bool:
    return message.metadata.message_type.partition(".")[0] == MessageType.TRAIN


def bytes_in(message: Message) -> float:
    """The raw values of all its arrays, unless a client tells what it would send."""
    records = records_in(message)
    if UPLOAD_RECORD in records:
        told = records[UPLOAD_RECORD].get("bytes")
        if not (isinstance(told, int | float) and 0 <= told < math.inf):
            raise SaflError(f"A client's upload is {told!r} bytes; it must be 0 or more.")
        return told
    arrays = (
        a for each in records.values() if isinstance(each, ArrayRecord) for a in each.values()
    )
    return sum(values_of(a).nbytes if a.stype == SType.NUMPY else len(a.data) for a in arrays)


def report_timing(reply: Message, client: int, seconds: float) -> None:
    records_in(reply)[TIMING_RECORD] = record(ConfigRecord, {"client": client, "seconds": seconds})


def in_config(message: Message, key: str) -> Any:
    for each in records_in(message).values():
        if type(each) is ConfigRecord and key in held_in(each):
            return each[key]
    return None
