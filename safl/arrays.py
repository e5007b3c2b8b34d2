"""Flower's arrays as NumPy's, and back.

An Array holds a .npy file. To parse or write its header takes far longer than a small array's
values do, so the header of each type and shape is made once.
"""

import io
import math
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cache, lru_cache
from importlib.util import find_spec
from typing import Any

import numpy as np
from flwr.app import Array, ArrayRecord
from numpy.typing import NDArray

from safl import records

_NUMPY = Array(np.zeros(0)).stype
_BLOCK, _SHORTEST_BLOCK = 300_000, 2_000  # values


def values_of(array: Array) -> NDArray[Any]:
    """As `array.numpy()`, but it may be a read-only view."""
    shape = tuple(array.shape)
    _, header = _description(array.dtype, shape)
    if array.stype != _NUMPY or not array.data.startswith(header):
        return array.numpy()
    return np.frombuffer(array.data, array.dtype, offset=len(header)).reshape(shape)


def as_array(values: NDArray[Any]) -> Array:
    dtype, header = _description(values.dtype, values.shape)
    data = b"".join([header, np.ravel(values).view(np.uint8).data])
    return records.array(dtype, values.shape, _NUMPY, data)


def as_record(arrays: Iterable[tuple[str, NDArray[Any]]]) -> ArrayRecord:
    return records.record(ArrayRecord, {name: as_array(values) for name, values in arrays})


def is_finite(values: NDArray[Any]) -> bool:
    """A sum is the quickest pass, and is finite unless a value is not or is huge."""
    is_large = values.size > _BLOCK and values.dtype.kind == "f"
    return bool(
        (is_large and np.isfinite(np.einsum("i->", values.ravel()))) or np.isfinite(values).all()
    )


def weighted_sum(
    arrays: Sequence[NDArray[Any]], weights: Sequence[float], out: NDArray[Any]
) -> NDArray[Any]:
    """Computed in double precision, in one pass and with no large temporary array.

    `out` is contiguous, and may be one of the arrays.
    """
    rows, flat = [each.reshape(-1) for each in arrays], out.reshape(-1)
    kind, size = np.result_type(out, np.float64), max(_BLOCK // len(rows), _SHORTEST_BLOCK)
    for start in range(0, flat.size, size):
        block = np.array([row[start : start + size] for row in rows], kind)
        flat[start : start + size] = np.einsum("i,ij", weights, block)
    return out


def distance(one: ArrayRecord, other: ArrayRecord) -> float:
    """Euclidean, over the floats that both have. NaN if there are none."""
    squares = []
    for name, array in one.items():
        new = values_of(array).ravel()
        if new.dtype.kind in "fc" and name in other and other[name].shape == array.shape:
            old, kind = values_of(other[name]).ravel(), np.result_type(new, np.float32)
            for start in range(0, new.size, _BLOCK):
                squares.append(_square(new[start:][:_BLOCK], old[start:][:_BLOCK], kind))
    return math.sqrt(math.fsum(squares)) if squares else math.nan


@np.errstate(invalid="ignore", over="ignore")
def _square(new: NDArray[Any], old: NDArray[Any], kind: Any) -> float:
    step = np.subtract(new, old, dtype=kind)
    square = float(np.einsum("i,i", step, step.conj()).real)
    # A mask holds the same infinities in both, and a huge step overflows.
    return square if square < math.inf else float(np.nansum(np.abs(step).astype(float) ** 2))


def one_thread() -> AbstractContextManager[Any]:
    """NumPy's matrix products then give the same bits on any number of cores."""
    return libraries.limit(limits=1) if (libraries := _blas_libraries()) else nullcontext()


@cache
def _blas_libraries() -> Any:
    """None on a server that has only Flower, NumPy and pandas."""
    if not find_spec("threadpoolctl"):
        return None
    from threadpoolctl import ThreadpoolController

    return ThreadpoolController().select(user_api="blas")


@lru_cache(maxsize=4096)
def _description(dtype: Any, shape: tuple[int, ...]) -> tuple[str, bytes]:
    header = io.BytesIO()
    fields = {"descr": np.dtype(dtype).str, "fortran_order": False, "shape": shape}
    np.lib.format.write_array_header_1_0(header, fields)
    return str(dtype), header.getvalue()
