"""Any convolution as it is defined: y[pixel, n] = sum over taps and k of x[pixel + tap, k] * w[n, k, tap].

Its transpose is a convolution too, once for each remainder of the position by the stride, with the taps that reach it.
"""

from functools import partial
from itertools import pairwise, product
from math import gcd
from typing import NamedTuple

import torch

from .. import tiles
from ..blocking import Blocking, Geometry, evened, geometry_of, layout_of, multiply
from ..jit import Code, Count, Kernel, Worker
from ..ports import Port, clear, opened
from ..program import Program, Scratch, workers_for
from ..registry import Algorithm, Operands, Problem, Sweep, implementation
from ..scalars import blocks, parts
from ..target import current, in_vectors
from ..tiles import Axis, Band, Planes, Tiling
from ..vectors import splat

DEPTH = 160  # of one product: its part of the weights then fills most of the first-level cache
FEW_WEIGHTS = 80_000  # so few stay in the second-level cache, with their gradient
BLOCK_FLOATS = 48_000


class _Part(NamedTuple):
    """Along one axis: where a product reads and writes, and which taps it uses."""

    source: Axis
    target: Axis
    first_tap: int
    tap_step: int


def _forward(sweep: Sweep) -> list[_Part]:
    source = Axis(sweep.outputs, sweep.inputs, -sweep.padding, sweep.stride, sweep.taps, sweep.dilation)
    return [_Part(source, Axis(sweep.outputs, sweep.outputs, 0, 1), 0, 1)]


def _transposed(sweep: Sweep) -> list[_Part]:
    found, common = [], gcd(sweep.stride, sweep.dilation)
    for first in range(min(sweep.stride, sweep.inputs)):
        count, reach = parts(sweep.inputs - first, sweep.stride), first + sweep.padding
        taps = [tap for tap in range(sweep.taps) if (reach - tap * sweep.dilation) % sweep.stride == 0]
        last = max(taps, default=0)
        source = Axis(
            count,
            sweep.outputs,
            (reach - last * sweep.dilation) // sweep.stride,
            1,
            len(taps),
            sweep.dilation // common,
        )
        found.append(_Part(source, Axis(count, sweep.inputs, first, sweep.stride), last, -(sweep.stride // common)))
    return found


class _Zeros(NamedTuple):
    sink: Port
    mover: Code
    tiling: Tiling
    tiles: Count
    channels: Count


@Kernel
def _write_zeros(job: _Zeros, worker: Worker) -> None:
    """For positions that no tap reaches. Every row of the block is the same row of zeros."""
    worker.scratch.fill(job.channels + current().lanes, splat(0))
    for first, count in blocks(*worker.share(job.tiles), job.tiles):
        planes = Planes(first, count, 0, job.channels, worker.scratch, 0, 0)
        job.mover(job.sink, worker.number, job.tiling, planes, Band(0, 0, 0))


def convolve(by_tiles: bool, program: Program, problem: Problem, operands: Operands) -> None:
    if problem.is_per_pixel:
        rows = problem.extents[0].rows  # all are one long row
        problem = problem._replace(images=1, down=Sweep(1, 1), across=Sweep(rows, rows))
    split, layout = _transposed if problem.transposed else _forward, layout_of(problem)
    both = list(product(split(problem.down), split(problem.across)))
    live = [(down, across) for down, across in both if down.source.taps and across.source.taps]
    adds = len(live) != 1 or live[0][0].source.taps * live[0][1].source.taps < problem.taps
    if adds and operands.gradient:
        clear(program.phase, operands.gradient)
    with opened(program.phase, operands.target, workers_for(problem.macs // 16)) as ports:
        for down, across in both:
            source, target = Tiling(down.source, across.source), Tiling(down.target, across.target)
            used = layout._replace(
                first_tap=down.first_tap * problem.across.taps + across.first_tap,
                rows=down.source.taps,
                row_step=down.tap_step * problem.across.taps,
                columns=across.source.taps,
                column_step=across.tap_step,
            )
            geometry = geometry_of(problem, source, target, used)
            if (down, across) in live:
                multiply(program, ports, geometry, _blocking(geometry, by_tiles, problem), operands, adds)
            elif operands.target:
                scratch = Scratch()
                scratch.take(geometry.targets + current().lanes)
                job = _Zeros(
                    ports.port(operands.target),
                    tiles.move_pixels(),
                    target,
                    geometry.tiles,
                    geometry.targets,
                )
                program.phase.launch(_write_zeros(), job, ports.workers, scratch)


def _fairest_panel(targets: int) -> int:
    """The width that leaves the busiest worker the least to do. Four vectors run fastest, so they count for less."""
    threads, lanes = torch.get_num_threads(), current().lanes

    def load(vectors: int) -> float:
        panel = evened(targets, vectors * lanes, lanes)
        count = parts(targets, panel)
        edges = [min(targets, count * worker // threads * panel) for worker in range(threads + 1)]
        return max(stop - start for start, stop in pairwise(edges)) * (0.96 if vectors == 4 else 1)

    return lanes * min((4, 3, 6, 5), key=load)


def _blocking(geometry: Geometry, by_tiles: bool, problem: Problem) -> Blocking:
    bf16, lanes = problem.bf16 and current().bf16_dot, current().lanes
    taps = geometry.layout.rows * geometry.layout.columns
    chunk = max(lanes, DEPTH * (2 if bf16 else 1) // taps // lanes * lanes)
    if not by_tiles:
        return Blocking(None, False, 1024, chunk, _fairest_panel(geometry.targets), bf16)
    widest = 6 * lanes if min(chunk, geometry.sources) * taps <= 96 else 4 * lanes
    panel = widest if in_vectors(geometry.targets) <= widest else 4 * lanes
    row = geometry.sources * taps + geometry.targets
    fewest = 96 if geometry.sources * geometry.targets * taps > FEW_WEIGHTS // 4 else 48
    return Blocking(None, True, min(240, max(fewest, BLOCK_FLOATS // row // 24 * 24)), chunk, panel, bf16)


@implementation
def direct(problem: Problem) -> dict[str, Algorithm]:
    if problem.groups > 1 and min(problem.inputs, problem.outputs) // problem.groups < 8:
        return {}
    rows = problem.images * problem.down.outputs * problem.across.outputs
    weights, threads = problem.macs // rows, torch.get_num_threads()
    found: dict[str, Algorithm] = {}
    if weights > FEW_WEIGHTS and rows <= 4096 * threads:
        found["direct, by channels"] = partial(convolve, False)
    if weights <= FEW_WEIGHTS or rows > 96 * threads:
        found["direct, by tiles"] = partial(convolve, True)
    return found
