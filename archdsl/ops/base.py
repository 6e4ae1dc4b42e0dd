"""What every op says about itself."""

import inspect
from functools import cache
from typing import Any, ClassVar, NamedTuple

from ..diagnostics import error
from ..ir import Layer, Network, Shape
from .code import Call

OPS: dict[str, type["Op"]] = {}


class Window(NamedTuple):
    """What one output position reads along one spatial axis."""

    extent: int
    stride: int
    before: int  # padding
    after: int


class Op:
    """An op applied to known shapes.

    The constructor's parameters after the first are the op's arguments in a spec. It raises `ArchError`
    if they don't fit the input, and otherwise sets the attributes below.
    """

    name: ClassVar[str]
    family: ClassVar[str]
    # The backward pass doesn't read the output, so the next op may overwrite it.
    output_is_scratch: ClassVar[bool] = False

    shape: Shape
    parameters = 0
    macs = 0
    windows: tuple[Window, ...] = ()  # one for each spatial axis; none if the op works position by position
    mixes_positions = False  # every output depends on every position of the input
    warning: str | None = None

    def __init_subclass__(cls, name: str | None = None) -> None:
        if name:
            cls.name = name
            OPS[name] = cls

    def __init__(self, x: Shape) -> None:
        self.shape = x

    @classmethod
    @cache
    def signature(cls) -> dict[str, inspect.Parameter]:
        return dict(list(inspect.signature(cls).parameters.items())[1:])

    @classmethod
    def on(cls, inputs: list[Shape], arguments: dict[str, Any]) -> "Op":
        return cls(inputs[0], **arguments)

    def module(self) -> Call:
        """The constructor call of the PyTorch module."""
        raise NotImplementedError

    def module_in_place(self) -> Call:
        """The same, where the module may overwrite its input."""
        return self.module()

    def expression(self, *inputs: str) -> str | None:
        """The op as a Python expression, if it needs no module."""
        return None

    def caption(self) -> str:
        """A few words for a diagram."""
        return self.name


class MergeOp(Op):
    """An op that joins branches. Its module takes the branches' modules before its own settings."""

    family = "merge"

    def __init__(self, xs: tuple[Shape, ...]) -> None:
        raise NotImplementedError

    @classmethod
    def on(cls, inputs: list[Shape], arguments: dict[str, Any]) -> Op:
        return cls(tuple(inputs), **arguments)


def op_of(layer: Layer, network: Network) -> Op:
    return OPS[layer.op].on([network.shapes[tensor] for tensor in layer.inputs], layer.arguments)


def require_maps(name: str, x: Shape) -> int:
    """The number of spatial axes of `x`, which must be channels followed by one to three of them."""
    if x.roles not in ("cs", "css", "csss"):
        raise error("shape", f"{name} needs channels followed by 1 to 3 spatial axes, but its input is {x}")
    return len(x.size)


def slide(name: str, x: Shape, windows: tuple[Window, ...], ceil_mode: bool = False) -> tuple[int, ...]:
    """How many times each window fits along its axis."""
    counts = []
    for length, (extent, stride, before, after) in zip(x.size, windows, strict=True):
        count = (length + before + after - extent + (stride - 1) * ceil_mode) // stride + 1
        if ceil_mode and (count - 1) * stride >= length + before:
            count -= 1  # PyTorch drops a window that would start in the padding
        if count < 1:
            message = f"{name} reads {extent} positions along an axis, but its input {x} has only {length}"
            raise error("too-small", message, hint="use a larger input, more padding or fewer strides")
        counts.append(count)
    return tuple(counts)
