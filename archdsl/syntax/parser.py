"""The LALR parser and its newline rule."""

import re
from collections.abc import Iterator
from functools import cache
from itertools import pairwise
from pathlib import Path
from typing import Any

from lark import Lark, Token, Tree, UnexpectedInput
from lark.lark import PostLex

from ..diagnostics import ArchError, Diagnostic, Source, Span
from ..support.files import cache_folder
from .mistakes import explain

GRAMMAR = Path(__file__).with_name("grammar.lark")
MAX_BRACKETS = 50
MAX_ERRORS, MAX_RETRIED_TEXT = 10, 200_000
KEYWORDS = tuple(re.findall(r"^_[A-Z]+\.2: /(\w+)", GRAMMAR.read_text(encoding="utf-8"), re.MULTILINE))
CLOSERS = {"(": ")", "[": "]", "{": "}"}


class Node(Tree[Any]):
    """A rule of the grammar. What its children are, tokens, nodes or None, depends on the rule."""

    children: list[Any]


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
        tree_class=Node,
        **options,
    )


@cache
def _parser(keep_all_tokens: bool = False) -> Lark:
    return build_parser(
        keep_all_tokens=keep_all_tokens, cache=str(cache_folder("parser") / f"grammar{keep_all_tokens:d}")
    )


def parse_file(source: Source) -> list[Node]:
    """The declarations of a spec."""
    return _parse(source, "start", _parser()).children


def parse_with_tokens(source: Source) -> Node:
    """The whole tree, with its keywords and punctuation."""
    return _parse(source, "start", _parser(keep_all_tokens=True))


def parse_expression(source: Source) -> Node:
    return _parse(source, "fragment", _parser()).children[0]


def string_value(token: str) -> str:
    """The text of a string token. A backslash escapes a quote or itself, and is otherwise kept."""
    return re.sub(r"""\\(['"\\])""", r"\1", token[1:-1])


def split_at_commas(text: str) -> list[str]:
    """The expressions of a list that has no brackets around it."""
    depth, cuts = 0, [-1]
    for position, char in enumerate(_code_only(text)):
        depth += (char in CLOSERS) - (char in CLOSERS.values())
        if char == "," and not depth:
            cuts.append(position)
    return [text[start + 1 : end].strip() for start, end in pairwise([*cuts, len(text)])]


def _code_only(text: str) -> str:
    """With blanks in place of its strings and comments."""
    return re.sub(r""""(\\.|[^"\\\n])*"|'(\\.|[^'\\\n])*'|#.*""", lambda match: " " * len(match[0]), text)


def _parse(source: Source, start: str, parser: Lark) -> Node:
    """After an error it blanks that line and tries again, to report the errors of later lines too."""
    text, found = source.text, list[Diagnostic]()
    while len(found) < MAX_ERRORS and len(found) * len(text) < MAX_RETRIED_TEXT:
        try:
            tree: Any = parser.parse(text, start)
        except _BracketError as problem:
            token, message = problem.args
            found.append(Diagnostic("syntax", message, Span(source, token.start_pos, token.end_pos)))
            break
        except UnexpectedInput as problem:
            found.append(_unclosed(source, text, problem) or explain(parser, source, problem))
        else:
            if not found:
                return tree
            break
        span = found[-1].span
        assert span
        first, line = span.start - span.column + 1, span.source_line
        # Unless the line stands alone, what followed would be errors of our own making.
        is_alone = all(line.count(a) == line.count(b) for a, b in CLOSERS.items())
        if (
            not (is_alone and line.strip())
            or start != "start"
            or line.rstrip().endswith(":")
            or _is_in_brackets(text[:first])
            or re.search(r"=\s*{\s*\Z", text[max(0, first - 200) : first])
        ):
            break
        if text[first + len(line) :].lstrip().startswith(("->", "else", "{")):
            break
        text = text[:first] + " " * len(line) + text[first + len(line) :]
    raise ArchError(*found)


def _unclosed(source: Source, text: str, problem: UnexpectedInput) -> Diagnostic | None:
    """A missing ) or ] shows only lines later, since lines go on inside brackets. Point at its cause."""
    code = _code_only(text)
    opened: list[int] = []
    for match in re.finditer(r"[][(){}]", code):
        if match[0] in CLOSERS:
            opened.append(match.start())
        elif opened and match[0] == CLOSERS[code[opened[-1]]]:
            opened.pop()
        else:
            break
    if opened and code[opened[-1]] != "{" and "\n" in code[opened[-1] : problem.pos_in_stream]:
        return Diagnostic(
            "syntax", f"this '{code[opened[-1]]}' is never closed", Span(source, opened[-1], opened[-1] + 1)
        )
    return None


def _is_in_brackets(text: str) -> bool:
    return text.count("(") + text.count("[") > text.count(")") + text.count("]")
