"""Groups too narrow to fill a vector are merged into wider ones, whose weights are zero outside the diagonal blocks."""

from functools import partial
from math import prod
from typing import NamedTuple

from ..jit import Count, Floats, Kernel, Worker
from ..program import Program, derived, floats, workers_for
from ..registry import PYTORCH, Algorithm, Operands, Problem, candidates, implementation
from ..scalars import loop
from ..target import current
from ..vectors import each_vector, splat


class _Job(NamedTuple):
    narrow: Floats
    wide: Floats
    runs: Count  # of weights that lie side by side in both
    length: Count
    runs_in_group: Count
    merged: Count


@Kernel
def _copy(job: _Job, worker: Worker, *, widens: bool) -> None:
    for run in loop(*worker.share(job.runs)):
        row = job.wide + run * job.merged * job.length
        narrow, wide = job.narrow + run * job.length, row + run // job.runs_in_group % job.merged * job.length
        if widens:
            each_vector(job.merged * job.length, lambda i, mask: row.store(i, splat(0), mask))
        source, target = (narrow, wide) if widens else (wide, narrow)
        each_vector(job.length, lambda i, mask: target.store(i, source.load(i, mask), mask))


def convolve(merged: int, algorithm: Algorithm, program: Program, problem: Problem, operands: Operands) -> None:
    size, runs_each = prod(problem.weight_shape), problem.taps if problem.channels_last else 1
    runs = problem.outputs * runs_each
    sizes, workers = (runs, size // runs, runs // problem.groups, merged), workers_for(size * merged)
    weights = derived(operands.weights, size * merged, sizes)
    gradient = floats(size * merged) if operands.gradient else None
    program.phase_for(weights).launch(_copy(widens=True), _Job(operands.weights, weights, *sizes), workers)
    algorithm(
        program,
        problem._replace(groups=problem.groups // merged),
        operands._replace(weights=weights, gradient=gradient),
    )
    if gradient:
        program.phase.launch(_copy(widens=False), _Job(operands.gradient, gradient, *sizes), workers)


@implementation
def narrow_groups(problem: Problem) -> dict[str, Algorithm]:
    groups, enough = problem.groups, max(8, current().lanes)
    width = min(problem.inputs, problem.outputs) // groups
    if groups == 1 or width >= enough or problem.is_depthwise:
        return {}
    merged = next((count for count in range(2, groups) if groups % count == 0 and count * width >= enough), groups)
    wider = candidates(problem._replace(groups=groups // merged))
    return {f"merged groups, {name}": partial(convolve, merged, own) for name, own in wider.items() if name != PYTORCH}
