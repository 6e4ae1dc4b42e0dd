"""A class's templates as the body of its `__init__`."""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import groupby, takewhile
from typing import Any

from ...ops.code import REQUIRED, Call, is_plain_name
from .members import APPEND, COUNTED, NAMED, TENSORS, Member
from .parameters import LoopScope, Scope, needs_classes
from .printing import INDENT, Code, Text, literal
from .structure import Instance
from .templates import Built, Loop, Made, Optional, Template, Templates, Value


def member_of(template: Template) -> Member | None:
    return template.example if isinstance(template, Built) and isinstance(template.example, Member) else None


def flag_name(parts: list[Template]) -> str:
    """For the parameter that says whether these steps are there: after the first one's label, or its class."""
    part = parts[0]
    if (member := member_of(part)) and member.kind == NAMED and is_plain_name(member.name):
        return member.name
    while isinstance(part, Built) and (inner := [each for each in part.parts if isinstance(each, Built)]):
        part = inner[0]
    head = part.example.head.rpartition(".")[2] if isinstance(part, Built) else ""
    words = re.findall(r"[A-Z]+(?![a-z])|[A-Za-z][a-z]*", re.sub(r"\dd$", "", head).replace("ReLU", "Relu"))
    return "_".join(["has", *map(str.lower, words)]) if words else "optional"


class Constructor:
    def __init__(self, templates: Templates, flags: dict[frozenset[object], str], uses: list[Instance]) -> None:
        """`flags` has better names for some conditions, by the rows in which they hold."""
        self.templates, self.flags = templates, flags
        self.counts = Counter((member.owner, member.name) for use in uses for member in use.members)

    def attributes(self, part: Optional) -> list[str]:
        """The members that only these statements register, and that are None where they don't."""
        rows = sum(part.column.values())
        return [
            f"self.{member.name}"
            for member in filter(None, map(member_of, part.parts))
            if (member.kind, member.owner) == (NAMED, "self")
            and is_plain_name(member.name)
            and self.counts["self", member.name] == rows
        ]

    def lines(self, members: list[Template], scope: Scope) -> list[str]:
        return list(self._filled("super().__init__", "", "self", members, scope, 2))

    def _filled(
        self, head: str, before: str, owner: str, parts: list[Template], scope: Scope, depth: int
    ) -> Iterator[str]:
        """A constructor call with the first modules, and statements that add the others."""
        first = list(takewhile(lambda part: _owner(part, owner) == owner, parts))
        yield from Text(head, [self.text(_module(part), scope) for part in first]).lines(depth, before)
        yield from self._statements(parts[len(first) :], scope, owner, depth)

    def _statements(self, parts: list[Template], scope: Scope, owner: str, depth: int) -> Iterator[str]:
        for target, run in groupby(parts, lambda part: _owner(part, owner)):
            if target:
                modules = [self.text(_module(part), scope) for part in run]
                if len(modules) > 2:
                    yield from Text(f"{target}.extend", [Text("", modules, brackets="[]")]).lines(depth)
                else:
                    yield from (
                        line for module in modules for line in _statement(f"{target}.append", module).lines(depth)
                    )
                continue
            otherwise = None
            for part in run:
                if isinstance(part, Loop):
                    clause, body = _loop(part, scope, partial(self._statements, owner=owner, depth=depth + 1))
                    yield from clause.lines(depth, after=":")
                    yield from body
                elif isinstance(part, Optional):
                    yield from (f"{INDENT * depth}{name} = None" for name in self.attributes(part))
                    is_else = part.column == otherwise and not self.attributes(part)
                    yield INDENT * depth + ("else:" if is_else else f"if {self.condition(part, scope)}:")
                    yield from self._statements(part.parts, scope, owner, depth + 1)
                else:
                    assert isinstance(part, Built)
                    yield from self._registration(part, scope, depth)
                opens = isinstance(part, Optional) and part.column != otherwise
                otherwise = {row: not holds for row, holds in part.column.items()} if opens else None  # type: ignore[union-attr]

    def condition(self, part: Optional, scope: Scope) -> str:
        name = self.flags.get(frozenset(row for row, holds in part.column.items() if holds)) or flag_name(part.parts)
        return scope.expression(Value(name, part.column, False))

    def _registration(self, part: Built, scope: Scope, depth: int) -> Iterator[str]:
        member, module = member_of(part), part.parts[-1]
        assert member
        if member.kind == NAMED and is_plain_name(member.name):
            target = f"{member.owner}.{member.name}"
            is_sequential = isinstance(module, Built) and module.example.head == "nn.Sequential"
            if (
                isinstance(module, Built)
                and is_sequential
                and any(isinstance(x, Loop | Optional) for x in module.parts)
            ):
                yield from self._filled("nn.Sequential", f"{target} = ", target, module.parts, scope, depth)
            else:
                yield from self.text(module, scope).lines(depth, f"{target} = ")
            return
        name = Text(self._counted_name(part, scope) if member.kind == COUNTED else literal(member.name))
        if member.parts[-1].head in TENSORS:  # type: ignore[union-attr]
            yield from Text("setattr", [Text(member.owner), name, self.text(module, scope)]).lines(depth)
        else:
            yield from _statement(f"{member.owner}.add_module", self.text(module, scope), name).lines(depth)

    def _counted_name(self, part: Built, scope: Scope) -> str:
        prefix, number = (scope.expression(value) for value in part.parts[:2] if isinstance(value, Value))
        pieces = [
            prefix[1:-1] if re.fullmatch(r'"[\w-]*"', prefix) else "{" + prefix.replace('"', "'") + "}",
            number if number.isdigit() else f"{{{number}}}",
        ]
        return f'{"f" if "{" in "".join(pieces) else ""}"{"".join(pieces)}"'

    def text(self, part: Template, scope: Scope) -> Text:
        if isinstance(part, Made):
            column = {row: self._maker(call, scope) for row, call in part.calls.items()}
            maker = scope.expression(Value(part.name, column))
            return Text(f"({maker})" if " " in maker else maker, [])
        if isinstance(part, Optional):
            modules = Text("", [self.text(inner, scope) for inner in part.parts], brackets="[]")
            return Text("*", [modules, Text(f"if {self.condition(part, scope)}"), Text("else []")], comma="")
        if isinstance(part, Loop):
            clause, body = _loop(part, scope, lambda parts, loop: (self.text(inner, loop) for inner in parts))
            if len(body) == 1:
                return Text("*", [body[0], clause], brackets="[]", comma="")
            modules = Text("for module in ", body, brackets="[]")
            return Text("*", [Text("module"), clause, modules], brackets="[]", comma="")
        assert isinstance(part, Built)
        items = []
        for inner in part.parts:
            if not isinstance(inner, Value):
                items.append(self.text(inner, scope))
            elif inner.default is REQUIRED:
                items.append(Text(_expression(inner, scope)))
            elif any(value != inner.default for value in inner.column.values()):
                items.append(Text(f"{inner.name}={scope.expression(inner)}"))
        # A shape is worth a comment only if it is the same in every use.
        shapes = set(part.shapes.values())
        return Text(part.example.head, items, shapes.pop() or "" if len(shapes) == 1 else "")

    def _maker(self, call: Call, scope: Scope) -> Code:
        text = self.text(self.templates.of_call({0: call}), Scope(scope.taken))
        maker = Code(f"lambda: {text.flat()}" if text.items else text.head)
        maker.needs_classes = needs_classes(call.key())
        return maker


