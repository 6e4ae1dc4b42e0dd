"""The frame of kernels that slide a window over each channel on its own: depthwise convolutions and pools.

Maps stream through a ring of the last few rows, so each is read once, and its prologue computed once. A row is cut into
slabs of channels, which gives the inner loops constant offsets. What differs between the kernels is a *line routine*,
which makes one slab of one row from the rows that its window covers.
"""

from typing import Any, NamedTuple

import torch

from . import prefetch
from .formulas import Block
from .jit import Code, Count, Floats, Kernel, Words, Worker
from .ports import Maps, Port, Ports, Streams
from .program import Buffer, Phase, Scratch, workers_for
from .registry import Problem, Sweep
from .scalars import Variable, choose, least, loop, most, parts, when
from .target import current
from .vectors import Pointer, splat

SLAB_VECTORS = 4
LONGEST_TILE = 16  # a line routine may run this many columns past the end of a row


def slab_width() -> int:
    return SLAB_VECTORS * current().lanes


def pitch() -> int:
    """Between the columns of a slab. The extra vector takes what a piece of a concatenation writes past its end."""
    return slab_width() + current().lanes


class Line(NamedTuple):
    """What a line routine gets. Forward, column j of `out` is made from the columns from j * stride on.

    Transposed, column u of `out` gets tap t of the column (u - t * dilation) / stride, which may be negative.
    """

    taps: Words  # for each row of the window that lies inside the maps, its number and then its address
    tap_count: Count
    second: Count  # from a row of the source to the same row of the second source
    out: Floats
    other: Floats  # like `out`: the other maps, or the second target
    columns: Count
    channels: Count
    weights: Floats  # a slab for each tap
    sums: Floats  # like the weights
    queue: Words

    def rows(self) -> Any:
        for index in loop(self.tap_count):
            yield self.taps[2 * index], Pointer(self.taps[2 * index + 1].value)


class _Job(NamedTuple):
    source: Port
    second_source: Port
    target: Port
    second_target: Port
    other: Port
    inputs: Streams
    outputs: Streams
    line: Code
    images: Count
    channels: Count
    source_height: Count
    source_width: Count
    target_height: Count
    target_width: Count
    taps: Count  # this and the next three are along the height
    stride: Count
    padding: Count
    dilation: Count
    source_column: Count  # where the maps start in a row of the ring
    first_column: Count  # where in that row a line routine starts
    target_column: Count
    ring_row: Count  # floats in one slab of one row
    weights: Floats
    sums: Floats  # one set for each worker
    weights_each: Count  # floats for each slab
    ring: Count  # these are offsets in scratch memory
    out: Count
    other_row: Count
    table: Count
    queue: Count


@Kernel
def _slide(job: _Job, worker: Worker, *, transposed: bool, fill: float) -> None:
    slabs, extent = parts(job.channels, slab_width()), (job.taps - 1) * job.dilation + 1
    ring, out, other = (worker.scratch + offset for offset in (job.ring, job.out, job.other_row))
    table = (worker.scratch + job.table).holding(torch.int64)
    ring_size = slabs * extent * job.ring_row
    # Only the maps' own columns are ever written, so the padding lasts.
    ring.fill(ring_size * choose(job.second_source.is_given(), 2, 1), splat(fill))
    other.fill((job.target_column + job.target_width + LONGEST_TILE) * pitch(), splat(0))
    sums = job.sums + worker.number * slabs * job.weights_each
    first, last = worker.share(job.images * job.target_height)
    fresh = Variable(0)  # the first of all images' rows that the ring hasn't had
    for line in loop(first, last):
        image, row = line // job.target_height, line % job.target_height
        if transposed:
            top = parts(most(row + job.padding - extent + 1, 0), job.stride)
            bottom = (row + job.padding) // job.stride + 1
        else:
            top, bottom = row * job.stride - job.padding, row * job.stride - job.padding + extent
        origin = image * job.source_height
        start, stop = most(origin + most(top, 0), fresh.get()), origin + least(bottom, job.source_height)
        fresh.set(most(fresh.get(), stop))
        queue = prefetch.new_queue(worker.scratch + job.queue)
        ahead = choose(stop > start, job.source_width * (1 if transposed else job.stride), 0)
        job.inputs.want(queue, fresh.get() * job.source_width, ahead)
        job.outputs.want(queue, (line + 1) * job.target_width, job.target_width)
        for slab in loop(slabs):
            own, channel = ring + slab * extent * job.ring_row, slab * slab_width()
            channels = least(slab_width(), job.channels - channel)
            for index in loop(start, stop):
                values = own + (index % extent * job.ring_row + job.source_column * pitch())
                block = Block(index * job.source_width, job.source_width, channel, channels, values, pitch())
                job.source.move(worker.number, block)
                job.second_source.move(worker.number, block._replace(values=values + ring_size))
            count = Variable(0)
            for tap in loop(job.taps):
                index, is_inside = _source_row(job, row, tap, transposed)
                with when(is_inside & (index >= 0) & (index < job.source_height)):
                    values = own + ((origin + index) % extent * job.ring_row + job.first_column * pitch())
                    table[2 * count.get()], table[2 * count.get() + 1] = tap, values.address
                    count.add(1)
            offset = job.target_column * pitch()
            block = Block(line * job.target_width, job.target_width, channel, channels, other + offset, pitch())
            job.other.move(worker.number, block)
            columns, place = job.target_column + job.target_width, slab * job.weights_each
            job.line(
                Line(
                    table,
                    count.get(),
                    ring_size,
                    out,
                    other,
                    columns,
                    channels,
                    job.weights + place,
                    sums + place,
                    queue,
                )
            )
            job.target.move(worker.number, block._replace(values=out + offset))
            job.second_target.move(worker.number, block)


