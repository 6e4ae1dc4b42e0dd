"""A report as a table for the terminal."""

from collections.abc import Sequence

from rich.cells import cell_len

from ..analysis import Report, Row

HEADINGS = ("Layer", "Op", "Output", "Parameters", "MACs", "Memory", "Receptive field")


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


def _cells(row: Row) -> list[str]:
    counts = [f"{count:,}" if count else "" for count in (row.parameters, row.macs)]
    return [
        row.path,
        row.op,
        _dims(row.output),
        *counts,
        size_in_bytes(row.output_bytes),
        str(row.receptive_field or ""),
    ]


def report_table(report: Report, depth: int | None = None) -> str:
    table = aligned([HEADINGS, *map(_cells, report.rows(depth))], numeric=(3, 4, 5))
    return (
        f"{report.name}: {_dims(report.input)} -> {_dims(report.output)}\n\n{table}\n\n"
        f"{report.parameters:,} parameters, {report.macs:,} MACs and "
        f"{size_in_bytes(report.output_bytes)} of float32 layer outputs for one sample"
    )
