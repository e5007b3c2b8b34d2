"""Decides whether a reply may touch the model or the metrics."""

import math
from collections.abc import Sequence
from typing import NamedTuple, TypeVar

import numpy as np
from flwr.app import ArrayRecord, Message, MetricRecord, RecordDict

from safl.arrays import values_of
from safl.runtimes.flower_internals import ErrorCode

Record = TypeVar("Record")

_OUTCOME_OF_ERROR = {
    ErrorCode.MESSAGE_UNAVAILABLE: "expired",
    ErrorCode.REPLY_MESSAGE_UNAVAILABLE: "expired",
    ErrorCode.NODE_UNAVAILABLE: "node_left",
    ErrorCode.CLIENT_APP_CRASHED: "crashed",
}


class Fault(NamedTuple):
    outcome: str
    explanation: str


def records_of(reply: Message, kind: type[Record]) -> dict[str, Record]:
    """As `content.array_records` and its like, which rebuild a checked dict on every use."""
    return {name: record for name, record in reply.content.items() if type(record) is kind}


def only(reply: Message, kind: type[Record]) -> Record:
    """The one record of this kind in a usable reply, under whatever name the app gave it."""
    return next(iter(records_of(reply, kind).values()))


def metric_in(reply: Message, name: str) -> float:
    """NaN unless the reply has one MetricRecord with a number by this name."""
    records = list(records_of(reply, MetricRecord).values())
    number = records[0].get(name) if len(records) == 1 else None
    return number if isinstance(number, int | float) else math.nan


def sent_round(reply: Message, server_round: int) -> int:
    """The round whose model the task started from. Outside safl's loop, that is this one."""
    return int(reply.metadata.group_id or server_round)


def find_fault(reply: Message, weighted_by_key: str) -> Fault | None:
    if reply.has_error():
        code = reply.error.code
        return Fault(_OUTCOME_OF_ERROR.get(code, "error"), reply.error.reason or f"code {code}")
    examples = metric_in(reply, weighted_by_key)
    if math.isnan(examples):
        return Fault("malformed", f"it needs exactly one MetricRecord, with {weighted_by_key!r}")
    if not 0 < examples < math.inf:
        return Fault("no_examples", f"{weighted_by_key!r} is {examples}")
    return None


def find_array_fault(records: Sequence[ArrayRecord], model: ArrayRecord) -> Fault | None:
    if len(records) != 1:
        return Fault("malformed", "it needs exactly one ArrayRecord")
    # An empty model lets the clients provide the first one, as Flower's FedAvg does.
    if model and records[0].keys() != model.keys():
        return Fault("malformed", "its arrays are not named as the model's are")
    for name, array in records[0].items():
        try:
            values = values_of(array)
            finite = np.isfinite(values).all()
        except (TypeError, ValueError, EOFError):
            return Fault("malformed", f"array {name!r} does not hold numbers")
        if model and values.shape != tuple(model[name].shape):
            return Fault("malformed", f"{name!r} has shape {values.shape}, not {model[name].shape}")
        if not finite:
            return Fault("not_finite", f"array {name!r} holds NaN or infinity")
    return None


def make_alike(replies: Sequence[Message]) -> None:
    """Give usable replies the same record names and metrics. Flower raises if they differ."""
    layouts = [
        {
            (name, len(v) if isinstance(v, list) else None)
            for name, v in only(r, MetricRecord).items()
        }
        for r in replies
    ]
    common = {name for name, _ in set.intersection(*layouts)}
    names = [
        [*records_of(reply, MetricRecord), *records_of(reply, ArrayRecord)] for reply in replies
    ]
    if all(len(layout) == len(common) for layout in layouts) and names.count(names[0]) == len(
        names
    ):
        return
    for reply in replies:
        kept = {name: v for name, v in only(reply, MetricRecord).items() if name in common}
        records = [MetricRecord(kept), *records_of(reply, ArrayRecord).values()]
        reply.content = RecordDict(dict(zip(names[0], records, strict=False)))  # type: ignore[arg-type]
