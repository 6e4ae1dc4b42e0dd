"""The forward pass of a depthwise convolution, with the 1x1 convolutions before and after it, a row at a time.

    y = projection(depthwise(expansion(x)))

The wide maps between them would not fit in the cache, so each worker keeps only the rows that a window covers. Either
neighbour may be missing. Maps are read where they lie, and formulas are applied in registers.
"""

from functools import partial
from itertools import groupby
from typing import NamedTuple

import torch

from . import blocking, prefetch, slabs
from .blocking import Blocking, as_factor
from .formulas import NEVER, Evaluation, Form, Output, View, compiled
from .jit import Code, Count, Floats, Kernel, Words, Worker
from .matmul import Product, can_finish, finishing_matmul
from .ports import Formula, Maps, Ports, Streams, can_inline, in_memory, opened
from .prefetch import Fetcher
from .program import Buffer, Extent, Program, Scratch, Within
from .registry import Operands, Problem, Sweep
from .scalars import Condition, Int, Variable, choose, least, loop, most, parts, when
from .sliding import Columns, Slide, can_slide, slab_width
from .target import current
from .vectors import LINE, Pointer, each_vector, splat

# A neighbour joins if the maps between would leave the second-level cache, and if a row repays reading its weights.
LEAST_BYTES, LEAST_WIDTH, MOST_WEIGHTS = 2**19, 24, 24_000


class Link(NamedTuple):
    problem: Problem
    operands: Operands


class _Run(NamedTuple):
    """Tiles side by side that share their code."""

    columns: int  # that each makes
    first: int  # the first and the last of the columns that it reads inside the maps, from its own corner
    last: int


class _Neighbour(NamedTuple):
    """A 1x1 convolution as one product for each row of the maps."""

    finish: Code = 0  # null if there is none
    formula: Words = None
    source: Floats = None
    pitch: Count = 0  # this and the depth count pairs in bf16
    depth: Count = 0
    weights: Floats = None
    weights_pitch: Count = 0
    channels: Count = 0

    def __call__(self, queue: Pointer, source_line: Int, target_line: Int, width: Int) -> None:
        rows = self.source + source_line * width * self.pitch
        product = Product(
            a=rows,
            a_row=self.pitch,
            a_step=1,
            b=self.weights,
            b_step=self.weights_pitch,
            c=rows,  # neither read nor written
            c_row=0,
            rows=width,
            columns=self.channels,
            depth=self.depth,
            adds=0,
            queue=queue,
            upcoming=self.weights,
        )
        self.finish(product, self.formula, target_line * width, 0)


class _Axis(NamedTuple):
    inputs: Count
    outputs: Count
    taps: Count
    stride: Count
    padding: Count
    dilation: Count


class _Job(NamedTuple):
    expansion: _Neighbour
    projection: _Neighbour
    source: Count  # an address
    pitch: Count
    formula: Words
    weights: Floats
    inputs: Streams
    outputs: Streams
    images: Count
    channels: Count
    down: _Axis
    across: _Axis
    run_lengths: Words
    table: Count  # an offset in scratch memory, after the queue


