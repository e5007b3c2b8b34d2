"""Judges a user's code by its compiled text, so that any edit shows, whatever its effect."""

import hashlib
import sys
from collections import defaultdict
from functools import cache
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any
from uuid import uuid4

import numpy as np

from safl.own_code.reach import LIBRARIES, SCALARS, Again, Reach, is_own_module, is_tensor


def digest(root: Any) -> str:
    """Of `root` and all that it reaches. If some of that cannot be read, it matches no other."""
    summary = hashlib.sha256(_installed_text(str(getattr(root, "__module__", ""))))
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


@cache
def _installed_text(module: str) -> bytes:
    """A package that defines the user's strategy or model is theirs, even if they installed it."""
    package = module.partition(".")[0]
    if package in LIBRARIES or package not in sys.modules or is_own_module(package):
        return b""
    home = sys.modules[package]
    files = [
        file for folder in getattr(home, "__path__", ()) for file in Path(folder).rglob("*.py")
    ]
    texts = (
        file.read_bytes()
        for file in sorted(files) or map(Path, filter(None, [getattr(home, "__file__", "")]))
    )
    return hashlib.sha256(b"".join(texts)).digest()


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
