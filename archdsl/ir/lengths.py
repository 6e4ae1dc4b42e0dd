"""Numbers that remember where they came from, so that a module needn't freeze them."""

import re
from typing import Any

# Tensor 12 in a formula. In a layer's arguments, the number counts the layer's own inputs instead.
TENSOR = re.compile(r"\bt(\d+)\b")


class Measured:
    """A number worked out from tensors' lengths. `formula` is the Python expression that gives it at run time."""

    formula: str


class Length(Measured, int):
    pass


class Ratio(Measured, float):
    pass


class Classes(int):
    """The value of the network's parameter `classes`."""


def measured(value: float, formula: str) -> Any:
    number = Length(value) if isinstance(value, int) else Ratio(value)
    number.formula = formula
    return number


def plain(value: Any) -> Any:
    """`value` with ordinary numbers in it."""
    if type(value) is tuple:
        return tuple(map(plain, value))
    if isinstance(value, Length | Classes):
        return int(value)
    return float(value) if isinstance(value, Ratio) else value


def has_classes(value: Any) -> bool:
    return any(map(has_classes, value)) if type(value) is tuple else isinstance(value, Classes)


def is_measured(value: Any) -> bool:
    return any(map(is_measured, value)) if type(value) is tuple else isinstance(value, Measured)
