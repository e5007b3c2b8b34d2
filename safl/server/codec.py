"""Plain data, NumPy arrays and Flower's records in one .npz file. Nothing is pickled."""

import json
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from flwr.app import Array, ArrayRecord, ConfigRecord, MetricRecord, RecordDict

SCALARS = (type(None), bool, int, float, str)
_MAPPINGS: dict[str, Any] = {
    kind.__name__: kind for kind in (dict, ArrayRecord, ConfigRecord, MetricRecord, RecordDict)
}
_COLLECTIONS: dict[str, Any] = {kind.__name__: kind for kind in (list, tuple, set)}


def can_store(value: Any) -> bool:
    try:
        _encode(value, {})
    except TypeError:
        return False
    return True


def dump(value: Any, file: BinaryIO) -> None:
    blobs: dict[bytes, int] = {}  # many tasks hold the same model, which is stored once
    tree = json.dumps(_encode(value, blobs)).encode()
    np.savez(file, *(np.frombuffer(blob, np.uint8) for blob in [*blobs, tree]))


def load(path: Path | BinaryIO) -> Any:
    with np.load(path) as archive:
        *blobs, tree = (archive[f"arr_{index}"].tobytes() for index in range(len(archive.files)))
    return _decode(json.loads(tree), blobs)


def _encode(value: Any, blobs: dict[bytes, int]) -> Any:
    """A scalar stays as it is. Anything else becomes [kind, content]."""
    kind = type(value).__name__
    if type(value) in SCALARS:
        return value
    if kind in _COLLECTIONS:
        return [kind, [_encode(item, blobs) for item in value]]
    if kind in _MAPPINGS:
        return [kind, [[_encode(key, blobs), _encode(v, blobs)] for key, v in value.items()]]
    if isinstance(value, bytes):
        return ["bytes", blobs.setdefault(value, len(blobs))]
    if isinstance(value, Array):
        return ["Array", _encode((value.dtype, tuple(value.shape), value.stype, value.data), blobs)]
    if isinstance(value, np.ndarray) and value.dtype != object:
        return ["ndarray", _encode(Array(value), blobs)]
    if isinstance(value, np.generic):
        return ["scalar", _encode(np.asarray(value), blobs)]
    raise TypeError(f"A checkpoint cannot hold a {kind}.")


def _decode(tree: Any, blobs: list[bytes]) -> Any:
    match tree:
        case [kind, items] if kind in _COLLECTIONS:
            return _COLLECTIONS[kind](_decode(item, blobs) for item in items)
        case [kind, pairs] if kind in _MAPPINGS:
            return _MAPPINGS[kind]({_decode(key, blobs): _decode(v, blobs) for key, v in pairs})
        case ["bytes", index]:
            return blobs[index]
        case ["Array", parts]:
            return Array(*_decode(parts, blobs))
        case ["ndarray", array]:
            return _decode(array, blobs).numpy()
        case ["scalar", array]:
            return _decode(array, blobs)[()]
    return tree
