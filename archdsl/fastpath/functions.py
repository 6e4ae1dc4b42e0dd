"""The autograd functions around the kernels. Their maps are channels-last."""

from collections.abc import Callable, Sequence
from functools import wraps
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd import Function

from ..kernels.cpu import backend, pointwise, pooling, small, winograd
from ..kernels.cpu.pointwise import Stages
from ..ops import Window


def kernels_for(x: Tensor) -> ModuleType:
    """`cpu.backend` and `gpu` offer the same functions for batch norms and mixtures."""
    if x.is_cpu:
        return backend
    from ..kernels import triton as gpu

    return gpu


def channels_last(x: Tensor) -> Tensor:
    return x.contiguous(memory_format=torch.channels_last)


def as_maps(x: Tensor) -> Tensor:
    """`x` as the kernels take it. The CPU's compute in float32 even under autocast."""
    return channels_last(x.float() if x.dtype is not torch.float32 and x.is_cpu else x)


def _maybe(x: Tensor | None) -> Any:
    return None if x is None else channels_last(x)


def _first_order(backward: Callable[..., Any]) -> Any:
    @wraps(backward)
    def guarded(ctx: Any, *gradients: Any) -> Any:
        if torch.is_grad_enabled():
            raise RuntimeError("create_graph=True needs the plain module: load it without optimize=True")
        return backward(ctx, *gradients)

    return staticmethod(guarded)


def _with_input(ctx: Any, y: Tensor, x: Tensor, passes: bool) -> tuple[Tensor, Tensor | None]:
    ctx.set_materialize_grads(False)
    return y, x if passes else None


class Tiled(Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, relu: bool, blocking: winograd.Blocking, passes: bool
    ) -> Any:
        y = winograd.forward(x, weight, None, bias, relu, blocking)
        ctx.save_for_backward(x, weight, y if relu else None)
        ctx.blocking = blocking
        return _with_input(ctx, y, x, passes)

    @_first_order
    def backward(ctx: Any, dy: Tensor | None, later: Tensor | None) -> Any:
        if dy is None:
            return later, *[None] * 5
        x, weight, gate = map(_maybe, ctx.saved_tensors)
        gradients = winograd.backward(
            channels_last(dy), gate, x, weight, _maybe(later), ctx.needs_input_grad, ctx.blocking
        )
        return *gradients, None, None, None


class Pointwise(Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, relu: bool, passes: bool) -> Any:
        y = pointwise.forward([x], None, Stages(relu_after=relu), weight, bias)
        ctx.save_for_backward(x, weight, y if relu else None)
        return _with_input(ctx, y, x, passes)

    @_first_order
    def backward(ctx: Any, dy: Tensor | None, later: Tensor | None) -> Any:
        if dy is None:
            return later, *[None] * 4
        x, weight, gate = map(_maybe, ctx.saved_tensors)
        dx, has_bias = torch.empty_like(x), ctx.needs_input_grad[2]
        sums = pointwise.backward(
            channels_last(dy), gate, [x], None, False, Stages(), weight, has_bias, dx, False, _maybe(later)
        )
        return dx, *sums[2:], None, None


class MaxPool(Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, window: Window, passes: bool) -> Any:
        y, winners = pooling.forward(x, window, remembers=True)
        ctx.save_for_backward(winners)
        ctx.shape, ctx.window = x.shape, window
        return _with_input(ctx, y, x, passes)

    @_first_order
    def backward(ctx: Any, dy: Tensor | None, later: Tensor | None) -> Any:
        if dy is None:
            return later, None, None
        return (
            pooling.backward(channels_last(dy), ctx.saved_tensors[0], ctx.shape, ctx.window, _maybe(later)),
            None,
            None,
        )


class Small(Function):
    @staticmethod
    def forward(ctx: Any, kinds: tuple[int, ...], eps: float, x: Tensor, *weights: Tensor | None) -> Tensor:
        y, tape = small.forward(x, kinds, eps, list(weights))
        ctx.save_for_backward(x, y, tape, *weights)
        ctx.kinds, ctx.eps = kinds, eps
        return y

    @_first_order
    def backward(ctx: Any, dy: Tensor) -> Any:
        x, y, tape, *weights = ctx.saved_tensors
        return None, None, *small.backward(dy.contiguous(), x, y, tape, ctx.kinds, ctx.eps, weights)


