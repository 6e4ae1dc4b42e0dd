"""A traced model as a flat list of the language's ops."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ...diagnostics import ArchError
from ...ir import Shape
from ...ops import OPS
from .tracing import BATCH


class Frame(NamedTuple):
    """One call of a module."""

    path: str
    call: str  # tells the calls of one module apart
    kind: str  # its class's name


class Stored(NamedTuple):
    """A parameter or buffer, perhaps viewed in another shape."""

    key: str
    shape: tuple[int, ...]  # as it is stored
    view: tuple[int, ...]
    learns: bool
    tensor: Any


@dataclass(eq=False)
class Item:
    op: str
    arguments: dict[str, Any]
    inputs: list[int | Stored]
    output: int
    stack: tuple[Frame, ...]
    path: str | None = None  # the module that holds its weights


@dataclass
class Flow:
    inputs: dict[str, int]
    shapes: list[Shape]
    items: list[Item] = field(default_factory=list)
    outputs: list[int] = field(default_factory=list)  # the main one first
    outputs_in_eval: int = 1
    side_keys: list[str] = field(default_factory=list)  # what the spec calls the other outputs
    # Where the model has a tensor's batch axis, if not first, as attention has it between a permute and an unbind.
    batch_dims: dict[int, int] = field(default_factory=dict)
    stack: tuple[Frame, ...] = ()  # of the op that is being converted

    def traced_shape(self, tensor: int) -> tuple[int, ...]:
        dims, batch = self.shapes[tensor].dims, self.batch_dims.get(tensor, 0)
        return (*dims[:batch], BATCH, *dims[batch:])

    def add(self, op: str, *inputs: int | Stored, path: str | None = None, **arguments: Any) -> int:
        """Append an op, and return its output."""
        known = next(self.shapes[x] for x in inputs if isinstance(x, int))
        shapes = [self.shapes[x] if isinstance(x, int) else Shape(x.view, known.roles) for x in inputs]
        if (
            arguments.get("axis", "") == shapes[0].channel_axis
            and OPS[op].signature()["axis"].default is None
            and "keepdim" not in arguments
        ):
            arguments["axis"] = None
        try:
            shape = OPS[op].on(shapes, arguments).shape
        except ArchError:
            if len(inputs) > 1 or not known.rank or known == Shape.of_maps(*known.dims):
                raise
            return self.add(op, self.add("as_maps", *inputs), path=path, **arguments)
        self.shapes.append(shape)
        self.items.append(Item(op, arguments, list(inputs), len(self.shapes) - 1, self.stack, path))
        return len(self.shapes) - 1
