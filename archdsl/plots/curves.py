"""Learning curves."""

from collections.abc import Mapping, Sequence
from os import PathLike
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator, PercentFormatter

from ..runs.comparison import History, Spread, measured
from ..runs.measures import MEASURES
from .figures import colour_of, drawing, legend_below

Histories = Sequence[tuple[int, History]]  # with the seed of each
SPLIT_LINES: dict[str, Any] = {"train": (":", "."), "val": ("--", "x"), "test": ("-", "s")}
MARKED_EPOCHS = 30  # more dots than this would merge


def draw_curves(variants: Mapping[str, Histories], path: str | PathLike[str]) -> None:
    """For each name, the mean of its histories in a band of one standard deviation."""
    is_alone = len(variants) == 1
    every = [history for histories in variants.values() for history in histories]
    # Each task has one of these.
    quantities = [
        quantity
        for quantity in ("loss", "error", "miou", "map", "mae")
        if any(_points(every, f"{split}_{quantity}") for split in SPLIT_LINES)
    ]
    with drawing(path, 4.5 * max(len(quantities), 1.3), 3.6) as figure:
        legend = {name: Line2D([], [], color=colour_of(index)) for index, name in enumerate(variants) if not is_alone}
        for axes, quantity in zip(figure.subplots(1, len(quantities), squeeze=False)[0], quantities, strict=True):
            for index, histories in enumerate(variants.values()):
                for position, (split, (line, marker)) in enumerate(SPLIT_LINES.items()):
                    if not (points := _points(histories, f"{split}_{quantity}")):
                        continue
                    epochs, means, deviations = np.array(points).T
                    colour = colour_of(position if is_alone else index)
                    style = {
                        "linestyle": line,
                        "marker": marker if len(points) <= MARKED_EPOCHS else "",
                        "markersize": 3.5,
                    }
                    axes.plot(epochs, means, color=colour, **style)
                    if deviations.any():
                        axes.fill_between(
                            epochs, means - deviations, means + deviations, color=colour, alpha=0.15, lw=0
                        )
                    legend[split] = Line2D([], [], color=colour if is_alone else "black", **style)
            axes.set(xlabel="epoch", ylabel=MEASURES[quantity].title)
            if MEASURES[quantity].is_share:
                axes.yaxis.set_major_formatter(PercentFormatter(1))
            axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
            axes.grid()
        _hide_spikes(figure.axes[0], variants)
        legend_below(figure, legend)


def _points(histories: Histories, measure: str) -> list[tuple[float, float, float]]:
    by_epoch: dict[float, list[tuple[int, float | None]]] = {}
    for seed, history in histories:
        for epoch in history:
            by_epoch.setdefault(epoch["epoch"], []).append((seed, measured(epoch, measure)))
    spreads = ((epoch, Spread.over_seeds(by_epoch[epoch])) for epoch in sorted(by_epoch))
    return [(epoch, spread.mean, spread.sd or 0) for epoch, spread in spreads if spread]


def _hide_spikes(axes: Axes, variants: Mapping[str, Histories]) -> None:
    """While the running statistics are young, a held-out loss can be huge, and would flatten all the rest."""
    losses = [epoch["train_loss"] for histories in variants.values() for _, history in histories for epoch in history]
    last = [float(np.asarray(line.get_ydata())[-1]) for line in axes.lines]
    if axes.get_ylim()[1] > (top := 2 * max(*losses, *last)) > 0:
        axes.set_ylim(min(0, *losses), top)
