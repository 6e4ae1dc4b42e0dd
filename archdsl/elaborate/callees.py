"""What a step such as `conv(8, 3)` or `add [...]` applies, and to which branches."""

from collections.abc import Iterator

from ..diagnostics import error
from ..ops import OPS, MergeOp
from ..syntax import Node
from .expressions import Evaluator
from .values import Builtin, Definition, Partial, Scope, is_step, show


def callee_of(node: Node, scope: Scope, evaluator: Evaluator) -> tuple[Partial, list[Node]]:
    """The op or block with all its arguments, and its branches. A merge has some, and anything else has none."""
    callee, *branches = node.children
    arguments = branches.pop(0) if branches and branches[0].data == "arguments" else None
    value = evaluator.evaluate(callee, scope)
    if isinstance(value, Definition) and value.kind == "function" and arguments:
        value, arguments = evaluator.evaluate(Node("call", [callee, arguments], node.meta), scope), None
    if isinstance(value, Builtin):  # `abs` and `sum` are functions in an expression, and ops here
        value = OPS.get(value.name, value)
    if not is_step(value):
        hint = "the parameter hides the op of that name: rename it" if scope.span(callee).text in OPS else None
        raise error("type", f"a step must be an op or a block, but this is {show(value)}", scope.span(callee), hint)
    target = value.target if isinstance(value, Partial) else value
    is_merge = isinstance(target, type) and issubclass(target, MergeOp)
    if is_merge and not branches:
        hint = f"they go in square brackets: {target.name} [identity, ...]"
        raise error("merge", f"{target.name} needs branches to join", hint=hint)
    if node.data == "merge" and not is_merge:
        merges = ", ".join(name for name, op in OPS.items() if issubclass(op, MergeOp))
        raise error("merge", f"{target.name} doesn't join branches", scope.span(callee), f"these do: {merges}")
    return evaluator.supply(value, arguments, scope), branches


def spread(branches: list[Node], scope: Scope, evaluator: Evaluator) -> Iterator[tuple[Node, Scope]]:
    """Each branch with its scope. A comprehension gives one for each of its turns."""
    for node in branches:
        if node.data == "branches":
            yield from ((node.children[0], turn) for turn in evaluator.turns(node.children[1:], scope))
        else:
            yield node, scope
