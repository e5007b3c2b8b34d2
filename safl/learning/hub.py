"""Decodes any image classification set that flwr-datasets can load."""

import math
from itertools import chain
from pathlib import Path
from typing import Any
from urllib.parse import parse_qsl

import numpy as np

from safl.errors import SaflError, unknown
from safl.learning.examples import Examples, Splits
from safl.learning.images import common_mode, decode, upright

MAX_BYTES = 20_000_000_000
_OPTIONS = ("subset", "image", "label", "size")
_TEST_SPLITS = ("test", "validation", "valid", "val")
_TEST_SHARE = 0.1  # of the training rows, if no other split has labels


def read_images(name: str, source: Path | None) -> Splits:
    """`name` may end in options, as in "uoft-cs/cifar100?label=coarse_label&size=16"."""
    from datasets import Image

    path, options, image, label, train, test = _load(name, source)
    train, test = (rows.cast_column(image, Image(decode=False)) for rows in (train, test))
    mode = common_mode(chain(train[image], test[image]))
    size = (int(options["size"]),) * 2 if "size" in options else None
    shape = (*(size or upright(train[0][image]).size[::-1]), len(mode))
    if (needed := (len(train) + len(test)) * math.prod(shape)) > MAX_BYTES:
        raise SaflError(
            f"{path} would take {needed / 1e9:.0f} GB decoded, and the limit is "
            f"{MAX_BYTES / 1e9:.0f}. Scale its images down, as in {path}?size=64."
        )
    decoded = [decode(rows[image], len(rows), mode, shape, bool(size)) for rows in (train, test)]
    labels = [np.array(rows[label][:]) for rows in (train, test)]
    if labels[0].dtype.kind != "i":  # names, which are numbered in order
        classes = np.unique(np.concatenate(labels))
        labels = [np.searchsorted(classes, names) for names in labels]
    examples = [
        Examples(images, numbers.astype(np.int64))
        for (images, _), numbers in zip(decoded, labels, strict=True)
    ]
    return Splits(examples[0], examples[1], lossy=any(lossy for _, lossy in decoded))


def columns_beside_images(name: str, source: Path | None) -> Any:
    """Of the training rows, in their order."""
    _, _, image, _, train, _ = _load(name, source)
    return train.remove_columns(image).flatten_indices(keep_in_memory=True)


def _load(name: str, source: Path | None) -> tuple[str, dict[str, str], str, str, Any, Any]:
    from flwr_datasets import FederatedDataset

    path, _, query = name.partition("?")
    options = dict(parse_qsl(query, keep_blank_values=True))
    for option in options.keys() - _OPTIONS:
        raise unknown("data set option", option, _OPTIONS)
    loaded: list[Any] = []
    FederatedDataset(
        dataset=str(source or path),
        subset=options.get("subset"),
        preprocessor=lambda splits: loaded.append(splits) or splits,  # type: ignore[func-returns-value]
        partitioners={},
        shuffle=False,
    ).load_split("train")
    train = loaded[0]["train"]
    image, label = _columns(train.features, options)
    others = (loaded[0][split] for split in _TEST_SPLITS if split in loaded[0])
    if (test := next((rows for rows in others if _is_labelled(rows, label)), None)) is None:
        train, test = train.train_test_split(test_size=_TEST_SHARE, seed=0).values()
    if not _is_labelled(train, label):
        raise SaflError(f"Some of {path}'s training rows have no {label!r}.")
    return path, options, image, label, train, test


def _columns(features: dict[str, Any], options: dict[str, str]) -> tuple[str, str]:
    """The first image column, and `label` or else the column with the most classes."""
    from datasets import ClassLabel, Image

    images = [name for name, kind in features.items() if isinstance(kind, Image)]
    classes = {n: kind.num_classes for n, kind in features.items() if isinstance(kind, ClassLabel)}
    label = "label" if "label" in features else max(classes, key=classes.__getitem__, default=None)
    found = {"image": next(iter(images), None), "label": label} | options
    for role in ("image", "label"):
        if found[role] not in features:
            raise SaflError(
                f"The data set has no {role} column; its columns are {', '.join(features)}. "
                f"Name it by adding ?{role}=COLUMN to dataset-name."
            )
    return str(found["image"]), str(found["label"])


def _is_labelled(rows: Any, label: str) -> bool:
    """The hub marks a withheld label as -1."""
    labels = rows[label][:] if label in rows.features else [None]
    if any(
        isinstance(each, list | dict) or (isinstance(each, float) and each % 1) for each in labels
    ):
        raise SaflError(
            f"{label!r} must be one class for each image. For several, or for quantities, give "
            "the rows to safl.own_data with float targets."
        )
    return {None, -1}.isdisjoint(labels)
