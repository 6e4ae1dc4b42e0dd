"""Decoding one image into the array that a network takes."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from math import ceil
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image, ImageOps

from ..diagnostics import ArchError, Diagnostic, error
from ..ir.recipe import Preprocessing, Tiles
from .resizing import fitted, resized
from .samples import Entry

GREY_MODES = ("1", "L", "LA")
LUMA = np.array([[0.299], [0.587], [0.114]])
# A 16-bit image with a value this large is no 12-bit or 14-bit one.
FULL_RANGE = 2**14


class UnreadableError(ArchError):
    path: Path


class Deep(NamedTuple):
    """An image of more than 8 bits, with the values that its file has."""

    values: np.ndarray  # (row, column, channel)


# An array is a Dataset's tensor, or an image that came decoded.
Picture = Image.Image | Deep | np.ndarray


@contextmanager
def opened(path: Path) -> Iterator[Image.Image]:
    try:
        with Image.open(path) as image:
            yield image
    except (OSError, ValueError, SyntaxError, EOFError, Image.DecompressionBombError) as problem:
        reason = "it is not an image" if isinstance(problem, Image.UnidentifiedImageError) else problem
        failure = UnreadableError(
            Diagnostic("image", f"can't read {path}: {reason}", hint="remove or replace the file")
        )
        failure.path = path
        raise failure from None


def is_deep(image: Image.Image) -> bool:
    return image.mode[0] in "IF" or _has_16_bit_colour(image)


def _raw_mode(tile: Any) -> str:
    arguments = tile[3]
    return str(arguments[0] if isinstance(arguments, tuple) and arguments else arguments)


def _has_16_bit_colour(image: Image.Image) -> bool:
    tiles = getattr(image, "tile", None)
    return bool(tiles) and _raw_mode(image.tile[0])[:-1] in ("RGB;16", "RGBA;16", "RGBX;16")  # type: ignore[attr-defined]


def _low_bytes(path: Path) -> np.ndarray:
    """Pillow keeps only the high byte of 16-bit colour. Told of the other byte order, it gives the low one."""
    image: Any
    with opened(path) as image:
        mode = _raw_mode(image.tile[0])
        is_big_endian = mode[-1] == "B" or (mode[-1] == "N" and sys.byteorder == "big")
        other = mode[:-1] + ("L" if is_big_endian else "B")
        image.tile = [
            tile._replace(args=(other, *tile.args[1:]) if isinstance(tile.args, tuple) else other)
            for tile in image.tile
        ]
        return np.asarray(ImageOps.exif_transpose(image))


def upright(image: Image.Image, path: Path | None = None) -> Image.Image | Deep:
    """Decode an image that was just opened from `path`, or that is in memory."""
    if path and _has_16_bit_colour(image):
        high = np.asarray(ImageOps.exif_transpose(image), dtype=np.uint16)
        return Deep((high << 8 | _low_bytes(path))[..., :3])
    image = ImageOps.exif_transpose(image)
    return Deep(np.asarray(image)[..., None]) if image.mode[0] in "IF" else image


def picture_of(item: Any, least: int | None = None) -> Picture:
    """A large JPEG decodes much faster at a fraction of its size, which leaves each side `least` pixels."""
    if isinstance(item, Path):
        with opened(item) as image:
            if least:
                image.draft(None, (least, least))
            return upright(image, item)
    if isinstance(item, Entry):
        return picture_of(item.dataset[item.position][0])
    if isinstance(item, Image.Image):
        return upright(item)
    if isinstance(item, torch.Tensor) and item.dim() in (2, 3):
        item = item if item.dtype == torch.uint8 else item.float()
        return item.reshape(-1, *item.shape[-2:]).permute(1, 2, 0).numpy(force=True)
    if isinstance(item, np.ndarray) and item.ndim == 3 and item.dtype == np.uint8:
        return item
    hint = "for other inputs, give a loss of your own: archdsl.train(..., loss=function)"
    raise error("data", "a Dataset's images must be PIL images, or tensors of (channels, height, width)", hint=hint)


def pixel_type(how: Preprocessing) -> torch.dtype:
    return torch.float32 if how.range else torch.uint8


def decode(item: Any, how: Preprocessing) -> np.ndarray:
    """Rows, columns and channels, fitted to the input: uint8, or float32 for deep images and a Dataset's floats."""
    # Twice the need leaves room to filter.
    least = None if isinstance(how.fit, Tiles) else ceil(2 * max(how.input[1:]) / how.fit.fraction)
    picture = picture_of(item, least)
    if isinstance(picture, np.ndarray) and picture.dtype != np.uint8:
        if picture.shape[:2] != how.input[1:]:
            raise _unsuited(picture, how)
        return pixels_of(picture, how, item)
    return fitted(pixels_of(picture, how, item), how)


