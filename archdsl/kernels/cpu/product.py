"""Convolutions and linear layers as blocked matrix products.

    target[tile, n] = sum over k of U[tile, k] * V[k, n]      U: the source's windows, V: the weights
    dV[k, n] = sum over tiles of U[tile, k] * other[tile, n]

Forward, the source is the input. Backward it is the output's gradient and `other` is the input, so one U serves both
gradients. Winograd's schemes do the same for each of their points.

Workers share the tiles or the target channels. By tiles, the weights are packed once and the maps stream through the
cache. By channels, U is made once and the weights stream through, which suits layers with more weights than pixels.
"""

from typing import Any, NamedTuple

from . import prefetch, tiles, weights
from .jit import Code, Count, Floats, Kernel, Worker
from .matmul import Product, matmul, pair_columns, pair_rows
from .ports import Maps, Port, Ports, Streams, pitch_for
from .program import Program, Scratch, floats, workers_for
from .registry import Operands, Problem
from .scalars import Int, blocks, choose, least, loop, parts, when
from .schemes import Scheme
from .target import current, in_vectors
from .tiles import Band, Planes, Tiling
from .vectors import LINE, Pointer
from .weights import Layout, Transfer

STAGED_AT_ONCE = 24  # tiles
SUMMED_AT_ONCE = 144  # tiles, so that their rows of `other` stay in the first-level cache
BAND_TILES = 8


class Blocking(NamedTuple):
    """How a product is cut up."""

    scheme: Scheme | None  # None for a direct convolution
    by_tiles: bool
    block: int  # tiles at a time
    chunk: int  # source channels at a time
    panel: int  # target channels at a time
    bf16: bool


class Geometry(NamedTuple):
    images: int
    source: Tiling
    target: Tiling
    sources: int  # channels
    targets: int
    groups: int  # each is one chunk and one panel
    layout: Layout

    @property
    def tiles(self) -> int:
        return self.images * self.source.down.tiles * self.source.across.tiles


class _Side(NamedTuple):
    port: Port
    mover: Code
    tiling: Tiling
    band_pitch: Count


class _Cut(NamedTuple):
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


class _Memory(NamedTuple):
    """Offsets in a worker's scratch memory."""

    queue: Count
    band: Count
    unrounded: Count
    turned: Count
    v: Count
    products: Count
    u: Count


class _Job(NamedTuple):
    source: _Side
    target: _Side
    other: _Side
    inputs: Streams
    outputs: Streams
    cut: _Cut
    memory: _Memory
    multiply: Code
    pack: Code
    unpack: Code
    weights: Floats
    packed: Floats  # null if each block is packed as it is needed
    gradient: Floats
    partial: Floats  # by tiles: each worker's own sums of dV
    adds: Count  # to the gradient
    shared_u: Floats  # by channels
    first_tile: Count
    tiles: Count
    block: Count
    u_pitch: Count
    u_plane: Count
    product_pitch: Count
    product_plane: Count

    def move(self, side: _Side, worker: Worker, planes: Planes) -> None:
        band = Band(worker.scratch + self.memory.band, side.band_pitch, BAND_TILES)
        side.mover(side.port, worker.number, side.tiling, planes, band)


