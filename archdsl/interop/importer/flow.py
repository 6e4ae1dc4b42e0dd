"""A traced model as a flat list of the language's ops."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ...ir import Shape
from ...ops import OPS


class Frame(NamedTuple):
    """One call of a module."""

    path: str
    call: str  # tells the calls of one module apart
    kind: str  # its class's name


class Formula(NamedTuple):
    """An argument that a spec works out. Each `{}` in `text` stands for the shape of `tensor`."""

    text: str
    value: Any  # at the traced size
    tensor: int | None = None


@dataclass(eq=False)
class Item:
    op: str
    arguments: dict[str, Any]
    inputs: list[int]  # none for a parameter or a constant
    output: int
    stack: tuple[Frame, ...]
    path: str | None = None  # the module that holds its weights, or the key of the tensor that it is

    def reads(self) -> list[int]:
        """Its inputs, and the tensors whose sizes it follows."""
        followed = (value.tensor for value in self.arguments.values() if isinstance(value, Formula))
        return self.inputs + [x for x in followed if x is not None and x not in self.inputs]


class Spare(NamedTuple):
    """A key of the state_dict that no op reads: a step that only keeps it."""

    op: str
    arguments: dict[str, Any]
    path: str  # for an alias, of a step in the module that holds both names


def shape_after(op: str, inputs: list[Shape], arguments: dict[str, Any]) -> Shape:
    values = {name: value.value if isinstance(value, Formula) else value for name, value in arguments.items()}
    return OPS[op].on(inputs, values).shape


def as_maps(dims: tuple[int, ...]) -> Shape:
    return Shape.of_maps(*dims) if dims else Shape((), "")


@dataclass
class Flow:
    inputs: dict[str, int]
    dims: list[tuple[int, ...]]  # of each tensor. What the axes mean is settled when the spec is written.
    makers: dict[int, Item] = field(default_factory=dict)
    items: list[Item] = field(default_factory=list)
    fixed: set[int] = field(default_factory=set)  # the tensors that don't depend on the input
    outputs: list[int] = field(default_factory=list)  # the main one first
    spares: list[Spare] = field(default_factory=list)
    classes: int | None = None
    keeps_high: bool = False  # random masks keep where a uniform number is high, not low
    stack: tuple[Frame, ...] = ()  # of the op that is being converted

    def add(self, op: str, *inputs: int, path: str | None = None, **arguments: Any) -> int:
        """Append an op, and return its output."""
        shapes = [as_maps(self.dims[x]) for x in inputs] or [as_maps(())]
        self.dims.append(shape_after(op, shapes, arguments).dims if op != "param" else arguments["shape"])
        item = Item(op, arguments, list(inputs), len(self.dims) - 1, self.stack, path)
        self.items.append(item)
        self.makers[item.output] = item
        if OPS[op].family != "noise" and self.fixed.issuperset(inputs):
            self.fixed.add(item.output)
        return item.output

    def made_by(self, tensor: int, op: str) -> Item | None:
        """The item that made `tensor`, if it is this op and ran in the current module."""
        item = self.makers.get(tensor)
        return item if item and item.op == op and item.stack == self.stack else None

    def reshape(self, tensor: int, dims: tuple[int, ...]) -> int:
        if earlier := self.made_by(tensor, "reshape") or self.made_by(tensor, "flatten"):
            tensor = earlier.inputs[0]
        if self.dims[tensor] == dims:
            return tensor
        if (constant := self.made_by(tensor, "constant")) and not constant.path:
            return self.add("constant", **{**constant.arguments, "shape": dims})
        if len(dims) == 1 and self.dims[tensor]:
            return self.add("flatten", tensor)
        return self.add("reshape", tensor, dims=dims)

    def permute(self, tensor: int, axes: tuple[int, ...]) -> int:
        if earlier := self.made_by(tensor, "permute"):
            tensor, axes = earlier.inputs[0], tuple(earlier.arguments["axes"][axis] for axis in axes)
        return tensor if list(axes) == sorted(axes) else self.add("permute", tensor, axes=axes)

    def scale(self, tensor: int, factor: float) -> int:
        return tensor if factor == 1 else self.add("scale", tensor, factor=factor)

    def reads(self) -> Counter[int]:
        return Counter([*self.outputs, *(x for item in self.items for x in item.reads())])

    def prune(self) -> None:
        """Drop the items that no output needs."""
        needed, kept = set(self.outputs), []
        for item in reversed(self.items):
            if item.output in needed:
                needed.update(item.inputs)
                kept.append(item)
        self.items = kept[::-1]
