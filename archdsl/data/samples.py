"""Labelled images that have been found but not yet decoded."""

import hashlib
import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ..diagnostics import error, suggest

TRAIN, VALIDATION, TEST = "train", "val", "test"


class Entry(NamedTuple):
    """One item of a torch Dataset."""

    dataset: Any
    position: int


@dataclass(frozen=True)
class Samples:
    items: Any  # a uint8 array of (image, row, column, channel), or a list of paths or of entries
    labels: np.ndarray

    def __len__(self) -> int:
        return len(self.labels)

    def take(self, indices: Sequence[int] | np.ndarray) -> "Samples":
        is_array = isinstance(self.items, np.ndarray)
        return Samples(self.items[indices] if is_array else [self.items[i] for i in indices], self.labels[indices])

    def some(self, count: int | None) -> "Samples":
        """The same `count` samples every time, or all, with the classes in their proportions."""
        if count is not None and not (isinstance(count, int) and count > 0):
            raise error("argument", f"the number of images must be a whole number above 0, but is {count!r}")
        if count is None or count >= len(self):
            return self
        by_class = np.argsort(self.labels, kind="stable")
        return self.take(np.sort(by_class[np.arange(count) * len(self) // count]))

    def names(self, root: Path | None) -> list[str]:
        """What identifies each sample, wherever the data set lies."""
        if root and isinstance(self.items[0], Path):
            start = len(os.path.join(root, ""))  # Path.relative_to would take ten times as long
            return [str(path)[start:].replace(os.sep, "/") for path in self.items]
        return list(map(str, range(len(self))))

    @staticmethod
    def joined(parts: list["Samples"]) -> "Samples":
        if len(parts) == 1:
            return parts[0]
        is_array = isinstance(parts[0].items, np.ndarray)
        items = np.concatenate([p.items for p in parts]) if is_array else [item for p in parts for item in p.items]
        return Samples(items, np.concatenate([part.labels for part in parts]))


@dataclass(frozen=True)
class DataSet:
    name: str  # picks the spec's `train ... on NAME` recipe
    classes: list[str]
    splits: dict[str, Samples]
    root: Path | None = None
    # For each split that was taken out of the training images: the names of its samples.
    held_out: dict[str, list[str]] = field(default_factory=dict)

    def split(self, name: str) -> Samples:
        if name not in self.splits:
            raise error("data", f"{self.name} has no split {name!r}", hint=suggest(name, self.splits))
        return self.splits[name]

    def split_to_score(self) -> str:
        return next(name for name in (TEST, VALIDATION, TRAIN, *self.splits) if name in self.splits)

    def fingerprint(self) -> str:
        """Changes when training images are added, removed or relabelled."""
        train = self.splits[TRAIN]
        text = "\n".join(train.names(self.root)).encode(errors="surrogateescape")
        return hashlib.sha256(text + train.labels.astype("<i8").tobytes()).hexdigest()[:16]
