"""Means and weighted sums of several kinds of map, with one weight for each sample and kind."""

from collections.abc import Sequence

import torch
from torch import Tensor

from .launch import Floats, Kernel, Table, Words, share, workers_for
from .prefetch import STREAM
from .simd import LANES, at, floats_at, fma, given, load, prefetch, splat, store, total

BLOCK = 64 * LANES


@Kernel
def _dots(
    worker: int,
    workers: int,
    kinds: Words,
    count: int,
    images: int,
    size: int,
    other: Floats,
    out: Floats,
    factor: float,
) -> None:
    first, last = share(images, worker, workers)
    for image in range(first, last):
        for kind in range(count):
            maps, result = at(floats_at(kinds[kind]), image * size), 0.0
            for start in range(0, size, BLOCK):
                even = odd = splat(0.0)
                for i in range(start, min(size, start + BLOCK), 2 * LANES):
                    a, b = load(maps, i, size - i), load(maps, i + LANES, size - i - LANES)
                    prefetch(maps, i + STREAM)
                    prefetch(maps, i + LANES + STREAM)
                    if given(other):
                        prefetch(other, image * size + i + STREAM)
                        prefetch(other, image * size + i + LANES + STREAM)
                        a = a * load(other, image * size + i, size - i)
                        b = b * load(other, image * size + i + LANES, size - i - LANES)
                    even, odd = even + a, odd + b
                result += total(even + odd)
            out[image * count + kind] = result * factor


@Kernel
def _mix(
    worker: int,
    workers: int,
    kinds: Words,
    count: int,
    images: int,
    size: int,
    weights: Floats,
    addend: Floats,
    y: Floats,
) -> None:
    first, last = share(images, worker, workers)
    for image in range(first, last):
        end = (image + 1) * size
        for i in range(image * size, end, LANES):
            value = load(addend, i, end - i) if given(addend) else splat(0.0)
            for kind in range(count):
                prefetch(floats_at(kinds[kind]), i + STREAM)
                value = fma(splat(weights[image * count + kind]), load(floats_at(kinds[kind]), i, end - i), value)
            prefetch(y, i + STREAM)
            store(y, i, end - i, value)


@Kernel
def _spread(
    worker: int,
    workers: int,
    kinds: Words,
    count: int,
    images: int,
    size: int,
    weights: Floats,
    d_means: Floats,
    dy: Floats,
) -> None:
    first, last = share(images, worker, workers)
    for image in range(first, last):
        end = (image + 1) * size
        for kind in range(count):
            weight, constant = splat(weights[image * count + kind]), splat(d_means[image * count + kind] / size)
            target = floats_at(kinds[kind])
            for i in range(image * size, end, LANES):
                prefetch(target, i + STREAM)
                store(target, i, end - i, fma(weight, load(dy, i, end - i), constant))


def _launch(kernel: Kernel, kinds: Sequence[Tensor], *arguments: object) -> None:
    images, values = kinds[0].shape[0], kinds[0].numel()
    table = Table([kind.data_ptr() for kind in kinds])
    kernel(min(images, workers_for(values * len(kinds))), table, len(kinds), images, values // images, *arguments)


def dots(kinds: Sequence[Tensor], other: Tensor | None, factor: float) -> Tensor:
    """For each sample and kind, `factor` times the sum of the maps, or of their product with `other`."""
    out = kinds[0].new_empty((kinds[0].shape[0], len(kinds)))
    _launch(_dots, kinds, other, out, factor)
    return out


def mix(kinds: Sequence[Tensor], weights: Tensor, addend: Tensor | None) -> Tensor:
    y = torch.empty_like(kinds[0])
    _launch(_mix, kinds, weights, addend, y)
    return y


def spread(dy: Tensor, weights: Tensor, d_means: Tensor) -> list[Tensor]:
    """Each kind's gradient, through the weighted sum and through its mean."""
    gradients = [torch.empty_like(dy) for _ in range(weights.shape[1])]
    _launch(_spread, gradients, weights, d_means, dy)
    return gradients
