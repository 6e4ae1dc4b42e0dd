"""Decoding one image into the array that a network takes."""

from collections.abc import Iterator
from contextlib import contextmanager
from math import ceil
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image, ImageOps

from ..diagnostics import error
from ..ir.recipe import CenterCrop, Fit
from .samples import Entry

GREY_MODES = ("1", "L", "LA", "I", "I;16", "I;16B", "I;16L", "F")
ORIENTATION = 0x0112
ENDINGS = {"JPEG": b"\xff\xd9", "PNG": b"IEND\xaeB`\x82"}


class Header(NamedTuple):
    channels: int
    height: int
    width: int


@contextmanager
def _opened(path: Path) -> Iterator[Image.Image]:
    try:
        with Image.open(path) as image:
            yield image
    except (OSError, ValueError, SyntaxError, EOFError, Image.DecompressionBombError) as problem:
        reason = "it is not an image" if isinstance(problem, Image.UnidentifiedImageError) else problem
        raise error("image", f"can't read {path}: {reason}", hint="remove or replace the file") from None


def header_of(item: Any) -> Header:
    """An image's upright shape. A file that seems cut short is decoded, so that it fails now if it is going to."""
    if not isinstance(item, Path):
        image = _unwrapped(item)
        if isinstance(image, np.ndarray):
            return Header(image.shape[2], *image.shape[:2])
        return Header(1 if image.mode in GREY_MODES else 3, image.height, image.width)
    with _opened(item) as image:
        width, height = image.size
        # For a PNG, Pillow would decode the whole image in search of EXIF data.
        if (image.format != "PNG" or "exif" in image.info) and image.getexif().get(ORIENTATION) in (5, 6, 7, 8):
            width, height = height, width
        with item.open("rb") as file:
            file.seek(max(0, file.seek(0, 2) - 8))
            if not file.read().endswith(ENDINGS.get(image.format or "", b"?" * 9)):
                image.load()
        return Header(1 if image.mode in GREY_MODES else 3, height, width)


def decode(item: Any, shape: tuple[int, int, int], fit: Fit) -> np.ndarray:
    """Rows, columns and channels: uint8, or float32 if a Dataset gives that."""
    channels, height, width = shape
    if isinstance(item, Path):
        with _opened(item) as opened:
            # A large JPEG decodes much faster at a fraction of its size. Twice the need leaves room to filter.
            least = ceil(2 * max(height, width) / getattr(fit, "fraction", 1))
            opened.draft(None, (least, least))
            return _fitted(ImageOps.exif_transpose(opened), shape, fit)
    image = _unwrapped(item)
    if isinstance(image, np.ndarray):
        if image.shape == (height, width, channels) and (image.dtype != np.uint8 or getattr(fit, "fraction", 1) == 1):
            return image
        if image.dtype != np.uint8 or image.shape[2] not in (1, 3):
            message = f"the Dataset gives a tensor of {image.transpose(2, 0, 1).shape}, but the network takes {shape}"
            raise error("data", message, hint="resize it in the Dataset's transform")
        image = Image.fromarray(image[..., 0] if image.shape[2] == 1 else image)
    return _fitted(image, shape, fit)


def _unwrapped(item: Any) -> Any:
    if not isinstance(item, Entry):
        return item
    image = item.dataset[item.position][0]
    if isinstance(image, Image.Image):
        return image
    if not (isinstance(image, torch.Tensor) and image.dim() in (2, 3)):
        raise error("data", "a Dataset's images must be PIL images, or tensors of (channels, height, width)")
    image = image if image.dtype == torch.uint8 else image.float()
    return image.reshape(-1, *image.shape[-2:]).permute(1, 2, 0).numpy(force=True)


def _fitted(image: Image.Image, shape: tuple[int, int, int], fit: Fit) -> np.ndarray:
    channels, height, width = shape
    if channels not in (1, 3):
        raise error("input", f"images have 1 or 3 channels, but the network takes {channels}")
    image = _in_eight_bits(image).convert("L" if channels == 1 else "RGB")
    resample = Image.Resampling[fit.interpolation.upper()]
    if isinstance(fit, CenterCrop):
        # As torchvision does it, so that pretrained weights see the pixels that they were tested on.
        scale = max(int(width / fit.fraction + 1e-6) / image.width, int(height / fit.fraction + 1e-6) / image.height)
        full = [int(side * scale + 1e-6) for side in image.size]
        left, top = round((full[0] - width) / 2), round((full[1] - height) / 2)
        x, y = image.width / full[0], image.height / full[1]
        box = left * x, top * y, min(image.width, (left + width) * x), min(image.height, (top + height) * y)
        image = image.resize((width, height), resample, box)
    else:
        image = image.resize((width, height), resample)
    return np.asarray(image).reshape(height, width, channels)


def _in_eight_bits(image: Image.Image) -> Image.Image:
    """Pillow's own conversion clips 16-bit values, and shows whatever colour lies under a transparent pixel."""
    if image.mode.startswith("I") or image.mode == "F":
        values = np.asarray(image, dtype=np.float32)
        scale = 1 / 257 if image.mode != "F" else 255 if values.max() <= 1 else 1
        return Image.fromarray((values * scale).round().clip(0, 255).astype(np.uint8))
    if image.has_transparency_data:
        return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image
