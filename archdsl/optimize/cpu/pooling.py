"""Max pooling that remembers each winner in one byte, so the backward pass needs neither input nor output."""

from math import inf

import torch
from torch import Tensor

from ...ops import Window
from .launch import Bytes, Floats, Kernel, share, workers_for
from .simd import LANES, given, load, load_bytes, splat, store, store_bytes, where_above, where_equal


@Kernel
def _forward(
    worker: int,
    workers: int,
    x: Floats,
    y: Floats,
    winners: Bytes,
    images: int,
    channels: int,
    height: int,
    width: int,
    down: int,
    across: int,
    side: int,
    stride: int,
    before: int,
) -> None:
    pitch = (channels + LANES - 1) // LANES * LANES
    first, last = share(images * down, worker, workers)
    for line in range(first, last):
        image, top = line // down, line % down * stride - before
        low, high = max(0, -top), min(side, height - top)
        for column in range(across):
            left, position = column * stride - before, line * across + column
            near, far = max(0, -left), min(side, width - left)
            corner = ((image * height + top) * width + left) * channels
            for c in range(0, channels, LANES):
                best, winner = splat(-inf), splat(low * side + near)
                for i in range(low, high):
                    for j in range(near, far):
                        value = load(x, corner + (i * width + j) * channels + c, channels - c)
                        winner = where_above(value, best, splat(i * side + j), winner)
                        best = where_equal(best, best, where_above(value, best, value, best), best)  # a NaN stays
                store(y, position * channels + c, channels - c, best)
                if given(winners):
                    store_bytes(winners, position * pitch + c, winner)


@Kernel
def _backward(
    worker: int,
    workers: int,
    dx: Floats,
    addend: Floats,
    dy: Floats,
    winners: Bytes,
    images: int,
    channels: int,
    height: int,
    width: int,
    down: int,
    across: int,
    side: int,
    stride: int,
    before: int,
) -> None:
    pitch, zero = (channels + LANES - 1) // LANES * LANES, splat(0.0)
    first, last = share(images * height, worker, workers)
    for line in range(first, last):
        image, row = line // height, line % height + before
        low, high = max(0, (row - side) // stride + 1), min(down, row // stride + 1)
        near = far = 0  # the windows that cover this column
        for column in range(before, width + before):
            while near * stride + side <= column:
                near += 1
            while far < across and far * stride <= column:
                far += 1
            target = (line * width + column - before) * channels
            for c in range(0, channels, LANES):
                count = channels - c
                value = load(addend, target + c, count) if given(addend) else zero
                for i in range(low, high):
                    for j in range(near, far):
                        position = (image * down + i) * across + j
                        tap = splat((row - i * stride) * side + column - j * stride)
                        won = load(dy, position * channels + c, count)
                        value = value + where_equal(load_bytes(winners, position * pitch + c), tap, won, zero)
                store(dx, target + c, count, value)


def forward(x: Tensor, window: Window, remembers: bool) -> tuple[Tensor, Tensor | None]:
    """The pooled maps, and if `remembers`, which tap won in each window."""
    images, channels, height, width = x.shape
    down, across = ((n + window.before + window.after - window.extent) // window.stride + 1 for n in (height, width))
    y = torch.empty((images, channels, down, across), dtype=x.dtype, device="cpu", memory_format=torch.channels_last)
    winners = (
        x.new_empty(images * down * across * -(-channels // LANES) * LANES, dtype=torch.uint8) if remembers else None
    )
    _forward(workers_for(x.numel()), x, y, winners, *x.shape, down, across, *window[:3])
    return y, winners


def backward(dy: Tensor, winners: Tensor, shape: torch.Size, window: Window, addend: Tensor | None) -> Tensor:
    dx = torch.empty(shape, dtype=dy.dtype, device="cpu", memory_format=torch.channels_last)
    _backward(workers_for(dx.numel()), dx, addend, dy, winners, *shape, *dy.shape[2:], *window[:3])
    return dx
