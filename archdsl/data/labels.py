"""Data sets whose labels are in a table: which columns hold them, and what task they are for."""

import os
import re
import unicodedata
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from ..diagnostics import ArchError, error, suggest
from ..support.garbage import uncollected
from .folders import split_called
from .samples import CLASSIFICATION, MULTILABEL, REGRESSION, TRAIN, DataSet, Samples, listed
from .tables import Table, image_path, is_image_name, is_number, read_numbers, read_table

SPLIT, GROUP = "split", "group"
FLAGS = {"true": 1, "yes": 1, "false": 0, "no": 0}
MISSING = frozenset({"", "-", "?", "n/a", "#n/a", "na", "nan", "null", "\\n", "#ref!", "#value!", "#div/0!"})
_NO_LABEL = re.compile(
    r"|#|id|index|no\.?|unnamed: \d+|.*[_ ]id|notes?|remarks?|comments?|description|url", re.IGNORECASE
)
_LABEL = re.compile(r"(labels?|class|tags|target)([_ ]name)?", re.IGNORECASE)
_CLASS_ID = re.compile(r"(class|label|category)[_ ]id", re.IGNORECASE)
_ZERO_OR_ONE = re.compile(r"([01])([.,]0*)?(e[-+]?0+)?")
_SEPARATORS = re.compile(r"[;|,]")

Labels = tuple[str, list[str], np.ndarray]  # the task, the names of the outputs, and each row's label


@uncollected()
def read_labels(path: Path, task: str | None, targets: tuple[str, ...]) -> DataSet:
    table = read_table(path)
    special = {name.lower(): column for column, name in enumerate(table.header) if name.lower() in (SPLIT, GROUP)}
    wanted, unused = _label_columns(table, targets, [table.images, *special.values()])
    images = _images(table)
    task, classes, labels = _labels(table, wanted, task)
    splits = _splits(table, special.get(SPLIT))
    groups = _groups(table, special[GROUP], splits) if GROUP in special else None
    rows = _distinct_rows(table, images, labels, splits)
    warnings = [f"left out the columns {listed([repr(name) for name in unused])}"] if unused else []
    if task == MULTILABEL and (
        blank := [table.lines[row] for row, cell in enumerate(table.columns[wanted[0]]) if not cell]
    ):
        warnings.append(f"an empty cell is read as no tags, on lines {listed(blank)}")
    if table.skipped:
        warnings.append(f"left out the lines around the table, which name no image: {listed(table.skipped)}")
    if len(rows) < len(images):
        warnings.append(f"left out {len(images) - len(rows):,} rows that repeat earlier ones")
    whole = Samples(images, labels, groups=groups)
    by_split = {name: whole.take(rows[splits[rows] == name]) for name in dict.fromkeys(splits.tolist())}
    return DataSet(path.name, classes, by_split, path.parent, task, path, tuple(warnings))


def _label_columns(table: Table, targets: tuple[str, ...], taken: list[int]) -> tuple[list[int], list[str]]:
    """Their numbers, and the names of the columns that are left out."""
    others = [column for column in range(len(table.header)) if column not in taken]
    free = [column for column in others if any(table.columns[column])]
    names = [table.header[column] for column in free]
    if targets:
        if unknown := [name for name in targets if name not in names]:
            raise error("data", f"{table.path} has no column {unknown[0]!r}", hint=suggest(unknown[0], names))
        wanted = [free[names.index(name)] for name in targets]
    else:
        wanted = [column for column in free if not _NO_LABEL.fullmatch(table.header[column])]
        called = [column for column in free if _LABEL.fullmatch(table.header[column])]
        # Among columns of flags, "label" may be just another tag.
        if len(called) == 1 and any(_kind(table.columns[column]) != "flags" for column in wanted):
            wanted = called
        wanted = wanted or [column for column in free if _CLASS_ID.fullmatch(table.header[column])]
    if not wanted:
        hint = f"to use a column that looks like an id, set train.targets=[{names[0]!r}]" if names else None
        raise error("data", f"{table.path} has no column of labels", hint=hint)
    if twice := [table.header[column] for column in wanted if names.count(table.header[column]) > 1]:
        raise error("data", f"{table.path} has two columns called {twice[0]!r}")
    for column in wanted:
        if is_image_name(table.columns[column][0]):
            hint = "masks go in a folder `masks` beside `images`; for labels, pick the columns with train.targets"
            raise error("data", f"{table.path} has a second column of images, {table.header[column]!r}", hint=hint)
    unused = [
        table.header[column] for column in others if column not in wanted and (column in free or table.header[column])
    ]
    return wanted, [] if targets else unused


