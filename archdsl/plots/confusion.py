"""The confusion matrix."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from .figures import drawing

# Beyond this many classes, names and counts would be too small to read.
NAMED_CLASSES, NUMBERED_CLASSES, DRAWN_CLASSES = 100, 20, 1000


def draw_confusion(pairs: np.ndarray, classes: Sequence[str], path: Path) -> None:
    """`pairs` has a row of true classes and a row of predicted ones."""
    count = min(len(classes), DRAWN_CLASSES)
    # A network may have more outputs than there are classes.
    true, predicted = pairs[:, pairs[1] < len(classes)] * count // len(classes)
    matrix = np.bincount(true * count + predicted, minlength=count * count).reshape(count, count)
    shares = matrix / matrix.sum(1, keepdims=True).clip(min=1)
    side = min(16, 4 + 0.2 * count)
    with drawing(path, side + 1, side) as figure:
        axes = figure.subplots()
        figure.colorbar(axes.imshow(shares, cmap="Blues", vmin=0, vmax=1), label="share of the true class", shrink=0.7)
        axes.set(xlabel="predicted", ylabel="true")
        if count <= NAMED_CLASSES:
            axes.set_xticks(range(count), classes, rotation=90, fontsize=8)
            axes.set_yticks(range(count), classes, fontsize=8)
        for row, column in np.argwhere(matrix) if count <= NUMBERED_CLASSES else ():
            colour = "white" if shares[row, column] > 0.5 else "black"
            axes.text(column, row, str(matrix[row, column]), ha="center", va="center", fontsize=8, color=colour)
