"""Convolutions and linear layers as blocked matrix products.

    target[tile, n] = sum over k of U[tile, k] * V[k, n]      U: the source's windows, V: the weights
    dV[k, n] = sum over tiles of U[tile, k] * other[tile, n]

Forward, the source is the input. Backward it is the output's gradient and `other` is the input, so one U serves both
gradients. Winograd's schemes do the same for each of their points.

Workers share the tiles or the target channels. By tiles, the weights are packed once and the maps stream through the
cache. By channels, U is made once and the weights stream through, which suits layers with more weights than pixels.
Where the source's own rows would be U, they are read where they lie.
"""

from typing import Any, NamedTuple

from . import prefetch
from .jit import Code, Count, Floats, Kernel, Words, Worker
from .matmul import Product, pair_columns, pair_rows
from .ports import Port, Streams
from .scalars import Int, blocks, choose, either, least, loop, parts, when
from .target import current
from .tiles import Band, Planes, Tiling
from .vectors import LINE, Pointer, either_pointer
from .weights import Layout, Transfer

STAGED_AT_ONCE = 24  # tiles
SUMMED_AT_ONCE = 144  # tiles, so that their rows of `other` stay in the first-level cache


class Side(NamedTuple):
    port: Port
    mover: Code
    tiling: Tiling
    band_pitch: Count
    band_tiles: Count


class Cut(NamedTuple):
    """The blocks of the weights, and the matrices that stand for one."""

    layout: Layout
    sources: Count
    targets: Count
    chunk: Count
    panel: Count
    chunk_step: Count  # among the weights
    panel_step: Count
    is_grouped: Count
    planes: Count
    taps: Count  # in a row of U
    pitch: Count
    plane: Count
    packed_plane: Count

    @property
    def panels(self) -> Any:
        return parts(self.targets, self.panel)

    @property
    def chunks(self) -> Any:
        """For each panel."""
        return choose(self.is_grouped != 0, 1, parts(self.sources, self.chunk))

    def transfer(self, values: Pointer, panel: Int, index: Int, turned: Pointer, matrices: Pointer) -> Transfer:
        """For the `index`th chunk of a panel."""
        corner = values + (panel * self.panel_step + index * self.chunk_step)
        sources, targets = (
            least(self.chunk, self.sources - index * self.chunk),
            least(self.panel, self.targets - panel * self.panel),
        )
        return Transfer(corner, sources, targets, turned, matrices, self.plane, self.pitch)


class Memory(NamedTuple):
    """Offsets in a worker's scratch memory."""

    queue: Count = 0
    band: Count = 0
    unrounded: Count = 0
    turned: Count = 0
    v: Count = 0
    products: Count = 0
    u: Count = 0


class Packing(NamedTuple):
    cut: Cut
    pack: Code
    weights: Floats
    packed: Floats
    memory: Memory


class Job(NamedTuple):
    source: Side
    target: Side
    other: Side
    inputs: Streams
    outputs: Streams
    cut: Cut
    memory: Memory
    multiply: Code
    finish: Code  # if given, it makes a panel's last product, and applies the target's formula
    formula: Words  # that formula's parameters
    pack: Code
    unpack: Code
    weights: Floats
    packed: Floats  # null if each block is packed as it is needed
    gradient: Floats
    partial: Floats  # by tiles: each worker's own sums of dV
    adds: Count  # to the gradient
    shared_u: Floats  # by channels, or if U is the source itself
    first_tile: Count
    tiles: Count
    block: Count
    u_pitch: Count
    u_plane: Count
    product_pitch: Count
    product_plane: Count

    def has_target(self) -> Any:
        return self.target.port.is_given() | (self.finish != 0)

    def move(self, side: Side, worker: Worker, planes: Planes) -> None:
        band = Band(worker.scratch + self.memory.band, side.band_pitch, side.band_tiles)
        side.mover(side.port, worker.number, side.tiling, planes, band)


