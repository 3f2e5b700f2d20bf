"""Turns an image, however it was saved, into square uint8 pixels."""

import base64
import contextlib
import io
import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from srwm_smt.errors import InputError, summary

SUFFIXES = frozenset(
    f".{suffix}"
    for suffix in "avif bmp gif jfif jpe jpeg jpg pbm pgm png ppm tif tiff webp".split()  # noqa: SIM905
)
"""Of the files that count as images. What a file holds is then told from its content."""

_FORMATS = ("AVIF", "BMP", "GIF", "JPEG", "PNG", "PPM", "TIFF", "WEBP")


def pixels(image: Any, size: int, channels: int, where: str, white: int = 65535) -> np.ndarray:
    """Returns [size, size, channels] uint8: upright, on white if transparent, resized bilinearly.

    Args:
        image: a path, a file's bytes, a Pillow image, or an array [H, W] or [H, W, C] of whole
            numbers to 255, or of bits or fractions to 1.
        size: both sides of the result.
        channels: 1 or 3.
        where: names the image in a message.
        white: the value of white in an image of 16 bits.
    """
    try:
        picture = _eight_bits(ImageOps.exif_transpose(_open(image, white)), white)
        picture = picture.convert("L" if channels == 1 else "RGB")
        picture = picture.resize((size, size), Image.Resampling.BILINEAR)
    except Image.UnidentifiedImageError:
        raise InputError(f"{where} is not an image of a known format.") from None
    except Exception as error:  # Each format's decoder raises its own kinds.
        raise InputError(f"{where} cannot be read as an image: {summary(error)}.") from None
    return np.asarray(picture).reshape(size, size, channels)


def white_level(set_of_images: Iterable[Any]) -> int:
    """White in a set's 16-bit images: sensors of 10, 12 or 14 bits fill only the lower ones."""
    peak = 0
    for image in set_of_images:
        with contextlib.suppress(Exception):  # `pixels` names a bad image.
            if getattr(image, "dtype", None) == np.uint16 or (image := _open(image)).mode[0] == "I":
                peak = max(peak, int(np.max(image)))
    return next((white for bits in (8, 10, 12, 14) if peak <= (white := 2**bits - 1)), 65535)


def stacks(groups: Sequence[tuple[Any, str]], size: int, channels: int) -> list[np.ndarray]:
    """The `pixels` [N, size, size, channels] of each list of images, given with its title."""
    listed = [_listed(*group) for group in groups]
    white = white_level(image for group in listed for image, _ in group)
    return [np.stack([pixels(x, size, channels, where, white) for x, where in y]) for y in listed]


def light_on_dark(drawings: np.ndarray) -> np.ndarray:
    """Inverts those of [N, S, S, C] that are not so already."""
    is_dark = (drawings < 64).mean((1, 2, 3), keepdims=True) > 0.6
    return np.where(is_dark, drawings, 255 - drawings)


def _listed(group: Any, title: str) -> list[tuple[Any, str]]:
    """Each image, and its name in a message."""
    shape = getattr(group, "shape", (0,) * 4)
    is_one = isinstance(group, str | bytes | os.PathLike | Image.Image)
    if is_one or len(shape) < 3 or (len(shape) == 3 and shape[-1] <= 4) or not (x := list(group)):
        raise InputError(f"{title} must be a list of one or more images: for one, pass [image].")
    return [
        (y, str(y) if isinstance(y, str | os.PathLike) else f"{title}[{i}]")
        for i, y in enumerate(x)
    ]


def png_text(image: Any) -> str:
    """An image, as for `pixels`, as a PNG in base 64."""
    file = io.BytesIO()
    _open(image).save(file, "PNG")
    return base64.b64encode(file.getvalue()).decode()


def _open(image: Any, deep_white: int = 65535) -> Image.Image:
    if isinstance(image, Image.Image):
        return image
    if isinstance(image, str | os.PathLike):
        image = Path(image).expanduser().read_bytes()
    if isinstance(image, bytes):
        return Image.open(io.BytesIO(image), formats=_FORMATS)
    array = np.asarray(image)
    if array.ndim == 3 and array.shape[-1] == 1:
        array = array[..., 0]
    if not (array.ndim == 2 or (array.ndim == 3 and array.shape[-1] <= 4)):
        raise ValueError(f"an array is [H, W] or [H, W, C], and this is {list(array.shape)}")
    white = {"i": 255, "u": deep_white if array.itemsize == 2 else 255}.get(array.dtype.kind, 1)
    if not 0 <= array.min() <= array.max() <= white:
        raise ValueError(
            f"{array.dtype} pixels lie from 0 to {white}, not {array.min()} to {array.max()}"
        )
    if array.dtype != np.uint8:
        array = np.rint(array.astype(np.float32) * (255 / white)).astype(np.uint8)
    return Image.fromarray(array)


def _eight_bits(picture: Image.Image, white: int) -> Image.Image:
    # Pillow's own conversions clip deep pixels, and drop transparency without blending.
    if picture.mode.startswith("I"):
        return _open(np.asarray(picture).clip(0, 65535).astype(np.uint16), white)
    if picture.mode == "F":
        return _open(np.asarray(picture))
    if picture.has_transparency_data:
        paper = Image.new("RGBA", picture.size, "white")
        return Image.alpha_composite(paper, picture.convert("RGBA"))
    if picture.mode in ("L", "RGB") and np.asarray(picture).max() == 1:  # Bits, stored as bytes.
        return picture.point(lambda x: 255 * x)
    return picture
