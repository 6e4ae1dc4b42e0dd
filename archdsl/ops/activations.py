"""Ops that keep the shape and have no weights."""

from typing import Annotated

from ..ir import Shape
from ..ir.shape import SPATIAL
from .arguments import Axis, Fraction, Number, axis_of, one_of
from .base import Op
from .code import Call, Setting, helper


class Activation(Op):
    family = "activation"
    class_name: str
    function: str

    def module(self) -> Call:
        return Call(f"nn.{self.class_name}")

    def expression(self, *inputs: str) -> str:
        return f"{self.function}({inputs[0]})"


class Relu(Activation, name="relu"):
    """max(x, 0)."""

    class_name, function = "ReLU", "F.relu"

    def module_in_place(self) -> Call:
        return Call("nn.ReLU", Setting("inplace", True, False))


class Sigmoid(Activation, name="sigmoid"):
    """1 / (1 + exp(-x))."""

    class_name, function = "Sigmoid", "torch.sigmoid"


class Tanh(Activation, name="tanh"):
    """The hyperbolic tangent."""

    class_name, function = "Tanh", "torch.tanh"


class Silu(Activation, name="silu"):
    """x * sigmoid(x)."""

    class_name, function = "SiLU", "F.silu"


class Gelu(Op, name="gelu"):
    """The Gaussian error linear unit."""

    family = "activation"

    def __init__(self, x: Shape, approximate: Annotated[str, one_of("none", "tanh")] = "none") -> None:
        self.shape, self.approximate = x, approximate

    def module(self) -> Call:
        return Call("nn.GELU", Setting("approximate", self.approximate, "none"))


class LeakyRelu(Op, name="leaky_relu"):
    """x where it is positive, and `negative_slope * x` elsewhere."""

    family = "activation"

    def __init__(self, x: Shape, negative_slope: Number = 0.01) -> None:
        self.shape, self.slope = x, negative_slope

    def module(self) -> Call:
        return Call("nn.LeakyReLU", Setting("negative_slope", self.slope, 0.01))


class Softmax(Op, name="softmax"):
    """Positive values that sum to 1 along an axis, by default the channels."""

    family = "activation"

    def __init__(self, x: Shape, axis: Axis = None) -> None:
        self.shape, self.axis = x, axis_of(axis, x)
        self.mixes_positions = x.roles[self.axis] == SPATIAL

    def module(self) -> Call:
        return Call("nn.Softmax", Setting("dim", self.axis + 1, None))

    def expression(self, *inputs: str) -> str:
        return f"{inputs[0]}.softmax(dim={self.axis + 1})"


SCALE = helper("""
class Scale(nn.Module):
    def __init__(self, factor: float) -> None:
        super().__init__()
        self.factor = factor

    def forward(self, x: Tensor) -> Tensor:
        return x * self.factor
""")


class Scale(Op, name="scale"):
    """Multiplies by a constant."""

    family = "activation"

    def __init__(self, x: Shape, factor: Number) -> None:
        self.shape, self.factor = x, factor

    def module(self) -> Call:
        return Call(SCALE, Setting("factor", self.factor))

    def caption(self) -> str:
        return f"scale {self.factor:g}"


class Dropout(Op, name="dropout"):
    """In training, zeroes each value with probability `p` and scales the rest up."""

    family = "noise"

    def __init__(self, x: Shape, p: Fraction = 0.5) -> None:
        self.shape, self.p = x, p

    def module(self) -> Call:
        return Call("nn.Dropout", Setting("p", self.p))

    def caption(self) -> str:
        return f"dropout {self.p:g}"
