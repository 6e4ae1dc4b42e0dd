"""What the GPU's rewrites call, and the autograd functions around the Triton kernels. Their maps are channels-last."""

from collections.abc import Callable, Sequence
from functools import wraps
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function

from ...kernels import triton as kernels
from ...kernels.triton import Norm, Stages


def channels_last(x: Tensor) -> Tensor:
    return x.contiguous(memory_format=torch.channels_last)


def _maybe(x: Tensor | None) -> Any:
    return None if x is None else channels_last(x)


def _first_order(backward: Callable[..., Any]) -> Any:
    @wraps(backward)
    def guarded(ctx: Any, *gradients: Any) -> Any:
        if torch.is_grad_enabled():
            raise RuntimeError("create_graph=True needs the plain module: load it without optimize=True")
        return backward(ctx, *gradients)

    return staticmethod(guarded)


class DenseRun:
    """What the batch norms over one growing concatenation share, for one forward pass.

    `token` ties each step to the one before. It holds no data, but its gradient is the buffer in which the steps add up
    the gradients of all pieces so far. So the backward pass keeps no state, and may be run twice or in part.
    """

    def __init__(self) -> None:
        self.pieces: list[Tensor] = []
        self.moments: list[Tensor] = []  # of the first few pieces: a step in eval mode needs none
        self.token: Tensor | None = None

    def table(self, norm: Norm, gamma: Tensor | None, beta: Tensor | None) -> Tensor:
        first = self.pieces[0]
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
        settings: tuple[DenseRun, Norm, Stages, bool],
        token: Tensor | None,
        gamma: Tensor | None,
        beta: Tensor | None,
        weight: Tensor | None,
        bias: Tensor | None,
        *new: Tensor,
    ) -> Any:
        run, norm, stages, goes_on = settings
        first, table = run.pieces[0], run.table(norm, gamma, beta)
        y = kernels.project(run.pieces, table, stages, weight, bias)
        ctx.save_for_backward(table, weight, *run.pieces)
        ctx.settings = stages, norm.training, run.moments, len(new), y.shape
        ctx.size = (first.numel() // first.shape[1] + 2) * table.shape[1]
        ctx.set_materialize_grads(False)
        return y, table[0, 0].expand(ctx.size) if goes_on else None

    @_first_order
    def backward(ctx: Any, dy: Tensor | None, buffer: Tensor | None) -> Any:
        if dy is None and buffer is None:
            return (None,) * len(ctx.needs_input_grad)
        # If nothing has used this step's output, its weights get no gradient.
        needs = (False,) * 6 if dy is None else ctx.needs_input_grad
        table, weight, *pieces = ctx.saved_tensors
        pieces = list(map(channels_last, pieces))
        stages, from_batch, moments, count, shape = ctx.settings
        images, _, height, width = pieces[0].shape
        dy = channels_last(pieces[0].new_zeros(shape) if dy is None else dy)
        # A pool that drops the last rows or columns never writes their gradient.
        adds = buffer is not None or bool(height % stages.pool or width % stages.pool)
        if buffer is None:
            buffer = table.new_zeros(ctx.size) if adds else table.new_empty(ctx.size)
        sums = kernels.project_backward(dy, pieces, table, from_batch, stages, _maybe(weight), needs[5], buffer, adds)
        gradients = []
        end = ctx.size
        for index in reversed(range(len(pieces) - count, len(pieces))):
            piece = pieces[index]
            start = end - (images * height * width + 2) * piece.shape[1]
            # A piece with no moments has no slope either, so any mean will do.
            own = moments[index] if index < len(moments) else table.new_zeros(piece.shape[1], 2)
            gradients.append(kernels.finish(buffer[start:end], piece, own))
            end = start
        wanted = [gradient if need else None for gradient, need in zip(sums, needs[2:], strict=False)]
        return None, buffer[:end] if ctx.needs_input_grad[1] else None, *wanted, *reversed(gradients)


def normalize(
    run: DenseRun | None,
    new: Sequence[Tensor],
    norm: Norm,
    weights: Sequence[Any],
    stages: Stages,
    goes_on: bool = False,
) -> tuple[Tensor, DenseRun]:
    """Batch norm of the pieces that `run` has so far and the `new` ones, then each stage that is asked for.

    `weights` are the norm's two and the 1x1 convolution's two.
    """
    run, pieces = run or DenseRun(), list(map(channels_last, new))
    run.pieces += pieces
    first, channels = run.pieces[0], sum(piece.shape[1] for piece in run.pieces)
    if any((len(piece), piece.shape[2:]) != (len(first), first.shape[2:]) for piece in pieces):
        raise RuntimeError(f"can't concatenate maps of shapes {[tuple(piece.shape) for piece in run.pieces]}")
    if any(vector is not None and vector.numel() != channels for vector in (*norm[:2], *weights[:2])):
        raise RuntimeError(f"a batch norm over {channels} channels has weights or statistics of another size")
    if not torch.is_grad_enabled():
        return kernels.project(run.pieces, run.table(norm, *weights[:2]), stages, *weights[2:]), run
    y, run.token = Normalize.apply((run, norm, stages, goes_on), run.token, *weights, *pieces)
    return y, run


class Kinds:
    """Maps that would have been stacked. `token` carries the weighted sum's gradient back to `Means`."""

    def __init__(self, maps: Sequence[Tensor]) -> None:
        if any(kind.shape != maps[0].shape for kind in maps):
            raise RuntimeError(f"can't stack maps of shapes {[tuple(kind.shape) for kind in maps]}")
        self.maps = list(map(channels_last, maps))
        self.token: Tensor | None = None
        self.weights: list[Tensor] = []  # filled by the weighted sum, for the backward pass of the means


def means_of(maps: Sequence[Tensor]) -> Tensor:
    return kernels.dots(maps, None, maps[0].shape[0] / maps[0].numel())


class Means(Function):
    @staticmethod
    def forward(ctx: Any, weights: list[Tensor], *maps: Tensor) -> Any:
        ctx.weights = weights
        return means_of(maps), maps[0].new_empty(()).expand(maps[0].shape)

    @_first_order
    def backward(ctx: Any, d_means: Tensor, dy: Tensor) -> Any:
        weights = ctx.weights[0] if ctx.weights else torch.zeros_like(d_means)
        return None, *kernels.spread(channels_last(dy), weights, d_means.contiguous())


class Mix(Function):
    @staticmethod
    def forward(ctx: Any, kinds: Kinds, token: Tensor | None, weights: Tensor, addend: Tensor | None) -> Tensor:
        kinds.weights.append(weights.detach())
        ctx.save_for_backward(*kinds.maps)
        return kernels.mix(kinds.maps, weights, addend)

    @_first_order
    def backward(ctx: Any, dy: Tensor) -> Any:
        dy, needs = channels_last(dy), ctx.needs_input_grad
        d_weights = kernels.dots(list(map(channels_last, ctx.saved_tensors)), dy, 1.0)
        return None, dy if needs[1] else None, d_weights, dy if needs[3] else None


def kind_means(kinds: Kinds) -> Tensor:
    if not torch.is_grad_enabled():
        return means_of(kinds.maps)
    means, kinds.token = Means.apply(kinds.weights, *kinds.maps)
    return means


def mix(kinds: Kinds, weights: Tensor, addend: Tensor | None = None) -> Tensor:
    if addend is not None and addend.shape != kinds.maps[0].shape:
        return mix(kinds, weights) + addend
    weights = weights.float().expand(len(kinds.maps[0]), len(kinds.maps)).contiguous()
    if not torch.is_grad_enabled():
        return kernels.mix(kinds.maps, weights, _maybe(addend))
    return Mix.apply(kinds, kinds.token, weights, _maybe(addend))
