"""Compile-time values and the scopes that name them.

Data is held as Python's own numbers, strings, tuples (lists and sizes too) and dicts.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any, NamedTuple

from ..diagnostics import ArchError, Source, Span, error, suggest
from ..ir import Shape
from ..ir.frozen import Frozen
from ..ir.recipe import PARTS
from ..ops import OPS, Op
from ..ops.initialization import Normal
from ..syntax import Node
from .habits import ARGUMENTS


class AlreadyReportedError(ArchError):
    """Stops work that depends on something whose error has been recorded. It has no diagnostics."""


# Stands for a value whose definition failed.
BROKEN = object()


class Scope:
    def __init__(self, source: Source, parent: "Scope | None" = None, names: Mapping[str, Any] | None = None) -> None:
        self.source, self.parent, self.names = source, parent, dict(names or {})

    def child(self, names: Mapping[str, Any] | None = None) -> "Scope":
        return Scope(self.source, self, names)

    def outwards(self) -> Iterator["Scope"]:
        scope: Scope | None = self
        while scope:
            yield scope
            scope = scope.parent

    def span(self, node: Any) -> Span:
        """Where a node or token of this scope's source stands."""
        place = getattr(node, "meta", node)
        return Span(self.source, place.start_pos, place.end_pos)


class Argument(NamedTuple):
    value: Any
    span: Span


@dataclass(frozen=True, eq=False)
class Definition:
    """A block, a network or a function."""

    kind: str
    name: str
    parameters: dict[str, Node | None]  # with their default expressions
    body: Node
    scope: Scope
    span: Span
    presets: dict[str, Argument]  # the new defaults of `network A = B(...)`
    base: "Definition | None" = None

    def lineage(self) -> list["Definition"]:
        """This network and those that it renames, oldest first."""
        return [*self.base.lineage(), self] if self.base else [self]


class Partial(NamedTuple):
    """An op or a block with some of its arguments given."""

    target: Definition | type[Op]
    arguments: dict[str, Argument]


class Tensor(NamedTuple):
    """What an expression can know of a tensor. Those of its `lengths` that may change at run time are measured."""

    shape: Shape
    lengths: tuple[int, ...]


class Builtin(NamedTuple):
    name: str
    function: Callable[..., Any]


def is_step(value: Any) -> bool:
    if isinstance(value, Definition):
        return value.kind != "function"
    return isinstance(value, Partial) or (isinstance(value, type) and issubclass(value, Op))


def show(value: Any, limit: int = 60) -> str:
    """A value as a spec would write it, cut short if long."""
    match value:
        case _ if value is BROKEN:
            text = "?"
        case None | bool():
            text = str(value).lower()
        case Partial():
            text = _call_text(value.target.name, {name: given.value for name, given in value.arguments.items()}, limit)
        case Definition() | Builtin():
            text = value.name
        case Frozen():
            fields = type(value).model_fields
            text = _call_text(show(type(value)), {name: x for name, x in value if x != fields[name].default}, limit)
        case type():
            text = (
                value.name
                if issubclass(value, Op)
                else next((n for n, part in PARTS.items() if part is value), "a recipe")
            )
        case Normal():
            text = f"{value.name}({value.std})"
        case Tensor():
            text = f"a tensor of {value.shape}"
        case tuple():
            text = f"[{', '.join(show(item, limit // 2) for item in value[: limit // 2])}]"
        case dict():
            items = list(value.items())[: limit // 4]
            text = "{" + ", ".join(f"{show(key)}: {show(item, limit // 2)}" for key, item in items) + "}"
        case _:
            text = repr(value)
    return text if len(text) <= max(limit, 20) else text[: max(limit, 20) - 3] + "..."


def _call_text(name: str, arguments: Mapping[str, Any], limit: int) -> str:
    given = (f"{key} = {show(value, limit // 2)}" for key, value in islice(arguments.items(), limit // 4))
    return f"{name}({', '.join(given)})" if arguments else name


def match_arguments(
    callee: str,
    names: Sequence[str],
    positional: Sequence[Argument],
    keywords: Mapping[str, Argument],
    earlier: Mapping[str, Argument] | None = None,
) -> dict[str, Argument]:
    """Arguments by parameter name. Positional ones fill the parameters that `earlier` left open."""
    earlier = earlier or {}
    still_open = [name for name in names if name not in earlier]
    if len(positional) > len(still_open):
        takes = f"at most {len(still_open)} ({', '.join(still_open)})" if still_open else "none"
        message = f"too many arguments: {callee} takes {takes}, but got {len(positional)}"
        raise error("argument", message, positional[len(still_open)].span)
    matched = dict(zip(still_open, positional, strict=False))
    for name, argument in keywords.items():
        if name not in names:
            hint = ARGUMENTS.get(name) or suggest(name, names)
            raise error("argument", f"{callee} has no argument {name!r}", argument.span, hint)
        if name in matched:
            hint = (
                f"{show(matched[name].value)} already went to it; note that no op takes its input's width"
                if callee in OPS
                else None
            )
            raise error("argument", f"{callee} got {name!r} twice", argument.span, hint)
    return {**earlier, **matched, **keywords}
