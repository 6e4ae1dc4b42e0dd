"""Ops that multiply by learned weights."""

from math import prod
from typing import Annotated

from ..diagnostics import ArchError, error
from ..ir import Shape, dims_text
from ..ir.shape import SPATIAL
from .arguments import Count, Extent, Flag, Ints, Padding, Rule, axis_of, each_axis, one_of, rule_of
from .base import AxisMap, Op, Window, mixing, require_maps, slide
from .code import Call, Setting, helper, per_axis, width
from .initialization import Scheme, initialized
from .resampling import require_room


class Weighted(Op):
    output_is_scratch = True
    ignored_schemes: tuple[str, ...] = ("torch",)  # any other `init` of a block reaches this op
    init: Scheme


PaddingMode = Annotated[str, one_of("zeros", "reflect", "replicate", "circular")]
ConvPadding = Annotated[
    Ints | str,
    Rule(
        "a whole number, one for each axis, 'same', 'valid' or 'causal'",
        lambda v: v == "causal" or rule_of(Padding).accepts(v),
    ),
]
Margin = Annotated[
    Ints, Rule("a whole number, or one for each axis", lambda v: type(v) is not str and rule_of(Padding).accepts(v))
]

CAUSAL = '''
class CausalConv{rank}d(nn.Conv{rank}d):
    """Pads before each axis only, so that no output sees a later position."""

    def forward(self, x: Tensor) -> Tensor:
        reach = [d * (k - 1) for d, k in zip(self.dilation, self.kernel_size)]
        return super().forward(F.pad(x, [n for r in reversed(reach) for n in (r, 0)]))
'''
CAUSAL_CONVS = {rank: helper(CAUSAL.format(rank=rank)) for rank in (1, 2, 3)}


class Convolution(Weighted):
    family = "convolution"

    def resolve_geometry(
        self, x: Shape, out_channels: int, kernel_size: Ints, stride: Ints, dilation: Ints, groups: int, bias: bool
    ) -> None:
        self.rank = require_maps(self.name, x)
        self.in_channels, self.out_channels, self.groups, self.bias = x.dims[0], out_channels, groups, bias
        self.kernel = each_axis("kernel_size", kernel_size, x)
        self.stride = each_axis("stride", stride, x)
        self.dilation = each_axis("dilation", dilation, x)
        if self.in_channels % groups or out_channels % groups:
            message = f"groups = {groups} must divide both {self.in_channels} input and {out_channels} output channels"
            raise error("argument", message)
        self.extents = [step * (taps - 1) + 1 for step, taps in zip(self.dilation, self.kernel, strict=True)]
        self.weights = out_channels * self.in_channels // groups * prod(self.kernel)
        self.parameters = self.weights + (out_channels if bias else 0)
        self.carries = mixing(x, 0) if groups == 1 else ()

    def weight_shapes(self) -> object:
        return self.name, self.out_channels, self.in_channels // self.groups, self.kernel, self.bias

    def layer(self, head: str, *padding: Setting) -> Call:
        layer = Call(
            head,
            width("in_channels", self.in_channels),
            width("out_channels", self.out_channels),
            per_axis("kernel_size", self.kernel),
            per_axis("stride", self.stride, 1),
            *padding,
            per_axis("dilation", self.dilation, 1),
            Setting("groups", self.groups, 1, is_width=self.groups > 1),
            Setting("bias", self.bias, True),
        )
        return initialized(layer, self.init)

    def caption(self) -> str:
        words = [f"{self.name} {dims_text(self.kernel, '×')}, {self.out_channels}"]
        if max(self.stride) > 1:
            words.append(f"/{max(self.stride)}")
        if max(self.dilation) > 1:
            words.append(f"dilated {max(self.dilation)}")
        if self.groups > 1:
            words.append("depthwise" if self.groups == self.in_channels else f"in {self.groups} groups")
        return " ".join(words)


