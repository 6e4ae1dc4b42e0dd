"""Nested ops to the steps of a spec: their labels, their references, and which modules are blocks."""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from inspect import Parameter
from itertools import count
from typing import Any, NamedTuple

from ...diagnostics import error
from ...ops import OPS, MergeOp
from .flow import Flow, Item, Stored
from .nesting import HOLDERS, Scope, name_in, stored_of

# A gap this small in a Sequential's numbers is filled with identities; a larger one gets numbers as labels.
LARGEST_GAP = 3


class Name(str):
    """An argument that is written as a name, such as `channels`."""


@dataclass(eq=False)
class Argument:
    name: str
    value: Any
    default: Any = Parameter.empty


@dataclass(eq=False)
class Line:
    head: str  # an op, a block's class, `@label` or `reuse label`; empty for braces
    arguments: list[Argument] = field(default_factory=list)
    label: str | None = None
    branches: "list[list[Line]]" = field(default_factory=list)
    body: "list[Line] | None" = None  # of braces, or of the block that this calls
    prefix: str = ""
    has_state: bool = False

    @property
    def takes_position(self) -> bool:
        return not self.head.startswith(("@", "reuse "))


class Ends(NamedTuple):
    inputs: list[int]
    outputs: list[int]


def quoted(label: str) -> str:
    is_bare = re.fullmatch(r"[^\W\d]\w*", label)
    return label if is_bare else "'" + re.sub(r"[\\']", r"\\\g<0>", label).replace("{", "{{").replace("}", "}}") + "'"


class Lines:
    def __init__(self, flow: Flow) -> None:
        self.flow = flow
        self.reads = Counter([*flow.outputs, *(x for item in flow.items for x in item.inputs if isinstance(x, int))])
        scores = next((item for item in reversed(flow.items) if item.path and item.output <= flow.outputs[0]), None)
        result = flow.shapes[flow.outputs[0]]
        is_classifier = (
            scores and scores.op in ("conv", "linear") and result.dims == (flow.shapes[scores.output].values,)
        )
        self.classifier = scores if is_classifier else None

    def ends(self, scope: Scope) -> Ends:
        items = list(scope.items())
        made = [item.output for item in items]
        reads = Counter(x for item in items for x in item.inputs if isinstance(x, int))
        return Ends([x for x in reads if x not in made], [x for x in made if self.reads[x] > reads[x]])

    def of_network(self, root: Scope) -> list[Line]:
        names = self.flow.inputs if len(self.flow.inputs) > 1 else {"in": 0}
        return _Block(self, {tensor: name for name, tensor in names.items()}, 0).lines(root, self.flow.outputs)


