"""Ops that change the size of maps without weights."""

from fractions import Fraction
from math import ceil, floor
from operator import mul
from typing import Annotated

from ..diagnostics import error
from ..ir import Shape
from ..ir.lengths import is_measured, plain
from ..ir.shape import OTHER, SPATIAL
from .arguments import Axes, Count, Extent, Flag, Ints, Number, Rule, Stride, axes_in_order, each_axis, one_of
from .base import AxisMap, Op, Window, require_maps
from .code import Call, Setting, collapse, function_module, length_code

PADS = {"constant": "Constant", "reflect": "Reflection", "replicate": "Replication", "circular": "Circular"}
LINEAR_MODES = ("linear", "bilinear", "trilinear")


PAD = function_module("Pad", "F.pad(x, self.padding, value=self.value)", padding="tuple[int, ...]", value="float")


def _is_padding(value: object) -> bool:
    items = value if type(value) is tuple else (value,)
    sides = [side for item in items for side in (item if type(item) is tuple and len(item) == 2 else (item,))]
    return all(type(side) is int and abs(side) < 2**31 for side in sides)


Amounts = Annotated[Ints, Rule("a whole number, or for each axis one or a [before, after] pair", _is_padding)]


class Pad(Op, name="pad"):
    """Widens axes, by default the spatial ones: `pad(1)`, or `pad([[0, 1], [0, 1]])` for the bottom and right.

    `pad(8, axis = 0)` adds channels on both sides. A negative amount cuts. Only 'constant' does these two.
    """

    family = "shape"
    keeps_input = False
    follows_sizes = ("padding",)

    def __init__(
        self,
        x: Shape,
        padding: Amounts,
        mode: Annotated[str, one_of(*PADS)] = "constant",
        value: Number = 0.0,
        axis: Axes = None,
    ) -> None:
        self.mode, self.value, self.shape = mode, value, x
        given = axes_in_order("pad", padding, axis, x)
        pairs = [(item, item) if isinstance(item := given.get(at, 0), int) else item for at in range(x.rank)]
        for at, pair in enumerate(plain(tuple(pairs))):
            if x.dims[at] + sum(min(0, side) for side in pair) < 1:
                raise error("too-small", f"this pad cuts away all of axis {at} of {x}")
            self.shape = self.shape.resized(at, x.dims[at] + sum(pair))
        windows = [Window(1, 1, *plain(pair)) for pair in pairs]
        self.windows = tuple(window for window, role in zip(windows, x.roles, strict=True) if role == SPATIAL)
        self.scrambles = any(x.roles[at] == OTHER for at in given)
        self.is_on_maps = x.roles in ("cs", "css", "csss") and 0 not in given
        self.sides = tuple(side for pair in pairs[1 if self.is_on_maps else min(given) :][::-1] for side in pair)
        if mode != "constant" and (not self.is_on_maps or min(self.sides) < 0):
            raise error("argument", f"{mode} padding only widens the spatial axes of maps with their channels first")
        require_room(mode, x, self.windows)

    def module(self) -> Call:
        padding, value = Setting("padding", plain(self.sides)), Setting("value", self.value)
        if not self.is_on_maps:
            return Call(PAD, padding, value)
        return Call(
            f"nn.{PADS[self.mode]}Pad{len(self.windows)}d", padding, *([value] if self.mode == "constant" else [])
        )

    def expression(self, *inputs: str) -> str | None:
        if not is_measured(self.sides):
            return None
        option = f', mode="{self.mode}"' if self.mode != "constant" else f", value={self.value}" if self.value else ""
        return f"F.pad({inputs[0]}, {length_code(self.sides, inputs)}{option})"


def require_room(mode: str, x: Shape, windows: tuple[Window, ...]) -> None:
    """Padding that copies the map can't be wider than it."""
    for length, window in zip(x.size, windows, strict=True):
        if mode in ("reflect", "circular") and max(window.before, window.after) > length - (mode == "reflect"):
            raise error("too-small", f"{x} is too small for this much {mode} padding")


