"""Decodes image files into one array of bytes, and loses no channel, depth or frame unsaid."""

import io
from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps

from safl.errors import SaflError

File = dict[str, Any]  # as a data set holds it: its "bytes", or else its "path"


def common_mode(files: Iterable[File]) -> str:
    """The fewest channels that hold every one of the images."""
    has_colour = has_alpha = False
    for file in files:
        with _open(file) as picture:
            _refuse_loss(picture, file)
            has_colour |= picture.mode not in ("1", "L", "LA")
            if picture.has_transparency_data and not has_alpha:
                has_alpha = np.min(picture.convert("RGBA").getchannel("A")) < 255
    return ("RGB" if has_colour else "L") + "A" * bool(has_alpha)


def upright(file: File) -> Any:
    with _open(file) as picture:
        turned = ImageOps.exif_transpose(picture)
        turned.format = picture.format
        return turned


def decode(
    files: Iterable[File], count: int, mode: str, shape: tuple[int, ...], resize: bool
) -> tuple[NDArray[np.uint8], bool]:
    """The images, and whether any was a JPEG file."""
    images, lossy = np.empty((count, *shape), dtype=np.uint8), False
    for row, picture in enumerate(map(upright, files)):
        lossy |= picture.format == "JPEG"
        pixels = picture.convert(mode).resize(shape[:2]) if resize else picture.convert(mode)
        if pixels.size[::-1] != shape[:2]:
            raise SaflError(
                "The images differ in size. Give them one by adding, say, ?size=64 to dataset-name."
            )
        images[row] = np.atleast_3d(pixels)
    return images, lossy


def _open(file: File) -> Any:
    from datasets.utils.file_utils import xopen  # a path may lead into an archive

    if file["bytes"] is not None:
        return Image.open(io.BytesIO(file["bytes"]))
    with xopen(file["path"], "rb") as opened:
        return Image.open(io.BytesIO(opened.read()))


def _refuse_loss(picture: Any, file: File) -> None:
    # Pillow opens 16-bit colour as 8-bit, so only the file's own layout shows it.
    is_deep = picture.mode[0] in "IF" or any(";16" in str(tile[3]) for tile in picture.tile)
    has_frames = getattr(picture, "n_frames", 1) > 1 and picture.format != "MPO"  # a preview
    if is_deep or has_frames:
        raise SaflError(
            f"{file['path'] or 'An image'} has {'over 8 bits' if is_deep else 'several frames'}, "
            "of which safl would lose some. Read the images as floats, with the channels first, "
            "and give them to safl.own_data."
        )
