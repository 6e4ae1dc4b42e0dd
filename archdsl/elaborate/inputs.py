"""A network's `input`: the shapes that it means, and the smallest that would work."""

from bisect import bisect_left
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from ..diagnostics import Diagnostic, Source, Span, error
from ..ir import Shape
from ..ops.code import HELPERS, RESERVED, is_plain_name
from ..syntax import parse_expression
from .expressions import Evaluator
from .values import Scope, show


def input_shapes(text: str) -> dict[str, tuple[int, ...]]:
    """The shapes that the text of `--input` means."""
    source = Source("<input>", text)
    value = Evaluator().evaluate(parse_expression(source), Scope(source))
    return {name: shape.dims for name, shape in inputs_of(value, Span(source, 0, len(text))).items()}


def inputs_of(value: Any, span: Span) -> dict[str, Shape]:
    if not (type(value) is dict and len(value) > 1):
        return {"x": _input_shape(value, span)}
    for name in value:
        if not (type(name) is str and is_plain_name(name)) or name in RESERVED - {"x"} or name in HELPERS:
            raise error("input", f"{show(name)} can't name an input, as it isn't free to name a Python argument", span)
    return {name: _input_shape(size, span) for name, size in value.items()}


def _input_shape(value: Any, span: Span) -> Shape:
    dims = (value,) if type(value) is int else value
    if not (type(dims) is tuple and 1 <= len(dims) <= 4 and all(type(dim) is int and dim > 0 for dim in dims)):
        message = f"input must be channels and up to 3 spatial sizes, but got {show(value)}"
        raise error("input", message, span, "write it like 3x32x32, without the batch axis")
    return Shape.of_maps(*dims)


def smallest_input(shape: Shape, works: Callable[[tuple[int, ...]], bool]) -> Shape | None:
    """`shape` with each side raised to the least that works, found by doubling and then halving."""

    def raised(side: int) -> tuple[int, ...]:
        return shape.dims[0], *(max(side, length) for length in shape.size)

    least = min(shape.size, default=1)
    enough = next((least << doublings for doublings in range(1, 11) if works(raised(least << doublings))), None)
    if enough is None:
        return None
    sides = range(enough // 2 + 1, enough)
    return Shape.of_maps(*raised(sides.start + bisect_left(sides, True, key=lambda side: works(raised(side)))))


def misordered(inputs: Mapping[str, Shape], span: Span) -> Iterator[Diagnostic]:
    for dims, _ in inputs.values():
        if len(dims) == 3 and dims[0] == dims[1] > 4 and dims[2] in (1, 3):
            message = f"channels come first, so this is {dims[0]} maps of {dims[1]}x{dims[2]}"
            yield Diagnostic("input", message, span, f"did you mean {dims[2]}x{dims[0]}x{dims[1]}?", "warning")
