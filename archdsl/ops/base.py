"""What every op says about itself."""

import inspect
from collections.abc import Callable, Iterable, Sequence
from functools import cache
from typing import Any, ClassVar, NamedTuple

from ..diagnostics import error
from ..ir import Layer, Network, Shape
from .code import Call

OPS: dict[str, type["Op"]] = {}
PLUGINS = "archdsl.ops"
# These names were free in 0.1.0, so a stored run may mean its owner's op by one. That op replaces ours.
REPLACEABLE = frozenset(
    """alias clamp constant conv_with cos detach einsum erf expand linear_with loaded minimum noise power randn
    relative_positions require_size roll sin take unused unwindows vector_norm where window_mask
    windows""".split()  # noqa: SIM905
)


class Window(NamedTuple):
    """What one output position reads along one spatial axis."""

    extent: int
    stride: int
    before: int  # padding
    after: int


class AxisMap(NamedTuple):
    """Which input positions each output position reads along one axis, were the axis endless.

    The pattern repeats after `outputs` positions, by when it has moved on by `inputs`.
    """

    outputs: int
    inputs: int
    reads: Callable[[int], Sequence[int]]  # in rising order


class Op:
    """An op applied to known shapes. Subclass it with `name=` to add an op to the language.

    The constructor's parameters after the first are the op's arguments in a spec. It raises `ArchError`
    if they don't fit the input, and otherwise sets those of the attributes below that apply.
    """

    name: ClassVar[str]
    family: ClassVar[str] = "activation"  # picks its colour in a diagram
    # What the backward pass keeps. If not the output, the next op may overwrite that.
    keeps_input: bool = True
    keeps_output: bool = False
    output_is_scratch: ClassVar[bool] = False
    is_view: ClassVar[bool] = False  # the output shares the input's memory
    is_module: ClassVar[bool] = True  # else `module` builds a tensor, and `use` says what to do with it
    # Arguments that may be worked out from tensors' lengths. `expression` must then write them with `length_code`.
    follows_sizes: ClassVar[tuple[str, ...]] = ()

    shape: Shape
    parameters = 0
    buffers = 0
    macs = 0
    kept_bytes = 0  # for the backward pass and one sample, beside the input and output
    windows: tuple[Window, ...] = ()  # one for each spatial axis; none if the op works position by position
    # For each input, the axis of the output that each of its axes becomes, or None if the op mixes along it.
    carries: tuple[tuple[int | None, ...], ...] = ()
    picks: tuple[tuple[int, int], ...] = ()  # an axis of which the op reads only one entry, and that entry
    regroups = False  # the output is the input's values in their order, in another shape
    scrambles = False  # it moves positions in a way that nothing here describes
    mixes_positions = False  # every output depends on every position of the input
    gathers_statistics = False  # each output depends on its own position, and a little on all
    reads_input = True
    warning: str | None = None

    def __init_subclass__(cls, name: str | None = None) -> None:
        if name:
            if name in OPS and name not in REPLACEABLE and OPS[name].__module__.startswith(__package__):
                raise ValueError(f"archdsl already has an op called {name!r}")
            cls.name = name
            OPS[name] = cls

    def __init__(self, x: Shape) -> None:
        self.shape = x

    @classmethod
    @cache
    def signature(cls) -> dict[str, inspect.Parameter]:
        return dict(list(inspect.signature(cls, eval_str=True).parameters.items())[1:])

    @classmethod
    def on(cls, inputs: list[Shape], arguments: dict[str, Any]) -> "Op":
        return cls(inputs[0], **arguments)

    def module(self) -> Call:
        """The constructor call of the PyTorch module."""
        raise NotImplementedError

    def module_in_place(self) -> Call | None:
        """The same, if the module can overwrite its input."""
        return None

    def use(self, module: str, x: str) -> str:
        """The Python expression that applies the module."""
        return f"{module}({x})"

    def expression(self, *inputs: str) -> str | None:
        """The op as a Python expression, if it needs no module."""
        return None

    def axis_maps(self) -> list[AxisMap]:
        def sliding(extent: int, stride: int, before: int, after: int) -> AxisMap:
            return AxisMap(1, stride, lambda at: range(at * stride - before, at * stride - before + extent))

        return [sliding(*window) for window in self.windows]

    def views(self) -> list[tuple[str, tuple[int, ...]]]:
        """The op as a series of ("reshape", dims) and ("permute", order), if it is one."""
        return [("reshape", self.shape.dims)] if self.regroups else []

    def weight_shapes(self) -> object:
        """Equal for ops that could load each other's weights."""
        return self.name, self.parameters, self.buffers

    def caption(self) -> str:
        """A few words for a diagram."""
        return self.name