def decode_whole(item: Any, how: Preprocessing, least: int) -> np.ndarray:
    """Not fitted to the input. One whose short side is far more than `least` is scaled down."""
    pixels = pixels_of(picture_of(item, least), how, item)
    excess = min(pixels.shape[:2]) / least
    return (
        resized(pixels, tuple(round(side / excess) for side in pixels.shape[:2]), "bilinear") if excess >= 2 else pixels
    )


def _unsuited(tensor: np.ndarray, how: Preprocessing) -> ArchError:
    message = f"the Dataset gives a tensor of {tensor.transpose(2, 0, 1).shape}, but the network takes {how.input}"
    return error("data", message, hint="resize it in the Dataset's transform")


def pixels_of(picture: Picture, how: Preprocessing, item: Any) -> np.ndarray:
    """The picture of `item` at its own size, with the network's channels."""
    channels, name = how.input[0], item if isinstance(item, Path) else "an image"
    if isinstance(picture, np.ndarray):
        if picture.shape[2] == channels and not (how.range and picture.dtype == np.uint8):
            return picture
        if picture.dtype != np.uint8 or picture.shape[2] not in (1, 3):
            raise _unsuited(picture, how)
        picture = Image.fromarray(picture[..., 0] if picture.shape[2] == 1 else picture)
    if channels not in (1, 3):
        raise error("input", f"images have 1 or 3 channels, but the network takes {channels}")
    if isinstance(picture, Deep):
        if how.range:
            return _in_range(picture.values, how.range, channels, name)
        values = _in_eight_bits(picture.values, how.coarse, name)
        picture = Image.fromarray(values[..., 0] if values.shape[2] == 1 else values)
    elif how.range:
        message = (
            f"{name} has 8 bits, but the run's images had more, with values from {how.range[0]:g} to {how.range[1]:g}"
        )
        raise error("depth", message, hint="give the original, not a copy that was converted for viewing")
    if picture.has_transparency_data:  # converting would show whatever colour lies under a transparent pixel
        picture = Image.alpha_composite(Image.new("RGBA", picture.size, "white"), picture.convert("RGBA"))
    return np.atleast_3d(np.asarray(picture.convert("L" if channels == 1 else "RGB")))


def require_finite(values: np.ndarray, name: object) -> None:
    if values.dtype.kind == "f" and not np.isfinite(values).all():
        raise error("image", f"{name} has pixels that are NaN or infinite", hint="fill them with a number")


def _in_range(values: np.ndarray, bounds: tuple[float, float], channels: int, name: object) -> np.ndarray:
    require_finite(values, name)
    scaled = (values.astype(np.float64) - bounds[0]) / (bounds[1] - bounds[0])
    if scaled.shape[2] != channels:
        scaled = scaled @ LUMA if channels == 1 else scaled.repeat(3, 2)
    return scaled.astype(np.float32)


def _in_eight_bits(values: np.ndarray, coarse: bool, name: object) -> np.ndarray:
    """For a deep image among 8-bit ones, which works only if its values say what white is."""
    is_float, low, high = values.dtype.kind == "f", values.min(), values.max()
    if coarse and values.shape[2] == 3:
        return (values >> 8).astype(np.uint8)
    if is_float:
        scale, is_clear = 255.0 if high <= 1 else 1.0, low >= 0 and high <= 1
    else:
        scale, is_clear = 1 / 257, low >= 0 and high < 2**16 and (high >= FULL_RANGE or not (values % 257).any())
    if not (is_clear or coarse):
        message = f"{name} has values from {low:g} to {high:g}, and nothing says how they compare with 8-bit images"
        raise error("depth", message, hint="save all the images with one bit depth")
    return (values.astype(np.float32) * scale).round().clip(0, 255).astype(np.uint8)