def _images(table: Table) -> list[Path]:
    cells, folder = table.columns[table.images], table.path.parent
    if "" in cells:
        raise table.error(cells.index(""), "the row names no image")
    paths = [image_path(folder, cell) for cell in cells]
    missing = []
    for row in (row for row, path in enumerate(paths) if not os.path.isfile(path)):
        # macOS stores accents decomposed, and other systems don't.
        forms = (image_path(folder, unicodedata.normalize(form, cells[row])) for form in ("NFC", "NFD"))
        if found := next(filter(os.path.isfile, forms), None) if not cells[row].isascii() else None:
            paths[row] = found
        else:
            missing.append(f"{cells[row]} (line {table.lines[row]})")
    if missing:
        message = f"{len(missing):,} of the {len(cells):,} images in {table.path} are missing: {listed(missing)}"
        raise error("data", message, hint=f"the paths start from {folder}")
    return paths


def _ambiguous(table: Table, what: str, *tasks: str) -> ArchError:
    hint = f"say which in the recipe, or with {' or '.join(f'--set train.task={task}' for task in tasks)}"
    return error("task", f"in {table.path}, {what}", hint=hint)


def _require_filled(table: Table, column: int, missing: frozenset[str] = MISSING) -> None:
    cells = table.columns[column]
    if absent := {cell for cell in set(cells) if cell.lower() in missing}:
        rows = [row for row, cell in enumerate(cells) if cell in absent]
        others = f", nor on lines {listed([table.lines[row] for row in rows[1:]])}" if rows[1:] else ""
        message = f"{table.columns[table.images][rows[0]]} has no value under {table.header[column]!r}{others}"
        raise table.error(rows[0], message, "fill it in, or remove the row")


def _flag(cell: str) -> int:
    """0 or 1, or else -1."""
    match = _ZERO_OR_ONE.fullmatch(cell.lower())
    return int(match[1]) if match else FLAGS.get(cell.lower(), -1)


def _kind(cells: Sequence[str]) -> str:
    distinct = {cell for cell in set(cells) if cell.lower() not in MISSING}
    if all(_flag(cell) >= 0 for cell in distinct):
        return "flags"
    # One "12 kg" among numbers is a mistake, and not a class.
    is_numeric = 2 * sum(map(is_number, distinct)) > len(distinct)
    has_units = len(distinct) > 2 and all(is_number(cell.strip("%$€£¥°")) for cell in distinct)
    return "numbers" if is_numeric or has_units else "text"


def _labels(table: Table, wanted: list[int], task: str | None) -> Labels:
    names, kinds = [table.header[column] for column in wanted], {_kind(table.columns[column]) for column in wanted}
    if task not in (None, CLASSIFICATION, MULTILABEL, REGRESSION):
        raise error("data", f"the task is {task}, which needs folders of images and masks, and not a table")
    if len(wanted) == 1 and task != REGRESSION and (task or kinds != {"numbers"}):
        if task == MULTILABEL and kinds == {"flags"}:
            return MULTILABEL, names, _flags(table, wanted)
        return _from_names(table, wanted[0], task)
    if task != REGRESSION and kinds == {"flags"}:
        flags = _flags(table, wanted)
        if task != CLASSIFICATION:
            return MULTILABEL, names, flags
        if len(wrong := (flags.sum(1) != 1).nonzero()[0]):
            raise table.error(int(wrong[0]), "for classification, a row must have a 1 in exactly one column")
        return CLASSIFICATION, names, flags.argmax(1)
    if task != REGRESSION and (task or kinds != {"numbers"}):
        # Among flags, a stray cell is a mistake that can be named.
        is_stray = all(2 * sum(_flag(cell) >= 0 for cell in table.columns[c]) > len(table.lines) for c in wanted)
        for column in wanted if task == MULTILABEL or is_stray else ():
            _flags(table, [column])
        hint = f'pick them in the recipe, or with --set "train.targets=[{names[-1]!r}]"'
        raise error(
            "task", f"{table.path} doesn't say which of {listed([*map(repr, names)])} are the labels", hint=hint
        )
    for column in wanted:
        _require_filled(table, column)
    values = read_numbers(table, wanted)
    if not task and (values == values.round()).all():
        other = CLASSIFICATION if len(wanted) == 1 else MULTILABEL
        raise _ambiguous(table, f"the whole numbers under {listed(names)} may be classes or amounts", other, REGRESSION)
    return REGRESSION, names, values


def _flags(table: Table, wanted: list[int]) -> np.ndarray:
    flags = np.empty((len(table.lines), len(wanted)), np.uint8)
    for index, column in enumerate(wanted):
        _require_filled(table, column)
        cells = table.columns[column]
        meanings = {cell: _flag(cell) for cell in dict.fromkeys(cells)}
        if wrong := [cell for cell, meaning in meanings.items() if meaning < 0]:
            raise table.error(cells.index(wrong[0]), f"{wrong[0]!r}, under {table.header[column]!r}, is not 0 or 1")
        flags[:, index] = [meanings[cell] for cell in cells]
    return flags


def _tidy(name: str) -> str:
    name = unicodedata.normalize("NFC", " ".join(name.split()))
    return re.sub(r"^(\d+)[.,]0+$", r"\1", name)  # pandas writes 3.0 for 3


