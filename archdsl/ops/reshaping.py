"""Ops that rearrange, cut or reduce axes."""

from itertools import accumulate
from math import prod
from operator import mul
from typing import Annotated, ClassVar

from ..diagnostics import error
from ..ir import Shape, dims_text
from ..ir.lengths import is_measured, plain
from ..ir.shape import CHANNEL, OTHER, SPATIAL
from .arguments import Axes, Axis, Count, Flag, Positive, Rule, Whole, Wholes, axes_of, axis_of
from .base import Op, Window, mixing, require_channels_first, require_maps
from .code import Call, Setting, by_keyword, function_module, helper, length_code


class View(Op):
    family = "shape"
    keeps_input, is_view = False, True


class Identity(View, name="identity"):
    """Passes its input on."""

    def module(self) -> Call:
        return Call("nn.Identity")

    def expression(self, *inputs: str) -> str:
        return inputs[0]


class AsMaps(Identity, name="as_maps"):
    """Changes nothing, but from here on the first axis counts as channels and the others as spatial."""

    def __init__(self, x: Shape) -> None:
        self.shape = Shape.of_maps(x.dims[axis_of(0, x)], *x.dims[1:])
        self.regroups = True


REQUIRE_SIZE = helper('''
class RequireSize(nn.Module):
    """For a network that has its input's size built into it."""

    def __init__(self, size: tuple[int, ...]) -> None:
        super().__init__()
        self.size = size

    def forward(self, x: Tensor) -> Tensor:
        if x.shape[2:] != self.size:
            raise ValueError(f"expected a size of {self.size}, but got {x.shape[2:]}")
        return x
''')


class RequireSize(View, name="require_size"):
    """Passes maps of this `size` on, and refuses any other, also at run time."""

    def __init__(self, x: Shape, size: Wholes) -> None:
        require_maps(self.name, x)
        if x.size != size:
            raise error("shape", f"this network takes only a size of {dims_text(size)}, but here it has {x}")
        self.shape = x

    def module(self) -> Call:
        return Call(REQUIRE_SIZE, Setting("size", self.shape.size))


class Flatten(View, name="flatten"):
    """Joins all axes into one."""

    def __init__(self, x: Shape) -> None:
        axis_of(0, x)
        self.shape, self.regroups = Shape.of_maps(x.values), True

    def module(self) -> Call:
        return Call("nn.Flatten")

    def expression(self, *inputs: str) -> str:
        return f"{inputs[0]}.flatten(1)"


RESHAPE = function_module("Reshape", "x.reshape(x.shape[0], *self.shape)", shape="tuple[int, ...]")


