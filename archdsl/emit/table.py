"""Reports as tables: for the terminal, and as JSON, CSV, Markdown, LaTeX and HTML."""

import csv
import io
import json
import re
from collections.abc import Sequence
from html import escape

from rich.cells import cell_len

from ..analysis import Report, Row
from ..analysis.difference import Difference, widest_field
from ..analysis.report import SUMS

HEADINGS = ("Layer", "Op", "Output", "Parameters", "Buffers", "MACs", "Output size", "Kept to train", "Receptive field")
NUMERIC = (3, 4, 5, 6, 7)
SHOWN_NAMES = 8


def aligned(rows: Sequence[Sequence[str]], numeric: Sequence[int] = ()) -> str:
    """Columns under a heading row. rich.table would take a second for a thousand rows, and cut long names."""
    widths = [max(map(cell_len, column)) for column in zip(*rows, strict=True)]

    def line(cells: Sequence[str]) -> str:
        gaps = [" " * (width - cell_len(cell)) for cell, width in zip(cells, widths, strict=True)]
        padded = (
            gap + cell if i in numeric else cell + gap for i, (cell, gap) in enumerate(zip(cells, gaps, strict=True))
        )
        return "  ".join(padded).rstrip()

    return "\n".join(map(line, [rows[0], ["-" * width for width in widths], *rows[1:]]))


