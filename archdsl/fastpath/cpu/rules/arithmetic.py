"""Activations, arithmetic and sums. None is a kernel: they end up in the formulas of the kernels around them."""

import operator
from dataclasses import replace
from functools import partial, reduce
from math import prod
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ....kernels.cpu.activations import ACTIVATIONS
from ... import composites
from ..expressions import constant
from ..values import Trace, Value, extent_within, require, shaped
from .table import rule


def is_number(x: Any) -> bool:
    return type(x) in (int, float)


def activate(name: str, trace: Trace, input: Any, *given: Any, inplace: bool = False, **named: Any) -> Value:
    defaults = ACTIVATIONS[name].settings
    settings = {**defaults, **dict(zip(defaults, given, strict=False)), **named}
    is_known = len(settings) == len(defaults) and all(is_number(x) or type(x) is str for x in settings.values())
    require(is_known and not (inplace or any(given[len(defaults) :])), "these settings")
    x = trace.as_it_lies(input)
    return x.with_pieces([trace.tape.apply(name, piece, *settings.values()) for piece in x.pieces])


for _name in ACTIVATIONS:
    rule(_name)(partial(activate, _name))
for _name, _exponent in {"sqrt": 0.5, "rsqrt": -0.5, "square": 2, "reciprocal": -1}.items():
    rule(_name)(partial(activate, "pow", exponent=_exponent))


@rule("clamp", "clip")
def clamp(trace: Trace, input: Any, min: Any = None, max: Any = None) -> Value:
    require(min is not None or max is not None, "these settings")
    x = input if min is None else activate("clamp_min", trace, input, min)
    if max is None:
        return x
    require(is_number(max), "these settings")
    return activate("neg", trace, activate("clamp_min", trace, activate("neg", trace, x), -max))


def binary(op: str, trace: Trace, input: Any, other: Any) -> Value:
    tensors = [x for x in (input, other) if not is_number(x)]
    require(all(isinstance(x, Value | Tensor) for x in tensors), "these operands")
    rank = max(x.ndim for x in tensors)
    shapes = [(1,) * (rank - x.ndim) + tuple(x.shape) for x in tensors]
    shape = tuple(max(lengths) for lengths in zip(*shapes, strict=True))
    require(all(own in (1, length) for each in shapes for own, length in zip(each, shape, strict=True)), "these shapes")
    whole = sorted((x for x in tensors if tuple(x.shape) == shape), key=lambda x: isinstance(x, Tensor))
    require(whole, "operands that are both broadcast")
    leader = trace.as_it_lies(whole[0])
    sides = [
        [constant(x)] if is_number(x) else leader.pieces if x is whole[0] else trace.beside(x, leader)
        for x in (input, other)
    ]
    like = max((side for side in sides if sum(x.channels for x in side) == leader.extent.channels), key=len)
    # A tensor without axes counts as a number, which leaves the other's type as it is.
    dtype = reduce(torch.promote_types, [x.dtype for x in tensors if x.ndim == 0 == rank or x.ndim])
    pieces = [
        getattr(trace.tape, op)(a, b) for a, b in zip(*(trace.cut_like(side, like) for side in sides), strict=True)
    ]
    for x in pieces:
        x.dtype = dtype
    return Value(tuple(pieces), shape, leader.strides, dtype)


for _name, _targets in {"add": [], "sub": [], "mul": [], "div": [operator.truediv, "true_divide"]}.items():
    rule(_name, *_targets)(partial(binary, _name))


@rule(composites.keeping_type)
def keeping_type(trace: Trace, op: Any, input: Any, other: Any) -> Value:
    y = binary({operator.truediv: "div"}.get(op, op.__name__), trace, input, other)
    require(y.shape == tuple(input.shape), "these shapes")
    return replace(y, dtype=input.dtype)


@rule("prelu")
def prelu(trace: Trace, input: Any, weight: Any) -> Value:
    x, tape = trace.rows(input, 1), trace.tape
    slopes = trace.per_channel(weight, x.pieces if len(weight) > 1 else [constant(0)])
    pieces = []
    for piece, slope in zip(x.pieces, trace.cut_like(slopes, x.pieces), strict=True):
        positive = tape.apply("relu", piece)
        pieces.append(tape.add(positive, tape.mul(tape.sub(piece, positive), slope)))
    return replace(x, pieces=tuple(pieces), dtype=trace.product_type(x))


@rule("addcmul")
def addcmul(trace: Trace, input: Any, tensor1: Any, tensor2: Any) -> Value:
    return binary("add", trace, input, binary("mul", trace, tensor1, tensor2))


@rule("expand_as")
def expand_as(trace: Trace, input: Any, other: Any) -> Value:
    like = trace.as_it_lies(other)
    ones = like.with_pieces([trace.tape.widened(1, x.extent) for x in like.pieces])
    return replace(binary("mul", trace, input, ones), dtype=input.dtype)


@rule("sum")
def total(trace: Trace, input: Any, dim: Any = None, keepdim: bool = False) -> Value:
    require(dim not in (None, (), []), "a sum of everything")
    input = trace.as_it_lies(input)
    given = [dim] if isinstance(dim, int) else dim
    require(all(type(axis) is int and -input.ndim <= axis < input.ndim for axis in given), "these axes")
    axes = {axis % input.ndim for axis in given}
    shape = [1 if axis in axes else length for axis, length in enumerate(input.shape)]
    extent = extent_within(input, shape)
    pieces = [trace.tape.total(x, extent._replace(channels=min(x.channels, extent.channels))) for x in input.pieces]
    y = shaped(pieces if extent.channels > 1 else [reduce(trace.tape.add, pieces)], shape, input.order, input.dtype)
    kept = [axis for axis in range(input.ndim) if keepdim or axis not in axes]
    return Value(y.pieces, tuple(shape[axis] for axis in kept), tuple(y.strides[axis] for axis in kept), y.dtype)


@rule("mean")
def mean(trace: Trace, input: Any, dim: Any = None, keepdim: bool = False) -> Value:
    y = total(trace, input, dim, keepdim)
    return binary("mul", trace, y, prod(y.shape) / prod(input.shape))


@rule(F.softmax, torch.softmax, "softmax")
def softmax(trace: Trace, input: Any, dim: Any = None, _stacklevel: int = 3, dtype: Any = None) -> Value:
    require(type(dim) is int and type(_stacklevel) is int and dtype is None, "these settings")
    x, tape = trace.rows(input, dim), trace.tape
    joined = tape.join(x.pieces, x.dtype)
    raised = tape.apply("exp", tape.sub(joined, tape.reduce_channels(joined, is_max=True)))
    return x.with_pieces([tape.div(raised, tape.reduce_channels(raised, is_max=False))])


@rule("norm")
def norm(trace: Trace, input: Any, p: Any = 2, dim: Any = None, keepdim: bool = False, **unset: Any) -> Value:
    require(p in (1, 2) and not any(unset.values()), "this norm")
    if p == 1:
        return total(trace, activate("abs", trace, input), dim, keepdim)
    squares = total(trace, activate("pow", trace, input, 2), dim, keepdim)
    # Through a ReLU, the infinite slope at zero passes nothing on, as in PyTorch.
    return activate("pow", trace, activate("relu", trace, squares), 0.5)


@rule(F.normalize)
def normalize(trace: Trace, input: Any, p: Any = 2.0, dim: Any = 1, eps: float = 1e-12, out: Any = None) -> Value:
    require(out is None, "out=")
    return binary("div", trace, input, activate("clamp_min", trace, norm(trace, input, p, dim, True), eps))