def _expression(value: Value, scope: Scope) -> str:
    """Each length of a tensor's shape is a value of its own."""
    ranks = {len(each) if type(each) is tuple else 0 for each in value.column.values()}
    if value.name != "shape" or len(ranks) > 1 or 0 in ranks:
        return scope.expression(value)
    axes = ({row: dims[axis] for row, dims in value.column.items()} for axis in range(ranks.pop()))
    return literal(
        tuple(Code(scope.expression(Value("length", axis, is_width=1 not in axis.values()))) for axis in axes)
    )


def _loop(part: Loop, scope: Scope, write: Callable[[list[Template], Scope], Iterable[Any]]) -> tuple[Text, list[Any]]:
    """Its `for` clause, and its body as `write` gives it."""
    body = list(write(part.parts, loop := LoopScope(scope, part.counts)))
    if loop.variables and loop.is_counted and len(part.counts) == 1:
        body = list(write(part.parts, loop := LoopScope(scope, part.counts, has_table=True)))
    return loop.clause(), body


def _owner(part: Template, owner: str) -> str | None:
    """What a module is appended to, if it simply is."""
    if member := member_of(part):
        return member.owner if member.kind == APPEND else None
    return None if isinstance(part, Loop | Optional) else owner


def _module(part: Template) -> Template:
    return part.parts[-1] if isinstance(part, Built) and member_of(part) else part


def _statement(method: str, module: Text, *before: Text) -> Text:
    return Text(method, [*before, module._replace(comment="")], module.comment)