def _tags(cell: str, by_spaces: bool) -> list[str]:
    parts = cell.split() if by_spaces else _SEPARATORS.split(cell.removeprefix("[").removesuffix("]"))
    return [name for part in parts if (name := _tidy(part.strip().strip("'\"")))]


def _are_lists(table: Table, column: int, distinct: list[str]) -> bool:
    """A class's own name may hold a comma or a space. In lists, a name comes again in other company."""
    what = f"the cells under {table.header[column]!r} may be names of classes or lists of tags"
    if any(_SEPARATORS.search(cell) for cell in distinct) or all(cell.startswith("[") for cell in distinct):
        lists = [_tags(cell, False) for cell in distinct]
        uses = Counter(name for names in lists for name in set(names))
        recurs = any(uses[name] > 1 for names in lists if len(names) > 1 for name in names)
        has_lone_name = any(len(names) == 1 and uses[names[0]] > 1 for names in lists)
        if has_lone_name or (recurs and any(mark in cell for cell in distinct for mark in ";|[")):
            return True
        raise _ambiguous(table, what, CLASSIFICATION, MULTILABEL)
    alone = set(distinct)
    if any(" " in cell and alone.issuperset(cell.split()) for cell in distinct):
        raise _ambiguous(table, what, CLASSIFICATION, MULTILABEL)
    return False


def _from_names(table: Table, column: int, task: str | None) -> Labels:
    cells = table.columns[column]
    distinct = [cell for cell in dict.fromkeys(cells) if cell]
    has_lists = task == MULTILABEL or (not task and _kind(distinct) != "flags" and _are_lists(table, column, distinct))
    by_spaces = not any(_SEPARATORS.search(cell) or cell.startswith("[") for cell in distinct)
    # An empty list is a label, but an empty name is none. A user who states the task may have a class called NA.
    _require_filled(table, column, (frozenset({""}) if task else MISSING) - ({""} if has_lists else set()))
    parsed = {cell: _tags(cell, by_spaces) if has_lists else [_tidy(cell)] for cell in ("", *distinct)}
    classes = sorted({name for cell in distinct for name in parsed[cell]}, key=_numbers_by_size)
    spellings: dict[str, str] = {}
    for name in (name for name in classes if len(name) > 1):  # in a set of letters, a and A are two classes
        if (other := spellings.setdefault(unicodedata.normalize("NFKC", name).casefold().rstrip(".\0"), name)) != name:
            row = next(row for row, cell in enumerate(cells) if name in parsed[cell])
            raise table.error(row, f"{name!r} is also spelt {other!r}", "spell each class in one way")
    numbers = {name: number for number, name in enumerate(classes)}
    if not has_lists:
        return CLASSIFICATION, classes, np.array([numbers[parsed[cell][0]] for cell in cells])
    flags = np.zeros((len(cells), len(classes)), np.uint8)
    marked = np.array([(row, numbers[name]) for row, cell in enumerate(cells) for name in parsed[cell]], np.int64)
    flags[tuple(marked.reshape(-1, 2).T)] = 1
    return MULTILABEL, classes, flags


def _numbers_by_size(name: str) -> tuple[int, str]:
    return len(name) if name.isdecimal() else 0, name


def _splits(table: Table, column: int | None) -> np.ndarray:
    if column is None:
        return np.full(len(table.lines), TRAIN)
    _require_filled(table, column)
    cells = table.columns[column]
    meanings = {cell: split_called(cell) for cell in dict.fromkeys(cells)}
    if wrong := [cell for cell, meaning in meanings.items() if meaning is None]:
        raise table.error(cells.index(wrong[0]), f"{wrong[0]!r} is not a split", "write train, val or test")
    return np.array([meanings[cell] for cell in cells])


def _groups(table: Table, column: int, splits: np.ndarray) -> np.ndarray:
    """A number for each group, from 1. A row with an empty cell belongs to none."""
    cells, numbers, first_rows = table.columns[column], {"": 0}, dict[int, int]()
    groups = [numbers.setdefault(_tidy(cell), len(numbers)) for cell in cells]
    names = splits.tolist()
    for row, group in enumerate(groups):
        if group and names[first := first_rows.setdefault(group, row)] != names[row]:
            message = f"the group {cells[row]!r} is in {names[row]}, and on line {table.lines[first]} in {names[first]}"
            raise table.error(row, message, "put all of a group in one split, or remove one of the two columns")
    return np.array(groups)


def _distinct_rows(table: Table, images: list[Path], labels: np.ndarray, splits: np.ndarray) -> np.ndarray:
    first_rows: dict[tuple[str, str], int] = {}
    for row, key in enumerate(zip(map(str, images), splits.tolist(), strict=True)):
        if (first := first_rows.setdefault(key, row)) != row and not np.array_equal(labels[first], labels[row]):
            message = f"{table.columns[table.images][row]} has another label on line {table.lines[first]}"
            raise table.error(row, message, "give each image one row; list several tags in one cell, as in cat;dog")
    return np.array(list(first_rows.values()))
