"""What a convolution is asked to do, and all the implementations that offer to do it.

An implementation is a function from a `Problem` to its candidates by name: none if it doesn't apply. They sit in
`implementations/`, and the conformance test holds every candidate to PyTorch in float64.
"""

import importlib
import pkgutil
from collections.abc import Callable
from functools import cache
from math import prod
from typing import NamedTuple

from .ports import Maps
from .program import Buffer, Extent, Program


class Sweep(NamedTuple):
    """How a window moves along one axis: output i reads the inputs i * stride - padding + tap * dilation."""

    inputs: int
    outputs: int
    taps: int = 1
    stride: int = 1
    padding: int = 0  # before the first input
    dilation: int = 1

    @property
    def extent(self) -> int:
        return (self.taps - 1) * self.dilation + 1


class Problem(NamedTuple):
    """A pass of a convolution. A linear layer is one with a row of pixels and one tap.

    The source is its input and the target its output, or with `transposed` the other way round: that is its backward
    pass, and the forward pass of a transposed convolution. `other` has the target's shape.
    """

    images: int
    inputs: int  # channels
    outputs: int
    down: Sweep
    across: Sweep
    groups: int = 1
    channels_last: bool = False  # how the weights lie
    transposed: bool = False
    has_target: bool = True
    has_other: bool = False  # and so a gradient of the weights
    bf16: bool = False  # whether the factors may be rounded to it
    is_frozen: bool = False  # whether the weights are constant

    @property
    def taps(self) -> int:
        return self.down.taps * self.across.taps

    @property
    def is_depthwise(self) -> bool:
        return 1 < self.groups == self.inputs == self.outputs

    @property
    def is_per_pixel(self) -> bool:
        """Whether each output pixel comes from the input pixel in its place, and no other."""
        return all(sweep == Sweep(sweep.inputs, sweep.inputs) for sweep in (self.down, self.across))

    @property
    def weight_shape(self) -> tuple[int, int, int, int]:
        return self.outputs, self.inputs // self.groups, self.down.taps, self.across.taps

    @property
    def macs(self) -> int:
        return self.images * self.down.outputs * self.across.outputs * prod(self.weight_shape)

    @property
    def extents(self) -> tuple[Extent, Extent]:
        """Of the source and the target."""
        before = Extent(self.images, self.down.inputs * self.across.inputs, self.inputs)
        after = Extent(self.images, self.down.outputs * self.across.outputs, self.outputs)
        return (after, before) if self.transposed else (before, after)


class Operands(NamedTuple):
    source: Maps
    weights: Buffer
    target: Maps | None
    other: Maps | None = None
    gradient: Buffer | None = None  # of the weights, laid out as they are


Algorithm = Callable[[Program, Problem, Operands], None]
Implementation = Callable[[Problem], dict[str, Algorithm]]

IMPLEMENTATIONS: list[Implementation] = []
PYTORCH = "pytorch"


def implementation(offer: Implementation) -> Implementation:
    IMPLEMENTATIONS.append(offer)
    return offer


@cache
def _import_all() -> None:
    package = importlib.import_module(f"{__package__}.implementations")
    for module in pkgutil.iter_modules(package.__path__):
        importlib.import_module(f"{package.__name__}.{module.name}")


def implementations() -> list[Implementation]:
    _import_all()
    return IMPLEMENTATIONS


def candidates(problem: Problem) -> dict[str, Algorithm]:
    """Each implementation's best guess comes before its others, and PyTorch's own op, which is always there, last."""
    found = {name: algorithm for offer in reversed(implementations()) for name, algorithm in offer(problem).items()}
    return dict(sorted(found.items(), key=lambda item: item[0] == PYTORCH))
