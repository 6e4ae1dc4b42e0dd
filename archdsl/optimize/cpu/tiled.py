"""3x3 convolutions and linear layers, a block of tiles at a time, so that nothing transformed leaves the cache.

One kernel does every pass. Forward, it convolves the input. Backward, it convolves the output's gradient with
the flipped weights, and multiplies the same transformed tiles by the input's to get the weights' gradient.
"""

from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from .launch import Floats, Kernel, Words, call, scratch, share
from .matmul import matmul
from .schemes import LIVE_TAPS_1, LIVE_TAPS_2, PRODUCT, SCHEMES, WINOGRAD_2, WINOGRAD_4
from .simd import LANES, at, floats_at, given, transpose
from .transforms import transforms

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
    multiply, spread, spread_tiles, gather = routines[0], routines[1], routines[2], routines[3]
    spread_weights, gather_weights = routines[4], routines[5]
    group = worker // panel_groups
    first_tile, last_tile = share(tiles, group, workers // panel_groups)
    first_panel, last_panel = share((channels + panel - 1) // panel, worker % panel_groups, panel_groups)
    chunks = (depth + chunk - 1) // chunk
    nothing = floats_at(0)
    # An odd number of vectors between planes keeps them from competing for the same cache sets.
    source_plane, target_plane, weight_plane = block * chunk | LANES, block * panel | LANES, chunk * panel | LANES
    slots = (last_panel - first_panel) * chunks if resident else 1
    staged = at(memory, worker * memory_each)
    spread_source = at(staged, taps * chunk * panel)
    products = at(spread_source, chunks * points * source_plane)
    spread_weight = at(products, points * target_plane)
    weight_products = at(spread_weight, slots * points * weight_plane if resident else 0)
    last_tap = taps - 1 if tap_step < 0 else 0
    sums = at(source_sums, group * (depth + LANES)) if given(source_sums) and first_panel == 0 else nothing

    for start in range(first_tile, last_tile, block):
        count = min(block, last_tile - start)
        for index in range(chunks):
            k = index * chunk
            out = at(spread_source, index * points * source_plane)
            call(
                spread,
                (source, gate, sums, height, width, depth, k, min(chunk, depth - k), start, count, out, source_plane, chunk),
            )  # fmt: skip
        for panel_index in range(first_panel, last_panel):
            n = panel_index * panel
            columns = min(panel, channels - n)
            padded = (columns + LANES - 1) // LANES * LANES
            first_slot = (panel_index - first_panel) * chunks
            for index in range(chunks if given(target) else 0):
                k = index * chunk
                rows = min(chunk, depth - k)
                ready = at(spread_weight, (first_slot + index) * points * weight_plane if resident else 0)
                if start == first_tile or not resident:
                    corner = at(weights, k * source_step + n * target_step - last_tap * tap_step)
                    if target_step == 1:
                        call(spread_weights, (corner, source_step, tap_step, rows, columns, ready, weight_plane, panel))
                    else:
                        for j in range(0, columns, LANES):
                            for tap in range(taps):
                                for i in range(0, rows, LANES):
                                    piece = at(corner, j * target_step + tap * tap_step + i)
                                    turned = at(staged, (i * taps + tap) * panel + j)
                                    transpose(piece, target_step, columns - j, rows - i, turned, taps * panel)
                        call(spread_weights, (staged, taps * panel, panel, rows, columns, ready, weight_plane, panel))
                for point in range(points):
                    a, b = at(spread_source, (index * points + point) * source_plane), at(ready, point * weight_plane)
                    c = at(products, point * target_plane)
                    call(multiply, (a, chunk, 1, b, panel, c, panel, count, padded, rows, index))
            if given(target):
                call(
                    gather,
                    (products, target_plane, panel, scale, bias, relu, addend, target, height, width, channels, n, columns, start, count),
                )  # fmt: skip
            if not given(other):
                continue
            call(
                spread_tiles,
                (other, nothing, nothing, height, width, channels, n, columns, start, count, products, target_plane, panel),
            )  # fmt: skip
            for index in range(chunks):
                k = index * chunk
                rows = min(chunk, depth - k)
                partial = at(weight_products, (first_slot + index) * points * weight_plane if resident else 0)
                is_later = 1 if start > first_tile else 0
                for point in range(points):
                    a, b = (
                        at(spread_source, (index * points + point) * source_plane),
                        at(products, point * target_plane),
                    )
                    c = at(partial, point * weight_plane)
                    call(multiply, (a, 1, chunk, b, panel, c, panel, rows, padded, count, is_later * resident))
                if start + count == last_tile or not resident:
                    corner = at(weight_sums, (group * depth + k) * source_step + n - last_tap * tap_step)
                    adds = is_later * (1 - resident)
                    call(
                        gather_weights,
                        (partial, weight_plane, panel, corner, source_step, tap_step, rows, columns, adds),
                    )


@cache
def _routines(scheme: int, for_training: bool) -> Tensor:
    own = transforms(scheme)
    unused = () if for_training else (own.spread_tiles, own.gather_weights)
    return torch.tensor([0 if routine in unused else routine.address for routine in (matmul, *own)], device="cpu")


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
