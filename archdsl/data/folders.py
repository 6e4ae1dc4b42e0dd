"""Finding images and splits in folders, and data sets laid out as a folder of images for each class."""

import os
import re
import unicodedata
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from ..diagnostics import error
from .samples import TEST, TRAIN, VALIDATION, DataSet, Samples, listed, relative_names

SUFFIXES = frozenset(
    {".avif", ".bmp", ".gif", ".jfif", ".jpeg", ".jpg", ".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp"}
)
# Photographs that Pillow can't open.
UNREADABLE = frozenset({".heic", ".heif"})
# These hold no picture, so leaving them out needs no word.
DOCUMENTS = frozenset({".csv", ".db", ".html", ".ini", ".json", ".md", ".py", ".txt", ".xml", ".yaml", ".yml"})
SPLITS = {
    **dict.fromkeys(("train", "training"), TRAIN),
    **dict.fromkeys(("val", "valid", "validation"), VALIDATION),
    **dict.fromkeys(("test", "testing"), TEST),
    "extra": "extra",
}
_SYNONYMS = {**SPLITS, "dev": VALIDATION, "eval": TEST, "evaluation": TEST, "holdout": TEST}
_DECORATED = re.compile(rf"(?:.+[-_ ])?({'|'.join(_SYNONYMS)})[-_ ]?(?:set|data|dataset|images|imgs|dir|split|\d+)?")


def split_called(name: str) -> str | None:
    """The split that a name such as `Valid`, `training_set` or `seg_test` means."""
    match = _DECORATED.fullmatch(name.strip().lower())
    return _SYNONYMS[match[1]] if match else None


def visible(folder: Path) -> list[os.DirEntry[str]]:
    with os.scandir(folder) as entries:
        shown = [
            entry for entry in entries if not entry.name.startswith(".") and entry.name not in ("__MACOSX", "@eaDir")
        ]
    return sorted(shown, key=lambda entry: unicodedata.normalize("NFC", entry.name))


def subfolders(folder: Path) -> list[Path]:
    return [folder / entry.name for entry in visible(folder) if entry.is_dir()]


def images_in(folder: Path, others: list[Path] | None = None, above: tuple[Path, ...] = ()) -> Iterator[Path]:
    """The images at any depth, in a fixed order. Files that may be images of another kind go into `others`."""
    if folder.resolve() in above:  # a link back up
        return
    for entry in visible(folder):
        suffix = os.path.splitext(entry.name)[1].lower()
        if entry.is_dir():
            yield from images_in(folder / entry.name, others, (*above, folder.resolve()))
        elif suffix in SUFFIXES:
            yield folder / entry.name
        elif suffix in UNREADABLE:
            raise error(
                "image", f"can't read {entry.path}: {suffix} is not supported", hint="convert it to JPEG or PNG"
            )
        elif others is not None and suffix not in DOCUMENTS:
            others.append(folder / entry.name)


def unused_in(folder: Path, used: list[Path]) -> list[Path]:
    """What lies directly in `folder`, other than `used` and documents."""
    names = {path.name for path in used}
    return [
        folder / entry.name
        for entry in visible(folder)
        if entry.name not in names and (entry.is_dir() or os.path.splitext(entry.name)[1].lower() not in DOCUMENTS)
    ]


def left_out_warnings(paths: list[Path], root: Path) -> tuple[str, ...]:
    reasons: dict[str, list[Path]] = {}
    for path in paths:
        if not path.exists():
            reason = "links that lead nowhere"
        elif path.is_dir():
            reason = "folders that are neither a split nor a class with images"
        elif path.suffix.lower() in SUFFIXES:
            reason = "images outside the folders of the classes"
        else:
            reason = "files of a type that isn't read (convert images to PNG, TIFF or JPEG)"
        reasons.setdefault(reason, []).append(path)
    return tuple(f"left out {reason}: {listed(relative_names(own, root))}" for reason, own in reasons.items())


def readable_name(name: str) -> str:
    # macOS stores accents decomposed, and other systems don't.
    return unicodedata.normalize("NFC", os.fsencode(name).decode(errors="backslashreplace"))


def _by_class(folder: Path, left_out: list[Path]) -> dict[str, list[Path]]:
    found: dict[str, list[Path]] = {}
    used = []
    for child in subfolders(folder):
        if images := list(images_in(child, left_out)):
            found.setdefault(readable_name(child.name), []).extend(images)
            used.append(child)
    left_out += unused_in(folder, used)
    return found


def split_folders(root: Path) -> dict[Path, str]:
    """A class may be called "train", but then it holds images, not folders of them."""
    found = {}
    for folder in subfolders(root):
        split = split_called(folder.name)
        if split and any(next(images_in(child), None) for child in subfolders(folder)):
            found[folder] = split
    # Alone among other folders, "freight_train" is a class.
    is_class = len(set(found.values())) == 1 and len(subfolders(root)) > len(found)
    found = {folder: split for folder, split in found.items() if not is_class or folder.name.lower() in SPLITS}
    # Beside a test split, "eval" means validation.
    has_test = any(split == TEST and "eval" not in folder.name.lower() for folder, split in found.items())
    return {
        folder: VALIDATION if has_test and split == TEST and "eval" in folder.name.lower() else split
        for folder, split in found.items()
    }


def _unwrapped(folder: Path) -> Path:
    """Unpacking train.zip often gives train/train."""
    inner = folder / folder.name
    return inner if subfolders(folder) == [inner] and subfolders(inner) else folder


def read_folder(root: Path, name: str) -> DataSet:
    folders = split_folders(root)
    left_out = unused_in(root, list(folders)) if folders else []
    splits: dict[str, dict[str, list[Path]]] = {}
    for folder, split in (folders or {root: TRAIN}).items():
        for label, paths in _by_class(_unwrapped(folder) if folders else root, left_out).items():
            splits.setdefault(split, {}).setdefault(label, []).extend(paths)
    classes = sorted({label for found in splits.values() for label in found})
    warnings = left_out_warnings(left_out, root)
    if not classes:
        tables = sorted(root.glob("*.csv"))
        hint = "put the images in a folder for each class, as FOLDER/CLASS/IMAGE or FOLDER/train/CLASS/IMAGE"
        hint = f"for the labels in a table, give --data {tables[0]}" if tables else hint
        raise error("data", "\n  ".join([f"{root} has no class folders with images", *warnings]), hint=hint)
    meant = [split_called(label) for label in classes]
    if all(label.lower() in SPLITS for label in classes) or {TRAIN} < set(meant) - {None}:
        first = next(label for label, split in zip(classes, meant, strict=True) if split)
        raise error("data", f"{root / first} is a split, and holds images but no folder for each class")
    inner = [] if folders else [{child.name for child in subfolders(folder)} for folder in subfolders(root)]
    if len(inner) > 1 and len(shared := sorted(set.intersection(*inner))) > 1:
        warnings += (
            f"the classes are {listed(classes)}, though each holds the folders {listed(shared)};"
            " if they are splits, call them train, val and test",
        )
    numbers = {label: number for number, label in enumerate(classes)}
    samples = {
        split: Samples(
            [path for paths in found.values() for path in paths],
            np.repeat([numbers[label] for label in found], [len(paths) for paths in found.values()]),
        )
        for split, found in splits.items()
    }
    return DataSet(name, classes, samples, root, warnings=warnings)
