"""Prologues and epilogues: what is done to each value on its way into a kernel, or out of it.

A formula is a tree of terms, such as `relu((x - mean) * scale + shift)`, with a list of outputs. It is compiled into
one loop over a block of rows. Kernels call that loop on blocks that are in their cache, so no kernel knows any formula,
and a new formula compiles in milliseconds.
"""

import operator
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch

from .activations import ACTIVATIONS
from .jit import Count, Floats, Routine, Words, float_bits
from .program import Buffer, Extent, Within
from .scalars import Condition, Int, Variable, least, loop, repeating
from .target import in_vectors
from .vectors import Pointer, Vector, each_vector, from_bits, only, splat

ARITHMETIC = {"add": operator.add, "sub": operator.sub, "mul": operator.mul, "div": operator.truediv}
# How often an operand changes.
ROW, IMAGE, NEVER = "row", "image", "never"


class View(NamedTuple):
    """A buffer's channels from `start` on."""

    buffer: Buffer
    start: int = 0
    is_scalar: bool = False  # whether that one channel stands for all


@dataclass(eq=False, slots=True)
class Term:
    """`op` is "load", "constant", the kernel's "result", in ARITHMETIC, or an activation's "apply" or "gradient"."""

    op: str
    operands: tuple["Term", ...] = ()
    detail: Any = None  # the view, the number, or the activation's name and settings


RESULT = Term("result")


def load(buffer: Buffer) -> Term:
    return Term("load", (), View(buffer))


class Output(NamedTuple):
    """`kind` is "block" (for the kernel), "store", "sum" (over pixels, and images if the view has one) or "moments"."""

    kind: str
    term: Term
    view: View | None = None


class Block(NamedTuple):
    """`lines` runs of `rows` rows each, some channels of them, and where they lie in a kernel's scratch memory."""

    first_row: Count
    rows: Count
    first_channel: Count
    channels: Count
    values: Floats
    pitch: Count
    row_step: Count = 1
    lines: Count = 1
    line_step: Count = 0
    line_pitch: Count = 0


def sums_extent(output: Output, channels: int) -> Extent:
    """What each worker adds up, in float64. Moments are the sums of the values and of their squares."""
    assert output.view
    return Extent(
        1, 2 if output.kind == "moments" else output.view.buffer.extent.images, in_vectors(channels) + in_vectors(1)
    )


class Compiled(NamedTuple):
    code: int
    parameters: list[Any]
    streams: list[View]  # all that it reads or writes for each row


