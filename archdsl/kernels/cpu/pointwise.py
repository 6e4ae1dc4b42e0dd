"""Batch norm, ReLU, mean pooling and a 1x1 convolution, over maps that are concatenated only in cache.

Each stage is optional. A block of rows goes through all of them at once, and the backward pass computes the
block again instead of storing it.
"""

from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .launch import Floats, Kernel, Routine, Table, Words, call, inlined, scratch, share
from .matmul import matmul
from .prefetch import STREAM, clear, new_queue, want
from .simd import (
    LANES,
    accumulate,
    at,
    at_least,
    floats_at,
    floor_of,
    fma,
    given,
    load,
    prefetch,
    splat,
    store,
    transpose,
    where_above,
    words_at,
)
from .statistics import INVERSE_DEVIATION, MEAN, SCALE, SHIFT, parts_for

# The words of a plan: these, and then the address and the channels of each piece.
MULTIPLY, ACTIVATE, WANT, PIECES, CHANNELS, HEIGHT, WIDTH, POOL, RELU, BLOCK, HEAD = range(11)

PRODUCT_ROWS = 96


class Stages(NamedTuple):
    relu: bool = False
    pool: int = 1  # the side of the mean pool
    relu_after: bool = False  # after the convolution


@inlined
def _padded(count: int) -> int:
    return (count + LANES - 1) // LANES * LANES | LANES


