"""3x3 convolutions and linear layers, a block of tiles at a time, so that nothing transformed leaves the cache.

One kernel does every pass. Forward, it convolves the input. Backward, it convolves the output's gradient with
the flipped weights, and multiplies the same transformed tiles by the input's to get the weights' gradient.
"""

from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from .launch import Floats, Kernel, Routine, Words, call, inlined, scratch, share
from .matmul import matmul
from .prefetch import clear, new_queue, want
from .schemes import LIVE_TAPS_1, LIVE_TAPS_2, PRODUCT, SCHEMES, WINOGRAD_2, WINOGRAD_4
from .simd import LANES, at, floats_at, given, in_whole_vectors, transpose
from .transforms import corner_of, transforms

# The most transformed weights that each worker may keep a copy of.
RESIDENT_WEIGHTS = 700_000


class Blocking(NamedTuple):
    """How a pass is cut up."""

    scheme: int
    block: int  # tiles at a time
    panel: int  # target channels at a time
    chunk: int  # source channels at a time
    resident: bool  # whether a worker transforms its weights once and keeps them
    panel_groups: int  # the workers split the panels this many ways, and the tiles among the rest


@inlined
def _turn(
    weights: Floats, column_step: int, tap_step: int, taps: int, rows: int, columns: int, out: Floats, pitch: int
) -> None:
    """Copy a block of weights so that its target channels, not its source channels, lie side by side."""
    for j in range(0, columns, LANES):
        for tap in range(taps):
            for i in range(0, rows, LANES):
                piece, turned = at(weights, j * column_step + tap * tap_step + i), at(out, (i * taps + tap) * pitch + j)
                transpose(piece, column_step, columns - j, rows - i, turned, taps * pitch)


