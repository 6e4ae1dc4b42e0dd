"""Tensors that belong to the network and not to a layer."""

import inspect
from functools import cache
from math import prod
from typing import Annotated

from ..diagnostics import error
from ..ir import Shape, dims_text
from ..ir.shape import CHANNEL, OTHER
from .arguments import Axis, Extent, Flag, Ints, Number, Rule, Stride, axis_of, is_extent
from .base import Op
from .code import Call, Setting, helper
from .initialization import Start, tensor_of
from .literals import UNLOADED, Values, literal

Dims = Annotated[Ints, Rule("a list of whole numbers above 0", is_extent)]

NOISY = helper("""
def noisy(mean: Tensor, std: float) -> Tensor:
    return mean + std * torch.randn_like(mean)
""")


class Source(Op):
    """An op whose values don't depend on the input. With `once`, they have a batch of 1 and serve every sample."""

    is_module, is_view, keeps_input, reads_input = False, True, False, False
    once = False

    @classmethod
    @cache
    def signature(cls) -> dict[str, inspect.Parameter]:
        """No spec sets `once`: `elaborate.weights` does, where it is safe."""
        return {name: parameter for name, parameter in super().signature().items() if name != "once"}

    def use(self, module: str, x: str) -> str:
        batch = "1" if self.once else f"{x}.shape[0]"
        return f"{module}.expand({batch}{', -1' * self.shape.rank})"


def _beside(x: Shape, dims: tuple[int, ...]) -> Shape:
    return Shape(dims, x.roles if len(dims) == x.rank else OTHER * len(dims))


def _buffer(values: Call, stored: bool) -> Call:
    return Call("nn.Buffer", values, Setting("persistent", stored, True))


class Param(Source, name="param"):
    """A free parameter, stored under its label. It starts at `init`, plus normal noise of deviation `std`.

    If it has one more axis than the current tensor and that is 1 long, that axis stands for the batch.
    With `learn = false` it is a buffer, which is stored but not trained.
    """

    family = "linear"

    def __init__(
        self, x: Shape, shape: Dims, init: Start = 0.0, std: Number = 0.0, learn: Flag = True, once: bool = False
    ) -> None:
        self.stored = (shape,) if isinstance(shape, int) else shape
        self.init, self.std, self.learn, self.once = init, std, learn, once
        dims = self.stored[1:] if len(self.stored) == x.rank + 1 and self.stored[0] == 1 else self.stored
        self.shape = _beside(x, dims)
        self.parameters, self.buffers = (self.shape.values, 0) if learn else (0, self.shape.values)

    def module(self) -> Call:
        values = tensor_of(self.stored, self.init)
        values = Call(NOISY, values, Setting("std", self.std)) if self.std else values
        return Call("nn.Parameter" if self.learn else "nn.Buffer", values)

    def weight_shapes(self) -> object:
        return self.name, self.stored

    def caption(self) -> str:
        return f"param {dims_text(self.stored, '×')}"


class Constant(Source, name="constant"):
    """Fixed values under a label: nested lists, or a flat list or one number with a `shape`.

    With `stored` they are part of the `state_dict`, and a checkpoint may replace them.
    """

    family = "shape"

    def __init__(
        self, x: Shape, values: Values, shape: Stride = None, stored: Flag = False, once: bool = False
    ) -> None:
        self.values, self.stored, self.once = literal(values, shape, whole=False), stored, once
        self.shape = _beside(x, self.values.dims)
        self.buffers = self.shape.values

    def module(self) -> Call:
        return _buffer(self.values.call, self.stored)

    def caption(self) -> str:
        return f"constant {dims_text(self.shape.dims, '×')}"


class Loaded(Source, name="loaded"):
    """A buffer under its label whose values only a checkpoint has. Until one is loaded they are NaN."""

    family = "shape"

    def __init__(self, x: Shape, shape: Dims, once: bool = False) -> None:
        self.shape, self.once = _beside(x, (shape,) if isinstance(shape, int) else shape), once
        self.buffers = self.shape.values

    def module(self) -> Call:
        return _buffer(Call(UNLOADED, Setting("shape", self.shape.dims)), stored=True)


class Take(Op, name="take"):
    """The entries of an axis at fixed `indices`, whose shape replaces the axis. Its arguments are as `constant`'s."""

    family = "shape"
    is_module, keeps_input = False, False

    def __init__(
        self, x: Shape, indices: Values, axis: Axis = None, shape: Stride = None, stored: Flag = False
    ) -> None:
        at = self.axis = axis_of(axis, x)
        self.indices, self.stored = literal(indices, shape, whole=True), stored
        dims, least, most, _ = self.indices
        if least < -x.dims[at] or most >= x.dims[at]:
            raise error("argument", f"axis {at} of {x} has no entry {most if most >= x.dims[at] else least}")
        roles = x.roles[at] if len(dims) == 1 else OTHER * len(dims)
        self.shape = Shape((*x.dims[:at], *dims, *x.dims[at + 1 :]), x.roles[:at] + roles + x.roles[at + 1 :])
        self.buffers = prod(dims)
        # Where positions lay along the axis, they are now anywhere.
        self.scrambles = x.roles[at] != CHANNEL
        self.carries = (tuple(None if axis == at else axis + (len(dims) - 1) * (axis > at) for axis in range(x.rank)),)

    def module(self) -> Call:
        return _buffer(self.indices.call, self.stored)

    def use(self, module: str, x: str) -> str:
        # Indexing by a tensor of no axes would read it on the host.
        index, end = (module, "") if self.indices.dims else (f"{module}[None]", f".squeeze({self.axis + 1})")
        return f"{x}[{':, ' * (self.axis + 1)}{index}]{end}"


