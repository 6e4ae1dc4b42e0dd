"""From what the user passes as `data` to a data set."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from ..diagnostics import error, suggest
from ..runs import is_run
from ..support.files import cache_folder
from .downloads import READERS, read_official
from .folders import SPLITS, images_in, read_folder
from .samples import TEST, TRAIN, VALIDATION, DataSet, Entry, Samples
from .shapes import shapes

NAMES = ("shapes", *READERS)


def name_of(data: Any) -> str:
    """The name that picks a recipe."""
    return Path(os.path.abspath(data)).name if isinstance(data, str | os.PathLike) else "dataset"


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


def open_data(data: Any, data_dir: str | os.PathLike[str] | None = None, splits: tuple[str, ...] = ()) -> DataSet:
    """`data` is a name, a folder, or torch Datasets. `splits` names any that are read only on request."""
    if not isinstance(data, str | os.PathLike):
        return _from_datasets(data)
    home = _home(data_dir)
    if data == "shapes":
        return shapes()
    if data in READERS:
        is_images = any((home / data / split).is_dir() for split in SPLITS)
        return read_folder(home / data, str(data)) if is_images else read_official(str(data), home, splits)
    for folder in (Path(data).expanduser(), home / data):
        if folder.is_dir():
            return read_folder(folder.absolute(), name_of(data))
    if Path(data).is_file():
        raise error("data", f"{data} is a file, but a data set is a folder of class folders", hint="unpack it first")
    local = [path.name for path in home.iterdir() if path.is_dir()] if home.is_dir() else []
    raise error("data", f"there is no data set or folder {str(data)!r}", hint=suggest(str(data), [*NAMES, *local]))


def _from_datasets(data: Any) -> DataSet:
    if isinstance(data, tuple) and len(data) in (2, 3):
        data = dict(zip((TRAIN, TEST) if len(data) == 2 else (TRAIN, VALIDATION, TEST), data, strict=True))
    datasets = data if isinstance(data, Mapping) else {TRAIN: data}
    splits = {}
    for name, dataset in datasets.items():
        if name not in SPLITS:
            raise error(
                "data", f"{name!r} is not the name of a split", hint=suggest(str(name), (TRAIN, VALIDATION, TEST))
            )
        try:
            is_plain = getattr(dataset, "target_transform", None) is None
            labels = getattr(dataset, "targets", None) if is_plain else None
            if labels is None or len(labels) != len(dataset):
                labels = [int(dataset[position][1]) for position in range(len(dataset))]
            if min(labels) < 0:
                raise ValueError("a label is negative")
        except (TypeError, ValueError, IndexError, KeyError) as problem:
            message = f"the {name} data must be a Dataset of (image, class number) pairs with a length: {problem}"
            raise error("data", message) from None
        splits[SPLITS[name]] = Samples(
            [Entry(dataset, i) for i in range(len(labels))], np.asarray(labels).astype(np.int64)
        )
    count = max(int(samples.labels.max()) for samples in splits.values()) + 1
    names = list(map(str, getattr(next(iter(datasets.values())), "classes", ())))
    return DataSet(name_of(data), names if len(names) >= count else list(map(str, range(count))), splits)
