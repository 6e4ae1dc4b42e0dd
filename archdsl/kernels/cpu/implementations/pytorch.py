"""PyTorch's own convolution, between passes that apply the prologue and the epilogue."""

from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from ..ports import Maps, plain_sink, plain_source, run_pass
from ..program import Buffer, Program
from ..registry import PYTORCH, Algorithm, Operands, Problem, implementation


def reference(problem: Problem, source: Tensor, weights: Tensor, other: Tensor | None) -> tuple[Tensor | None, ...]:
    """The target and the gradient of the weights, in the source's type. Maps are (images, pixels, channels)."""
    down, across = sweeps = problem.down, problem.across
    before, after = (other, source) if problem.transposed else (source, other)
    # What the last window needs after the last input. It is negative if it doesn't reach that.
    ends = [(sweep.outputs - 1) * sweep.stride + sweep.extent - sweep.padding - sweep.inputs for sweep in sweeps]
    is_even = all(sweep.padding - sweep.stride < end <= sweep.padding for sweep, end in zip(sweeps, ends, strict=True))
    extra = [0] * 4 if is_even else [across.padding, ends[1], down.padding, ends[0]]
    if before is None:
        before = source.new_empty(problem.extents[1])
    x = before.unflatten(1, (down.inputs, across.inputs)).permute(0, 3, 1, 2)
    x = x if is_even else F.pad(x, extra)
    padding = [sweep.padding if is_even else 0 for sweep in sweeps]
    strides, dilations = [sweep.stride for sweep in sweeps], [sweep.dilation for sweep in sweeps]
    settings = strides, padding, dilations, False, [0, 0], problem.groups
    weights, target, gradient = weights.to(source.dtype), None, None
    if after is not None:
        dy = after.unflatten(1, (down.outputs, across.outputs)).permute(0, 3, 1, 2)
        wanted = [problem.transposed and problem.has_target, problem.has_other, False]
        target, gradient, _ = torch.ops.aten.convolution_backward(dy, x, weights, None, *settings, wanted)
        target = target if is_even or not wanted[0] else F.pad(target, [-count for count in extra])
    if problem.has_target and not problem.transposed:
        target = torch.convolution(x, weights, None, *settings)
    return target.permute(0, 2, 3, 1).flatten(1, 2) if target is not None else None, gradient


def as_weights(values: Tensor, problem: Problem) -> Tensor:
    outputs, inputs, height, width = problem.weight_shape
    if problem.channels_last:
        return values.view(outputs, height, width, inputs).permute(0, 3, 1, 2)
    return values.view(problem.weight_shape)


def _run(problem: Problem, source: Tensor, weights: Tensor, other: Tensor | None, *outs: Tensor | None) -> None:
    with torch.autocast("cpu", enabled=False):
        target, gradient = reference(problem, source, as_weights(weights, problem), other)
    if outs[0] is not None and target is not None:
        outs[0].copy_(target)
    if outs[1] is not None and gradient is not None:
        as_weights(outs[1], problem).copy_(gradient)


def convolve(program: Program, problem: Problem, operands: Operands) -> None:
    phase, dtype = program.phase, torch.bfloat16 if problem.bf16 else torch.float32

    def whole(maps: Maps, side: int) -> Buffer:
        buffer = Buffer(problem.extents[side], dtype)
        run_pass(phase, maps, plain_sink(buffer))
        return buffer

    source, other = whole(operands.source, 0), whole(operands.other, 1) if operands.other else None
    target = Buffer(problem.extents[1], dtype) if operands.target else None
    phase.call(partial(_run, problem), source, operands.weights, other, target, operands.gradient)
    if target and operands.target:
        run_pass(phase, plain_source(target), operands.target)


@implementation
def pytorch(problem: Problem) -> dict[str, Algorithm]:
    return {PYTORCH: convolve}