RELATIVE_INDEX = helper('''
def relative_index(height: int, width: int) -> Tensor:
    """For each pair of positions in a window, the number of the offset between them."""
    places = (torch.arange(height)[:, None] * (2 * width - 1) + torch.arange(width)).flatten()
    return (places[:, None] - places + places[-1]).flatten()
''')


class RelativePositions(Op, name="relative_positions"):
    """Spreads a table of offsets by heads over a window of `size`: a bias of heads x tokens x tokens, for `attend`.

    The table has (2 * size - 1) squared rows. The index is kept under the label, and is `stored` as Swin's is.
    """

    family = "shape"
    is_module, keeps_input = False, False

    def __init__(self, x: Shape, size: Extent, stored: Flag = True) -> None:
        self.size, self.stored = (size, size) if isinstance(size, int) else size, stored
        offsets, self.tokens = prod(2 * side - 1 for side in self.size), prod(self.size)
        if len(self.size) != 2:
            raise error("argument", "size is one number, or a height and a width")
        if x.rank != 2 or x.dims[0] != offsets:
            raise error("shape", f"relative_positions needs a table of {offsets} offsets by heads, but got {x}")
        self.shape, self.buffers = Shape((x.dims[1], self.tokens, self.tokens), OTHER * 3), self.tokens**2

    def module(self) -> Call:
        return _buffer(Call(RELATIVE_INDEX, *map(Setting, ("height", "width"), self.size)), self.stored)

    def use(self, module: str, x: str) -> str:
        return f"{x}.mT[:, :, {module}.view({self.tokens}, {self.tokens})]"


Lengths = Annotated[
    tuple[int, ...],
    Rule("a list of whole numbers", lambda v: type(v) is tuple and all(type(n) is int and 0 <= n < 2**31 for n in v)),
]


class Unused(Op, name="unused"):
    """Passes its input on, and keeps a tensor under its label that nothing reads or trains, for checkpoints."""

    family = "shape"
    is_module, is_view, keeps_input = False, True, False

    def __init__(self, x: Shape, shape: Lengths, buffer: Flag = False, values: Values = 0) -> None:
        self.values = literal(values, shape, whole=False)
        self.shape, self.stored, self.is_buffer = x, shape, buffer
        self.parameters, self.buffers = (0, prod(shape)) if buffer else (prod(shape), 0)

    def weight_shapes(self) -> object:
        return self.name, self.stored

    def module(self) -> Call:
        values = self.values.call
        return (
            Call("nn.Buffer", values)
            if self.is_buffer
            else Call("nn.Parameter", values, Setting("requires_grad", False, True))
        )

    def use(self, module: str, x: str) -> str:
        return x


ALIAS = helper('''
class Alias(nn.Module):
    """Lets the module that holds it save and load its tensors under `of` by a second `name` too."""

    def __init__(self, name: str, of: str) -> None:
        super().__init__()
        self.name, self.of = name, of

    def forward(self, x: Tensor) -> Tensor:
        return x

    def paths(self, prefix: str) -> tuple[str, str]:
        holder = prefix[: prefix.rfind(".", 0, -1) + 1]
        return holder + self.name, holder + self.of

    def _save_to_state_dict(self, state, prefix, keep_vars) -> None:
        name, of = self.paths(prefix)
        for key in [key for key in state if f"{key}.".startswith(f"{of}.")]:
            state[name + key.removeprefix(of)] = state[key]

    def _load_from_state_dict(self, state, prefix, metadata, strict, missing, unexpected, errors) -> None:
        name, _ = self.paths(prefix)
        unexpected[:] = [key for key in unexpected if not f"{key}.".startswith(f"{name}.")]
''')


class Alias(Op, name="alias"):
    """Passes its input on. Checkpoints get the weights of an earlier step, `of`, under a second `name` too.

    Both are paths from the group that it stands in, last. This keeps the keys of a model whose weights are tied.
    """

    family = "shape"
    is_view, keeps_input = True, False

    def __init__(self, x: Shape, name: str, of: str) -> None:
        self.shape, self.names = x, (name, of)

    def module(self) -> Call:
        return Call(ALIAS, *map(Setting, ("name", "of"), self.names))
