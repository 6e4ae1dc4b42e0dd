"""A chain of tiny layers on vectors, in one call. Apart, each would take longer to dispatch than to compute."""

from math import exp

import torch
from torch import Tensor

from .launch import Floats, Kernel, Table, Words, inlined, scratch
from .simd import at, floats_at, given

LINEAR, RELU, SIGMOID, SOFTMAX, NORMALIZE_1, NORMALIZE_2 = range(6)
# Each stage has these words in a plan.
KIND, INPUTS, OUTPUTS, WEIGHT, BIAS, D_WEIGHT, D_BIAS, WORDS = range(8)


@inlined
def _norm(kind: int, x: Floats, count: int) -> float:
    total = 0.0
    for i in range(count):
        total += abs(x[i]) if kind == NORMALIZE_1 else x[i] * x[i]
    return total if kind == NORMALIZE_1 else total**0.5


@Kernel
def _forward(
    worker: int, workers: int, plan: Words, stages: int, rows: int, x: Floats, tape: Floats, result: Floats, eps: float
) -> None:
    """`tape` takes the output of every stage but the last."""
    for index in range(stages):
        stage = at(plan, index * WORDS)
        kind, inputs, outputs = stage[KIND], stage[INPUTS], stage[OUTPUTS]
        weight, bias = floats_at(stage[WEIGHT]), floats_at(stage[BIAS])
        out = result if index == stages - 1 else tape
        for row in range(rows):
            a, y = at(x, row * inputs), at(out, row * outputs)
            if kind == LINEAR:
                for o in range(outputs):
                    y[o] = bias[o] if given(bias) else 0
                for i in range(inputs):
                    for o in range(outputs):
                        y[o] += weight[o * inputs + i] * a[i]
            elif kind == SOFTMAX:
                largest = a[0]
                for i in range(inputs):
                    largest = max(largest, a[i])
                for i in range(inputs):
                    y[i] = exp(a[i] - largest)
                total = _norm(NORMALIZE_1, y, inputs)
                for i in range(inputs):
                    y[i] /= total
            elif kind in (RELU, SIGMOID):
                for i in range(inputs):
                    y[i] = 1 / (1 + exp(-a[i])) if kind == SIGMOID else 0 if a[i] < 0 else a[i]
            else:
                total = max(_norm(kind, a, inputs), eps)
                for i in range(inputs):
                    y[i] = a[i] / total
        x, tape = out, at(tape, rows * outputs)


@Kernel
def _backward(
    worker: int,
    workers: int,
    plan: Words,
    stages: int,
    rows: int,
    x: Floats,
    tape: Floats,
    out: Floats,
    dy: Floats,
    dx: Floats,
    spare: Floats,
    length: int,
    eps: float,
) -> None:
    tape_end = at(tape, length)
    for index in range(stages - 1, -1, -1):
        stage = at(plan, index * WORDS)
        kind, inputs, outputs = stage[KIND], stage[INPUTS], stage[OUTPUTS]
        weight, d_weight, d_bias = floats_at(stage[WEIGHT]), floats_at(stage[D_WEIGHT]), floats_at(stage[D_BIAS])
        source, target = (at(tape_end, -rows * inputs), spare) if index else (x, dx)
        for i in range(outputs * inputs if kind == LINEAR else 0):
            d_weight[i] = 0
        for o in range(outputs if given(d_bias) else 0):
            d_bias[o] = 0
        for row in range(rows):
            a, y, g, d = (
                at(source, row * inputs),
                at(out, row * outputs),
                at(dy, row * outputs),
                at(target, row * inputs),
            )
            if kind == LINEAR:
                for i in range(inputs):
                    d[i] = 0
                for o in range(outputs):
                    if given(d_bias):
                        d_bias[o] += g[o]
                    for i in range(inputs):
                        d[i] += g[o] * weight[o * inputs + i]
                        d_weight[o * inputs + i] += g[o] * a[i]
            elif kind in (RELU, SIGMOID):
                for i in range(inputs):
                    d[i] = g[i] * y[i] * (1 - y[i]) if kind == SIGMOID else 0 if y[i] <= 0 else g[i]
            else:
                along, total = 0.0, _norm(kind, a, inputs)
                for i in range(inputs):
                    along += g[i] * y[i]
                for i in range(inputs):
                    slope = y[i] if kind == NORMALIZE_2 else (a[i] > 0) - (a[i] < 0)  # of the norm
                    if kind == SOFTMAX:
                        d[i] = y[i] * (g[i] - along)
                    else:
                        d[i] = g[i] / eps if total < eps else (g[i] - along * slope) / total
        out, tape_end, dy, spare = source, source, target, at(spare, rows * inputs)


def _plan(
    kinds: tuple[int, ...], width: int, weights: list[Tensor | None], gradients: list[Tensor | None]
) -> tuple[Table, int, int]:
    """The plan, the values on the tape for one row, and the output's width. Each linear stage has two `weights`."""
    words: list[int] = []
    position = tape = 0
    for kind in kinds:
        tape += width if words else 0
        if kind == LINEAR:
            own = (*weights[position : position + 2], *gradients[position : position + 2])
            words += kind, width, own[0].shape[0], *(0 if tensor is None else tensor.data_ptr() for tensor in own)  # type: ignore[union-attr]
            position, width = position + 2, words[-WORDS + OUTPUTS]
        else:
            words += kind, width, width, 0, 0, 0, 0
    return Table(words), tape, width


def forward(x: Tensor, kinds: tuple[int, ...], eps: float, weights: list[Tensor | None]) -> tuple[Tensor, Tensor]:
    rows = x.shape[0]
    plan, length, width = _plan(kinds, x.shape[1], weights, weights)
    y, tape = x.new_empty((rows, width)), x.new_empty(rows * length)
    _forward(1, plan, len(kinds), rows, x, tape, y, eps)
    return y, tape


def backward(
    dy: Tensor, x: Tensor, y: Tensor, tape: Tensor, kinds: tuple[int, ...], eps: float, weights: list[Tensor | None]
) -> list[Tensor | None]:
    """The gradients of `x` and of each of `weights`."""
    dx, gradients = torch.empty_like(x), [None if weight is None else torch.empty_like(weight) for weight in weights]
    plan = _plan(kinds, x.shape[1], weights, gradients)[0]
    _backward(1, plan, len(kinds), x.shape[0], x, tape, y, dy, dx, scratch(tape.numel()), tape.numel(), eps)
    return [dx, *gradients]
