"""Moves blocks of weights into the matrices of a convolution's product, and their gradients back.

A matrix has a row for each source channel (in a direct convolution, for each tap of each), and target channels side by
side. The weights themselves stay as PyTorch keeps them, so the block may have to be transposed on its way.
"""

from collections.abc import Callable
from enum import Enum
from functools import partial
from typing import Any, NamedTuple

from .jit import Count, Floats, Routine
from .scalars import Condition, either, least, loop, when
from .schemes import Scheme, transform
from .schemes import transposed as transposed_matrix
from .target import current
from .vectors import Pointer, each_vector, splat, transposed


class Innermost(Enum):
    """What lies side by side in memory."""

    TARGETS = "target channels"
    SOURCES = "source channels"
    TAPS_THEN_SOURCES = "the taps of one source channel after another"
    TAPS_THEN_TARGETS = "the taps of one target channel after another"


class Layout(NamedTuple):
    source_step: Count
    target_step: Count
    tap_step: Count
    taps: Count  # all that there are
    # The taps in use, which are a grid within those.
    first_tap: Count
    rows: Count
    row_step: Count
    columns: Count
    column_step: Count

    def innermost(self) -> Innermost:
        if self.target_step == 1:
            return Innermost.TARGETS
        if self.source_step == self.taps and (self.taps == 1 or self.tap_step == 1):
            return Innermost.TAPS_THEN_SOURCES
        return Innermost.SOURCES if self.source_step == 1 else Innermost.TAPS_THEN_TARGETS

    def tap(self, row: Any, column: Any) -> Any:
        return self.first_tap + row * self.row_step + column * self.column_step


class Transfer(NamedTuple):
    weights: Floats  # the block's corner
    sources: Count
    targets: Count
    turned: Floats  # scratch memory for the transposed block
    matrices: Floats
    plane: Count
    pitch: Count
    adds: Count = 0  # whether gradients are added to what is there


class _Taps(NamedTuple):
    """A block with its target channels side by side."""

    values: Pointer
    source_step: Any
    tap_step: Any


def _taps(layout: Layout, block: Transfer, innermost: Innermost) -> _Taps:
    if innermost is Innermost.TARGETS:
        return _Taps(block.weights, layout.source_step, layout.tap_step)
    if innermost is Innermost.SOURCES:
        return _Taps(block.turned, block.pitch, block.sources * block.pitch)
    return _Taps(block.turned, layout.taps * block.pitch, block.pitch)


def _each_square(layout: Layout, block: Transfer, innermost: Innermost, move: Callable[..., None]) -> None:
    """Cover the block with squares, each with the addresses and masks of its rows among the weights."""
    lanes = current().lanes
    runs, run_step, length = {
        Innermost.SOURCES: (layout.taps, layout.tap_step, block.sources),
        Innermost.TAPS_THEN_SOURCES: (1, 0, block.sources * layout.taps),
        Innermost.TAPS_THEN_TARGETS: (block.sources, layout.source_step, layout.taps),
    }[innermost]

    def square(run: Any, target: Any, offset: Any, mask: Condition | None) -> None:
        corner, last = block.weights + (run * run_step + offset), block.targets - 1
        # Past the last target channel, its row is repeated.
        rows = [corner + least(target + i, last) * layout.target_step for i in range(lanes)]
        move(rows, mask, block.turned + ((run * length + offset) * block.pitch + target))

    for target in loop(0, block.targets, lanes):
        for run in loop(runs):
            each_vector(length, partial(square, run, target))


@Routine
def pack(layout: Layout, block: Transfer, *, innermost: Innermost, scheme: Scheme | None) -> None:
    def turn(rows: list[Pointer], mask: Condition | None, turned: Pointer) -> None:
        for i, value in enumerate(transposed([row.load(0, mask) for row in rows])):
            turned.store(i * block.pitch, value)

    if innermost is not Innermost.TARGETS:
        _each_square(layout, block, innermost, turn)
    taps = _taps(layout, block, innermost)

    def spread(source: Any, places: list[Any], target: Pointer, n: Any, mask: Condition | None) -> None:
        row = taps.values + (source * taps.source_step + n)
        values = [row.load(place, mask if innermost is Innermost.TARGETS else None) for place in places]
        for point, value in enumerate(transform(scheme.weights, values) if scheme else values):
            target.store(point * block.plane + n, value)

    _each_row(layout, block, taps, scheme, spread)


def _each_row(layout: Layout, block: Transfer, taps: _Taps, scheme: Scheme | None, move: Callable[..., None]) -> None:
    """Each vector of the first matrix, with the places of the taps that it stands for."""

    def rows(places: list[Any], first: Any) -> None:
        for source in loop(block.sources):
            each_vector(block.targets, partial(move, source, places, block.matrices + (first + source) * block.pitch))

    if scheme:
        rows([layout.tap(i, j) * taps.tap_step for i in range(scheme.taps) for j in range(scheme.taps)], 0)
        return
    for i in loop(layout.rows):
        for j in loop(layout.columns):
            rows([layout.tap(i, j) * taps.tap_step], (i * layout.columns + j) * block.sources)


@Routine
def unpack(layout: Layout, block: Transfer, *, innermost: Innermost, scheme: Scheme | None) -> None:
    """The transpose of `pack`."""
    taps, adds = _taps(layout, block, innermost), block.adds != 0

    def write(rows: list[Pointer], values: list[Any], mask: Condition | None) -> None:
        with either(adds) as (adding, replacing):
            with adding:
                for row, value in zip(
                    rows, [row.load(0, mask) + x for row, x in zip(rows, values, strict=True)], strict=True
                ):
                    row.store(0, value, mask)
            with replacing:
                for row, value in zip(rows, values, strict=True):
                    row.store(0, value, mask)

    def gather(source: Any, places: list[Any], first: Pointer, n: Any, mask: Condition | None) -> None:
        values = [first.load(point * block.plane + n) for point in range(scheme.points**2 if scheme else 1)]
        values = transform(transposed_matrix(scheme.weights), values) if scheme else values
        rows = [taps.values + (source * taps.source_step + n + place) for place in places]
        if innermost is Innermost.TARGETS:
            write(rows, values, mask)
        else:
            for row, value in zip(rows, values, strict=True):
                row.store(0, value)

    def turn_back(rows: list[Pointer], mask: Condition | None, turned: Pointer) -> None:
        values = transposed([turned.load(i * block.pitch) for i in range(current().lanes)])
        write(rows[::-1], values[::-1], mask)  # backwards, so that a repeated row ends with its own values

    if innermost is not Innermost.TARGETS:
        with when(layout.rows * layout.columns < layout.taps):
            block.turned.fill(block.sources * layout.taps * block.pitch, splat(0))
    _each_row(layout, block, taps, scheme, gather)
    if innermost is not Innermost.TARGETS:
        _each_square(layout, block, innermost, turn_back)
