"""Masks as people save them: what their values, palette entries or colours mean."""

import re
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageColor, ImageOps

from ..diagnostics import error
from .images import opened
from .samples import UNLABELLED, listed
from .survey import digest_of
from .threads import for_each

CLASS_LIST = "classes.txt"
IGNORED_NAMES = ("void", "ignore", "unlabelled", "unlabeled")
WHITE, GREY_STEP = 0xFFFFFF, 0x010101
MOST_UNNAMED_COLOURS = 64
_VALUE = r"#[0-9a-fA-F]{6}|\d+(?:[\s,]+\d+[\s,]+\d+)?"
_LINES = [
    re.compile(rf"(?P<name>.*?[^\d\s,:=].*?)[\s,:=]+(?P<value>{_VALUE})"),
    re.compile(rf"(?P<value>{_VALUE})[\s,:=]+(?P<name>.+)"),
]


class MaskFile(NamedTuple):
    path: Path
    values: np.ndarray  # those that the file holds, sorted
    classes: np.ndarray  # the class of each
    digest: int
    size: tuple[int, ...]

    def read(self) -> np.ndarray:
        stored = _stored(self.path)[0]
        return self.classes[np.searchsorted(self.values, stored).clip(max=len(self.values) - 1)]

    def renumbered(self, table: np.ndarray) -> "MaskFile":
        return self._replace(classes=table[self.classes])


class _Content(NamedTuple):
    values: np.ndarray
    counts: np.ndarray
    colours: np.ndarray  # how each value looks, as 0xRRGGBB
    is_indexed: bool  # whether the values are numbers in their own right, and not just colours
    has_palette: bool
    digest: int
    size: tuple[int, ...]


def _packed(colours: np.ndarray) -> np.ndarray:
    return colours[..., :3].astype(np.int32) @ np.array([1 << 16, 1 << 8, 1], np.int32)


def _stored(path: Path) -> tuple[np.ndarray, Image.Image]:
    """A whole number for each pixel: a value, a palette's index or a packed colour."""
    with opened(path) as file:
        is_lossy, image = file.format == "JPEG", ImageOps.exif_transpose(file)
    if is_lossy:
        grey = np.asarray(image := image.convert("L"))
        if ((grey > 32) & (grey < 223)).mean() > 0.05 or 0 < grey.max() < 128:
            raise error("mask", f"{path} is a JPEG, which has blurred its classes", hint="save masks as PNG")
        return np.where(grey > 127, 255, 0), image
    if image.mode in ("RGB", "RGBA", "LA"):
        pixels = np.asarray(image := image.convert("RGBA"))
        return np.where(pixels[..., 3] > 0, _packed(pixels), 0), image
    values = np.asarray(image.convert("L") if image.mode == "1" else image)
    if values.ndim != 2 or (values.dtype.kind == "f" and (values != values.round()).any()):
        raise error("mask", f"{path} doesn't hold a whole number or an RGB colour for each pixel")
    return values.astype(np.int32), image


def _content(path: Path) -> _Content:
    stored, image = _stored(path)
    values, counts = np.unique(stored, return_counts=True)
    colours = values if image.mode == "RGBA" else values * GREY_STEP
    if image.mode == "P":
        palette = np.array([*(image.getpalette() or ()), *[0] * 768][:768]).reshape(256, 3)
        colours = _packed(palette)[values]
    digest = digest_of(np.ascontiguousarray(colours[np.searchsorted(values, stored)], "<i8"), values.astype("<i8"))
    return _Content(values, counts, colours, image.mode != "RGBA", image.mode == "P", digest, stored.shape)


