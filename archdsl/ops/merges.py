"""Ops that join branches."""

from functools import reduce

from ..diagnostics import ArchError, Diagnostic
from ..ir import Shape
from ..ir.shape import CHANNEL, OTHER
from .arguments import Axis, axis_of
from .base import MergeOp, mixing
from .code import Call, Setting, helper

ALONG_AXIS = '''
class {name}(nn.ModuleList):
    """Runs each branch on the input and {verb} the results."""

    def __init__(self, *branches: nn.Module, dim: int = 1) -> None:
        super().__init__(branches)
        self.dim = dim

    def forward(self, x: Tensor) -> Tensor:
        return torch.{function}([branch(x) for branch in self], self.dim)
'''
ELEMENTWISE = '''
class {name}(nn.ModuleList):
    """Runs each branch on the input and {verb} the results."""

    def __init__(self, *branches: nn.Module) -> None:
        super().__init__(branches)

    def forward(self, x: Tensor) -> Tensor:
        total, *others = (branch(x) for branch in self)
        for other in others:
            total = total {sign} other
        return total
'''


def mismatch(requirement: str, xs: tuple[Shape, ...]) -> ArchError:
    notes = tuple(f"branch {number} gives {x}" for number, x in enumerate(xs[:12], 1))
    hint = None
    if len({x.rank for x in xs}) == 1 and all(x.size for x in xs):
        if len({x.size for x in xs}) > 1:
            hint = "the sizes differ: check each branch's padding and stride"
        elif len({x.channels for x in xs}) > 1:
            hint = f"the widths differ: conv({max(x.channels or 1 for x in xs)}, 1) would widen the narrower"
    return ArchError(Diagnostic("merge", requirement, hint=hint, notes=notes))


class AlongAxis(MergeOp):
    keeps_input = False
    axis: int
    function: str

    def module(self) -> Call:
        return Call(str(self.class_name), Setting("dim", self.axis + 1, 1))

    def expression(self, *inputs: str) -> str:
        return f"torch.{self.function}([{', '.join(inputs)}], dim={self.axis + 1})"


class Concat(AlongAxis, name="concat"):
    """Joins the branches along an axis, by default the channels."""

    function = "cat"
    class_name = helper(ALONG_AXIS.format(name="Concat", verb="concatenates", function=function))

    def __init__(self, xs: tuple[Shape, ...], axis: Axis = None) -> None:
        self.axis = axis_of(axis, xs[0])
        if any(x.rank != xs[0].rank or x.resized(self.axis, 0).dims != xs[0].resized(self.axis, 0).dims for x in xs):
            raise mismatch(f"concat needs shapes that differ only along axis {self.axis}", xs)
        self.shape = xs[0].resized(self.axis, sum(x.dims[self.axis] for x in xs))


class Stack(AlongAxis, name="stack"):
    """Lays branches of one shape along a new axis."""

    function = "stack"
    class_name = helper(ALONG_AXIS.format(name="Stack", verb="stacks", function=function))

    def __init__(self, xs: tuple[Shape, ...], axis: Axis = 0) -> None:
        dims, roles = xs[0]
        if any(x.dims != dims for x in xs):
            raise mismatch("stack needs equal shapes", xs)
        at = self.axis = axis_of(axis, Shape((len(xs), *dims), OTHER + roles))
        self.shape = Shape((*dims[:at], len(xs), *dims[at:]), roles[:at] + OTHER + roles[at:])
        self.carries = (tuple(axis + (axis >= at) for axis in range(len(dims))),) * len(xs)


class Elementwise(MergeOp):
    sign: str

    def __init__(self, xs: tuple[Shape, ...]) -> None:
        if any(x.rank != xs[0].rank for x in xs):
            raise mismatch(f"{self.name} needs shapes of equal rank", xs)
        axes = list(zip(*(x.dims for x in xs), strict=True))
        if any(len(set(lengths) - {1}) > 1 for lengths in axes):
            raise mismatch(f"{self.name} needs each axis to be equal or of length 1", xs)
        roles = max((x.roles for x in xs), key=lambda roles: CHANNEL in roles)
        self.shape = Shape(tuple(map(max, axes)), roles)

    def expression(self, *inputs: str) -> str:
        return f" {self.sign} ".join(inputs)


