"""Decides where each expression is computed.

Every kernel's epilogue stays open. What must be stored or summed later joins the epilogue that wrote its last operand,
if it can, and so needs no pass of its own. At the end, each store that nothing reads is dropped.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import count

import torch

from ...kernels.cpu import depthwise_block
from ...kernels.cpu.depthwise_block import Link
from ...kernels.cpu.formulas import RESULT, Output, Term, View
from ...kernels.cpu.ports import Formula, Maps, reading, run_pass
from ...kernels.cpu.program import Buffer, Extent, Program
from ...kernels.cpu.registry import Operands, Problem
from .expressions import Expression, Position, Stored, unstored

START: Position = (0,)
# Takes the program, the sources, the sink (empty if nothing is wanted of it), and the buffers that later stages read.
Emit = Callable[[Program, list[Maps], Maps, set[Buffer]], None]


@dataclass(eq=False)
class Stage:
    position: Position
    emit: Emit
    sources: list[Maps] = field(default_factory=list)
    reads: Sequence[Buffer] = ()  # without a formula, as weights are
    writes: Sequence[Buffer] = ()
    epilogues: list["Epilogue"] = field(default_factory=list)
    is_constant: bool = False
    problem: Problem | None = None  # of a forward convolution, which may join its neighbours


@dataclass(eq=False)
class Epilogue:
    stage: Stage
    extent: Extent
    outputs: list[Output] = field(default_factory=list)
    terms: dict[Expression, Term] = field(default_factory=dict)


def _pass(program: Program, sources: list[Maps], sink: Maps, needed: set[Buffer]) -> None:
    run_pass(program.phase, None, sink)


def _loads(formula: Formula) -> set[View]:
    views, seen, pending = set(), set(), [output.term for output in formula.outputs]
    while pending:
        if (term := pending.pop()) not in seen:
            seen.add(term)
            pending += term.operands
            if term.op == "load":
                views.add(term.detail)
    return views


def _is_constant(x: Expression) -> bool:
    """Only a snapshot has constant buffers, and a setup phase to compute more of them in."""
    reads = unstored(x)[1]
    return bool(reads) and all(
        each.stored.view.buffer.is_constant if each.stored else _is_constant(each) for each in reads
    )


def buffer_for(extent: Extent, dtype: torch.dtype, is_constant: bool = False) -> Buffer:
    """Only whole maps are worth rounding."""
    return Buffer(
        extent, dtype if extent.pixels > 1 and extent.channels > 1 else torch.float32, is_constant=is_constant
    )


class Schedule:
    def __init__(self) -> None:
        self.stages: list[Stage] = []
        self.backward_start: Position | None = None
        self.algorithms = Counter[str]()  # how many passes of convolutions each has run
        self._clock = count(1)

    def begin_backward(self) -> None:
        self.backward_start = (next(self._clock),)

    def leaf(self, view: View, extent: Extent, after: Position | None = None) -> Expression:
        """What lies in memory from the start, or once the stage at `after` has ended."""
        position = START if after is None else (*after, 0)
        return Expression("leaf", extent, view.buffer.dtype, stored=Stored(view, position))

    def kernel(
        self,
        emit: Emit,
        sources: Sequence[Sequence[Expression]],
        results: Iterable[tuple[Extent, torch.dtype]] = (),
        reads: Sequence[Buffer] = (),
        writes: Sequence[Buffer] = (),
        problem: Problem | None = None,
    ) -> tuple[list[Expression], list[Expression]]:
        """Add a kernel. Returns the pieces of its result, and what it `writes` without a formula."""
        prologues = [[reading(x.extent, self._term(x, x.extent, {})) for x in pieces] for pieces in sources]
        stage = Stage((next(self._clock),), emit, prologues, reads, writes, problem=problem)
        self.stages.append(stage)
        pieces = []
        for extent, dtype in results:
            epilogue, buffer = Epilogue(stage, extent), buffer_for(extent, dtype)
            pieces.append(Expression("leaf", extent, dtype, stored=Stored(View(buffer), stage.position, epilogue)))
            epilogue.terms[pieces[-1]] = RESULT
            epilogue.outputs.append(Output("store", RESULT, View(buffer)))
            stage.epilogues.append(epilogue)
        return pieces, [self.leaf(View(buffer), buffer.extent, stage.position) for buffer in writes]

    def store(self, x: Expression) -> Stored:
        if not x.stored:
            view = View(buffer_for(x.extent, x.dtype, _is_constant(x)))
            epilogue = self.output("store", x, view)
            x.stored = Stored(view, epilogue.stage.position, epilogue)
        return x.stored

    def store_if_free(self, x: Expression) -> None:
        if not x.stored and self._open_epilogue(x, is_constant=False)[0]:
            self.store(x)

    def output(self, kind: str, x: Expression, view: View, is_last: bool = False) -> Epilogue:
        """Store or sum `x` into a view. With `is_last`, it happens after all that has been scheduled so far."""
        epilogue, ready = self._open_epilogue(x, view.buffer.is_constant)
        if is_last or not epilogue:
            # A small pass comes as early as it can, so that the epilogue of a later kernel may use it.
            is_early = x.extent.pixels == 1 and not is_last
            position = (
                (*max(ready, self.backward_start or START), next(self._clock)) if is_early else (next(self._clock),)
            )
            stage = Stage(position, _pass, is_constant=view.buffer.is_constant)
            stage.epilogues.append(epilogue := Epilogue(stage, x.extent))
            self.stages.append(stage)
        epilogue.outputs.append(Output(kind, self._term(x, x.extent, epilogue.terms), view))
        return epilogue

    def _open_epilogue(self, x: Expression, is_constant: bool) -> tuple[Epilogue | None, Position]:
        """The epilogue that `x` can join, and the position from which on all its operands exist."""
        reads = [self.store(each) for each in unstored(x)[1]]
        ready = max((each.position for each in reads), default=START)
        last = {each.epilogue for each in reads if each.position == ready}
        epilogue = last.pop() if len(last) == 1 else None
        fits = epilogue and epilogue.extent == x.extent and epilogue.stage.is_constant == is_constant
        return epilogue if fits and ready >= (self.backward_start or START) else None, ready

    def _term(self, x: Expression, extent: Extent, known: dict[Expression, Term]) -> Term:
        if x not in known:
            if x.op == "constant" and not x.stored:
                known[x] = Term("constant", (), x.detail)
            elif x.stored or x.extent != extent:
                view = self.store(x).view
                known[x] = Term("load", (), view._replace(is_scalar=x.channels < extent.channels))
            else:
                operands = tuple(self._term(operand, extent, known) for operand in x.operands)
                known[x] = operands[0] if x.op == "same" else Term(x.op, operands, x.detail)
        return known[x]

    def program(self) -> Program:
        needed: set[Buffer] = set()
        all_readers = Counter[Buffer]()

        def is_needed(buffer: Buffer) -> bool:
            return buffer in needed or buffer.tensor is not None

        live: list[tuple[Stage, Maps]] = []
        for stage in sorted(self.stages, key=lambda stage: stage.position, reverse=True):
            sink = [
                Formula(epilogue.extent, [out for out in epilogue.outputs if out.view and is_needed(out.view.buffer)])
                for epilogue in stage.epilogues
            ]
            sink = sink if any(formula.outputs for formula in sink) else []
            if sink or any(map(is_needed, stage.writes)):
                loads = [_loads(formula) for maps in (sink, *stage.sources) for formula in maps]
                readers = Counter([*stage.reads, *(view.buffer for views in loads for view in views)])
                all_readers.update(readers)
                needed.update(readers, filter(is_needed, stage.writes))
                for formula, views in zip(sink, loads, strict=False):
                    _allow_overwriting(formula, [view.buffer for view in views if readers[view.buffer] == 1])
                live.append((stage, sink))
        program = Program()
        for stage, sink in _with_depthwise_blocks(live[::-1], all_readers, self.algorithms):
            is_backward = self.backward_start and stage.position > self.backward_start
            program.phase = program.setup if stage.is_constant else program.backward if is_backward else program.forward
            program.phase.next_stage()
            program.setup.next_stage()
            stage.emit(program, stage.sources, sink, needed)
        return program


def _with_depthwise_blocks(
    live: list[tuple[Stage, Maps]], readers: Counter[Buffer], tally: Counter[str]
) -> list[tuple[Stage, Maps]]:
    """A depthwise convolution takes in the 1x1 convolutions beside it, where nothing else reads the maps between."""
    running = [(stage, sink) for stage, sink in live if not stage.is_constant]
    links = {
        index: Link(stage.problem, Operands(stage.sources[0], stage.reads[0], sink))
        for index, (stage, sink) in enumerate(running)
        if stage.problem
    }

    def are_joined(index: int) -> bool:
        """With the stage after it."""
        between = index in links and index + 1 in links and depthwise_block.passed_on(links[index], links[index + 1])
        return bool(between and between.tensor is None and readers[between] == 1)

    kept: dict[int, tuple[Stage, Maps]] = dict(enumerate(running))
    for index in [index for index, link in links.items() if link.problem.is_depthwise]:
        expands, projects = are_joined(index - 1), are_joined(index)
        if expands or projects:
            first, last = index - expands, index + projects
            block = links.pop(first) if expands else None, links.pop(index), links.pop(last) if projects else None
            for output in running[last][1][0].outputs:
                if output.view:  # the block's input is still being read while its result is written
                    output.view.buffer.may_replace = []
            tally["in a depthwise block"] += 1 + last - first
            for joined in range(first, last):
                del kept[joined]
            kept[last] = Stage(running[last][0].position, partial(_depthwise_block, block)), []
    return [*((stage, sink) for stage, sink in live if stage.is_constant), *kept.values()]


def _depthwise_block(links: tuple[Link | None, Link, Link | None], program: Program, *_: object) -> None:
    depthwise_block.launch(program, *links)


def _allow_overwriting(formula: Formula, read_only_here: list[Buffer]) -> None:
    for kind, _, view in formula.outputs:
        if kind == "store" and view and view.buffer.extent == formula.extent:
            view.buffer.may_replace = [buffer for buffer in read_only_here if buffer.extent == formula.extent]
