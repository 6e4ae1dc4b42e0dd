"""Sums and maxima over windows. A max pool remembers each winner in one byte, so its backward pass needs no map."""

from math import inf

from .jit import Routine
from .ports import Maps, opened, plain_sink, plain_source
from .prefetch import Fetcher
from .program import Buffer, Phase
from .scalars import Variable, loop, parts
from .sliding import Columns, Line, Slide, pitch, slide
from .target import current
from .vectors import splat, where

MOST_TAPS = 255


@Routine
def _line(line: Line, *, columns: Columns, is_max: bool, remembers: bool) -> None:
    fetcher, takes_max = Fetcher(line.queue), is_max and not columns.transposed
    lines = parts(columns.tile * (1 + columns.stride**2) * current().lanes, 16 * columns.taps)
    for first in loop(0, line.columns, columns.tile):
        for c in loop(0, line.channels, current().lanes):
            results = [Variable(splat(-inf if takes_max else 0)) for _ in range(columns.tile)]
            winners = [Variable(splat(MOST_TAPS)) for _ in results]
            for tap_row, row in line.rows():
                fetcher.fetch(lines)
                corner = row + (columns.corner(first) + c)
                numbers = [splat(tap_row * columns.taps) + tap for tap in range(columns.taps)]
                for source, uses in columns.reads().items():
                    value = corner.load(source * pitch())
                    for column, tap in uses:
                        if takes_max:  # as in PyTorch: the first of equals wins, and any NaN
                            wins = (value > results[column].get()) | value.is_nan()
                            results[column].set(where(wins, value, results[column].get()))
                            winners[column].set(where(wins, numbers[tap], winners[column].get()))
                        elif is_max:
                            winner = (corner + line.second).load(source * pitch())
                            results[column].add(where(winner == numbers[tap], value, 0))
                        else:
                            results[column].add(value)
            for column in range(columns.tile):
                (line.out + (first * pitch() + c)).store(column * pitch(), results[column].get())
                if takes_max and remembers:
                    (line.other + (first * pitch() + c)).store(column * pitch(), winners[column].get())
    fetcher.close()


def sum_pool(phase: Phase, shape: Slide, source: Maps, target: Maps) -> None:
    """Transposed, it is also an upsampling to the nearest neighbour."""
    with opened(phase, target, shape.workers) as ports:
        slide(phase, ports, shape, _line(columns=Columns.of(shape), is_max=False, remembers=False), [source], [target])


def max_pool(phase: Phase, shape: Slide, source: Maps, target: Maps, winners: Buffer | None) -> None:
    """Forward it writes the `winners`, if there are any. Transposed, it sends each value to its winner."""
    line = _line(columns=Columns.of(shape, 1 if shape.transposed else 2), is_max=True, remembers=winners is not None)
    with opened(phase, target, shape.workers) as ports:
        if shape.transposed and winners:
            slide(phase, ports, shape, line, [source, plain_source(winners)], [target])
        else:
            slide(phase, ports, shape, line, [source], [target, plain_sink(winners) if winners else None], fill=-inf)