def _codes(contents: list[_Content], wants_colours: bool) -> tuple[list[np.ndarray], bool]:
    """For each file, what its values stand for in the whole set, and whether those are colours."""
    pairs = {pair for own in contents for pair in zip(own.values.tolist(), own.colours.tolist(), strict=True)}
    is_grey = all(colour % GREY_STEP == 0 and colour <= WHITE for _, colour in pairs)
    if wants_colours:
        return [own.colours for own in contents], True
    if all(own.is_indexed for own in contents):
        # A program that optimises PNGs gives each file a palette of its own, or a palette for its greys.
        in_palettes = {
            pair
            for own in contents
            if own.has_palette
            for pair in zip(own.values.tolist(), own.colours.tolist(), strict=True)
        }
        is_one_palette = len({value for value, _ in in_palettes}) == len(in_palettes)
        has_twins = len({colour for _, colour in in_palettes}) < len(in_palettes)
        if not in_palettes or (is_one_palette and (has_twins or not is_grey)):
            return [own.values for own in contents], False
    return [own.colours // GREY_STEP if is_grey else own.colours for own in contents], not is_grey


def _class_list(path: Path) -> tuple[list[str], list[int] | None, bool]:
    """The names; each one's value or colour if every line gives one; and whether those are colours."""
    try:
        lines = [line.strip() for line in path.read_text(encoding="utf-8-sig").splitlines() if line.strip()]
    except UnicodeDecodeError:
        raise error("encoding", f"{path} is not UTF-8 text", hint="save it with the UTF-8 encoding") from None
    for pattern in reversed(_LINES):
        matches = [match for line in lines if (match := pattern.fullmatch(line))]
        if matches and len(matches) == len(lines):
            texts = [match["value"] for match in matches]
            parts = [ImageColor.getrgb(t) if t[0] == "#" else [*map(int, re.findall(r"\d+", t))] for t in texts]
            codes = [int(_packed(np.array(own))) if len(own) == 3 else own[0] for own in parts]
            names = [match["name"] for match in matches]
            if len(set(names)) == len(names):  # otherwise the names are such as "class 1" and "class 2"
                return names, codes, len(parts[0]) == 3
    if len(set(lines)) < len(lines):
        raise error("mask", f"{path} has the class {next(name for name in lines if lines.count(name) > 1)!r} twice")
    return lines, None, False


def _shown(code: int, is_colour: bool) -> str:
    return f"#{code:06x}" if is_colour else str(code)


def _unnamed(found: list[int], is_colour: bool, root: Path) -> dict[int, str]:
    """The classes of masks that come with no list of them."""
    hint = f"list the classes in {root / CLASS_LIST}, a line for each: its name, and then its value or colour"
    values = [code for code in found if code != UNLABELLED]
    if not is_colour and found in ([0, 255], [0, 1], [0, 2**16 - 1]):
        return dict(zip(found, ("background", "foreground"), strict=True))
    if len(found) > MOST_UNNAMED_COLOURS if is_colour else len(values) > 32 and values[-1] > 200:
        message = (
            f"the masks have {len(found)} different {'colours' if is_colour else 'values'}, as if they were smoothed"
        )
        raise error("mask", message, hint=f"resize masks with nearest-neighbour interpolation; or {hint}")
    if not is_colour and UNLABELLED in found and values and values[-1] >= max(50, 2 * len(values)):
        raise error("mask", f"the masks have the greys {listed(found)}, so 255 may be a class or unlabelled", hint=hint)
    return {code: _shown(code, is_colour) for code in (found if is_colour else values)}


def _in_order(names: list[str], found: list[int], is_colour: bool, path: Path) -> dict[int, str]:
    """The classes of masks whose list has only names."""
    if is_colour:
        message = (
            f"the masks have the colours {listed([_shown(code, True) for code in found])}, but {path} has no colours"
        )
        raise error(
            "mask", message, hint=f"write each class's colour after its name, as in: {names[0]} #{found[0]:06x}"
        )
    values = [code for code in found if code != UNLABELLED]
    if len(found) == len(names) and (found == [0, 255] or (values and values[-1] >= len(names))):
        return dict(zip(found, names, strict=True))
    if len(values) == len(names):
        return dict(zip(values, names, strict=True))
    return dict(enumerate(names))


def read_masks(paths: list[Path], root: Path) -> tuple[list[str], list[MaskFile], np.ndarray]:
    """The classes, the masks, and the pixels that each class has in each."""
    class_list = root / CLASS_LIST
    names, given, has_colours = _class_list(class_list) if class_list.is_file() else ([], None, False)
    contents = for_each(_content, paths)
    codes, is_colour = _codes(contents, has_colours)
    found = np.unique(np.concatenate(codes)).tolist()
    if given:
        named = dict(zip(given, names, strict=True))
    else:
        named = _in_order(names, found, is_colour, class_list) if names else _unnamed(found, is_colour, root)
    ignored = [code for code, name in named.items() if given and name.lower() in IGNORED_NAMES]
    classes = [name for code, name in named.items() if code not in ignored]
    if len(classes) > UNLABELLED:
        raise error("limit", f"the masks have {len(classes)} classes, and the most is {UNLABELLED}")
    numbers = {} if is_colour else {UNLABELLED: UNLABELLED}
    numbers |= {code: UNLABELLED if code in ignored else classes.index(name) for code, name in named.items()}
    masks, pixels = [], np.zeros((len(paths), len(classes)), np.int64)
    for index, (path, content, own) in enumerate(zip(paths, contents, codes, strict=True)):
        if unknown := [_shown(code, is_colour) for code in own.tolist() if code not in numbers]:
            hint = (
                f"give each line of it a value or colour, as in 'road 3'; 'void {unknown[0]}' leaves pixels unlabelled"
            )
            raise error("mask", f"{path} has {listed(unknown)}, for which {class_list} has no class", hint=hint)
        meant = np.array([numbers[code] for code in own.tolist()], np.uint8)
        pixels[index] = np.bincount(meant, content.counts, UNLABELLED + 1)[: len(classes)]
        masks.append(MaskFile(path, content.values, meant, digest_of(str(content.digest), meant), content.size))
    return classes, masks, pixels
