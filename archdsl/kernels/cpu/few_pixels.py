"""Inference on so few positions that reading the weights is most of the work.

The positions fill the vector lanes, so the weights stream through once, in the order in which they are stored.
"""

import torch
from torch import Tensor

from .launch import Floats, Kernel, call, scratch, share, workers_for
from .matmul import matmul
from .prefetch import clear, new_queue, want
from .simd import LANES, at, given, in_whole_vectors, splat, store

MOST_PIXELS = 4 * LANES
OUTPUTS_AT_ONCE = 8


@Kernel
def _convolve(
    worker: int,
    workers: int,
    multiply: int,
    x: Floats,
    weights: Floats,
    scale: Floats,
    bias: Floats,
    relu: int,
    y: Floats,
    pixels: int,
    height: int,
    width: int,
    inputs: int,
    outputs: int,
    side: int,
    memory: Floats,
    memory_each: int,
) -> None:
    depth, pitch = side * side * inputs, in_whole_vectors(pixels)
    patches = at(memory, worker * memory_each)
    products, queue = at(patches, depth * pitch), new_queue()
    for index in range(0, depth * pitch, LANES):
        store(patches, index, LANES, splat(0.0))
    for tap in range(side * side):
        down, across = tap // side - side // 2, tap % side - side // 2
        for pixel in range(pixels):
            if 0 <= pixel // width % height + down < height and 0 <= pixel % width + across < width:
                source = at(x, (pixel + down * width + across) * inputs)
                for c in range(inputs):
                    patches[(tap * inputs + c) * pitch + pixel] = source[c]
    first, last = share(outputs, worker, workers)
    for start in range(first, last, OUTPUTS_AT_ONCE):
        count = min(OUTPUTS_AT_ONCE, last - start)
        clear(queue)
        want(queue, at(weights, (start + count) * depth), min(OUTPUTS_AT_ONCE, last - start - count) * depth, 1, 0)
        call(
            multiply,
            (at(weights, start * depth), depth, 1, patches, pitch, products, pitch, count, pitch, depth, 0, queue),
        )
        for output in range(start, start + count):
            factor, shift = scale[output] if given(scale) else 1.0, bias[output] if given(bias) else 0.0
            for pixel in range(pixels):
                value = products[(output - start) * pitch + pixel] * factor + shift
                y[pixel * outputs + output] = 0 if relu and value < 0 else value


def forward(x: Tensor, weight: Tensor, scale: Tensor | None, bias: Tensor | None, relu: bool) -> Tensor:
    images, inputs, height, width = x.shape
    outputs, _, side, _ = weight.shape
    pixels, workers = images * height * width, workers_for(weight.numel())
    y = torch.empty((images, outputs, height, width), dtype=x.dtype, device="cpu", memory_format=torch.channels_last)
    each = (side * side * inputs + OUTPUTS_AT_ONCE) * in_whole_vectors.py_func(pixels)
    sizes = pixels, height, width, inputs, outputs, side
    _convolve(workers, matmul.address, x, weight, scale, bias, relu, y, *sizes, scratch(workers * each), each)
    return y
