"""Nested ops to the steps of a spec: their labels, their references, and which modules are blocks."""

import re
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from inspect import Parameter
from itertools import count
from typing import Any

from ...diagnostics import ArchError
from ...elaborate.labels import check_label
from ...ir import MAIN, Shape
from ...ir.shape import SPATIAL
from ...ops import OPS
from .branching import Node, with_branches
from .flow import Flow, Formula, Item, as_maps, shape_after
from .nesting import HOLDERS, NO_TENSOR, Scope
from .running import Rehearsal

# A gap this small in a Sequential's numbers is filled with identities; a larger one gets numbers as labels.
LARGEST_GAP = 3


class Name(str):
    """An argument that is written as it stands, such as `classes`."""


class Local(Name):
    """One that means what it does only where it stands, such as `channels`, so it can't be passed to a block."""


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
    keeps_label: bool = False  # even where its position would give it the same name

    @property
    def takes_position(self) -> bool:
        return not self.head.startswith(("@", "reuse "))


def quoted(label: str) -> str:
    is_bare = re.fullmatch(r"[^\W\d]\w*", label)
    return label if is_bare else "'" + re.sub(r"[\\']", r"\\\g<0>", label).replace("{", "{{").replace("}", "}}") + "'"


class Lines:
    def __init__(self, flow: Flow, rehearsal: Rehearsal) -> None:
        self.flow, self.rehearsal, self.reads = flow, rehearsal, flow.reads()
        self.shapes = {tensor: as_maps(flow.dims[tensor]) for tensor in flow.inputs.values()}  # as the spec has them
        self.needs_dims = {x for item in flow.items if item.op not in ("reshape", "flatten") for x in item.inputs}
        self.tables: dict[str, Name] = {}  # the names of packed values
        self.sides: list[str] = []  # the keys of the side outputs, in the model's order

    def of_network(self, root: Scope) -> list[Line]:
        names = self.flow.inputs if len(self.flow.inputs) > 1 else {"in": 0}
        block, (main, *sides) = _Block(self, {tensor: name for name, tensor in names.items()}, 0), self.flow.outputs
        lines = block.steps(root.path, with_branches(root, self.flow, self.reads), [], sides)
        for number, side in enumerate(sides, 1):
            maker = block.makers.get(side, ([], Line("")))[1]
            if not maker.prefix:
                maker = Line("identity", label=self._output_label(number, block), prefix=self.side(number))
                lines += [*block.move_to(side), maker]
            self.sides.append(str(maker.label))
        return block.finished(lines, main)

    def _output_label(self, number: int, block: "_Block") -> str:
        """The key or field under which the model returns it, if that is free."""
        name = re.findall(r"\w+", [*self.rehearsal.outputs[number:], MAIN][0])[-1]
        with suppress(ArchError):
            check_label(name)
            if not name[0].isdigit() and name not in (MAIN, *block.first_names()):
                return name
        return f"output{number}"

    def side(self, number: int) -> str:
        return "output " if number < self.rehearsal.outputs_in_eval else "output(when = 'train') "