class Add(Elementwise, name="add"):
    """Sums the branches. Axes of length 1 broadcast."""

    sign, keeps_input = "+", False
    class_name = helper(ELEMENTWISE.format(name="Add", verb="adds", sign=sign))


class Mul(Elementwise, name="mul"):
    """Multiplies the branches. Axes of length 1 broadcast."""

    sign = "*"
    class_name = helper(ELEMENTWISE.format(name="Mul", verb="multiplies", sign=sign))


class Sub(Elementwise, name="sub"):
    """The first branch minus the others."""

    sign, keeps_input = "-", False
    class_name = helper(ELEMENTWISE.format(name="Sub", verb="subtracts", sign=sign))


class Div(Elementwise, name="div"):
    """The first branch divided by the others."""

    sign = "/"
    class_name = helper(ELEMENTWISE.format(name="Div", verb="divides", sign=sign))


class Maximum(Elementwise, name="maximum"):
    """The largest of the branches, value by value."""

    def expression(self, *inputs: str) -> str:
        return reduce("torch.maximum({}, {})".format, inputs)


class Minimum(Elementwise, name="minimum"):
    """The smallest of the branches, value by value."""

    def expression(self, *inputs: str) -> str:
        return reduce("torch.minimum({}, {})".format, inputs)


class Power(Elementwise, name="power"):
    """The first branch to the power of the second, which may be learned."""

    sign, keeps_output = "**", True

    def __init__(self, xs: tuple[Shape, ...]) -> None:
        if len(xs) != 2:
            raise mismatch("power needs a base and then an exponent", xs)
        super().__init__(xs)


class Where(Elementwise, name="where"):
    """The second branch where the first is not zero, and elsewhere the third."""

    keeps_input = False

    def __init__(self, xs: tuple[Shape, ...]) -> None:
        if len(xs) != 3:
            raise mismatch("where needs a mask and then two branches to choose from", xs)
        super().__init__(xs)

    def expression(self, *inputs: str) -> str:
        return "torch.where({} != 0, {}, {})".format(*inputs)


WEIGHTED_SUM = helper('''
def weighted_sum(stacked: Tensor, weights: Tensor) -> Tensor:
    """Sums a (batch, kinds, ...) tensor over its kinds, with (batch, kinds) weights."""
    weights = weights.to(stacked.dtype).view(*weights.shape, *[1] * (stacked.ndim - 2))
    return (stacked * weights).sum(1, dtype=stacked.dtype)
''')
WEIGHTED_SUM_MODULE = helper('''
class WeightedSum(nn.ModuleList):
    """Sums the first branch's result over its kinds, with weights from the second."""

    def __init__(self, stacked: nn.Module, weights: nn.Module) -> None:
        super().__init__([stacked, weights])

    def forward(self, x: Tensor) -> Tensor:
        return weighted_sum(self[0](x), self[1](x))
''')


class WeightedSum(MergeOp, name="weighted_sum"):
    """Sums the first branch over its first axis, with one weight from the second branch for each entry."""

    class_name = WEIGHTED_SUM_MODULE

    def __init__(self, xs: tuple[Shape, ...]) -> None:
        if len(xs) != 2 or xs[1].rank != 1 or xs[0].dims[:1] != xs[1].dims:
            raise mismatch("weighted_sum needs a stack of n tensors and then n weights", xs)
        self.shape = xs[0].keeping(list(range(1, xs[0].rank)))
        self.carries = (*mixing(xs[0], 0, drops=True), (None,))

    def expression(self, *inputs: str) -> str:
        return f"{WEIGHTED_SUM}({inputs[0]}, {inputs[1]})"
