"""Generated data sets, in which colour, position, size and angle say nothing of the class."""

from collections.abc import Callable

import numpy as np

from .samples import SEGMENTATION, TEST, TRAIN, DataSet, Samples

SIDE = 32
COUNTS = {TRAIN: 6000, TEST: 1200}
SCENE_COUNTS = {TRAIN: 600, TEST: 120}

# How far a point lies outside each figure, whose radius is about 1.
FIGURES: dict[str, Callable[[np.ndarray, np.ndarray], np.ndarray]] = {
    "bar": lambda x, y: np.maximum(abs(x) - 1, abs(y) - 0.3),
    "cross": lambda x, y: np.minimum(FIGURES["bar"](x, y), FIGURES["bar"](y, x)),
    "disc": lambda x, y: np.hypot(x, y) - 0.85,
    "frame": lambda x, y: abs(np.maximum(abs(x), abs(y)) - 0.65) - 0.15,
    "square": lambda x, y: np.maximum(abs(x), abs(y)) - 0.75,
    "triangle": lambda x, y: np.maximum(0.866 * abs(x) + 0.5 * y, -y) - 0.55,
}


def _draw(count: int, random: np.random.Generator) -> tuple[Samples, np.ndarray]:
    """Images of one figure each, and which pixels it covers."""

    def uniform(low: float, high: float, channels: int = 1) -> np.ndarray:
        return random.uniform(low, high, (count, 1, 1, channels)).astype(np.float32)

    labels = np.arange(count) % len(FIGURES)
    radius, angle = uniform(8, 12), uniform(0, 2 * np.pi)
    grid = np.arange(SIDE, dtype=np.float32) - (SIDE - 1) / 2
    x, y = (grid[:, None] - uniform(-3, 3)) / radius, (grid[:, None, None] - uniform(-3, 3)) / radius
    x, y = x * np.cos(angle) + y * np.sin(angle), y * np.cos(angle) - x * np.sin(angle)
    outside = np.empty_like(x)
    for label, figure in enumerate(FIGURES.values()):
        outside[labels == label] = figure(x[labels == label], y[labels == label])
    background, colour = uniform(0, 0.45, 3), uniform(0.5, 1, 3)
    image = background + (colour - background) * np.clip(0.5 - outside * radius, 0, 1)
    noise = random.integers(-12, 13, image.shape, dtype=np.int8)
    return Samples((image * 255 + noise).clip(0, 255).astype(np.uint8), labels), outside[..., 0] < 0


def shapes() -> DataSet:
    random = np.random.default_rng(0)
    return DataSet("shapes", list(FIGURES), {split: _draw(count, random)[0] for split, count in COUNTS.items()})


def _scenes(count: int, random: np.random.Generator) -> Samples:
    figures, covered = _draw(4 * count, random)
    order = random.permutation(4 * count)

    def two_by_two(maps: np.ndarray) -> np.ndarray:
        return maps[order].reshape(count, 2, 2, SIDE, SIDE, -1).swapaxes(2, 3).reshape(count, 2 * SIDE, 2 * SIDE, -1)

    masks = two_by_two(covered * (figures.labels[:, None, None] + 1))[..., 0].astype(np.uint8)
    pixels = np.stack([np.bincount(mask.ravel(), minlength=len(FIGURES) + 1) for mask in masks])
    return Samples(two_by_two(figures.items), pixels, masks)


def shape_masks() -> DataSet:
    """Four figures in each image, with a mask of their classes."""
    random = np.random.default_rng(0)
    splits = {split: _scenes(count, random) for split, count in SCENE_COUNTS.items()}
    return DataSet("shape-masks", ["background", *FIGURES], splits, task=SEGMENTATION)
