"""Pictures of a run."""

from collections.abc import Sequence
from pathlib import Path

import torch
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from ..files import replacing

# Beyond this many classes, names and counts would be too small to read.
NAMED_CLASSES, NUMBERED_CLASSES, DRAWN_CLASSES = 100, 20, 1000


def save_figure(figure: Figure, path: Path) -> None:
    with replacing(path) as scratch:
        figure.savefig(scratch, format=path.suffix[1:] or "png", dpi=120)


def draw_curves(history: list[dict[str, float]], path: Path) -> None:
    figure = Figure((9, 3.4))
    figure.subplots_adjust(left=0.07, right=0.98, bottom=0.15, top=0.95)
    for axes, measure in zip(figure.subplots(1, 2), ("loss", "accuracy"), strict=True):
        for colour, split in enumerate(("train", "val", "test")):
            if (key := f"{split}_{measure}") in history[-1]:
                points = [(epoch["epoch"], epoch[key]) for epoch in history]
                axes.plot(*zip(*points, strict=True), f"C{colour}.-", label=split)
        axes.set(xlabel="epoch", ylabel=measure)
        axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
        axes.grid(alpha=0.3)
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.legend()
    save_figure(figure, path)


def draw_confusion(pairs: torch.Tensor, classes: Sequence[str], path: Path) -> None:
    count = min(len(classes), DRAWN_CLASSES)
    # A network may have more outputs than there are classes.
    true, predicted = pairs[:, pairs[1] < len(classes)] * count // len(classes)
    matrix = (true * count + predicted).bincount(minlength=count * count).view(count, count)
    shares = matrix / matrix.sum(1, keepdim=True).clamp(min=1)
    side = min(16, 4 + 0.2 * count)
    figure = Figure((side + 1, side), layout="constrained")
    axes = figure.subplots()
    figure.colorbar(
        axes.imshow(shares.numpy(), cmap="Blues", vmin=0, vmax=1), label="share of the true class", shrink=0.7
    )
    axes.set(xlabel="predicted", ylabel="true")
    if count <= NAMED_CLASSES:
        # A class name with dollar signs is not a formula.
        axes.set_xticks(range(count), classes, rotation=90, fontsize=8, parse_math=False)
        axes.set_yticks(range(count), classes, fontsize=8, parse_math=False)
    for row, column in matrix.nonzero().tolist() if count <= NUMBERED_CLASSES else ():
        colour = "white" if shares[row, column] > 0.5 else "black"
        axes.text(column, row, str(int(matrix[row, column])), ha="center", va="center", fontsize=8, color=colour)
    save_figure(figure, path)
