"""Moves tiles of maps into the matrices of a convolution's product, and its results back.

A matrix has a row for each tile. A scheme has one such *plane* for each of its points. A direct convolution has one in
all, whose row holds the tile's whole window.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

from .formulas import Block
from .jit import Count, Floats, Routine
from .ports import Port
from .scalars import Int, Variable, choose, least, loop, most, parts, repeating
from .schemes import Matrix, Scheme, transform, transposed
from .target import current
from .vectors import Pointer, splat


class Axis(NamedTuple):
    """Tile i reads the positions start + i * step + tap * gap, which count as zero outside 0 to size."""

    tiles: Count
    size: Count
    start: Count
    step: Count
    taps: Count = 1
    gap: Count = 1

    def span(self, tiles: Any) -> Any:
        """The positions from the first that some tiles read to the last."""
        return (tiles - 1) * self.step + (self.taps - 1) * self.gap + 1


class Tiling(NamedTuple):
    down: Axis
    across: Axis

    def locate(self, tile: Int) -> tuple[Int, Int, Int]:
        """A tile's image, top row, and number within its row of tiles."""
        line = tile // self.across.tiles
        image = line // self.down.tiles
        return (
            image,
            self.down.start + (line - image * self.down.tiles) * self.down.step,
            tile - line * self.across.tiles,
        )

    def rows_of(self, first: Int, count: Int) -> tuple[Int, Int]:
        """The first row of the maps that some tiles touch, and how many there are up to the last."""
        down, across = self
        image, top, column = self.locate(first)
        start = (image * down.size + most(top, 0)) * across.size + most(across.start + column * across.step, 0)
        image, top, column = self.locate(first + count - 1)
        bottom, right = least(top + down.span(1), down.size), least(across.start + across.span(column + 1), across.size)
        return start, choose(count > 0, (image * down.size + bottom - 1) * across.size + right - start, 0)


class Planes(NamedTuple):
    """Some tiles and channels, and the matrices that hold them."""

    first_tile: Count
    tiles: Count
    first_channel: Count
    channels: Count
    values: Floats
    plane: Count
    pitch: Count


class Band(NamedTuple):
    """Scratch memory for the pixels under a few tiles of one row."""

    values: Floats
    pitch: Count
    tiles: Count


class _Segment(NamedTuple):
    """Tiles side by side."""

    rows: Pointer  # in the first plane
    tiles: Int
    image: Int
    top: Int
    left: Int


def _segments(tiling: Tiling, planes: Planes, longest: Any) -> Iterator[_Segment]:
    done = Variable(0)
    with repeating(lambda: done.get() < planes.tiles):
        image, top, column = tiling.locate(planes.first_tile + done.get())
        tiles = least(tiling.across.tiles - column, planes.tiles - done.get(), longest)
        left = tiling.across.start + column * tiling.across.step
        yield _Segment(planes.values + done.get() * planes.pitch, tiles, image, top, left)
        done.add(tiles)


def _inside(tiling: Tiling, segment: _Segment, planes: Planes, band: Band) -> tuple[Block, Int, Int]:
    """The part of a band that lies inside the maps, and its first line and column."""
    (down, across), columns = tiling, tiling.across.span(segment.tiles)
    first_line = least(parts(most(0 - segment.top, 0), down.gap), down.taps)
    last_line = most(least(parts(most(down.size - segment.top, 0), down.gap), down.taps), first_line)
    first = least(most(0 - segment.left, 0), columns)
    last = most(least(across.size - segment.left, columns), first)
    block = Block(
        first_row=(segment.image * down.size + segment.top + first_line * down.gap) * across.size
        + segment.left
        + first,
        rows=last - first,
        first_channel=planes.first_channel,
        channels=planes.channels,
        values=band.values + (first_line * columns + first) * band.pitch,
        pitch=band.pitch,
        lines=last_line - first_line,
        line_step=down.gap * across.size,
        line_pitch=columns * band.pitch,
    )
    return block, first_line, first


