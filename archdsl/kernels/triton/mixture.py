"""Means and weighted sums of several kinds of map. Each program takes one block of one sample."""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from .launch import launch

BLOCK = 2048


@triton.jit
def _place(size: tl.tensor, BLOCK: tl.constexpr) -> tuple[tl.tensor, ...]:
    blocks = tl.cdiv(size, BLOCK)
    image = tl.program_id(0) // blocks
    within = tl.program_id(0) % blocks * BLOCK + tl.arange(0, BLOCK)
    return image, image.to(tl.int64) * size + within, within < size


@triton.jit
def _dots(
    kinds: tl.tensor,
    other: tl.tensor,
    out: tl.tensor,
    size: tl.tensor,
    factor: tl.tensor,
    COUNT: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    _, index, inside = _place(size, BLOCK)
    for kind in tl.static_range(COUNT):
        values = tl.load(kinds[kind] + index, inside, 0.0).to(tl.float32)
        if other is not None:
            values *= tl.load(other + index, inside, 0.0).to(tl.float32)
        tl.store(out + tl.program_id(0) * COUNT + kind, tl.sum(values) * factor)


@triton.jit
def _mix(
    kinds: tl.tensor,
    weights: tl.tensor,
    addend: tl.tensor,
    y: tl.tensor,
    size: tl.tensor,
    COUNT: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    image, index, inside = _place(size, BLOCK)
    total = tl.zeros([BLOCK], tl.float32)
    if addend is not None:
        total += tl.load(addend + index, inside, 0.0).to(tl.float32)
    for kind in tl.static_range(COUNT):
        total += tl.load(weights + image * COUNT + kind) * tl.load(kinds[kind] + index, inside, 0.0).to(tl.float32)
    tl.store(y + index, total, inside)


@triton.jit
def _spread(
    kinds: tl.tensor,
    weights: tl.tensor,
    d_means: tl.tensor,
    dy: tl.tensor,
    size: tl.tensor,
    COUNT: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    image, index, inside = _place(size, BLOCK)
    arriving = tl.load(dy + index, inside, 0.0).to(tl.float32)
    for kind in tl.static_range(COUNT):
        constant = tl.load(d_means + image * COUNT + kind) / size
        tl.store(kinds[kind] + index, tl.load(weights + image * COUNT + kind) * arriving + constant, inside)


def _sizes(maps: Tensor) -> tuple[int, int]:
    """The values in one sample, and the blocks in all."""
    size = maps.numel() // maps.shape[0]
    return size, maps.shape[0] * triton.cdiv(size, BLOCK)


def dots(kinds: Sequence[Tensor], other: Tensor | None, factor: float) -> Tensor:
    size, blocks = _sizes(kinds[0])
    parts = kinds[0].new_empty((blocks, len(kinds)), dtype=torch.float32)
    launch(_dots, (blocks,), tuple(kinds), other, parts, size, factor, len(kinds), BLOCK)
    return parts.view(kinds[0].shape[0], -1, len(kinds)).sum(1) if size > BLOCK else parts


def mix(kinds: Sequence[Tensor], weights: Tensor, addend: Tensor | None) -> Tensor:
    size, blocks = _sizes(kinds[0])
    y = torch.empty_like(kinds[0])
    launch(_mix, (blocks,), tuple(kinds), weights, addend, y, size, len(kinds), BLOCK)
    return y


def spread(dy: Tensor, weights: Tensor, d_means: Tensor) -> list[Tensor]:
    size, blocks = _sizes(dy)
    gradients = [torch.empty_like(dy) for _ in range(weights.shape[1])]
    launch(_spread, (blocks,), tuple(gradients), weights, d_means, dy, size, len(gradients), BLOCK)
    return gradients
