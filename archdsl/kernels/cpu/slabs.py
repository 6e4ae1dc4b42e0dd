"""The weights of a depthwise convolution as its kernels read them: for each slab of channels, a slab for each tap."""

from typing import NamedTuple

from .jit import Count, Floats, Kernel, Worker
from .program import Buffer, Phase, Program, derived
from .registry import Problem
from .scalars import Int, Variable, loop, parts
from .sliding import slab_width
from .vectors import splat


class _Weights(NamedTuple):
    plain: Floats
    slabs: Floats
    channels: Count
    taps: Count
    parts: Count = 1
    part_step: Count = 0

    def in_slabs(self, channel: Int, tap: Int) -> Int:
        return (channel // slab_width() * self.taps + tap) * slab_width() + channel % slab_width()


@Kernel
def _pack(job: _Weights, worker: Worker) -> None:
    for channel in loop(*worker.share(job.channels)):
        for tap in loop(job.taps):
            job.slabs[job.in_slabs(channel, tap)] = job.plain[channel * job.taps + tap]


@Kernel
def _unpack(job: _Weights, worker: Worker) -> None:
    for channel in loop(*worker.share(job.channels)):
        for tap in loop(job.taps):
            total = Variable(splat(0))
            for part in loop(job.parts):
                total.add(job.slabs[part * job.part_step + job.in_slabs(channel, tap)])
            job.plain[channel * job.taps + tap] = total.get()


def size_of(problem: Problem) -> int:
    return parts(problem.inputs, slab_width()) * slab_width() * problem.taps


def packed(program: Program, problem: Problem, weights: Buffer, workers: int) -> Buffer:
    slabs = derived(weights, size_of(problem), "slabs")
    program.phase_for(slabs).launch(_pack(), _Weights(weights, slabs, problem.inputs, problem.taps), workers)
    return slabs


def unpack(phase: Phase, problem: Problem, sums: Buffer, gradient: Buffer, workers: int) -> None:
    """`sums` has one set of slabs for each worker."""
    job = _Weights(gradient, sums, problem.inputs, problem.taps, workers, size_of(problem))
    phase.launch(_unpack(), job, workers)
