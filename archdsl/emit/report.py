"""The output of `analyze` and `diff`."""

import json
from collections.abc import Sequence
from textwrap import fill
from typing import NamedTuple

from rich.cells import cell_len

from ..analysis import Report, Row
from ..analysis.difference import Difference, widest_field
from ..analysis.report import SUMS
from ..ir import dims_text
from .table import GUTTER, aligned, csv_table, html_table, latex_table, markdown_table, shortened, size_in_bytes

HEADINGS = {
    "path": "Layer",
    "op": "Op",
    "output": "Output",
    "parameters": "Parameters",
    "buffers": "Buffers",
    "macs": "MACs",
    "output_bytes": "Output size",
    "kept_bytes": "Kept to train",
    "receptive_field": "Receptive field",
}
# What a table gives up to fit the terminal, in this order. A number is how short the paths may become.
SACRIFICES = ("buffers", "output_bytes", "kept_bytes", 32, "receptive_field", 16, "op", "macs", 8, "output")
SHOWN_NAMES = 8


class View(NamedTuple):
    """What to show of a report. With no `columns`, all that fit in `width`."""

    depth: int | None = None
    batch: int = 1
    columns: Sequence[str] = ()
    width: int | None = None

    @property
    def names(self) -> list[str]:
        return list(self.columns or HEADINGS)


def _columns(report: Report, view: View) -> dict[str, list[str]]:
    """For each column its heading, a cell for each layer or block, and the total."""

    def cell(row: Row, name: str) -> str:
        value = getattr(row, name)
        if name in SUMS:
            return "" if not value else size_in_bytes(view.batch * value) if name.endswith("bytes") else f"{value:,}"
        return dims_text(value) if name == "output" else row.field_text if name == "receptive_field" else value

    total = report.row(report.network.body)._replace(path="Total", op="", receptive_field=None, field_is_unknown=False)
    rows = [*report.rows(view.depth), total]
    return {name: [HEADINGS[name], *(cell(row, name) for row in rows)] for name in view.names}


def _table(columns: dict[str, list[str]]) -> tuple[list[Sequence[str]], list[int]]:
    """The rows, and which columns hold numbers."""
    return list(zip(*columns.values(), strict=True)), [index for index, name in enumerate(columns) if name in SUMS]


def _fitted(columns: dict[str, list[str]], view: View) -> dict[str, list[str]]:
    """Columns that were asked for all stay."""
    if not view.width:
        return columns
    widths = {name: max(map(cell_len, cells)) for name, cells in columns.items()}

    def spare() -> int:
        return (view.width or 0) + len(GUTTER) - sum(width + len(GUTTER) for width in widths.values())

    for sacrifice in SACRIFICES:
        if spare() >= 0:
            break
        if isinstance(sacrifice, str) and not view.columns:
            del widths[sacrifice]
        elif isinstance(sacrifice, int) and "path" in widths:
            widths["path"] = min(widths["path"], sacrifice)
    if "path" in widths:
        widths["path"] += max(0, spare())
    return {name: [shortened(cell, width) for cell in columns[name]] for name, width in widths.items()}


def _text(report: Report, view: View) -> str:
    columns = _fitted({name: cells[:-1] for name, cells in _columns(report, view).items()}, view)
    memory, left_out = report.memory(view.batch), [name for name in view.names if name not in columns]
    lines = [
        f"{report.name}: {' -> '.join(report.network.ends)}",
        f"{report.parameters:,} parameters, {report.buffers:,} buffer values, {report.macs:,} MACs a sample",
        f"Peak float32 memory at batch {view.batch}: {size_in_bytes(memory.training)} in training (before the "
        f"optimiser's state), {size_in_bytes(memory.inference)} in inference",
    ]
    if left_out:
        lines.append(f"Too wide to show: {', '.join(left_out)}. Choose with --columns.")
    title, *totals = (fill(line, view.width) if view.width else line for line in lines)
    return "\n".join([title, "", aligned(*_table(columns)), "", *totals])


def _csv(report: Report, view: View) -> str:
    def cells(row: Row) -> dict[str, object]:
        field = row.receptive_field
        return row._asdict() | {
            "output": dims_text(row.output),
            "output_bytes": view.batch * row.output_bytes,
            "kept_bytes": view.batch * row.kept_bytes,
            "receptive_field": dims_text(field.size) if field else row.field_text,
            "global": str(field.is_global).lower() if field else "",
        }

    names = [*view.names, "global"] if "receptive_field" in view.names else view.names
    return csv_table([names, *([row[name] for name in names] for row in map(cells, report.rows(view.depth)))])


def _markdown(report: Report, view: View) -> str:
    return markdown_table(*_table(_columns(report, view)))


def _latex(report: Report, view: View) -> str:
    rows, numeric = _table(_columns(report, view))
    return latex_table(rows[:-1], numeric, rows[-1:])


def report_html(report: Report, depth: int | None) -> str:
    return html_table(*_table(_columns(report, View(depth))))


def _json(report: Report, view: View) -> str:
    found = report.to_json(view.depth, view.batch)
    if view.columns:
        layers = (row.to_json() for row in report.rows(view.depth))
        found["layers"] = [{name: layer[name] for name in view.columns} for layer in layers]
    return json.dumps(found)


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
        more = f" and {len(names) - SHOWN_NAMES} more" if len(names) > SHOWN_NAMES else ""
        return [f"  {title}: {', '.join(names[:SHOWN_NAMES])}{more}"] if names else []

    reports = before, after
    summary = [
        ["", before.name, after.name, "Change"],
        ["Input", *(str(report.network.input_shape) for report in reports), ""],
        ["Output", *(dims_text(report.output) for report in reports), ""],
        figure("Layers", len(before.layers), len(after.layers)),
        figure("Parameters", before.parameters, after.parameters),
        figure("MACs", before.macs, after.macs),
        ["Receptive field", *map(widest_field, reports), ""],
    ]
    edits = [[sign, row.path, caption, dims_text(row.output)] for sign, row, caption in change.changes]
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
