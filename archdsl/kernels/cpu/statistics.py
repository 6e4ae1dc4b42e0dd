"""Batch statistics of maps, the coefficients that a batch norm makes of them, and their share of the gradient."""

from math import sqrt

import torch
from torch import Tensor, nn

from .launch import Floats, Kernel, Words, inlined, scratch, share, workers_for
from .prefetch import STREAM
from .simd import LANES, accumulate, at, fma, given, load, prefetch, splat, store

# The rows of a batch norm's table of coefficients: y = (x - MEAN) * SCALE + SHIFT.
MEAN, SCALE, SHIFT, INVERSE_DEVIATION = range(4)
# A float32 sum takes no more rows than this. Longer ones are split, and their parts added in float64.
LONGEST_SUM = 65_536


@inlined
def rows_at_once(channels: int) -> int:
    """A block of rows that stays in the first-level cache while a kernel walks down each vector of channels."""
    return max(8, STREAM // channels)


def parts_for(rows: int, channels: int) -> int:
    workers = workers_for(rows * channels)
    return workers * -(-rows // (workers * LONGEST_SUM))


@Kernel
def _moments(worker: int, workers: int, x: Floats, rows: int, channels: int, sums: Floats) -> None:
    """Sums of x and of its square, both taken from the first row so that a large mean cancels nothing."""
    own = at(sums, worker * 2 * (channels + LANES))
    for c in range(2 * (channels + LANES)):
        own[c] = 0
    first, last = share(rows, worker, workers)
    block = rows_at_once(channels)
    for start in range(first, last, block):
        for c in range(0, channels, LANES):
            origin, plain, squared = load(x, c, channels - c), splat(0.0), splat(0.0)
            for row in range(start, min(start + block, last)):
                prefetch(x, (row + block) * channels + c)
                value = load(x, row * channels + c, channels - c) - origin
                plain, squared = plain + value, fma(value, value, squared)
            accumulate(own, c, LANES, plain)
            accumulate(own, channels + LANES + c, LANES, squared)


@Kernel
def _settle(
    worker: int, workers: int, x: Floats, rows: int, channels: int, sums: Floats, parts: int, moments: Floats
) -> None:
    for c in range(channels):
        plain = squared = 0.0
        for part in range(parts):
            plain += sums[2 * part * (channels + LANES) + c]
            squared += sums[(2 * part + 1) * (channels + LANES) + c]
        moments[2 * c] = x[c] + plain / rows
        moments[2 * c + 1] = abs(squared / rows - (plain / rows) ** 2)


def measure(x: Tensor) -> Tensor:
    """The moments of `x`: a row of mean and variance for each channel."""
    channels = x.shape[1]
    rows = x.numel() // channels
    parts = parts_for(rows, channels)
    sums = scratch(parts * 2 * (channels + LANES))
    _moments(parts, x, rows, channels, sums)
    moments = x.new_empty((channels, 2))
    _settle(1, x, rows, channels, sums, parts, moments)
    return moments


@Kernel
def _coefficients(
    worker: int,
    workers: int,
    moments: Floats,
    rows: int,
    channels: int,
    gamma: Floats,
    beta: Floats,
    earlier_bias: Floats,
    running_mean: Floats,
    running_variance: Floats,
    batches: Words,
    table: Floats,
    folded: Floats,
    momentum: float,
    eps: float,
) -> None:
    if given(moments):
        batches[0] += 1
        for c in range(channels):
            running_mean[c] += momentum * (moments[2 * c] - running_mean[c])
            running_variance[c] += momentum * (moments[2 * c + 1] * rows / (rows - 1) - running_variance[c])
    for c in range(channels):
        mean = moments[2 * c] if given(moments) else running_mean[c]
        inverse = 1 / sqrt((moments[2 * c + 1] if given(moments) else running_variance[c]) + eps)
        scale, shift = (gamma[c] * inverse, beta[c] + 0.0) if given(gamma) else (inverse, 0.0)
        if given(folded):
            table[c], folded[c] = scale, shift + scale * ((earlier_bias[c] if given(earlier_bias) else 0.0) - mean)
        else:
            table[MEAN * channels + c], table[INVERSE_DEVIATION * channels + c] = mean, inverse
            table[SCALE * channels + c], table[SHIFT * channels + c] = scale, shift


def coefficients(
    norm: nn.BatchNorm2d, gamma: Tensor | None, beta: Tensor | None, moments: Tensor | None, rows: int
) -> Tensor:
    """The table for the batch's `moments`, which also update the running statistics, or else for those."""
    buffers, channels = norm._buffers, norm.num_features
    table = torch.empty((4, channels), dtype=torch.float32, device="cpu")
    running = buffers["running_mean"], buffers["running_var"], buffers["num_batches_tracked"]
    _coefficients(1, moments, rows, channels, gamma, beta, None, *running, table, None, norm.momentum, norm.eps)
    return table


def folded(norm: nn.BatchNorm2d, bias: Tensor | None) -> tuple[Tensor, Tensor]:
    """The scale and shift that stand for adding `bias` and then applying `norm` in eval mode."""
    mean, variance = norm._buffers["running_mean"], norm._buffers["running_var"]
    assert mean is not None
    scale, shift = torch.empty_like(mean), torch.empty_like(mean)
    _coefficients(
        1, None, 0, norm.num_features, norm.weight, norm.bias, bias, mean, variance, None, scale, shift, 0, norm.eps
    )
    return scale, shift


@Kernel
def _finish(
    worker: int,
    workers: int,
    gradient: Floats,
    x: Floats,
    addend: Floats,
    rows: int,
    channels: int,
    moments: Floats,
    memory: Floats,
) -> None:
    means, terms = at(memory, worker * (channels + LANES)), at(gradient, rows * channels)
    for c in range(channels):
        means[c] = moments[2 * c]
    first, last = share(rows, worker, workers)
    block = rows_at_once(channels)
    for start in range(first, last, block):
        for c in range(0, channels, LANES):
            count = channels - c
            mean, constant, slope = load(means, c, count), load(terms, c, count), load(terms, channels + c, count)
            for row in range(start, min(start + block, last)):
                index = row * channels + c
                for stream in (gradient, x, addend if given(addend) else x):
                    prefetch(stream, index + block * channels)
                value = load(gradient, index, count) - fma(load(x, index, count) - mean, slope, constant)
                store(gradient, index, count, value + load(addend, index, count) if given(addend) else value)


def finish(gradient: Tensor, x: Tensor, addend: Tensor | None, moments: Tensor) -> Tensor:
    """Add to `gradient` what reaches `x` through its mean and variance, and `addend`, and shape it like `x`.

    `gradient` is flat: a row for each position of `x`, and then the rows of the constant and the slope to subtract.
    """
    channels = x.shape[1]
    workers = workers_for(x.numel())
    _finish(
        workers, gradient, x, addend, x.numel() // channels, channels, moments, scratch(workers * (channels + LANES))
    )
    return gradient.as_strided(x.shape, x.stride())
