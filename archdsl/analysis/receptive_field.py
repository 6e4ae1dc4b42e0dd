"""Which input positions each tensor's values depend on."""

from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

from ..ir import Shape, dims_text
from ..ir.shape import SPATIAL
from ..ops import Op
from .patterns import Pattern, UnknownFieldError
from .positions import Positions, joined


class ReceptiveField(NamedTuple):
    size: tuple[int, ...]
    stride: tuple[float, ...]
    center: tuple[float, ...]  # of the first position, where the input's first pixel spans 0 to 1
    is_global: bool

    def to_json(self) -> dict[str, object]:
        return {"size": [*self.size], "stride": [*self.stride], "center": [*self.center], "global": self.is_global}

    def __str__(self) -> str:
        return dims_text(self.size) + (" global" if self.is_global else "")


class Reach(NamedTuple):
    """A tensor's dependence on the input. `positions` is None if no path keeps positions apart."""

    positions: Positions | None
    is_global: bool

    @classmethod
    def of_input(cls, shape: Shape) -> "Reach":
        return cls(Positions.of_input(*shape.dims) if shape.size else None, False)

    @property
    def is_unknown(self) -> bool:
        return self.positions is not None and self.positions.patterns is None and not self.is_global

    def local(self, shape: Shape) -> tuple[Pattern, ...]:
        """A pattern for each spatial axis, if the tensor is still a map of the input."""
        axes = _spatial_axes(shape)
        if not (self.positions and self.positions.patterns and all(map(self.positions.is_alone, axes))):
            return ()
        patterns = tuple(self.positions.patterns[source] for source in self.positions.sources(axes))
        return patterns if len(patterns) == len(self.positions.patterns) else ()

    def field(self, shape: Shape, image: Shape) -> ReceptiveField | None:
        if self.positions and self.positions.patterns and shape.rank > 1:
            axes = self.local(shape) or self.positions.patterns
        elif self.is_global and shape.size and image.size:
            axes = tuple(Pattern(((0, length),), length) for length in image.size)
        else:
            return None
        found = [list(filter(None, axis.intervals)) for axis in axes]
        strides = (axis.shift / len(axis.intervals) for axis in axes)
        return ReceptiveField(
            size=tuple(max(end - start for start, end in intervals) for intervals in found),
            stride=tuple(int(stride) if stride.is_integer() else stride for stride in strides),
            center=tuple(sum(intervals[0]) / 2 for intervals in found),
            is_global=self.is_global,
        )


def _spatial_axes(shape: Shape) -> list[int]:
    return [axis for axis, role in enumerate(shape.roles) if role == SPATIAL]


def advance(op: Op, inputs: Sequence[tuple[Reach, Shape]]) -> Reach:
    """The reach of an op's output."""
    if not op.reads_input:
        return Reach(None, False)
    if op.mixes_positions:
        return Reach(None, any(reach.positions or reach.is_global for reach, _ in inputs))
    is_global, parts = any(reach.is_global for reach, _ in inputs), []
    for index, (reach, shape) in enumerate(inputs[:1] if op.axis_maps() or op.views() else inputs):
        if not (before := reach.positions):
            continue
        try:
            after = _passed(op, index, before, shape)
        except UnknownFieldError:
            after = before.scrambled(op.shape.dims)
        # Mixing has used up a whole axis of the input. Positions that are only moved or picked mix nothing.
        is_whole = bool(set(before.sources()) - set(after.sources())) and after.patterns is not None
        is_global |= (is_whole and not op.picks and not op.views()) or not after.sources()
        if op.gathers_statistics and (is_whole or not op.carries or not after.sources()):
            is_global, after = True, before if shape == op.shape else after
        elif op.gathers_statistics:
            parts.append(before)
        if after.sources() and all(any(pattern.intervals) for pattern in after.patterns or ()):
            parts.append(after)
    return Reach(_gathered(parts, op.shape) if parts else None, is_global)


def _gathered(parts: list[Positions], shape: Shape) -> Positions:
    try:
        return joined(parts) if len(parts) > 1 else parts[0]
    except UnknownFieldError:
        return parts[0].scrambled(
            shape.dims, (axis for axis in range(shape.rank) if any(p.sources([axis]) for p in parts))
        )


def _passed(op: Op, index: int, positions: Positions, x: Shape) -> Positions:
    """Where the positions of the op's input number `index` lie in its output."""
    y = op.shape
    if op.scrambles:
        raise UnknownFieldError
    if views := op.views():
        dims = x.dims
        for kind, numbers in views:
            dims = numbers if kind == "reshape" else tuple(dims[axis] for axis in numbers)
            targets = () if kind == "reshape" else list(map(numbers.index, range(len(dims))))
            positions = positions.moved(targets, dims) if targets else positions.reshaped(dims)
        return _as_maps(positions, y)
    for axis, entry in op.picks:
        positions = positions.picked(axis, entry)
    if maps := op.axis_maps():
        old, new = _spatial_axes(x), _spatial_axes(y)
        if not len(old) == len(new) == len(maps):
            raise UnknownFieldError
        for axis, reads, length in zip(old, maps, y.size, strict=True):
            positions = positions.slid(axis, reads, length)
        if not op.carries and x.roles != y.roles:
            if positions.sources(axis for axis in range(x.rank) if axis not in old):
                raise UnknownFieldError
            return positions.moved([new[old.index(axis)] if axis in old else None for axis in range(x.rank)], y.dims)
    targets_of_axes = op.carries[index] if op.carries else _in_place(op, x, positions)
    try:
        return _as_maps(positions.moved(targets_of_axes, y.dims), y)
    except UnknownFieldError:
        holding = (target for axis, target in enumerate(targets_of_axes) if positions.sources([axis]))
        return positions.scrambled(y.dims, (target for target in holding if target is not None))


def _in_place(op: Op, x: Shape, positions: Positions) -> Sequence[int | None]:
    """For an op that says nothing of its axes: each stays what it was, or at least the spatial ones do."""
    y = op.shape
    if x.rank == y.rank and (x.dims == y.dims or x.roles == y.roles or x.size != y.size):
        return range(x.rank)
    old, new = _spatial_axes(x), _spatial_axes(y)
    if x.keeping(old).dims != y.size or positions.sources(axis for axis in range(x.rank) if axis not in old):
        raise UnknownFieldError
    return [new[old.index(axis)] if axis in old else None for axis in range(x.rank)]


def _as_maps(positions: Positions, shape: Shape) -> Positions:
    """Channels that were moved next to a position's digit, as a pixel shuffle does, become positions too."""
    for axis in _spatial_axes(shape):
        digits = positions.layout[axis]
        if len(digits) > 1 and digits[0].source >= 0:
            with suppress(UnknownFieldError):
                positions = positions.whole(axis)
    return positions
