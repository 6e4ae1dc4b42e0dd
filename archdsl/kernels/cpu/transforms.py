"""Moves tiles of maps and of weights to a scheme's points and back.

In scratch memory each point has a matrix of its own, `plane` floats after the last, with a row for each tile
(or input channel) that is `pitch` floats long.
"""

from functools import cache
from math import isqrt
from typing import Any, NamedTuple

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from .launch import Floats, Routine, inlined
from .schemes import SCHEMES, Matrix
from .simd import (
    LANES,
    VECTOR,
    ZERO,
    Vector,
    accumulate,
    at_least,
    define,
    floor_of,
    fma,
    given,
    load,
    load_window,
    multiply_add,
    plus,
    splat,
    store_window,
    where_above,
)

INPUTS, WEIGHTS, OUTPUTS, WEIGHTS_BACK, OUTPUTS_BACK, CENTRE = range(6)


def _matrix(scheme_index: int, role: int, side: int) -> Matrix:
    scheme = SCHEMES[scheme_index]
    halo = (side - scheme.tile) // 2
    centre = ((0.0,) * halo + (1.0,) * scheme.tile + (0.0,) * halo,)
    backs = (tuple(zip(*matrix, strict=True)) for matrix in (scheme.weights, scheme.outputs))
    return (scheme.inputs, scheme.weights, scheme.outputs, *backs, centre)[role]


def _combine(builder: Any, factors: Any, values: list[Any]) -> Any:
    result = None
    for factor, value in sorted(zip(factors, values, strict=True), key=lambda term: term[0] != 1):
        constant = ir.Constant(VECTOR, [float(factor)] * LANES)
        if factor and result is None:
            result = value if factor == 1 else builder.fmul(constant, value)
        elif abs(factor) == 1:
            result = builder.fadd(result, value) if factor == 1 else builder.fsub(result, value)
        elif factor:
            result = multiply_add(builder, constant, value, result)
    return ZERO if result is None else result


def _apply(builder: Any, matrix: Matrix, values: list[Any]) -> list[Any]:
    """matrix @ values. The roots r and -r give two rows, or two columns, that share their even and odd parts."""

    def mirrored(first: Any, second: Any) -> bool:
        return sum(map(bool, first)) > 2 and all(
            abs(abs(a) - abs(b)) < 1e-12 for a, b in zip(first, second, strict=True)
        )

    rows, values = [list(row) for row in matrix], list(values)
    for j in range(1, len(values) - 1, 2):
        if mirrored([row[j] for row in rows], [row[j + 1] for row in rows]):
            values[j : j + 2] = builder.fadd(*values[j : j + 2]), builder.fsub(*values[j : j + 2])
            for row in rows:
                row[j : j + 2] = (row[j] + row[j + 1]) / 2, (row[j] - row[j + 1]) / 2
    results: list[Any] = []
    while len(results) < len(rows):
        row, *rest = rows[len(results) :]
        if rest and mirrored(row, rest[0]):
            even = _combine(builder, [(a + b) / 2 for a, b in zip(row, rest[0], strict=True)], values)
            odd = _combine(builder, [(a - b) / 2 for a, b in zip(row, rest[0], strict=True)], values)
            results += builder.fadd(even, odd), builder.fsub(even, odd)
        else:
            results.append(_combine(builder, row, values))
    return results


@intrinsic(prefer_literal=True)
def _transform(typing: Any, scheme: Any, role: Any, window: Any) -> Any:
    """M @ window @ M.T, unrolled, for one of a scheme's matrices."""
    side = isqrt(len(window))
    matrix = _matrix(scheme.literal_value, role.literal_value, side)

    def body(builder: Any, _: Any, __: Any, values: Any) -> Any:
        values = cgutils.unpack_tuple(builder, values)
        rows = [_apply(builder, matrix, values[start : start + side]) for start in range(0, side * side, side)]
        columns = [_apply(builder, matrix, list(column)) for column in zip(*rows, strict=True)]
        return [value for row in zip(*columns, strict=True) for value in row]

    return define(types.UniTuple(Vector, len(matrix) ** 2), [scheme, role, window], body)


@inlined
def _whole(corner: int, row_step: int, column_step: int) -> tuple[int, ...]:
    """The place of a window that lies wholly in memory."""
    return corner, row_step, column_step, 0, 8, 0, 8


@inlined
def corner_of(tile: int, side: int, height: int, width: int) -> tuple[int, int, int]:
    """The image, top row and left column of a tile."""
    across, down = (width + side - 1) // side, (height + side - 1) // side
    return tile // (across * down), tile // across % down * side, tile % across * side


