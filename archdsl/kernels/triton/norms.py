"""Batch norms that share their statistics. The convolution is cuDNN's, and its input is recomputed, not stored.

Maps are seen as rows of channels. Sums go through a row of partial results for each program, never through
atomic adds, so that results repeat exactly.

A norm's table has four rows: y = (x - mean) * scale + shift, and the inverse deviation. A gradient buffer holds, piece
after piece, a row for each position, and then the rows of the constant and the slope that the statistics subtract.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from .launch import launch
from .pieces import COLUMNS, ROWS, Pieces, own_columns, own_piece


class Norm(NamedTuple):
    running_mean: Tensor
    running_var: Tensor
    training: bool
    momentum: float
    eps: float


class Stages(NamedTuple):
    """What follows a norm."""

    relu: bool = False
    pool: int = 1  # the side of the mean pool


@triton.jit
def _columns(channels: tl.tensor) -> tuple[tl.tensor, ...]:
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    return column, column < channels


@triton.jit
def _rows() -> tl.tensor:
    return (tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS))[:, None]


@triton.jit
def _tile(rows: tl.tensor, channels: tl.tensor) -> tuple[tl.tensor, ...]:
    column, has_column = _columns(channels)
    row = _rows()
    return row * channels + column[None, :], (row < rows) & has_column[None, :]


@triton.jit
def _store_sums(sums: tl.tensor, has: tl.tensor, first: tl.tensor, second: tl.tensor, channels: tl.tensor) -> None:
    """`sums` points to a tile's channels in the first row of partial results."""
    own = sums + tl.program_id(0).to(tl.int64) * 2 * channels
    tl.store(own, tl.sum(first, 0), has)
    tl.store(own + channels, tl.sum(second, 0), has)


@triton.jit
def _moments(x: tl.tensor, sums: tl.tensor, rows: tl.tensor, channels: tl.tensor) -> None:
    column, has_column = _columns(channels)
    index, inside = _tile(rows, channels)
    values = tl.load(x + index, inside, 0.0).to(tl.float32)
    count = tl.minimum(rows - tl.program_id(0) * ROWS, ROWS)
    # About the tile's own mean, and from there on in float64, so that neither a large mean nor an outlier cancels.
    origin = tl.sum(values, 0) / count
    centred = tl.where(inside, values - origin[None, :], 0.0)
    rest, wide = tl.sum(centred, 0).to(tl.float64), origin.to(tl.float64)
    own = sums + tl.program_id(0).to(tl.int64) * 2 * channels + column
    tl.store(own, count * wide + rest, has_column)
    tl.store(own + channels, tl.sum(centred * centred, 0).to(tl.float64) + wide * (count * wide + 2 * rest), has_column)


@triton.jit
def _finish_moments(sums: tl.tensor, moments: tl.tensor, rows: tl.tensor, channels: tl.tensor) -> None:
    column, has = _columns(channels)
    mean = tl.load(sums + column, has, 0.0) / rows
    tl.store(moments + 2 * column, mean, has)
    tl.store(moments + 2 * column + 1, tl.abs(tl.load(sums + channels + column, has, 0.0) / rows - mean * mean), has)


@triton.jit
def _coefficients(
    moments: tl.tensor,
    gamma: tl.tensor,
    beta: tl.tensor,
    running_mean: tl.tensor,
    running_variance: tl.tensor,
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
    x: tl.tensor, inside: tl.tensor, table: tl.tensor, has: tl.tensor, channels: tl.tensor
) -> tuple[tl.tensor, ...]:
    """`x` points to a tile's values, and `table` to its channels."""
    centred = tl.load(x, inside, 0.0).to(tl.float32) - tl.load(table, has, 0.0)[None, :]
    scale = tl.load(table + channels, has, 0.0)[None, :]
    return centred * scale + tl.load(table + 2 * channels, has, 0.0)[None, :], centred, scale


@triton.jit
def _activate(
    slots: tl.tensor,
    tiles: tl.tensor,
    table: tl.tensor,
    y: tl.tensor,
    rows: tl.tensor,
    units: tl.tensor,
    UNIT: tl.constexpr,
    RELU: tl.constexpr,
) -> None:
    column, width, offset = own_columns(tiles, UNIT)
    row, has, channel, channels = _rows(), column < width, offset + column, units * UNIT
    inside = (row < rows) & has[None, :]
    x = own_piece(slots, tiles) + row * width + column[None, :]
    normed = _normed(x, inside, table + channel, has, channels)[0]
    if RELU:
        normed = tl.where(normed < 0, 0.0, normed)
    tl.store(y + row * channels + channel[None, :], normed, inside)


@triton.jit
def _activate_backward(
    slots: tl.tensor,
    tiles: tl.tensor,
    table: tl.tensor,
    dy: tl.tensor,
    gradient: tl.tensor,
    sums: tl.tensor,
    rows: tl.tensor,
    units: tl.tensor,
    UNIT: tl.constexpr,
    RELU: tl.constexpr,
    ADDS: tl.constexpr,
) -> None:
    column, width, offset = own_columns(tiles, UNIT)
    row, has, channel, channels = _rows(), column < width, offset + column, units * UNIT
    index, inside = row * width + column[None, :], (row < rows) & has[None, :]
    normed, centred, scale = _normed(own_piece(slots, tiles) + index, inside, table + channel, has, channels)
    passed = tl.load(dy + row * channels + channel[None, :], inside, 0.0).to(tl.float32)
    if RELU:
        passed = tl.where(normed <= 0, 0.0, passed)
    target, value = gradient + (rows + 2) * offset + index, passed * scale
    if ADDS:
        value += tl.load(target, inside, 0.0)
    tl.store(target, value, inside)
    _store_sums(sums + channel, has, passed, passed * centred, channels)


