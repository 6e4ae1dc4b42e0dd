"""Nodes that move no data: views, casts and concatenations."""

import operator
from dataclasses import replace
from functools import partial, reduce
from math import prod
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..values import CHANNELS, Trace, Unsupported, Value, order_of, require, shaped
from .table import rule

VIEWS = (
    *("view", "reshape", "flatten", "unflatten", "squeeze", "unsqueeze", "permute", "transpose", "movedim"),
    *("chunk", "split", "unbind", "select", "narrow"),
)


def view(name: str, trace: Trace, input: Any, *arguments: Any, **named: Any) -> Any:
    """PyTorch works out the strides, on a stand-in whose memory is never touched."""
    if isinstance(input, tuple) and all(isinstance(each, Value) for each in input):
        return input[arguments[0]]
    require(isinstance(input, Value), "")
    index = arguments[0] if arguments and isinstance(arguments[0], tuple) else arguments
    require(not any(isinstance(each, Value | Tensor | torch.dtype) for each in index), "an index of tensors")
    memory = torch.empty(prod(input.shape), dtype=torch.uint8, device="cpu")
    try:
        result = getattr(memory.as_strided(input.shape, input.strides), name)(*arguments, **named)
    except (RuntimeError, IndexError, ValueError) as problem:
        raise Unsupported("a change of the order in memory") from problem

    def seen(each: Tensor) -> Value:
        require(
            each.numel() and each.untyped_storage().data_ptr() == memory.data_ptr(), "a change of the order in memory"
        )
        return _channels_of(trace, input, each)

    return seen(result) if isinstance(result, Tensor) else tuple(map(seen, result))


def _channels_of(trace: Trace, whole: Value, part: Tensor) -> Value:
    """A view must have the same run of channels in every row."""
    extent, order, start = whole.extent, order_of(part.stride()), int(part.storage_offset())
    channels, step = part.numel() // extent.rows, 1
    require(channels * extent.rows == part.numel() and start + channels <= extent.channels, "a part of the rows")
    for axis in reversed(order):
        if part.shape[axis] > 1:
            step = extent.channels if step == channels else step
            require(part.stride(axis) == step, "a part of the rows")
            inner, step = step, step * part.shape[axis]
            require(channels == extent.channels or not inner < channels < step, "a part of the rows")
    return shaped(trace.tape.cut(whole.pieces, start, channels), part.shape, order, whole.dtype)


for _name in VIEWS:
    rule(_name)(partial(view, _name))
rule(operator.getitem)(partial(view, "__getitem__"))


@rule("contiguous", "clone")
def same(trace: Trace, input: Any, memory_format: Any = None) -> Value:
    require(isinstance(input, Value), "")
    return input


@rule(F.dropout, F.dropout2d)
def dropout(trace: Trace, input: Any, p: float = 0.5, training: bool = True, inplace: bool = False) -> Value:
    require(isinstance(input, Value), "")
    require(p == 0 or not training, "random numbers")
    return input


@rule("to", "type_as", "type")
def cast(trace: Trace, input: Any, dtype: Any) -> Value:
    dtype = dtype.dtype if isinstance(dtype, Value) else dtype
    require(isinstance(input, Value), "")
    require(dtype in (torch.float32, torch.bfloat16), "this type")
    # Rounding that a model asks for outside autocast may be the point.
    require(trace.is_mixed or dtype in (input.dtype, torch.float32), "rounding")
    return replace(input, dtype=dtype)


rule("float")(partial(cast, dtype=torch.float32))


@rule("cat", torch.concatenate, torch.concat)
def cat(trace: Trace, tensors: Any, dim: int = 0) -> Value:
    values = [trace.rows(x, dim) for x in tensors]
    first = values[0]
    axis = dim % first.ndim
    order = [*(other for other in first.order if other != axis), axis]
    for x in values:
        others = x.shape[:axis], x.shape[axis + 1 :], x.extent[:CHANNELS]
        require(others == (first.shape[:axis], first.shape[axis + 1 :], first.extent[:CHANNELS]), "these shapes")
        require(x.ndim == first.ndim and x.lies_in(order), "operands in different layouts")
    shape = *first.shape[:axis], sum(x.shape[axis] for x in values), *first.shape[axis + 1 :]
    dtype = reduce(torch.promote_types, (x.dtype for x in values))
    return shaped([piece for x in values for piece in x.pieces], shape, order, dtype)


@rule("stack")
def stack(trace: Trace, tensors: Any, dim: int = 0) -> Value:
    return cat(trace, [view("unsqueeze", trace, x, dim) for x in tensors], dim)
