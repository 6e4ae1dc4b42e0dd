"""Data sets that come as torch Datasets."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch.utils.data import ConcatDataset, Subset

from ..diagnostics import error, suggest
from .folders import SPLITS
from .samples import (
    CLASSIFICATION,
    CUSTOM,
    MULTILABEL,
    REGRESSION,
    SEGMENTATION,
    TEST,
    TRAIN,
    UNLABELLED,
    VALIDATION,
    DataSet,
    Entry,
    Samples,
    numbered,
)
from .visits import replayable

NAME = "dataset"
TARGETS_TO_CHECK = 64
TARGETS = {
    CLASSIFICATION: "class number",
    MULTILABEL: "0/1 vector",
    REGRESSION: "number or vector",
    SEGMENTATION: "mask of class numbers",
}
OTHER_TASKS = "for another task, set train.task to 'regression', 'multilabel' or 'segmentation', or give loss=function"


class MaskEntry:
    """The mask is read with its image, since a Dataset may transform the two together."""

    def renumbered(self, table: np.ndarray) -> "MaskEntry":
        return self  # its classes have no names, and so keep their numbers


def mask_of(target: Any) -> np.ndarray:
    mask = np.asarray(target)
    mask = mask[0] if mask.ndim == 3 and len(mask) == 1 else mask
    if mask.ndim != 2 or (mask != mask.astype(np.uint8)).any():
        raise ValueError("a mask is not a map of whole numbers from 0 to 255")
    return mask.astype(np.uint8)


def _targets(dataset: Any, positions: Sequence[int]) -> list[Any]:
    """Those that its items have. Its list `targets` saves reading them all, if a few of them agree with it."""

    def plain(targets: Iterable[Any]) -> list[Any]:
        return [each.tolist() if isinstance(each, torch.Tensor | np.ndarray) else each for each in targets]

    def read(wanted: Sequence[int]) -> list[Any]:
        return plain(dataset[position][1] for position in wanted)

    few = positions[:: -(-len(positions) // TARGETS_TO_CHECK)]
    found = read(few)
    if repr(found) != repr(read(few)):  # as text, so that NaN equals itself
        message = "the Dataset gives an item another target each time, but targets are read only once"
        raise error("data", message, hint="give loss=function, with which each image comes with its own target")
    known = getattr(dataset, "targets", None) if getattr(dataset, "target_transform", None) is None else None
    if known is not None and len(known) == len(dataset) and plain(known[position] for position in few) == found:
        return plain(known[position] for position in positions)
    return read(positions)


def _classes(dataset: Any, positions: Sequence[int]) -> tuple[np.ndarray, list[str]]:
    """The class numbers of these items, and the classes' names if it has them."""
    if type(dataset) is Subset:
        return _classes(dataset.dataset, [int(dataset.indices[position]) for position in positions])
    if type(dataset) is ConcatDataset:
        joined: list[Any] = dataset.datasets
        parts, names = _matched([_classes(part, range(len(part))) for part in joined if len(part)])
        return np.concatenate(parts)[np.asarray(positions)], names
    values = np.array(_targets(dataset, positions), dtype=np.float64)
    if values.size != len(positions):
        raise ValueError("a label is more than one number")
    if len(wrong := values[~(values >= 0) | (values != values.round())]):
        raise ValueError(f"{wrong[0]:g} is no class number")
    given = getattr(dataset, "classes", ())
    names = list(map(str, given)) if isinstance(given, Iterable) else []
    return values.astype(np.int64).ravel(), names if len(names) > values.max() else []


def _matched(parts: list[tuple[np.ndarray, list[str]]]) -> tuple[list[np.ndarray], list[str]]:
    """The labels under one numbering. Those without names are taken to have the first part's numbers."""
    first = parts[0][1]
    if not first or any(not names and labels.max() >= len(first) for labels, names in parts):
        return [labels for labels, _ in parts], []
    known = set(first)
    merged = [*first, *dict.fromkeys(name for _, names in parts for name in names if name not in known)]
    numbers = {name: number for number, name in enumerate(merged)}
    return [
        np.array([numbers[name] for name in names])[labels] if names and names != first else labels
        for labels, names in parts
    ], merged


def _rows(dataset: Any, task: str) -> np.ndarray:
    if task == CUSTOM:
        dataset[len(dataset) - 1]  # it must have a length, and items
        return np.zeros((len(dataset), 0))
    if task == SEGMENTATION:
        masks = (mask_of(dataset[position][1]) for position in range(len(dataset)))
        return np.stack([np.bincount(mask.ravel(), minlength=UNLABELLED + 1)[:UNLABELLED] for mask in masks])
    rows = np.array(_targets(dataset, range(len(dataset))), dtype=np.float64).reshape(len(dataset), -1)
    if not np.isfinite(rows).all() or (task == MULTILABEL and not np.isin(rows, (0, 1)).all()):
        raise ValueError("a target has another value")
    return rows.astype(np.uint8) if task == MULTILABEL else rows


@replayable()
def read_datasets(data: Any, task: str) -> DataSet:
    if isinstance(data, tuple) and len(data) in (2, 3):
        data = dict(zip((TRAIN, TEST) if len(data) == 2 else (TRAIN, VALIDATION, TEST), data, strict=True))
    given = data if isinstance(data, Mapping) else {TRAIN: data}
    if unknown := [name for name in given if name not in SPLITS]:
        hint = suggest(str(unknown[0]), (TRAIN, VALIDATION, TEST))
        raise error("data", f"{unknown[0]!r} is not the name of a split", hint=hint)
    # The training data comes first, so that its numbering is the one that is kept.
    datasets = {SPLITS[name]: given[name] for name in sorted(given, key=lambda name: SPLITS[name] != TRAIN)}
    if not 0 < len(datasets) == len(given):
        raise error("data", f"the data must name each split once, but has {list(given)}")
    parts = []
    for name, dataset in datasets.items():
        try:
            if not len(dataset):
                raise ValueError("it is empty")
            parts.append(
                _classes(dataset, range(len(dataset))) if task == CLASSIFICATION else (_rows(dataset, task), [])
            )
        except (TypeError, ValueError, IndexError, KeyError) as problem:
            items = f" of (image, {TARGETS[task]}) pairs" if task in TARGETS else ""
            message = f"the {name} data must be a Dataset{items} with a length: {problem}"
            raise error("data", message, hint=OTHER_TASKS if task == CLASSIFICATION else None) from None
    labels, classes = _matched(parts)
    if task == CLASSIFICATION:
        used = max(int(own.max()) for own in labels) + 1
        # A Subset may have been taken to train on the first few classes alone.
        classes = (classes if hasattr(next(iter(datasets.values())), "classes") else classes[:used]) or numbered(used)
    else:
        count = np.flatnonzero(np.concatenate(labels).any(0)).max(initial=0) + 1 if task == SEGMENTATION else None
        labels = [own[:, :count] for own in labels]
        if len({own.shape[1] for own in labels}) > 1:
            raise error("data", "the Datasets' targets differ in length")
        classes = numbered(labels[0].shape[1])
    splits = {}
    for (name, dataset), own in zip(datasets.items(), labels, strict=True):
        masks = [MaskEntry()] * len(own) if task == SEGMENTATION else None
        splits[name] = Samples([Entry(dataset, position) for position in range(len(own))], own, masks)
    return DataSet(NAME, classes, splits, task=task)
