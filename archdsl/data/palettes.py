"""Writing masks: a palette PNG whose indices are the classes, with a colour for each to look at."""

import colorsys
import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image

from ..diagnostics import error
from .masks import CLASS_LIST
from .samples import UNLABELLED

GOLDEN_RATIO = 0.618034  # stepping by it keeps the hues of any number of classes apart


def palette() -> np.ndarray:
    """Class 0, which is most often the background, is dark. Unlabelled pixels are white."""
    colours = [colorsys.hsv_to_rgb(n * GOLDEN_RATIO % 1, (0.9, 0.55)[n % 2], 1 - n % 3 / 5) for n in range(UNLABELLED)]
    return (255 * np.array([(0.15, 0.15, 0.2), *colours[:-1], (1, 1, 1)])).round().astype(np.uint8)


class MaskFolder:
    """Each image's mask goes where the image lies below the folder that holds them all."""

    def __init__(self, folder: Path, images: Sequence[Path], classes: Sequence[str]) -> None:
        paths = [Path(os.path.abspath(image)) for image in images]
        common = os.path.commonpath([path.parent for path in paths])
        self.paths = [folder / path.relative_to(common).with_suffix(".png") for path in paths]
        owners: dict[Path, Path] = {}
        for image, path in zip(paths, self.paths, strict=True):
            if (other := owners.setdefault(path, image)) != image:
                raise error("file", f"the masks of {other} and {image} would both be {path}")
        if taken := [path for path in self.paths if path.exists()]:
            raise error(
                "file", f"{taken[0]} already exists, and may be an image or a true mask", hint="give a new folder"
            )
        self.colours, listing = palette().tobytes(), "".join(f"{name} {n}\n" for n, name in enumerate(classes))
        class_list = folder / CLASS_LIST
        if class_list.exists() and class_list.read_bytes() != listing.encode():
            raise error("file", f"{class_list} already exists, and lists other classes", hint="give a new folder")
        folder.mkdir(parents=True, exist_ok=True)
        class_list.write_bytes(listing.encode())

    def write(self, index: int, mask: np.ndarray) -> Path:
        image, path = Image.fromarray(mask), self.paths[index]
        image.putpalette(self.colours)
        path.parent.mkdir(parents=True, exist_ok=True)
        image.save(path)
        return path
