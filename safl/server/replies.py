"""Decides whether a reply may touch the model or the metrics."""

import math

import numpy as np
from flwr.app import ArrayRecord, Message


def examples_in(reply: Message, weighted_by_key: str) -> float:
    """The weight that a reply claims, or NaN if it has none."""
    records = list(reply.content.metric_records.values())
    examples = records[0].get(weighted_by_key) if len(records) == 1 else None
    return examples if isinstance(examples, int | float) else math.nan


def find_fault(
    reply: Message, weighted_by_key: str, model: ArrayRecord | None = None
) -> tuple[str, str] | None:
    """The outcome and explanation for an unusable reply. With `model`, checks its arrays too."""
    if reply.has_error():
        return "error", reply.error.reason or f"error code {reply.error.code}"
    examples = examples_in(reply, weighted_by_key)
    if math.isnan(examples):
        return "malformed", f"a reply needs exactly one MetricRecord, with {weighted_by_key!r}"
    if not 0 < examples < math.inf:
        return "no_examples", f"{weighted_by_key!r} is {examples}"
    return None if model is None else _find_array_fault(reply, model)


def _find_array_fault(reply: Message, model: ArrayRecord) -> tuple[str, str] | None:
    records = list(reply.content.array_records.values())
    if len(records) != 1:
        return "malformed", "a reply needs exactly one ArrayRecord"
    # An empty model lets the clients provide the first one, as Flower's FedAvg does.
    if model and records[0].keys() != model.keys():
        return "malformed", "its arrays are not named as the model's are"
    for name, array in records[0].items():
        try:
            values = array.numpy()
            finite = np.isfinite(values).all()
        except (TypeError, ValueError, EOFError):
            return "malformed", f"array {name!r} does not hold numbers"
        if model and values.shape != tuple(model[name].shape):
            return "malformed", f"array {name!r} has shape {values.shape}, not {model[name].shape}"
        if not finite:
            return "not_finite", f"array {name!r} holds NaN or infinity"
    return None