class _Block:
    """The steps of one block or network, within which labels can be referred to."""

    def __init__(self, shared: Lines, inputs: dict[int, str], current: int) -> None:
        self.shared, self.flow, self.shapes = shared, shared.flow, shared.shapes
        self.inputs, self.current = inputs, current
        self.makers: dict[int, tuple[list[Line], Line]] = {}
        self.references: list[tuple[int, Callable[[str], None]]] = []  # each is told its tensor's label in the end
        self.groups: list[list[Line]] = []
        self.firsts: dict[str | None, tuple[Line, int]] = {}  # each module's first use, and its output
        self.unnamed: list[Line] = []  # constants, which need some label

    def first_names(self) -> set[str]:
        return {line.label.partition(".")[0] for group in self.groups for line in group if line.label}

    def finished(self, lines: list[Line], output: int) -> list[Line]:
        lines += self.move_to(output)
        taken = self.first_names()
        for line in self.unnamed:
            stem = "constant" if line.head == "constant" else "index"
            taken.add(label := next(f"{stem}{n}" for n in count(1) if f"{stem}{n}" not in taken))
            line.label = label
        self._resolve_references()
        for group in self.groups:
            _number(group)
        return lines

    def move_to(self, tensor: int) -> list[Line]:
        if tensor == self.current:
            return []
        line, self.current = Line("@"), tensor
        self.references.append((tensor, lambda label: setattr(line, "head", label)))
        return [line]

    def steps(self, path: str, nodes: list[Node], lines: list[Line], sides: list[int]) -> list[Line]:
        """Append to `lines`, which holds the steps of the module at `path`, or a branch among them."""
        self.groups.append(lines)
        for node in nodes:
            entry = node.entry
            if (start := self._start(node)) is not None:
                lines += self.move_to(start)
            start = self.current
            if self._is_idle(node):
                self.current = node.outputs[0]
                self.shapes[self.current], self.makers[self.current] = self.shapes[start], self.makers[start]
                continue
            if node.name and entry.path in self.firsts:
                line, (first, output) = Line(f"reuse {quoted(node.name)}"), self.firsts[entry.path]
                first.keeps_label, self.current = True, node.outputs[0]
                lines += self._as_maps(entry, start) if isinstance(entry, Item) else []
                self.shapes[self.current] = Shape(self.flow.dims[self.current], self.shapes[output].roles)
                if len(self.shapes[output].roles) != len(self.flow.dims[self.current]):
                    self.shapes[self.current] = shape_after(entry.op, [self.shapes[start]], entry.arguments)  # type: ignore[union-attr]
            else:
                line = self._op(node, entry, path, lines) if isinstance(entry, Item) else self._module(node, entry)
                line.label, line.has_state = node.name, node.has_state()
                line.keeps_label = isinstance(entry, Item) and not OPS[entry.op].is_module
                if node.name:
                    self.firsts[entry.path] = line, self.current
            lines.append(line)
            if isinstance(entry, Item) and not entry.inputs and entry.output != NO_TENSOR:
                self._restore_batch_axis(entry, lines)
            if node.outputs != [self.current]:
                continue
            self.makers[self.current] = lines, lines[-1]
            is_named = (
                line is lines[-1] and line.label and re.fullmatch(r"[^\W\d]\w*", line.label) and line.label != MAIN
            )
            if self.current in sides and self.shared.reads[self.current] == 1 and is_named and node.is_movable:
                line.prefix, self.current = self.shared.side(sides.index(self.current) + 1), start
        return lines

    def _is_idle(self, node: Node) -> bool:
        """Whether it only drops the batch axis of a `param`, which has done that already."""
        item = node.entry
        is_reshape = isinstance(item, Item) and item.op == "reshape" and self.shared.reads[item.output] == 1
        if not (is_reshape and self.current in self.makers):
            return False
        return self.shapes[self.current].dims == self.flow.dims[node.outputs[0]]

    def _start(self, node: Node) -> int | None:
        """The tensor that should be current before `node`, if that matters."""
        if not node.branches:
            inputs = node.entry.inputs if isinstance(node.entry, Item) else list(node.inputs)
            return inputs[0] if len(inputs) == 1 else None
        pairs = zip(node.entry.inputs, node.branches, strict=True)  # type: ignore[union-attr]
        starts = Counter(self._start(branch[0]) if branch else x for x, branch in pairs)
        del starts[None]
        return self.current if self.current in starts else next((x for x, _ in starts.most_common(1)), None)

    def _module(self, node: Node, scope: Scope) -> Line:
        nodes = with_branches(scope, self.flow, self.shared.reads)
        if not node.name or scope.kind in HOLDERS or len(node.inputs) > 1 or len(node.outputs) != 1:
            body = self.steps(scope.path, nodes, [], [])
            return Line("", body=body)
        block = _Block(self.shared, {self.current: "in"}, self.current)
        self.current = node.outputs[0]
        return Line(scope.kind, body=block.finished(block.steps(scope.path, nodes, [], []), self.current))

    def _as_maps(self, item: Item, tensor: int, *others: int) -> list[Line]:
        """A step that makes `tensor` count as maps, if `item` needs that."""
        with suppress(ArchError):
            shape = shape_after(item.op, [self.shapes[x] for x in (tensor, *others)], item.arguments)
            if shape.dims == self.flow.dims[item.output]:
                return []
        return [Line("as_maps")]

    def _op(self, node: Node, item: Item, path: str, lines: list[Line]) -> Line:
        line, start = Line(item.op), self.current
        for x, nodes in zip(item.inputs, node.branches, strict=False):
            self.current = start
            branch = self.steps(path, nodes, [], [])
            branch += self.move_to(x) or ([] if branch else [Line("identity")])
            line.branches.append(branch)
        shapes = [self.shapes[x] for x in item.inputs or [start]]
        if item.inputs and (fix := self._as_maps(item, *item.inputs)):
            (line.branches[0] if line.branches else lines).extend(fix)
            shapes[0] = as_maps(shapes[0].dims)
        given, signature = _simplified(item, shapes[0]), OPS[item.op].signature()
        line.arguments = [
            self._argument(item, key, given[key], signature[key].default) for key in signature if key in given
        ]
        if not (OPS[item.op].is_module or item.path):
            self.unnamed.append(line)
        if item.output != NO_TENSOR:
            self.current, self.shapes[item.output] = item.output, shape_after(item.op, shapes, item.arguments)
        return line

    def _restore_batch_axis(self, item: Item, lines: list[Line]) -> None:
        """`param` may take a leading axis of 1 for the batch. Then it is put back, unless a reshape follows anyway."""
        dims = self.flow.dims[item.output]
        if self.shapes[item.output].dims != dims and item.output in self.shared.needs_dims:
            lines.append(Line("reshape", [Argument("dims", dims)]))
            self.shapes[item.output] = shape_after("reshape", [self.shapes[item.output]], {"dims": dims})

    def _argument(self, item: Item, name: str, value: Any, default: Any) -> Argument:
        argument = Argument(name, value, default)
        if name in ("values", "indices") and isinstance(value, str):
            argument.value = self.shared.tables.setdefault(value, Name(f"table{len(self.shared.tables) + 1}"))
        elif isinstance(value, Formula) and value.tensor is None:
            argument.value = Name(value.text)
        elif isinstance(value, Formula) and value.tensor == item.inputs[0]:
            argument.value = _local(value, "shape")
        elif isinstance(value, Formula) and value.tensor is not None:

            def fill(label: str) -> None:
                argument.value = _local(value, f"shape_of({label})")

            self.references.append((value.tensor, fill))
        return argument

    def _resolve_references(self) -> None:
        labels = Counter(line.label for group in self.groups for line in group)
        taken = self.first_names()
        fresh = (label for label in (f"skip{number}" for number in count(1)) if label not in taken)
        names = dict(self.inputs)
        for tensor, fill in self.references:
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
            fill(f"@{quoted(names[tensor])}")


