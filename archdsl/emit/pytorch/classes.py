"""One class for all the uses of a block, unless they have too little in common."""

from collections.abc import Hashable, Iterable, Iterator
from graphlib import CycleError, TopologicalSorter
from typing import Any

from ...elaborate.labels import TAKEN_BY_TORCH
from ...ir import Group, Network
from ...ops.code import HELPERS, REQUIRED, RESERVED, Call, Setting, fresh_name, is_plain_name
from .class_count import CLASSES
from .constructor import Constructor
from .forward import INHERITED, Number, Section, merged, optional_lines, outline
from .parameters import ClassScope, Column, Scope
from .printing import INDENT, Text, literal
from .structure import Instance, Structure, place_of
from .templates import Optional, Template, Templates, Value

MOST_VARIANTS, MOST_OPTIONAL_LINES = 16, 12
# The default of an argument that is always written, and by its name.
BY_KEYWORD: Any = object()
TYPES = {bool: "bool", int: "int", float: "float", str: "str", tuple: "tuple", type(None): "None"}


def class_sources(network: Network) -> list[str]:
    structure = Structure(network)
    templates, taken = Templates(structure), {*RESERVED, *HELPERS, network.name, "classes", "module"}
    sources = []
    for uses in _by_block(structure.instances[:-1]):
        for variants, body in _compatible(uses):
            name = variants[0].name
            name = fresh_name(name if is_plain_name(name) and not name.startswith("_") else "Block", taken)
            scope = ClassScope(taken, len(variants), _known(variants, network))
            sources.append(_Class(name, variants, body, templates).source(scope))
    top = _Class(network.name, [structure.root], merged([structure.root.forward]), templates)
    count = [Text(f"classes: int = {structure.class_count.default}")] if structure.class_count else []
    return [*sources, top.text(top.constructor(Scope(taken)), count, _docstring(network))]


def _docstring(network: Network) -> str:
    def shape(tensor: int) -> str:
        return f"({', '.join(map(str, ('batch', *network.shapes[tensor].dims)))})"

    return f"Maps {' and '.join(map(shape, network.inputs.values()))} to {shape(network.body.output)}."


def _inner(calls: Iterable[Call | Setting]) -> Iterator[Instance]:
    for call in calls:
        if isinstance(call, Call):
            yield from [call] if isinstance(call, Instance) else _inner(call.parts)


def _by_block(instances: list[Instance]) -> list[list[Instance]]:
    """The uses of each block, or of each pair of braces, after those of the blocks that it calls."""
    inner = {instance: list(_inner(instance.members)) for instance in instances}
    keys: dict[Instance, Hashable] = {}
    heights: dict[Instance, int] = {}
    for instance in instances:
        step = instance.step
        first = step.steps[0].span.source.name if isinstance(step, Group) and step.steps else None
        keys[instance] = (instance.name, first) if getattr(step, "block", None) else place_of(step)
        heights[instance] = 1 + max(map(heights.__getitem__, inner[instance]), default=0)
    while True:
        groups: dict[Hashable, list[Instance]] = {}
        for instance in instances:
            groups.setdefault(keys[instance], []).append(instance)
        needs = {key: dict.fromkeys(keys[each] for use in uses for each in inner[use]) for key, uses in groups.items()}
        try:
            TopologicalSorter(needs).prepare()
        except CycleError as cycle:  # a block that calls itself is a class for each depth
            keys |= {use: (key, heights[use]) for key in cycle.args[1] for use in groups[key]}
            continue
        return [groups[key] for key in _callees_first(needs, needs, set())]


def _callees_first(keys: Iterable[Hashable], needs: dict[Hashable, Any], seen: set[Hashable]) -> Iterator[Hashable]:
    """And otherwise in the order of the network."""
    for key in keys:
        if key not in seen:
            seen.add(key)
            yield from _callees_first(needs[key], needs, seen)
            yield key


def _compatible(uses: list[Instance]) -> Iterator[tuple[list[Instance], list[Section]]]:
    """Sets of uses that one `forward` serves well, each with its body."""
    kinds: dict[Hashable, dict[Hashable, list[Instance]]] = {}
    for use in uses:
        kind = len(use.forward.sources), len(use.forward.results)
        kinds.setdefault(kind, {}).setdefault(outline(use.forward.body()), []).append(use)
    for variants in kinds.values():
        together = [use for own in variants.values() for use in own]
        body = merged([use.forward for use in together]) if len(variants) <= MOST_VARIANTS else None
        if body and optional_lines(body, len(together)) <= MOST_OPTIONAL_LINES:
            yield together, body
        else:
            yield from ((own, merged([use.forward for use in own])) for own in variants.values())


def _known(uses: list[Instance], network: Network) -> dict[str, Column]:
    """What the spec calls each column of values: the block's input width, and its arguments."""
    steps = [use.step for use in uses]
    before = [network.shapes[step.inputs[0]].channels for step in steps]
    after = [network.shapes[step.output].channels for step in steps]
    known: dict[str, list[Any]] = {"channels" if before == after else "in_channels": before}
    arguments = [step.arguments if isinstance(step, Group) else {} for step in steps]
    for name in arguments[0]:
        if is_plain_name(name) and name not in known:
            known[name] = [own.get(name) for own in arguments]
    return {name: dict(enumerate(values)) for name, values in known.items() if None not in values and name != "classes"}


