"""The shape of one sample, and what each axis means."""

from collections.abc import Iterable
from math import prod
from typing import NamedTuple

CHANNEL, SPATIAL, OTHER = "c", "s", "o"


def dims_text(dims: Iterable[int], times: str = "x") -> str:
    return times.join(map(str, dims)) or "scalar"


class Shape(NamedTuple):
    dims: tuple[int, ...]
    roles: str  # a letter for each axis

    @classmethod
    def of_maps(cls, channels: int, *size: int) -> "Shape":
        return cls((channels, *size), CHANNEL + SPATIAL * len(size))

    @property
    def rank(self) -> int:
        return len(self.dims)

    @property
    def values(self) -> int:
        return prod(self.dims)

    @property
    def channel_axis(self) -> int | None:
        return self.roles.index(CHANNEL) if CHANNEL in self.roles else None

    @property
    def channels(self) -> int | None:
        return None if self.channel_axis is None else self.dims[self.channel_axis]

    @property
    def size(self) -> tuple[int, ...]:
        return tuple(dim for dim, role in zip(self.dims, self.roles, strict=True) if role == SPATIAL)

    def resized(self, axis: int, length: int) -> "Shape":
        return Shape((*self.dims[:axis], length, *self.dims[axis + 1 :]), self.roles)

    def keeping(self, axes: list[int]) -> "Shape":
        return Shape(tuple(self.dims[axis] for axis in axes), "".join(self.roles[axis] for axis in axes))

    def __str__(self) -> str:
        return dims_text(self.dims)
