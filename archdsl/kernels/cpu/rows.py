"""Kernels that work along each row of channels: layer norms, and a row's sum or maximum.

    y = (x - mean(x)) * r, with r = 1 / sqrt(mean((x - mean(x))^2) + eps)
    dx = (dy - mean(dy) - y * mean(dy * y)) * r

An RMS norm leaves out mean(x) and mean(dy).
"""

from collections.abc import Iterator
from math import inf
from typing import Any, NamedTuple

from .formulas import Block
from .jit import Count, Floats, Kernel, Real, Worker, float_bits
from .ports import Maps, Port, opened, pitch_for
from .program import Buffer, Phase, Scratch, workers_for
from .scalars import Variable, blocks, loop
from .target import current
from .vectors import Pointer, at_least, each_vector, only, splat, sum_over


class _Job(NamedTuple):
    source: Port
    other: Port
    sink: Port
    for_each_row: Floats
    rows: Count
    channels: Count
    rows_at_once: Count
    pitch: Count
    other_at: Count
    eps: Real


def _rows(job: _Job, worker: Worker) -> Iterator[tuple[Any, Pointer]]:
    """Each row's number and its values, which the loop's body may replace for the sink."""
    for first, count in blocks(*worker.share(job.rows), job.rows_at_once):
        block = Block(first, count, 0, job.channels, worker.scratch, job.pitch)
        job.source.move(worker.number, block)
        job.other.move(worker.number, block._replace(values=worker.scratch + job.other_at))
        for row in loop(count):
            yield first + row, worker.scratch + row * job.pitch
        job.sink.move(worker.number, block)


@Kernel
def _normalize(job: _Job, worker: Worker, *, centres: bool) -> None:
    share = 1 / splat(job.channels)
    for row, x in _rows(job, worker):
        mean = sum_over(job.channels, x.load) * share if centres else splat(0)
        variance = sum_over(job.channels, lambda c: (x.load(c) - mean) * (x.load(c) - mean)) * share
        job.for_each_row[row] = factor = 1 / (variance + job.eps).sqrt()
        for c in loop(0, job.channels, current().lanes):
            x.store(c, (x.load(c) - mean) * factor)


@Kernel
def _normalize_backward(job: _Job, worker: Worker, *, centres: bool) -> None:
    share = 1 / splat(job.channels)
    for row, dy in _rows(job, worker):
        y, factor = dy + job.other_at, job.for_each_row[row]
        mean = sum_over(job.channels, dy.load) * share if centres else splat(0)
        along = sum_over(job.channels, lambda c: dy.load(c) * y.load(c)) * share
        for c in loop(0, job.channels, current().lanes):
            dy.store(c, (dy.load(c) - mean - y.load(c) * along) * factor)


def largest_of(count: Any, x: Pointer) -> Any:
    best = Variable(splat(-inf))
    each_vector(count, lambda c, mask: best.set(at_least(best.get(), only(mask, x.load(c), -inf))))
    return best.get().largest()


@Kernel
def _reduce(job: _Job, worker: Worker, *, is_max: bool) -> None:
    for row, x in _rows(job, worker):
        job.for_each_row[row] = largest_of(job.channels, x) if is_max else sum_over(job.channels, x.load)


def _launch(
    phase: Phase, kernel: int, source: Maps, other: Maps | None, sink: Maps | None, each: Buffer, eps: float
) -> None:
    rows, channels = source[0].extent.rows, sum(formula.extent.channels for formula in source)
    workers, scratch, rows_at_once = workers_for(rows * channels, rows), Scratch(), max(8, 2048 // channels // 8 * 8)
    _, other_at = (scratch.take(rows_at_once * pitch_for(channels)) for _ in range(2))
    with opened(phase, sink, workers) as ports:
        job = _Job(
            source=ports.port(source),
            other=ports.port(other),
            sink=ports.port(sink),
            for_each_row=each,
            rows=rows,
            channels=channels,
            rows_at_once=rows_at_once,
            pitch=pitch_for(channels),
            other_at=other_at,
            eps=float_bits(eps),
        )
        phase.launch(kernel, job, workers, scratch)


def normalize(phase: Phase, x: Maps, y: Maps, factors: Buffer, eps: float, centres: bool) -> None:
    _launch(phase, _normalize(centres=centres), x, None, y, factors, eps)


def normalize_backward(phase: Phase, dy: Maps, y: Maps, dx: Maps, factors: Buffer, centres: bool) -> None:
    _launch(phase, _normalize_backward(centres=centres), dy, y, dx, factors, 0)


def reduce(phase: Phase, x: Maps, out: Buffer, is_max: bool) -> None:
    _launch(phase, _reduce(is_max=is_max), x, None, None, out, 0)