@Routine
def _want_maps(
    queue: Words,
    maps: Floats,
    height: int,
    width: int,
    channels: int,
    first_channel: int,
    count: int,
    first_tile: int,
    tiles: int,
    side: int,
) -> None:
    """Queue the rows of pixels that some tiles lie in."""
    if given(maps) and tiles > 0:
        image, top, _ = corner_of(first_tile, side, height, width)
        last_image, last_top, _ = corner_of(first_tile + tiles - 1, side, height, width)
        first = (image * height + top) * width
        pixels = (last_image * height + min(height, last_top + side + 1)) * width - first
        runs = 1 if count == channels else pixels
        want(queue, at(maps, first * channels + first_channel), pixels * count // runs, runs, channels)


@Routine
def _want_weights(
    queue: Words,
    weights: Floats,
    k: int,
    n: int,
    source_step: int,
    target_step: int,
    tap_step: int,
    taps: int,
    depth: int,
    channels: int,
    chunk: int,
    panel: int,
) -> None:
    rows, columns = min(chunk, depth - k), min(panel, channels - n)
    if given(weights) and rows > 0:
        length, runs = (columns, rows) if target_step == 1 else (rows, columns)
        want(queue, at(weights, k * source_step + n * target_step), length, runs * taps, tap_step)


@Kernel
def _convolve(
    worker: int,
    workers: int,
    routines: Words,
    source: Floats,
    gate: Floats,
    target: Floats,
    addend: Floats,
    scale: Floats,
    bias: Floats,
    relu: int,
    weights: Floats,
    source_step: int,
    target_step: int,
    tap_step: int,
    other: Floats,
    weight_sums: Floats,
    source_sums: Floats,
    tiles: int,
    height: int,
    width: int,
    depth: int,
    channels: int,
    side: int,
    taps: int,
    points: int,
    block: int,
    panel: int,
    chunk: int,
    resident: int,
    panel_groups: int,
    memory: Floats,
    memory_each: int,
) -> None:
    multiply, want_maps, want_weights, spread = routines[0], routines[1], routines[2], routines[3]
    spread_tiles, gather, spread_weights, gather_weights = routines[4], routines[5], routines[6], routines[7]
    group = worker // panel_groups
    first_tile, last_tile = share(tiles, group, workers // panel_groups)
    first_panel, last_panel = share((channels + panel - 1) // panel, worker % panel_groups, panel_groups)
    chunks = (depth + chunk - 1) // chunk
    nothing, queue = floats_at(0), new_queue()
    # An odd number of vectors between planes keeps them from competing for the same cache sets.
    source_plane, target_plane, weight_plane = block * chunk | LANES, block * panel | LANES, chunk * panel | LANES
    slots = (last_panel - first_panel) * chunks if resident else 1
    staged = at(memory, worker * memory_each)
    spread_source = at(staged, taps * chunk * panel)
    products = at(spread_source, chunks * points * source_plane)
    spread_weight = at(products, points * target_plane)
    weight_products = at(spread_weight, slots * points * weight_plane if resident else 0)
    first_tap = (1 - taps) * tap_step if tap_step < 0 else 0
    sums = at(source_sums, group * (depth + LANES)) if given(source_sums) and first_panel == 0 else nothing
    own_sums = at(weight_sums, group * depth * source_step)
    weight_layout = (source_step, target_step, abs(tap_step), taps, depth, channels, chunk, panel)

    for start in range(first_tile, last_tile, block):
        count = min(block, last_tile - start)
        is_later, is_last = int(start > first_tile), start + count == last_tile
        next_tiles = (height, width, depth, 0, depth, start + count, min(block, last_tile - start - count), side)
        for index in range(chunks):
            tiles_of_chunk = (height, width, depth, index * chunk, min(chunk, depth - index * chunk), start, count)
            out = (at(spread_source, index * points * source_plane), source_plane, chunk)
            call(spread, (source, gate, sums) + tiles_of_chunk + out)
        for panel_index in range(first_panel, last_panel):
            n = panel_index * panel
            columns = min(panel, channels - n)
            padded = in_whole_vectors(columns)
            tiles_of_panel = (height, width, channels, n, columns, start, count)
            # The first sweep over the chunks makes the target, and the second the weights' gradient.
            for sweep in range(0 if given(target) else 1, 2 if given(other) else 1):
                if sweep:
                    call(spread_tiles, (other, nothing, nothing) + tiles_of_panel + (products, target_plane, panel))
                for index in range(chunks):
                    k = index * chunk
                    rows, corner = min(chunk, depth - k), k * source_step + n * target_step + first_tap
                    slot = ((panel_index - first_panel) * chunks + index) * points * weight_plane if resident else 0
                    held = at(weight_products if sweep else spread_weight, slot)
                    moves_weights = not resident or (is_last if sweep else not is_later)
                    if moves_weights and not sweep:
                        taps_from = (at(weights, corner), source_step, tap_step)
                        if target_step != 1:
                            _turn(at(weights, corner), target_step, tap_step, taps, rows, columns, staged, panel)
                            taps_from = (staged, taps * panel, panel)
                        call(spread_weights, taps_from + (rows, columns, held, weight_plane, panel))

                    clear(queue)
                    if moves_weights:
                        call(
                            want_weights,
                            (queue, own_sums if sweep else weights, k if sweep else k + chunk, n) + weight_layout,
                        )
                    if index == chunks - 1:
                        for maps in (target, addend, other):
                            call(want_maps, (queue, nothing if sweep else maps) + tiles_of_panel + (side,))
                        if sweep or not given(other):
                            following = n + panel if panel_index + 1 < last_panel else first_panel * panel
                            call(want_weights, (queue, nothing if resident else weights, 0, following) + weight_layout)
                            for maps in (source, gate):
                                call(
                                    want_maps, (queue, maps if panel_index + 1 == last_panel else nothing) + next_tiles
                                )

                    for point in range(points):
                        spread_tile = at(spread_source, (index * points + point) * source_plane)
                        product, weight = at(products, point * target_plane), at(held, point * weight_plane)
                        if sweep:
                            sizes = (rows, padded, count, is_later * resident, queue)
                            call(multiply, (spread_tile, 1, chunk, product, panel, weight, panel) + sizes)
                        else:
                            sizes = (count, padded, rows, index, queue)
                            call(multiply, (spread_tile, chunk, 1, weight, panel, product, panel) + sizes)
                    if moves_weights and sweep:
                        taps_to = (
                            at(own_sums, corner),
                            source_step,
                            tap_step,
                            rows,
                            columns,
                            is_later * (1 - resident),
                        )
                        call(gather_weights, (held, weight_plane, panel) + taps_to)
                if not sweep:
                    call(gather, (products, target_plane, panel, scale, bias, relu, addend, target) + tiles_of_panel)


@cache
def _routines(scheme: int, for_training: bool) -> Tensor:
    own = transforms(scheme)
    unused = () if for_training else (own.spread_tiles, own.gather_weights)
    return torch.tensor(
        [0 if routine in unused else routine.address for routine in (matmul, _want_maps, _want_weights, *own)],
        device="cpu",
    )


class Layout(NamedTuple):
    """A blocking, fitted to the sizes of one pass."""

    workers: int
    tile_groups: int
    memory_each: int
    numbers: tuple[int, ...]  # the kernel's arguments from `tiles` to `panel_groups`


@cache
def layout(blocking: Blocking, images: int, height: int, width: int, depth: int, channels: int, threads: int) -> Layout:
    scheme = SCHEMES[blocking.scheme]
    taps, points = scheme.taps**2, scheme.points**2
    tiles = images * _parts(height, scheme.tile) * _parts(width, scheme.tile)
    panel, chunk = _evened(channels, blocking.panel, LANES), _evened(depth, blocking.chunk, LANES)
    panel_groups = min(blocking.panel_groups, threads, _parts(channels, panel))
    tile_groups = min(threads // panel_groups, tiles)
    block = _evened(_parts(tiles, tile_groups), blocking.block, 1) if tiles < 8 * blocking.block else blocking.block
    chunks = _parts(depth, chunk)
    slots = 2 * _parts(_parts(channels, panel), panel_groups) * chunks if blocking.resident else 1
    planes = chunks * (block * chunk | LANES) + (block * panel | LANES) + slots * (chunk * panel | LANES)
    numbers = (
        tiles,
        height,
        width,
        depth,
        channels,
        scheme.tile,
        taps,
        points,
        block,
        panel,
        chunk,
        blocking.resident,
        panel_groups,
    )
    return Layout(tile_groups * panel_groups, tile_groups, taps * chunk * panel + points * planes, numbers)


def _parts(total: int, size: int) -> int:
    return -(-total // size)


def _evened(total: int, most: int, multiple: int) -> int:
    """The size of equal parts of `total` that are no larger than `most`."""
    return _parts(_parts(total, _parts(total, most)), multiple) * multiple


def blockings(images: int, height: int, width: int, depth: int, channels: int, side: int) -> dict[str, Blocking]:
    """The ways to run a layer that are worth timing, by name."""
    threads = torch.get_num_threads()
    if side == 1:
        schemes = [PRODUCT]
    elif height == width <= 2:
        schemes = [LIVE_TAPS_2 if height == 2 else LIVE_TAPS_1]
    else:
        # Small tiles need more products, but waste less at the edges and transform the weights faster.
        schemes = [WINOGRAD_4] + [WINOGRAD_2] * (min(height, width) <= 6 or images * height * width < 512)
    found = {}
    for scheme in schemes:
        index, tiles = SCHEMES.index(scheme), images * _parts(height, scheme.tile) * _parts(width, scheme.tile)
        if scheme.points**2 * depth * channels <= RESIDENT_WEIGHTS:
            found[f"{scheme.name}, resident"] = Blocking(index, 48, 64, 128, True, 1)
        if tiles >= 48 * threads:
            found[f"{scheme.name}, by tiles"] = Blocking(index, 96, 64, 128, False, 1)
        if tiles <= 192 * threads:
            found[f"{scheme.name}, by channels"] = Blocking(
                index, 128, 64, 128, False, max(1, threads // _parts(tiles, 384))
            )
    return found


def forward(
    x: Tensor, weight: Tensor, scale: Tensor | None, bias: Tensor | None, relu: bool, blocking: Blocking
) -> Tensor:
    """`x` and `weight` are channels-last. The result is scaled, then shifted by `bias`, then clipped if `relu`."""
    images, depth, height, width = x.shape
    channels = weight.shape[0]
    y = torch.empty(
        (images, channels, height, width), dtype=x.dtype, device=x.device, memory_format=torch.channels_last
    )
    fitted = layout(blocking, images, height, width, depth, channels, torch.get_num_threads())
    _convolve(
        fitted.workers, _routines(blocking.scheme, False), x, None, y, None, scale, bias, relu,
        weight, 1, weight.numel() // channels, depth, None, None, None,
        *fitted.numbers, scratch(fitted.workers * fitted.memory_each), fitted.memory_each,
    )  # fmt: skip
    return y


def backward(
    dy: Tensor,
    gate: Tensor | None,
    x: Tensor,
    weight: Tensor,
    addend: Tensor | None,
    needs: tuple[bool, ...],
    blocking: Blocking,
) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
    """The gradients of the input (plus `addend`), the weights and the bias, as `needs` asks. All is channels-last."""
    images, channels, height, width = x.shape
    depth, _, side, _ = weight.shape
    fitted = layout(blocking, images, height, width, depth, channels, torch.get_num_threads())
    dx = torch.empty_like(x) if needs[0] else None
    weight_sums = x.new_empty((fitted.tile_groups, depth, side, side, channels)) if needs[1] else None
    sums = x.new_zeros((fitted.tile_groups, depth + LANES)) if needs[2] else None
    _convolve(
        fitted.workers, _routines(blocking.scheme, True), dy, gate, dx, addend, None, None, False,
        weight, side * side * channels, 1, -channels, x if needs[1] else None, weight_sums, sums,
        *fitted.numbers, scratch(fitted.workers * fitted.memory_each), fitted.memory_each,
    )  # fmt: skip
    if weight_sums is not None:
        weight_sums = (weight_sums.sum(0) if fitted.tile_groups > 1 else weight_sums[0]).permute(0, 3, 1, 2)
    return dx, weight_sums, None if sums is None else sums[:, :depth].sum(0)
