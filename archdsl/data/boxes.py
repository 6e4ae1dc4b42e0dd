"""Random rectangles in an image, drawn as torchvision's RandomResizedCrop and RandomErasing draw them."""

import numpy as np

from ..ir.recipe import RandomErasing, RandomResizedCrop

ATTEMPTS = 10


def random_boxes(
    step: RandomResizedCrop | RandomErasing,
    size: tuple[int, ...],
    count: int,
    random: np.random.Generator,
    aspect: float = 1.0,
) -> np.ndarray:
    """Rows of top, left, height and width. If no attempt fits, a crop takes the centre, and nothing is erased.

    A crop's ratio counts from `aspect`, that of the size it is brought to. Otherwise a wide input would always stretch.
    """
    (height, width), is_crop = size, isinstance(step, RandomResizedCrop)
    least, most = sorted(aspect * ratio for ratio in step.ratio)
    areas = height * width * random.uniform(min(step.scale), max(step.scale), (count, ATTEMPTS))
    ratios = np.exp(random.uniform(np.log(least), np.log(most), (count, ATTEMPTS)))
    widening = ratios if is_crop else 1 / ratios
    attempts = np.sqrt(np.stack([areas / widening, areas * widening], 2)).round()
    fits = np.all((attempts > 0) & (attempts <= size if is_crop else attempts < size), axis=2)
    sides = attempts[np.arange(count), fits.argmax(1)]
    corners = (random.random((count, 2)) * (size - sides + 1)) // 1
    rows, columns = max(1, min(height, round(width / least))), max(1, min(width, round(height * most)))
    otherwise = ((height - rows) // 2, (width - columns) // 2, rows, columns) if is_crop else 0
    return np.where(fits.any(1, keepdims=True), np.hstack([corners, sides]), otherwise).astype(np.int64)
