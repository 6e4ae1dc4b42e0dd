"""Batch norms that share their statistics. The convolution is cuDNN's, and its input is recomputed, not stored.

Maps are seen as rows of channels. Sums go through a row of partial results for each program, never through
atomic adds, so that results repeat exactly. Tables and gradient buffers are laid out as in `cpu.statistics`.
"""

from functools import cache
from itertools import accumulate

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor, nn

from ..cpu.pointwise import Stages

ROWS, COLUMNS = tl.constexpr(128), tl.constexpr(32)


@triton.jit
def _columns(channels: tl.tensor) -> tuple[tl.tensor, ...]:
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    return column, column < channels


@triton.jit
def _tile(rows: tl.tensor, channels: tl.tensor) -> tuple[tl.tensor, ...]:
    column, has_column = _columns(channels)
    row = (tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS))[:, None]
    return row, row * channels + column[None, :], (row < rows) & has_column[None, :]


@triton.jit
def _store_sums(sums: tl.tensor, first: tl.tensor, second: tl.tensor, channels: tl.tensor) -> None:
    column, has_column = _columns(channels)
    own = sums + tl.program_id(0).to(tl.int64) * 2 * channels + column
    tl.store(own, tl.sum(first, 0), has_column)
    tl.store(own + channels, tl.sum(second, 0), has_column)


@triton.jit
def _moments(x: tl.tensor, sums: tl.tensor, rows: tl.tensor, channels: tl.tensor) -> None:
    column, has_column = _columns(channels)
    _, index, inside = _tile(rows, channels)
    origin = tl.load(x + column, has_column, 0.0).to(tl.float32)  # so that a large mean cancels nothing
    values = tl.where(inside, tl.load(x + index, inside, 0.0).to(tl.float32) - origin[None, :], 0.0)
    _store_sums(sums, values, values * values, channels)


@triton.jit
def _settle(x: tl.tensor, sums: tl.tensor, moments: tl.tensor, rows: tl.tensor, channels: tl.tensor) -> None:
    column, has = _columns(channels)
    mean = tl.load(sums + column, has, 0.0) / rows
    tl.store(moments + 2 * column, tl.load(x + column, has, 0.0).to(tl.float32) + mean, has)
    tl.store(moments + 2 * column + 1, tl.abs(tl.load(sums + channels + column, has, 0.0) / rows - mean * mean), has)


@triton.jit
def _coefficients(
    moments: tl.tensor,
    gamma: tl.tensor,
    beta: tl.tensor,
    running_mean: tl.tensor,
    running_variance: tl.tensor,
    batches: tl.tensor,
    table: tl.tensor,
    channels: tl.tensor,
    unbiased: tl.tensor,
    momentum: tl.tensor,
    eps: tl.tensor,
) -> None:
    column, has = _columns(channels)
    mean, variance = tl.load(running_mean + column, has, 0.0), tl.load(running_variance + column, has, 1.0)
    if moments is not None:
        new_mean, new_variance = tl.load(moments + 2 * column, has, 0.0), tl.load(moments + 2 * column + 1, has, 1.0)
        tl.store(running_mean + column, mean + momentum * (new_mean - mean), has)
        tl.store(running_variance + column, variance + momentum * (new_variance * unbiased - variance), has)
        tl.store(batches, tl.load(batches) + 1, tl.program_id(1) == 0)
        mean, variance = new_mean, new_variance
    inverse = 1 / tl.sqrt(variance + eps)
    scale, shift = inverse, tl.zeros([COLUMNS], tl.float32)
    if gamma is not None:
        scale, shift = inverse * tl.load(gamma + column, has, 0.0), tl.load(beta + column, has, 0.0)
    tl.store(table + column, mean, has)
    tl.store(table + channels + column, scale, has)
    tl.store(table + 2 * channels + column, shift, has)
    tl.store(table + 3 * channels + column, inverse, has)