def _stage(job: Job, worker: Worker, u: Pointer, origin: Int, first: Int, last: Int, bf16: bool) -> None:
    """Make the rows of U for some tiles. Its first row is for the tile `origin`.

    In bf16 each plane is there twice: with its columns paired, and then with its rows paired for the weights' gradient.
    """
    cut = job.cut
    for start, count in blocks(first, last, STAGED_AT_ONCE):
        for chunk in loop(parts(cut.sources, cut.chunk)):
            channels = least(cut.chunk, cut.sources - chunk * cut.chunk)
            own, row = u + chunk * cut.planes * job.u_plane, start - origin
            planes = Planes(
                start, count, chunk * cut.chunk, channels, own + row * job.u_pitch, job.u_plane, job.u_pitch
            )
            if not bf16:
                job.move(job.source, worker, planes)
                continue
            planes = planes._replace(values=worker.scratch + job.memory.unrounded, plane=STAGED_AT_ONCE * job.u_pitch)
            job.move(job.source, worker, planes)
            for point in loop(cut.planes):
                matrix = planes.values + point * planes.plane, job.u_pitch, count, channels * cut.taps
                rounded = own + (point * job.u_plane + row * job.u_pitch // 2)
                with when(job.has_target()):
                    pair_columns(*matrix, rounded, job.u_pitch // 2)
                with when(job.other.port.is_given()):
                    pair_rows(*matrix, rounded + job.u_plane // 2, job.u_pitch)


def _pack(job: Job | Packing, worker: Worker, panel: Int, index: Int, out: Pointer, bf16: bool) -> None:
    cut, scratch = job.cut, worker.scratch
    block = cut.transfer(
        job.weights, panel, index, scratch + job.memory.turned, scratch + job.memory.v if bf16 else out
    )
    job.pack(cut.layout, block)
    if bf16:
        for point in loop(cut.planes):
            matrix = block.matrices + point * cut.plane, cut.pitch, block.sources * cut.taps, block.targets
            pair_rows(*matrix, out + point * cut.packed_plane, cut.pitch)


def _want_weights(cut: Cut, queue: Pointer, values: Pointer, panel: Int, index: Int) -> None:
    """Queue a block of the weights. One past a panel's last is the first of the next."""
    is_past = index >= cut.chunks
    panel, index = choose(is_past, panel + 1, panel), choose(is_past, 0, index)
    with when(panel < cut.panels):
        block, layout = cut.transfer(values, panel, index, values, values), cut.layout
        by_target = layout.target_step > layout.source_step
        outer, inner = choose(by_target, block.targets, block.sources), choose(by_target, block.sources, block.targets)
        inner_step = least(layout.source_step, layout.target_step)
        runs_each = layout.taps // inner_step  # one if the taps are innermost
        step = (layout.source_step + layout.target_step - inner_step) // runs_each
        prefetch.want(queue, block.weights.address, 4 * inner * inner_step, outer * runs_each, 4 * step)


class _Task(NamedTuple):
    """One panel of one block of tiles."""

    u: Pointer
    planes: Planes  # of the products
    panel: Int
    queue: Pointer
    is_later: Any  # whether this worker has summed earlier tiles

    def u_of(self, job: Job, index: Int, point: Int) -> Pointer:
        return self.u + ((index + job.cut.is_grouped * self.panel) * job.cut.planes + point) * job.u_plane

    def want_outputs(self, job: Job) -> None:
        rows = job.target.tiling.rows_of(self.planes.first_tile, self.planes.tiles)
        job.outputs.want(self.queue, *rows, self.planes.first_channel, self.planes.channels)


def _convolve(job: Job, worker: Worker, task: _Task, by_tiles: bool, bf16: bool) -> None:
    cut, planes, pairs = job.cut, task.planes, 2 if bf16 else 1
    is_packed, own = job.packed.is_given(), worker.scratch + job.memory.v
    for index in loop(cut.chunks):
        stored = job.packed + (task.panel * cut.chunks + index) * cut.planes * cut.packed_plane
        v = either_pointer(is_packed, stored, own)
        if not by_tiles:
            prefetch.clear(task.queue)
            with when(~is_packed):
                _pack(job, worker, task.panel, index, own, bf16)
                _want_weights(cut, task.queue, job.weights, task.panel, index + 1)
            with when(index == cut.chunks - 1):
                task.want_outputs(job)
        depth = least(cut.chunk, cut.sources - index * cut.chunk) * cut.taps
        for point in loop(cut.planes):
            product = Product(
                a=task.u_of(job, index, point),
                a_row=job.u_pitch // pairs,
                a_step=1,
                b=v + point * cut.packed_plane,
                b_step=cut.pitch,
                c=planes.values + point * planes.plane,
                c_row=planes.pitch,
                rows=planes.tiles,
                columns=planes.channels,
                depth=parts(depth, pairs),
                adds=index,
                queue=task.queue,
                upcoming=v + (point + 1) * cut.packed_plane,
                upcoming_lines=cut.packed_plane // (LINE // 4),
            )
            with either((job.finish != 0) & (index == cut.chunks - 1)) as (finishing, going_on):
                with finishing:
                    job.finish(product, job.formula, planes.first_tile, planes.first_channel)
                with going_on:
                    job.multiply(product)
    with when(job.finish == 0):
        job.move(job.target, worker, planes)


def _correlate(job: Job, worker: Worker, task: _Task, by_tiles: bool, bf16: bool) -> None:
    cut, planes, pairs = job.cut, task.planes, 2 if bf16 else 1
    job.move(job.other, worker, planes)
    if bf16:
        for point in loop(cut.planes):
            matrix = planes.values + point * planes.plane
            pair_rows(matrix, planes.pitch, planes.tiles, planes.channels, matrix, planes.pitch)
    depth = parts(planes.tiles, pairs)
    at_once = parts(depth, parts(depth, SUMMED_AT_ONCE))
    for index in loop(cut.chunks):
        dv = worker.scratch + job.memory.v
        if by_tiles:
            dv = job.partial + ((worker.number * cut.panels + task.panel) * cut.chunks + index) * cut.planes * cut.plane
        else:
            prefetch.clear(task.queue)
            _want_weights(cut, task.queue, job.gradient, task.panel, index)
            with when((index == cut.chunks - 1) & job.has_target()):
                _want_weights(cut, task.queue, job.weights, task.panel, index + 1)
        block = cut.transfer(job.gradient, task.panel, index, worker.scratch + job.memory.turned, dv)
        for point in loop(cut.planes):
            u = task.u_of(job, index, point) + (job.u_plane // 2 if bf16 else 0)
            for first, count in blocks(0, depth, at_once):
                product = Product(
                    a=u + first * job.u_pitch,
                    a_row=1,
                    a_step=job.u_pitch,
                    b=planes.values + (point * planes.plane + first * planes.pitch),
                    b_step=planes.pitch,
                    c=dv + point * cut.plane,
                    c_row=cut.pitch,
                    rows=block.sources * cut.taps,
                    columns=planes.channels,
                    depth=count,
                    adds=first + task.is_later,
                    queue=task.queue,
                    upcoming=dv + (point + 1) * cut.plane,
                    upcoming_lines=cut.plane // (LINE // 4),
                )
                job.multiply(product)
        if not by_tiles:
            job.unpack(cut.layout, block._replace(adds=job.adds))


def _task(job: Job, worker: Worker, u: Pointer, start: Int, count: Int, panel: Int, is_later: Any) -> _Task:
    first, products = panel * job.cut.panel, worker.scratch + job.memory.products
    channels = least(job.cut.panel, job.cut.targets - first)
    planes = Planes(start, count, first, channels, products, job.product_plane, job.product_pitch)
    return _Task(u, planes, panel, prefetch.new_queue(worker.scratch + job.memory.queue), is_later)


def _multiply(job: Job, worker: Worker, task: _Task, by_tiles: bool, bf16: bool) -> None:
    with when(job.has_target()):
        _convolve(job, worker, task, by_tiles, bf16)
    with when(job.other.port.is_given()):
        _correlate(job, worker, task, by_tiles, bf16)


@Kernel
def multiply_by_tiles(job: Job, worker: Worker, *, bf16: bool) -> None:
    first, last = worker.share(job.tiles)
    is_in_place, panels = job.shared_u.is_given(), job.cut.panels
    for start, count in blocks(first, last, job.block):
        in_place = job.shared_u + start * job.u_pitch // (2 if bf16 else 1)
        u = either_pointer(is_in_place, in_place, worker.scratch + job.memory.u)
        with when(~is_in_place):
            _stage(job, worker, u, start, start, start + count, bf16)
        next_row, next_rows = job.source.tiling.rows_of(start + count, least(job.block, last - start - count))
        for panel in loop(panels):
            task = _task(job, worker, u, start, count, panel, start - first)
            task.want_outputs(job)
            begin, end = Worker(panel, panels, None).share(next_rows)
            job.inputs.want(task.queue, next_row + begin, end - begin)
            _multiply(job, worker, task, True, bf16)


@Kernel
def stage_all(job: Job, worker: Worker, *, bf16: bool) -> None:
    first, last = (job.first_tile + least(2 * pair, job.tiles) for pair in worker.share(parts(job.tiles, 2)))
    _stage(job, worker, job.shared_u, job.first_tile, first, last, bf16)


@Kernel
def multiply_by_channels(job: Job, worker: Worker, *, bf16: bool) -> None:
    for panel in loop(*worker.share(job.cut.panels)):
        _multiply(job, worker, _task(job, worker, job.shared_u, job.first_tile, job.tiles, panel, 0), False, bf16)


@Kernel
def pack_all(job: Packing, worker: Worker, *, bf16: bool) -> None:
    cut = job.cut
    for slot in loop(*worker.share(cut.panels * cut.chunks)):
        out = job.packed + slot * cut.planes * cut.packed_plane
        _pack(job, worker, slot // cut.chunks, slot % cut.chunks, out, bf16)


@Kernel
def unpack_all(job: Job, worker: Worker) -> None:
    """Add up the sums of `job.block` workers, and turn them into the gradient."""
    cut, lanes = job.cut, current().lanes
    slots, size = cut.panels * cut.chunks, cut.planes * cut.plane
    for slot in loop(*worker.share(slots)):
        dv = job.partial + slot * size
        for part in loop(1, job.block):
            for offset in loop(0, size, lanes):
                dv.accumulate(offset, dv.load(part * slots * size + offset))
        block = cut.transfer(
            job.gradient, slot // cut.chunks, slot % cut.chunks, worker.scratch + job.memory.turned, dv
        )
        job.unpack(cut.layout, block._replace(adds=job.adds))
