"""Prologues and epilogues: what is done to each value on its way into a kernel, or out of it.

A formula is a tree of terms, such as `relu((x - mean) * scale + shift)`, with a list of outputs. It is compiled into
one loop over a block of rows. Kernels call that loop on blocks that are in their cache, so no kernel knows any formula,
and a new formula compiles in milliseconds. Where that pass would cost as much as the kernel's own work, the kernel is
compiled with an `Evaluation` of the formula in it, and hands over its results in registers.
"""

import operator
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import count
from typing import Any, NamedTuple

import torch

from .activations import ACTIVATIONS
from .jit import Count, Floats, Routine, Words, float_bits
from .program import Buffer, Extent, Within
from .scalars import Condition, Int, Variable, choose, least, loop, repeating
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


class Form(NamedTuple):
    """What a formula's code depends on. Its addresses and numbers are parameters."""

    steps: tuple[tuple[str, tuple[int, ...], Any], ...]
    ends: tuple[tuple[str, int, Any], ...]

    @property
    def is_copy(self) -> bool:
        """Whether it only loads a map for the kernel."""
        (op, _, detail), *others = self.steps
        is_map = op == "load" and detail[0] == ROW and not detail[2]
        return is_map and not others and [kind for kind, _, _ in self.ends] == ["block"]

    @property
    def by_image(self) -> bool:
        loads = any(op == "load" and detail[0] == IMAGE for op, _, detail in self.steps)
        return loads or any(kind == "sum" and detail for kind, _, detail in self.ends)


class Compiled(NamedTuple):
    form: Form
    parameters: list[Any]
    streams: list[View]  # all that it reads or writes for each row

    @property
    def code(self) -> int:
        return _formula(form=self.form)


def compiled(extent: Extent, outputs: list[Output], sums: list[tuple[Within, int]]) -> Compiled:
    """`sums` has, for each output that is one, the first worker's place and the step to the next worker's."""
    numbers: dict[Term, int] = {}
    steps: list[Any] = []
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
    return Compiled(Form(tuple(steps), tuple(ends)), parameters, touched)


class _Place(NamedTuple):
    values: Pointer
    pitch: Int


class Evaluation:
    """A formula inside a routine."""

    def __init__(self, form: Form, parameters: Pointer, worker: Any) -> None:
        self.form, cursor = form, count()

        def take() -> Int:
            return parameters[next(cursor)]

        self.pixels, self.rows_at_once = take(), take()
        self.sources: dict[int, Any] = {}
        self.targets: dict[int, _Place] = {}
        self.streams: list[_Place] = []
        for index, (op, _, detail) in enumerate(form.steps):
            if op == "load":
                changes, dtype, is_scalar = detail
                self.sources[index] = _Place(Pointer(take().value, dtype), take())
                if changes == ROW and not is_scalar:
                    self.streams.append(self.sources[index])
            elif op == "constant":
                self.sources[index] = from_bits(take().value)
        for index, (kind, _, detail) in enumerate(form.ends):
            if kind == "store":
                self.targets[index] = _Place(Pointer(take().value, detail), take())
                self.streams.append(self.targets[index])
            elif kind != "block":
                self.targets[index] = _Place(Pointer(take().value, torch.float64) + worker * take(), take())

    @contextmanager
    def column(self, channel: Int, mask: Condition | None, image: Any = None) -> Iterator[Callable[..., Any]]:
        """For one vector of channels in some rows of one image, over which coefficients and sums stay in registers.

        It gives a function of a row and the kernel's result there, which returns the value for the kernel, if any.
        """
        steps, ends = self.form

        def fetch(index: int, row: Any) -> Vector:
            (values, pitch), is_scalar = self.sources[index], steps[index][2][2]
            return values[row * pitch] if is_scalar else values.load(row * pitch + channel, mask)

        steady = {
            index: fetch(index, image if detail[0] == IMAGE else 0)
            for index, (op, _, detail) in enumerate(steps)
            if op == "load" and detail[0] != ROW
        }
        totals = {
            index: [Variable(splat(0))] if kind == "sum" else [Variable(splat(0).wide()) for _ in range(2)]
            for index, (kind, _, _) in enumerate(ends)
            if kind in ("sum", "moments")
        }

        def evaluate(row: Int, result: Vector) -> Vector | None:
            values: list[Vector] = []
            for index, (op, operands, detail) in enumerate(steps):
                if op == "load":
                    values.append(steady[index] if index in steady else fetch(index, row))
                elif op == "constant":
                    values.append(self.sources[index])
                else:
                    values.append(result if op == "result" else _compute(op, detail, [values[k] for k in operands]))
            for index, (kind, term, _) in enumerate(ends):
                if kind == "store":
                    out, pitch = self.targets[index]
                    out.store(row * pitch + channel, values[term], mask)
                elif kind == "sum":
                    totals[index][0].add(values[term])
                elif kind == "moments":
                    # In float64 the squares lose nothing to a large mean.
                    wide = values[term].wide()
                    totals[index][0].add(wide)
                    totals[index][1].add(wide * wide)
            return next((only(mask, values[term]) for kind, term, _ in ends if kind == "block"), None)

        yield evaluate
        for index, own in totals.items():
            (kind, _, is_by_image), (out, pitch) = ends[index], self.targets[index]
            for line, total in enumerate(own):
                added = only(mask, total.get())
                out.accumulate(
                    (image if is_by_image else line) * pitch + channel, added.wide() if kind == "sum" else added
                )


