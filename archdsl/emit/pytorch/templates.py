"""Lays the constructors of all uses of a class over one another. Each use is a row, and so is each turn of a loop."""

from collections.abc import Hashable, Iterator, Mapping
from typing import Any, NamedTuple

from ...ir import Layer
from ...ops import OPS
from ...ops.code import REQUIRED, Call, Setting
from ...support.folding import aligned, runs
from .members import Member
from .structure import LONG_LOOP, Instance, Structure, place_of

SHORTEST_LOOP = 3
MAKERS = {"activation": "act", "norm": "norm", "pool": "pool"}

Row = Any  # in a loop, the outer row and the turn
Calls = Mapping[Row, Call]


class Value(NamedTuple):
    name: str
    column: Mapping[Row, Any]
    default: Any = REQUIRED
    is_width: bool = False


class Made(NamedTuple):
    """A module that is of another kind in each row, so that the caller must say how to make it."""

    name: str
    calls: Calls


class Built(NamedTuple):
    """A call with the same head in every row. `example` is one of them."""

    example: Call
    parts: "list[Template]"
    shapes: dict[Row, str | None]  # of its output, if that differs from its input's


class Optional(NamedTuple):
    column: dict[Row, bool]
    parts: "list[Template]"


class Loop(NamedTuple):
    counts: dict[Row, int]
    parts: "list[Template]"


Template = Value | Made | Built | Optional | Loop


class Templates:
    def __init__(self, structure: Structure) -> None:
        self.steps, self.shapes = structure.steps, structure.network.shapes

    def of_call(self, calls: Calls) -> Made | Built:
        first = next(iter(calls.values()))
        if any(call.head != first.head for call in calls.values()):
            return self._made(calls)
        steps = {row: [part for part in call.parts if part in self.steps] for row, call in calls.items()}
        holds_steps = not isinstance(first, Member) and any(steps.values())
        own = {row: call.parts[len(steps[row]) if holds_steps else 0 :] for row, call in calls.items()}
        parts = self.of_steps(steps) if holds_steps else []
        names = {
            row: [getattr(part, "name", "") if isinstance(part, Setting) else "" for part in own[row]] for row in own
        }
        for indices in aligned(names):
            column: dict[Row, Any] = {row: own[row][index] for row, index in indices.items()}
            part = next(iter(column.values()))
            if len(column) < len(calls) and (isinstance(part, Call) or part.default is REQUIRED):
                return self._made(calls)
            if isinstance(part, Call):
                parts.append(self.of_call(column))
            else:
                values = {row: column[row].value if row in column else part.default for row in calls}
                parts.append(Value(part.name, values, part.default, any(each.is_width for each in column.values())))
        return Built(first, parts, {row: self._new_shape(call) for row, call in calls.items()})

    def _new_shape(self, call: Call) -> str | None:
        if not (step := self.steps.get(call)):
            return None
        before, shape = self.shapes[step.inputs[0]], self.shapes[step.output]
        return None if shape.dims == before.dims else f"{shape} values" if shape.rank == 1 else str(shape)

    def _made(self, calls: Calls) -> Made:
        steps = [self.steps[call] for call in calls.values() if call in self.steps]
        families = (OPS[step.op].family for step in steps if isinstance(step, Layer))
        return Made(next((MAKERS[family] for family in families if family in MAKERS), "layer"), calls)

    def of_steps(self, rows: Mapping[Row, list[Call]]) -> list[Template]:
        """For the modules of a container, or the members of a class."""
        places = {row: list(map(self._place, calls)) for row, calls in rows.items()}
        bodies = {
            keys[run.start]: keys[run.start : run.start + run.period]
            for keys in places.values()
            for run in runs(keys)
            if run.times > 1
        }
        cut = {row: list(runs(keys, bodies)) for row, keys in places.items()}
        shared = {row: [tuple(places[row][start : start + period]) for start, period, _ in cut[row]] for row in rows}
        parts: list[Template] = []
        for indices in aligned(shared):
            turns = {}
            for row, index in indices.items():
                start, period, times = cut[row][index]
                turns[row] = [rows[row][at : at + period] for at in range(start, start + period * times, period)]
            if self._is_loop(turns):
                counts = {row: len(turns.get(row, ())) for row in rows}
                parts.append(
                    Loop(
                        counts, list(self._body({(row, n): turn for row in turns for n, turn in enumerate(turns[row])}))
                    )
                )
                continue
            unrolled = list(self._body({row: [call for turn in turns[row] for call in turn] for row in turns}))
            column = {row: row in turns for row in rows}
            if len(turns) == len(rows):
                parts += unrolled
            elif parts and isinstance(parts[-1], Optional) and parts[-1].column == column:
                parts[-1].parts.extend(unrolled)
            else:
                parts.append(Optional(column, unrolled))
        return parts

    def _body(self, rows: Mapping[Any, list[Call]]) -> Iterator[Template]:
        for calls in zip(*rows.values(), strict=True):
            yield self.of_call(dict(zip(rows, calls, strict=True)))

    def _place(self, call: Call) -> Hashable:
        return call.place if isinstance(call, Member) else place_of(self.steps[call])

    def _is_loop(self, turns: Mapping[Row, list[list[Call]]]) -> bool:
        """It must be if the number of turns varies. Otherwise a few plain layers read better written out."""
        first = next(iter(turns.values()))
        if any(len(own) != len(first) for own in turns.values()):
            return True
        if len(first) < SHORTEST_LOOP:
            return False
        modules: list[Any] = [[call.parts[-1] if isinstance(call, Member) else call for call in turn] for turn in first]
        if any([call.head for call in turn] != [call.head for call in modules[0]] for turn in modules):
            return False
        is_block = len(modules[0]) == 1 and isinstance(modules[0][0], Instance)
        is_same = all([call.key() for call in turn] == [call.key() for call in modules[0]] for turn in modules)
        return is_block or is_same or len(first) >= LONG_LOOP