@inlined
def _next(image: int, top: int, left: int, side: int, height: int, width: int) -> tuple[int, int, int]:
    left += side
    if left >= width:
        top, left = top + side, 0
    if top >= height:
        image, top = image + 1, 0
    return image, top, left


class Transforms(NamedTuple):
    spread: Routine
    spread_tiles: Routine
    gather: Routine
    spread_weights: Routine
    gather_weights: Routine


def _spreader(index: int, role: int, halo: int) -> Routine:
    side, points = SCHEMES[index].tile, SCHEMES[index].points
    window = side + 2 * halo

    def spread(
        maps: Floats,
        gate: Floats,
        sums: Floats,
        height: int,
        width: int,
        channels: int,
        first_channel: int,
        count: int,
        first_tile: int,
        tiles: int,
        out: Floats,
        plane: int,
        pitch: int,
    ) -> None:
        """Values count only where `gate` is positive, and `sums` gains each channel's total."""
        image, top, left = corner_of(first_tile, side, height, width)
        zero = splat(0.0)
        for tile in range(tiles):
            y, x = top - halo, left - halo
            corner = ((image * height + y) * width + x) * channels + first_channel
            for c in range(0, count, LANES):
                place = (corner + c, width * channels, channels, -y, height - y, -x, width - x)
                values = load_window(window, maps, place, count - c)
                if role == INPUTS:
                    if given(gate):
                        values = where_above(load_window(window, gate, place, count - c), zero, values, zero)
                    if given(sums):
                        accumulate(sums, first_channel + c, LANES, _transform(index, CENTRE, values)[0])
                target = _whole(tile * pitch + c, points * plane, plane)
                store_window(out, target, LANES, _transform(index, role, values))
            image, top, left = _next(image, top, left, side, height, width)

    return Routine(spread)


@cache
def transforms(index: int) -> Transforms:
    """The routines for `SCHEMES[index]`. Its sizes and matrices are constants in their code."""
    scheme = SCHEMES[index]
    side, points, taps = scheme.tile, scheme.points, scheme.taps

    def gather(
        products: Floats,
        plane: int,
        pitch: int,
        scale: Floats,
        bias: Floats,
        relu: int,
        addend: Floats,
        maps: Floats,
        height: int,
        width: int,
        channels: int,
        first_channel: int,
        count: int,
        first_tile: int,
        tiles: int,
    ) -> None:
        image, top, left = corner_of(first_tile, side, height, width)
        floor = floor_of(relu)
        for tile in range(tiles):
            corner = ((image * height + top) * width + left) * channels + first_channel
            for c in range(0, count, LANES):
                source = _whole(tile * pitch + c, points * plane, plane)
                values = _transform(index, OUTPUTS, load_window(points, products, source, LANES))
                place = (corner + c, width * channels, channels, 0, height - top, 0, width - left)
                if given(scale):
                    values = fma(values, load(scale, first_channel + c, count - c), splat(0.0))
                if given(bias):
                    values = plus(values, load(bias, first_channel + c, count - c))
                if given(addend):
                    values = plus(values, load_window(side, addend, place, count - c))
                store_window(maps, place, count - c, at_least(values, floor))
            image, top, left = _next(image, top, left, side, height, width)

    def spread_weights(
        weights: Floats, row_step: int, tap_step: int, rows: int, count: int, out: Floats, plane: int, pitch: int
    ) -> None:
        for row in range(rows):
            for c in range(0, count, LANES):
                values = load_window(taps, weights, _whole(row * row_step + c, taps * tap_step, tap_step), count - c)
                target = _whole(row * pitch + c, points * plane, plane)
                store_window(out, target, LANES, _transform(index, WEIGHTS, values))

    def gather_weights(
        products: Floats,
        plane: int,
        pitch: int,
        weights: Floats,
        row_step: int,
        tap_step: int,
        rows: int,
        count: int,
        adds: int,
    ) -> None:
        for row in range(rows):
            for c in range(0, count, LANES):
                source = _whole(row * pitch + c, points * plane, plane)
                values = _transform(index, WEIGHTS_BACK, load_window(points, products, source, LANES))
                place = _whole(row * row_step + c, taps * tap_step, tap_step)
                if adds:
                    values = plus(values, load_window(taps, weights, place, count - c))
                store_window(weights, place, count - c, values)

    return Transforms(
        _spreader(index, INPUTS, (scheme.window - side) // 2),
        _spreader(index, OUTPUTS_BACK, 0),
        Routine(gather),
        Routine(spread_weights),
        Routine(gather_weights),
    )
