"""Ops that keep the shape and work value by value."""

from typing import Annotated, ClassVar

from ..diagnostics import error
from ..ir import Shape
from ..ir.lengths import is_measured
from .arguments import Axis, Flag, MaybeNumber, Number, axis_of, one_of
from .base import Op, mixing, require_channels_first
from .code import Call, Setting, function_module, length_code, width


class Activation(Op):
    """An op with no arguments. `torch` names its module, and then the same as a function."""

    torch: ClassVar[tuple[str, str]]

    def module(self) -> Call:
        return Call(self.torch[0])

    def expression(self, *inputs: str) -> str:
        return f"{self.torch[1]}({inputs[0]})"


class DerivedFromOutput(Activation):
    """An activation whose gradient follows from its output."""

    keeps_input, keeps_output = False, True


class Relu(DerivedFromOutput, name="relu"):
    """max(x, 0)."""

    torch = "nn.ReLU", "F.relu"

    def module_in_place(self) -> Call:
        return Call("nn.ReLU", Setting("inplace", True, False))


class Sigmoid(DerivedFromOutput, name="sigmoid"):
    """1 / (1 + exp(-x))."""

    torch = "nn.Sigmoid", "torch.sigmoid"


class Tanh(DerivedFromOutput, name="tanh"):
    """The hyperbolic tangent."""

    torch = "nn.Tanh", "torch.tanh"


class Exp(DerivedFromOutput, name="exp"):
    """e to the power x."""

    torch = function_module("Exp", "x.exp()"), "torch.exp"


class Relu6(Activation, name="relu6"):
    """x, clipped to the range 0 to 6."""

    torch = "nn.ReLU6", "F.relu6"


class Silu(Activation, name="silu"):
    """x * sigmoid(x), also called swish."""

    torch = "nn.SiLU", "F.silu"


class Selu(Activation, name="selu"):
    """The scaled exponential linear unit."""

    torch = "nn.SELU", "F.selu"


class Mish(Activation, name="mish"):
    """x * tanh(softplus(x))."""

    torch = "nn.Mish", "F.mish"


class Softplus(Activation, name="softplus"):
    """log(1 + exp(x))."""

    torch = "nn.Softplus", "F.softplus"


class Hardswish(Activation, name="hardswish"):
    """x * hardsigmoid(x)."""

    torch = "nn.Hardswish", "F.hardswish"


class Hardsigmoid(Activation, name="hardsigmoid"):
    """relu6(x + 3) / 6."""

    torch = "nn.Hardsigmoid", "F.hardsigmoid"


class Abs(Activation, name="abs"):
    """The absolute value."""

    torch = function_module("Abs", "x.abs()"), "torch.abs"


class Log(Activation, name="log"):
    """The natural logarithm."""

    torch = function_module("Log", "x.log()"), "torch.log"


class Sin(Activation, name="sin"):
    """The sine."""

    torch = function_module("Sin", "x.sin()"), "torch.sin"


class Cos(Activation, name="cos"):
    """The cosine."""

    torch = function_module("Cos", "x.cos()"), "torch.cos"


class Erf(Activation, name="erf"):
    """The error function."""

    torch = function_module("Erf", "x.erf()"), "torch.erf"


class Detach(Activation, name="detach"):
    """Passes its input on, and no gradient back."""

    keeps_input, is_view = False, True
    torch = function_module("Detach", "x.detach()"), "torch.detach"

    def expression(self, *inputs: str) -> str:
        return f"{inputs[0]}.detach()"


class Tuned(Op):
    """An activation with settings."""

    call: Call

    def module(self) -> Call:
        return self.call

    def caption(self) -> str:
        return " ".join([self.name, *(f"{part.value:g}" for part in self.call.parts if _is_number(part))])  # type: ignore[union-attr]


def _is_number(part: Call | Setting) -> bool:
    return isinstance(part, Setting) and type(part.value) in (int, float) and not part.is_width


class Gelu(Tuned, name="gelu"):
    """The Gaussian error linear unit."""

    def __init__(self, x: Shape, approximate: Annotated[str, one_of("none", "tanh")] = "none") -> None:
        self.shape, self.call = x, Call("nn.GELU", Setting("approximate", approximate, "none"))