def _declaration(parameter: Value) -> Text:
    default = [] if parameter.default is REQUIRED else [parameter.default]
    values = [*parameter.column.values(), *default]
    kinds = {int if value is CLASSES else type(value) for value in values}
    if not kinds <= TYPES.keys():
        return Text(parameter.name + "".join(f"={literal(value)}" for value in default))
    annotation = " | ".join(
        text for kind, text in TYPES.items() if kind in kinds and not (kind is int and float in kinds)
    )
    return Text(f"{parameter.name}: {annotation}" + "".join(f" = {literal(value)}" for value in default))


class _Class:
    def __init__(self, name: str, uses: list[Instance], body: list[Section], templates: Templates) -> None:
        self.name, self.uses, self.body = name, uses, body
        self.members: list[Template] = templates.of_steps({row: [*use.members] for row, use in enumerate(uses)})
        self.tests: dict[frozenset[Any], str] = {}  # how `forward` tells each set of uses
        # An addition that only some uses make is best named for what it is.
        adding = [section.rows for section in body if section.has(" + ")]
        is_optional = len(frozenset().union(*adding)) < len(uses)
        self.writer = Constructor(templates, dict.fromkeys(adding if is_optional else (), "residual"), uses)
        self.stored: dict[str, str] = {}  # the attribute that holds each column of numbers

    def source(self, scope: ClassScope) -> str:
        """Also tells each use how to call the class."""
        self.constructor(scope)
        scope.skips_minor = False
        self.constructor(scope)
        scope.name_products()
        lines = self.constructor(scope)  # now that no loop's variable can take a parameter's name
        lines = [*(f"{INDENT * 2}{name} = {formula}" for formula, name in scope.locals.items()), *lines]
        parameters = scope.signature()
        for row, use in enumerate(self.uses):
            use.head = self.name
            use.parts = tuple(
                Setting(name, column.get(row, default), BY_KEYWORD if default is REQUIRED else default, is_width)
                for name, column, default, is_width in parameters
            )
        return self.text(lines, list(map(_declaration, parameters)))

    def constructor(self, scope: Scope) -> list[str]:
        lines, rows = self.writer.lines(self.members, scope), frozenset(range(len(self.uses)))
        self.tests = {}
        for part in self.members:
            if isinstance(part, Optional) and (names := self.writer.attributes(part)):
                present = frozenset(row for row in rows if part.column[row])
                self.tests |= {present: f"{names[0]} is not None", rows - present: f"{names[0]} is None"}
        taken = {*TAKEN_BY_TORCH, *(member.name for use in self.uses for member in use.members)}
        pieces = (piece for section in self.body for line in section.lines for piece in line)
        self.stored = {}
        for number in (piece for piece in pieces if isinstance(piece, Number)):
            if repr(number.column) not in self.stored:
                value = scope.expression(Value(number.keyword, number.column))
                name = f"self.{fresh_name(value if value.isidentifier() else number.keyword, taken)}"
                lines.append(f"{INDENT * 2}{name} = {value}")
                self.stored[repr(number.column)] = name
        for section in self.body:
            if section.rows != rows and section.rows not in self.tests:
                name = self.writer.flags.get(section.rows, "variant")
                condition = scope.expression(Value(name, {row: row in section.rows for row in rows}, False))
                stored = f"self.{fresh_name(name, taken)}"
                lines.append(f"{INDENT * 2}{stored} = {condition}")
                self.tests |= {section.rows: stored, rows - section.rows: f"not {stored}"}
        return lines

    def text(self, constructor: list[str], parameters: list[Text], docstring: str = "") -> str:
        is_sequential = any(use.is_sequential for use in self.uses)
        parts = [[f'{INDENT}"""{docstring}"""']] if docstring else []
        if self.members or len(constructor) > 1:
            parts.append([*Text("def __init__", [Text("self"), *parameters]).lines(1, after=" -> None:"), *constructor])
        if [section.lines for section in self.body] != [[INHERITED]]:
            parts.append([*self.uses[0].forward.signature(), *self._forward()])
        head = f"class {self.name}({'nn.Sequential' if is_sequential else 'nn.Module'}):\n"
        return head + "\n\n".join("\n".join(lines) for lines in parts)

    def _forward(self) -> Iterator[str]:
        otherwise = None
        for rows, entries in self.body:
            is_optional = len(rows) < len(self.uses)
            if is_optional:
                yield INDENT * 2 + ("else:" if rows == otherwise else f"if {self.tests[rows]}:")
            otherwise = None if rows == otherwise else frozenset(range(len(self.uses))) - rows
            for pieces in entries:
                entry = "".join(
                    piece if isinstance(piece, str) else self.stored[repr(piece.column)] for piece in pieces
                )
                yield from (INDENT * (3 if is_optional else 2) + line for line in entry.split("\n"))
