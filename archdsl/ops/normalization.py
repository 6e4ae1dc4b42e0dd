"""Ops that rescale by statistics."""

from ..diagnostics import error
from ..ir import Shape
from ..ir.shape import SPATIAL
from .arguments import Axis, Flag, Fraction, Positive, axis_of
from .base import Op
from .code import Call, Setting, helper, width


class BatchNorm(Op, name="batchnorm"):
    """Batch normalisation of each channel."""

    family = "norm"
    output_is_scratch = True

    def __init__(self, x: Shape, eps: Positive = 1e-5, momentum: Fraction = 0.1, affine: Flag = True) -> None:
        if x.channel_axis != 0 or x.rank > 4:
            raise error("shape", f"batchnorm needs channels first and at most 3 more axes, but its input is {x}")
        self.shape, self.eps, self.momentum, self.affine = x, eps, momentum, affine
        self.parameters = 2 * x.dims[0] * affine

    def module(self) -> Call:
        return Call(
            f"nn.BatchNorm{max(1, self.shape.rank - 1)}d",
            width("channels", self.shape.dims[0]),
            Setting("eps", self.eps, 1e-5),
            Setting("momentum", self.momentum, 0.1),
            Setting("affine", self.affine, True),
        )


NORMALIZE = helper("""
class Normalize(nn.Module):
    def __init__(self, p: float, dim: int, eps: float) -> None:
        super().__init__()
        self.p, self.dim, self.eps = p, dim, eps

    def forward(self, x: Tensor) -> Tensor:
        return F.normalize(x, self.p, self.dim, self.eps)
""")


class Normalize(Op, name="normalize"):
    """Divides by the p-norm along an axis, by default the channels."""

    family = "norm"

    def __init__(self, x: Shape, p: Positive = 2, axis: Axis = None, eps: Positive = 1e-12) -> None:
        self.shape, self.p, self.axis, self.eps = x, p, axis_of(axis, x), eps
        self.mixes_positions = x.roles[self.axis] == SPATIAL

    def module(self) -> Call:
        settings = {"p": self.p, "dim": self.axis + 1, "eps": self.eps}
        return Call(NORMALIZE, *(Setting(name, value, None) for name, value in settings.items()))
