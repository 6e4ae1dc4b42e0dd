"""Which input positions each tensor's positions depend on."""

from collections.abc import Iterable, Sequence
from math import gcd, lcm
from typing import NamedTuple

from ..ir import Shape, dims_text
from ..ops import AxisMap, Op

# Resizing by odd ratios, again and again, makes patterns longer than any map. Such a path counts as global.
LONGEST_PATTERN = 4096

Interval = tuple[int, int]  # the first input position, and one past the last


class ReceptiveField(NamedTuple):
    size: tuple[int, ...]
    stride: tuple[float, ...]
    center: tuple[float, ...]  # of the first position, where the input's first pixel spans 0 to 1
    is_global: bool

    def to_json(self) -> dict[str, object]:
        return {"size": [*self.size], "stride": [*self.stride], "center": [*self.center], "global": self.is_global}

    def __str__(self) -> str:
        return dims_text(self.size) + " global" * self.is_global


class Pattern(NamedTuple):
    """Along one axis: what the first few positions read, after which all repeats, `shift` further on.

    One interval does for most networks. After upsampling, neighbours differ, and some may read nothing.
    """

    intervals: tuple[Interval | None, ...]
    shift: int

    def at(self, position: int) -> Interval | None:
        repeats, phase = divmod(position, len(self.intervals))
        found = self.intervals[phase]
        return found and (found[0] + repeats * self.shift, found[1] + repeats * self.shift)

    def through(self, axis: AxisMap) -> "Pattern | None":
        period = len(self.intervals)
        common = gcd(period, axis.inputs)
        count = axis.outputs * period // common
        if count > LONGEST_PATTERN:
            return None

        def outermost(positions: Sequence[int]) -> Sequence[int]:
            # Any position in between repeats one of these, within their span.
            return positions if len(positions) <= 2 * period else [*positions[:period], *positions[-period:]]

        intervals = tuple(_hull(map(self.at, outermost(axis.reads(position)))) for position in range(count))
        return Pattern(intervals, self.shift * axis.inputs // common) if any(intervals) else None


def _hull(intervals: Iterable[Interval | None]) -> Interval | None:
    found = list(filter(None, intervals))
    return (min(start for start, _ in found), max(end for _, end in found)) if found else None


def _union(patterns: Sequence[Pattern]) -> Pattern | None:
    count = lcm(*(len(pattern.intervals) for pattern in patterns))
    if count > LONGEST_PATTERN:
        return None
    intervals = tuple(_hull(pattern.at(position) for pattern in patterns) for position in range(count))
    return Pattern(intervals, max(pattern.shift * count // len(pattern.intervals) for pattern in patterns))


class Reach(NamedTuple):
    """A tensor's dependence on the input. `local` is empty if no path keeps positions apart."""

    local: tuple[Pattern, ...]
    is_global: bool

    @classmethod
    def of_input(cls, shape: Shape) -> "Reach":
        return cls((Pattern(((0, 1),), 1),) * len(shape.size), False)

    def field(self, shape: Shape, image: Shape) -> ReceptiveField | None:
        if not (shape.size and image.size and (self.local or self.is_global)):
            return None
        axes = self.local or tuple(Pattern(((0, length),), length) for length in image.size)
        found = [list(filter(None, axis.intervals)) for axis in axes]
        strides = (axis.shift / len(axis.intervals) for axis in axes)
        return ReceptiveField(
            size=tuple(max(end - start for start, end in intervals) for intervals in found),
            stride=tuple(int(stride) if stride.is_integer() else stride for stride in strides),
            center=tuple(sum(intervals[0]) / 2 for intervals in found),
            is_global=self.is_global,
        )


def advance(op: Op, inputs: list[tuple[Reach, Shape]]) -> Reach:
    """The reach of an op's output."""
    inputs = [(reach, shape) for reach, shape in inputs if op.reads_input and (reach.local or reach.is_global)]
    if op.mixes_positions or not inputs:
        return Reach((), bool(inputs))
    is_global = op.gathers_statistics or any(reach.is_global for reach, _ in inputs)
    local: Sequence[Pattern | None] = inputs[0][0].local
    if axes := op.axis_maps():
        local = [pattern.through(axis) for pattern, axis in zip(inputs[0][0].local, axes, strict=False)]
    elif op.spatial_order and local:
        local = [local[axis] for axis in op.spatial_order]
    elif len(inputs) > 1 or inputs[0][1].size != op.shape.size:
        # A branch that broadcasts reaches every position from one place, which no sliding field describes.
        is_global |= any(shape.size not in ((), op.shape.size) for _, shape in inputs)
        aligned = [reach.local for reach, shape in inputs if reach.local and shape.size == op.shape.size]
        local = list(map(_union, zip(*aligned, strict=True)))
    return Reach(tuple(filter(None, local)), is_global) if all(local) else Reach((), True)