class MergeOp(Op):
    """An op that joins branches. It must have an `expression`."""

    family = "merge"
    # A module that takes the branches' modules, if there is one, lets a block be a plain chain.
    class_name: ClassVar[str | None] = None
    # The branches from this one on may come with a batch of 1, and perhaps must not depend on the input.
    first_shared: ClassVar[int | None] = None
    needs_fixed_weights: ClassVar[bool] = False

    def __init__(self, xs: tuple[Shape, ...]) -> None:
        raise NotImplementedError

    @classmethod
    def on(cls, inputs: list[Shape], arguments: dict[str, Any]) -> Op:
        return cls(tuple(inputs), **arguments)

    def module(self) -> Call:
        return Call(self.class_name or self.name)


@cache
def load_plugins() -> None:
    """Import the ops that other packages offer. The search is slow, so it waits for a name that may be theirs."""
    from importlib.metadata import entry_points

    for entry in entry_points(group=PLUGINS):
        try:
            entry.load()
        except Exception as problem:
            raise error("plugin", f"the op {entry.name!r} from {entry.value} failed to load: {problem!r}") from None


def op_of(layer: Layer, network: Network) -> Op:
    return OPS[layer.op].on([network.shapes[tensor] for tensor in layer.inputs], layer.arguments)


def mixing(x: Shape, *axes: int, drops: bool = False) -> tuple[tuple[int | None, ...]]:
    """`carries` for an op that mixes along these axes of its one input. If it `drops` them, the others close up."""
    kept = [axis for axis in range(x.rank) if axis not in axes]
    return (tuple(None if axis in axes else kept.index(axis) if drops else axis for axis in range(x.rank)),)


def require_maps(name: str, x: Shape) -> int:
    """The number of spatial axes of `x`, which must be channels followed by one to three of them."""
    if x.roles not in ("cs", "css", "csss"):
        hint = "it must come before flatten or global pooling" if x.rank == 1 else "permute or as_maps can arrange that"
        raise error("shape", f"{name} needs channels followed by 1 to 3 spatial axes, but its input is {x}", hint=hint)
    return len(x.size)


def require_channels_first(name: str, x: Shape) -> int:
    if x.channel_axis != 0 or x.rank > 4:
        raise error("shape", f"{name} needs channels first and at most 3 more axes, but its input is {x}")
    return x.dims[0]


def slide(name: str, x: Shape, windows: tuple[Window, ...], ceil_mode: bool = False) -> tuple[int, ...]:
    """How many times each window fits along its axis."""
    counts = []
    for length, (extent, stride, before, after) in zip(x.size, windows, strict=True):
        rounding = stride - 1 if ceil_mode else 0
        count = (length + before + after - extent + rounding) // stride + 1
        if ceil_mode and (count - 1) * stride >= length + before:
            count -= 1  # PyTorch drops a window that would start in the padding
        if count < 1:
            message = f"{name} reads {extent} positions along an axis, but its input {x} has only {length}"
            raise error("too-small", message, hint="use more padding or fewer strides")
        counts.append(count)
    return tuple(counts)


def sides(windows: Iterable[Window]) -> tuple[int, ...]:
    """The padding of `windows` in PyTorch's order, last axis first."""
    return tuple(side for window in reversed(list(windows)) for side in (window.before, window.after))
