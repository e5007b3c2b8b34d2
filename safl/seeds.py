"""Keyed randomness: a draw depends on what it is for, never on the order of execution."""

from array import array
from contextlib import suppress
from typing import Any
from zlib import crc32

import numpy as np


def keyed_rng(seed: int, purpose: str, *keys: int) -> np.random.Generator:
    """A generator for one purpose and, typically, one client and task."""
    words: Any = [seed, crc32(purpose.encode()), *keys]
    with suppress(OverflowError):  # NumPy makes the same of a list, but slowly
        words = np.frombuffer(array("I", words), np.uint32)
    return np.random.Generator(np.random.PCG64(words))