def compiled(extent: Extent, outputs: list[Output], sums: list[tuple[Within, int]]) -> Compiled:
    """`sums` has, for each output that is one, the first worker's place and the step to the next worker's."""
    numbers: dict[Term, int] = {}
    steps: list[tuple[Any, ...]] = []
    touched: list[View] = []
    rows_at_once = max(8, min(32, 1024 // extent.channels))
    parameters: list[Any] = [extent.pixels, rows_at_once]

    def place(view: View) -> tuple[str, torch.dtype]:
        own = view.buffer.extent
        changes = ROW if own[:2] == extent[:2] else IMAGE if own.images > 1 else NEVER
        parameters.extend((Within(view.buffer, view.start), own.channels))
        if changes == ROW and not view.is_scalar:
            touched.append(view)
        return changes, view.buffer.dtype

    def number(term: Term) -> int:
        if term not in numbers:
            operands, detail = tuple(map(number, term.operands)), term.detail
            if term.op == "load":
                detail = *place(detail), detail.is_scalar
            elif term.op == "constant":
                parameters.append(float_bits(detail))
                detail = None
            numbers[term] = len(steps)
            steps.append((term.op, operands, detail))
        return numbers[term]

    terms, remaining = [number(output.term) for output in outputs], iter(sums)
    ends = []
    for (kind, _, view), term in zip(outputs, terms, strict=True):
        detail: Any = None
        if view and kind == "store":
            detail = place(view)[1]
        elif view:
            parameters.extend((*next(remaining), sums_extent(Output(kind, RESULT, view), extent.channels).channels))
            detail = view.buffer.extent.images > 1
        ends.append((kind, term, detail))
    return Compiled(_formula(steps=tuple(steps), ends=tuple(ends)), parameters, touched)


class _Place(NamedTuple):
    values: Pointer
    pitch: Int


@Routine
def _formula(parameters: Words, worker: Count, block: Block, *, steps: Any, ends: Any) -> None:
    """Walks down a few rows for each vector of channels, so that coefficients and sums stay in registers.

    The CPU's own prefetcher can't follow that order, so each row prefetches one further down.
    """
    cursor = iter(range(2**16))

    def take() -> Int:
        return parameters[next(cursor)]

    pixels, rows_at_once = take(), take()
    sources: dict[int, Any] = {}
    for index, (op, _, detail) in enumerate(steps):
        if op == "load":
            sources[index] = _Place(Pointer(take().value, detail[1]), take())
        elif op == "constant":
            sources[index] = from_bits(take().value)
    targets: dict[int, _Place] = {}
    for index, (kind, _, detail) in enumerate(ends):
        if kind == "store":
            targets[index] = _Place(Pointer(take().value, detail), take())
        elif kind != "block":
            targets[index] = _Place(Pointer(take().value, torch.float64) + worker * take(), take())
    by_image = any(op == "load" and detail[0] == IMAGE for op, _, detail in steps)
    by_image |= any(kind == "sum" and detail for kind, _, detail in ends)

    streams = [
        sources[index]
        for index, (op, _, detail) in enumerate(steps)
        if op == "load" and detail[0] == ROW and not detail[2]
    ]
    streams += [targets[index] for index, (kind, _, _) in enumerate(ends) if kind == "store"]

    def fetch(index: int, row: Any, channel: Int, mask: Condition | None) -> Vector:
        values, pitch = sources[index]
        is_scalar = steps[index][2][2]
        if is_scalar:
            return values[row * pitch]
        return values.load(row * pitch + channel, mask)

    def walk(first_row: Int, rows: Int, image: Any, scratch: Pointer, offset: Int, mask: Condition | None) -> None:
        channel = block.first_channel + offset
        steady = {
            index: fetch(index, image if detail[0] == IMAGE else 0, channel, mask)
            for index, (op, _, detail) in enumerate(steps)
            if op == "load" and detail[0] != ROW
        }
        totals = {
            index: [Variable(splat(0))] if kind == "sum" else [Variable(splat(0).wide()) for _ in range(2)]
            for index, (kind, _, _) in enumerate(ends)
            if kind in ("sum", "moments")
        }
        for i in loop(rows):
            row, cell = first_row + i * block.row_step, scratch + (i * block.pitch + offset)
            for memory, pitch in streams:
                memory.prefetch((row + 2 * rows_at_once * block.row_step) * pitch + channel, nearest=True)
            values: list[Vector] = []
            for index, (op, operands, detail) in enumerate(steps):
                if op == "load":
                    values.append(steady[index] if index in steady else fetch(index, row, channel, mask))
                elif op == "constant":
                    values.append(sources[index])
                else:
                    values.append(
                        cell.load() if op == "result" else _compute(op, detail, [values[k] for k in operands])
                    )
            for index, (kind, term, _) in enumerate(ends):
                if kind == "block":
                    cell.store(0, only(mask, values[term]))
                elif kind == "store":
                    out, pitch = targets[index]
                    out.store(row * pitch + channel, values[term], mask)
                elif kind == "sum":
                    totals[index][0].add(values[term])
                else:
                    # In float64 the squares lose nothing to a large mean.
                    wide = values[term].wide()
                    totals[index][0].add(wide)
                    totals[index][1].add(wide * wide)
        for index, own in totals.items():
            (kind, _, is_by_image), (out, pitch) = ends[index], targets[index]
            for line, total in enumerate(own):
                added = only(mask, total.get())
                out.accumulate(
                    (image if is_by_image else line) * pitch + channel, added.wide() if kind == "sum" else added
                )

    for line in loop(block.lines):
        done = Variable(0)
        with repeating(lambda: done.get() < block.rows):
            first_row = block.first_row + line * block.line_step + done.get() * block.row_step
            rows, image = least(rows_at_once, block.rows - done.get()), None
            if by_image:
                image = first_row // pixels
                rows = least(rows, (image + 1) * pixels - first_row)
            scratch = block.values + (line * block.line_pitch + done.get() * block.pitch)
            each_vector(block.channels, partial(walk, first_row, rows, image, scratch))
            done.add(rows)


def _compute(op: str, detail: Any, operands: list[Vector]) -> Vector:
    if op in ARITHMETIC:
        return ARITHMETIC[op](*operands)
    name, *settings = detail
    return (ACTIVATIONS[name].value if op == "apply" else ACTIVATIONS[name].gradient)(*operands, *settings)
