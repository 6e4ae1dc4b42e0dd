"""Values that have not been computed yet. They are computed where a kernel needs them, inside its formulas."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from ...kernels.cpu.formulas import View
from ...kernels.cpu.program import Extent

if TYPE_CHECKING:
    from .schedule import Epilogue

SCALAR = Extent(1, 1, 1)
Position = tuple[int, ...]


class Stored(NamedTuple):
    view: View
    position: Position  # in the schedule, from which on it can be read
    epilogue: "Epilogue | None" = None  # the one that writes it value by value, if one does


@dataclass(eq=False, slots=True)
class Expression:
    """`op` is one of a formula's, "leaf" for what only memory holds, or "same" for its operand in a larger extent."""

    op: str
    extent: Extent
    dtype: torch.dtype = torch.float32  # in which it would be stored
    operands: tuple["Expression", ...] = ()
    detail: Any = None
    depends_on: int = 0  # a bit for each input that needs a gradient
    stored: Stored | None = None

    @property
    def channels(self) -> int:
        return self.extent.channels


def constant(number: float) -> Expression:
    return Expression("constant", SCALAR, detail=float(number))


def dependencies(expressions: Iterable[Expression]) -> int:
    """The bits of all the inputs that any of them depends on."""
    bits = 0
    for x in expressions:
        bits |= x.depends_on
    return bits


def combined(op: str, *operands: Expression, detail: Any = None) -> Expression:
    extent = Extent(*map(max, zip(*(operand.extent for operand in operands), strict=True)))
    types = {operand.dtype for operand in operands if operand.extent == extent}
    dtype = types.pop() if len(types) == 1 else torch.float32
    return Expression(op, extent, dtype, operands, detail, dependencies(operands))


def unstored(x: Expression) -> tuple[list[Expression], list[Expression]]:
    """What computing `x` in its own extent takes: the steps, and the expressions that they read."""
    steps: dict[Expression, None] = {}
    reads: dict[Expression, None] = {}
    pending = [x]
    while pending:
        each = pending.pop()
        if each.op == "constant":
            continue
        if each.stored or each.extent != x.extent:
            reads[each] = None
        elif each not in steps:
            steps[each] = None
            pending += each.operands
    return list(steps), list(reads)


def maps_in(x: Expression) -> int:
    """How many buffers of its own size computing `x` reads."""
    return sum(each.extent == x.extent for each in unstored(x)[1])
