"""Data sets for segmentation: a folder of images and one of masks, paired by stem."""

import os
from pathlib import Path

from ..diagnostics import error
from .folders import images_in, left_out_warnings, readable_name, split_called, subfolders, unused_in
from .masks import MaskFile, read_masks
from .samples import SEGMENTATION, TRAIN, DataSet, Samples, listed, relative_names
from .survey import size_of_file
from .threads import for_each

PARTS = ("images", "masks")


def _parts(folder: Path) -> list[Path]:
    found = {child.name.lower(): child for child in subfolders(folder)}
    return [found[name] for name in PARTS if name in found]


def has_masks(root: Path) -> bool:
    folders = [root, *(child for child in subfolders(root) if split_called(child.name))]
    return any(len(_parts(folder)) == len(PARTS) for folder in folders)


def _by_stem(folder: Path, left_out: list[Path]) -> dict[str, Path]:
    paths, found = list(images_in(folder, left_out)), dict[str, Path]()
    for path, name in zip(paths, relative_names(paths, folder), strict=True):
        if (other := found.setdefault(readable_name(os.path.splitext(name)[0]), path)) is not path:
            raise error("data", f"{other} and {path} have one stem, by which images and masks are paired")
    return found


def _paired(image_folder: Path, mask_folder: Path, left_out: list[Path]) -> list[tuple[Path, Path]]:
    images, masks = _by_stem(image_folder, left_out), _by_stem(mask_folder, left_out)
    hint = "an image and its mask have the same name, apart from the extension"
    for own, others, folder, lacks in ((images, masks, image_folder, "mask"), (masks, images, mask_folder, "image")):
        if alone := [path for stem, path in own.items() if stem not in others]:
            raise error(
                "data", f"in {folder}, there is no {lacks} for {listed(relative_names(alone, folder))}", hint=hint
            )
    return [(path, masks[stem]) for stem, path in images.items()]


def _require_one_size(pair: tuple[Path, MaskFile]) -> None:
    path, mask = pair
    if (size := size_of_file(path)) != mask.size:
        message = f"{path} is {size[0]}x{size[1]}, but its mask {mask.path} is {mask.size[0]}x{mask.size[1]}"
        hint = "the image may have an EXIF rotation that its mask lacks" if size == mask.size[::-1] else None
        raise error("mask", message, hint=hint)


def read_pairs(root: Path, name: str) -> DataSet:
    """The layout is [SPLIT/]{images,masks}/, or {images,masks}/SPLIT/."""
    left_out: list[Path] = []
    by_split: dict[str, list[tuple[Path, Path]]] = {}
    if len(parts := _parts(root)) == len(PARTS):
        left_out += unused_in(root, parts)
        for pair in _paired(parts[0], parts[1], left_out):
            first, *rest = pair[0].relative_to(parts[0]).parts
            by_split.setdefault((rest and split_called(first)) or TRAIN, []).append(pair)
    else:
        used = [child for child in subfolders(root) if split_called(child.name) and len(_parts(child)) == len(PARTS)]
        left_out += unused_in(root, used)
        for folder in used:
            left_out += unused_in(folder, parts := _parts(folder))
            by_split.setdefault(str(split_called(folder.name)), []).extend(_paired(parts[0], parts[1], left_out))
    pairs = [pair for own in by_split.values() for pair in own]
    if not pairs:
        raise error("data", f"{root} has folders for images and masks, but no images in them")
    images = [image for image, _ in pairs]
    classes, masks, pixels = read_masks([mask for _, mask in pairs], root)
    for_each(_require_one_size, list(zip(images, masks, strict=True)))
    whole, splits, start = Samples(images, pixels, masks), {}, 0
    for split, own in by_split.items():
        if own:
            splits[split] = whole.take(range(start, start := start + len(own)))
    return DataSet(name, classes, splits, root, SEGMENTATION, warnings=left_out_warnings(left_out, root))
