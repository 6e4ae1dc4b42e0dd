"""The confusion matrix."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from .figures import drawing

# Beyond this many classes, names and counts would be too small to read.
NAMED_CLASSES, NUMBERED_CLASSES, DRAWN_CLASSES = 100, 20, 1000


def draw_confusion(cells: np.ndarray, classes: Sequence[str], path: Path) -> None:
    """`cells` has a row of true classes, a row of predicted ones, and a row of how often each pair occurs."""
    count = min(len(classes), DRAWN_CLASSES)
    # A network may have more outputs than there are classes.
    cells = cells[:, cells[1] < len(classes)]
    true, predicted = cells[:2] * count // len(classes)
    matrix = np.bincount(true * count + predicted, cells[2], count * count).reshape(count, count)
    shares = matrix / matrix.sum(1, keepdims=True).clip(min=1)
    side = min(16, 4 + 0.2 * count)
    with drawing(path, side + 1, side) as figure:
        axes = figure.subplots()
        figure.colorbar(axes.imshow(shares, cmap="Blues", vmin=0, vmax=1), label="share of the true class", shrink=0.7)
        axes.set(xlabel="predicted", ylabel="true")
        if count <= NAMED_CLASSES:
            axes.set_xticks(range(count), classes, rotation=90, fontsize=8)
            axes.set_yticks(range(count), classes, fontsize=8)
        if count <= NUMBERED_CLASSES:
            for row, column in np.argwhere(matrix):
                colour = "white" if shares[row, column] > 0.5 else "black"
                # Counts of pixels are too long to fit.
                text = f"{matrix[row, column]:.0f}" if matrix.max() < 10_000 else f"{shares[row, column]:.0%}"
                axes.text(column, row, text, ha="center", va="center", fontsize=8, color=colour)