def _fill_band(port: Port, worker: Int, tiling: Tiling, segment: _Segment, planes: Planes, band: Band) -> Int:
    """Returns the step from line to line. The padding comes first, as its whole vectors may run into the rest."""
    block, first_line, first = _inside(tiling, segment, planes, band)
    for line in loop(tiling.down.taps):
        start = band.values + line * block.line_pitch
        is_inside = (line >= first_line) & (line < first_line + block.lines)
        end = choose(is_inside, first + block.rows, 0) * band.pitch
        start.fill(choose(is_inside, first * band.pitch, 0), splat(0))
        (start + end).fill(block.line_pitch - end, splat(0))
    port.move(worker, block)
    return block.line_pitch


@Routine
def move_pixels(port: Port, worker: Count, tiling: Tiling, planes: Planes, band: Band) -> None:
    """For tiles of one pixel and no padding, in either direction."""
    down, across = tiling
    for segment in _segments(tiling, planes, planes.tiles):
        row = (segment.image * down.size + segment.top) * across.size + segment.left
        port.move(
            worker,
            Block(row, segment.tiles, planes.first_channel, planes.channels, segment.rows, planes.pitch, across.step),
        )


@Routine
def spread_windows(port: Port, worker: Count, tiling: Tiling, planes: Planes, band: Band) -> None:
    """Each tile's row gets its window, tap after tap."""
    down, across = tiling
    is_dense = (band.pitch == planes.channels) & (across.gap == 1)
    runs, length = choose(is_dense, 1, across.taps), choose(is_dense, across.taps, 1) * planes.channels
    for segment in _segments(tiling, planes, band.tiles):
        line_pitch = _fill_band(port, worker, tiling, segment, planes, band)
        for line in loop(down.taps):
            for run in loop(runs):
                source = band.values + (line * line_pitch + run * across.gap * band.pitch)
                target = segment.rows + (line * runs + run) * length
                for offset in loop(0, length, current().lanes):
                    for tile in loop(segment.tiles):
                        value = source.load(tile * across.step * band.pitch + offset)
                        target.store(tile * planes.pitch + offset, value)


def _square(side: int) -> list[tuple[int, int]]:
    return [(i, j) for i in range(side) for j in range(side)]


def _spread(matrix: Matrix, port: Port, worker: Int, tiling: Tiling, planes: Planes, band: Band) -> None:
    for segment in _segments(tiling, planes, band.tiles):
        line_pitch = _fill_band(port, worker, tiling, segment, planes, band)
        for tile in loop(segment.tiles):
            for c in loop(0, planes.channels, current().lanes):
                corner = band.values + (tile * tiling.across.step * band.pitch + c)
                window = [corner.load(i * line_pitch + j * band.pitch) for i, j in _square(len(matrix[0]))]
                target = segment.rows + (tile * planes.pitch + c)
                for point, value in enumerate(transform(matrix, window)):
                    target.store(point * planes.plane, value)


@Routine
def spread_inputs(port: Port, worker: Count, tiling: Tiling, planes: Planes, band: Band, *, scheme: Scheme) -> None:
    _spread(scheme.inputs, port, worker, tiling, planes, band)


@Routine
def spread_outputs(port: Port, worker: Count, tiling: Tiling, planes: Planes, band: Band, *, scheme: Scheme) -> None:
    """The transpose of `gather_outputs`, for the gradient of the weights."""
    _spread(transposed(scheme.outputs), port, worker, tiling, planes, band)


@Routine
def gather_outputs(port: Port, worker: Count, tiling: Tiling, planes: Planes, band: Band, *, scheme: Scheme) -> None:
    for segment in _segments(tiling, planes, band.tiles):
        block = _inside(tiling, segment, planes, band)[0]
        for tile in loop(segment.tiles):
            for c in loop(0, planes.channels, current().lanes):
                source = segment.rows + (tile * planes.pitch + c)
                points = [source.load(point * planes.plane) for point in range(scheme.points**2)]
                corner = band.values + (tile * scheme.tile * band.pitch + c)
                for (i, j), value in zip(_square(scheme.tile), transform(scheme.outputs, points), strict=True):
                    corner.store(i * block.line_pitch + j * band.pitch, value)
        port.move(worker, block)
