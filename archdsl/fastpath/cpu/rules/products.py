"""Convolutions, linear layers and attention."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ....kernels.cpu.attention import Heads
from ....kernels.cpu.program import Extent
from ....kernels.cpu.registry import Problem, Sweep
from .. import layers
from ..values import Trace, Value, require, shaped, with_last
from .norms import affine
from .table import rule
from .windows import per_axis, sweeps_of


def _multiply(
    trace: Trace, x: Value, weight: Any, bias: Any, problem: Problem, shape: Sequence[int], order: Sequence[int]
) -> Value:
    dtype = trace.product_type(x)
    channels_last = not weight.is_contiguous() and weight.ndim == 4 and problem.taps > 1
    weights = trace.leaf(weight, with_last(1 if channels_last else -1, weight.ndim), Extent(1, 1, weight.numel()))
    problem = problem._replace(channels_last=channels_last, bf16=dtype is torch.bfloat16)
    extent = problem.extents[1]
    if extent.rows == x.extent.rows:
        extent = x.extent._replace(channels=extent.channels)
    y = layers.convolve(trace.tape, problem, x.pieces, weights, extent)
    return affine(trace, shaped([y], shape, order, dtype), None, bias)


def _check(weight: Any, rank: int) -> None:
    require(isinstance(weight, Tensor) and weight.ndim == rank and weight.dtype is torch.float32, "such weights")


@rule(F.linear, opens=True)
def linear(trace: Trace, input: Any, weight: Any, bias: Any = None) -> Value:
    x = trace.rows(input, -1)
    _check(weight, 2)
    require(weight.shape[1] == x.shape[-1], "weights of another size")
    rows = Sweep(x.extent.rows, x.extent.rows)
    problem = Problem(1, weight.shape[1], weight.shape[0], Sweep(1, 1), rows)
    order = [*(axis for axis in x.order if axis != x.ndim - 1), x.ndim - 1]
    return _multiply(trace, x, weight, bias, problem, (*x.shape[:-1], len(weight)), order)


def convolution(
    rank: int,
    trace: Trace,
    input: Any,
    weight: Any,
    bias: Any = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
    padded: Any = None,
) -> Value:
    x = trace.maps(input, rank + 2)
    _check(weight, rank + 2)
    require(
        groups > 0 and weight.shape[1] * groups == x.shape[1] and len(weight) % groups == 0, "weights of another size"
    )
    sweeps = sweeps_of(x.shape[2:], weight.shape[2:], stride, padding, dilation, padded=padded)
    down, across = [Sweep(1, 1), *sweeps][-2:]
    problem = Problem(x.shape[0], x.shape[1], len(weight), down, across, groups)
    shape = x.shape[0], len(weight), *(sweep.outputs for sweep in sweeps)
    return _multiply(trace, x, weight, bias, problem, shape, with_last(1, rank + 2))


rule(F.conv1d, opens=True)(partial(convolution, 1))
rule(F.conv2d, opens=True)(partial(convolution, 2))


@rule(F.conv_transpose2d, opens=True)
def conv_transpose2d(
    trace: Trace,
    input: Any,
    weight: Any,
    bias: Any = None,
    stride: Any = 1,
    padding: Any = 0,
    output_padding: Any = 0,
    groups: int = 1,
    dilation: Any = 1,
) -> Value:
    x = trace.maps(input)
    _check(weight, 4)
    require(groups > 0 and len(weight) == x.shape[1] and len(weight) % groups == 0, "weights of another size")
    sweeps = []
    settings = (per_axis(setting, 2) for setting in (stride, padding, output_padding, dilation))
    for size, taps, step, before, extra, gap in zip(x.shape[2:], weight.shape[2:], *settings, strict=True):
        sweeps.append(
            Sweep((size - 1) * step - 2 * before + (taps - 1) * gap + extra + 1, size, taps, step, before, gap)
        )
        require(sweeps[-1].inputs > 0 and extra < step and gap > 0, "these settings")
    problem = Problem(x.shape[0], weight.shape[1] * groups, x.shape[1], sweeps[0], sweeps[1], groups, transposed=True)
    shape = x.shape[0], problem.inputs, *(sweep.inputs for sweep in sweeps)
    return _multiply(trace, x, weight, bias, problem, shape, with_last(1, 4))


@rule(F.scaled_dot_product_attention)
def attention(
    trace: Trace,
    query: Any,
    key: Any,
    value: Any,
    attn_mask: Any = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: Any = None,
    enable_gqa: bool = False,
) -> Value:
    require(attn_mask is None and not (dropout_p or is_causal), "a mask or dropout")
    require(query.ndim == 4 and key.shape == value.shape and key.ndim == 4, "these shapes")
    (images, heads, queries, width), keys = query.shape, key.shape[2]
    require(tuple(key.shape) == (images, heads, keys, width) and (scale is None or scale > 0), "these shapes")
    order, operands = (0, 2, 1, 3), []
    for x in (query, key, value):
        extent = Extent(images, x.shape[2], heads * width)
        x = shaped([trace.leaf(x, order, extent)], x.shape, order, x.dtype) if isinstance(x, Tensor) else x
        require(x.lies_in(order) and x.extent == extent, "this layout")
        dtype = trace.product_type(x)
        operands.append(x.pieces)
    y = layers.attend(trace.tape, Heads(images, heads, queries, keys, width), scale or width**-0.5, operands, dtype)
    return shaped([y], query.shape, order, dtype)