class Upsample(Op, name="upsample"):
    """Resizes maps by a whole `scale_factor`, or to a `size`."""

    family = "pool"
    keeps_input = False
    follows_sizes = ("size",)

    def __init__(
        self,
        x: Shape,
        scale_factor: Stride = None,
        size: Stride = None,
        mode: Annotated[str, one_of("nearest", *LINEAR_MODES, "bicubic")] = "nearest",
        align_corners: Flag = False,
    ) -> None:
        rank = require_maps("upsample", x)
        if (scale_factor is None) == (size is None):
            raise error("argument", "upsample takes either a scale_factor or a size", hint="upsample(2)")
        self.mode = LINEAR_MODES[rank - 1] if mode in LINEAR_MODES else mode
        if (mode == "bicubic" and rank != 2) or (mode == "nearest" and align_corners):
            raise error("argument", "'bicubic' needs 2 spatial axes, and 'nearest' takes no align_corners")
        self.factors = () if scale_factor is None else each_axis("scale_factor", scale_factor, x)
        lengths = map(mul, x.size, self.factors) if size is None else each_axis("size", plain(size), x)
        self.input, self.size, self.align_corners = x.size, size, align_corners
        self.shape = Shape.of_maps(x.dims[0], *lengths)

    def module(self) -> Call:
        factors = self.factors
        target = Setting("scale_factor", collapse(factors), None) if factors else Setting("size", self.shape.size, None)
        return Call(
            "nn.Upsample",
            target,
            Setting("mode", self.mode, "nearest"),
            Setting("align_corners", self.align_corners, False),
        )

    def expression(self, *inputs: str) -> str | None:
        if not is_measured(self.size):
            return None
        mode = "" if self.mode == "nearest" else f', mode="{self.mode}"'
        corners = ", align_corners=True" if self.align_corners else ""
        return f"F.interpolate({inputs[0]}, size={length_code(self.size, inputs)}{mode}{corners})"

    def axis_maps(self) -> list[AxisMap]:
        return list(map(self._axis_map, self.input, self.shape.size))

    def _axis_map(self, before: int, after: int) -> AxisMap:
        step = Fraction(before - 1, max(1, after - 1)) if self.align_corners else Fraction(before, after)
        half = 0 if self.align_corners or self.mode == "nearest" else Fraction(1, 2)

        def reads(at: int) -> range:
            place = (at + half) * step - half
            below, reach = floor(place), int(self.mode == "bicubic")
            is_exact = place == below or self.mode == "nearest"
            return range(below, below + 1) if is_exact else range(below - reach, below + 2 + reach)

        return AxisMap(step.denominator, step.numerator, reads)

    def caption(self) -> str:
        return f"upsample ×{collapse(self.factors)}" if self.factors else "upsample"


class PixelShuffle(Op, name="pixel_shuffle"):
    """Trades channels for positions: each group of `upscale_factor` squared maps becomes one larger map."""

    family = "shape"
    keeps_input = False

    def __init__(self, x: Shape, upscale_factor: Count) -> None:
        self.factor = factor = upscale_factor
        if require_maps(self.name, x) != 2 or x.dims[0] % factor**2:
            raise error("shape", f"pixel_shuffle needs 2-d maps and a multiple of {factor**2} channels, but got {x}")
        self.shape = Shape.of_maps(x.dims[0] // factor**2, *(length * factor for length in x.size))

    def module(self) -> Call:
        return Call("nn.PixelShuffle", Setting("factor", self.factor))

    def axis_maps(self) -> list[AxisMap]:
        return [AxisMap(self.factor, 1, lambda at: (at // self.factor,))] * 2


class PixelUnshuffle(Op, name="pixel_unshuffle"):
    """The reverse of `pixel_shuffle`."""

    family = "shape"
    keeps_input = False

    def __init__(self, x: Shape, downscale_factor: Count) -> None:
        self.factor = factor = downscale_factor
        if require_maps(self.name, x) != 2 or any(length % factor for length in x.size):
            raise error("shape", f"pixel_unshuffle needs 2-d maps whose sides are multiples of {factor}, but got {x}")
        self.shape = Shape.of_maps(x.dims[0] * factor**2, *(length // factor for length in x.size))
        self.windows = (Window(factor, factor, 0, 0),) * 2

    def module(self) -> Call:
        return Call("nn.PixelUnshuffle", Setting("factor", self.factor))


class AdaptivePool(Op):
    family = "pool"
    follows_sizes = ("output_size",)
    kind: str

    def __init__(self, x: Shape, output_size: Extent) -> None:
        self.rank, self.input, self.size = require_maps(self.name, x), x.size, output_size
        self.shape = Shape.of_maps(x.dims[0], *each_axis("output_size", plain(output_size), x))
        self.mixes_positions = max(self.shape.size) == 1

    def module(self) -> Call:
        return Call(f"nn.Adaptive{self.kind}Pool{self.rank}d", Setting("output_size", collapse(self.shape.size)))

    def expression(self, *inputs: str) -> str | None:
        if not is_measured(self.size):
            return None
        return f"F.adaptive_{self.kind.lower()}_pool{self.rank}d({inputs[0]}, {length_code(self.size, inputs)})"

    def axis_maps(self) -> list[AxisMap]:
        def bins(before: int, after: int) -> AxisMap:
            step = Fraction(before, after)
            return AxisMap(step.denominator, step.numerator, lambda at: range(floor(at * step), ceil((at + 1) * step)))

        return list(map(bins, self.input, self.shape.size))


class AdaptiveAvgPool(AdaptivePool, name="adaptive_avgpool"):
    """Mean pooling to a given size."""

    kind = "Avg"


class AdaptiveMaxPool(AdaptivePool, name="adaptive_maxpool"):
    """Max pooling to a given size."""

    kind = "Max"
