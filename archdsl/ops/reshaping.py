"""Ops that rearrange or reduce axes."""

from ..diagnostics import error
from ..ir import Shape
from ..ir.shape import SPATIAL
from .arguments import Axes, Flag, axis_of
from .base import Op
from .code import Call, Setting, helper


class Identity(Op, name="identity"):
    """Passes its input on."""

    family = "shape"

    def module(self) -> Call:
        return Call("nn.Identity")

    def expression(self, *inputs: str) -> str:
        return inputs[0]


class Flatten(Op, name="flatten"):
    """Joins all axes into one."""

    family = "shape"

    def __init__(self, x: Shape) -> None:
        if not x.rank:
            raise error("shape", "flatten needs at least one axis, but its input is a scalar")
        self.shape = Shape.of_maps(x.values)
        self.mixes_positions = bool(x.size)

    def module(self) -> Call:
        return Call("nn.Flatten")

    def expression(self, *inputs: str) -> str:
        return f"{inputs[0]}.flatten(1)"


MEAN = helper("""
class Mean(nn.Module):
    def __init__(self, dim: tuple[int, ...], keepdim: bool = False) -> None:
        super().__init__()
        self.dim, self.keepdim = dim, keepdim

    def forward(self, x: Tensor) -> Tensor:
        return x.mean(self.dim, self.keepdim)
""")


class Mean(Op, name="mean"):
    """The mean over `axis`, or over every axis but `keep`."""

    family = "pool"

    def __init__(self, x: Shape, axis: Axes = None, keep: Axes = None, keepdim: Flag = False) -> None:
        given = keep if axis is None else axis
        if given is None or (axis is not None and keep is not None):
            raise error("argument", "mean takes either the axis to average or the one to keep", hint="mean(axis = 0)")
        named = {axis_of(item, x) for item in ((given,) if isinstance(given, int) else given)}
        self.axes = [index for index in range(x.rank) if (index in named) == (keep is None)]
        if not self.axes:
            raise error("argument", f"mean has no axis of {x} left to average")
        self.keepdim = keepdim
        self.mixes_positions = any(x.roles[index] == SPATIAL for index in self.axes)
        if keepdim:
            self.shape = Shape(tuple(1 if index in self.axes else dim for index, dim in enumerate(x.dims)), x.roles)
        else:
            self.shape = x.keeping([index for index in range(x.rank) if index not in self.axes])

    def module(self) -> Call:
        dims = tuple(index + 1 for index in self.axes)
        return Call(MEAN, Setting("dim", dims, None), Setting("keepdim", self.keepdim, False))
