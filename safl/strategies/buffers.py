"""Which of a model's arrays are measured or constant, and so are averaged and never stepped."""

from collections.abc import Collection, Iterator
from itertools import groupby

import numpy as np
from flwr.app import ArrayRecord

from safl.arrays import is_finite, values_of
from safl.errors import SaflError
from safl.server.parts import Merge

# In torch, Keras and Flax. A step could make a variance negative.
_STATISTICS = ("running_mean", "running_var", "moving_mean", "moving_variance", "batch_stats")


class Stepping(Merge):
    """A merge that steps. `buffers` names arrays to average, beside those that safl recognises."""

    needs_bases = True
    buffers: set[str]
    _averaged: set[str] | None = None

    def _name_buffers(self, names: Collection[str] | None) -> None:
        self.buffers = {names} if isinstance(names, str) else set(map(str, names or ()))

    def _buffers_of(self, model: ArrayRecord, server_round: int) -> set[str]:
        """Decided on the first model, so that vectors keep their length."""
        if self._averaged is None or server_round == 1:
            self._averaged = (buffers_of if self.needs_bases else kept_apart)(model, self.buffers)
        return self._averaged


def buffers_of(model: ArrayRecord, named: Collection[str] = ()) -> set[str]:
    counts = {name for name in model if not np.issubdtype(model[name].dtype, np.inexact)}
    statistics = {name for name in model if any(word in name for word in _STATISTICS)}
    return kept_apart(model, named) | counts | statistics | set(_unnamed_statistics(model))


def kept_apart(model: ArrayRecord, named: Collection[str]) -> set[str]:
    """Those that the user has named, and those with infinities, such as an attention mask."""
    if missing := set(named) - model.keys():
        raise SaflError(f"buffers names {min(missing)!r}, and the model has no such array.")
    return {*named, *(name for name in model if not is_finite(values_of(model[name])))}


def _unnamed_statistics(model: ArrayRecord) -> Iterator[str]:
    """In a list, a BatchNorm is up to two vectors of weights, then its mean and its variance."""
    unnamed = filter(str.isdigit, model)
    for shape, alike in groupby(unnamed, lambda name: tuple(model[name].shape)):
        names = list(alike) if len(shape) == 1 else []
        while len(names) >= 3:
            shift, mean, variance = (values_of(model[name]) for name in names[-3:])
            # A trained LayerNorm's scale may pass for a variance, and is then merely averaged.
            is_new = (variance == 1).all() and not (shift.any() or mean.any())
            if is_new or (variance.any() and (variance >= 0).all() and (variance != 1).any()):
                yield from names[-2:]
                del names[-4:]
            else:
                del names[-1]