class Conv(Convolution, name="conv"):
    """A convolution over the input's 1, 2 or 3 spatial axes."""

    def __init__(
        self,
        x: Shape,
        out_channels: Count,
        kernel_size: Extent,
        stride: Extent = 1,
        padding: ConvPadding = 0,
        dilation: Extent = 1,
        groups: Count = 1,
        bias: Flag = True,
        padding_mode: PaddingMode = "zeros",
        init: Scheme = "torch",
    ) -> None:
        self.resolve_geometry(x, out_channels, kernel_size, stride, dilation, groups, bias)
        self.padding_mode, self.init, self.is_causal = padding_mode, init, padding == "causal"
        if padding == "same":
            if max(self.stride) > 1:
                raise error("argument", "padding = 'same' needs a stride of 1", hint="give the padding as a number")
            pads = [((extent - 1) // 2, extent // 2) for extent in self.extents]
        elif self.is_causal:
            if padding_mode != "zeros":
                raise error("argument", "causal padding is always zeros")
            pads = [(extent - 1, 0) for extent in self.extents]
        else:
            pads = [(pad, pad) for pad in each_axis("padding", 0 if isinstance(padding, str) else padding, x)]
        self.windows = tuple(Window(e, s, *pad) for e, s, pad in zip(self.extents, self.stride, pads, strict=True))
        require_room(padding_mode, x, self.windows)
        try:
            self.shape = Shape.of_maps(out_channels, *slide("conv", x, self.windows))
        except ArchError:
            if out_channels != x.dims[0] or self.kernel[0] < 16:
                raise
            hint = f"the input's width is inferred: write conv({self.kernel[0]}, {self.stride[0]})"
            raise error("argument", f"this asks for a kernel of {self.kernel[0]} on {x}", hint=hint) from None
        self.macs = self.weights * prod(self.shape.size)

    def module(self) -> Call:
        if self.is_causal:
            return self.layer(CAUSAL_CONVS[self.rank])
        is_even = all(window.before == window.after for window in self.windows)
        padding = per_axis("padding", tuple(window.before for window in self.windows), 0)
        mode = Setting("padding_mode", self.padding_mode, "zeros")
        return self.layer(f"nn.Conv{self.rank}d", padding if is_even else Setting("padding", "same", 0), mode)

    def axis_maps(self) -> list[AxisMap]:
        def taps(window: Window, step: int) -> AxisMap:
            first = -window.before
            return AxisMap(
                1,
                window.stride,
                lambda at: range(first + at * window.stride, first + at * window.stride + window.extent, step),
            )

        return list(map(taps, self.windows, self.dilation))


class ConvTranspose(Convolution, name="conv_transpose"):
    """A transposed convolution, whose stride enlarges the maps."""

    def __init__(
        self,
        x: Shape,
        out_channels: Count,
        kernel_size: Extent,
        stride: Extent = 1,
        padding: Margin = 0,
        output_padding: Margin = 0,
        groups: Count = 1,
        bias: Flag = True,
        dilation: Extent = 1,
        init: Scheme = "torch",
    ) -> None:
        self.resolve_geometry(x, out_channels, kernel_size, stride, dilation, groups, bias)
        self.padding, self.extra = each_axis("padding", padding, x), each_axis("output_padding", output_padding, x)
        if any(extra >= max(steps) for extra, *steps in zip(self.extra, self.stride, self.dilation, strict=True)):
            raise error("argument", "output_padding must be less than the stride or the dilation")
        axes = zip(x.size, self.stride, self.padding, self.extents, self.extra, strict=True)
        size = [(length - 1) * step - 2 * pad + extent + extra for length, step, pad, extent, extra in axes]
        if min(size) < 1:
            raise error("too-small", f"this padding leaves nothing of the output for {x}")
        self.shape, self.macs, self.init = Shape.of_maps(out_channels, *size), self.weights * prod(x.size), init

    def weight_shapes(self) -> object:
        bias = self.out_channels if self.bias else 0
        return self.name, self.in_channels, self.out_channels // self.groups, self.kernel, bias

    def module(self) -> Call:
        padding = per_axis("padding", self.padding, 0), per_axis("output_padding", self.extra, 0)
        return self.layer(f"nn.ConvTranspose{self.rank}d", *padding)

    def axis_maps(self) -> list[AxisMap]:
        def taps(extent: int, stride: int, pad: int, step: int) -> AxisMap:
            return AxisMap(
                stride,
                1,
                lambda at: [n // stride for n in range(at + pad, at + pad - extent, -step) if n % stride == 0][::-1],
            )

        return list(map(taps, self.extents, self.stride, self.padding, self.dilation))


class Linear(Weighted, name="linear"):
    """A fully connected layer on the last axis."""

    family = "linear"
    ignored_schemes = ("torch", "kaiming")

    def __init__(self, x: Shape, out_features: Count, bias: Flag = True, init: Scheme = "torch") -> None:
        axis_of(-1, x)
        self.in_features, self.out_features, self.bias, self.init = x.dims[-1], out_features, bias, init
        self.shape = x.resized(x.rank - 1, out_features)
        self.parameters = out_features * self.in_features + (out_features if bias else 0)
        self.macs = x.values * out_features
        self.carries = mixing(x, x.rank - 1)
        if len(x.size) > 1 and x.roles[-1] == SPATIAL:
            self.warning = f"linear acts only on the last axis of {x}; put flatten or global_avgpool before it"

    def module(self) -> Call:
        sizes = width("in_features", self.in_features), width("out_features", self.out_features)
        return initialized(Call("nn.Linear", *sizes, Setting("bias", self.bias, True)), self.init)

    def weight_shapes(self) -> object:
        return self.name, self.out_features, self.in_features, self.bias

    def caption(self) -> str:
        return f"linear {self.out_features}"
