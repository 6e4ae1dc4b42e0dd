"""From what the user passes as `data` to a data set."""

import os
from dataclasses import replace
from pathlib import Path
from typing import Any

from ..diagnostics import error, suggest
from ..runs import is_run
from ..support.files import cache_folder
from . import datasets
from .downloads import READERS, read_official
from .folders import SPLITS, images_in, read_folder
from .labels import read_labels
from .pairs import has_masks, read_pairs
from .samples import CLASSIFICATION, DataSet
from .shapes import shape_masks, shapes

GENERATED = {"shapes": shapes, "shape-masks": shape_masks}
NAMES = (*GENERATED, *READERS)
TABLES = (".csv", ".tsv", ".txt")
AUTO = "auto"


def is_place(data: Any) -> bool:
    """Whether `data` is a name or a path, and not torch Datasets."""
    return isinstance(data, str | os.PathLike)


def name_of(data: Any) -> str:
    """The name that picks a recipe."""
    return Path(os.path.abspath(data)).name if is_place(data) else datasets.NAME


def place_of(data: Any, found: DataSet) -> str | None:
    """What opens the data set again, from any working directory."""
    if isinstance(data, str) and data in NAMES:
        return data
    return str(found.table or found.root) if found.root else None


def _home(data_dir: str | os.PathLike[str] | None) -> Path:
    return Path(data_dir or os.environ.get("ARCHDSL_DATA") or cache_folder("data")).expanduser().absolute()


def require_one_meaning(data: Any, data_dir: str | os.PathLike[str] | None) -> None:
    """A folder of the user's own may have the name of a data set."""
    if data_dir or not (isinstance(data, str) and data in NAMES and os.path.isdir(data)):
        return
    is_the_same = data in READERS and Path(data).resolve() == (_home(None) / data).resolve()
    folders = (path.parent for path in images_in(Path(data)))
    if not is_the_same and any(folder != Path(data) and not is_run(folder) for folder in folders):  # runs hold plots
        hint = f"write ./{data} for the folder; for the data set, give --data-dir"
        raise error("data", f"{data} is both a data set's name and a folder of images here", hint=hint)


def open_data(
    data: Any,
    data_dir: str | os.PathLike[str] | None = None,
    splits: tuple[str, ...] = (),
    task: str = AUTO,
    targets: tuple[str, ...] = (),
) -> DataSet:
    """`data` is a name, a folder, a table, or torch Datasets.

    `splits` names any that are read only on request, and `targets` the columns of a table that hold the labels.
    """
    if is_place(data):
        found = _open_place(data, _home(data_dir), splits, task, targets)
    else:
        found = datasets.read_datasets(data, CLASSIFICATION if task == AUTO else task)
    if task not in (AUTO, found.task):
        raise error("data", f"the task is {task}, but {found.name} is laid out for {found.task}")
    if targets and not found.table:
        return replace(found, warnings=(*found.warnings, f"targets picks columns, but {found.name} is no table"))
    return found


def _open_place(data: Any, home: Path, splits: tuple[str, ...], task: str, targets: tuple[str, ...]) -> DataSet:
    if data in GENERATED:
        return GENERATED[data]()
    if data in READERS:
        is_images = any((home / data / split).is_dir() for split in SPLITS)
        return read_folder(home / data, str(data)) if is_images else read_official(str(data), home, splits)
    for path in (Path(data).expanduser().absolute(), home / data):
        if path.is_dir():
            # Two classes may be called images and masks.
            is_paired = task != CLASSIFICATION and has_masks(path)
            return (read_pairs if is_paired else read_folder)(path, name_of(data))
        if path.is_file() and path.suffix.lower() in TABLES:
            return read_labels(path, None if task == AUTO else task, targets)
    if Path(data).is_file():
        hint = "save it as CSV" if Path(data).suffix.lower() in (".xlsx", ".xls", ".ods") else "unpack it first"
        raise error("data", f"{data} is a file, but a data set is a folder or a .csv of labels", hint=hint)
    local = [path.name for path in home.iterdir() if path.is_dir()] if home.is_dir() else []
    raise error("data", f"there is no data set or folder {str(data)!r}", hint=suggest(str(data), [*NAMES, *local]))
