"""The LALR parser, its newline rule and its error messages."""

import re
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Any

from lark import Lark, Token, Tree, UnexpectedCharacters, UnexpectedInput, UnexpectedToken
from lark.lark import PostLex

from ..diagnostics import ArchError, Source, Span, error
from ..files import cache_folder

Node = Tree[Any]

GRAMMAR = Path(__file__).with_name("grammar.lark")
MAX_BRACKETS = 50
CLOSERS = {"(": ")", "[": "]", "{": "}"}


class _BracketError(Exception):
    """Carries the bracket token and a message out of the lexer, which doesn't know the source."""


class Newlines(PostLex):
    """Drops newlines inside `(` and `[`, and ends the text with one."""

    always_accept = ("_NL",)

    def process(self, stream: Iterator[Token]) -> Iterator[Token]:
        brackets: list[Token] = []
        token = Token("_NL", "", 0, 1, 1, 1, 1, 0)
        for token in stream:
            if token.value in CLOSERS:
                brackets.append(token)
                if len(brackets) > MAX_BRACKETS:
                    raise _BracketError(token, f"brackets nest more than {MAX_BRACKETS} deep")
            elif brackets and token.value == CLOSERS[brackets[-1]]:
                brackets.pop()
            elif token.type == "_NL" and brackets and brackets[-1] != "{":
                continue
            yield token
        if brackets:
            raise _BracketError(brackets[-1], f"this '{brackets[-1]}' is never closed")
        yield Token.new_borrow_pos("_NL", "\n", token)


def build_parser(**options: Any) -> Lark:
    return Lark(
        GRAMMAR.read_text(encoding="utf-8"),
        parser="lalr",
        start=["start", "fragment"],
        postlex=Newlines(),
        propagate_positions=True,
        **options,
    )


@cache
def _parser() -> Lark:
    return build_parser(cache=str(cache_folder("parser") / "grammar"))


def parse_file(source: Source) -> list[Node]:
    """The declarations of a spec."""
    return _parse(source, "start").children


def parse_expression(source: Source) -> Node:
    return _parse(source, "fragment").children[0]


def string_value(token: str) -> str:
    """The text of a string token. A backslash escapes a quote or itself, and is otherwise kept."""
    return re.sub(r"""\\(['"\\])""", r"\1", token[1:-1])


def _parse(source: Source, start: str) -> Node:
    try:
        return _parser().parse(source.text, start)
    except _BracketError as problem:
        token, message = problem.args
        raise error("syntax", message, Span(source, token.start_pos, token.end_pos)) from None
    except UnexpectedInput as problem:
        raise _syntax_error(source, problem) from None


def _syntax_error(source: Source, problem: UnexpectedInput) -> ArchError:
    start = problem.pos_in_stream or 0
    if isinstance(problem, UnexpectedCharacters):
        span = Span(source, start, start + 1)
        if problem.char in "'\"":
            return error("syntax", "this string has no closing quote", span)
        hint = "use plain ASCII quotes, spaces and punctuation" if not problem.char.isascii() else None
        return error("syntax", f"unexpected character {problem.char!r}", span, hint)
    assert isinstance(problem, UnexpectedToken)
    token = problem.token
    found = "end of line" if token.type == "_NL" else repr(str(token))
    expected = _describe(set(problem.accepts or problem.expected))
    return error("syntax", f"unexpected {found}", Span(source, start, start + len(token)), f"expected {expected}")


def _describe(terminals: set[str]) -> str:
    """What may come next, in the user's words."""
    if "_NETWORK" in terminals:
        return "a declaration: network, block, let, table, train or from"
    words = []
    if "LABEL" in terminals:
        words.append("a step")
    elif "NUMBER" in terminals:
        words.append("a value")
    elif "NAME" in terminals:
        words.append("a name")
    elif "STRING" in terminals:
        words.append("a quoted name")
    elif "TIMES" in terminals:
        words.append("an operator")
    if not words:
        words += [repr(name[1:].lower()) for name in sorted(terminals & {"_IN", "_IMPORT", "_ON"})]
    openers = ("(", "[", "{", "@") if words and "TIMES" not in terminals else ("(", "[")
    for name in sorted(terminals - {"$END"}):
        pattern = _parser().get_terminal(name).pattern
        if (
            pattern.type == "str"
            and pattern.value in ("->", *"(),:=[]{|}")
            and not (words and pattern.value in openers)
        ):
            words.append(repr(pattern.value))
    if "_NL" in terminals:
        words.append("a new line")
    return ", ".join(words[:-1]) + " or " * (len(words) > 1) + words[-1] if words else "nothing more"
