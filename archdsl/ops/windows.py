"""Local windows for attention, and rolls."""

from math import ceil
from typing import Annotated

from ..diagnostics import error
from ..ir import Shape
from ..ir.shape import CHANNEL, OTHER, SPATIAL
from .arguments import Axes, Count, Ints, Rule, Whole, Wholes, axes_in_order, rule_of
from .base import AxisMap, MergeOp, Op, Window
from .code import Call, Setting, by_keyword, function_module, helper, length_code
from .merges import mismatch
from .tensors import Source

helper('''
def window_shifts(maps: Tensor, size: int, shift: int) -> list[int]:
    """An axis that fits in one window isn't shifted."""
    return [shift if side > size else 0 for side in maps.shape[1:3]]
''')
TO_WINDOWS = helper('''
def to_windows(x: Tensor, size: int, shift: int = 0) -> Tensor:
    """(batch, height, width, channels) to (batch, rows, columns, size², channels)."""
    x = F.pad(x, (0, 0, 0, -x.shape[2] % size, 0, -x.shape[1] % size))
    if shift:
        x = x.roll([-step for step in window_shifts(x, size, shift)], (1, 2))
    x = x.unflatten(2, (-1, size)).unflatten(1, (-1, size))
    return x.transpose(2, 3).flatten(3, 4)
''')
FROM_WINDOWS = helper('''
def from_windows(x: Tensor, maps: Tensor, size: int, shift: int = 0) -> Tensor:
    """The reverse of `to_windows`, to the height and width of `maps`."""
    x = x.unflatten(3, (size, size)).transpose(2, 3).flatten(3, 4).flatten(1, 2)
    if shift:
        x = x.roll(window_shifts(x, size, shift), (1, 2))
    return x[:, : maps.shape[1], : maps.shape[2]]
''')
WINDOW_MASK = helper('''
def window_mask(maps: Tensor, size: int, shift: int) -> Tensor:
    """An attention bias that keeps apart what the shift brought from opposite edges."""
    down, across = window_shifts(maps, size, shift)
    regions = maps.new_zeros(1, *(side + -side % size for side in maps.shape[1:3]), 1)
    regions[:, :down] += 1
    regions[:, :, :across] += 2
    regions = to_windows(regions, size, shift).unsqueeze(3)
    return -100 * (regions != regions.mT).to(maps.dtype)
''')
WINDOWS = function_module("Windows", f"{TO_WINDOWS}(x, self.size, self.shift)", size="int", shift="int")
MASK = function_module(
    "WindowMask",
    f"{WINDOW_MASK}(x, self.size, self.shift).expand(x.shape[0], *[-1] * 5)",
    size="int",
    shift="int",
)


def _grid(name: str, x: Shape, size: int, shift: int) -> tuple[int, ...]:
    """How many windows there are along each axis."""
    if x.roles != SPATIAL * 2 + CHANNEL:
        message = f"{name} needs 2 spatial axes and then the channels, but its input is {x}"
        raise error("shape", message, hint="permute(1, 2, 0) puts the channels last")
    if not 0 <= shift < size:
        raise error("argument", f"shift must be from 0 to {size - 1}, but it is {shift}")
    return tuple(ceil(length / size) for length in x.size)


def _shifts(grid: tuple[int, ...], shift: int) -> list[int]:
    return [shift if count > 1 else 0 for count in grid]


class Windows(Op, name="windows"):
    """Cuts height x width x channels into rows x columns of windows, each of `size` squared tokens by channels.

    The bottom and right are padded with zeros to fit. `shift` moves the grid down and right, wrapping around, along
    each axis that has more than one window.
    """

    family = "shape"
    keeps_input = False

    def __init__(self, x: Shape, size: Count, shift: Whole = 0) -> None:
        grid, self.size, self.shift = _grid(self.name, x, size, shift), size, shift
        self.shape = Shape((*grid, size**2, x.dims[2]), SPATIAL * 2 + OTHER + CHANNEL)
        self.windows = tuple(Window(size, size, -step, 0) for step in _shifts(grid, shift))

    def module(self) -> Call:
        return by_keyword(WINDOWS, size=self.size, shift=self.shift)

    def expression(self, *inputs: str) -> str:
        return f"{TO_WINDOWS}({inputs[0]}, size={self.size}, shift={self.shift})"

    def caption(self) -> str:
        return f"windows {self.size}×{self.size}"


class Unwindows(MergeOp, name="unwindows"):
    """The reverse of `windows`. The second branch gives the maps that were cut, for their size."""

    keeps_input = False

    def __init__(self, xs: tuple[Shape, ...], size: Count, shift: Whole = 0) -> None:
        if len(xs) != 2 or xs[0].dims[:-1] != (*_grid(self.name, xs[1], size, shift), size**2):
            raise mismatch(f"unwindows needs windows of size {size}, and then the maps that they were cut from", xs)
        self.shape, self.size, self.shift = xs[1].resized(2, xs[0].dims[-1]), size, shift
        self.shifts = _shifts(xs[0].dims[:2], shift)

    def expression(self, *inputs: str) -> str:
        return f"{FROM_WINDOWS}({inputs[0]}, {inputs[1]}, size={self.size}, shift={self.shift})"

    def axis_maps(self) -> list[AxisMap]:
        def owner(step: int) -> AxisMap:
            return AxisMap(self.size, 1, lambda at: ((at - step) // self.size,))

        return list(map(owner, self.shifts))


class WindowMask(Source, name="window_mask"):
    """A bias for `attend` in the shifted `windows` of its input: -100 between positions from opposite edges, else 0."""

    family = "shape"
    is_module, is_view = True, False

    def __init__(self, x: Shape, size: Count, shift: Whole, once: bool = False) -> None:
        self.shape = Shape((*_grid(self.name, x, size, shift), 1, size**2, size**2), SPATIAL * 2 + OTHER * 3)
        self.size, self.shift, self.once = size, shift, once

    def module(self) -> Call:
        return by_keyword(MASK, size=self.size, shift=self.shift)

    def use(self, module: str, x: str) -> str:
        return f"{module}({x}[:1])" if self.once else f"{module}({x})"


ROLL = function_module("Roll", "x.roll(self.shifts, self.dims)", shifts="tuple[int, ...]", dims="tuple[int, ...]")
Shifts = Annotated[
    Ints, Rule("a whole number, or one for each axis", lambda v: type(v) is int or rule_of(Wholes).accepts(v))
]


class Roll(Op, name="roll"):
    """Moves values forward along axes, by default the spatial ones. What leaves at one end comes in at the other."""

    family = "shape"
    follows_sizes = ("shifts",)
    keeps_input = False

    def __init__(self, x: Shape, shifts: Shifts, axis: Axes = None) -> None:
        steps = axes_in_order(self.name, shifts, axis, x)
        self.shape, self.steps = x, steps
        moves = (steps.get(index, 0) for index, role in enumerate(x.roles) if role == SPATIAL)
        self.windows = tuple(Window(1, 1, move, -move) for move in moves)

    def module(self) -> Call:
        return Call(ROLL, Setting("shifts", (*self.steps.values(),)), Setting("dims", self._dims(), None))

    def expression(self, *inputs: str) -> str:
        return f"{inputs[0]}.roll({length_code(tuple(self.steps.values()), inputs)}, dims={self._dims()})"

    def _dims(self) -> tuple[int, ...]:
        return tuple(axis + 1 for axis in self.steps)
