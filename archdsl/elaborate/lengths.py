"""Carries a tensor's lengths through arithmetic, and into the layers that follow them at run time."""

import ast
from collections.abc import Sequence
from typing import Any

from ..ir import Shape
from ..ir.lengths import TENSOR, Measured, is_measured, measured
from ..ir.shape import CHANNEL
from ..ops import Op
from .budget import over_limit

LONGEST_FORMULA = 1000
# The built-in functions of numbers, as generated code calls them.
IN_PYTHON = {name: name for name in ("abs", "int", "max", "min", "round", "sum")} | {
    name: f"math.{name}" for name in ("ceil", "floor", "sqrt")
}


class Lengths:
    """Which lengths of each tensor may change with the size of the input."""

    def __init__(self, inputs: Sequence[Shape]) -> None:
        self.fixed = {tensor for tensor, shape in enumerate(inputs) if not shape.size}  # none may
        self.loose_channels: set[int] = set()  # even the channels may, as a reshape has regrouped them

    def add(self, tensor: int, op: Op, inputs: Sequence[int], before: Shape) -> None:
        is_regrouped = op.regroups and op.shape.channels != before.channels
        if is_regrouped or not (op.parameters or self.loose_channels.isdisjoint(inputs)):
            self.loose_channels.add(tensor)
        is_vector = op.shape.roles == CHANNEL and tensor not in self.loose_channels
        if is_vector or self.fixed.issuperset(inputs) or not op.reads_input:
            self.fixed.add(tensor)

    def of(self, tensor: int, shape: Shape) -> tuple[int, ...]:
        if tensor in self.fixed:
            return shape.dims
        channels = None if tensor in self.loose_channels else shape.channel_axis
        return tuple(
            dim if axis == channels else measured(dim, f"t{tensor}.shape[{axis - shape.rank}]")
            for axis, dim in enumerate(shape.dims)
        )


def _formula(value: Any) -> str:
    if type(value) is tuple:
        return f"[{', '.join(map(_formula, value))}]"
    return value.formula if isinstance(value, Measured) else f"({value!r})"


def _derived(result: Any, formula: str) -> Any:
    if len(formula) > LONGEST_FORMULA:
        raise over_limit(f"this size takes a formula of more than the limit of {LONGEST_FORMULA:,} characters")
    return measured(result, formula)


def of_operator(result: Any, sign: str, left: Any, right: Any) -> Any:
    if type(result) in (int, float) and is_measured((left, right)):
        return _derived(result, f"({_formula(left)} {sign} {_formula(right)})")
    return result


def of_function(result: Any, name: str, arguments: Sequence[Any]) -> Any:
    if name in IN_PYTHON and isinstance(result, int | float) and is_measured(tuple(arguments)):
        return _derived(result, f"{IN_PYTHON[name]}({', '.join(map(_formula, arguments))})")
    return result


def bound(value: Any, inputs: list[int]) -> Any:
    """`value` with formulas in terms of a layer's `inputs`, which gain the tensors that they lack."""
    if type(value) is tuple:
        return tuple(bound(item, inputs) for item in value)
    if not isinstance(value, Measured):
        return int(value) if type(value) is not bool and isinstance(value, int) else value
    inputs += [tensor for tensor in dict.fromkeys(map(int, TENSOR.findall(value.formula))) if tensor not in inputs]
    formula = TENSOR.sub(lambda found: f"t{inputs.index(int(found[1]))}", value.formula)
    return measured(value, ast.unparse(ast.parse(formula)))  # type: ignore[arg-type]
