"""A file's declarations, and the files that it imports."""

from dataclasses import replace
from typing import Any

from ..diagnostics import ArchError, Source, error, suggest
from ..syntax import Node, parse_file, string_value
from .expressions import Evaluator
from .findings import Findings
from .recipes import listing_choices, naming_parts, with_parts
from .sources import Sources
from .values import BROKEN, Argument, Definition, Partial, Scope, is_step, show


class Modules:
    def __init__(self, sources: Sources, evaluator: Evaluator, findings: Findings) -> None:
        self.sources, self.evaluator, self.findings = sources, evaluator, findings
        self.scopes: dict[str, Scope] = {}
        self.networks: dict[str, list[str]] = {}  # the names that each file declares, in order
        self.settings: dict[tuple[Definition, str | None], dict[str, Argument]] = {}
        self._importing: list[str] = []

    def load(self, source: Source) -> Scope:
        if source.name in self._importing:
            cycle = [*self._importing[self._importing.index(source.name) :], source.name]
            raise error("import", f"these files import each other: {' -> '.join(cycle)}")
        if source.name not in self.scopes:
            self._importing.append(source.name)
            try:
                with self.evaluator.budget.nested():
                    self.scopes[source.name] = self._declare_all(parse_file(source), Scope(source))
            finally:
                self._importing.pop()
        return self.scopes[source.name]

    def _declare_all(self, declarations: list[Node], scope: Scope) -> Scope:
        self.networks[scope.source.name] = [
            str(node.children[0]) for node in declarations if node.data in ("network", "alias")
        ]
        # Definitions come first and recipes last, so either may stand anywhere in the file.
        order = {"import_from": 0, "block": 1, "network": 1, "function": 1, "train": 3}
        for node in sorted(declarations, key=lambda node: order.get(node.data, 2)):
            with self.findings.collecting():
                if node.data == "import_from":
                    self._import(node, scope)
                elif node.data == "train":
                    self._train(node, scope)
                else:
                    _claim(node.children[0], scope)
                    declare = {"table": self._table, "alias": self._alias}.get(node.data, self.evaluator.define)
                    declare(node, scope)
        return scope

    def _import(self, node: Node, scope: Scope) -> None:
        file, *names = node.children
        for name in names:
            _claim(name, scope)
            scope.names[str(name)] = BROKEN
        try:
            other = self.load(self.sources.imported(scope.source, string_value(file)))
        except ArchError as problem:
            raise problem.at(scope.span(file)) from None
        for name in names:
            with self.findings.collecting():
                if name not in other.names:
                    message = f"{file} declares no {str(name)!r}"
                    raise error("import", message, scope.span(name), suggest(name, other.names))
                scope.names[str(name)] = other.names[name]

    def _table(self, node: Node, scope: Scope) -> None:
        name, *rows = node.children
        scope.names[str(name)] = BROKEN
        if not rows or any(cell.data != "name" for cell in rows[0].children):
            raise error("table", "a table starts with a row of column names", scope.span(rows[0] if rows else name))
        columns = [str(cell.children[0]) for cell in rows[0].children]
        if len(set(columns)) < len(columns):
            raise error("duplicate", "two columns have the same name", scope.span(rows[0]))
        records = []
        for row in rows[1:]:
            if len(row.children) != len(columns):
                message = f"the table has {len(columns)} columns, but this row fills {len(row.children)}"
                raise error("table", message, scope.span(row))
            records.append(dict(zip(columns, (self.evaluator.evaluate(c, scope) for c in row.children), strict=True)))
        scope.names[str(name)] = self.evaluator.budget.admit(tuple(records))

    def _alias(self, node: Node, scope: Scope) -> None:
        name, expression = node.children
        try:
            value = self.evaluator.evaluate(expression, scope)
        finally:
            scope.names[str(name)] = BROKEN
        base, presets = value if isinstance(value, Partial) else (value, {})
        if not (is_step(base) and isinstance(base, Definition) and base.kind == "network"):
            raise error("type", f"{show(base)} is not a network", scope.span(expression))
        presets = {**base.presets, **presets}
        scope.names[str(name)] = replace(base, name=str(name), span=scope.span(name), presets=presets, base=base)

    def _train(self, node: Node, scope: Scope) -> None:
        name, data_set, *entries = node.children
        network = self.evaluator.evaluate(Node("name", [name], node.meta), scope)
        if not (isinstance(network, Definition) and network.kind == "network"):
            raise error("type", f"{name} is not a network, so it can't have a recipe", scope.span(name))
        token = data_set and data_set.children[0]
        key = (network, token and (string_value(token) if token.type == "STRING" else str(token)))
        if key in self.settings:
            raise error("duplicate", f"{name} already has this recipe", scope.span(token or name))
        settings = self.settings[key] = {}
        for entry in entries:
            with self.findings.collecting():
                field, expression = entry.children
                if field in settings:
                    raise error("duplicate", f"{field} is set twice", scope.span(field))
                with listing_choices(field):
                    value = self.evaluator.evaluate(naming_parts(expression, field), with_parts(scope))
                settings[str(field)] = Argument(value, scope.span(entry))


def _claim(name: Any, scope: Scope) -> None:
    if name in scope.names:
        raise error("duplicate", f"{str(name)!r} is declared twice in this file", scope.span(name))
