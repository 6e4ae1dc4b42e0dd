"""Ops that summarise positions."""

from math import inf

from ..diagnostics import error
from ..ir import Shape, dims_text
from ..ir.lengths import is_measured, plain
from .arguments import Extent, Flag, Padding, Stride, each_axis
from .base import Op, Window, require_maps, sides, slide
from .code import Call, Setting, collapse, function_module, helper, length_code, per_axis

PAD_SAME = helper('''
def pad_same(x: Tensor, kernel: tuple, stride: tuple, value: float) -> Tensor:
    """Pads so that a window fits once for every `stride` positions, rounding up."""
    sides = []
    for length, taps, step in zip(x.shape[2:], kernel, stride):
        total = max(0, taps - 1 - (length - 1) % step)
        sides = [total // 2, total - total // 2, *sides]
    return F.pad(x, sides, value=value)
''')
SAME_PAD = function_module(
    "SamePad", f"{PAD_SAME}(x, self.kernel, self.stride, self.value)", kernel="tuple", stride="tuple", value="float"
)


class Pool(Op):
    family = "pool"
    follows_sizes = ("kernel_size", "stride")
    kind: str
    fill: float  # what it pads with
    counts_padding = True

    def __init__(
        self, x: Shape, kernel_size: Extent, stride: Stride = None, padding: Padding = 0, ceil_mode: Flag = False
    ) -> None:
        self.rank = require_maps(self.name, x)
        self.given = each_axis("kernel_size", kernel_size, x), each_axis("stride", stride or kernel_size, x)
        self.kernel, self.stride = plain(self.given)
        # With a stride, how much 'same' pads depends on the size of the input.
        self.pads_by_size = padding == "same" and (max(self.stride) > 1 or is_measured(self.given))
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

    def _options(self) -> list[Setting]:
        padding = tuple(window.before if self.is_even and not self.pads_by_size else 0 for window in self.windows)
        counting = [] if self.counts_padding else [Setting("count_include_pad", False, True)]
        return [per_axis("padding", padding, 0), Setting("ceil_mode", self.ceil_mode, False), *counting]

    def module(self) -> Call:
        stride = Setting("stride", None if self.stride == self.kernel else collapse(self.stride), None)
        pool = Call(f"nn.{self.kind}Pool{self.rank}d", per_axis("kernel_size", self.kernel), stride, *self._options())
        fill = Setting("fill", self.fill)
        if self.pads_by_size:
            pad = Call(SAME_PAD, Setting("kernel", self.kernel), Setting("stride", self.stride), fill)
        elif self.is_even:
            return pool
        else:
            pad = Call(f"nn.ConstantPad{self.rank}d", Setting("padding", sides(self.windows)), fill)
        return Call("nn.Sequential", pad, pool)

    def expression(self, *inputs: str) -> str | None:
        if not is_measured(self.given):
            return None
        x, (kernel, stride) = inputs[0], (length_code(numbers, inputs) for numbers in self.given)
        if self.pads_by_size:
            x = f"{PAD_SAME}({x}, {kernel}, {stride}, {'-torch.inf' if self.fill else 0.0})"
        options = [f"{option.name}={option.value}" for option in self._options() if option.value != option.default]
        arguments = [x, kernel, *([] if stride == kernel else [stride]), *options]
        return f"F.{self.kind.lower()}_pool{self.rank}d({', '.join(arguments)})"

    def caption(self) -> str:
        stride = "" if self.stride == self.kernel else f" /{collapse(self.stride)}"
        return f"{self.name} {dims_text(self.kernel, '×')}{stride}"


class MaxPool(Pool, name="maxpool"):
    """The largest value in each window. The stride defaults to the kernel."""

    kind, fill = "Max", -inf

    @property
    def kept_bytes(self) -> int:  # type: ignore[override]
        return 8 * self.shape.values  # the winners' indices


class AvgPool(Pool, name="avgpool"):
    """The mean of each window. The stride defaults to the kernel."""

    kind, fill = "Avg", 0.0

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
        self.pads_by_size &= count_include_pad  # only PyTorch's own padding can be left out of the count
        if not (count_include_pad or self.is_even):
            raise error("argument", "count_include_pad = false needs the same padding on both sides")
        if self.rank == 3 and any(length < taps for length, taps in zip(x.size, self.kernel, strict=True)):
            raise error("too-small", f"a 3-d avgpool can't be larger than its input, {x}")


class GlobalPool(Op):
    family = "pool"
    mixes_positions = True
    kind: str

    def __init__(self, x: Shape, keepdim: Flag = False) -> None:
        self.rank = require_maps(self.name, x)
        self.keepdim = keepdim
        self.shape = Shape.of_maps(x.dims[0], *[1] * self.rank) if keepdim else Shape.of_maps(x.dims[0])

    def module(self) -> Call:
        pool = Call(f"nn.Adaptive{self.kind}Pool{self.rank}d", Setting("output_size", 1))
        return pool if self.keepdim else Call("nn.Sequential", pool, Call("nn.Flatten"))

    def expression(self, *inputs: str) -> str:
        pooled = f"F.adaptive_{self.kind.lower()}_pool{self.rank}d({inputs[0]}, 1)"
        return pooled if self.keepdim else f"{pooled}.flatten(1)"


class GlobalAvgPool(GlobalPool, name="global_avgpool"):
    """The mean of each map: one number a channel. `keepdim` keeps the spatial axes, at length 1."""

    kind, keeps_input = "Avg", False


class GlobalMaxPool(GlobalPool, name="global_maxpool"):
    """The largest value of each map. `keepdim` keeps the spatial axes, at length 1."""

    kind = "Max"
