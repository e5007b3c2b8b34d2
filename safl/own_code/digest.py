"""Judges a user's code by its compiled text, so that any edit shows, whatever its effect."""

import hashlib
from collections import defaultdict
from types import FunctionType, ModuleType
from typing import Any
from uuid import uuid4

import numpy as np

from safl.own_code.reach import SCALARS, Again, Reach, is_tensor


def digest(root: Any) -> str:
    """Of `root` and all that it reaches. If some of that cannot be read, it matches no other."""
    summary = hashlib.sha256()
    for value, parts in Reach(root):
        if parts is None:
            return uuid4().hex[:16]
        _add(summary, value, parts)
    return summary.hexdigest()[:16]


def digests_by_name(root: Any) -> dict[str, str]:
    """Of each of the user's functions and variables, so that a cache or a log can be left out."""
    reach, found = Reach(root, deep=False), defaultdict[str, list[Any]](list)
    for value, _ in reach:
        if not reach.is_own(value):
            continue
        if isinstance(value, FunctionType):
            found[value.__name__] += [value.__code__, value.__defaults__, value.__kwdefaults__]
        for name, variable in reach.variables(value).items():
            if not isinstance(variable, FunctionType | type | ModuleType):
                found[f"{name} in {value.__name__}"].append(variable)
    return {name: shallow_digest(values) for name, values in found.items()}


def shallow_digest(root: Any) -> str:
    """The objects of libraries count by their type alone."""
    summary = hashlib.sha256()
    for value, parts in Reach(root, deep=False):
        _add(summary, value, parts or [])
    return summary.hexdigest()[:16]


def _add(summary: Any, value: Any, parts: list[Any]) -> None:
    if type(value) is bytes:
        summary.update(b"bytes %d;" % len(value) + value)
        return
    is_leaf = type(value) in SCALARS or type(value) is Again
    summary.update(f"{ascii(value) if is_leaf else type(value).__name__} {len(parts)};".encode())
    if is_tensor(value) and not type(value).__name__.startswith("Uninitialized"):
        values = value.detach().to_dense().cpu()
        value = (values.double() if values.is_floating_point() else values).numpy()
        summary.update(repr(value.shape).encode())
    if isinstance(value, np.ndarray) and value.dtype != object:
        summary.update(np.ascontiguousarray(value).reshape(-1).view(np.uint8).data)
