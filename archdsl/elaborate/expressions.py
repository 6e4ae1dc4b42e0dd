"""The evaluator of compile-time expressions."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from ..diagnostics import ArchError, Source, Span, error, suggest
from ..ir import Shape
from ..ir.frozen import Frozen
from ..ir.lengths import has_classes
from ..ir.recipe import PARTS
from ..ops import OPS, load_plugins
from ..ops.arguments import Wholes
from ..ops.base import REPLACEABLE
from ..ops.initialization import SCHEMES
from ..syntax import Node, parse_expression, string_value
from .budget import Budget
from .habits import spelling_of
from .lengths import of_function
from .operators import BUILTINS, binary, is_number, items_of, key_of, lookup
from .recipes import make_part
from .values import (
    BROKEN,
    AlreadyReportedError,
    Argument,
    Builtin,
    Definition,
    Partial,
    Scope,
    Tensor,
    is_step,
    match_arguments,
    show,
)

TENSOR_FACTS = ("shape", "channels", "size")


class Evaluator:
    """Each `_name` method evaluates the grammar's rule of that name."""

    def __init__(self) -> None:
        self.budget = Budget()
        # The output of the step that a label's token names, or for None the current tensor. Only in a network.
        self.tensor: Callable[[Any, Scope], Tensor] | None = None
        self.computes_with_classes = False

    def evaluate(self, node: Node, scope: Scope) -> Any:
        try:
            self.budget.spend()
            return getattr(self, f"_{node.data}")(node, scope)
        except ArchError as problem:
            raise problem.at(scope.span(node)) from None

    def operand(self, node: Node, scope: Scope) -> Any:
        """A value that something else is worked out from."""
        value = self.evaluate(node, scope)
        self.computes_with_classes |= has_classes(value)
        return value

    def define(self, node: Node, scope: Scope) -> None:
        """Bind the name of a `let`, a function, a block or a network in `scope`."""
        name = node.children[0]
        if node.data == "let":
            value = BROKEN
            try:
                value = self.evaluate(node.children[1], scope)
            finally:
                scope.names[str(name)] = value
            return
        scope.names[str(name)] = BROKEN
        parameters: dict[str, Node | None] = {}
        for parameter in node.children[1].children if node.children[1] else ():
            token, default = parameter.children
            if token in parameters:
                raise error("duplicate", f"{name} has two parameters called {str(token)!r}", scope.span(token))
            if node.data == "network" and token in ("optimize", "network"):
                message = f"a network's parameter can't be called {str(token)!r}, which archdsl.load() uses"
                raise error("reserved", message, scope.span(token))
            parameters[str(token)] = default
        body, span = node.children[2], scope.span(name)
        scope.names[str(name)] = Definition(str(node.data), str(name), parameters, body, scope, span, {})

    def expect(self, condition: Node, scope: Scope) -> None:
        before = self.computes_with_classes
        if self.evaluate(condition, scope):
            self.computes_with_classes = before  # a check shapes nothing
            return
        sides = condition.children[::2] if condition.data == "comparison" else []
        values = [(scope.span(side).text, show(self.evaluate(side, scope))) for side in sides if side.data != "size"]
        found = " and ".join(f"{text} is {value}" for text, value in values if text != value)
        span = scope.span(condition)
        raise error("expect", f"expected {span.text}" + (f", but {found}" if found else ""), span)

    def enter(self, definition: Definition, arguments: Mapping[str, Argument], span: Span) -> Scope:
        """The scope of a call: each parameter bound to its argument or its default."""
        scope = definition.scope.child()
        for name, default in definition.parameters.items():
            given = arguments.get(name) or definition.presets.get(name)
            if given:
                scope.names[name] = given.value
            elif default:
                scope.names[name] = self.evaluate(default, scope)
            else:
                raise error("argument", f"{definition.name} needs the argument {name!r}", span)
        return scope

    def arguments(self, node: Node | None, scope: Scope) -> tuple[list[Argument], dict[str, Argument]]:
        positional: list[Argument] = []
        keywords: dict[str, Argument] = {}
        for child in node.children if node else ():
            span = scope.span(child)
            if child.data == "keyword":
                name = str(child.children[0])
                if name in keywords:
                    raise error("argument", f"the argument {name!r} is given twice", span)
                keywords[name] = Argument(self.evaluate(child.children[1], scope), span)
            elif keywords:
                raise error("argument", "an argument without a name can't follow a named one", span)
            else:
                positional.append(Argument(self.evaluate(child, scope), span))
        return positional, keywords

    def supply(self, step: Any, node: Node | None, scope: Scope) -> Partial:
        """An op or block, with the arguments in `node` added to those it has."""
        target, earlier = step if isinstance(step, Partial) else (step, {})
        names = target.parameters if isinstance(target, Definition) else target.signature()
        positional, keywords = self.arguments(node, scope)
        takes_list = [getattr(parameter, "annotation", None) for parameter in names.values()] == [Wholes]
        if takes_list and positional and type(positional[0].value) is not tuple:
            positional = [Argument(tuple(argument.value for argument in positional), scope.span(node))]
        return Partial(target, match_arguments(target.name, list(names), positional, keywords, earlier))

    def label(self, token: Any, scope: Scope) -> str:
        """The text of a label, with each `{expression}` of a quoted one filled in."""
        if token.type != "STRING":
            return str(token)

        def fill(match: re.Match[str]) -> str:
            if match[1] is None:
                if len(match[0]) == 1:
                    raise error("label", f"unmatched {match[0]!r} in this label", hint="write a brace twice to keep it")
                return match[0][0]
            source = Source(scope.source.name, match[1])
            value = self.operand(parse_expression(source), Scope(source, scope))
            if not (is_number(value) or type(value) is str):
                raise error("label", f"only numbers and strings go into a label, but got {show(value)}")
            return str(value)

        try:
            return self.budget.admit(re.sub(r"\{\{|\}\}|\{([^{}]*)\}|[{}]", fill, string_value(token)))
        except ArchError as problem:
            moved = (found._replace(span=scope.span(token)) for found in problem.diagnostics)
            raise type(problem)(*moved) from None

    def _name(self, node: Node, scope: Scope) -> Any:
        name = node.children[0].value
        for enclosing in scope.outwards():
            if name in enclosing.names:
                if enclosing.names[name] is BROKEN:
                    raise AlreadyReportedError
                return enclosing.names[name]
        if name in TENSOR_FACTS:
            return self._tensor_fact(name, scope)
        if name in BUILTINS:
            return BUILTINS[name]
        if name not in OPS or name in REPLACEABLE:
            load_plugins()
        if name in OPS:
            return OPS[name]
        known = [known for enclosing in scope.outwards() for known in enclosing.names]
        self.budget.spend(len(known))
        # Where recipe parts are in scope, an op can't be what was meant.
        choices = known if PARTS.keys() <= {*known} else [*known, *OPS, *TENSOR_FACTS, *BUILTINS]
        is_text = name in (*SCHEMES, "same", "valid", "causal", "M")
        hint = f"a string needs quotes: '{name}'" if is_text else spelling_of(name) or suggest(name, choices)
        raise error("unknown-name", f"{name!r} is not defined", hint=hint)

    def _recipe_part(self, node: Node, scope: Scope) -> Any:
        return PARTS[node.children[0]]

    def _tensor_fact(self, name: str, scope: Scope) -> Any:
        if not self.tensor:
            raise error("unknown-name", f"{name!r} describes the current tensor, and there is none here")
        plain, lengths = self.tensor(None, scope)
        shape = Shape(lengths, plain.roles)
        if name != "channels":
            return shape.dims if name == "shape" else shape.size
        if shape.channels is None:
            raise error("shape", f"the current tensor, {shape}, has no channel axis", hint="use shape[0]")
        return shape.channels

    def _tensor(self, node: Node, scope: Scope) -> Any:
        if not self.tensor:
            raise error("unknown-label", "@ refers to a step, and there are none here")
        return self.tensor(node.children[0], scope)

    def _number(self, node: Node, scope: Scope) -> Any:
        return self._parse_number(node.children[0].replace("_", ""))

    def _parse_number(self, text: str) -> Any:
        # Thousands of digits would make int() itself refuse.
        return self.budget.admit(int(text.lstrip("0")[:30] or 0) if text.isdigit() else float(text))

    def _percent(self, node: Node, scope: Scope) -> Any:
        return self._parse_number(f"{node.children[0][:-1]}e-2")

    def _size(self, node: Node, scope: Scope) -> Any:
        return tuple(map(self._parse_number, re.split("[x×]", node.children[0])))

    def _string(self, node: Node, scope: Scope) -> Any:
        return string_value(node.children[0])

    def _sequence(self, node: Node, scope: Scope) -> Any:
        return self.budget.admit(tuple(self.evaluate(child, scope) for child in node.children))

    def _dictionary(self, node: Node, scope: Scope) -> Any:
        return self._entries((entry, scope) for entry in node.children)

    def _list_comprehension(self, node: Node, scope: Scope) -> Any:
        item, *clauses = node.children
        return self.budget.admit(tuple(self.evaluate(item, turn) for turn in self.turns(clauses, scope)))

    def _dict_comprehension(self, node: Node, scope: Scope) -> Any:
        entry, *clauses = node.children
        return self._entries((entry, turn) for turn in self.turns(clauses, scope))

    def turns(self, clauses: Sequence[Node], scope: Scope) -> Iterator[Scope]:
        """A scope for each turn of a comprehension, with the names that its clauses bind."""
        (target, items, condition), later = clauses[0].children, clauses[1:]
        for item in items_of(self.budget.admit(self.evaluate(items, scope))):
            turn = scope.child()
            self.unpack(target, item, turn)
            if condition is None or self.evaluate(condition, turn):
                yield from self.turns(later, turn) if later else [turn]

    def _entries(self, nodes: Iterable[tuple[Node, Scope]]) -> Any:
        entries = {}
        for entry, scope in nodes:
            key, value = (self.evaluate(child, scope) for child in entry.children)
            if key_of(key) in entries:
                raise error("duplicate", f"the key {show(key)} is given twice", scope.span(entry))
            entries[key] = value
        return self.budget.admit(entries)

    def _conditional(self, node: Node, scope: Scope) -> Any:
        chosen, condition, other = node.children
        return self.evaluate(chosen if self.evaluate(condition, scope) else other, scope)

    def _disjunction(self, node: Node, scope: Scope) -> Any:
        for child in node.children:
            value = self.evaluate(child, scope)
            if bool(value) == (node.data == "disjunction"):
                break
        return value

    _conjunction = _disjunction

    def _logical_not(self, node: Node, scope: Scope) -> Any:
        return not self.evaluate(node.children[0], scope)

    def _comparison(self, node: Node, scope: Scope) -> Any:
        left = self.operand(node.children[0], scope)
        for comparator, child in zip(node.children[1::2], node.children[2::2], strict=True):
            right = self.budget.admit(self.operand(child, scope))
            if not binary(" ".join(comparator.children), left, right):
                return False
            left = right
        return True

    def _sum(self, node: Node, scope: Scope) -> Any:
        value = self.operand(node.children[0], scope)
        for sign, child in zip(node.children[1::2], node.children[2::2], strict=True):
            value = self.budget.admit(binary(str(sign), value, self.operand(child, scope)))
        return value

    _product = _power = _sum

    def _signed(self, node: Node, scope: Scope) -> Any:
        return binary(str(node.children[0]), 0, self.operand(node.children[1], scope))

    def _index(self, node: Node, scope: Scope) -> Any:
        value = lookup(self.evaluate(node.children[0], scope), self.operand(node.children[1], scope))
        return self.budget.admit(value) if node.children[1].data == "slice" else value

    def _slice(self, node: Node, scope: Scope) -> Any:
        return slice(*(child and self.operand(child, scope) for child in node.children))

    def _field(self, node: Node, scope: Scope) -> Any:
        record, name = self.evaluate(node.children[0], scope), str(node.children[1])
        if type(record) is not dict:
            raise error("type", f"{show(record)} is not a table row or a dict, so it has no field {name!r}")
        return lookup(record, name)

    def _call(self, node: Node, scope: Scope) -> Any:
        callee = self.evaluate(node.children[0], scope)
        if isinstance(callee, Builtin) and any(child.data == "keyword" for child in node.children[1].children):
            callee = OPS.get(callee.name, callee)  # sum(axis = 0) is the op
        if is_step(callee):
            return self.supply(callee, node.children[1], scope)
        positional, keywords = self.arguments(node.children[1], scope)
        if isinstance(callee, Definition):
            arguments = match_arguments(callee.name, list(callee.parameters), positional, keywords)
            with self.budget.nested():
                return self.evaluate(callee.body, self.enter(callee, arguments, scope.span(node)))
        if isinstance(callee, type) and issubclass(callee, Frozen):
            return make_part(callee, positional, keywords)
        if not isinstance(callee, Builtin):
            raise error("type", f"{show(callee)} is not a function")
        values = self.budget.admit(tuple(argument.value for argument in positional))
        operands = (*values, *(given.value for given in keywords.values()))
        self.computes_with_classes |= has_classes(operands)
        try:
            result = callee.function(*values, **{name: given.value for name, given in keywords.items()})
            return self.budget.admit(of_function(result, callee.name, operands))
        except (TypeError, ValueError, OverflowError):
            shown = [*map(show, values), *(f"{name} = {show(given.value)}" for name, given in keywords.items())]
            raise error("type", f"can't compute {callee.name}({', '.join(shown)})") from None

    def unpack(self, target: Any, value: Any, scope: Scope) -> None:
        """Bind the names of a loop's target."""
        if isinstance(target, str):
            scope.names[str(target)] = value
            return
        if type(value) not in (tuple, dict) or len(value) != len(target.children):
            message = f"can't unpack {show(value)} into {len(target.children)} names"
            raise error("type", message, scope.span(target), "for a counter, loop over enumerate(...)")
        for inner, item in zip(
            target.children, value.values() if type(value) is dict else items_of(value), strict=True
        ):
            self.unpack(inner, item, scope)