def _source_row(job: _Job, row: Any, tap: Any, transposed: bool) -> tuple[Any, Any]:
    """The row that a tap reads, and whether there is such a whole number."""
    if not transposed:
        return row * job.stride - job.padding + tap * job.dilation, tap >= 0
    reach = row + job.padding - tap * job.dilation
    return reach // job.stride, (reach >= 0) & (reach % job.stride == 0)


class Slide(NamedTuple):
    images: int
    channels: int
    down: Sweep
    across: Sweep
    transposed: bool

    @classmethod
    def of(cls, problem: Problem) -> "Slide":
        return cls(problem.images, problem.inputs, problem.down, problem.across, problem.transposed)

    @property
    def workers(self) -> int:
        pixels = self.down.inputs * self.across.inputs
        return workers_for(self.images * pixels * self.channels, self.images * min(self.down.inputs, self.down.outputs))

    @property
    def columns(self) -> int:
        """That a line routine makes."""
        return self.across.inputs + self.across.padding % self.across.stride if self.transposed else self.across.outputs


def slide(
    phase: Phase,
    ports: Ports,
    shape: Slide,
    line: int,
    sources: list[Maps],
    targets: list[Maps | None],
    other: Maps | None = None,
    weights: Buffer | None = None,
    sums: Buffer | None = None,
    fill: float = 0.0,
) -> None:
    """One or two sources and targets. `weights` and `sums` hold, for each slab, a slab's width for each tap."""
    down, across = shape.down, shape.across
    heights, widths = (down.inputs, down.outputs), (across.inputs, across.outputs)
    if shape.transposed:
        heights, widths = heights[::-1], widths[::-1]
        source_column = (across.extent - 1) // across.stride
        first_column = source_column + across.padding // across.stride
        ring_columns = first_column + parts(shape.columns + LONGEST_TILE, across.stride)
    else:
        source_column, first_column = across.padding, 0
        ring_columns = (shape.columns + LONGEST_TILE) * across.stride + across.extent
    ring_row, scratch = max(ring_columns, source_column + widths[0]) * pitch(), Scratch()
    job = _Job(
        source=ports.port(sources[0]),
        second_source=ports.port(sources[1] if sources[1:] else None),
        target=ports.port(targets[0]),
        second_target=ports.port(targets[1] if targets[1:] else None),
        other=ports.port(other),
        inputs=ports.streams(*sources),
        outputs=ports.streams(*targets, other),
        line=line,
        images=shape.images,
        channels=shape.channels,
        source_height=heights[0],
        source_width=widths[0],
        target_height=heights[1],
        target_width=widths[1],
        taps=down.taps,
        stride=down.stride,
        padding=down.padding,
        dilation=down.dilation,
        source_column=source_column,
        first_column=first_column,
        target_column=shape.columns - widths[1],
        ring_row=ring_row,
        weights=weights,
        sums=sums,
        weights_each=down.taps * across.taps * slab_width(),
        ring=scratch.take(len(sources) * parts(shape.channels, slab_width()) * down.extent * ring_row),
        out=scratch.take((shape.columns + LONGEST_TILE) * pitch()),
        other_row=scratch.take((shape.columns + LONGEST_TILE) * pitch()),
        table=scratch.take(4 * down.taps),
        queue=scratch.take(prefetch.QUEUE_FLOATS),
    )
    phase.launch(_slide(transposed=shape.transposed, fill=fill), job, ports.workers, scratch)


class Columns(NamedTuple):
    """A window along a row, and how many columns a line routine makes at once. All are constants in its code."""

    taps: int
    stride: int
    dilation: int
    tile: int
    transposed: bool

    @classmethod
    def of(cls, shape: Slide, sums_each: int = 1) -> "Columns":
        across = shape.across
        step = across.stride if shape.transposed else 1
        longest = min(8, (current().registers - 2 - min(across.taps, 7)) // sums_each)
        tiles = [tile for tile in (longest, longest - 1) if tile % step == 0] or [max(step, longest // step * step)]
        tile = min(tiles, key=lambda tile: parts(shape.columns, tile) * tile)
        return cls(across.taps, across.stride, across.dilation, tile, shape.transposed)

    def reads(self) -> dict[int, list[tuple[int, int]]]:
        """For each column that a tile reads, in order, the columns that it goes into and by which tap."""
        found: dict[int, list[tuple[int, int]]] = {}
        for column in range(self.tile):
            for tap in range(self.taps):
                if not self.transposed:
                    found.setdefault(column * self.stride + tap * self.dilation, []).append((column, tap))
                elif (column - tap * self.dilation) % self.stride == 0:
                    found.setdefault((column - tap * self.dilation) // self.stride, []).append((column, tap))
        return dict(sorted(found.items()))

    def corner(self, first: Any) -> Any:
        """The offset in a row of the ring for the tile that starts at column `first`."""
        return (first // self.stride if self.transposed else first * self.stride) * pitch()


def can_slide(across: Sweep) -> bool:
    return across.stride <= LONGEST_TILE // 2 and across.taps <= 31
