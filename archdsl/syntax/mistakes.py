"""Syntax errors in the user's words."""

import re
import unicodedata

from lark import Lark, UnexpectedCharacters, UnexpectedInput, UnexpectedToken

from ..diagnostics import Diagnostic, Source, Span, closest, either

DECLARATIONS = ("network", "block", "let", "table", "train", "from")
LOOKALIKES = {
    "‘": "'",
    "’": "'",
    "“": '"',
    "”": '"',
    "–": "-",
    "—": "-",
    "−": "-",
    "→": "->",
    "、": ",",
    "。": ".",
    "【": "[",
    "】": "]",
}
# Habits from other languages: what the line looks like, and what to write here.
HABITS = {
    r"^\s*(class|def)\b": "a reusable piece is a block: block Name(width) { ... }",
    r"\bnn\.|\btorch\.|\bF\.": "ops have no prefix here: write conv(64, 3), relu or linear(10)",
    r"^\s*import\b": "write from 'file.arch' import Name",
    r"^\s*from\s+\w": "the file's name goes in quotes: from 'vgg.arch' import VGG",
    r"^\s*(return|self)\b": "one tensor flows from step to step, so there is nothing to assign or return",
    r"^\s*(for|if|else|repeat|block|network|train)\b.*:\s*(#.*)?$": "a body goes in braces, not after a colon",
    r"^\s*(}\s*)?elif\b": "write else if",
    r"^\s*(//|/\*)": "a comment starts with #",
    r";": "put steps on separate lines, or join them with ->",
    r"->\s*(#.*)?$": "to continue a chain, start the next line with ->",
    r"=>|>>|\|>": "steps are joined with ->",
    r"&&|\|\||![^=]": "write and, or and not",
    r"^\s*let\s+\w+(\([^)]*\))?\s*=\s*({(?![^}(]*:)|.*->)": (
        "let names a value; to name steps, declare block Name { ... } outside the network, or label them: name: { ... }"
    ),
    r"\w\([^[\]]*\S\s+for\s+\w+\s+in\b": "a comprehension goes in square brackets: sum([2 * n for n in list])",
    r"\b(if|expect)\s[^={(]*[^=!<>]=[^=]": "compare with ==",
    r"\d\s+[x×]\s+\d|\dX\d": "a size has a small x and no spaces: 3x32x32",
}


def explain(parser: Lark, source: Source, problem: UnexpectedInput) -> Diagnostic:
    start = problem.pos_in_stream or 0
    if isinstance(problem, UnexpectedCharacters):
        return _character(Span(source, start, start + 1))
    assert isinstance(problem, UnexpectedToken)
    token, terminals = problem.token, set(problem.accepts or problem.expected)
    is_end = token.type in ("_NL", "$END")
    span = Span(source, start, start + (0 if is_end else len(token)))
    hint = _habit(span) or _guess(span, terminals)
    message = f"unexpected {'end of line' if is_end else repr(str(token))}: expected {_describe(parser, terminals)}"
    return Diagnostic("syntax", message, span, hint)


def _character(span: Span) -> Diagnostic:
    char = span.text
    if char in "'\"":
        return Diagnostic("syntax", "this string has no closing quote", span)
    if char.isascii() and char.isprintable():
        return Diagnostic("syntax", f"unexpected {char!r}", span, _habit(span))
    plain = LOOKALIKES.get(char) or unicodedata.normalize("NFKC", char)
    name = unicodedata.name(char, "control character").lower()
    hint = (
        f"write the plain {'space' if plain == ' ' else plain} instead"
        if plain.isascii() and plain.isprintable()
        else "delete it"
    )
    return Diagnostic("syntax", f"unexpected {name} (U+{ord(char):04X})", span, hint)


def _habit(span: Span) -> str | None:
    line = span.source_line[:500]
    before = span.source.text[max(0, span.start - 500) : span.start]
    # Steps in the braces of a let pass for a dict's key, so the error comes only on a later line.
    if opening := re.search(r"^\s*let\s+\w+\s*=\s*{(?=\s*\n[^:{}]*\Z)", before, re.MULTILINE):
        line = opening[0] if ":" not in line else line
    return next((hint for pattern, hint in HABITS.items() if re.search(pattern, line)), None)


def _guess(span: Span, terminals: set[str]) -> str | None:
    before = span.source.text[max(0, span.start - 200) : span.start].rstrip(" \t")
    if "_NETWORK" in terminals:
        if keyword := closest(span.text, DECLARATIONS):
            return f"did you mean {keyword!r}?"
        return (
            "name a value with let"
            if re.match(r"\w+\s*=", span.source_line.strip())
            else "steps go inside a network or a block"
        )
    if span.text == "=" and re.search(r"(^|[\n{])\s*\w+$", before):
        return "name a value with let name = ..., and label a step with name: ..."
    if span.text == ":" and "EQUAL" in terminals:
        return "a setting takes =, not a colon"
    if span.text == "," and "_NL" in terminals:
        return "use a new line in place of the comma"
    if "COMMA" in terminals and span.text[:1].isalnum():
        return "is a comma missing before this?"
    if span.text[:1].isdigit() and "LPAR" in terminals and "TIMES" not in terminals:
        return "arguments go in parentheses"
    if span.text.isidentifier() and "_NL" in terminals and "LSQB" in terminals and "TIMES" not in terminals:
        return "join two steps with ->, or put each on its own line"
    return None


def _describe(parser: Lark, terminals: set[str]) -> str:
    """What may come next."""
    if "_NETWORK" in terminals:
        return either(DECLARATIONS)
    if "LABEL" in terminals:
        return "a step" if "_REPEAT" in terminals else "a label"
    if "NUMBER" in terminals:
        return "a value"
    words = [
        word
        for name, word in (("NAME", "a name"), ("STRING", "a quoted name"), ("TIMES", "an operator"))
        if name in terminals
    ]
    words = words[:1]
    patterns = {parser.get_terminal(name).pattern.value for name in terminals - {"$END"}}
    signs = ["->", *",=:{|)]}"] if words or "_NL" in terminals else ["->", *",=:({|)]}"]
    words += [
        repr(sign)
        for sign in signs
        if sign in patterns and not (sign == ":" and "TIMES" in terminals and "COMMA" in terminals)
    ]
    words += [
        repr(name[1:].lower()) for name in ("_IMPORT", "_IN", "_ON") if name in terminals and "TIMES" not in terminals
    ]
    if "_NL" in terminals:
        words.append("a new line")
    return either(words) or "nothing more"