@Routine
def _formula(parameters: Words, worker: Count, block: Block, *, form: Form) -> None:
    """Walks down a few rows for each vector of channels.

    The CPU's own prefetcher can't follow that order, so each row prefetches one further down.
    """
    formula, has_result = Evaluation(form, parameters, worker), any(op == "result" for op, _, _ in form.steps)

    def walk(first_row: Int, rows: Int, image: Any, scratch: Pointer, offset: Int, mask: Condition | None) -> None:
        channel = block.first_channel + offset
        with formula.column(channel, mask, image) as evaluate:
            for i in loop(rows):
                row, cell = first_row + i * block.row_step, scratch + (i * block.pitch + offset)
                for memory, pitch in formula.streams:
                    memory.prefetch((row + 2 * formula.rows_at_once * block.row_step) * pitch + channel, nearest=True)
                if (value := evaluate(row, cell.load() if has_result else None)) is not None:
                    cell.store(0, value)

    lines = block.lines
    if form.is_copy:
        # Rows of a few channels that lie against each other on both sides are one run.
        ((memory, pitch),) = formula.streams
        is_run = (pitch == block.channels) & (block.pitch == block.channels) & (block.row_step == 1)
        for line in loop(choose(is_run, lines, 0)):
            source = memory + (block.first_row + line * block.line_step) * pitch
            target = block.values + line * block.line_pitch
            each_vector(block.rows * pitch, lambda i, mask: target.store(i, source.load(i, mask)))
        lines = choose(is_run, 0, lines)
    for line in loop(lines):
        done = Variable(0)
        with repeating(lambda: done.get() < block.rows):
            first_row = block.first_row + line * block.line_step + done.get() * block.row_step
            rows, image = least(formula.rows_at_once, block.rows - done.get()), None
            if form.by_image:
                image = first_row // formula.pixels
                rows = least(rows, (image + 1) * formula.pixels - first_row)
            scratch = block.values + (line * block.line_pitch + done.get() * block.pitch)
            each_vector(block.channels, partial(walk, first_row, rows, image, scratch))
            done.add(rows)


def _compute(op: str, detail: Any, operands: list[Vector]) -> Vector:
    if op in ARITHMETIC:
        return ARITHMETIC[op](*operands)
    name, *settings = detail
    return (ACTIVATIONS[name].value if op == "apply" else ACTIVATIONS[name].gradient)(*operands, *settings)