@triton.jit
def _normed(
    x: tl.tensor, table: tl.tensor, index: tl.tensor, inside: tl.tensor, channels: tl.tensor
) -> tuple[tl.tensor, ...]:
    column, has = _columns(channels)
    centred = tl.load(x + index, inside, 0.0).to(tl.float32) - tl.load(table + column, has, 0.0)[None, :]
    scale = tl.load(table + channels + column, has, 0.0)[None, :]
    return centred * scale + tl.load(table + 2 * channels + column, has, 0.0)[None, :], centred, scale


@triton.jit
def _activate(
    x: tl.tensor, table: tl.tensor, y: tl.tensor, rows: tl.tensor, channels: tl.tensor, RELU: tl.constexpr
) -> None:
    _, index, inside = _tile(rows, channels)
    normed = _normed(x, table, index, inside, channels)[0]
    if RELU:
        normed = tl.where(normed < 0, 0.0, normed)
    tl.store(y + index, normed, inside)


@triton.jit
def _activate_backward(
    x: tl.tensor,
    table: tl.tensor,
    dy: tl.tensor,
    gradient: tl.tensor,
    places: tl.tensor,
    sums: tl.tensor,
    rows: tl.tensor,
    channels: tl.tensor,
    RELU: tl.constexpr,
    ADDS: tl.constexpr,
) -> None:
    column, has = _columns(channels)
    row, index, inside = _tile(rows, channels)
    normed, centred, scale = _normed(x, table, index, inside, channels)
    passed = tl.load(dy + index, inside, 0.0).to(tl.float32)
    if RELU:
        passed = tl.where(normed <= 0, 0.0, passed)
    target = (
        gradient
        + tl.load(places + column, has, 0)[None, :]
        + row * tl.load(places + channels + column, has, 0)[None, :]
    )
    value = passed * scale
    if ADDS:
        value += tl.load(target, inside, 0.0)
    tl.store(target, value, inside)
    _store_sums(sums, passed, passed * centred, channels)


@triton.jit
def _collect(
    sums: tl.tensor,
    table: tl.tensor,
    gradient: tl.tensor,
    places: tl.tensor,
    rows: tl.tensor,
    channels: tl.tensor,
    share: tl.tensor,
    ADDS: tl.constexpr,
) -> None:
    """Turn the second row of `sums` into gamma's gradient, and note what each piece's statistics will pass on."""
    column, has = _columns(channels)
    inverse, width = tl.load(table + 3 * channels + column, has, 0.0), tl.load(places + channels + column, has, 0)
    d_gamma = tl.load(sums + channels + column, has, 0.0) * inverse
    tl.store(sums + channels + column, d_gamma, has)
    factor = tl.load(table + channels + column, has, 0.0) * share
    terms = gradient + tl.load(places + column, has, 0) + rows * width
    constant, slope = factor * tl.load(sums + column, has, 0.0), factor * inverse * d_gamma
    if ADDS:
        constant += tl.load(terms, has, 0.0)
        slope += tl.load(terms + width, has, 0.0)
    tl.store(terms, constant, has)
    tl.store(terms + width, slope, has)


@triton.jit
def _finish(
    gradient: tl.tensor,
    terms: tl.tensor,
    x: tl.tensor,
    addend: tl.tensor,
    moments: tl.tensor,
    dx: tl.tensor,
    rows: tl.tensor,
    channels: tl.tensor,
) -> None:
    column, has = _columns(channels)
    _, index, inside = _tile(rows, channels)
    centred = tl.load(x + index, inside, 0.0).to(tl.float32) - tl.load(moments + 2 * column, has, 0.0)[None, :]
    constant, slope = tl.load(terms + column, has, 0.0), tl.load(terms + channels + column, has, 0.0)
    value = tl.load(gradient + index, inside, 0.0) - constant[None, :] - slope[None, :] * centred
    if addend is not None:
        value += tl.load(addend + index, inside, 0.0).to(tl.float32)
    tl.store(dx + index, value, inside)


def _grid(x: Tensor) -> tuple[int, int, tuple[int, int]]:
    channels = x.shape[1]
    rows = x.numel() // channels
    return rows, channels, (triton.cdiv(rows, ROWS.value), triton.cdiv(channels, COLUMNS.value))