class Reshape(View, name="reshape"):
    """The same values in a new shape, where one length may be -1.

    Channels stay channels if their axis is untouched. Otherwise the first axis holds them. The rest are spatial.
    """

    regroups = True
    follows_sizes = ("dims",)

    def __init__(self, x: Shape, dims: Wholes) -> None:
        self.dims, dims = dims, plain(dims)
        known = prod(dim for dim in dims if dim != -1)
        lengths = tuple(x.values // max(1, known) if dim == -1 else dim for dim in dims)
        if dims.count(-1) > 1 or prod(lengths) != x.values or min(lengths, default=1) < 1:
            raise error("shape", f"can't reshape the {x.values:,} values of {x} to {list(dims)}")
        before = prod(x.dims[: x.channel_axis]), x.channels
        places = list(zip(accumulate(lengths, mul, initial=1), lengths, strict=False))
        channel = places.index(before) if before in places else 0
        self.shape = Shape(lengths, "".join(CHANNEL if axis == channel else SPATIAL for axis in range(len(lengths))))

    def module(self) -> Call:
        return Call(RESHAPE, Setting("shape", plain(self.dims)))

    def expression(self, *inputs: str) -> str | None:
        if not is_measured(self.dims):
            return None
        return f"{inputs[0]}.reshape({inputs[0]}.shape[0], {', '.join(length_code(dim, inputs) for dim in self.dims)})"

    def caption(self) -> str:
        return f"reshape {dims_text(self.shape.dims, '×')}"


PERMUTE = function_module("Permute", "x.permute(self.dims)", dims="tuple[int, ...]")


class Permute(View, name="permute"):
    """Reorders the axes: `permute(1, 2, 0)` puts the channels last."""

    def __init__(self, x: Shape, axes: Wholes) -> None:
        order = [axis_of(axis, x) for axis in axes]
        if sorted(order) != list(range(x.rank)):
            raise error("argument", f"permute needs each of the {x.rank} axes of {x} once, but got {list(axes)}")
        self.shape, self.dims = x.keeping(order), (0, *(axis + 1 for axis in order))
        self.carries = (tuple(map(order.index, range(x.rank))),)

    def module(self) -> Call:
        return Call(PERMUTE, Setting("dims", self.dims))

    def expression(self, *inputs: str) -> str:
        return f"{inputs[0]}.permute({', '.join(map(str, self.dims))})"


class Tokens(View, name="tokens"):
    """Maps as a sequence: a row of channels for each position."""

    class_name = function_module("Tokens", "x.flatten(2).transpose(1, 2)")

    def __init__(self, x: Shape) -> None:
        require_maps("tokens", x)
        self.shape = Shape((prod(x.size), x.dims[0]), OTHER + CHANNEL)

    def views(self) -> list[tuple[str, tuple[int, ...]]]:
        return [("reshape", self.shape.dims[::-1]), ("permute", (1, 0))]

    def module(self) -> Call:
        return Call(self.class_name)

    def expression(self, *inputs: str) -> str:
        return f"{inputs[0]}.flatten(2).transpose(1, 2)"


SELECT = function_module("Select", "x.select(self.dim, self.index)", dim="int", index="int")
SLICE = function_module("Slice", "x[(slice(None),) * self.dim + (slice(*self.span),)]", dim="int", span="tuple")
SPLIT = function_module("Split", "x.chunk(self.parts, self.dim)[self.index]", parts="int", index="int", dim="int")


class Select(View, name="select"):
    """One entry of an axis, which goes."""

    follows_sizes = ("index",)

    def __init__(self, x: Shape, index: Whole, axis: Axis = None) -> None:
        self.axis, self.index = axis_of(axis, x), index
        if not -x.dims[self.axis] <= index < x.dims[self.axis]:
            raise error("argument", f"axis {self.axis} of {x} has no entry {index}")
        self.shape = x.keeping([other for other in range(x.rank) if other != self.axis])
        self.picks, self.carries = ((self.axis, index % x.dims[self.axis]),), mixing(x, self.axis, drops=True)

    def module(self) -> Call:
        return by_keyword(SELECT, dim=self.axis + 1, index=self.index)

    def expression(self, *inputs: str) -> str:
        return f"{inputs[0]}[{':, ' * (self.axis + 1)}{length_code(self.index, inputs)}]"

    def caption(self) -> str:
        return f"select {self.index}"


Bound = Annotated[int | None, Rule("a whole number", lambda v: v is None or type(v) is int)]


class Slice(View, name="slice"):
    """Part of an axis, as Python's `start:stop:step`."""

    follows_sizes: ClassVar[tuple[str, ...]] = ("start", "stop")

    def __init__(self, x: Shape, start: Bound = None, stop: Bound = None, step: Count = 1, axis: Axis = None) -> None:
        self.axis, self.span = axis_of(axis, x), (start, stop, step)
        self.kept = kept = range(x.dims[self.axis])[start:stop:step]
        if not kept:
            raise error("too-small", f"this {self.name} leaves nothing of axis {self.axis} of {x}")
        self.shape = x.resized(self.axis, len(kept))
        cut = Window(1, step, -kept.start, 0)
        self.windows = tuple(
            cut if i == self.axis else Window(1, 1, 0, 0) for i in range(x.rank) if x.roles[i] == SPATIAL
        )

    def module(self) -> Call:
        return by_keyword(SLICE, dim=self.axis + 1, span=plain(self.span))

    def expression(self, *inputs: str) -> str:
        start, stop, step = ("" if bound is None else length_code(bound, inputs) for bound in self.span)
        return f"{inputs[0]}[{':, ' * (self.axis + 1)}{start}:{stop}{'' if step == '1' else ':' + step}]"


class Split(Slice, name="split"):
    """The part numbered `index`, of `parts` equal ones along an axis."""

    follows_sizes = ()

    def __init__(self, x: Shape, parts: Count, index: Whole, axis: Axis = None) -> None:
        length, left_over = divmod(x.dims[axis_of(axis, x)], parts)
        if left_over or not 0 <= index < parts:
            raise error("argument", f"axis {axis_of(axis, x)} of {x} has no part {index} of {parts} equal ones")
        super().__init__(x, index * length, (index + 1) * length, 1, axis)
        self.parts, self.index = parts, index

    def module(self) -> Call:
        return by_keyword(SPLIT, parts=self.parts, index=self.index, dim=self.axis + 1)

    def expression(self, *inputs: str) -> str:
        return f"{inputs[0]}.chunk({self.parts}, dim={self.axis + 1})[{self.index}]"


EXPAND = function_module("Expand", "x.expand(-1, *self.shape)", shape="tuple[int, ...]")


class Expand(View, name="expand"):
    """Repeats axes of length 1 to these lengths. -1 leaves an axis as it is."""

    follows_sizes = ("dims",)

    def __init__(self, x: Shape, dims: Wholes) -> None:
        pairs = list(zip(x.dims, plain(dims), strict=False))
        if len(dims) != x.rank or not all(new in (-1, old) or (old == 1 and new > 0) for old, new in pairs):
            raise error("shape", f"can't expand {x} to {list(dims)}: only an axis of length 1 can be repeated")
        self.shape = Shape(tuple(map(max, pairs)), x.roles)
        self.dims = tuple(new if old == 1 else -1 for old, new in zip(x.dims, dims, strict=True))

    def module(self) -> Call:
        return Call(EXPAND, Setting("shape", plain(self.dims)))

    def expression(self, *inputs: str) -> str:
        return f"{inputs[0]}.expand({', '.join(length_code(dim, inputs) for dim in (-1, *self.dims))})"


class ChannelShuffle(Op, name="channel_shuffle"):
    """Deals the channels of `groups` groups out in turn, as ShuffleNet does."""

    family = "shape"
    keeps_input = False
    class_name = function_module(
        "ChannelShuffle", "x.unflatten(1, (self.groups, -1)).transpose(1, 2).flatten(1, 2)", groups="int"
    )

    def __init__(self, x: Shape, groups: Count) -> None:
        if require_channels_first(self.name, x) % groups:
            raise error("argument", f"groups = {groups} must divide the {x.dims[0]} channels")
        self.shape, self.groups = x, groups

    def module(self) -> Call:
        return Call(self.class_name, Setting("groups", self.groups))


class Reduction(Op):
    family = "pool"
    keeps_input = False
    class_name: ClassVar[str]

    def __init__(self, x: Shape, axis: Axes = None, keep: Axes = None, keepdim: Flag = False) -> None:
        given = keep if axis is None else axis
        if given is None or (axis is not None and keep is not None):
            message = f"{self.name} takes either the axis to reduce or the one to keep"
            raise error("argument", message, hint=f"write {self.name}(axis = 0) or {self.name}(keep = 0)")
        named = axes_of(given, x)
        self.axes = [index for index in range(x.rank) if (index in named) == (keep is None)]
        if not self.axes:
            raise error("argument", f"{self.name} has no axis of {x} left to reduce")
        self.keepdim, self.carries = keepdim, mixing(x, *self.axes, drops=not keepdim)
        if keepdim:
            self.shape = Shape(tuple(1 if index in self.axes else dim for index, dim in enumerate(x.dims)), x.roles)
        else:
            self.shape = x.keeping([index for index in range(x.rank) if index not in self.axes])

    def module(self) -> Call:
        dims = tuple(index + 1 for index in self.axes)
        return Call(self.class_name, Setting("dim", dims, None), Setting("keepdim", self.keepdim, False))


def _reduction(name: str, method: str) -> str:
    return function_module(name, f"x.{method}(self.dim, self.keepdim)", dim="tuple[int, ...]", keepdim="bool = False")


class Mean(Reduction, name="mean"):
    """The mean over `axis`, or over every axis but `keep`."""

    class_name = _reduction("Mean", "mean")


class Sum(Reduction, name="sum"):
    """The sum over `axis`, or over every axis but `keep`."""

    class_name = _reduction("Sum", "sum")


class Amax(Reduction, name="amax"):
    """The largest value over `axis`, or over every axis but `keep`."""

    keeps_input = keeps_output = True
    class_name = _reduction("Amax", "amax")


class VectorNorm(Reduction, name="vector_norm"):
    """The p-norm over `axis`, or over every axis but `keep`. Its gradient at zero is zero."""

    keeps_input = keeps_output = True
    class_name = function_module(
        "VectorNorm",
        "torch.linalg.vector_norm(x, self.p, self.dim, self.keepdim)",
        p="float",
        dim="tuple[int, ...]",
        keepdim="bool = False",
    )

    def __init__(self, x: Shape, p: Positive = 2, axis: Axes = None, keep: Axes = None, keepdim: Flag = False) -> None:
        super().__init__(x, axis, keep, keepdim)
        self.p = p

    def module(self) -> Call:
        return Call(self.class_name, Setting("p", self.p), *super().module().parts)