@Kernel
def _convolve(
    job: _Job, worker: Worker, *, columns: Columns, runs: tuple[_Run, ...], dtype: torch.dtype, form: Form
) -> None:
    source, formula = Pointer(job.source.value, dtype), Evaluation(form, job.formula, worker.number)
    down, across, table = job.down, job.across, (worker.scratch + job.table).holding(torch.int64)
    extent = (down.taps - 1) * down.dilation + 1
    expands, projects = job.expansion.finish != 0, job.projection.finish != 0
    lines = parts(columns.tile * (1 + columns.stride**2) * current().lanes * dtype.itemsize, LINE * columns.taps)
    fresh = Variable(0)  # the first of all images' rows that has not been expanded

    def place_of(line: Int) -> Int:
        return choose(expands, worker.number * extent + line % extent, line)

    for line in loop(*worker.share(job.images * down.outputs)):
        image, top = line // down.outputs, line % down.outputs * down.stride - down.padding
        origin, queue = image * down.inputs, prefetch.new_queue(worker.scratch)
        job.inputs.want(queue, (origin + top + extent) * across.inputs, down.stride * across.inputs)
        job.outputs.want(queue, (line + 1) * across.outputs, across.outputs)
        with when(expands):
            stop = origin + least(top + extent, down.inputs)
            for needed in loop(most(origin + most(top, 0), fresh.get()), stop):
                job.expansion(queue, needed, place_of(needed), across.inputs)
            fresh.set(most(fresh.get(), stop))
        first_tap = parts(most(0 - top, 0), down.dilation)
        last_tap = least(down.taps, parts(most(down.inputs - top, 0), down.dilation))
        for tap in loop(first_tap, last_tap):
            table[tap] = (place_of(origin + top + tap * down.dilation) * across.inputs - across.padding) * job.pitch
        fetcher, first, target_line = Fetcher(queue), Variable(0), choose(projects, worker.number, line)

        def tile(run: _Run, c: Int, mask: Condition | None) -> None:
            sums = [Variable(splat(0)) for _ in range(run.columns)]
            slab = job.weights + (c // slab_width() * down.taps * columns.taps * slab_width() + c % slab_width())
            for tap_row in loop(first_tap, last_tap):
                fetcher.fetch(lines)
                corner = source + (table[tap_row] + first.get() * columns.stride * job.pitch + c)
                weights = [slab.load((tap_row * columns.taps + tap) * slab_width()) for tap in range(columns.taps)]
                for read, uses in columns._replace(tile=run.columns).reads().items():
                    if run.first <= read <= run.last:
                        value = corner.load(read * job.pitch, mask)
                        for column, tap in uses:
                            sums[column].add(value * weights[tap])
            with formula.column(c, mask, image) as evaluate:
                for column, total in enumerate(sums):
                    evaluate(target_line * across.outputs + first.get() + column, total.get())

        for index, run in enumerate(runs):
            for _ in loop(job.run_lengths[index]):
                each_vector(job.channels, partial(tile, run))
                first.add(run.columns)
        fetcher.close()
        with when(projects):
            job.projection(queue, target_line, line, across.outputs)


def _runs(columns: Columns, across: Sweep) -> list[tuple[_Run, int]]:
    """A row of tiles, as runs with their lengths. Only those at the edges differ, by the padding that they skip."""
    tiles = []
    for first in range(0, across.outputs, columns.tile):
        count, corner = min(columns.tile, across.outputs - first), first * across.stride - across.padding
        reach = (count - 1) * across.stride + across.extent
        tiles.append(_Run(count, max(0, -corner), min(reach, across.inputs - corner) - 1))
    return [(run, len(list(same))) for run, same in groupby(tiles)]


def _is_bf16(link: Link) -> bool:
    return link.problem.bf16 and current().bf16_dot


def _is_forward(link: Link) -> bool:
    problem, operands = link
    return not (problem.transposed or operands.other) and can_inline(operands.target)


def applies(link: Link) -> bool:
    """Whether it can be the convolution in the middle."""
    is_known = link.problem.is_depthwise and can_slide(link.problem.across)
    return is_known and _is_forward(link) and in_memory(link.operands.source) is not None


def _form_of(link: Link) -> Form | None:
    """Of its target's formula, if that only stores."""
    assert link.operands.target
    extent, outputs = link.operands.target[0]
    return compiled(extent, outputs, []).form if all(output.kind == "store" for output in outputs) else None


def _is_neighbour(link: Link, width: int) -> bool:
    problem = link.problem
    is_small = problem.inputs * problem.outputs <= MOST_WEIGHTS and width >= LEAST_WIDTH
    if not (problem.is_per_pixel and problem.groups == 1 and is_small and _is_forward(link)):
        return False
    form = _form_of(link)
    return bool(form and can_finish(form) and as_factor(link.operands.source, _is_bf16(link)))


def passed_on(first: Link, second: Link) -> Buffer | None:
    """The maps between a depthwise convolution and a neighbour, if they need not be made whole for these two."""
    is_pair = (applies(second) and _is_neighbour(first, second.problem.across.inputs)) or (
        applies(first) and _is_neighbour(second, first.problem.across.outputs)
    )
    if not (is_pair and first.operands.target and (form := _form_of(first))):
        return None
    (_, (output, *others)), view = first.operands.target[0], in_memory(second.operands.source)
    # The rows get other numbers, which only a formula that reads no maps of its own can bear.
    reads_maps = any(op == "load" and detail[0] != NEVER for op, _, detail in form.steps)
    is_whole = view and view == output.view and view.buffer.extent.channels == second.problem.inputs
    return view.buffer if view and is_whole and not (others or reads_maps) and view.buffer.size > LEAST_BYTES else None


def _few_rows(target: Maps | None, rows: int) -> tuple[Maps, View]:
    """The same sink, into a buffer of only so many rows."""
    assert target
    (extent, ((_, term, view),)), *_ = target
    assert view
    own = View(Buffer(Extent(1, rows, extent.channels), view.buffer.dtype))
    return [Formula(own.buffer.extent, [Output("store", term, own)])], own


def _neighbour(program: Program, ports: Ports, link: Link, source: View | None, target: Maps) -> _Neighbour:
    problem, bf16, ending = link.problem, _is_bf16(link), ports.inlined(target)
    assert source
    cut = blocking.cut_of(blocking.layout_of(problem), problem.inputs, problem.outputs, 1, Blocking.whole(bf16))
    pairs = 2 if bf16 else 1
    return _Neighbour(
        finish=finishing_matmul(bf16=bf16, form=ending.form),
        formula=ending.parameters,
        source=Within(source.buffer, source.start),
        pitch=source.buffer.extent.channels // pairs,
        depth=problem.inputs // pairs,
        weights=blocking.packed(program, cut, None, bf16, link.operands.weights),
        weights_pitch=cut.pitch,
        channels=problem.outputs,
    )


def launch(program: Program, expansion: Link | None, depthwise: Link, projection: Link | None) -> None:
    """The depthwise convolution `applies`, and its maps are `passed_on` to and from the neighbours that are given."""
    (problem, operands), shape = depthwise, Slide.of(depthwise.problem)
    columns, workers, scratch = Columns.of(shape), shape.workers, Scratch()
    runs, run_lengths = zip(*_runs(columns, problem.across), strict=True)
    target, last_target = operands.target, (projection or depthwise).operands.target
    assert target
    assert last_target
    with opened(program.phase, last_target, workers) as ports:
        source, before, after = in_memory(operands.source), _Neighbour(), _Neighbour()
        if expansion:
            ring, source = _few_rows(expansion.operands.target, workers * problem.down.extent * problem.across.inputs)
            before = _neighbour(program, ports, expansion, in_memory(expansion.operands.source), ring)
        if projection:
            target, rows = _few_rows(target, workers * problem.across.outputs)
            after = _neighbour(program, ports, projection, rows, last_target)
        assert source
        ending = ports.inlined(target)
        scratch.take(prefetch.QUEUE_FLOATS)
        job = _Job(
            expansion=before,
            projection=after,
            source=Within(source.buffer, source.start),
            pitch=source.buffer.extent.channels,
            formula=ending.parameters,
            weights=slabs.packed(program, problem, operands.weights, workers),
            inputs=ports.streams((expansion or depthwise).operands.source),
            outputs=ports.streams(last_target),
            images=problem.images,
            channels=problem.inputs,
            down=_Axis(*problem.down),
            across=_Axis(*problem.across),
            run_lengths=list(run_lengths),
            table=scratch.take(2 * problem.down.taps),
        )
        kernel = _convolve(columns=columns, runs=runs, dtype=source.buffer.dtype, form=ending.form)
        program.phase.launch(kernel, job, workers, scratch)
