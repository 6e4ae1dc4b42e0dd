"""The kinds of value that ops accept. An op declares an argument by annotating it with one of these."""

from collections.abc import Callable
from typing import Annotated, Any, NamedTuple

from ..diagnostics import error
from ..ir import Shape

SCHEMES = ("torch", "xavier", "kaiming")


class Rule(NamedTuple):
    description: str
    accepts: Callable[[Any], bool]


def _whole(value: Any, least: int) -> bool:
    return type(value) is int and least <= value < 2**31


def _wholes(value: Any, least: int) -> bool:
    return _whole(value, least) or (type(value) is tuple and all(_whole(item, least) for item in value))


def _number(value: Any) -> bool:
    return type(value) in (int, float)


Ints = int | tuple[int, ...]

Count = Annotated[int, Rule("a whole number above 0", lambda v: _whole(v, 1))]
Extent = Annotated[Ints, Rule("a whole number above 0, or one for each axis", lambda v: _wholes(v, 1))]
Stride = Annotated[
    Ints | None, Rule("a whole number above 0, or one for each axis", lambda v: v is None or _wholes(v, 1))
]
Padding = Annotated[
    Ints | str,
    Rule("a whole number, one for each axis, 'same' or 'valid'", lambda v: v in ("same", "valid") or _wholes(v, 0)),
]
Flag = Annotated[bool, Rule("true or false", lambda v: type(v) is bool)]
Number = Annotated[float, Rule("a number", _number)]
Positive = Annotated[float, Rule("a number above 0", lambda v: _number(v) and v > 0)]
Fraction = Annotated[float, Rule("a number from 0 to 1", lambda v: _number(v) and 0 <= v <= 1)]
Axis = Annotated[int | None, Rule("an axis number", lambda v: v is None or type(v) is int)]
Axes = Annotated[Ints | None, Rule("an axis number or a list of them", lambda v: v is None or _wholes(v, -(2**31)))]


def one_of(*choices: str) -> Rule:
    return Rule(" or ".join(map(repr, choices)), lambda v: v in choices)


Scheme = Annotated[str, one_of(*SCHEMES)]


def each_axis(name: str, value: Ints, x: Shape) -> tuple[int, ...]:
    """One number for each spatial axis of `x`."""
    count = len(x.size)
    if isinstance(value, int):
        return (value,) * count
    if len(value) != count:
        raise error("argument", f"{name} has {len(value)} numbers, but the input {x} has {count} spatial axes")
    return value


def axis_of(axis: int | None, x: Shape) -> int:
    """`axis` counted from the front; by default, the channel axis."""
    if axis is None:
        axis = x.channel_axis or 0
    if not -x.rank <= axis < x.rank:
        raise error("axis", f"the shape {x} has no axis {axis}", hint="axes count from 0, without the batch axis")
    return axis % x.rank
