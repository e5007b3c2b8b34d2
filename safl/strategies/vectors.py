"""A model's weights as one vector."""

import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
from flwr.app import Array, ArrayRecord
from numpy.typing import NDArray

from safl.arrays import as_array, is_finite, values_of, weighted_sum
from safl.records import record

Vector = NDArray[Any]


class Layout:
    """Where each of a model's arrays lies in its vector. Buffers are not in it."""

    def __init__(self, model: ArrayRecord, buffers: Collection[str]) -> None:
        self._model, self.buffers = model, buffers
        self._weights = [name for name in model if name not in self.buffers]

    def flatten(self, model: ArrayRecord) -> Vector:
        parts = [values_of(model[name]).ravel() for name in self._weights]
        if not parts:
            return np.zeros(0)
        # Half precision would overflow in a sum, and lose small steps.
        return np.concatenate(parts, dtype=np.result_type(np.float32, *{p.dtype for p in parts}))

    def difference(self, model: ArrayRecord, base: ArrayRecord) -> Vector:
        """As one vector less the other, with no copy of the second."""
        vector = self.flatten(model)
        for name, part in self.split(vector).items():
            part -= values_of(base[name])
        return vector

    def combination(self, models: Sequence[ArrayRecord], weights: Sequence[float]) -> Vector:
        """The weighted sum of their vectors, none of which is ever made."""
        kinds = {model[name].dtype for model in models for name in self._weights}
        size = sum(math.prod(self._model[name].shape) for name in self._weights)
        vector = np.empty(size, np.result_type(np.float32, *kinds))
        for name, part in self.split(vector).items():
            weighted_sum([values_of(model[name]) for model in models], weights, part)
        return vector

    def split(self, vector: Vector) -> dict[str, Vector]:
        """Views of its parts, by name."""
        parts, start = {}, 0
        for name in self._weights:
            shape = self._model[name].shape
            parts[name] = vector[start : (start := start + math.prod(shape))].reshape(shape)
        return parts

    def unflatten(
        self,
        vector: Vector,
        buffers: Mapping[str, Array],
        step: Vector | None = None,
        rate: float = 1,
    ) -> ArrayRecord | None:
        """Of `vector` plus `rate` × `step`. None if a weight has overflowed."""
        arrays, parts = {}, self.split(vector)
        steps = {} if step is None else self.split(step)
        for name, like in self._model.items():
            if name in self.buffers:
                arrays[name] = buffers[name]
                continue
            with np.errstate(over="ignore"):
                values = parts[name] + rate * steps[name] if steps else parts[name]
                values = np.asarray(values, like.dtype)
            if not is_finite(values):
                return None
            arrays[name] = as_array(values)
        return record(ArrayRecord, arrays)


def data_shares(examples: Mapping[int, float], nodes: Collection[int]) -> dict[int, float]:
    """Each node's share of all examples. One that has not yet told its count has the mean."""
    mean = sum(examples.values()) / len(examples)
    counts = {node: examples.get(node, mean) for node in nodes}
    total = sum(counts.values())
    return {node: count / total for node, count in counts.items()}


def mixture(models: Mapping[int, Vector], shares: Mapping[int, float]) -> Vector:
    return np.asarray(sum(np.float64(share) * models[node] for node, share in shares.items()))
