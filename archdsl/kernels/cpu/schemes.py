"""Ways to convolve a tile with few multiplications.

Along one axis a scheme computes `outputs @ ((weights @ w) * (inputs @ x))`, so each *point* costs one
multiplication for each pair of channels. Applied along both axes, the points square.
"""

from typing import NamedTuple

import numpy as np
from numpy.polynomial.polynomial import polyfromroots

Matrix = tuple[tuple[float, ...], ...]


class Scheme(NamedTuple):
    name: str
    inputs: Matrix  # points x window
    weights: Matrix  # points x taps
    outputs: Matrix  # tile x points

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
# A linear layer, which gains only the blocked matrix product.
PRODUCT = Scheme("blocked product", ((1.0,),), ((1.0,),), ((1.0,),))

SCHEMES = (WINOGRAD_4, WINOGRAD_2, LIVE_TAPS_2, LIVE_TAPS_1, PRODUCT)
