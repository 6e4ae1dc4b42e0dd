"""Ops that multiply by learned weights."""

from math import prod

from ..diagnostics import error
from ..ir import Shape
from ..ir.shape import SPATIAL
from .arguments import Count, Extent, Flag, Padding, Scheme, each_axis
from .base import Op, Window, require_maps, slide
from .code import Call, Setting, helper, per_axis, width

INITIALIZER = """
def {name}(layer: nn.Module) -> nn.Module:
    nn.init.{fill}
    if layer.bias is not None:
        nn.init.zeros_(layer.bias)
    return layer
"""
INITIALIZERS = {
    "kaiming": helper(INITIALIZER.format(name="kaiming", fill='kaiming_normal_(layer.weight, nonlinearity="relu")')),
    "xavier": helper(INITIALIZER.format(name="xavier", fill="xavier_uniform_(layer.weight)")),
}


class Weighted(Op):
    output_is_scratch = True
    schemes: tuple[str, ...]  # those of a block's `init` that reach this op
    init: str

    def initialized(self, layer: Call) -> Call:
        return Call(INITIALIZERS[self.init], layer) if self.init in INITIALIZERS else layer


class Conv(Weighted, name="conv"):
    """A convolution over the input's 1, 2 or 3 spatial axes."""

    family = "convolution"
    schemes = ("kaiming", "xavier")

    def __init__(
        self,
        x: Shape,
        out_channels: Count,
        kernel_size: Extent,
        stride: Extent = 1,
        padding: Padding = 0,
        dilation: Extent = 1,
        groups: Count = 1,
        bias: Flag = True,
        init: Scheme = "torch",
    ) -> None:
        self.rank = require_maps("conv", x)
        self.in_channels, self.out_channels = x.dims[0], out_channels
        self.groups, self.bias, self.init = groups, bias, init
        self.kernel = each_axis("kernel_size", kernel_size, x)
        self.stride = each_axis("stride", stride, x)
        self.dilation = each_axis("dilation", dilation, x)
        if self.in_channels % groups or out_channels % groups:
            message = f"groups = {groups} must divide both {self.in_channels} input and {out_channels} output channels"
            raise error("argument", message)
        extents = [step * (taps - 1) + 1 for step, taps in zip(self.dilation, self.kernel, strict=True)]
        if padding == "same":
            if max(self.stride) > 1:
                raise error("argument", "padding = 'same' needs a stride of 1", hint="give the padding as a number")
            pads = [((extent - 1) // 2, extent // 2) for extent in extents]
        else:
            pads = [(pad, pad) for pad in each_axis("padding", 0 if isinstance(padding, str) else padding, x)]
        self.windows = tuple(Window(e, s, *pad) for e, s, pad in zip(extents, self.stride, pads, strict=True))
        self.shape = Shape.of_maps(out_channels, *slide("conv", x, self.windows))
        weights = out_channels * self.in_channels // groups * prod(self.kernel)
        self.parameters = weights + out_channels * bias
        self.macs = weights * prod(self.shape.size)

    def module(self) -> Call:
        even = all(window.before == window.after for window in self.windows)
        padding = tuple(window.before for window in self.windows)
        layer = Call(
            f"nn.Conv{self.rank}d",
            width("in_channels", self.in_channels),
            width("out_channels", self.out_channels),
            per_axis("kernel_size", self.kernel),
            per_axis("stride", self.stride, 1),
            per_axis("padding", padding, 0) if even else Setting("padding", "same", 0),
            per_axis("dilation", self.dilation, 1),
            Setting("groups", self.groups, 1, is_width=self.groups > 1),
            Setting("bias", self.bias, True),
        )
        return self.initialized(layer)

    def caption(self) -> str:
        stride = f" /{max(self.stride)}" if max(self.stride) > 1 else ""
        return f"conv {'×'.join(map(str, self.kernel))}, {self.out_channels}{stride}"


class Linear(Weighted, name="linear"):
    """A fully connected layer on the last axis."""

    family = "linear"
    schemes = ("xavier",)

    def __init__(self, x: Shape, out_features: Count, bias: Flag = True, init: Scheme = "torch") -> None:
        if not x.rank:
            raise error("shape", "linear needs at least one axis, but its input is a scalar")
        self.in_features, self.out_features, self.bias, self.init = x.dims[-1], out_features, bias, init
        self.shape = x.resized(x.rank - 1, out_features)
        self.parameters = out_features * (self.in_features + bias)
        self.macs = x.values * out_features
        self.mixes_positions = x.roles[-1] == SPATIAL
        if len(x.size) > 1 and self.mixes_positions:
            self.warning = f"linear acts only on the last axis of {x}; put flatten or global_avgpool before it"

    def module(self) -> Call:
        sizes = width("in_features", self.in_features), width("out_features", self.out_features)
        return self.initialized(Call("nn.Linear", *sizes, Setting("bias", self.bias, True)))

    def caption(self) -> str:
        return f"linear {self.out_features}"