@triton.jit
def _collect(
    tiles: tl.tensor,
    sums: tl.tensor,
    table: tl.tensor,
    gradient: tl.tensor,
    d_gammas: tl.tensor,
    rows: tl.tensor,
    channels: tl.tensor,
    share: tl.tensor,
    UNIT: tl.constexpr,
    ADDS: tl.constexpr,
) -> None:
    """Find gamma's gradient from `sums`, and note what each piece's statistics will pass on."""
    column, width, offset = own_columns(tiles, UNIT)
    has, channel = column < width, offset + column
    inverse = tl.load(table + 3 * channels + channel, has, 0.0)
    d_gamma = tl.load(sums + channels + channel, has, 0.0) * inverse
    tl.store(d_gammas + channel, d_gamma, has)
    factor = tl.load(table + channels + channel, has, 0.0) * share
    terms = gradient + (rows + 2) * offset + rows * width + column
    constant, slope = factor * tl.load(sums + channel, has, 0.0), factor * inverse * d_gamma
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
    moments: tl.tensor,
    dx: tl.tensor,
    rows: tl.tensor,
    channels: tl.tensor,
) -> None:
    column, has = _columns(channels)
    index, inside = _tile(rows, channels)
    centred = tl.load(x + index, inside, 0.0).to(tl.float32) - tl.load(moments + 2 * column, has, 0.0)[None, :]
    constant, slope = tl.load(terms + column, has, 0.0), tl.load(terms + channels + column, has, 0.0)
    value = tl.load(gradient + index, inside, 0.0) - constant[None, :] - slope[None, :] * centred
    tl.store(dx + index, value, inside)


def _grid(x: Tensor) -> tuple[int, int, tuple[int, int]]:
    channels = x.shape[1]
    rows = x.numel() // channels
    return rows, channels, (triton.cdiv(rows, ROWS.value), triton.cdiv(channels, COLUMNS.value))


def measure(x: Tensor) -> Tensor:
    rows, channels, grid = _grid(x)
    sums, moments = (
        x.new_empty((grid[0], 2, channels), dtype=torch.float64),
        x.new_empty((channels, 2), dtype=torch.float32),
    )
    launch(_moments, grid, x, sums, rows, channels)
    launch(_finish_moments, (1, grid[1]), sums.sum(0), moments, rows, channels)
    return moments


def coefficients(norm: Norm, gamma: Tensor | None, beta: Tensor | None, moments: Tensor | None, rows: int) -> Tensor:
    channels = len(norm.running_mean)
    table = norm.running_mean.new_empty((4, channels))
    running = norm.running_mean, norm.running_var
    numbers = channels, rows / (rows - 1), float(norm.momentum), float(norm.eps)
    launch(_coefficients, (1, triton.cdiv(channels, COLUMNS.value)), moments, gamma, beta, *running, table, *numbers)
    return table


def _activated(pieces: Pieces, table: Tensor, stages: Stages) -> Tensor:
    y = pieces.new_empty()
    for group in pieces.groups():
        grid = pieces.row_tiles, len(group.tiles)
        launch(_activate, grid, *group, table, y, pieces.rows, pieces.units, pieces.unit, stages.relu)
    return F.avg_pool2d(y, stages.pool) if stages.pool > 1 else y


def project(pieces: list[Tensor], table: Tensor, stages: Stages, weight: Tensor | None, bias: Tensor | None) -> Tensor:
    y = _activated(Pieces(pieces), table, stages)
    return y if weight is None else F.conv2d(y, weight, bias)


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
    x = Pieces(pieces)
    d_weight = d_bias = None
    if weight is not None:
        operands = dy, _activated(x, table, stages).to(dy.dtype), weight.to(dy.dtype), [len(weight)]
        geometry = [1, 1], [0, 0], [1, 1], False, [0, 0], 1
        dy, d_weight, d_bias = torch.ops.aten.convolution_backward(*operands, *geometry, [True, True, has_bias])
    if stages.pool > 1:
        window, like = [stages.pool] * 2, x.new_empty()  # only its shape is read
        dy = torch.ops.aten.avg_pool2d_backward(dy.to(like.dtype), like, window, window, [0, 0], False, True, None)
    dy = dy.contiguous(memory_format=torch.channels_last)
    parts = table.new_empty((x.row_tiles, 2, x.channels))
    for group in x.groups():
        sizes = x.rows, x.units, x.unit
        grid = x.row_tiles, len(group.tiles)
        launch(_activate_backward, grid, *group, table, dy, gradient, parts, *sizes, stages.relu, adds)
    sums, d_gamma = parts.sum(0), table.new_empty(x.channels)
    numbers = x.rows, x.channels, from_batch / x.rows, x.unit
    launch(_collect, (1, len(x.tiles)), x.tiles, sums, table, gradient, d_gamma, *numbers, adds)
    return [d_gamma, sums[0], d_weight, d_bias]


def finish(gradient: Tensor, x: Tensor, moments: Tensor) -> Tensor:
    rows, channels, grid = _grid(x)
    dx = torch.empty_like(x)
    launch(_finish, grid, gradient, gradient[x.numel() :], x, moments, dx, rows, channels)
    return dx