class LeakyRelu(Tuned, name="leaky_relu"):
    """x where it is positive, and `negative_slope * x` elsewhere."""

    def __init__(self, x: Shape, negative_slope: Number = 0.01) -> None:
        self.shape, self.call = x, Call("nn.LeakyReLU", Setting("negative_slope", negative_slope, 0.01))


class Prelu(Tuned, name="prelu"):
    """A leaky ReLU that learns its slope: one for all, or one for each channel."""

    def __init__(self, x: Shape, per_channel: Flag = False, init: Number = 0.25) -> None:
        self.shape, self.parameters = x, require_channels_first("prelu", x) if per_channel else 1
        self.call = Call("nn.PReLU", width("channels", self.parameters), Setting("init", init, 0.25))


class Elu(Tuned, name="elu"):
    """x where it is positive, and `alpha * (exp(x) - 1)` elsewhere."""

    def __init__(self, x: Shape, alpha: Number = 1.0) -> None:
        self.shape, self.call = x, Call("nn.ELU", Setting("alpha", alpha, 1.0))


class Hardtanh(Tuned, name="hardtanh"):
    """x, clipped to a range."""

    def __init__(self, x: Shape, min_val: Number = -1.0, max_val: Number = 1.0) -> None:
        if min_val >= max_val:
            raise error("argument", f"min_val must be below max_val, but they are {min_val} and {max_val}")
        self.shape, self.call = x, Call("nn.Hardtanh", Setting("min_val", min_val), Setting("max_val", max_val))


CLAMP = function_module("Clamp", "x.clamp(self.low, self.high)", low="float | None", high="float | None")


class Clamp(Tuned, name="clamp"):
    """x, raised to at least `min` and lowered to at most `max`."""

    def __init__(self, x: Shape, min: MaybeNumber = None, max: MaybeNumber = None) -> None:
        if min is max is None or (min is not None and max is not None and min > max):
            raise error("argument", "clamp needs a min, a max, or a min that is not above its max")
        self.shape, self.call = x, Call(CLAMP, Setting("low", min), Setting("high", max))


SCALE = function_module("Scale", "x * self.factor", factor="float")
SHIFT = function_module("Shift", "x + self.amount", amount="float")
POWER = function_module("Power", "x**self.exponent", exponent="float")


class Scale(Tuned, name="scale"):
    """Multiplies by a constant."""

    keeps_input = False
    follows_sizes = ("factor",)

    def __init__(self, x: Shape, factor: Number) -> None:
        self.shape, self.factor, self.call = x, factor, Call(SCALE, Setting("factor", factor))

    def expression(self, *inputs: str) -> str:
        factor = length_code(self.factor, inputs)
        return f"{inputs[0]} * ({factor})" if is_measured(self.factor) else f"{inputs[0]} * {factor}"


class Shift(Tuned, name="shift"):
    """Adds a constant."""

    keeps_input = False

    def __init__(self, x: Shape, amount: Number) -> None:
        self.shape, self.amount, self.call = x, amount, Call(SHIFT, Setting("amount", amount))

    def expression(self, *inputs: str) -> str:
        return f"{inputs[0]} {'-' if self.amount < 0 else '+'} {abs(self.amount)!r}"


class Power(Tuned, name="pow"):
    """Raises to a constant power. `power` takes a learned one."""

    def __init__(self, x: Shape, exponent: Number) -> None:
        self.shape, self.exponent, self.call = x, exponent, Call(POWER, Setting("exponent", exponent))

    def expression(self, *inputs: str) -> str:
        return f"{inputs[0]}**{self.exponent!r}"


class Softmax(Op, name="softmax"):
    """Positive values that sum to 1 along an axis, by default the channels."""

    keeps_input, keeps_output = False, True
    class_name = "nn.Softmax"

    def __init__(self, x: Shape, axis: Axis = None) -> None:
        self.shape, self.axis = x, axis_of(axis, x)
        self.carries = mixing(x, self.axis)

    def module(self) -> Call:
        return Call(self.class_name, Setting("dim", self.axis + 1, None))

    def expression(self, *inputs: str) -> str:
        return f"{inputs[0]}.{self.name}(dim={self.axis + 1})"


class LogSoftmax(Softmax, name="log_softmax"):
    """The logarithm of `softmax`."""

    class_name = "nn.LogSoftmax"
