"""How a kernel reads and writes maps: only through formulas, a block at a time.

So a kernel works on whole vectors of floats in its own scratch memory. Types, masks, norms, activations, residuals,
statistics and concatenations are all the business of its ports.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from math import prod
from typing import Any, NamedTuple

import torch

from . import formulas, prefetch
from .formulas import RESULT, Block, Output, Term, View, load, sums_extent
from .jit import Code, Count, Doubles, Floats, Kernel, Routine, Words, Worker, read, size_of
from .program import Buffer, Extent, Phase, Scratch, Within, workers_for
from .scalars import Variable, blocks, choose, least, loop, most, when
from .target import current, in_vectors
from .vectors import Pointer, at_least, each_vector, splat

IN_CACHE = 2**22  # bytes; maps so small are still there from the kernel before, and need no prefetching
# With fewer results, a kernel gains too little to be compiled anew for their formula.
WORTH_INLINING = 4096


class Formula(NamedTuple):
    extent: Extent
    outputs: list[Output]


# A concatenation that is never made: each piece has its own formula.
Maps = list[Formula]


def reading(extent: Extent, term: Term) -> Formula:
    return Formula(extent, [Output("block", term)])


def plain_source(buffer: Buffer) -> Maps:
    return [reading(buffer.extent, load(buffer))]


def plain_sink(buffer: Buffer) -> Maps:
    return [Formula(buffer.extent, [Output("store", RESULT, View(buffer))])]


def in_memory(source: Maps) -> View | None:
    """Where a source lies, if its formula does no more than load it."""
    (extent, outputs), *others = source
    term = outputs[0].term
    is_plain = not others and term.op == "load" and not term.detail.is_scalar
    return term.detail if is_plain and term.detail.buffer.extent[:2] == extent[:2] else None


def can_inline(sink: Maps | None) -> bool:
    return sink is not None and len(sink) == 1 and prod(sink[0].extent) >= WORTH_INLINING


class _Piece(NamedTuple):
    formula: Code
    parameters: Words
    start: Count
    stop: Count


class _Stream(NamedTuple):
    """Memory that a formula touches for each row. Sizes are in bytes."""

    address: Count
    pitch: Count
    element: Count
    start: Count
    stop: Count


class Port(NamedTuple):
    """In a kernel, `port.move(worker, block)` fills the block from a source, or empties it into a sink."""

    pieces: Words = None
    length: Count = 0

    def move(self, worker: Any, block: Block) -> None:
        for index in loop(self.length):
            piece = read(_Piece, self.pieces + index * size_of(_Piece))
            start, stop = (
                most(piece.start, block.first_channel),
                least(piece.stop, block.first_channel + block.channels),
            )
            with when(start < stop):
                values = block.values + (start - block.first_channel)
                own = block._replace(first_channel=start - piece.start, channels=stop - start, values=values)
                piece.formula(piece.parameters, worker, own)

    def is_given(self) -> Any:
        return self.length > 0


class Streams(NamedTuple):
    """The memory behind some ports, to prefetch."""

    streams: Words
    length: Count
    queuer: Code

    def want(self, queue: Pointer, first_row: Any, rows: Any, first_channel: Any = 0, channels: Any = 2**40) -> None:
        self.queuer(self, queue, first_row, rows, first_channel, channels)


@Routine
def _want(own: Streams, queue: Words, first_row: Count, rows: Count, first_channel: Count, channels: Count) -> None:
    for index in loop(own.length):
        stream = read(_Stream, own.streams + index * size_of(_Stream))
        start, stop = most(stream.start, first_channel), least(stream.stop, first_channel + channels)
        with when((start < stop) & (rows > 0)):
            address = stream.address + first_row * stream.pitch + (start - stream.start) * stream.element
            length = (stop - start) * stream.element
            is_whole = length == stream.pitch
            prefetch.want(
                queue, address, choose(is_whole, rows * length, length), choose(is_whole, 1, rows), stream.pitch
            )


class Ports:
    """The ports of one stage. Use `opened`, which also starts and finishes their sums."""

    def __init__(self, sink: Maps, workers: int) -> None:
        self.workers, self.each = workers, 0
        self.sums: dict[Buffer, tuple[Output, Extent, int]] = {}
        for extent, outputs in sink:
            for output in outputs:
                if output.view and output.kind != "store":
                    self.sums[output.view.buffer] = output, extent, self.each
                    self.each += (
                        sums_extent(output, extent.channels).rows * sums_extent(output, extent.channels).channels
                    )
        self.each += -self.each % 8  # no two workers share a line of the cache
        self.partial = Buffer(Extent(1, workers, self.each), torch.float64)
        self._compiled: dict[int, list[tuple[formulas.Compiled, int, int]]] = {}

    def _pieces(self, maps: Maps) -> list[tuple[formulas.Compiled, int, int]]:
        if id(maps) not in self._compiled:
            pieces, start = [], 0
            for extent, outputs in maps:
                summed = [output.view.buffer for output in outputs if output.view and output.kind != "store"]
                sums = [(Within(self.partial, self.sums[buffer][2]), self.each) for buffer in summed]
                if outputs:
                    pieces.append((formulas.compiled(extent, outputs, sums), start, start + extent.channels))
                start += extent.channels
            self._compiled[id(maps)] = pieces
        return self._compiled[id(maps)]

    def port(self, maps: Maps | None) -> Port:
        pieces = self._pieces(maps) if maps else []
        return Port([_Piece(own.code, own.parameters, start, stop) for own, start, stop in pieces], len(pieces))

    def inlined(self, sink: Maps) -> formulas.Compiled:
        """The formula of a sink that has only one, to compile into a kernel."""
        return self._pieces(sink)[0][0]

    def streams(self, *several: Maps | None) -> Streams:
        found = {
            (view, start, stop): None
            for maps in filter(None, several)
            for own, start, stop in self._pieces(maps)
            for view in own.streams
        }
        streams = []
        for (buffer, first, _), start, stop in found:
            element = buffer.dtype.itemsize
            streams.append(_Stream(Within(buffer, first), element * buffer.extent.channels, element, start, stop))
        size = sum(view.buffer.size for view, _, _ in found)
        return Streams(streams, len(streams) if size > IN_CACHE else 0, _want())


@contextmanager
def opened(phase: Phase, sink: Maps | None, workers: int) -> Iterator[Ports]:
    """The launches inside may use up to `workers` workers, and must move each value to `sink` once."""
    ports = Ports(sink or [], workers)
    if ports.sums:
        clear(phase, ports.partial, workers)
    yield ports
    for buffer, (output, extent, offset) in ports.sums.items():
        _, lines, pitch = sums_extent(output, extent.channels)
        job = _Totals(
            Within(ports.partial, offset), workers, ports.each, lines, pitch, extent.channels, extent.rows, buffer
        )
        if output.kind == "moments":
            phase.launch(_finish_moments(), job, 1)
        else:
            phase.launch(_finish_sums(), job, workers_for(lines * pitch, lines))


class _Totals(NamedTuple):
    partial: Doubles
    parts: Count
    part_step: Count
    lines: Count
    pitch: Count
    channels: Count
    rows: Count
    out: Floats

    def total(self, line: Any, offset: Any) -> Any:
        total = Variable(splat(0).wide())
        for part in loop(self.parts):
            total.add(self.partial.load(part * self.part_step + line * self.pitch + offset))
        return total.get()


@Kernel
def _finish_sums(job: _Totals, worker: Worker) -> None:
    for line in loop(*worker.share(job.lines)):
        out = job.out + line * job.channels
        each_vector(job.channels, lambda c, mask: out.store(c, job.total(line, c).narrow(), mask))


@Kernel
def _finish_moments(job: _Totals, worker: Worker) -> None:
    """The means, and after them the variances."""

    def finish(c: Any, mask: Any) -> None:
        # Counted in two parts, as a float32 holds only 24 bits of a count.
        rows = splat(job.rows // 4096).wide() * 4096 + splat(job.rows % 4096).wide()
        mean = job.total(0, c) / rows
        job.out.store(c, mean.narrow(), mask)
        job.out.store(job.channels + c, at_least(job.total(1, c) / rows - mean * mean, 0).narrow(), mask)

    each_vector(job.channels, finish)


class _Span(NamedTuple):
    values: Floats
    length: Count


@Kernel
def _clear(job: _Span, worker: Worker) -> None:
    first, last = worker.share(job.length)
    each_vector(last - first, lambda offset, mask: job.values.store(first + offset, splat(0), mask))


def clear(phase: Phase, buffer: Buffer, workers: int | None = None) -> None:
    phase.launch(_clear(), _Span(buffer, buffer.size // 4), workers or workers_for(buffer.size // 4))


class _Pass(NamedTuple):
    source: Port
    sink: Port
    rows: Count
    channels: Count
    rows_at_once: Count
    pitch: Count


@Kernel
def _pass(job: _Pass, worker: Worker) -> None:
    for first, rows in blocks(*worker.share(job.rows), job.rows_at_once):
        block = Block(first, rows, 0, job.channels, worker.scratch, job.pitch)
        job.source.move(worker.number, block)
        job.sink.move(worker.number, block)


def pitch_for(channels: int) -> int:
    """Between a block's rows. A piece that starts in the middle of a vector may write a whole one past its end.

    An odd number of lines also spreads a column over all the sets of the cache.
    """
    return (in_vectors(channels + current().lanes - 1) + 15) // 16 * 16 | 16


def run_pass(phase: Phase, source: Maps | None, sink: Maps) -> None:
    """A pass with no kernel in the middle. Without a source, the sink's formulas have no result to use."""
    rows, channels = sink[0].extent.rows, sum(extent.channels for extent, _ in sink)
    workers, scratch = workers_for(rows * channels, rows), Scratch()
    rows_at_once = max(8, 4096 // channels // 8 * 8) if source else rows
    scratch.take(rows_at_once * pitch_for(channels) if source else 0)
    with opened(phase, sink, workers) as ports:
        job = _Pass(ports.port(source), ports.port(sink), rows, channels, rows_at_once, pitch_for(channels))
        phase.launch(_pass(), job, workers, scratch)
