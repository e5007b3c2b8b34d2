"""Takes a user's arrays or torch data sets into the cache, where every runtime finds them."""

import hashlib
from typing import Any

import numpy as np
from numpy.typing import NDArray

from safl.errors import SaflError
from safl.learning.data import Data, cache_folder, is_cached, slug
from safl.learning.examples import PADDING, Examples, Splits

MAX_CLASSES = 1_000_000


def own_data(name: str, train: Any, test: Any) -> str:
    """Returns a `dataset_name` for these rows. It changes whenever they do.

    Each split is `(inputs, targets)`, as arrays or tensors, or a torch Dataset of such pairs.
    Whole-number targets are classes from 0, for each row or token. Float ones are quantities.
    """
    splits = Splits(_examples("train", train), _examples("test", test))
    layouts = [[(values.shape[1:], str(values.dtype)) for values in each] for each in splits[:2]]
    if layouts[0] != layouts[1]:
        raise SaflError(
            f"train and test must have rows alike, and have {' and '.join(map(str, layouts))}."
        )
    identity = repr([splits.fingerprint, layouts[0], len(splits.train.labels)])
    dataset_name = f"{slug(name)}@{hashlib.sha256(identity.encode()).hexdigest()[:12]}"
    if not is_cached(folder := cache_folder(dataset_name)):
        Data.write(folder, splits)
    return dataset_name


def _examples(split: str, given: Any) -> Examples:
    try:
        if not isinstance(given, tuple | list) or len(given) != 2:
            given = zip(*(map(np.asarray, given[row]) for row in range(len(given))), strict=True)
        inputs, targets = map(np.asarray, given)
    except (TypeError, ValueError, KeyError, RuntimeError) as error:
        raise SaflError(
            f"{split} must be (inputs, targets), or a Dataset of such pairs of one shape: {error}"
        ) from None
    if inputs.ndim < 2 or not targets.ndim or not 0 < len(inputs) == len(targets):
        raise SaflError(
            f"{split} needs a row of inputs for each target, and their shapes are "
            f"{inputs.shape} and {targets.shape}."
        )
    return Examples(_inputs(split, inputs), _targets(split, targets))


def _inputs(split: str, values: NDArray[Any]) -> NDArray[Any]:
    if values.dtype != np.uint8 or values.ndim == 2:
        return _numbers(f"{split}'s inputs", values)
    images = values[..., None] if values.ndim == 3 else values
    if images.ndim != 4 or images.shape[-1] > 4:
        raise SaflError(
            f"uint8 inputs are images by row, height, width and channel, and {split}'s have the "
            f"shape {values.shape}. Move the channels last, or give floats."
        )
    return images


def _targets(split: str, values: NDArray[Any]) -> NDArray[Any]:
    values = _numbers(f"{split}'s targets", values)
    values = values[:, 0] if values.shape[1:] == (1,) else values
    classes = values[values != PADDING] if values.ndim > 1 else values
    if values.dtype == np.int64 and not ((classes >= 0) & (classes < MAX_CLASSES)).all():
        raise SaflError(
            f"Whole-number targets are classes from 0 to {MAX_CLASSES - 1:,}, with "
            f"{PADDING} for padding, and {split}'s run from {classes.min()} to "
            f"{classes.max()}. Renumber them, or give quantities as floats."
        )
    return values


def _numbers(what: str, values: NDArray[Any]) -> NDArray[Any]:
    if values.dtype.kind not in "biuf":
        raise SaflError(f"{what} must be numbers, not {values.dtype}.")
    with np.errstate(over="ignore"):
        values = values.astype(np.float32 if values.dtype.kind == "f" else np.int64)
    if not (finite := np.isfinite(values).reshape(len(values), -1).all(axis=1)).all():
        raise SaflError(f"Row {finite.argmin()} of {what} has NaN or infinity. Fill or drop it.")
    return values
