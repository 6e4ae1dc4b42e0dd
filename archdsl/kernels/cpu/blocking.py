"""Cuts a convolution into the blocks of `product`, lays out their memory, and launches its kernels."""

from typing import Any, NamedTuple

import torch

from . import prefetch, product, tiles, weights
from .formulas import Compiled, View
from .matmul import can_finish, finishing_matmul, matmul
from .ports import Maps, Ports, can_inline, in_memory, pitch_for
from .product import STAGED_AT_ONCE, Cut, Job, Memory, Packing, Side
from .program import Buffer, Program, Scratch, Within, derived, floats, workers_for
from .registry import Operands, Problem
from .scalars import parts
from .schemes import Scheme
from .target import current, in_vectors
from .tiles import Tiling
from .weights import Layout

BAND_TILES = 8


class Blocking(NamedTuple):
    """How a product is cut up."""

    scheme: Scheme | None  # None for a direct convolution
    by_tiles: bool
    block: int  # tiles at a time
    chunk: int  # source channels at a time
    panel: int  # target channels at a time
    bf16: bool

    @classmethod
    def whole(cls, bf16: bool) -> "Blocking":
        return cls(None, True, 2**30, 2**30, 2**30, bf16)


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


def _is_row_by_row(tiling: Tiling) -> bool:
    """Whether each tile is the row of the maps that has its number."""
    return all((axis.tiles, axis.start, axis.step, axis.taps) == (axis.size, 0, 1, 1) for axis in tiling)


def as_factor(source: Maps, bf16: bool) -> View | None:
    """Where the rows of a source lie, if a product can read them there."""
    view = in_memory(source)
    if not view or view.buffer.dtype is not (torch.bfloat16 if bf16 else torch.float32):
        return None
    is_in_pairs = view.buffer.extent.channels % 2 == source[0].extent.channels % 2 == 0
    return view if is_in_pairs or not bf16 else None


def cut_of(layout: Layout, sources: int, targets: int, groups: int, blocking: Blocking) -> Cut:
    scheme = blocking.scheme
    if groups > 1:
        chunk, panel = sources // groups, targets // groups
        panel_step = max(chunk * layout.source_step, panel * layout.target_step)
    else:
        chunk = min(sources, evened(sources, blocking.chunk, min(blocking.chunk, current().lanes)))
        panel = evened(targets, blocking.panel, current().lanes)
        panel_step = panel * layout.target_step
    taps, pitch = 1 if scheme else layout.rows * layout.columns, in_vectors(panel)
    plane = _odd_lines(chunk * taps * pitch)
    return Cut(
        layout=layout,
        sources=sources,
        targets=targets,
        chunk=chunk,
        panel=panel,
        chunk_step=chunk * layout.source_step,
        panel_step=panel_step,
        is_grouped=groups > 1,
        planes=scheme.points**2 if scheme else 1,
        taps=taps,
        pitch=pitch,
        plane=plane,
        packed_plane=_odd_lines(parts(chunk * taps, 2) * pitch) if blocking.bf16 else plane,
    )


def _side(ports: Ports, maps: Maps | None, mover: Any, tiling: Tiling, channels: int) -> Side:
    # A few channels lie pixel against pixel, so that a window's row is one run.
    is_tight = maps is not None and len(maps) == 1 and maps[0].extent.channels == channels < current().lanes
    pitch = pitch_for(channels) if maps and len(maps) > 1 else in_vectors(channels)
    band = (channels, STAGED_AT_ONCE) if is_tight else (pitch, BAND_TILES)
    return Side(ports.port(maps), mover() if maps else 0, tiling, *band)


def _ending(ports: Ports, target: Maps | None) -> Compiled | None:
    """The target's formula, if a product can apply it in registers."""
    formula = ports.inlined(target) if target and can_inline(target) else None
    return formula if formula and can_finish(formula.form) else None


def _turned_size(cut: Cut) -> int:
    return (cut.chunk * cut.layout.taps + current().lanes) * cut.pitch


def packed(program: Program, cut: Cut, scheme: Scheme | None, bf16: bool, values: Buffer) -> Buffer:
    """All the matrices of some weights, panel by panel and chunk by chunk."""
    slots, scratch = cut.panels * (1 if cut.is_grouped else parts(cut.sources, cut.chunk)), Scratch()
    matrices = derived(values, slots * cut.planes * cut.packed_plane, (cut, scheme, bf16))
    memory = Memory(turned=scratch.take(_turned_size(cut)), v=scratch.take(cut.planes * cut.plane))
    job = Packing(cut, weights.pack(innermost=cut.layout.innermost(), scheme=scheme), values, matrices, memory)
    workers = workers_for(slots * cut.planes * cut.plane, slots)
    program.phase_for(matrices).launch(product.pack_all(bf16=bf16), job, workers, scratch)
    return matrices


