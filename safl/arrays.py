"""Flower's arrays as NumPy's, and back.

An Array holds a .npy file. To parse or write its header takes far longer than a small array's
values do, so the header of each type and shape is made once.
"""

import io
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext
from functools import cache, lru_cache
from importlib.util import find_spec
from typing import Any

import numpy as np
from flwr.app import Array, ArrayRecord
from numpy.typing import NDArray

_NUMPY = Array(np.zeros(0)).stype
_BLOCK = 32_768


def values_of(array: Array) -> NDArray[Any]:
    """As `array.numpy()`, but it may be a read-only view."""
    shape = tuple(array.shape)
    _, header = _description(array.dtype, shape)
    if array.stype != _NUMPY or not array.data.startswith(header):
        return array.numpy()
    return np.frombuffer(array.data, array.dtype, offset=len(header)).reshape(shape)


def as_array(values: NDArray[Any]) -> Array:
    dtype, header = _description(values.dtype, values.shape)
    return Array(
        dtype, values.shape, _NUMPY, b"".join([header, np.ravel(values).view(np.uint8).data])
    )


def as_record(arrays: Iterable[tuple[str, NDArray[Any]]]) -> ArrayRecord:
    record = ArrayRecord()
    for name, values in arrays:
        record[name] = as_array(values)
    return record


def blocks(size: int) -> Iterator[slice]:
    """Work on a large array in these needs no temporary array, and stays in the cache."""
    return (slice(start, start + _BLOCK) for start in range(0, size, _BLOCK))


def is_finite(values: NDArray[Any]) -> bool:
    flat = values.reshape(-1)
    return all(np.isfinite(flat[block]).all() for block in blocks(flat.size))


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