class DenseRun:
    """What the batch norms over one growing concatenation share, for one forward pass.

    `token` ties each step to the one before. It holds no data, but its gradient is the buffer in which the steps add up
    the gradients of all pieces so far. So the backward pass keeps no state, and may be run twice or in part.
    """

    def __init__(self) -> None:
        self.pieces: list[Tensor] = []
        self.moments: list[Tensor] = []  # of the first few pieces: a step in eval mode needs none
        self.token: Tensor | None = None

    def table(self, norm: nn.BatchNorm2d, gamma: Tensor | None, beta: Tensor | None) -> Tensor:
        kernels, first = kernels_for(self.pieces[0]), self.pieces[0]
        if not norm.training:
            return kernels.coefficients(norm, gamma, beta, None, 0)
        rows = first.numel() // first.shape[1]
        if rows == 1:
            raise ValueError(f"Expected more than 1 value per channel when training, got input size {first.shape}")
        self.moments += map(kernels.measure, self.pieces[len(self.moments) :])
        moments = self.moments[0] if len(self.moments) == 1 else torch.cat(self.moments)
        return kernels.coefficients(norm, gamma, beta, moments, rows)


class Normalize(Function):
    """One step of a dense run. `new` are the pieces that the step before didn't have."""

    @staticmethod
    def forward(
        ctx: Any,
        settings: tuple[DenseRun, nn.BatchNorm2d, Stages, bool, bool],
        token: Tensor | None,
        gamma: Tensor | None,
        beta: Tensor | None,
        weight: Tensor | None,
        bias: Tensor | None,
        *new: Tensor,
    ) -> Any:
        run, norm, stages, goes_on, passes = settings
        first = run.pieces[0]
        table = run.table(norm, gamma, beta)
        y = kernels_for(first).project(run.pieces, table, stages, weight, bias)
        ctx.save_for_backward(table, weight, *run.pieces)
        ctx.settings = stages, norm.training, run.moments, len(new), y.shape
        ctx.size = (first.numel() // first.shape[1] + 2) * norm.num_features
        return *_with_input(ctx, y, new[0] if passes else y, passes), table[0, 0].expand(ctx.size) if goes_on else None

    @_first_order
    def backward(ctx: Any, dy: Tensor | None, later: Tensor | None, buffer: Tensor | None) -> Any:
        table, weight, *pieces = ctx.saved_tensors
        pieces = list(map(channels_last, pieces))
        stages, from_batch, moments, count, shape = ctx.settings
        kernels, (images, _, height, width) = kernels_for(table), pieces[0].shape
        dy = channels_last(pieces[0].new_zeros(shape) if dy is None else dy)
        # A pool that drops the last rows or columns never writes their gradient.
        adds = buffer is not None or bool(height % stages.pool or width % stages.pool)
        if buffer is None:
            buffer = table.new_zeros(ctx.size) if adds else table.new_empty(ctx.size)
        needs = ctx.needs_input_grad
        sums = kernels.project_backward(dy, pieces, table, from_batch, stages, _maybe(weight), needs[5], buffer, adds)
        gradients = []
        end = ctx.size
        for index in reversed(range(len(pieces) - count, len(pieces))):
            piece = pieces[index]
            start = end - (images * height * width + 2) * piece.shape[1]
            # A piece with no moments has no slope either, so any mean will do.
            own = moments[index] if index < len(moments) else table.new_zeros(piece.shape[1], 2)
            gradients.append(kernels.finish(buffer[start:end], piece, _maybe(later), own))
            end = start
        wanted = [gradient if need else None for gradient, need in zip(sums, needs[2:], strict=False)]
        return None, buffer[:end] if needs[1] else None, *wanted, *reversed(gradients)


class Kinds:
    """Maps that would have been stacked. `token` carries the weighted sum's gradient back to `Means`."""

    def __init__(self, maps: list[Tensor]) -> None:
        self.maps = maps
        self.token: Tensor | None = None
        self.weights: list[Tensor] = []  # filled by the weighted sum, for the backward pass of the means


def means_of(maps: Sequence[Tensor]) -> Tensor:
    return kernels_for(maps[0]).dots(maps, None, maps[0].shape[0] / maps[0].numel())


class Means(Function):
    @staticmethod
    def forward(ctx: Any, weights: list[Tensor], *maps: Tensor) -> Any:
        ctx.weights = weights
        return means_of(maps), maps[0].new_empty(()).expand(maps[0].shape)

    @_first_order
    def backward(ctx: Any, d_means: Tensor, dy: Tensor) -> Any:
        weights = ctx.weights[0] if ctx.weights else torch.zeros_like(d_means)
        return None, *kernels_for(dy).spread(channels_last(dy), weights, d_means.contiguous())


class Mix(Function):
    @staticmethod
    def forward(ctx: Any, kinds: Kinds, token: Tensor | None, weights: Tensor, addend: Tensor | None) -> Tensor:
        kinds.weights.append(weights.detach())
        ctx.save_for_backward(*kinds.maps)
        return kernels_for(weights).mix(kinds.maps, weights, addend)

    @_first_order
    def backward(ctx: Any, dy: Tensor) -> Any:
        dy, needs = channels_last(dy), ctx.needs_input_grad
        d_weights = kernels_for(dy).dots(list(map(channels_last, ctx.saved_tensors)), dy, 1.0)
        return None, dy if needs[1] else None, d_weights, dy if needs[3] else None
