"""Ops that summarise positions."""

from math import inf

from ..diagnostics import error
from ..ir import Shape, dims_text
from .arguments import Extent, Flag, Padding, Stride, each_axis
from .base import Op, Window, require_maps, sides, slide
from .code import Call, Setting, collapse, per_axis


class Pool(Op):
    family = "pool"

    def __init__(
        self, x: Shape, kernel_size: Extent, stride: Stride = None, padding: Padding = 0, ceil_mode: Flag = False
    ) -> None:
        self.rank = require_maps(self.name, x)
        self.kernel = each_axis("kernel_size", kernel_size, x)
        self.stride = each_axis("stride", stride or kernel_size, x)
        self.ceil_mode = ceil_mode and padding != "same"
        if padding == "same":
            axes = zip(x.size, self.kernel, self.stride, strict=True)
            totals = [max(0, taps - 1 - (length - 1) % step) for length, taps, step in axes]
            pads = [(total // 2, total - total // 2) for total in totals]
        else:
            pads = [(pad, pad) for pad in each_axis("padding", 0 if isinstance(padding, str) else padding, x)]
        self.windows = tuple(Window(k, s, *pad) for k, s, pad in zip(self.kernel, self.stride, pads, strict=True))
        if any(2 * window.before > window.extent for window in self.windows):
            raise error("argument", f"the padding of {self.name} can be at most half its kernel")
        self.is_even = all(window.before == window.after for window in self.windows)
        self.shape = Shape.of_maps(x.dims[0], *slide(self.name, x, self.windows, self.ceil_mode))

    def pool(self, kind: str, fill: float, *more: Setting) -> Call:
        settings = [per_axis("kernel_size", self.kernel)]
        if self.stride != self.kernel:
            settings.append(per_axis("stride", self.stride, None))
        if self.is_even:
            settings.append(per_axis("padding", tuple(window.before for window in self.windows), 0))
        pool = Call(f"nn.{kind}Pool{self.rank}d", *settings, Setting("ceil_mode", self.ceil_mode, False), *more)
        if self.is_even:
            return pool
        pad = Call(f"nn.ConstantPad{self.rank}d", Setting("padding", sides(self.windows)), Setting("fill", fill))
        return Call("nn.Sequential", pad, pool)

    def caption(self) -> str:
        stride = "" if self.stride == self.kernel else f" /{collapse(self.stride)}"
        return f"{self.name} {dims_text(self.kernel, '×')}{stride}"


class MaxPool(Pool, name="maxpool"):
    """The largest value in each window. The stride defaults to the kernel."""

    @property
    def kept_bytes(self) -> int:  # type: ignore[override]
        return 8 * self.shape.values  # the winners' indices

    def module(self) -> Call:
        return self.pool("Max", -inf)


class AvgPool(Pool, name="avgpool"):
    """The mean of each window. The stride defaults to the kernel."""

    def __init__(
        self,
        x: Shape,
        kernel_size: Extent,
        stride: Stride = None,
        padding: Padding = 0,
        ceil_mode: Flag = False,
        count_include_pad: Flag = True,
    ) -> None:
        super().__init__(x, kernel_size, stride, padding, ceil_mode)
        self.counts_padding = count_include_pad
        if not (count_include_pad or self.is_even):
            raise error("argument", "count_include_pad = false needs the same padding on both sides")
        if self.rank == 3 and any(length < taps for length, taps in zip(x.size, self.kernel, strict=True)):
            raise error("too-small", f"a 3-d avgpool can't be larger than its input, {x}")

    def module(self) -> Call:
        return self.pool("Avg", 0.0, Setting("count_include_pad", self.counts_padding, True))


class GlobalPool(Op):
    family = "pool"
    mixes_positions = True
    kind: str

    def __init__(self, x: Shape, keepdim: Flag = False) -> None:
        self.rank = require_maps(self.name, x)
        self.keepdim = keepdim
        self.shape = Shape.of_maps(x.dims[0], *[1] * (self.rank * keepdim))

    def module(self) -> Call:
        pool = Call(f"nn.Adaptive{self.kind}Pool{self.rank}d", Setting("output_size", 1))
        return pool if self.keepdim else Call("nn.Sequential", pool, Call("nn.Flatten"))


class GlobalAvgPool(GlobalPool, name="global_avgpool"):
    """The mean of each map: one number a channel. `keepdim` keeps the spatial axes, at length 1."""

    kind, keeps_input = "Avg", False


class GlobalMaxPool(GlobalPool, name="global_maxpool"):
    """The largest value of each map. `keepdim` keeps the spatial axes, at length 1."""

    kind = "Max"
