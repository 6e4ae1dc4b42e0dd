"""One style for specs. It settles spaces, indents and tables, and keeps the author's comments and line breaks."""

from collections.abc import Iterator
from itertools import accumulate, groupby, zip_longest
from typing import Any, NamedTuple

from rich.cells import cell_len

from ..diagnostics import Source
from .parser import CLOSERS, Node, parse_with_tokens

INDENT = "    "
DICTS = ("dictionary", "dict_comprehension")


class Word(NamedTuple):
    text: str
    rule: str  # of the grammar, that it stands in
    start: int
    end: int


class Line(NamedTuple):
    words: list[Word]
    comment: str
    is_rule: bool  # a table's |---|---|


def _words(tree: Node) -> Iterator[Word]:
    pending: list[tuple[Any, str]] = [(tree, "")]
    while pending:
        item, rule = pending.pop()
        if isinstance(item, Node):
            pending += [(child, str(item.data)) for child in reversed(item.children)]
        elif item is not None and item.type != "_NL":
            yield Word(str(item), rule, item.start_pos, item.end_pos)


def _lines(source: Source) -> Iterator[Line]:
    words, index, start = list(_words(parse_with_tokens(source))), 0, 0
    for text in source.text.split("\n"):
        end, first = start + len(text), index
        while index < len(words) and words[index].start < end:
            index += 1
        # Whatever follows the last word is a comment, or a rule that the grammar ignores.
        rest, mark, comment = source.text[words[index - 1].end if index > first else start : end].partition("#")
        yield Line(words[first:index], (mark + comment).rstrip(), index == first and bool(rest.strip()))
        start = end + 1


def _touch(left: Word, right: Word) -> bool:
    if left.rule == "row" or right.rule == "row":
        return False
    return (
        left.text in ("(", "[", ".", "@")
        or right.text in (")", "]", ",", ":", ".")
        or (left.text in ("+", "-") and left.rule == "signed")
        or (left.text == ":" and left.rule == "slice")
        or (left.text == "{" and (left.rule in DICTS or right.text == "}"))
        or (right.text == "}" and right.rule in DICTS)
        or (right.text, right.rule) in (("(", "arguments"), ("(", "parameters"), ("[", "index"))
    ) and not (left.rule == "number" and right.text == ".")


def _joined(words: list[Word]) -> str:
    return "".join(
        word.text if index == 0 or _touch(words[index - 1], word) else f" {word.text}"
        for index, word in enumerate(words)
    )


def _cells(line: Line) -> list[str] | None:
    """The cells of a line that is one whole row of a table."""
    words = line.words
    if len(words) < 3 or not all(word.text == "|" for word in (words[0], words[-1])):
        return None
    return [_joined(list(cell)) for is_bar, cell in groupby(words, lambda word: word.text == "|") if not is_bar]


def formatted(source: Source) -> str:
    """Raises `ArchError` if the text doesn't parse."""
    lines = list(_lines(source))
    tables = list(accumulate(int(any(word.rule == "table" for word in line.words)) for line in lines))
    widths: dict[int, list[int]] = {}
    for table, line in zip(tables, lines, strict=True):
        sizes = map(cell_len, _cells(line) or ())
        widths[table] = [max(pair) for pair in zip_longest(widths.get(table, ()), sizes, fillvalue=0)]
    out: list[str] = []
    opened: list[int] = []  # for each open bracket, the depth of its line
    follows_opener = True
    for table, line in zip(tables, lines, strict=True):
        first = line.words[0].text if line.words else ""
        if not (line.words or line.comment or line.is_rule):
            if not follows_opener and out[-1]:
                out.append("")
            continue
        is_closing = first in CLOSERS.values()
        depth = (opened[-1] + (not is_closing) if opened else 0) + (first == "->")
        if is_closing and not out[-1]:
            out.pop()
        code = _joined(line.words)
        if line.is_rule:
            code = "|" + "".join(f"{'-' * (width + 2)}|" for width in widths[table] or [1])
        elif cells := _cells(line):
            code = "|" + "".join(
                f" {cell}{' ' * (width - cell_len(cell))} |" for cell, width in zip(cells, widths[table], strict=False)
            )
        out.append(INDENT * depth + "  ".join(filter(None, (code, line.comment))))
        for word in line.words:
            if word.text in CLOSERS:
                opened.append(depth)
            elif word.text in CLOSERS.values():
                depth = min(depth, opened.pop())
        follows_opener = bool(line.words) and line.words[-1].text in CLOSERS
    return "\n".join(out).rstrip("\n") + "\n" if out else ""