def measure(x: Tensor) -> Tensor:
    rows, channels, grid = _grid(x)
    sums, moments = (x.new_empty(shape, dtype=torch.float32) for shape in ((grid[0], 2, channels), (channels, 2)))
    _moments[grid](x, sums, rows, channels)
    _settle[1, grid[1]](x, sums.sum(0), moments, rows, channels)
    return moments


def coefficients(
    norm: nn.BatchNorm2d, gamma: Tensor | None, beta: Tensor | None, moments: Tensor | None, rows: int
) -> Tensor:
    assert norm.running_mean is not None
    channels = norm.num_features
    table = norm.running_mean.new_empty((4, channels))
    running = norm.running_mean, norm.running_var, norm.num_batches_tracked
    numbers = channels, rows / (rows - 1), float(norm.momentum or 0), float(norm.eps)
    _coefficients[1, triton.cdiv(channels, COLUMNS.value)](moments, gamma, beta, *running, table, *numbers)
    return table


def _joined(pieces: list[Tensor]) -> Tensor:
    return pieces[0] if len(pieces) == 1 else torch.cat(pieces, 1).contiguous(memory_format=torch.channels_last)


def _activated(x: Tensor, table: Tensor, stages: Stages) -> Tensor:
    rows, channels, grid = _grid(x)
    y = torch.empty_like(x)
    _activate[grid](x, table, y, rows, channels, stages.relu)
    return F.avg_pool2d(y, stages.pool) if stages.pool > 1 else y


def project(pieces: list[Tensor], table: Tensor, stages: Stages, weight: Tensor | None, bias: Tensor | None) -> Tensor:
    y = _activated(_joined(pieces), table, stages)
    return y if weight is None else F.conv2d(y, weight, bias)


@cache
def _places(widths: tuple[int, ...], rows: int, device: torch.device) -> Tensor:
    """For each channel, where its gradient starts in the buffer, and then the step from row to row."""
    pieces = list(zip(accumulate(widths, initial=0), widths, strict=False))
    starts = [(rows + 2) * offset + c for offset, width in pieces for c in range(width)]
    return torch.tensor([starts, [width for width in widths for _ in range(width)]], device=device)


def project_backward(
    dy: Tensor,
    pieces: list[Tensor],
    table: Tensor,
    from_batch: bool,
    stages: Stages,
    weight: Tensor | None,
    has_bias: bool,
    gradient: Tensor,
    adds: bool,
) -> list[Tensor | None]:
    x = _joined(pieces)
    rows, channels, grid = _grid(x)
    d_weight = d_bias = None
    if weight is not None:
        operands = dy, _activated(x, table, stages).to(dy.dtype), weight.to(dy.dtype), [len(weight)]
        geometry = [1, 1], [0, 0], [1, 1], False, [0, 0], 1
        dy, d_weight, d_bias = torch.ops.aten.convolution_backward(*operands, *geometry, [True, True, has_bias])
    if stages.pool > 1:
        window = [stages.pool] * 2
        dy = torch.ops.aten.avg_pool2d_backward(dy.to(x.dtype), x, window, window, [0, 0], False, True, None)
    dy = dy.contiguous(memory_format=torch.channels_last)
    places = _places(tuple(piece.shape[1] for piece in pieces), rows, x.device)
    parts = table.new_empty((grid[0], 2, channels))
    _activate_backward[grid](x, table, dy, gradient, places, parts, rows, channels, stages.relu, adds)
    sums = parts.sum(0)
    _collect[1, grid[1]](sums, table, gradient, places, rows, channels, from_batch / rows, adds)
    return [sums[1], sums[0], d_weight, d_bias]


def finish(gradient: Tensor, x: Tensor, addend: Tensor | None, moments: Tensor) -> Tensor:
    rows, channels, grid = _grid(x)
    dx = torch.empty_like(x)
    _finish[grid](gradient, gradient[x.numel() :], x, addend, moments, dx, rows, channels)
    return dx
