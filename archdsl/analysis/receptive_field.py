"""Which input positions each tensor's positions depend on."""

from typing import NamedTuple

from ..ir import Shape
from ..ops import Op


class ReceptiveField(NamedTuple):
    size: tuple[int, ...]
    stride: tuple[int, ...]
    center: tuple[float, ...]  # of the first position, where the input's first pixel spans 0 to 1
    is_global: bool

    def to_json(self) -> dict[str, object]:
        return {"size": [*self.size], "stride": [*self.stride], "center": [*self.center], "global": self.is_global}

    def __str__(self) -> str:
        return "x".join(map(str, self.size)) + " global" * self.is_global


class Interval(NamedTuple):
    """Along one axis: the input positions that the first position reads, and the step to the next."""

    start: int
    end: int
    stride: int


class Reach(NamedTuple):
    """A tensor's dependence on the input. `local` is empty if no path keeps positions apart."""

    local: tuple[Interval, ...]
    is_global: bool

    @classmethod
    def of_input(cls, shape: Shape) -> "Reach":
        return cls((Interval(0, 1, 1),) * len(shape.size), False)

    def field(self, shape: Shape, image: Shape) -> ReceptiveField | None:
        if not shape.size:
            return None
        axes = self.local or tuple(Interval(0, length, length) for length in image.size)
        return ReceptiveField(
            size=tuple(axis.end - axis.start for axis in axes),
            stride=tuple(axis.stride for axis in axes),
            center=tuple((axis.start + axis.end) / 2 for axis in axes),
            is_global=self.is_global,
        )


def advance(op: Op, inputs: list[tuple[Reach, Shape]]) -> Reach:
    """The reach of an op's output."""
    if op.mixes_positions:
        return Reach((), True)
    # A branch that broadcasts reaches every position from one place, which no sliding field describes.
    aligned = [reach.local for reach, shape in inputs if op.windows or shape.size == op.shape.size]
    is_global = any(
        reach.is_global or (shape.size and shape.size != op.shape.size and not op.windows) for reach, shape in inputs
    )
    local = tuple(
        Interval(min(a.start for a in axes), max(a.end for a in axes), max(a.stride for a in axes))
        for axes in zip(*filter(None, aligned), strict=True)
    )
    if op.windows and local:
        local = tuple(
            Interval(
                start - window.before * step, end + (window.extent - 1 - window.before) * step, step * window.stride
            )
            for (start, end, step), window in zip(local, op.windows, strict=True)
        )
    return Reach(local, is_global)
