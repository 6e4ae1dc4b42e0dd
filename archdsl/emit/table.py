"""Rows of text as a table: for the terminal, and as CSV, Markdown, LaTeX and HTML. The first row has the headings."""

import csv
import io
import re
from collections.abc import Container, Iterable, Sequence
from html import escape

from rich.cells import cell_len, set_cell_size

Rows = Sequence[Sequence[str]]
GUTTER = "  "

_LATEX_COMMANDS = {
    "\\": "textbackslash",
    "~": "textasciitilde",
    "^": "textasciicircum",
    "<": "textless",
    ">": "textgreater",
    "|": "textbar",
}
# A bracket or a star at the start of a row would be read as an argument of the line break before it.
_LATEX = str.maketrans(
    {char: f"\\{word}{{}}" for char, word in _LATEX_COMMANDS.items()}
    | {char: f"\\{char}" for char in "&%$#_{}"}
    | {char: f"{{{char}}}" for char in "[*"}
    | {"±": r"$\pm$"}
)


def size_in_bytes(count: float) -> str:
    unit = min(3, max(0, (len(str(int(count))) - 1) // 3))
    return f"{count / 1000**unit:,.{min(unit, 1)}f} {('B', 'kB', 'MB', 'GB')[unit]}"


def duration(seconds: float) -> str:
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes // 60}:{minutes % 60:02}:{rest:02}"


def aligned(rows: Rows, numeric: Container[int] = ()) -> str:
    """rich.table would take a second for a thousand rows, and cut long names."""
    widths = [max(map(cell_len, column)) for column in zip(*rows, strict=True)]

    def line(cells: Sequence[str]) -> str:
        gaps = [" " * (width - cell_len(cell)) for cell, width in zip(cells, widths, strict=True)]
        padded = (
            gap + cell if i in numeric else cell + gap for i, (cell, gap) in enumerate(zip(cells, gaps, strict=True))
        )
        return GUTTER.join(padded).rstrip()

    return "\n".join(map(line, [rows[0], ["-" * width for width in widths], *rows[1:]]))


def shortened(text: str, width: int) -> str:
    """Without its start, since the end of a path says most."""
    if cell_len(text) <= width:
        return text
    return "..." + set_cell_size(text[::-1], width - 3)[::-1]


def csv_table(rows: Iterable[Iterable[object]]) -> str:
    def inert(cell: object) -> object:
        is_formula = isinstance(cell, str) and cell.lstrip().startswith(("=", "+", "-", "@"))
        return f"'{cell}" if is_formula and not re.fullmatch(r"[-+][\d.]+(e[-+]?\d+)?", str(cell)) else cell

    out = io.StringIO()
    csv.writer(out, lineterminator="\n").writerows(map(inert, row) for row in rows)
    return out.getvalue().removesuffix("\n")


def markdown_table(rows: Rows, numeric: Container[int]) -> str:
    head, *body = ([re.sub(r"[\\`*_\[\]<>|&~$!@#]|(?<!\d):", r"\\\g<0>", cell) for cell in row] for row in rows)
    rule = ["---:" if column in numeric else "---" for column in range(len(head))]
    return "\n".join(f"| {' | '.join(row)} |" for row in [head, rule, *body])


def latex_table(rows: Rows, numeric: Container[int], totals: Rows = ()) -> str:
    columns = "".join("r" if column in numeric else "l" for column in range(len(rows[0])))
    lines = [r"% needs \usepackage{booktabs}", rf"\begin{{tabular}}{{{columns}}}"]
    for rule, part in ((r"\toprule", rows[:1]), (r"\midrule", rows[1:]), (r"\midrule", totals)):
        if part:
            lines += [rule, *(" & ".join(cell.translate(_LATEX) for cell in row) + r" \\" for row in part)]
    return "\n".join([*lines, r"\bottomrule", r"\end{tabular}"])


def html_table(rows: Rows, numeric: Container[int]) -> str:
    def row(cells: Sequence[str], tag: str) -> str:
        return "".join(
            f'<{tag} style="text-align:{"right" if column in numeric else "left"}">{escape(cell)}</{tag}>'
            for column, cell in enumerate(cells)
        )

    lines = "".join(f"<tr>{cells}</tr>" for cells in [row(rows[0], "th"), *(row(cells, "td") for cells in rows[1:])])
    # The classes keep a notebook from reading dollar signs as formulas.
    return f'<table class="tex2jax_ignore mathjax_ignore">{lines}</table>'