class _Block:
    """The steps of one block or network, within which labels can be referred to."""

    def __init__(self, shared: Lines, inputs: dict[int, str], current: int) -> None:
        self.shared, self.flow, self.inputs, self.current = shared, shared.flow, inputs, current
        self.makers: dict[int, tuple[list[Line], Line]] = {}
        self.references: list[tuple[Line, int]] = []
        self.groups: list[list[Line]] = []

    def lines(self, scope: Scope, outputs: list[int]) -> list[Line]:
        lines = self._steps(scope, outputs[1:])
        for number, side in enumerate(outputs[1:], 1):
            if not self.makers.get(side, ([], Line("")))[1].prefix:
                lines += [*self._move_to(side), Line("identity", label=f"output{number}", prefix=self._side(side))]
                self.flow.side_keys.append(f"output{number}")
            else:
                self.flow.side_keys.append(str(self.makers[side][1].label))
        lines += self._move_to(outputs[0])
        self._resolve_references()
        for group in self.groups:
            _number(group)
        return lines

    def _side(self, tensor: int) -> str:
        return "output " if self.flow.outputs.index(tensor) < self.flow.outputs_in_eval else "output(when = 'train') "

    def _refer(self, tensor: int) -> Line:
        self.references.append((line := Line("@"), tensor))
        return line

    def _move_to(self, tensor: int) -> list[Line]:
        lines, self.current = [] if tensor == self.current else [self._refer(tensor)], tensor
        return lines

    def _steps(self, scope: Scope, sides: list[int]) -> list[Line]:
        lines: list[Line] = []
        self.groups.append(lines)
        seen: set[str] = set()
        for entry in scope.entries:
            name = name_in(scope.path, entry)
            inputs, outputs = (
                self.shared.ends(entry)
                if isinstance(entry, Scope)
                else Ends([x for x in entry.inputs if isinstance(x, int)], [entry.output])
            )
            is_merge = isinstance(entry, Item) and issubclass(OPS[entry.op], MergeOp)
            is_closed = len(inputs) == len(outputs) == 1
            lines += self._move_to(inputs[0]) if is_closed and not is_merge else []
            start = self.current
            if name in seen:
                if not is_closed:
                    raise error(
                        "import", f"can't express {entry.path}: it runs twice, and not on one tensor in and out"
                    )
                line = Line(f"reuse {quoted(name)}")
                next(earlier for earlier in lines if earlier.label == name).has_state = False  # it must keep its label
            elif isinstance(entry, Item):
                line = self._op(entry, scope)
            elif is_closed and name and entry.kind not in HOLDERS:
                line = Line(entry.kind, body=_Block(self.shared, {inputs[0]: "in"}, inputs[0]).lines(entry, outputs))
            else:
                line = Line("", body=self._steps(entry, []))
                outputs = []
            if name and name not in seen:
                line.label, line.has_state = name, True
                seen.add(name)
            lines.append(line)
            if outputs:
                self.current, self.makers[outputs[0]] = outputs[0], (lines, line)
                if (
                    outputs[0] in sides
                    and self.shared.reads[outputs[0]] == 1
                    and line.label
                    and not line.label.isdigit()
                ):
                    line.prefix, self.current = self._side(outputs[0]), start
        return lines

    def _op(self, item: Item, scope: Scope) -> Line:
        given, source = dict(item.arguments), self.flow.shapes[next(x for x in item.inputs if isinstance(x, int))]
        if given.get("groups", 1) == source.channels != 1 and item.op != "channel_shuffle":
            given |= {key: Name("channels") for key in ("groups", "out_channels") if given[key] == source.channels}
        if item is self.shared.classifier:
            given[next(iter(given))] = Name("classes")
        signature = OPS[item.op].signature()
        line = Line(item.op, [Argument(key, given[key], signature[key].default) for key in signature if key in given])
        for x in item.inputs if issubclass(OPS[item.op], MergeOp) else ():
            line.branches.append(
                _parameter(x, scope.path, self.flow.shapes[self.current].rank)
                if isinstance(x, Stored)
                else [Line("identity") if x == self.current else self._refer(x)]
            )
        line.has_state = bool(stored_of(item))
        return line

    def _resolve_references(self) -> None:
        labels = Counter(line.label for group in self.groups for line in group)
        fresh = (label for label in (f"skip{number}" for number in count(1)) if label not in labels)
        names = dict(self.inputs)
        for reference, tensor in self.references:
            if tensor not in names:
                group, maker = self.makers[tensor]
                is_usable = (
                    maker.label
                    and labels[maker.label] == 1
                    and not maker.label.isdigit()
                    and maker.label not in names.values()
                )
                if not is_usable and (maker.label or maker.has_state or not maker.takes_position):
                    group.insert(group.index(maker) + 1, maker := Line("identity"))
                names[tensor] = maker.label = maker.label or next(fresh)
            reference.head = f"@{quoted(names[tensor])}"


def _parameter(stored: Stored, scope_path: str, rank: int) -> list[Line]:
    tensor = stored.tensor.detach().float()
    # How it was initialised isn't known, so start it with the mean and spread that it has now.
    mean, std = (float(f"{value:.2g}") for value in (tensor.mean(), tensor.std(correction=0)))
    start = (
        Argument("init", 0.0 if abs(mean) < std / 2 else mean, 0.0),
        Argument("std", std if std > 1e-4 * abs(mean) else 0.0, 0.0),
    )
    arguments = [Argument("shape", stored.shape), *start, Argument("learn", stored.learns, True)]
    lines = [Line("param", arguments, stored.key.removeprefix(f"{scope_path}."))]
    dims = stored.shape[1:] if len(stored.shape) == rank + 1 and stored.shape[0] == 1 else stored.shape
    return lines if dims == stored.view else [*lines, Line("reshape", [Argument("dims", stored.view)])]


def _number(lines: list[Line]) -> None:
    """Let steps that are called by a number take it from their position, where they can."""
    numbers = {line.label for line in lines if line.label and line.label.isdigit()}

    def numbered() -> Iterator[Line]:
        position = 0
        for line in lines:
            if (
                line.has_state
                and line.label in numbers
                and 0 <= (gap := int(str(line.label)) - position) <= LARGEST_GAP
            ):
                if not any(str(filler) in numbers for filler in range(position, position + gap)):
                    yield from (Line("identity") for _ in range(gap))
                    line.label, position = None, position + gap
            elif line.takes_position and not line.label and str(position) in numbers:
                line.label = f"step{position}"
            position += line.takes_position
            yield line

    lines[:] = list(numbered())
