"""Labelled images that have been found but not yet decoded."""

import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ..diagnostics import error, suggest

TRAIN, VALIDATION, TEST = "train", "val", "test"
CLASSIFICATION, SEGMENTATION, MULTILABEL, REGRESSION = "classification", "segmentation", "multilabel", "regression"
CUSTOM = "custom"  # a torch Dataset whose targets only the user's own loss understands
UNLABELLED = 255  # in a mask
MOST_NAMED = 5


class Entry(NamedTuple):
    """One item of a torch Dataset."""

    dataset: Any
    position: int


@dataclass(frozen=True)
class Samples:
    """Each field has an element for each sample."""

    items: Any  # a uint8 array of (image, row, column, channel), or a list of paths or of entries
    # A class number; or a row of 0/1 tags, of real numbers, or of the pixels that each class has in the mask.
    labels: np.ndarray
    masks: Any = None  # a uint8 array of (image, row, column), or a list of `MaskFile` or of entries
    groups: Any = None  # numbers; samples that share one above 0 stay in one split
    facts: Any = None  # once surveyed, an array of `survey.FACTS`

    def __len__(self) -> int:
        return len(self.labels)

    def take(self, indices: Sequence[int] | np.ndarray) -> "Samples":
        def of(values: Any) -> Any:
            return values[indices] if isinstance(values, np.ndarray) else [values[index] for index in indices]

        return Samples(**{name: of(values) for name, values in vars(self).items() if values is not None})

    def some(self, count: int | None) -> "Samples":
        """The same `count` samples every time, or all, with the classes in their proportions."""
        if count is not None and not (isinstance(count, int) and count > 0):
            raise error("argument", f"the number of images must be a whole number above 0, but is {count!r}")
        if count is None or count >= len(self):
            return self
        by_class = np.argsort(self.strata(), kind="stable")
        return self.take(np.sort(by_class[np.arange(count) * len(self) // count]))

    def strata(self) -> np.ndarray:
        """Each sample's class, where it has just one, and otherwise 0."""
        return self.labels if self.labels.ndim == 1 else np.zeros(len(self), dtype=np.int64)

    def counts(self, classes: int) -> np.ndarray:
        """How many images, or pixels, each class has."""
        return np.bincount(self.labels, minlength=classes) if self.labels.ndim == 1 else self.labels.sum(0)

    def names(self, root: Path | None) -> list[str]:
        """What identifies each sample, wherever the data set lies."""
        if root and isinstance(self.items[0], Path):
            return relative_names(self.items, root)
        return list(map(str, range(len(self))))

    def renumbered(self, numbers: np.ndarray, classes: int) -> "Samples":
        """With `numbers[c]` in place of each class c. Those that get -1 are dropped, and so must be absent."""
        if self.labels.ndim == 1:
            return replace(self, labels=numbers[self.labels])
        labels = np.zeros((len(self), classes), self.labels.dtype)
        labels[:, numbers[numbers >= 0]] = self.labels[:, numbers >= 0]
        table = np.full(UNLABELLED + 1, UNLABELLED, np.uint8)
        if self.masks is None:
            return replace(self, labels=labels)
        table[: len(numbers)] = np.where(numbers >= 0, numbers, UNLABELLED)
        if isinstance(self.masks, np.ndarray):
            return replace(self, labels=labels, masks=table[self.masks])
        return replace(self, labels=labels, masks=[mask.renumbered(table) for mask in self.masks])

    @staticmethod
    def joined(parts: list["Samples"]) -> "Samples":
        def of(values: list[Any]) -> Any:
            is_array = isinstance(values[0], np.ndarray)
            return np.concatenate(values) if is_array else [item for own in values for item in own]

        if len(parts) == 1:
            return parts[0]
        names = [name for name, values in vars(parts[0]).items() if values is not None]
        return Samples(**{name: of([getattr(part, name) for part in parts]) for name in names})


@dataclass(frozen=True)
class DataSet:
    name: str  # picks the spec's `train ... on NAME` recipe
    classes: list[str]  # or the names of the tags, or of the numbers to predict
    splits: dict[str, Samples]
    root: Path | None = None  # the folder that its samples' names start from
    task: str = CLASSIFICATION
    table: Path | None = None  # the CSV that it was read from
    warnings: tuple[str, ...] = ()
    # For each split that was taken out of the training images: the names of its samples.
    held_out: dict[str, list[str]] = field(default_factory=dict)

    def split(self, name: str) -> Samples:
        if name not in self.splits:
            raise error("data", f"{self.name} has no split {name!r}", hint=suggest(name, self.splits))
        return self.splits[name]

    def split_to_score(self) -> str:
        return next(name for name in (TEST, VALIDATION, TRAIN, *self.splits) if name in self.splits)


def numbered(count: int) -> list[str]:
    """The names of classes that have none."""
    return list(map(str, range(count)))


def relative_names(paths: Iterable[Path], root: Path) -> list[str]:
    start = os.path.join(root, "")  # Path.relative_to would take ten times as long
    return [str(path).removeprefix(start).replace(os.sep, "/") for path in paths]


def listed(names: Sequence[object]) -> str:
    """The first few, for a message."""
    more = f" and {len(names) - MOST_NAMED:,} more" if len(names) > MOST_NAMED else ""
    return ", ".join(map(str, names[:MOST_NAMED])) + more
