"""`shapes`: a generated data set, in which colour, position, size and angle say nothing of the class."""

from collections.abc import Callable

import numpy as np

from .samples import TEST, TRAIN, DataSet, Samples

SIDE = 32
COUNTS = {TRAIN: 6000, TEST: 1200}

# How far a point lies outside each figure, whose radius is about 1.
FIGURES: dict[str, Callable[[np.ndarray, np.ndarray], np.ndarray]] = {
    "bar": lambda x, y: np.maximum(abs(x) - 1, abs(y) - 0.3),
    "cross": lambda x, y: np.minimum(FIGURES["bar"](x, y), FIGURES["bar"](y, x)),
    "disc": lambda x, y: np.hypot(x, y) - 0.85,
    "frame": lambda x, y: abs(np.maximum(abs(x), abs(y)) - 0.65) - 0.15,
    "square": lambda x, y: np.maximum(abs(x), abs(y)) - 0.75,
    "triangle": lambda x, y: np.maximum(0.866 * abs(x) + 0.5 * y, -y) - 0.55,
}


def _draw(count: int, random: np.random.Generator) -> Samples:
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
    return Samples((image * 255 + noise).clip(0, 255).astype(np.uint8), labels)


def shapes() -> DataSet:
    random = np.random.default_rng(0)
    return DataSet("shapes", list(FIGURES), {split: _draw(count, random) for split, count in COUNTS.items()})
