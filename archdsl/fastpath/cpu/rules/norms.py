"""Batch, group and layer norms."""

from functools import reduce
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ....kernels.cpu.program import Extent
from ....kernels.cpu.registry import Problem, Sweep
from .. import layers
from ..expressions import Expression
from ..values import Trace, Value, require
from .table import rule


def affine(trace: Trace, x: Value, weight: Any, bias: Any) -> Value:
    pieces = list(x.pieces)
    for op, vector in ((trace.tape.mul, weight), (trace.tape.add, bias)):
        if vector is not None:
            pieces = list(map(op, pieces, trace.per_channel(vector, pieces)))
    return x.with_pieces(pieces)


def _standardized(trace: Trace, x: Value, centred: Any, variances: Any, eps: float, weight: Any, bias: Any) -> Value:
    tape = trace.tape
    scales = [tape.apply("pow", tape.add(variance, eps), -0.5) for variance in variances]
    if weight is not None:
        scales = list(map(tape.mul, scales, trace.per_channel(weight, x.pieces)))
    return affine(trace, x.with_pieces(list(map(tape.mul, centred, scales))), None, bias)


def _update(trace: Trace, running: list[Expression], measured: list[Expression], momentum: float) -> None:
    tape = trace.tape
    for old, new in zip(running, measured, strict=True):
        updated = tape.add(tape.mul(old, 1 - momentum), tape.mul(new, momentum))
        tape.schedule.output("store", updated, tape.schedule.store(old).view, is_last=True)


@rule(F.batch_norm, opens=True)
def batch_norm(
    trace: Trace,
    input: Any,
    running_mean: Any,
    running_var: Any,
    weight: Any = None,
    bias: Any = None,
    training: bool = False,
    momentum: Any = 0.1,
    eps: Any = 1e-5,
) -> Value:
    require(isinstance(input, Value) or input.ndim != 3 or len(input) > 1, "standardised weights")
    x, tape = trace.rows(input, 1), trace.tape
    running = [tensor for tensor in (running_mean, running_var) if tensor is not None]
    require(len(running) == 2 or (training and not running), "missing statistics")
    require(
        all(type(each) is Tensor and each.is_contiguous() and not each.requires_grad for each in running),
        "such statistics",
    )
    require(type(momentum) in (int, float) and type(eps) is float and eps > 0, "these settings")
    kept = [trace.per_channel(tensor, x.pieces) for tensor in running]
    if not training:
        tape.for_kernel(x.pieces)  # a residual sum has other readers, which would each add it up again
        return _standardized(trace, x, list(map(tape.sub, x.pieces, kept[0])), kept[1], eps, weight, bias)
    rows = x.extent.rows
    require(rows > 1 and not trace.constants, "a batch of one value")
    means, variances, centred = zip(*map(tape.moments, x.pieces), strict=True)
    y = _standardized(trace, x, centred, variances, eps, weight, bias)
    if running:  # last, once nothing can be refused any more
        _update(trace, kept[0], list(means), momentum)
        _update(trace, kept[1], [tape.mul(variance, rows / (rows - 1)) for variance in variances], momentum)
        trace.written.update(map(id, running))
    return y


@rule(F.group_norm, opens=True)
def group_norm(
    trace: Trace, input: Any, num_groups: int, weight: Any = None, bias: Any = None, eps: Any = 1e-5
) -> Value:
    x, tape = trace.maps(input, getattr(input, "ndim", 0)), trace.tape
    images, pixels, channels = x.extent
    require(num_groups > 0 and channels % num_groups == 0 and pixels > 1 and type(eps) is float, "these groups")
    width = channels // num_groups
    # The mean over a group of channels is a grouped 1x1 convolution with equal weights.
    problem = Problem(1, channels, channels, Sweep(1, 1), Sweep(images, images), num_groups)
    equal = tape.widened(1 / (width * pixels), Extent(1, 1, channels * width))

    def group_means(pieces: list[Expression]) -> list[Expression]:
        sums = [tape.total(each, Extent(images, 1, each.channels)) for each in pieces]
        if num_groups == 1:
            whole = reduce(tape.add, (tape.total(each, Extent(images, 1, 1)) for each in sums))
            return [tape.mul(whole, 1 / (width * pixels))] * len(pieces)
        return trace.cut_like([layers.convolve(tape, problem, sums, equal, Extent(images, 1, channels))], pieces)

    centred = list(map(tape.sub, x.pieces, group_means(list(x.pieces))))
    variances = group_means([tape.apply("pow", each, 2) for each in centred])
    return _standardized(trace, x, centred, variances, eps, weight, bias)


def _along_rows(trace: Trace, input: Any, shape: Any, weight: Any, bias: Any, eps: Any, centres: bool) -> Value:
    x = trace.rows(input, -1)
    require(isinstance(shape, tuple | list) and tuple(shape) == x.shape[-1:] and type(eps) is float, "several axes")
    return affine(
        trace, x.with_pieces([layers.normalize_rows(trace.tape, x.pieces, x.dtype, eps, centres)]), weight, bias
    )


@rule(F.layer_norm, opens=True)
def layer_norm(
    trace: Trace, input: Any, normalized_shape: Any, weight: Any = None, bias: Any = None, eps: Any = 1e-5
) -> Value:
    return _along_rows(trace, input, normalized_shape, weight, bias, eps, centres=True)


@rule(F.rms_norm, torch.rms_norm, opens=True)
def rms_norm(trace: Trace, input: Any, normalized_shape: Any, weight: Any = None, eps: Any = None) -> Value:
    require(input.dtype is torch.float32, "this type")
    return _along_rows(
        trace, input, normalized_shape, weight, None, torch.finfo().eps if eps is None else eps, centres=False
    )
