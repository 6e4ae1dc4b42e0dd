"""exp, log and their kin on vectors, to about the last digit of a float32."""

from collections.abc import Sequence
from math import factorial, inf, log, nan, pi, sqrt

from .vectors import Vector, at_least, at_most, exponent_of, power_of_two, splat, where

# ln 2 in two parts, the first so short that its product with a whole exponent is exact.
LN2_HIGH = 0.693359375
LN2_LOW = log(2) - LN2_HIGH
# Abramowitz and Stegun, Handbook of Mathematical Functions, 7.1.26: erfc within 1.5e-7.
ERFC_SCALE = 0.3275911
ERFC_TERMS = (0.254829592, -0.284496736, 1.421413741, -1.453152027, 1.061405429)


def polynomial(x: Vector, coefficients: Sequence[float]) -> Vector:
    result = splat(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        result = result * x + coefficient
    return result


def _reduced(x: Vector) -> tuple[Vector, Vector]:
    """2^n and exp(r) - 1, where x = n ln 2 + r."""
    x = at_most(at_least(x, -87), 88)
    n = (x * (1 / log(2))).rounded()
    r = x - n * LN2_HIGH - n * LN2_LOW
    return power_of_two(n), r * polynomial(r, [1 / factorial(k) for k in range(1, 7)])


def bounded_exp(x: Vector) -> Vector:
    """It stops at the ends of float32's range, and reaches neither zero nor infinity."""
    scale, rest = _reduced(x)
    return scale * rest + scale


def exp(x: Vector) -> Vector:
    root = bounded_exp(x * 0.5)
    return root * root


def expm1(x: Vector) -> Vector:
    scale, rest = _reduced(x)
    return scale * rest + (scale - 1)


def sigmoid(x: Vector) -> Vector:
    return 1 / (1 + bounded_exp(-x))


def tanh(x: Vector) -> Vector:
    grown = expm1(2 * x)
    return grown / (grown + 2)


def log1p(x: Vector) -> Vector:
    """For x from 0 to 1, by the series of atanh."""
    s = x / (2 + x)
    return s * polynomial(s * s, [2 / k for k in range(1, 15, 2)])


def logarithm(x: Vector) -> Vector:
    shift = where(x < 1e-30, 64, where(x > 1e30, -64, 0))  # keeps the exponents below within range
    scaled = x * power_of_two(shift)
    n = exponent_of(scaled * sqrt(2))
    result = log1p(scaled * power_of_two(-n) - 1) + (n - shift) * log(2)
    return where(x > 0, where(x == inf, inf, result), where(x == 0, -inf, nan))


def softplus(x: Vector) -> Vector:
    return at_least(x, 0) + log1p(bounded_exp(-abs(x)))


def normal(x: Vector) -> tuple[Vector, Vector]:
    """The standard normal distribution's cumulative probability and its density."""
    bell = bounded_exp(x * x * -0.5)
    t = 1 / (abs(x) * (ERFC_SCALE / sqrt(2)) + 1)
    tail = t * polynomial(t, [term / 2 for term in ERFC_TERMS]) * bell
    return where(x < 0, tail, 1 - tail), bell * (1 / sqrt(2 * pi))


def power(x: Vector, exponent: float) -> Vector:
    if exponent < 0:
        return 1 / power(x, -exponent)
    if exponent in (0, 0.5, 1):
        return {0: lambda: splat(1), 0.5: x.sqrt, 1: lambda: x}[exponent]()
    if exponent != int(exponent):
        return exp(logarithm(x) * exponent)
    root = power(x, exponent // 2)
    return root * root * x if exponent % 2 else root * root
