"""Each activation with its gradient, written once. Any prologue or epilogue can hold any of them.

An entry has the name and the settings of its function in `torch.nn.functional` or `torch`.
"""

from collections.abc import Callable
from math import pi, sqrt
from typing import NamedTuple

from . import elementary
from .elementary import bounded_exp, expm1, normal, power, sigmoid, softplus, tanh
from .vectors import Vector, at_least, at_most, where

SELU_SCALE, SELU_ALPHA = 1.0507009873554805, 1.6732632423543772
GELU_SCALE, GELU_CUBE = 2 * sqrt(2 / pi), 0.044715


class Activation(NamedTuple):
    value: Callable[..., Vector]  # of x and the settings
    gradient: Callable[..., Vector]  # of the output's gradient, x and the settings
    settings: dict[str, object] = {}  # noqa: RUF012 (never changed); with their defaults
    from_output: bool = False  # whether `gradient` takes the output in place of x, which then needn't be kept


def _hardtanh(x: Vector, low: float, high: float) -> Vector:
    return at_most(at_least(x, low), high)


def _between(g: Vector, x: Vector, low: float, high: float) -> Vector:
    return where((x <= low) | (x >= high), 0, g)


def _hardsigmoid(x: Vector) -> Vector:
    return _hardtanh(x * (1 / 6) + 0.5, 0, 1)


def _silu_gradient(g: Vector, x: Vector) -> Vector:
    gate = sigmoid(x)
    return g * gate * (1 + x * (1 - gate))


def _gelu_gate(x: Vector, approximate: str) -> tuple[Vector, Vector]:
    """What x is multiplied by, and its slope."""
    if approximate == "none":
        return normal(x)
    gate = sigmoid(x * (x * x * (GELU_SCALE * GELU_CUBE) + GELU_SCALE))
    return gate, gate * (1 - gate) * (x * x * (3 * GELU_SCALE * GELU_CUBE) + GELU_SCALE)


def _gelu_gradient(g: Vector, x: Vector, approximate: str) -> Vector:
    gate, slope = _gelu_gate(x, approximate)
    return g * (gate + x * slope)


def _mish_gradient(g: Vector, x: Vector) -> Vector:
    gate = tanh(softplus(x))
    return g * (gate + x * (1 - gate * gate) * sigmoid(x))


def _elu(x: Vector, alpha: float) -> Vector:
    return where(x > 0, x, alpha * expm1(x))


def _elu_gradient(g: Vector, x: Vector, alpha: float) -> Vector:
    return where(x > 0, g, g * alpha * bounded_exp(x))


ACTIVATIONS = {
    "relu": Activation(lambda x: at_least(x, 0), lambda g, y: where(y <= 0, 0, g), from_output=True),
    "relu6": Activation(lambda x: _hardtanh(x, 0, 6), lambda g, y: _between(g, y, 0, 6), from_output=True),
    "hardtanh": Activation(_hardtanh, _between, {"min_val": -1.0, "max_val": 1.0}),
    "leaky_relu": Activation(
        lambda x, slope: where(x > 0, x, x * slope),
        lambda g, x, slope: where(x > 0, g, g * slope),
        {"negative_slope": 0.01},
    ),
    "hardsigmoid": Activation(_hardsigmoid, lambda g, x: _between(g * (1 / 6), x, -3, 3)),
    "hardswish": Activation(
        lambda x: x * _hardsigmoid(x), lambda g, x: where(x <= -3, 0, where(x < 3, g * (x * (1 / 3) + 0.5), g))
    ),
    "sigmoid": Activation(sigmoid, lambda g, x: g * sigmoid(x) * (1 - sigmoid(x))),
    "tanh": Activation(tanh, lambda g, x: g * (1 - tanh(x) * tanh(x))),
    "silu": Activation(lambda x: x * sigmoid(x), _silu_gradient),
    "gelu": Activation(lambda x, form: x * _gelu_gate(x, form)[0], _gelu_gradient, {"approximate": "none"}),
    "mish": Activation(lambda x: x * tanh(softplus(x)), _mish_gradient),
    "softplus": Activation(
        lambda x, beta, limit: where(x * beta > limit, x, softplus(x * beta) * (1 / beta)),
        lambda g, x, beta, limit: where(x * beta > limit, g, g * sigmoid(x * beta)),
        {"beta": 1.0, "threshold": 20.0},
    ),
    "elu": Activation(_elu, _elu_gradient, {"alpha": 1.0}),
    "selu": Activation(
        lambda x: SELU_SCALE * _elu(x, SELU_ALPHA), lambda g, x: SELU_SCALE * _elu_gradient(g, x, SELU_ALPHA)
    ),
    "exp": Activation(elementary.exp, lambda g, x: g * elementary.exp(x)),
    "log": Activation(elementary.logarithm, lambda g, x: g / x),
    "abs": Activation(abs, lambda g, x: where(x > 0, g, where(x < 0, -g, 0))),
    "neg": Activation(lambda x: -x, lambda g, x: -g),
    "pow": Activation(power, lambda g, x, e: g * e * power(x, e - 1 if e else 0), {"exponent": None}),
    "clamp_min": Activation(at_least, lambda g, x, low: where(x >= low, g, 0), {"min": None}),
}
