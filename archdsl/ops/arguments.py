"""The kinds of value that ops accept. An op declares an argument by annotating it with one of these."""

from collections.abc import Callable
from typing import Annotated, Any, NamedTuple

from ..diagnostics import error
from ..ir import Shape
from ..ir.shape import SPATIAL


class Rule(NamedTuple):
    description: str
    accepts: Callable[[Any], bool]


def _whole(value: Any, least: int) -> bool:
    return type(value) is int and least <= value < 2**31


def _wholes(value: Any, least: int) -> bool:
    return _whole(value, least) or (type(value) is tuple and all(_whole(item, least) for item in value))


def _number(value: Any) -> bool:
    return type(value) in (int, float)


def is_extent(value: Any) -> bool:
    return _wholes(value, 1)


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
Whole = Annotated[int, Rule("a whole number", lambda v: type(v) is int)]
# An op whose only argument has this kind takes the numbers without brackets too.
Wholes = Annotated[tuple[int, ...], Rule("whole numbers", lambda v: type(v) is tuple and _wholes(v, -(2**31)))]
Flag = Annotated[bool, Rule("true or false", lambda v: type(v) is bool)]
Number = Annotated[float, Rule("a number", _number)]
MaybeNumber = Annotated[float | None, Rule("a number", lambda v: v is None or _number(v))]
Positive = Annotated[float, Rule("a number above 0", lambda v: _number(v) and v > 0)]
Fraction = Annotated[float, Rule("a number from 0 to 1", lambda v: _number(v) and 0 <= v <= 1)]
Axis = Annotated[int | None, Rule("an axis number", lambda v: v is None or type(v) is int)]
Axes = Annotated[Ints | None, Rule("an axis number or a list of them", lambda v: v is None or _wholes(v, -(2**31)))]


def one_of(*choices: str) -> Rule:
    return Rule(" or ".join(map(repr, choices)), lambda v: v in choices)


PLAIN_TYPES = {int: Whole, float: Number, bool: Flag, str: Annotated[str, Rule("a string", lambda v: type(v) is str)]}


def rule_of(annotation: Any) -> Rule:
    """A user's op may annotate with a plain type, or not at all."""
    rules = getattr(PLAIN_TYPES.get(annotation, annotation), "__metadata__", ())
    return rules[0] if rules else Rule("plain data", _is_data)


def _is_data(value: Any) -> bool:
    return all(map(_is_data, value)) if type(value) is tuple else value is None or type(value) in PLAIN_TYPES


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


def axes_of(axes: Ints, x: Shape) -> list[int]:
    return sorted({axis_of(axis, x) for axis in ((axes,) if isinstance(axes, int) else axes)})


def axes_in_order(name: str, value: Any, axes: Ints | None, x: Shape) -> dict[int, Any]:
    """An entry of `value`, or all of it if it is one number, for each of `axes`: by default, the spatial ones."""
    if axes is None:
        axes = tuple(axis for axis, role in enumerate(x.roles) if role == SPATIAL)
    chosen = [axis_of(axis, x) for axis in ((axes,) if isinstance(axes, int) else axes)]
    if not chosen or len(set(chosen)) < len(chosen):
        raise error("axis", f"{name} needs one or more different axes of {x}", hint="name them with axis = ...")
    if not isinstance(value, int) and len(value) != len(chosen):
        raise error("argument", f"{name} has {len(value)} entries for {len(chosen)} axes of {x}")
    return dict(zip(chosen, [value] * len(chosen) if isinstance(value, int) else value, strict=True))
