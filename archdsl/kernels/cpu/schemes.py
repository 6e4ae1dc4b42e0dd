"""Ways to convolve a tile with few multiplications.

Along one axis a scheme computes `outputs @ ((weights @ w) * (inputs @ x))`, so each *point* costs one
multiplication for each pair of channels. Applied along both axes, the points square.
"""

from collections.abc import Sequence
from math import isqrt
from typing import NamedTuple

import numpy as np
from numpy.polynomial.polynomial import polyfromroots

from .vectors import Vector, splat

Matrix = tuple[tuple[float, ...], ...]


class Scheme(NamedTuple):
    name: str
    inputs: Matrix  # points x window
    weights: Matrix  # points x taps
    outputs: Matrix  # tile x points

    def __repr__(self) -> str:
        return self.name

    @property
    def points(self) -> int:
        return len(self.inputs)

    @property
    def window(self) -> int:
        return len(self.inputs[0])

    @property
    def taps(self) -> int:
        return len(self.weights[0])

    @property
    def tile(self) -> int:
        return len(self.outputs)


def _matrix(rows: object) -> Matrix:
    return tuple(map(tuple, np.asarray(rows, dtype=float).tolist()))


def _winograd(roots: list[float]) -> Scheme:
    """F(m, 3) by interpolation at `roots` and at infinity."""
    tile = len(roots) - 1
    others = [roots[:i] + roots[i + 1 :] for i in range(len(roots))]
    inputs = [[*polyfromroots(rest), 0] for rest in others] + [polyfromroots(roots)]
    scales = [np.prod([root - other for other in rest]) for root, rest in zip(roots, others, strict=True)]
    weights = [[root**tap / scale for tap in range(3)] for root, scale in zip(roots, scales, strict=True)]
    outputs = [[*(root**i for root in roots), i == tile - 1] for i in range(tile)]
    return Scheme(f"winograd {tile}x{tile}", _matrix(inputs), _matrix([*weights, [0, 0, 1]]), _matrix(outputs))


# These roots round about half as badly as the usual 1 and 2.
WINOGRAD_4 = _winograd([0, 0.625, -0.625, 1.5, -1.5])
WINOGRAD_2 = _winograd([0, 1, -1])
# A whole 2x2 map: the taps that fall on padding are dropped, and Karatsuba's trick saves one more point.
LIVE_TAPS_2 = Scheme(
    "live taps 2x2",
    _matrix([[1, 1], [0, 1], [1, 0]]),
    _matrix([[0, 1, 0], [0, -1, 1], [1, -1, 0]]),
    _matrix([[1, 1, 0], [1, 0, 1]]),
)
LIVE_TAPS_1 = Scheme("live taps 1x1", ((1.0,),), ((0.0, 1.0, 0.0),), ((1.0,),))


def transposed(matrix: Matrix) -> Matrix:
    return tuple(zip(*matrix, strict=True))


def _combine(factors: Sequence[float], values: list[Vector]) -> Vector:
    result = None
    for factor, value in sorted(zip(factors, values, strict=True), key=lambda term: term[0] != 1):
        if factor and result is None:
            result = value if factor == 1 else factor * value
        elif factor and result is not None:
            result = result + value if factor == 1 else result - value if factor == -1 else result + factor * value
    return splat(0) if result is None else result


def _are_mirrored(first: Sequence[float], second: Sequence[float]) -> bool:
    return sum(map(bool, first)) > 2 and all(abs(abs(a) - abs(b)) < 1e-12 for a, b in zip(first, second, strict=True))


def _apply(matrix: Matrix, values: list[Vector]) -> list[Vector]:
    """matrix @ values. The roots r and -r give two rows, or two columns, that share their even and odd parts."""
    rows, values = [list(row) for row in matrix], list(values)
    for j in range(1, len(values) - 1, 2):
        if _are_mirrored([row[j] for row in rows], [row[j + 1] for row in rows]):
            values[j : j + 2] = values[j] + values[j + 1], values[j] - values[j + 1]
            for row in rows:
                row[j : j + 2] = (row[j] + row[j + 1]) / 2, (row[j] - row[j + 1]) / 2
    results: list[Vector] = []
    while len(results) < len(rows):
        row, *rest = rows[len(results) :]
        if rest and _are_mirrored(row, rest[0]):
            even = _combine([(a + b) / 2 for a, b in zip(row, rest[0], strict=True)], values)
            odd = _combine([(a - b) / 2 for a, b in zip(row, rest[0], strict=True)], values)
            results += even + odd, even - odd
        else:
            results.append(_combine(row, values))
    return results


def transform(matrix: Matrix, window: list[Vector]) -> list[Vector]:
    """matrix @ window @ matrix.T, unrolled. A window is a square of vectors, row by row."""
    side = isqrt(len(window))
    rows = [_apply(matrix, window[start : start + side]) for start in range(0, side * side, side)]
    columns = [_apply(matrix, list(column)) for column in zip(*rows, strict=True)]
    return [value for row in zip(*columns, strict=True) for value in row]