def size_in_bytes(count: float) -> str:
    unit = min(3, max(0, (len(str(int(count))) - 1) // 3))
    return f"{count / 1000**unit:,.{min(unit, 1)}f} {('B', 'kB', 'MB', 'GB')[unit]}"


def _dims(dims: tuple[int, ...]) -> str:
    return "x".join(map(str, dims)) or "scalar"


def _cells(report: Report, depth: int | None, batch: int) -> list[list[str]]:
    """The headings, a row for each layer or block, and the totals."""

    def cells(row: Row) -> list[str]:
        counts = [f"{count:,}" if count else "" for count in (row.parameters, row.buffers, row.macs)]
        sizes = [size_in_bytes(batch * size) if size else "" for size in (row.output_bytes, row.kept_bytes)]
        return [row.path, row.op, _dims(row.output), *counts, *sizes, str(row.receptive_field or "")]

    total = report.row(report.network.body)._replace(path="Total", op="", receptive_field=None)
    return [list(HEADINGS), *map(cells, report.rows(depth)), cells(total)]


def _text(report: Report, depth: int | None, batch: int) -> str:
    network, memory = report.network, report.memory(batch)
    ends = (
        " and ".join(str(network.shapes[tensor]) for tensor in end.values())
        for end in (network.inputs, network.outputs)
    )
    return (
        f"{report.name}: {' -> '.join(ends)}\n\n{aligned(_cells(report, depth, batch)[:-1], NUMERIC)}\n\n"
        f"{report.parameters:,} parameters, {report.buffers:,} buffer values, {report.macs:,} MACs a sample\n"
        f"Peak float32 memory at batch {batch}: {size_in_bytes(memory.training)} in training (before the optimiser's "
        f"state), {size_in_bytes(memory.inference)} in inference"
    )


def _csv(report: Report, depth: int | None, batch: int) -> str:
    def text(cell: str) -> str:
        return f"'{cell}" if cell.lstrip().startswith(("=", "+", "-", "@")) else cell  # or a spreadsheet would run it

    out = io.StringIO()
    writer = csv.writer(out, lineterminator="\n")
    writer.writerow(["path", "op", "output", *SUMS, "receptive_field", "global"])
    for row in report.rows(depth):
        field, sizes = row.receptive_field, (batch * row.output_bytes, batch * row.kept_bytes)
        reach = (_dims(field.size), str(field.is_global).lower()) if field else ("", "")
        writer.writerow(
            [text(row.path), row.op, _dims(row.output), row.parameters, row.buffers, row.macs, *sizes, *reach]
        )
    return out.getvalue().removesuffix("\n")


def _markdown(report: Report, depth: int | None, batch: int) -> str:
    rows = [
        [re.sub(r"[\\`*_\[\]<>|&~$!:@#]", r"\\\g<0>", cell) for cell in row] for row in _cells(report, depth, batch)
    ]
    rule = ["---:" if column in NUMERIC else "---" for column in range(len(HEADINGS))]
    return "\n".join(f"| {' | '.join(row)} |" for row in [rows[0], rule, *rows[1:]])


_LATEX_WORDS = {
    "\\": "textbackslash",
    "~": "textasciitilde",
    "^": "textasciicircum",
    "<": "textless",
    ">": "textgreater",
    "|": "textbar",
}
# A bracket or a star at the start of a row would be read as an argument of the line break before it.
_LATEX = str.maketrans(
    {char: f"\\{word}{{}}" for char, word in _LATEX_WORDS.items()}
    | {char: f"\\{char}" for char in "&%$#_{}"}
    | {char: f"{{{char}}}" for char in "[*"}
)


def _latex(report: Report, depth: int | None, batch: int) -> str:
    head, *body, total = (
        " & ".join(cell.translate(_LATEX) for cell in row) + r" \\" for row in _cells(report, depth, batch)
    )
    columns = "".join("r" if column in NUMERIC else "l" for column in range(len(HEADINGS)))
    return "\n".join(
        [
            rf"\begin{{tabular}}{{{columns}}}",
            r"\hline",
            head,
            r"\hline",
            *body,
            r"\hline",
            total,
            r"\hline",
            r"\end{tabular}",
        ]
    )


def html_table(report: Report, depth: int | None, batch: int) -> str:
    def row(cells: list[str], tag: str) -> str:
        aligns = ("right" if column in NUMERIC else "left" for column in range(len(cells)))
        return "".join(
            f'<{tag} style="text-align:{align}">{escape(cell)}</{tag}>'
            for cell, align in zip(cells, aligns, strict=True)
        )

    head, *body = _cells(report, depth, batch)
    # The classes keep a notebook from reading dollar signs as formulas.
    rows = "".join(f"<tr>{cells}</tr>" for cells in [row(head, "th"), *(row(cells, "td") for cells in body)])
    return f'<table class="tex2jax_ignore mathjax_ignore">{rows}</table>'


def _json(report: Report, depth: int | None, batch: int) -> str:
    return json.dumps(report.to_json(depth, batch))


FORMATS = {"table": _text, "json": _json, "csv": _csv, "markdown": _markdown, "latex": _latex}


def difference_text(before: Report, after: Report, change: Difference) -> str:
    def figure(name: str, old: int, new: int) -> list[str]:
        return [
            name,
            f"{old:,}",
            f"{new:,}",
            f"{new - old:+,}" + (f" ({new / old - 1:+.1%})" if old else "") if old != new else "",
        ]

    def listed(title: str, names: list[str]) -> list[str]:
        more = f" and {len(names) - SHOWN_NAMES} more" * (len(names) > SHOWN_NAMES)
        return [f"  {title}: {', '.join(names[:SHOWN_NAMES])}{more}"] if names else []

    reports = before, after
    summary = [
        ["", before.name, after.name, "Change"],
        ["Input", *(str(report.network.input_shape) for report in reports), ""],
        ["Output", *(_dims(report.output) for report in reports), ""],
        figure("Layers", len(before.layers), len(after.layers)),
        figure("Parameters", before.parameters, after.parameters),
        figure("MACs", before.macs, after.macs),
        ["Receptive field", *map(widest_field, reports), ""],
    ]
    edits = [[sign, row.path, caption, _dims(row.output)] for sign, row, caption in change.changes]
    lines = [
        aligned(summary, (1, 2, 3)),
        "",
        aligned([["", "Layer", "Op", "Output"], *edits]) if edits else "The layers are the same.",
        "",
    ]
    layers = len(change.loaded) + len(change.mismatched) + len(change.missing)
    share = f"{change.loaded_parameters:,} of {after.parameters:,} parameters"
    lines.append(f"The first's weights would fill {len(change.loaded)} of the second's {layers} layers: {share}.")
    lines += listed("another shape", change.mismatched) + listed("not in the first", change.missing)
    return "\n".join(lines + listed("not in the second", change.unexpected))
