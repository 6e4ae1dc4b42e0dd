"""Picks the algorithm for each pass of a convolution, by timing the registry's candidates."""

from collections.abc import Callable
from math import log2, prod

import torch

from ...kernels.cpu import registry, target
from ...kernels.cpu.ports import plain_sink, plain_source
from ...kernels.cpu.program import Buffer, Extent, Program
from ...kernels.cpu.registry import PYTORCH, Algorithm, Operands, Problem, Sweep
from .. import tuning

CPU = torch.device("cpu")
# Trials run on about this many rows at most. Beyond it the ranking doesn't change.
TRIAL_ROWS = 12_000
# A smaller pass is over before PyTorch's has started.
LEAST_MACS_FOR_PYTORCH = 2e7


def _rough(size: int) -> int:
    """Sizes within half an octave share a choice."""
    return round(2 ** (round(2 * log2(size)) / 2))


def _shortened(problem: Problem) -> Problem:
    rows = problem.images * problem.down.outputs * problem.across.outputs
    if problem.across == Sweep(rows, rows):
        return problem._replace(across=Sweep(min(rows, TRIAL_ROWS), min(rows, TRIAL_ROWS)))
    return problem._replace(images=max(1, min(problem.images, problem.images * TRIAL_ROWS // rows)))


def _key(problem: Problem, names: list[str]) -> str:
    down, across = (
        f"{_rough(sweep.inputs)} by {sweep.taps}/{sweep.stride}/{sweep.dilation}"
        for sweep in (problem.down, problem.across)
    )
    widths = "/".join(str(_rough(size)) for size in (problem.inputs, problem.outputs, problem.groups))
    flags = [name for name, value in problem._asdict().items() if value is True]
    return (
        f"{widths} channels on {_rough(problem.images)} x {down} x {across}, {flags}, {names}, {target.current().name}"
    )


def trial(problem: Problem, algorithm: Algorithm, tensors: list[torch.Tensor]) -> Callable[[], None]:
    """`tensors` are the source, the weights, the target, the other maps and the weights' gradient."""
    source, weights, out, other, gradient = (
        Buffer(Extent(*x.shape), x.dtype, index) for index, x in enumerate(tensors)
    )
    weights.is_constant = problem.is_frozen
    operands = Operands(plain_source(source), weights, plain_sink(out) if problem.has_target else None)
    if problem.has_other:
        operands = operands._replace(other=plain_source(other), gradient=gradient)
    program = Program()
    algorithm(program, problem, operands)
    setup, forward, _ = program.finish()[0]
    setup(tensors)
    return lambda: forward(tensors)


def samples(problem: Problem) -> list[torch.Tensor]:
    dtype, weights = torch.bfloat16 if problem.bf16 else torch.float32, Extent(1, 1, prod(problem.weight_shape))
    source, out = problem.extents
    kinds = (source, dtype), (weights, torch.float32), (out, dtype), (out, dtype), (weights, torch.float32)
    return [torch.full(extent, 0.5, dtype=kind, device=CPU) for extent, kind in kinds]


def algorithm_for(problem: Problem) -> tuple[str, Algorithm]:
    found = registry.candidates(problem)
    if len(found) > 1 and problem.macs < LEAST_MACS_FOR_PYTORCH:
        del found[PYTORCH]
    short = _shortened(problem)

    def trials() -> tuning.Trials:
        tensors = samples(short)
        return {name: trial(short, algorithm, tensors) for name, algorithm in found.items()}

    name = tuning.choose(_key(short, list(found)), CPU, trials) if len(found) > 1 else next(iter(found))
    return name, found[name]
