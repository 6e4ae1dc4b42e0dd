"""Data sets laid out as a folder of images for each class."""

import os
import unicodedata
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from ..diagnostics import error
from .samples import TEST, TRAIN, VALIDATION, DataSet, Samples

SUFFIXES = frozenset(
    {".avif", ".bmp", ".gif", ".jfif", ".jpeg", ".jpg", ".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp"}
)
# Photographs that Pillow can't open. Skipping them would silently shrink the data set.
UNREADABLE = frozenset({".heic", ".heif"})
SPLITS = {
    **dict.fromkeys(("train", "training"), TRAIN),
    **dict.fromkeys(("val", "valid", "validation"), VALIDATION),
    **dict.fromkeys(("test", "testing"), TEST),
    "extra": "extra",
}


def _visible(folder: Path) -> list[os.DirEntry[str]]:
    with os.scandir(folder) as entries:
        shown = [
            entry for entry in entries if not entry.name.startswith(".") and entry.name not in ("__MACOSX", "@eaDir")
        ]
    return sorted(shown, key=lambda entry: unicodedata.normalize("NFC", entry.name))


def images_in(folder: Path, above: tuple[Path, ...] = ()) -> Iterator[Path]:
    """The images at any depth, in a fixed order."""
    if folder.resolve() in above:  # a link back up
        return
    for entry in _visible(folder):
        suffix = os.path.splitext(entry.name)[1].lower()
        if entry.is_dir():
            yield from images_in(folder / entry.name, (*above, folder.resolve()))
        elif suffix in SUFFIXES:
            yield folder / entry.name
        elif suffix in UNREADABLE:
            raise error(
                "image", f"can't read {entry.path}: {suffix} is not supported", hint="convert it to JPEG or PNG"
            )


def _by_class(folder: Path) -> dict[str, list[Path]]:
    found: dict[str, list[Path]] = {}
    for entry in _visible(folder):
        if entry.is_dir() and (images := list(images_in(folder / entry.name))):
            # macOS stores accents decomposed, and other systems don't.
            name = unicodedata.normalize("NFC", os.fsencode(entry.name).decode(errors="backslashreplace"))
            found.setdefault(name, []).extend(images)
    return found


def read_folder(root: Path, name: str) -> DataSet:
    folders = [root / entry.name for entry in _visible(root) if entry.is_dir()]
    splits = {SPLITS[f.name.lower()]: found for f in folders if f.name.lower() in SPLITS and (found := _by_class(f))}
    # A class may be called "train", but then it holds images, not folders of them.
    splits = splits or {TRAIN: _by_class(root)}
    classes = sorted({label for found in splits.values() for label in found})
    if not classes:
        hint = "put the images in a folder for each class, as FOLDER/CLASS/IMAGE or FOLDER/train/CLASS/IMAGE"
        raise error("data", f"{root} has no class folders with images", hint=hint)
    if all(label.lower() in SPLITS for label in classes):
        raise error("data", f"{root / classes[0]} holds images, but no folder for each class")
    numbers = {label: number for number, label in enumerate(classes)}
    samples = {
        split: Samples(
            [path for paths in found.values() for path in paths],
            np.repeat([numbers[label] for label in found], [len(paths) for paths in found.values()]),
        )
        for split, found in splits.items()
    }
    return DataSet(name, classes, samples, root)
