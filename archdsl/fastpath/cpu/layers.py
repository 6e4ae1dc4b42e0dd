"""Puts kernels on the tape, each with the kernel of its backward pass."""

from collections.abc import Sequence
from typing import Any

import torch

from ...kernels.cpu import attention, pooling, rows
from ...kernels.cpu.ports import Maps
from ...kernels.cpu.program import Buffer, Extent, Program
from ...kernels.cpu.registry import Operands, Problem
from ...kernels.cpu.sliding import Slide
from .choosing import algorithm_for
from .expressions import Expression
from .tape import Tape

Pieces = Sequence[Expression]


def _like(pieces: Pieces, dtype: torch.dtype | None = None) -> list[tuple[Extent, torch.dtype]]:
    return [(x.extent, dtype or x.dtype) for x in pieces]


def _pass_on(tape: Tape, pieces: Pieces, gradients: Pieces) -> None:
    for x, gradient in zip(pieces, gradients, strict=True):
        tape.add_gradient(x, gradient)


def convolve(tape: Tape, problem: Problem, x: Pieces, weights: Expression, extent: Extent) -> Expression:
    """`extent` is the result's."""
    values = tape.schedule.store(weights).view.buffer
    dtype = torch.bfloat16 if problem.bf16 else torch.float32
    problem = problem._replace(is_frozen=values.is_constant)

    def kernel(problem: Problem, sources: list[Pieces], results: Any, gradient: Buffer | None = None) -> Any:
        def emit(program: Program, maps: list[Maps], sink: Maps, needed: set[Buffer]) -> None:
            own = problem._replace(has_target=bool(sink), has_other=bool(gradient))
            name, algorithm = algorithm_for(own)
            tape.schedule.algorithms[name] += 1
            algorithm(program, own, Operands(maps[0], values, sink or None, maps[1] if gradient else None, gradient))

        writes = [gradient] if gradient else []
        return tape.schedule.kernel(emit, sources, results, [values], writes, None if tape.is_backward else problem)

    def backward(dy: Expression) -> None:
        gradient = Buffer(weights.extent) if weights.depends_on else None
        needs_dx = any(piece.depends_on for piece in x)
        if needs_dx or problem.groups > 1:
            back = problem._replace(transposed=not problem.transposed)
            dx, written = kernel(back, [[dy], x] if gradient else [[dy]], _like(x, dtype) if needs_dx else [], gradient)
        else:  # the windows of the input serve the weights' gradient best when it has few channels, as images do
            dx, written = kernel(problem, [x, [dy]], [], gradient)
        _pass_on(tape, x if needs_dx else [], dx)
        _pass_on(tape, [weights] if gradient else [], written)

    (y,), _ = kernel(problem, [tape.for_product(x)], [(extent, dtype)])
    tape.record([y], [*x, weights], backward)
    return y


def pool(tape: Tape, shape: Slide, x: Pieces, dtype: torch.dtype, is_max: bool) -> Expression:
    """The maximum or the sum of each window."""
    pixels = shape.down.inputs * shape.across.inputs if shape.transposed else shape.down.outputs * shape.across.outputs
    extent = Extent(shape.images, pixels, shape.channels)
    winners = [Buffer(extent, torch.uint8)] if is_max else []

    def emit(program: Program, sources: list[Maps], sink: Maps, needed: set[Buffer]) -> None:
        own = shape._replace(transposed=not shape.transposed) if program.phase is program.backward else shape
        if is_max:
            pooling.max_pool(program.phase, own, sources[0], sink, winners[0] if winners[0] in needed else None)
        else:
            pooling.sum_pool(program.phase, own, sources[0], sink)

    (y,), _ = tape.schedule.kernel(emit, [tape.for_kernel(x)], [(extent, dtype)], writes=winners)
    tape.record([y], x, lambda dy: _pass_on(tape, x, tape.schedule.kernel(emit, [[dy]], _like(x), reads=winners)[0]))
    return y


def normalize_rows(tape: Tape, x: Pieces, dtype: torch.dtype, eps: float, centres: bool) -> Expression:
    extent = x[0].extent._replace(channels=sum(piece.channels for piece in x))
    factors = Buffer(extent._replace(channels=1))

    def emit(program: Program, sources: list[Maps], sink: Maps, needed: set[Buffer]) -> None:
        rows.normalize(program.phase, sources[0], sink, factors, eps, centres)

    def emit_backward(program: Program, sources: list[Maps], sink: Maps, needed: set[Buffer]) -> None:
        rows.normalize_backward(program.phase, sources[0], sources[1], sink, factors, centres)

    (y,), _ = tape.schedule.kernel(emit, [tape.for_kernel(x)], [(extent, dtype)], writes=[factors])
    tape.record(
        [y], x, lambda dy: _pass_on(tape, x, tape.schedule.kernel(emit_backward, [[dy], [y]], _like(x), [factors])[0])
    )
    return y


def attend(tape: Tape, shape: attention.Heads, scale: float, operands: list[Pieces], dtype: torch.dtype) -> Expression:
    """The operands are the queries, keys and values."""
    every = [x for pieces in operands for x in tape.for_kernel(pieces)]

    def emit(program: Program, sources: list[Maps], sink: Maps, needed: set[Buffer]) -> None:
        attention.attend(program.phase, shape, scale, sources, sink, dtype is torch.bfloat16)

    (y,), _ = tape.schedule.kernel(
        emit, operands, [(Extent(shape.images, shape.queries, shape.heads * shape.width), dtype)]
    )
    tape.record(
        [y], every, lambda dy: _pass_on(tape, every, tape.schedule.kernel(emit, [*operands, [dy]], _like(every))[0])
    )
    return y
