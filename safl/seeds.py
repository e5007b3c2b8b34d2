"""Keyed randomness: a draw depends on what it is for, never on the order of execution."""

from zlib import crc32

import numpy as np


def keyed_rng(seed: int, purpose: str, *keys: int) -> np.random.Generator:
    """A generator for one purpose and, typically, one client and task."""
    return np.random.default_rng([seed, crc32(purpose.encode()), *keys])