def _local(formula: Formula, shape: str) -> Local | list[Argument]:
    """A list comes in parts, so that blocks which differ in its plain numbers can take those as parameters."""
    if not formula.text.startswith("[") or " for " in formula.text:
        return Local(formula.text.replace("{}", shape))
    parts = formula.text[1:-1].split(", ")
    return [Argument("length", Local(part.replace("{}", shape)) if "{}" in part else Name(part)) for part in parts]


def _simplified(item: Item, x: Shape) -> dict[str, Any]:
    """The item's arguments, without what its input's shape says anyway."""
    given = dict(item.arguments)
    if item.op in ("conv", "conv_transpose") and given["groups"] == x.channels != 1:
        given |= {key: Local("channels") for key in ("groups", "out_channels") if given[key] == x.channels}
    if item.op in ("pad", "roll"):
        usual: Any = tuple(axis for axis, role in enumerate(x.roles) if role == SPATIAL)
    else:
        usual = x.channel_axis if item.op not in ("layernorm", "stack") and "keepdim" not in given else None
    if given.get("axis") == usual:
        given.pop("axis", None)
    return given


def _number(lines: list[Line]) -> None:
    """Let steps that are called by a number take it from their position, where they can."""
    numbers = {line.label for line in lines if line.label and line.label.isdigit()}

    def numbered() -> Iterator[Line]:
        position = 0
        for line in lines:
            if (
                line.has_state
                and not line.keeps_label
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
