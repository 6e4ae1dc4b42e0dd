"""Steps that would run, but not as they appear to."""

import re
from collections.abc import Iterator

from lark import Token

from ..diagnostics import Diagnostic
from ..syntax import Node
from .values import Scope

LOOPS = ("loop", "repeat")
JOINS = ("add", "mul", "sub", "div", "maximum", "minimum", "concat", "stack")


def _loop_in(step: Node) -> Node | None:
    """A loop that this step is, or has in its own flow."""
    if step.data in LOOPS:
        return step
    inner = step.children if step.data in ("labelled", "body", "chain", "choice") else ()
    return next(filter(None, (_loop_in(child) for child in inner if isinstance(child, Node))), None)


def misleading_branches(merge: str, branches: list[Node], scope: Scope) -> Iterator[Diagnostic]:
    """What stands between two commas is one branch, whatever loops and conditions it has."""

    if merge not in JOINS:
        return

    def side_by_side(loop: Node) -> str:
        *head, body = loop.children
        step = scope.span(body.children[0]).text if len(body.children) == 1 else ""
        step = step if step and "\n" not in step else "..."
        texts = [scope.span(part).text for part in head]
        clause = f"{texts[0]} in {texts[1]}" if loop.data == "loop" else f"i in range({texts[0]})"
        return f"for a branch each, write {merge} [{step} for {clause}]"

    if len(branches) == 1 and (loop := _loop_in(branches[0])):
        message = f"this loop is one branch, whose turns run in series, so {merge} has nothing to join"
        yield Diagnostic("merge", message, scope.span(loop), side_by_side(loop))
        return
    for branch in branches:
        if len(branches) == 1 and branch.data != "branches":
            message = f"{merge} has only this branch, and doesn't take the current tensor as another"
            hint = f"to join the two, write {merge} [identity, ...]"
        elif merge in ("concat", "stack") and branch.data == "loop":
            message = "this loop is one branch: its turns run in series"
            hint = f"{side_by_side(branch)}; if series is meant, put the loop in braces"
        elif merge in ("concat", "stack") and branch.data == "choice" and branch.children[2] is None:
            message = f"where this condition fails, the branch is still there, and {merge} takes its input"
            hint = "to leave it out, write ... for _ in [1] if CONDITION; to keep it, add else { identity }"
        else:
            continue
        yield Diagnostic("merge", message, scope.span(branch), hint, "warning")


def names_in(node: Node) -> set[str]:
    """The names that it may read. Those in quotes count, for the sake of labels."""
    names: set[str] = set()
    for inner in node.iter_subtrees():
        if inner.data == "name":
            names.add(str(inner.children[0]))
        for token in inner.children:
            if isinstance(token, Token) and token.type == "STRING" and "{" in token:
                names.update(re.findall(r"\w+", token))
    return names


def short_lived_lets(body: Node, scope: Scope, loop: Scope | None) -> Iterator[Diagnostic]:
    """A `let` that seems to change a name from outside its braces. `loop` is the scope around the nearest loop."""

    def holder(name: str) -> Scope | None:
        return next((outer for outer in scope.outwards() if name in outer.names), None)

    hiding = [node for node in body.children if node.data == "let" and holder(node.children[0])]
    if not hiding:
        return
    # A function looks its names up when it is called.
    read = {name for node in body.children if node.data == "function" for name in names_in(node)}
    for node in reversed(body.children):
        own = names_in(node)
        if node.data == "let" and (outer := holder(name := str(node.children[0]))):
            is_outside_loop = loop is not None and outer in loop.outwards()
            in_loop = f"work {name} out from the loop's own counter, as in: for i, x in enumerate(list)"
            if name not in read:
                message = f"this {name!r} ends at the closing brace, unread, and the outer {name!r} stays as it was"
                hint = in_loop if is_outside_loop else f"before the braces, write let {name} = ... if ... else {name}"
                yield Diagnostic("let", message, scope.span(node), hint)
            elif is_outside_loop and name in own:
                message = f"every turn starts again from the outer {name!r}, so nothing adds up"
                yield Diagnostic("let", message, scope.span(node), f"{in_loop}; or give this another name", "warning")
        read |= own
