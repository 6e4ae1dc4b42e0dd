"""Bringing an image to the size of a network's input, exactly as torchvision and timm do for their weights."""

from typing import Any

import numpy as np
from PIL import Image

from ..ir.recipe import CenterCrop, Letterbox, Preprocessing, Stretch, Tiles


def _scaled_size(height: int, width: int, how: Preprocessing) -> tuple[int, int]:
    """The size of the whole image, before its centre is cut out or padded."""
    if isinstance(how.fit, Tiles):
        return height, width
    rows, columns = (int(side / how.fit.fraction + 1e-6) for side in how.input[1:])
    if isinstance(how.fit, Stretch):
        return rows, columns
    if isinstance(how.fit, Letterbox):
        scale = min(rows / height, columns / width)
        return max(1, round(height * scale)), max(1, round(width * scale))
    scale = max(rows / height, columns / width)
    return int(height * scale + 1e-6), int(width * scale + 1e-6)


def resized(pixels: np.ndarray, size: tuple[int, ...], interpolation: str, box: Any = None) -> np.ndarray:
    """To `size`, which is rows and columns. `box` is Pillow's."""

    def of(plane: np.ndarray) -> np.ndarray:
        resample = Image.Resampling[interpolation.upper()]
        return np.asarray(Image.fromarray(plane).resize((size[1], size[0]), resample, box))

    if pixels.dtype == np.uint8 and pixels.shape[2] == 3:  # Pillow has colour images only in 8 bits
        return of(pixels)
    return np.dstack([of(plane) for plane in pixels.transpose(2, 0, 1)])


def fitted(pixels: np.ndarray, how: Preprocessing) -> np.ndarray:
    """`pixels` are (row, column, channel), in uint8 or float32."""
    (height, width, channels), (_, rows, columns) = pixels.shape, how.input
    full_rows, full_columns = _scaled_size(height, width, how)
    if isinstance(how.fit, Tiles) or (height, width) == (full_rows, full_columns) == (rows, columns):
        return pixels
    size = min(columns, full_columns), min(rows, full_rows)
    left, top = round((full_columns - size[0]) / 2), round((full_rows - size[1]) / 2)
    x, y = width / full_columns, height / full_rows
    box = left * x, top * y, min(width, (left + size[0]) * x), min(height, (top + size[1]) * y)
    inner = resized(pixels, size[::-1], how.fit.interpolation, box)
    if size == (columns, rows):
        return inner
    fill = np.resize(how.fit.fill if isinstance(how.fit, Letterbox) else 0, channels)
    whole = np.full((rows, columns, channels), (255 * fill).round() if pixels.dtype == np.uint8 else fill, pixels.dtype)
    top, left = (rows - size[1]) // 2, (columns - size[0]) // 2
    whole[top : top + size[1], left : left + size[0]] = inner
    return whole


def crop_warning(heights: np.ndarray, widths: np.ndarray, how: Preprocessing) -> str | None:
    """How much is cut off images of these sizes, where their aspect ratio isn't the input's."""
    if not isinstance(how.fit, CenterCrop):
        return None
    _, rows, columns = how.input
    ratios = (widths / heights) / (columns / rows)
    kept = np.minimum(ratios, 1 / ratios)
    if kept.min() > 0.98:
        return None
    cut = 1 - kept * min(1, how.fit.fraction) ** 2
    return (
        f"the centre crop to {rows}x{columns} cuts off {cut.mean():.0%} of an image on average, and up to"
        f" {cut.max():.0%}; training with preprocess = stretch or letterbox keeps all of it"
    )
