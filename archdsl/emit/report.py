"""The output of `analyze` and `diff`."""

import json

from ..analysis import Report, Row
from ..analysis.difference import Difference, widest_field
from ..analysis.report import SUMS
from ..ir import dims_text
from .table import aligned, csv_table, html_table, latex_table, markdown_table, size_in_bytes

HEADINGS = ("Layer", "Op", "Output", "Parameters", "Buffers", "MACs", "Output size", "Kept to train", "Receptive field")
NUMERIC = (3, 4, 5, 6, 7)
SHOWN_NAMES = 8


def _cells(report: Report, depth: int | None, batch: int) -> list[list[str]]:
    """The headings, a row for each layer or block, and the totals."""

    def cells(row: Row) -> list[str]:
        counts = [f"{count:,}" if count else "" for count in (row.parameters, row.buffers, row.macs)]
        sizes = [size_in_bytes(batch * size) if size else "" for size in (row.output_bytes, row.kept_bytes)]
        return [row.path, row.op, dims_text(row.output), *counts, *sizes, row.field_text]

    total = report.row(report.network.body)._replace(path="Total", op="", receptive_field=None, field_is_unknown=False)
    return [list(HEADINGS), *map(cells, report.rows(depth)), cells(total)]


def _text(report: Report, depth: int | None, batch: int) -> str:
    memory, table = report.memory(batch), aligned(_cells(report, depth, batch)[:-1], NUMERIC)
    return (
        f"{report.name}: {' -> '.join(report.network.ends)}\n\n{table}\n\n"
        f"{report.parameters:,} parameters, {report.buffers:,} buffer values, {report.macs:,} MACs a sample\n"
        f"Peak float32 memory at batch {batch}: {size_in_bytes(memory.training)} in training (before the optimiser's "
        f"state), {size_in_bytes(memory.inference)} in inference"
    )


def _csv(report: Report, depth: int | None, batch: int) -> str:
    def cells(row: Row) -> list[object]:
        field, sizes = row.receptive_field, (batch * row.output_bytes, batch * row.kept_bytes)
        reach = (dims_text(field.size), str(field.is_global).lower()) if field else (row.field_text, "")
        return [row.path, row.op, dims_text(row.output), row.parameters, row.buffers, row.macs, *sizes, *reach]

    return csv_table([["path", "op", "output", *SUMS, "receptive_field", "global"], *map(cells, report.rows(depth))])


def _markdown(report: Report, depth: int | None, batch: int) -> str:
    return markdown_table(_cells(report, depth, batch), NUMERIC)


def _latex(report: Report, depth: int | None, batch: int) -> str:
    *rows, total = _cells(report, depth, batch)
    return latex_table(rows, NUMERIC, [total])


def report_html(report: Report, depth: int | None) -> str:
    return html_table(_cells(report, depth, 1), NUMERIC)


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
