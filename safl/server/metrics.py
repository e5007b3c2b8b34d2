"""Clients' metrics, of any shape and from however few of them."""

import math
from collections import defaultdict
from collections.abc import Sequence
from logging import getLogger
from typing import Any

import numpy as np
from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord, RecordDict

from safl.records import held_in, records_in
from safl.server.replies import EXTRAS_RECORD, extras_of, metric_in, only, records_of

log = getLogger("flwr")

# Ours, and those of Flower's app templates.
_COLUMN_NAMES = {
    "loss": ("loss", "eval_loss", "test_loss", "test_logloss"),
    "accuracy": ("accuracy", "eval_acc", "eval_accuracy", "test_accuracy", "acc"),
}
_TRAIN_LOSS_NAMES = ("train_loss", "train-loss", "train_logloss", "loss")


class Metrics:
    """One run's. It says once what it cannot average or put into the `rounds` table."""

    def __init__(self, weighted_by_key: str) -> None:
        self._weighted_by_key = weighted_by_key
        self._told: set[str] = set()

    def make_alike(self, replies: Sequence[Message]) -> dict[str, Any]:
        """Give usable replies the same record names and metrics, as Flower raises if they differ.

        Returns the metrics that only some had, each as the weighted mean over those.
        """
        if len({_form(reply) for reply in replies}) <= 1:
            return {}
        reported = defaultdict[str, list[tuple[Any, Message]]](list)
        for reply in replies:
            for name, value in only(reply, MetricRecord).items():
                reported[name].append((value, reply))
        rare = {n: pairs for n, pairs in reported.items() if len(pairs) < len(replies)}
        uneven = {n for n, pairs in reported.items() if len({_length(v) for v, _ in pairs}) > 1}
        for name in uneven:
            self._tell(f"Clients' {name!r} differs in length, so it has no mean, and is left out.")
        means = {name: self._mean(pairs) for name, pairs in rare.items() if name not in uneven}
        names = [[*records_of(r, MetricRecord), *records_of(r, ArrayRecord)] for r in replies]
        if rare or uneven or names.count(names[0]) < len(names):
            for reply in replies:
                _rebuild(reply, names[0], left_out=uneven | rare.keys())
        return means

    def columns(self, *sources: dict[int, MetricRecord]) -> dict[str, dict[int, float]]:
        """The loss and the accuracy by round, each from the first source that has it."""
        return {
            column: next(filter(None, (self._numbers(each, names) for each in sources)), {})
            for column, names in _COLUMN_NAMES.items()
        }

    @staticmethod
    def train_loss(metrics: MetricRecord | None) -> float:
        values = (held_in(metrics).get(name) for name in _TRAIN_LOSS_NAMES) if metrics else ()
        return next((float(v) for v in values if isinstance(v, (int, float))), math.nan)

    def _numbers(self, source: dict[int, MetricRecord], names: Sequence[str]) -> dict[int, float]:
        found = {}
        for server_round, metrics in source.items():
            for name in reversed([name for name in names if name in metrics]):
                if np.ndim(value := metrics[name]):
                    self._tell(f"{name!r} is a list, so it is in the result but not in `rounds`.")
                else:
                    found[server_round] = float(value)  # type: ignore[arg-type]
        return found

    def _mean(self, pairs: list[tuple[Any, Message]]) -> Any:
        weights = [metric_in(reply, self._weighted_by_key) for _, reply in pairs]
        return np.average([value for value, _ in pairs], axis=0, weights=weights).tolist()

    def _tell(self, text: str) -> None:
        if text not in self._told:
            self._told.add(text)
            log.warning(text)


def with_rare(metrics: MetricRecord | None, rare: dict[str, Any]) -> MetricRecord | None:
    return MetricRecord({**rare, **(metrics or {})}) if rare else metrics


def _form(reply: Message) -> tuple[Any, ...]:
    records, metrics = records_in(reply), held_in(only(reply, MetricRecord))
    return (*records, *map(type, records.values()), *metrics, *map(_length, metrics.values()))


def _length(value: Any) -> float:
    return len(value) if isinstance(value, list) else -math.inf


def _rebuild(reply: Message, names: list[str], left_out: set[str]) -> None:
    kept = {name: v for name, v in only(reply, MetricRecord).items() if name not in left_out}
    records: list[Any] = [MetricRecord(kept), *records_of(reply, ArrayRecord).values()]
    configs: dict[str, Any] = records_of(reply, ConfigRecord)
    if extras := extras_of(reply):
        configs[EXTRAS_RECORD] = extras
    reply.content = RecordDict(configs | dict(zip(names, records, strict=False)))