def _stage(job: _Job, worker: Worker, u: Pointer, origin: Int, first: Int, last: Int, bf16: bool) -> None:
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
                with when(job.target.port.is_given()):
                    pair_columns(*matrix, rounded, job.u_pitch // 2)
                with when(job.other.port.is_given()):
                    pair_rows(*matrix, rounded + job.u_plane // 2, job.u_pitch)


def _pack(job: _Job, worker: Worker, panel: Int, index: Int, out: Pointer, bf16: bool) -> None:
    cut, scratch = job.cut, worker.scratch
    block = cut.transfer(
        job.weights, panel, index, scratch + job.memory.turned, scratch + job.memory.v if bf16 else out
    )
    job.pack(cut.layout, block)
    if bf16:
        for point in loop(cut.planes):
            matrix = block.matrices + point * cut.plane, cut.pitch, block.sources * cut.taps, block.targets
            pair_rows(*matrix, out + point * cut.packed_plane, cut.pitch)


def _want_weights(cut: _Cut, queue: Pointer, values: Pointer, panel: Int, index: Int) -> None:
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

    def u_of(self, job: _Job, index: Int, point: Int) -> Pointer:
        return self.u + ((index + job.cut.is_grouped * self.panel) * job.cut.planes + point) * job.u_plane

    def want_outputs(self, job: _Job) -> None:
        rows = job.target.tiling.rows_of(self.planes.first_tile, self.planes.tiles)
        job.outputs.want(self.queue, *rows, self.planes.first_channel, self.planes.channels)


def _convolve(job: _Job, worker: Worker, task: _Task, by_tiles: bool, bf16: bool) -> None:
    cut, planes, pairs = job.cut, task.planes, 2 if bf16 else 1
    is_packed, own = job.packed.is_given(), worker.scratch + job.memory.v
    for index in loop(cut.chunks):
        stored = job.packed + (task.panel * cut.chunks + index) * cut.planes * cut.packed_plane
        v = Pointer(choose(is_packed, stored.address, own.address).value)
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
            job.multiply(product)
    job.move(job.target, worker, planes)


def _correlate(job: _Job, worker: Worker, task: _Task, by_tiles: bool, bf16: bool) -> None:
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
            with when((index == cut.chunks - 1) & job.target.port.is_given()):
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


def _task(job: _Job, worker: Worker, u: Pointer, start: Int, count: Int, panel: Int, is_later: Any) -> _Task:
    first, products = panel * job.cut.panel, worker.scratch + job.memory.products
    channels = least(job.cut.panel, job.cut.targets - first)
    planes = Planes(start, count, first, channels, products, job.product_plane, job.product_pitch)
    return _Task(u, planes, panel, prefetch.new_queue(worker.scratch + job.memory.queue), is_later)


def _multiply(job: _Job, worker: Worker, task: _Task, by_tiles: bool, bf16: bool) -> None:
    with when(job.target.port.is_given()):
        _convolve(job, worker, task, by_tiles, bf16)
    with when(job.other.port.is_given()):
        _correlate(job, worker, task, by_tiles, bf16)


@Kernel
def _by_tiles(job: _Job, worker: Worker, *, bf16: bool) -> None:
    first, last = worker.share(job.tiles)
    u, panels = worker.scratch + job.memory.u, job.cut.panels
    for start, count in blocks(first, last, job.block):
        _stage(job, worker, u, start, start, start + count, bf16)
        next_row, next_rows = job.source.tiling.rows_of(start + count, least(job.block, last - start - count))
        for panel in loop(panels):
            task = _task(job, worker, u, start, count, panel, start - first)
            task.want_outputs(job)
            begin, end = Worker(panel, panels, None).share(next_rows)
            job.inputs.want(task.queue, next_row + begin, end - begin)
            _multiply(job, worker, task, True, bf16)


@Kernel
def _stage_all(job: _Job, worker: Worker, *, bf16: bool) -> None:
    first, last = (job.first_tile + least(2 * pair, job.tiles) for pair in worker.share(parts(job.tiles, 2)))
    _stage(job, worker, job.shared_u, job.first_tile, first, last, bf16)


@Kernel
def _by_channels(job: _Job, worker: Worker, *, bf16: bool) -> None:
    for panel in loop(*worker.share(job.cut.panels)):
        _multiply(job, worker, _task(job, worker, job.shared_u, job.first_tile, job.tiles, panel, 0), False, bf16)


@Kernel
def _pack_all(job: _Job, worker: Worker, *, bf16: bool) -> None:
    cut = job.cut
    for slot in loop(*worker.share(cut.panels * cut.chunks)):
        _pack(
            job, worker, slot // cut.chunks, slot % cut.chunks, job.packed + slot * cut.planes * cut.packed_plane, bf16
        )


@Kernel
def _unpack_all(job: _Job, worker: Worker) -> None:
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


def evened(total: int, most: int, multiple: int = 1) -> int:
    """The size of equal parts of `total` that are no larger than `most`."""
    return parts(parts(total, parts(total, most)), multiple) * multiple


def _odd_lines(count: int) -> int:
    """An odd number of cache lines between planes keeps them from competing for the same sets."""
    return parts(count, 16) * 16 | 16


def _is_pointwise(tiling: Tiling) -> bool:
    return all(
        axis.taps == 1 and axis.start >= 0 and axis.start + axis.span(axis.tiles) <= axis.size for axis in tiling
    )


def _cut_of(geometry: Geometry, blocking: Blocking) -> _Cut:
    layout, scheme = geometry.layout, blocking.scheme
    if geometry.groups > 1:
        chunk, panel = geometry.sources // geometry.groups, geometry.targets // geometry.groups
        panel_step = max(chunk * layout.source_step, panel * layout.target_step)
    else:
        chunk = min(geometry.sources, evened(geometry.sources, blocking.chunk, min(blocking.chunk, current().lanes)))
        panel = evened(geometry.targets, blocking.panel, current().lanes)
        panel_step = panel * layout.target_step
    taps, pitch = 1 if scheme else layout.rows * layout.columns, in_vectors(panel)
    plane = _odd_lines(chunk * taps * pitch)
    return _Cut(
        layout=layout,
        sources=geometry.sources,
        targets=geometry.targets,
        chunk=chunk,
        panel=panel,
        chunk_step=chunk * layout.source_step,
        panel_step=panel_step,
        is_grouped=geometry.groups > 1,
        planes=scheme.points**2 if scheme else 1,
        taps=taps,
        pitch=pitch,
        plane=plane,
        packed_plane=_odd_lines(parts(chunk * taps, 2) * pitch) if blocking.bf16 else plane,
    )


def _side(ports: Ports, maps: Maps | None, mover: Any, tiling: Tiling, channels: int, streams: bool = False) -> _Side:
    # A few channels lie pixel against pixel, so that a window's row is one run.
    is_tight = maps is not None and len(maps) == 1 and maps[0].extent.channels == channels < current().lanes
    pitch = pitch_for(channels) if maps and len(maps) > 1 else in_vectors(channels)
    return _Side(ports.port(maps, streams), mover() if maps else 0, tiling, channels if is_tight else pitch)


def multiply(
    program: Program, ports: Ports, geometry: Geometry, blocking: Blocking, operands: Operands, adds: bool
) -> None:
    """With `adds`, the gradient of the weights is added to what its buffer holds."""
    (scheme, by_tiles, *_, bf16), cut, count = blocking, _cut_of(geometry, blocking), geometry.tiles
    phase, chunks = program.phase, parts(cut.sources, cut.chunk)
    slots = cut.panels * (1 if cut.is_grouped else chunks)
    workers = min(ports.workers, count if by_tiles else cut.panels)
    block = evened(parts(count, workers), blocking.block, 2) if by_tiles else evened(count, blocking.block, 2)
    if by_tiles and block > 2 * STAGED_AT_ONCE:
        block = min(blocking.block, parts(block, STAGED_AT_ONCE) * STAGED_AT_ONCE)
    u_pitch = 2 * pitch_for(parts(cut.chunk * cut.taps, 2)) if bf16 else pitch_for(cut.chunk * cut.taps)
    u_plane = 2 * _odd_lines(block * u_pitch // 2) if bf16 else _odd_lines(block * u_pitch)
    product_pitch = pitch_for(cut.panel) if operands.other and len(operands.other) > 1 and not scheme else cut.pitch
    product_plane = _odd_lines(block * product_pitch)

    def variant(routine: Any, direct: Any) -> Any:
        return lambda: routine(scheme=scheme) if scheme else direct()

    windows = tiles.move_pixels if _is_pointwise(geometry.source) else tiles.spread_windows
    source = _side(
        ports, operands.source, variant(tiles.spread_inputs, windows), geometry.source, cut.chunk, not by_tiles
    )
    target = _side(ports, operands.target, variant(tiles.gather_outputs, tiles.move_pixels), geometry.target, cut.pitch)
    other = _side(ports, operands.other, variant(tiles.spread_outputs, tiles.move_pixels), geometry.target, cut.pitch)
    scratch = Scratch()
    memory = _Memory(
        queue=scratch.take(prefetch.QUEUE_FLOATS),
        band=scratch.take(
            max(
                side.tiling.down.taps * side.tiling.across.span(BAND_TILES) * side.band_pitch
                for side in (source, target, other)
            )
        ),
        unrounded=scratch.take(cut.planes * STAGED_AT_ONCE * u_pitch if bf16 else 0),
        turned=scratch.take((cut.chunk * geometry.layout.taps + current().lanes) * cut.pitch),
        v=scratch.take(cut.planes * cut.plane),
        products=scratch.take(cut.planes * product_plane),
        u=scratch.take(chunks * cut.planes * u_plane if by_tiles else 0),
    )
    is_constant, constants = operands.weights.is_constant, {"innermost": geometry.layout.innermost(), "scheme": scheme}
    is_packed = operands.target is not None and (by_tiles or is_constant)
    job = _Job(
        source=source,
        target=target,
        other=other,
        inputs=ports.streams(operands.source if by_tiles else None),
        outputs=ports.streams(operands.target, operands.other),
        cut=cut,
        memory=memory,
        multiply=matmul(bf16=bf16),
        pack=weights.pack(**constants) if operands.target else 0,
        unpack=weights.unpack(**constants) if operands.other else 0,
        weights=None if is_constant else operands.weights,
        packed=floats(slots * cut.planes * cut.packed_plane, is_constant) if is_packed else None,
        gradient=operands.gradient,
        partial=floats(workers * slots * cut.planes * cut.plane) if by_tiles and operands.other else None,
        adds=adds,
        shared_u=None if by_tiles else floats(chunks * cut.planes * u_plane + current().lanes),
        first_tile=0,
        tiles=count,
        block=block,
        u_pitch=u_pitch,
        u_plane=u_plane,
        product_pitch=product_pitch,
        product_plane=product_plane,
    )
    slot_workers = workers_for(slots * cut.planes * cut.plane, slots)
    if is_packed:
        nowhere, nothing = source._replace(port=Port()), ports.streams()
        packing = job._replace(
            source=nowhere, target=nowhere, other=nowhere, inputs=nothing, outputs=nothing, shared_u=None
        )
        packing = packing._replace(weights=operands.weights)
        program.phase_for(job.packed).launch(_pack_all(bf16=bf16), packing, slot_workers, scratch)
    if by_tiles:
        phase.launch(_by_tiles(bf16=bf16), job, workers, scratch)
        if operands.other:
            phase.launch(_unpack_all(), job._replace(block=workers), slot_workers, scratch)
        return
    for first in range(0, count, block):
        part = job._replace(first_tile=first, tiles=min(block, count - first), adds=adds or first > 0)
        phase.launch(_stage_all(bf16=bf16), part, ports.workers, scratch)
        phase.launch(_by_channels(bf16=bf16), part, workers, scratch)


def layout_of(problem: Problem) -> Layout:
    """With every tap in use, in order."""
    taps, inputs = problem.taps, problem.inputs // problem.groups
    input_step, tap_step = (1, inputs) if problem.channels_last else (taps, 1)
    steps = (inputs * taps, input_step) if problem.transposed else (input_step, inputs * taps)
    return Layout(*steps, tap_step, taps, 0, problem.down.taps, problem.across.taps, problem.across.taps, 1)


def geometry_of(problem: Problem, source: Tiling, target: Tiling, layout: Layout) -> Geometry:
    sources, targets = (extent.channels for extent in problem.extents)
    return Geometry(problem.images, source, target, sources, targets, problem.groups, layout)
