"""A regression's predictions against the true values."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from .figures import drawing

MOST_TARGETS, MOST_POINTS, COLUMNS = 12, 5000, 3


def draw_scatter(true: np.ndarray, predicted: np.ndarray, names: Sequence[str], path: Path) -> None:
    """Both arrays have a row for each image and a column for each target."""
    count, every = min(len(names), MOST_TARGETS), -(-len(true) // MOST_POINTS)
    rows, columns = -(-count // COLUMNS), min(count, COLUMNS)
    with drawing(path, 3.4 * columns, 3.3 * rows) as figure:
        for index, name in enumerate(names[:count]):
            axes = figure.add_subplot(rows, columns, index + 1)
            axes.scatter(true[::every, index], predicted[::every, index], s=8, alpha=0.6, linewidths=0)
            axes.axline((true[0, index],) * 2, slope=1, color="0.3", linewidth=0.8)
            axes.set(title=name, xlabel="true", ylabel="predicted")
            axes.grid()
