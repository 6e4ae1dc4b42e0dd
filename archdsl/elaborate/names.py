"""Undefined names in what was never run: blocks that no network calls, and branches that weren't taken."""

from collections.abc import Iterator
from typing import Any

from ..diagnostics import ArchError, Diagnostic
from .expressions import TENSOR_FACTS, Evaluator
from .values import Definition, Scope


def undefined_names(file: Scope, evaluator: Evaluator) -> Iterator[Diagnostic]:
    """As warnings, since nothing is wrong yet. A name that is bound anywhere in a definition counts as known."""
    for definition in file.names.values():
        if not isinstance(definition, Definition) or definition.scope is not file or definition.base:
            continue
        trees = filter(None, (definition.body, *definition.parameters.values()))
        nodes: list[Any] = [node for tree in trees for node in tree.iter_subtrees_topdown()]
        known = {*definition.parameters, *TENSOR_FACTS}
        if definition.kind == "network":
            known.add("input")
        for node in nodes:
            if node.data in ("let", "function", "parameter", "loop", "clause", "targets"):
                known.update(child for child in node.children if isinstance(child, str))
        scope = file.child(dict.fromkeys(known))
        for node in {node.children[0]: node for node in reversed(nodes) if node.data == "name"}.values():
            try:
                evaluator.evaluate(node, scope)
            except ArchError as problem:
                yield from (
                    found._replace(severity="warning") for found in problem.diagnostics if found.code == "unknown-name"
                )
