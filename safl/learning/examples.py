"""A data set's rows, as every source gives them."""

import hashlib
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

PADDING = -100  # as torch marks a token that has no target


class Examples(NamedTuple):
    inputs: NDArray[Any]  # images are bytes, by row, height, width and channel
    labels: NDArray[Any]  # class numbers, or float quantities


class Splits(NamedTuple):
    train: Examples
    test: Examples
    lossy: bool = False

    @property
    def fingerprint(self) -> str:
        digest = hashlib.sha256()
        for values in (*self.train, *self.test):
            digest.update(np.ascontiguousarray(values).data)
        return digest.hexdigest()[:16]
