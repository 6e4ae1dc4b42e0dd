"""Max pooling that remembers each winner in one byte, so the backward pass needs neither input nor output."""

from functools import cache
from math import inf

import torch
from torch import Tensor

from ...ops import Window
from .launch import Bytes, Floats, Kernel, share, workers_for
from .prefetch import STREAM
from .simd import (
    LANES,
    given,
    in_whole_vectors,
    load,
    load_bytes,
    prefetch,
    splat,
    store,
    store_bytes,
    where_above,
    where_equal,
)


@cache
def _kernels(side: int, stride: int, before: int) -> tuple[Kernel, Kernel]:
    """The forward and backward kernels. With the window's sizes as constants, its loops unroll."""
    overlap = -(-side // stride)  # how many windows along an axis can hold one position

    def forward(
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
    ) -> None:
        pitch = in_whole_vectors(channels)
        first, last = share(images * down, worker, workers)
        for line in range(first, last):
            image, top = line // down, line % down * stride - before
            for column in range(across):
                left, position = column * stride - before, line * across + column
                corner = ((image * height + top) * width + left) * channels
                for c in range(0, channels, LANES):
                    best, winner = splat(-inf), splat(max(0, -top) * side + max(0, -left))
                    for i in range(side):
                        for j in range(side):
                            if 0 <= top + i < height and 0 <= left + j < width:
                                index = corner + (i * width + j) * channels + c
                                if min(i, j) >= side - stride:  # a tap that no earlier window has read
                                    prefetch(x, index + stride * width * channels)
                                value = load(x, index, channels - c)
                                winner = where_above(value, best, splat(i * side + j), winner)
                                best = where_equal(best, best, where_above(value, best, value, best), best)  # NaN stays
                    store(y, position * channels + c, channels - c, best)
                    if given(winners):
                        store_bytes(winners, position * pitch + c, winner)

    def backward(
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
    ) -> None:
        pitch, zero = in_whole_vectors(channels), splat(0.0)
        first, last = share(images * height, worker, workers)
        for line in range(first, last):
            image, row = line // height, line % height + before
            for column in range(before, width + before):
                target = (line * width + column - before) * channels
                for c in range(0, channels, LANES):
                    count = channels - c
                    value = load(addend, target + c, count) if given(addend) else zero
                    for up in range(overlap):
                        for back in range(overlap):
                            i, j = row // stride - up, column // stride - back
                            tap_row, tap_column = row - i * stride, column - j * stride
                            if 0 <= i < down and 0 <= j < across and tap_row < side and tap_column < side:
                                position = (image * down + i) * across + j
                                winner, won = (
                                    load_bytes(winners, position * pitch + c),
                                    load(dy, position * channels + c, count),
                                )
                                value = value + where_equal(winner, splat(tap_row * side + tap_column), won, zero)
                    prefetch(dx, target + c + STREAM)
                    store(dx, target + c, count, value)

    return Kernel(forward), Kernel(backward)


def forward(x: Tensor, window: Window, remembers: bool) -> tuple[Tensor, Tensor | None]:
    """The pooled maps, and if `remembers`, which tap won in each window."""
    images, channels, height, width = x.shape
    down, across = ((n + window.before + window.after - window.extent) // window.stride + 1 for n in (height, width))
    y = torch.empty((images, channels, down, across), dtype=x.dtype, device="cpu", memory_format=torch.channels_last)
    padded = images * down * across * in_whole_vectors.py_func(channels)
    winners = x.new_empty(padded, dtype=torch.uint8) if remembers else None
    _kernels(*window[:3])[0](workers_for(x.numel()), x, y, winners, *x.shape, down, across)
    return y, winners


def backward(dy: Tensor, winners: Tensor, shape: torch.Size, window: Window, addend: Tensor | None) -> Tensor:
    dx = torch.empty(shape, dtype=dy.dtype, device="cpu", memory_format=torch.channels_last)
    _kernels(*window[:3])[1](workers_for(dx.numel()), dx, addend, dy, winners, *shape, *dy.shape[2:])
    return dx
