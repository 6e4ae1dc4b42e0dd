"""A CSV as a spreadsheet saves it: finding its delimiter, its header and its rows, and reading its numbers."""

import csv
import io
import os
import re
import unicodedata
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ..diagnostics import ArchError, error
from .folders import SUFFIXES

DELIMITERS = "\t;,|"  # in a tie the earlier wins, since a comma may be a decimal one
ROWS_TO_LOOK_AT = 200
_REMARK = re.compile(r"# |(grand total|totals?|sum|mean|average|count|notes?|source)\b", re.IGNORECASE)
_ENDINGS = tuple(SUFFIXES)
_NUMBER = re.compile(r"[-+]?(?:\d[\d.,]*|[.,]\d+)(?:[eE][-+]?\d+)?", re.ASCII)
# A spreadsheet's minus sign, and the spaces and apostrophes that group digits.
_PLAIN = str.maketrans({"\u2212": "-", **dict.fromkeys("\u00a0\u202f\u2009'\u2019 ")})
_GROUPED = {mark: re.compile(rf"[-+]?[1-9]\d{{0,2}}(?:[{mark}]\d{{3}})+") for mark in ".,"}


class Table(NamedTuple):
    path: Path
    delimiter: str
    header: list[str]
    columns: list[tuple[str, ...]]
    lines: list[int]  # of each row, in the file
    images: int  # the column that names them
    skipped: list[int]  # the lines around the table, which hold remarks or totals

    def error(self, row: int, message: str, hint: str | None = None) -> ArchError:
        return error("data", f"{self.path}, line {self.lines[row]}: {message}", hint=hint)


def is_image_name(cell: str) -> bool:
    return cell.lower().endswith(_ENDINGS)


def image_path(folder: Path, cell: str) -> Path:
    return folder / cell.replace("\\", "/")


def _reader(text: str, delimiter: str) -> "csv._reader":  # type: ignore[name-defined]
    return csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True)


def _delimiter(text: str, folder: Path) -> str:
    """The one that cuts out the most names of images that exist, or else of any images."""

    def merit(delimiter: str) -> tuple[int, int]:
        rows = [row for row in islice(_reader(text[: 2**16], delimiter), ROWS_TO_LOOK_AT) if len(row) > 1]
        names = [cell.strip() for row in rows for cell in row if is_image_name(cell.strip())]
        return sum(os.path.isfile(image_path(folder, name)) for name in names), len(names)

    return max(DELIMITERS, key=merit)


def _filled(row: tuple[str, ...]) -> int:
    return sum(map(bool, row))


def _is_remark(row: tuple[str, ...]) -> bool:
    first = next(filter(None, row))
    return not any(map(is_image_name, row)) and (_filled(row) == 1 or bool(_REMARK.match(first)))


def read_table(path: Path) -> Table:
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise error("encoding", f"{path} is not UTF-8 text", hint='save it as "CSV UTF-8"') from None
    try:
        reader = _reader(text, delimiter := _delimiter(text, path.parent))
        cleaned = (tuple(map(str.strip, row)) for row in reader)
        rows = [(reader.line_num, row) for row in cleaned if any(row)]
    except csv.Error as problem:
        raise error("data", f"can't read {path}: {problem}", hint="look for a quote that is never closed") from None

    def is_data(row: tuple[str, ...]) -> bool:
        return len(row) > 1 and any(map(is_image_name, row)) and not row[0].startswith("# ")

    first = next((index for index, (_, row) in enumerate(rows) if is_data(row)), None)
    if first is None:
        hint = "it needs a column of image paths with their extensions, such as images/1.jpg, and one of labels"
        raise error("data", f"{path} has no row with an image and a label", hint=hint)
    images = next(column for column, cell in enumerate(rows[first][1]) if is_image_name(cell))
    labelled = [column for column, cell in enumerate(rows[first][1]) if cell and column != images]

    def merit(index: int) -> tuple[int, bool, int]:
        """A title names fewer columns than the header, and a row of units doesn't name that of the images."""
        named = {column for column, cell in enumerate(rows[index][1]) if cell}
        return len(named.intersection(labelled)), images in named, index

    top = max(range(first), key=merit, default=None)
    if top is None or (labelled and not merit(top)[0]):
        raise error("data", f"{path} has no header", hint="name the columns in a row above them, as in image,label")
    header = rows[top][1]
    body = [(line, row) for line, row in rows[top + 1 :] if row != header]
    # A title needs no word, but a row of several cells may be a sample's.
    skipped = [line for line, row in rows[:top] if _filled(row) > 1]
    while _is_remark(body[-1][1]):
        skipped.append(body.pop()[0])
    width = len(header)
    for line, row in body:
        if len(row) > width and any(row[width:]):
            hint = f"put quotes around a cell that holds a {delimiter!r}"
            raise error("data", f"{path}, line {line}: there are more cells than the header's {width}", hint=hint)
    columns = list(zip(*(row[:width] + ("",) * (width - len(row)) for _, row in body), strict=True))
    names = [unicodedata.normalize("NFC", " ".join(name.split())) for name in header]
    return Table(path, delimiter, names, columns, [line for line, _ in body], images, sorted(skipped))


def is_number(cell: str) -> bool:
    return bool(_NUMBER.fullmatch(cell.translate(_PLAIN)))


def _decimal_mark(cell: str) -> str | None:
    """The mark that this number shows the file to use, if it shows any."""
    marks = [mark for mark in ".," if mark in cell]
    if len(marks) != 1:
        return max(marks, key=cell.rfind, default=None)
    if cell.count(marks[0]) > 1:
        return ",."[marks[0] == ","]
    return None if _GROUPED[marks[0]].fullmatch(cell) else marks[0]


def read_numbers(table: Table, wanted: list[int]) -> np.ndarray:
    """The wanted columns side by side. 1,234 is read as the column's other numbers are, or else as the file's."""
    texts = [[cell.translate(_PLAIN) for cell in table.columns[column]] for column in wanted]
    shown = [{_decimal_mark(cell) for cell in cells} - {None} for cells in texts]
    values = np.empty((len(table.lines), len(wanted)))
    for index, (column, cells) in enumerate(zip(wanted, texts, strict=True)):
        name, marks = table.header[column], shown[index] or set().union(*shown)
        for row, cell in enumerate(cells):
            if not _NUMBER.fullmatch(cell):
                message = f"{table.columns[column][row]!r}, under {name!r}, is not a number"
                raise table.error(row, message, "write plain numbers, and put any unit in the header")
            if "," in cell or "." in cell:
                mark = _decimal_mark(cell) or _likely_mark(cell, marks, table.delimiter)
                whole, _, fraction = cell.partition(mark or ".")
                other = "," if mark == "." else "."
                if not mark or other in fraction or mark in fraction or not _is_grouped_well(whole, other):
                    message = f"{table.columns[column][row]!r}, under {name!r}, can be read in two ways"
                    raise table.error(row, message, "save the numbers without thousands separators, as in 1234.5")
                cell = f"{whole.replace(other, '')}.{fraction}" if fraction else whole.replace(other, "")
            values[row, index] = float(cell)
    if not np.isfinite(values).all():
        raise table.error(int(np.isinf(values).any(1).argmax()), "a number is too large")
    return values


def _is_grouped_well(whole: str, mark: str) -> bool:
    return mark not in whole or bool(_GROUPED[mark].fullmatch(whole))


def _likely_mark(cell: str, marks: set[str | None], delimiter: str) -> str | None:
    """For a number such as 1,234 or 1.234."""
    if len(marks) == 1:
        return next(iter(marks))
    usual = "," if delimiter == ";" else "."
    return usual if usual in cell else None
