"""3x3 convolutions of stride 1 in few products: y = A.T @ (sum over k of (G @ w @ G.T) * (B.T @ x @ B)) @ A."""

from functools import partial

import torch

from ..blocking import Blocking, geometry_of, layout_of, multiply
from ..ports import opened
from ..program import Program, workers_for
from ..registry import Algorithm, Operands, Problem, Sweep, implementation
from ..scalars import parts
from ..schemes import LIVE_TAPS_1, LIVE_TAPS_2, WINOGRAD_2, WINOGRAD_4, Scheme
from ..target import current
from ..tiles import Axis, Tiling

FEW_WEIGHTS = 200_000  # once transformed; so few stay in the second-level cache
MOST_PACKED = 3_000_000  # more than this, with each worker's gradient, would fall out of the third


def _axes(sweep: Sweep, scheme: Scheme, transposed: bool) -> tuple[Axis, Axis]:
    sources, targets, padding = sweep.inputs, sweep.outputs, sweep.padding
    if transposed:
        sources, targets, padding = targets, sources, 2 - padding
    tiles, start = parts(targets, scheme.tile), -padding if scheme.window > scheme.tile else 0
    return Axis(tiles, sources, start, scheme.tile, scheme.window), Axis(tiles, targets, 0, scheme.tile, scheme.tile)


def convolve(blocking: Blocking, program: Program, problem: Problem, operands: Operands) -> None:
    assert blocking.scheme
    down, across = (_axes(sweep, blocking.scheme, problem.transposed) for sweep in (problem.down, problem.across))
    layout = layout_of(problem)
    if problem.transposed:
        layout = layout._replace(first_tap=8, row_step=-3, column_step=-1)
    geometry = geometry_of(problem, Tiling(down[0], across[0]), Tiling(down[1], across[1]), layout)
    with opened(program.phase, operands.target, workers_for(problem.macs // 16)) as ports:
        multiply(program, ports, geometry, blocking, operands, adds=False)


def _schemes(problem: Problem) -> list[Scheme]:
    down, across = problem.down, problem.across
    if down == across and down.inputs == down.outputs <= 2 and down.padding == 1:
        return [LIVE_TAPS_2 if down.inputs == 2 else LIVE_TAPS_1]
    # Small tiles need more products, but waste less at the edges and transform the weights faster.
    is_small = min(down.outputs, across.outputs) <= 7 or problem.images * down.outputs * across.outputs < 512
    return [WINOGRAD_4, WINOGRAD_2] if is_small or (problem.bf16 and current().bf16_dot) else [WINOGRAD_4]


@implementation
def winograd(problem: Problem) -> dict[str, Algorithm]:
    is_plain = all((sweep.taps, sweep.stride, sweep.dilation) == (3, 1, 1) for sweep in (problem.down, problem.across))
    if not is_plain or min(problem.inputs, problem.outputs) // problem.groups < 8:
        return {}
    found: dict[str, Algorithm] = {}
    lanes, threads = current().lanes, torch.get_num_threads()
    for scheme in _schemes(problem):
        tiles = problem.images * parts(problem.down.outputs, scheme.tile) * parts(problem.across.outputs, scheme.tile)
        packed = scheme.points**2 * problem.inputs * problem.outputs // problem.groups
        # In bf16 the large tiles would have four times the error of a direct convolution.
        bf16 = problem.bf16 and current().bf16_dot and scheme is not WINOGRAD_4
        if packed <= FEW_WEIGHTS or (packed <= MOST_PACKED and tiles >= 24 * threads):
            blocking = Blocking(scheme, True, 24 if packed <= FEW_WEIGHTS else 48, 128, 4 * lanes, bf16)
            found[f"{scheme.name}, by tiles"] = partial(convolve, blocking)
        if packed > MOST_PACKED or (packed > FEW_WEIGHTS and tiles <= 512 * threads):
            found[f"{scheme.name}, by channels"] = partial(convolve, Blocking(scheme, False, 128, 64, 4 * lanes, bf16))
    return found
