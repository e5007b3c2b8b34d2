"""Decides whether a reply may touch the model or the metrics."""

import math
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from flwr.app import ArrayRecord, Message, MetricRecord
from numpy.typing import NDArray

from safl.arrays import is_finite, values_of
from safl.fleet.emulation import CRASH
from safl.flower_internals import ErrorCode
from safl.records import held_in, records_in

EXTRAS_RECORD = "safl.extras"
"""The record of arrays that travel beside the model, either way."""

_OUTCOME_OF_ERROR = {ErrorCode.NODE_UNAVAILABLE: "node_left", CRASH[0]: "crashed"}

_LEGACY_CLIENT = (
    "the ClientApp has a NumPyClient or Client, which takes only the messages of Flower's older "
    "strategies. Move its `fit` and `evaluate` to @app.train() and @app.evaluate()"
)


class Fault(NamedTuple):
    outcome: str
    explanation: str


def records_of[Record](reply: Message, kind: type[Record]) -> dict[str, Record]:
    """As `content.array_records` and its like, which rebuild a checked dict on every use."""
    records = records_in(reply).items()
    return {name: each for name, each in records if type(each) is kind and name != EXTRAS_RECORD}


def only[Record](reply: Message, kind: type[Record]) -> Record:
    """The one record of this kind in a usable reply, under whatever name the app gave it."""
    for name, record in records_in(reply).items():
        if type(record) is kind and name != EXTRAS_RECORD:
            return record
    raise KeyError(kind)


def extras_of(reply: Message) -> ArrayRecord | None:
    found = records_in(reply).get(EXTRAS_RECORD)
    return found if type(found) is ArrayRecord else None


def metric_in(reply: Message, name: str) -> float:
    """NaN unless the reply has one MetricRecord with a number by this name."""
    records = [each for each in records_in(reply).values() if type(each) is MetricRecord]
    number = held_in(records[0]).get(name) if len(records) == 1 else None
    return number if isinstance(number, (int, float)) else math.nan


def sent_round(reply: Message, server_round: int) -> int:
    """The round whose model the task started from. Outside safl's loop, that is this one."""
    return int(reply.metadata.group_id or server_round)


def find_fault(reply: Message, weighted_by_key: str) -> Fault | None:
    if reply.has_error():
        code = reply.error.code
        if re.search(r"(fit|evaluate)ins\.", reply.error.reason or ""):  # what Flower looks for
            return Fault("malformed", _LEGACY_CLIENT)
        return Fault(_OUTCOME_OF_ERROR.get(code, "error"), reply.error.reason or f"code {code}")
    examples = metric_in(reply, weighted_by_key)
    if math.isnan(examples):
        wanted = f"a number under weighted_by_key, {weighted_by_key!r}"
        return Fault("malformed", f"it needs exactly one MetricRecord, with {wanted}")
    if not 0 < examples < math.inf:
        return Fault("no_examples", f"{weighted_by_key!r} is {examples}")
    return None


def find_array_fault(records: Sequence[ArrayRecord], current: ArrayRecord) -> Fault | None:
    if len(records) != 1:
        return Fault("malformed", "it needs exactly one ArrayRecord")
    trained, model = held_in(records[0]), held_in(current)
    # An empty model lets the clients provide the first one, as Flower's FedAvg does.
    if model and trained.keys() != model.keys():
        return Fault("malformed", _other_names(records[0], current))
    for name, array in trained.items():
        try:
            values = values_of(array)
            finite = is_finite(values)
        except TypeError, ValueError, EOFError:
            return Fault("malformed", f"array {name!r} does not hold numbers")
        if model and values.shape != tuple(model[name].shape):
            shapes = f"{values.shape}, and in the model {tuple(model[name].shape)}"
            return Fault("malformed", f"array {name!r} has the shape {shapes}")
        if not (finite or (model and _has_no_new_infinity(values, values_of(model[name])))):
            return Fault("not_finite", f"array {name!r} holds NaN or infinity")
    return None


def _other_names(reply: ArrayRecord, model: ArrayRecord) -> str:
    if extra := reply.keys() - model.keys():
        return f"it has an array {min(extra)!r}, and the model has none. Name the arrays alike"
    return (
        f"it has {len(reply)} of the model's {len(model)} arrays, and lacks "
        f"{min(model.keys() - reply.keys())!r}. If clients share only some layers, give only "
        "those as initial_arrays"
    )


def _has_no_new_infinity(values: NDArray[Any], before: NDArray[Any]) -> bool:
    """An attention mask holds the same infinities in every model."""
    is_odd = ~np.isfinite(values)
    return np.array_equal(values[is_odd], before[is_odd], equal_nan=True)