def multiply(
    program: Program, ports: Ports, geometry: Geometry, blocking: Blocking, operands: Operands, adds: bool
) -> None:
    """With `adds`, the gradient of the weights is added to what its buffer holds."""
    (scheme, by_tiles, *_, bf16), count = blocking, geometry.tiles
    cut = cut_of(geometry.layout, geometry.sources, geometry.targets, geometry.groups, blocking)
    phase, chunks = program.phase, parts(cut.sources, cut.chunk)
    slots = cut.panels * (1 if cut.is_grouped else chunks)
    workers = min(ports.workers, count if by_tiles else cut.panels)
    block = evened(parts(count, workers), blocking.block, 2) if by_tiles else evened(count, blocking.block, 2)
    if by_tiles and block > 2 * STAGED_AT_ONCE:
        block = min(blocking.block, parts(block, STAGED_AT_ONCE) * STAGED_AT_ONCE)
    u_pitch = 2 * pitch_for(parts(cut.chunk * cut.taps, 2)) if bf16 else pitch_for(cut.chunk * cut.taps)
    u_plane = 2 * _odd_lines(block * u_pitch // 2) if bf16 else _odd_lines(block * u_pitch)
    is_own_u = not (scheme or operands.other or (bf16 and cut.chunk % 2)) and _is_row_by_row(geometry.source)
    in_place = as_factor(operands.source, bf16) if is_own_u else None
    if in_place:
        u_pitch, u_plane = in_place.buffer.extent.channels, cut.chunk // (2 if bf16 else 1)
    ends_in_rows = not (scheme or operands.other) and _is_row_by_row(geometry.target)
    ending = _ending(ports, operands.target) if ends_in_rows else None
    product_pitch = pitch_for(cut.panel) if operands.other and len(operands.other) > 1 and not scheme else cut.pitch
    product_plane = _odd_lines(block * product_pitch)

    def variant(routine: Any, direct: Any) -> Any:
        return lambda: routine(scheme=scheme) if scheme else direct()

    windows = tiles.move_pixels if _is_pointwise(geometry.source) else tiles.spread_windows
    staged, moved = None if in_place else operands.source, None if ending else operands.target
    source = _side(ports, staged, variant(tiles.spread_inputs, windows), geometry.source, cut.chunk)
    target = _side(ports, moved, variant(tiles.gather_outputs, tiles.move_pixels), geometry.target, cut.pitch)
    other = _side(ports, operands.other, variant(tiles.spread_outputs, tiles.move_pixels), geometry.target, cut.pitch)
    is_constant, constants = operands.weights.is_constant, {"innermost": geometry.layout.innermost(), "scheme": scheme}
    u_size = chunks * cut.planes * u_plane + current().lanes
    is_packed = operands.target is not None and (by_tiles or is_constant)
    scratch = Scratch()
    memory = Memory(
        queue=scratch.take(prefetch.QUEUE_FLOATS),
        band=scratch.take(
            max(
                side.tiling.down.taps * side.tiling.across.span(side.band_tiles) * side.band_pitch
                for side in (source, target, other)
            )
        ),
        unrounded=scratch.take(cut.planes * STAGED_AT_ONCE * u_pitch if bf16 else 0),
        turned=scratch.take(_turned_size(cut)),
        v=scratch.take(cut.planes * cut.plane),
        products=scratch.take(cut.planes * product_plane),
        u=scratch.take(u_size if by_tiles and not in_place else 0),
    )
    job = Job(
        source=source,
        target=target,
        other=other,
        inputs=ports.streams(operands.source if by_tiles else None),
        outputs=ports.streams(operands.target, operands.other),
        cut=cut,
        memory=memory,
        multiply=matmul(bf16=bf16),
        finish=ending and finishing_matmul(bf16=bf16, form=ending.form),
        formula=ending and ending.parameters,
        pack=weights.pack(**constants) if operands.target else 0,
        unpack=weights.unpack(**constants) if operands.other else 0,
        weights=None if is_constant else operands.weights,
        packed=packed(program, cut, scheme, bf16, operands.weights) if is_packed else None,
        gradient=operands.gradient,
        partial=floats(workers * slots * cut.planes * cut.plane) if by_tiles and operands.other else None,
        adds=adds,
        shared_u=Within(in_place.buffer, in_place.start) if in_place else None if by_tiles else floats(u_size),
        first_tile=0,
        tiles=count,
        block=block,
        u_pitch=u_pitch,
        u_plane=u_plane,
        product_pitch=product_pitch,
        product_plane=product_plane,
    )
    if by_tiles:
        phase.launch(product.multiply_by_tiles(bf16=bf16), job, workers, scratch)
        if operands.other:
            slot_workers = workers_for(slots * cut.planes * cut.plane, slots)
            phase.launch(product.unpack_all(), job._replace(block=workers), slot_workers, scratch)
        return
    for first in range(0, count, block):
        part = job._replace(first_tile=first, tiles=min(block, count - first), adds=adds or first > 0)
        if in_place:
            part = part._replace(shared_u=Within(in_place.buffer, in_place.start + first * u_pitch))
        else:
            phase.launch(product.stage_all(bf16=bf16), part, ports.workers, scratch)
        phase.launch(product.multiply_by_channels(bf16=bf16), part, workers, scratch)


def layout_of(problem: Problem) -> Layout:
    """With every tap in use, in order."""
    taps, inputs = problem.taps, problem.inputs // problem.groups
    input_step, tap_step = (1, inputs) if problem.channels_last else (taps, 1)
    steps = (inputs * taps, input_step) if problem.transposed else (input_step, inputs * taps)
    return Layout(*steps, tap_step, taps, 0, problem.down.taps, problem.across.taps, problem.across.taps, 1)


def geometry_of(problem: Problem, source: Tiling, target: Tiling, layout: Layout) -> Geometry:
    sources, targets = (extent.channels for extent in problem.extents)
    return Geometry(problem.images, source, target, sources, targets, problem.groups, layout)
