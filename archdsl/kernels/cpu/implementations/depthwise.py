"""Depthwise convolutions: y[pixel, c] = sum over taps of x[pixel + tap, c] * w[c, tap]."""

from .. import depthwise_block, slabs
from ..depthwise_block import Link
from ..jit import Routine
from ..ports import clear, opened
from ..prefetch import Fetcher
from ..program import Program, floats
from ..registry import Algorithm, Operands, Problem, implementation
from ..scalars import Variable, loop, parts
from ..sliding import Columns, Line, Slide, can_slide, pitch, slab_width, slide
from ..target import current
from ..vectors import splat

CHAINS = 8  # independent sums that keep the multipliers busy


def _convolve(line: Line, fetcher: Fetcher, columns: Columns, lines: int) -> None:
    for first in loop(0, line.columns, columns.tile):
        for c in loop(0, line.channels, current().lanes):
            sums = [Variable(splat(0)) for _ in range(columns.tile)]
            for tap_row, row in line.rows():
                fetcher.fetch(lines)
                corner, own = (
                    row + (columns.corner(first) + c),
                    line.weights + (tap_row * columns.taps * slab_width() + c),
                )
                weights = [own.load(tap * slab_width()) for tap in range(columns.taps)]
                for source, uses in columns.reads().items():
                    value = corner.load(source * pitch())
                    for column, tap in uses:
                        sums[column].add(value * weights[tap])
            for column, total in enumerate(sums):
                (line.out + (first * pitch() + c)).store(column * pitch(), total.get())


def _correlate(line: Line, fetcher: Fetcher, columns: Columns, lines: int) -> None:
    sets = max(1, min(parts(CHAINS, columns.taps), (current().registers - columns.tile - 2) // columns.taps))
    for tap_row, row in line.rows():
        for c in loop(0, line.channels, current().lanes):
            sums = [[Variable(splat(0)) for _ in range(sets)] for _ in range(columns.taps)]
            for first in loop(0, line.columns, columns.tile):
                fetcher.fetch(lines)
                corner, other = row + (columns.corner(first) + c), line.other + (first * pitch() + c)
                for source, uses in columns.reads().items():
                    value = corner.load(source * pitch())
                    for column, tap in uses:
                        sums[tap][source % sets].add(value * other.load(column * pitch()))
            for tap, (total, *others) in enumerate(sums):
                place = (tap_row * columns.taps + tap) * slab_width() + c
                line.sums.accumulate(place, sum((other.get() for other in others), total.get()))


@Routine
def _line(line: Line, *, columns: Columns, has_target: bool, has_other: bool) -> None:
    fetcher = Fetcher(line.queue)
    # About as many lines at each step as the next row needs in all.
    lines = parts(columns.tile * (1 + columns.stride**2) * current().lanes, 16 * columns.taps)
    if has_target:
        _convolve(line, fetcher, columns, lines)
    if has_other:
        _correlate(line, fetcher, columns, lines)
    fetcher.close()


def convolve(program: Program, problem: Problem, operands: Operands) -> None:
    if depthwise_block.applies(Link(problem, operands)):
        depthwise_block.launch(program, None, Link(problem, operands), None)
        return
    phase, shape = program.phase, Slide.of(problem)
    weights = slabs.packed(program, problem, operands.weights, shape.workers) if operands.target else None
    sums = floats(shape.workers * slabs.size_of(problem)) if operands.other else None
    if sums:
        clear(phase, sums, shape.workers)
    line = _line(columns=Columns.of(shape), has_target=problem.has_target, has_other=problem.has_other)
    with opened(phase, operands.target, shape.workers) as ports:
        slide(phase, ports, shape, line, [operands.source], [operands.target], operands.other, weights, sums)
    if sums and operands.gradient:
        slabs.unpack(phase, problem, sums, operands.gradient, shape.workers)


@implementation
def depthwise(problem: Problem) -> dict[str, Algorithm]:
    return {"depthwise": convolve} if problem.is_depthwise and can_slide(problem.across) else {}
