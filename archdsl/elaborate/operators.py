"""What operators, indexing and built-in functions do to values."""

import math
import operator
from collections.abc import Callable
from functools import partial
from typing import Any

from ..diagnostics import error, suggest
from ..ops.initialization import normal
from .budget import MAX_WORK, over_limit
from .lengths import of_operator
from .values import Builtin, Tensor, show

BINARY: dict[str, Callable[[Any, Any], Any]] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": operator.truediv,
    "//": operator.floordiv,
    "%": operator.mod,
    "**": operator.pow,
    "==": operator.eq,
    "!=": operator.ne,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
    "in": lambda item, items: item in items,
    "not in": lambda item, items: item not in items,
}
ARITHMETIC = ("+", "-", "*", "/", "//", "%", "**")


def is_number(value: Any) -> bool:
    return isinstance(value, int | float)


def is_whole(value: Any) -> bool:
    return isinstance(value, int) and not isinstance(value, bool)


def _is_sequence(value: Any) -> bool:
    return type(value) in (tuple, str)


def binary(sign: str, left: Any, right: Any) -> Any:
    try:
        if sign in ARITHMETIC:
            _vet_arithmetic(sign, left, right)
        result = BINARY[sign](left, right)
    except TypeError:
        raise error("type", f"can't compute {show(left)} {sign} {show(right)}") from None
    except ZeroDivisionError:
        raise error("arithmetic", f"{show(left)} {sign} {show(right)} divides by zero") from None
    except OverflowError:
        raise over_limit("this number is too large") from None
    if isinstance(result, complex):
        raise error("arithmetic", f"{show(left)} {sign} {show(right)} is not a real number")
    return of_operator(result, sign, left, right)


def _vet_arithmetic(sign: str, left: Any, right: Any) -> None:
    """Refuse what Python would format, or take too long to compute."""
    if is_number(left) and is_number(right):
        if sign == "**" and abs(left) > 1 and right > 1024:
            raise OverflowError
    elif sign == "*" and (is_whole(left) or is_whole(right)):
        count, items = (left, right) if is_whole(left) else (right, left)
        if not _is_sequence(items):
            raise TypeError
        _vet_length(count * len(items))
    elif not (sign == "+" and _is_sequence(left) and _is_sequence(right)):
        raise TypeError


def _vet_length(length: int) -> None:
    if length > MAX_WORK:
        raise over_limit(f"this list would have more than the limit of {MAX_WORK:,} items")


def items_of(value: Any) -> tuple[Any, ...]:
    if type(value) not in (tuple, dict, str):
        hint = f"to count, write range({value})" if is_whole(value) else None
        raise error("type", f"expected a list, but got {show(value)}", hint=hint)
    return tuple(value)


def key_of(value: Any) -> Any:
    if not (value is None or is_number(value) or type(value) is str or type(value) is tuple):
        raise error("type", f"a key must be a string or a number, but got {show(value)}")
    return tuple(map(key_of, value)) if type(value) is tuple else value


def lookup(container: Any, key: Any) -> Any:
    if type(container) is dict and type(key) is not slice:
        if key_of(key) not in container:
            hint = suggest(str(key), [name for name in container if type(name) is str])
            raise error("key", f"there is no key {show(key)}", hint=hint)
        return container[key]
    if not _is_sequence(container):
        raise error("type", f"{show(container)} is not a list, so it can't be indexed")
    try:
        return container[key]
    except IndexError:
        raise error("index", f"index {key} is outside {show(container)}, which has {len(container)} items") from None
    except (TypeError, ValueError):
        raise error("type", "a list takes whole numbers as its index, and a slice can't step by 0") from None


def _range(*bounds: int) -> tuple[int, ...]:
    numbers = range(*bounds)
    _vet_length(len(numbers))
    return tuple(numbers)


def _round(number: float, digits: int | None = None) -> float:
    return round(number, digits if digits is None else max(-20, min(digits, 20)))


def _shape_of(tensor: Any) -> tuple[int, ...]:
    if not isinstance(tensor, Tensor):
        raise error("type", f"shape_of takes a reference such as @skip, but got {show(tensor)}")
    return tensor.lengths


FUNCTIONS: dict[str, Callable[..., Any]] = {
    "abs": abs,
    "ceil": math.ceil,
    "enumerate": lambda items, start=0: tuple(enumerate(items_of(items), start)),
    "floor": math.floor,
    "int": int,
    "len": lambda items: len(items_of(items)),
    "max": max,
    "min": min,
    "normal": partial(normal, "normal"),
    "range": _range,
    "reversed": lambda items: items_of(items)[::-1],
    "round": _round,
    "shape_of": _shape_of,
    "sqrt": math.sqrt,
    "sum": lambda items: sum(items_of(items)),
    "truncated_normal": partial(normal, "truncated_normal"),
    "zip": lambda *lists: tuple(zip(*map(items_of, lists), strict=False)),
}
CONSTANTS = {"true": True, "false": False, "none": None, "True": True, "False": False, "None": None}
BUILTINS = {**CONSTANTS, **{name: Builtin(name, function) for name, function in FUNCTIONS.items()}}
