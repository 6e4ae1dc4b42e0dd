"""Tensors that a region has not computed, with the shapes and strides that the graph's nodes see."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import prod
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ...kernels.cpu.formulas import View
from ...kernels.cpu.interleave import MOST_CHANNELS, interleave
from ...kernels.cpu.program import Buffer, Extent
from .expressions import Expression
from .tape import Tape, starts_of

Shape = tuple[int, ...]
IMAGES, PIXELS, CHANNELS = range(3)


class Unsupported(Exception):
    """A node is left to PyTorch, which also gets to report whatever is wrong with it."""


def require(condition: object, what: str) -> None:
    if not condition:
        raise Unsupported(what)


def dense_strides(shape: Sequence[int], order: Sequence[int]) -> Shape:
    """With the axes in `order` from the outermost in."""
    strides, step = [0] * len(shape), 1
    for axis in reversed(order):
        strides[axis], step = step, step * shape[axis]
    return tuple(strides)


def lies_in(shape: Sequence[int], strides: Sequence[int], order: Sequence[int]) -> bool:
    """Whether a tensor is dense with its axes in `order`."""
    return all(length == 1 or a == b for length, a, b in zip(shape, strides, dense_strides(shape, order), strict=True))


def order_of(strides: Sequence[int]) -> Shape:
    return tuple(sorted(range(len(strides)), key=lambda axis: -strides[axis]))


def with_last(axis: int, rank: int) -> Shape:
    return (*(other for other in range(rank) if other != axis % rank), axis % rank)


@dataclass(eq=False, frozen=True)
class Value:
    """A dense view of rows of channels. Its pieces lie side by side along the channels."""

    pieces: tuple[Expression, ...]
    shape: Shape
    strides: Shape
    dtype: torch.dtype

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def extent(self) -> Extent:
        return self.pieces[0].extent._replace(channels=sum(x.channels for x in self.pieces))

    @property
    def order(self) -> Shape:
        return order_of(self.strides)

    def kinds(self) -> list[int | None]:
        """For each axis, whether it runs along images, pixels or channels. None if its length is 1."""
        _, pixels, channels = self.extent
        kinds = (
            CHANNELS if step < channels else PIXELS if step < pixels * channels else IMAGES for step in self.strides
        )
        return [kind if length > 1 else None for kind, length in zip(kinds, self.shape, strict=True)]

    def lies_in(self, order: Sequence[int]) -> bool:
        return lies_in(self.shape, self.strides, order)

    def with_pieces(self, pieces: Sequence[Expression]) -> "Value":
        return replace(self, pieces=tuple(pieces))


def shaped(pieces: Sequence[Expression], shape: Sequence[int], order: Sequence[int], dtype: torch.dtype) -> Value:
    return Value(tuple(pieces), tuple(shape), dense_strides(shape, order), dtype)


def _is_planar(tensor: Tensor, order: Sequence[int], extent: Extent) -> bool:
    """Whether it is a batch of images as PyTorch lays them out, where kernels need their few channels last."""
    is_wanted = tensor.ndim == 4 and tuple(order) == with_last(1, 4) and tensor.shape[:2] == extent[::2]
    is_dense = tensor.dtype is torch.float32 and tensor.is_contiguous()
    return is_wanted and is_dense and extent.pixels > 1 and 1 < extent.channels <= MOST_CHANNELS


class Input(NamedTuple):
    tensor: Tensor
    order: Shape  # in which the kernels need its axes
    leaf: Expression


class Trace:
    """The lowering of one region."""

    def __init__(self, constants: frozenset[int] = frozenset()) -> None:
        """`constants` are the ids of the tensors that never change."""
        self.tape, self.constants = Tape(torch.is_grad_enabled()), constants
        self.is_mixed = torch.is_autocast_enabled("cpu")
        self.inputs: dict[tuple[int, Shape, Extent], Input] = {}
        self.written: set[int] = set()  # the ids of the tensors that it updates in place

    def leaf(self, tensor: Any, order: Sequence[int], extent: Extent) -> Expression:
        is_plain = type(tensor) in (Tensor, nn.Parameter) and tensor.is_cpu and tensor.layout is torch.strided
        require(
            is_plain and not tensor.is_nested and tensor.dtype in (torch.float32, torch.bfloat16), "this kind of tensor"
        )
        require(tensor.numel() == prod(extent) > 0, "a tensor of this size")
        key = id(tensor), tuple(order), extent
        if key not in self.inputs:
            buffer = Buffer(extent, tensor.dtype, len(self.inputs), id(tensor) in self.constants)
            buffer.identity = key if buffer.is_constant else None
            leaf = self.tape.schedule.leaf(View(buffer), extent)
            leaf.depends_on = 1 << len(self.inputs) if self.tape.trains and tensor.requires_grad else 0
            if _is_planar(tensor, order, extent) and not (leaf.depends_on or buffer.is_constant):
                order, leaf = range(tensor.ndim), self._interleaved(buffer)
            self.inputs[key] = Input(tensor, tuple(order), leaf)
        return self.inputs[key].leaf

    def _interleaved(self, planes: Buffer) -> Expression:
        rows = Buffer(planes.extent)
        _, (leaf,) = self.tape.schedule.kernel(
            lambda program, *_: interleave(program.phase, planes, rows), [], reads=[planes], writes=[rows]
        )
        return leaf

    def rows(self, x: Any, axis: int) -> Value:
        """A value or a tensor, with its channels along `axis`."""
        require(isinstance(x, Value | Tensor) and -x.ndim <= axis < x.ndim, "this input")
        if isinstance(x, Value):
            require(x.shape[axis] == x.extent.channels and (x.strides[axis] == 1 or x.shape[axis] == 1), "another axis")
            return x
        order = with_last(axis, x.ndim)
        lengths = [x.shape[each] for each in order]
        extent = Extent(prod(lengths[:-1][:1]), prod(lengths[1:-1]), lengths[-1])
        return shaped([self.leaf(x, order, extent)], x.shape, order, x.dtype)

    def as_it_lies(self, x: Any) -> Value:
        """A value, or a tensor with its channels along the axis that is innermost in memory."""
        require(isinstance(x, Value) or (isinstance(x, Tensor) and x.ndim), "this input")
        if isinstance(x, Value):
            return x
        return self.rows(x, 1 if x.ndim == 4 and x.is_contiguous(memory_format=torch.channels_last) else -1)

    def maps(self, x: Any, rank: int = 4) -> Value:
        """Channels-last images."""
        x = self.rows(x, 1)
        require(x.ndim == rank and x.lies_in(with_last(1, rank)) and x.extent.images == x.shape[0], "this layout")
        return x

    def per_channel(self, vector: Any, like: Sequence[Expression]) -> list[Expression]:
        """A layer's own weights, cut up as some pieces are."""
        require(isinstance(vector, Tensor) and vector.ndim == 1 and vector.dtype is torch.float32, "such weights")
        return self.cut_like([self.leaf(vector, (0,), Extent(1, 1, sum(x.channels for x in like)))], like)

    def cut_like(self, pieces: Sequence[Expression], like: Sequence[Expression]) -> list[Expression]:
        if len(pieces) == 1 and pieces[0].channels == 1:
            return [pieces[0]] * len(like)
        cuts = (self.tape.cut(pieces, start, x.channels) for x, start in zip(like, starts_of(like), strict=True))
        return [self.tape.join(cut, cut[0].dtype) for cut in cuts]

    def beside(self, other: Any, leader: Value) -> Sequence[Expression]:
        """The pieces of a value or tensor that is broadcast against `leader`."""
        missing = leader.ndim - other.ndim
        shape = (1,) * missing + tuple(other.shape)
        extent = extent_within(leader, shape)
        order = [axis - missing for axis in leader.order if axis >= missing]
        if isinstance(other, Tensor):
            return [self.leaf(other, order, extent)]
        require(other.extent == extent and other.lies_in(order), "operands in different layouts")
        return other.pieces

    def product_type(self, x: Value) -> torch.dtype:
        """Of a convolution's or a matrix product's result."""
        require(
            torch.get_autocast_dtype("cpu") is torch.bfloat16 if self.is_mixed else x.dtype is torch.float32,
            "this type",
        )
        return torch.bfloat16 if self.is_mixed else torch.float32


def extent_within(value: Value, shape: Sequence[int]) -> Extent:
    """The extent of a shape that has some of a value's lengths, and 1 for the others."""
    kinds = value.kinds()
    kept = [
        {own == 1 for own, its in zip(shape, kinds, strict=True) if its == kind} for kind in (IMAGES, PIXELS, CHANNELS)
    ]
    require(all(len(each) < 2 for each in kept), "a part of the pixels or channels")
    kept[IMAGES] = kept[IMAGES] or kept[PIXELS]  # one axis may run along both
    extent = Extent(*(1 if True in each else length for each, length in zip(kept, value.extent, strict=True)))
    require(
        prod(extent) == prod(shape) and (extent.pixels == 1 or extent.images == value.extent.images), "this broadcast"
    )
    return extent