@inlined
def _origin(plan: Words, row: int) -> int:
    """The input row at the corner of an output row's pooling window."""
    pool, height, width = plan[POOL], plan[HEIGHT], plan[WIDTH]
    if pool == 1:
        return row
    down, across = height // pool, width // pool
    return (row // (down * across) * height + row // across % down * pool) * width + row % across * pool


@Routine
def _want_block(
    plan: Words,
    queue: Words,
    start: int,
    rows: int,
    outputs: int,
    y: Floats,
    gate: Floats,
    gradient: Floats,
    input_rows: int,
    addend: Floats,
) -> None:
    """Queue all that a pass touches for the output rows from `start` on."""
    clear(queue)
    if rows <= 0:
        return
    first, offset = _origin(plan, start), 0
    count = _origin(plan, start + rows - 1) + (plan[POOL] - 1) * (plan[WIDTH] + 1) + 1 - first
    for maps in (y, gate):
        want(queue, at(maps, start * outputs), rows * outputs, int(given(maps)), 0)
    for piece in range(plan[PIECES]):
        x, channels = floats_at(plan[HEAD + 2 * piece]), plan[HEAD + 2 * piece + 1]
        for maps in (x, at(gradient, (input_rows + 2) * offset if given(gradient) else 0), addend):
            want(queue, at(maps, first * channels), count * channels, int(given(maps)), 0)
        offset += channels


@inlined
def _coefficients(table: Floats, total: int, column: int, count: int, factor: Any) -> tuple[Any, Any, Any]:
    scale, shift = load(table, SCALE * total + column, count), load(table, SHIFT * total + column, count)
    return load(table, MEAN * total + column, count), scale * factor, shift * factor


@cache
def _activation(pool: int) -> tuple[Routine, Routine]:
    """The norm, ReLU and pool of a block of rows, and their backward pass. `pool` is a constant in their code."""
    taps = pool * pool

    def forward(
        plan: Words, table: Floats, start: int, origins: Words, rows: int, out: Floats, pitch: int, streams: int
    ) -> None:
        total, width = plan[CHANNELS], plan[WIDTH]
        floor, share_of_mean = floor_of(plan[RELU]), splat(1 / taps)
        for row in range(rows if pool > 1 else 0):
            origins[row] = _origin(plan, start + row)
        offset = 0
        for piece in range(plan[PIECES]):
            x, channels = floats_at(plan[HEAD + 2 * piece]), plan[HEAD + 2 * piece + 1]
            for c in range(0, channels, LANES):
                count, column = channels - c, offset + c
                mean, scale, shift = _coefficients(table, total, column, count, share_of_mean)
                for row in range(rows):
                    corner = (origins[row] if pool > 1 else start + row) * channels + c
                    value = splat(-0.0)
                    for tap in range(taps):
                        index = corner + (tap // pool * width + tap % pool) * channels
                        value = value + at_least(fma(load(x, index, count) - mean, scale, shift), floor)
                    if streams:
                        prefetch(x, corner + rows * channels)
                        prefetch(out, (row + rows) * pitch + column)
                    store(out, row * pitch + column, count, value)
            offset += channels

    def backward(
        plan: Words,
        table: Floats,
        start: int,
        origins: Words,
        rows: int,
        incoming: Floats,
        pitch: int,
        out: Floats,
        gradient: Floats,
        input_rows: int,
        adds: int,
        sums: Floats,
    ) -> None:
        """If there is an `out`, it takes what the forward pass gave."""
        total, width, zero = plan[CHANNELS], plan[WIDTH], splat(0.0)
        floor, share_of_mean = floor_of(plan[RELU]), splat(1 / taps)
        for row in range(rows if pool > 1 else 0):
            origins[row] = _origin(plan, start + row)
        offset = 0
        for piece in range(plan[PIECES]):
            x, channels = floats_at(plan[HEAD + 2 * piece]), plan[HEAD + 2 * piece + 1]
            target = at(gradient, (input_rows + 2) * offset)
            for c in range(0, channels, LANES):
                count, column = channels - c, offset + c
                mean, scale, shift = _coefficients(table, total, column, count, share_of_mean)
                plain, weighted = zero, zero
                for row in range(rows):
                    corner = (origins[row] if pool > 1 else start + row) * channels + c
                    arriving, value = load(incoming, row * pitch + column, count), splat(-0.0)
                    for tap in range(taps):
                        index = corner + (tap // pool * width + tap % pool) * channels
                        centred = load(x, index, count) - mean
                        normed = fma(centred, scale, shift)
                        passed = where_above(normed, floor, arriving, zero)
                        plain, weighted, value = (
                            plain + passed,
                            fma(passed, centred, weighted),
                            value + at_least(normed, floor),
                        )
                        store(target, index, count, fma(passed, scale, load(target, index, count if adds else 0)))
                    if given(out):
                        store(out, row * pitch + column, count, value)
                    else:
                        prefetch(x, corner + rows * channels)
                        prefetch(target, corner + rows * channels)
                        prefetch(incoming, (row + rows) * pitch + column)
                accumulate(sums, column, count, plain * share_of_mean)
                accumulate(sums, total + column, count, weighted * share_of_mean)
            offset += channels

    return Routine(forward), Routine(backward)


@Kernel
def _forward(
    worker: int,
    workers: int,
    plan: Words,
    table: Floats,
    weights: Floats,
    bias: Floats,
    relu_after: int,
    y: Floats,
    total_rows: int,
    outputs: int,
    memory: Floats,
    memory_each: int,
) -> None:
    channels, block = plan[CHANNELS], plan[BLOCK]
    pitch, wide = _padded(channels), _padded(outputs)
    origins = words_at(at(memory, worker * memory_each))
    active = at(memory, worker * memory_each + 2 * block)
    products, turned = at(active, block * pitch), at(active, block * (pitch + wide))
    floor = floor_of(relu_after)
    if given(weights):
        for k in range(0, channels, LANES):
            for j in range(0, outputs, LANES):
                transpose(
                    at(weights, j * channels + k), channels, outputs - j, channels - k, at(turned, k * wide + j), wide
                )
    first, last = share(total_rows, worker, workers)
    queue = new_queue()
    for start in range(first, last, block):
        rows, out = min(block, last - start), at(y, start * outputs)
        source, step = (active, pitch) if given(weights) else (out, outputs)
        if given(table):
            call(plan[ACTIVATE], (plan, table, start, origins, rows, source, step, not given(weights)))
        else:
            source, step = at(floats_at(plan[HEAD]), start * channels), channels
        if not given(weights):
            continue
        following = (plan, queue, start + rows, min(block, last - start - rows), outputs)
        call(plan[WANT], following + (y, floats_at(0), floats_at(0), 0, floats_at(0)))
        if not (given(bias) or relu_after):
            call(plan[MULTIPLY], (source, step, 1, turned, wide, out, outputs, rows, outputs, channels, 0, queue))
            continue
        call(plan[MULTIPLY], (source, step, 1, turned, wide, products, wide, rows, outputs, channels, 0, queue))
        for c in range(0, outputs, LANES):
            count = outputs - c
            shift = load(bias, c, count) if given(bias) else splat(0.0)
            for row in range(rows):
                store(out, row * outputs + c, count, at_least(load(products, row * wide + c, count) + shift, floor))


@Kernel
def _backward(
    worker: int,
    workers: int,
    plan: Words,
    table: Floats,
    weights: Floats,
    dy: Floats,
    gate: Floats,
    has_bias: int,
    gradient: Floats,
    addend: Floats,
    input_rows: int,
    adds: int,
    total_rows: int,
    outputs: int,
    memory: Floats,
    memory_each: int,
    sums_at: int,
) -> None:
    channels, block, zero = plan[CHANNELS], plan[BLOCK], splat(0.0)
    pitch, wide = _padded(channels), _padded(outputs)
    origins = words_at(at(memory, worker * memory_each))
    active = at(memory, worker * memory_each + 2 * block)
    gated, sums = at(active, block * pitch), at(memory, worker * memory_each + sums_at)
    bias_sums, weight_sums = at(sums, 2 * pitch), at(sums, 2 * pitch + wide)
    for index in range(memory_each - sums_at):
        sums[index] = 0
    first, last = share(total_rows, worker, workers)
    queue = new_queue()
    for start in range(first, last, block):
        rows = min(block, last - start)
        incoming, step = at(dy, start * outputs), outputs
        if given(weights):
            following = (plan, queue, start + rows, min(block, last - start - rows), outputs)
            call(plan[WANT], following + (dy, gate, gradient, input_rows, addend))
        if given(gate) or has_bias:
            for c in range(0, outputs, LANES):
                count, added = outputs - c, zero
                for row in range(rows):
                    value = load(incoming, row * outputs + c, count)
                    if given(gate):
                        value = where_above(load(gate, (start + row) * outputs + c, count), zero, value, zero)
                    added = added + value
                    store(gated, row * wide + c, LANES, value)
                accumulate(bias_sums, c, LANES, added)
            incoming, step = gated, wide
        if not given(table):
            x, dx = at(floats_at(plan[HEAD]), start * channels), at(gradient, start * channels)
            call(
                plan[MULTIPLY], (incoming, 1, step, x, channels, weight_sums, pitch, outputs, channels, rows, 1, queue)
            )
            call(
                plan[MULTIPLY], (incoming, step, 1, weights, channels, dx, channels, rows, channels, outputs, 0, queue)
            )
            for index in range(0, rows * channels if given(addend) else 0, LANES):
                count = rows * channels - index
                accumulate(dx, index, count, load(addend, start * channels + index, count))
            continue
        block_of_rows, results = (plan, table, start, origins, rows), (gradient, input_rows, adds, sums)
        if not given(weights):
            call(plan[ACTIVATE], block_of_rows + (incoming, step, floats_at(0)) + results)
            continue
        call(plan[MULTIPLY], (incoming, step, 1, weights, channels, active, pitch, rows, channels, outputs, 0, queue))
        call(plan[ACTIVATE], block_of_rows + (active, pitch, active) + results)
        call(plan[MULTIPLY], (incoming, 1, step, active, pitch, weight_sums, pitch, outputs, channels, rows, 1, queue))


@Kernel
def _collect(
    worker: int,
    workers: int,
    plan: Words,
    table: Floats,
    sums: Floats,
    parts: int,
    memory_each: int,
    gradient: Floats,
    input_rows: int,
    adds: int,
    from_batch: int,
    outputs: int,
    d_gamma: Floats,
    d_beta: Floats,
    d_weights: Floats,
    d_bias: Floats,
) -> None:
    """Add up the workers' sums, and note beside each piece's gradient what its statistics will pass on."""
    total = plan[CHANNELS]
    pitch, wide = _padded(total), _padded(outputs)
    for part in range(1, parts):
        for index in range(0, 2 * pitch + wide + (outputs * pitch if given(d_weights) else 0), LANES):
            accumulate(sums, index, LANES, load(sums, part * memory_each + index, LANES))
    for row in range(outputs if given(d_weights) else 0):
        for c in range(0, total, LANES):
            store(d_weights, row * total + c, total - c, load(sums, (2 + row) * pitch + wide + c, LANES))
        if given(d_bias):
            d_bias[row] = sums[2 * pitch + row]
    offset = 0
    for piece in range(plan[PIECES] if given(table) else 0):
        channels = plan[HEAD + 2 * piece + 1]
        terms = at(gradient, (input_rows + 2) * offset + input_rows * channels)
        for c in range(channels):
            column = offset + c
            inverse = table[INVERSE_DEVIATION * total + column]
            d_beta[column], d_gamma[column] = sums[column], sums[total + column] * inverse
            factor = table[SCALE * total + column] * from_batch / input_rows
            terms[c] = (terms[c] if adds else 0) + factor * d_beta[column]
            terms[channels + c] = (terms[channels + c] if adds else 0) + factor * inverse * d_gamma[column]
        offset += channels


class _Job:
    """The sizes that both passes work from."""

    def __init__(self, pieces: list[Tensor], stages: Stages, weight: Tensor | None, is_backward: bool) -> None:
        images, _, height, width = pieces[0].shape
        words = [word for piece in pieces for word in (piece.data_ptr(), piece.shape[1])]
        self.channels = channels = sum(words[1::2])
        self.outputs = outputs = channels if weight is None else weight.shape[0]
        self.shape = images, outputs, height // stages.pool, width // stages.pool
        self.input_rows, self.rows = images * height * width, images * self.shape[2] * self.shape[3]
        self.block = block = PRODUCT_ROWS if weight is not None else max(8, STREAM // channels // 8 * 8)
        self.pitch, self.wide = _padded.py_func(channels), _padded.py_func(outputs)
        self.blocks_end = block * (2 + self.pitch + self.wide)
        self.workers = parts_for(self.input_rows, channels + outputs)
        head = [
            matmul.address,
            _activation(stages.pool)[is_backward].address,
            _want_block.address,
            len(pieces),
            channels,
            height,
            width,
            stages.pool,
            stages.relu,
            block,
        ]
        self.plan = Table(head + words)


def forward(
    pieces: list[Tensor], table: Tensor | None, stages: Stages, weight: Tensor | None, bias: Tensor | None
) -> Tensor:
    job = _Job(pieces, stages, weight, False)
    y = torch.empty(job.shape, dtype=torch.float32, device="cpu", memory_format=torch.channels_last)
    each = job.blocks_end + (0 if weight is None else job.pitch * job.wide)
    memory = scratch(job.workers * each)
    _forward(job.workers, job.plan, table, weight, bias, stages.relu_after, y, job.rows, job.outputs, memory, each)
    return y


def backward(
    dy: Tensor,
    gate: Tensor | None,
    pieces: list[Tensor],
    table: Tensor | None,
    from_batch: bool,
    stages: Stages,
    weight: Tensor | None,
    has_bias: bool,
    gradient: Tensor,
    adds: bool,
    addend: Tensor | None = None,
) -> list[Tensor | None]:
    """Fill `gradient`, or add to it, and return the gradients of gamma, beta, the weights and the bias.

    With a `table`, `gradient` has the layout that `statistics.finish` takes, piece after piece. Without one there is
    one piece, and `gradient` is like it.
    """
    job = _Job(pieces, stages, weight, True)
    each = job.blocks_end + 2 * job.pitch + job.wide + (0 if weight is None else job.outputs * job.pitch)
    memory = scratch(job.workers * each)
    _backward(
        job.workers, job.plan, table, weight, dy, gate, has_bias, gradient, addend, job.input_rows, adds,
        job.rows, job.outputs, memory, each, job.blocks_end,
    )  # fmt: skip
    results = [None if table is None else dy.new_empty(job.channels) for _ in range(2)]
    results += [None if weight is None else torch.empty_like(weight), dy.new_empty(job.outputs) if has_bias else None]
    sums = memory[job.blocks_end :]
    _collect(
        1, job.plan, table, sums, job.workers, each, gradient, job.input_rows, adds, from_batch, job.outputs, *results
    )
    return results
