"""Random programs of PyTorch's functions, on small and awkward shapes, against PyTorch in float64.

They reach what no spec writes: any view, slice, broadcast and sum, on axes of length 1 too.
"""

import os
import random

import pytest
import torch
import torch.nn.functional as F
from torch import fx

from archdsl.comparing import differences
from archdsl.fastpath.runner import Runner

SEEDS = int(os.environ.get("ARCHDSL_GRAPHS", 40))


def batch_norm(x, weight, bias):
    """PyTorch's own has wrong gradients for some strides of axes of length 1, so the right value is spelt out."""
    if isinstance(x, fx.Proxy):
        return F.batch_norm(x, None, None, weight, bias, True, 0.1, 0.1)
    if x.numel() == x.shape[1]:
        raise ValueError
    variance, mean = torch.var_mean(rows := x.movedim(1, -1), tuple(range(x.ndim - 1)), correction=0)
    return ((rows - mean) / (variance + 0.1).sqrt() * weight + bias).movedim(-1, 1)


class Writer:
    """Each tensor is a proxy, with its value in float64 to show what fits."""

    def __init__(self, seed):
        self.random, self.graph, self.inputs = random.Random(seed), fx.Graph(), []
        self.tracer = fx.proxy.GraphAppendingTracer(self.graph)
        self.start = self.graph.call_function(int)
        x = self.operand(self.pick(1, 2, 3), self.pick(1, 4, 20), self.pick(1, 2, 4, 7), self.pick(1, 4, 6))
        self.tensors = [self.apply(*self.convolution(x))]

    def pick(self, *options):
        return self.random.choice(options)

    def operand(self, *shape, scale=1.0):
        with self.graph.inserting_before(self.start):
            proxy = fx.Proxy(self.graph.placeholder("x"), self.tracer)
        self.inputs.append((scale * torch.randn(shape)).requires_grad_(self.random.random() < 0.85))
        return proxy, self.inputs[-1].double()

    def apply(self, function, *operands):
        value = function(*(each[1] for each in operands))
        if not value.numel() or not value.ndim or value.numel() > 200_000:
            raise ValueError
        return function(*(each[0] for each in operands)), value

    def convolution(self, x):
        channels, taps = x[1].shape[1], self.pick(1, 1, 2, 3, 3)
        groups = self.pick(*(count for count in (1, 1, 2, channels) if channels % count == 0))
        stride, padding, dilation = self.pick(1, 1, 2, 3), self.pick(taps // 2, taps // 2, 2), self.pick(1, 1, 2)
        width, scale = self.pick(1, 1, 2, 9), (taps * taps * channels / groups) ** -0.5
        bias = self.operand(width * groups)
        if self.random.random() < 0.2 and x[1].shape[2] > 3 < x[1].shape[3]:
            weight = self.operand(channels, width, taps, taps, scale=scale)
            return (
                lambda x, w, b: F.conv_transpose2d(x, w, b, stride, taps // 2, stride - 1, groups, dilation),
                x,
                weight,
                bias,
            )
        weight = self.operand(width * groups, channels // groups, taps, taps, scale=scale)
        return lambda x, w, b: F.conv2d(x, w, b, stride, padding + dilation - 1, dilation, groups), x, weight, bias

    def step(self):
        x = self.pick(*self.tensors[-2:], self.tensors[-1])
        other, shape, pick = self.pick(*self.tensors), x[1].shape, self.pick
        axis, order = self.random.randrange(len(shape)), self.random.sample(range(len(shape)), len(shape))
        axes, keeps = tuple(order[: self.random.randint(1, len(shape))]), pick(False, True, True)
        low = self.random.randrange(shape[axis])
        part = (slice(None),) * axis + (pick(low, slice(low, None), slice(low + 1), slice(None, None, 2), None),)
        split, window = pick(1, 2, shape[axis]), (pick(2, 3), pick(1, 2, 3), pick(0, 1))
        arithmetic = pick(torch.add, torch.sub, torch.mul, lambda a, b: a / (b * b + 1))
        return pick(
            lambda: self.convolution(x),
            lambda: (F.linear, x, self.operand(pick(1, 5, 17), shape[-1], scale=shape[-1] ** -0.5)),
            lambda: (lambda x: x.permute(order), x),
            lambda: (lambda x: x.movedim(1, -1), x),
            lambda: (lambda x: x.flatten(axis, min(axis + 1 + keeps, len(shape) - 1)), x),
            lambda: (lambda x: x.unflatten(axis, (split, -1)), x),
            lambda: (lambda x: x[part], x),
            lambda: (lambda x: x.mean(axes, keeps), x),
            lambda: (lambda x: x * x.mean(axes, True).sigmoid(), x),
            lambda: (lambda x: x.softmax(axis), x),
            lambda: (pick(torch.tanh, F.silu, F.gelu), x),
            lambda: (arithmetic, x, other),
            lambda: (arithmetic, self.operand(*(pick(1, length) for length in shape[axis:])), x),
            lambda: (lambda a, b: torch.cat([a, b.tanh(), a], 1 if keeps else axis), x, other),
            lambda: (lambda a, b: torch.stack([a, b], axis), x, other),
            lambda: (batch_norm, x, self.operand(shape[1]), self.operand(shape[1])),
            lambda: (lambda x, w: F.layer_norm(x, shape[-1:], w, None, 0.1), x, self.operand(shape[-1])),
            lambda: (lambda x: F.group_norm(x, 1 + keeps, None, None, 0.1), x),
            lambda: (lambda x: F.avg_pool2d(x, *window, keeps, bool(low)), x),
            lambda: (lambda x: F.max_pool2d(x, *window, 1, keeps), x),
            lambda: (lambda x: F.interpolate(x, scale_factor=2), x),
        )()

    def program(self):
        while len(self.tensors) < 9:
            try:
                self.tensors.append(self.apply(*self.step()))
            except (RuntimeError, ValueError, IndexError):  # it doesn't fit this shape
                continue
        results = self.tensors[-1], self.pick(*self.tensors[:-1])
        self.graph.output(tuple(proxy.node for proxy, _ in results))
        self.graph.erase_node(self.start)
        return [value for _, value in results]


def with_gradients(outputs, inputs):
    loss, wanted = (
        sum((y.flatten() * torch.arange(y.numel()).cos()).sum() for y in outputs),
        [x for x in inputs if x.requires_grad],
    )
    gradients = torch.autograd.grad(loss, wanted, allow_unused=True) if loss.requires_grad else ()
    return dict(enumerate([*(y.detach() for y in outputs), *gradients]))


@pytest.mark.parametrize("seed", range(SEEDS))
def test_a_random_graph(always_fast, seed):
    torch.manual_seed(seed)
    writer = Writer(seed)
    expected = with_gradients(writer.program(), writer.inputs)
    runner = Runner(writer.graph)
    for _ in range(2):  # the first call makes the plan, and the second uses it
        found = with_gradients(runner.run(writer.inputs, torch.device("cpu"))[1], writer.inputs)
        assert not differences(found, expected, 1e-4, dict.fromkeys(expected, 1e-4)), str(writer.graph)
