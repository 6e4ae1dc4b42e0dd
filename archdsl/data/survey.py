"""Reading every sample once before training: its shape, its range, and a digest of what it shows."""

import hashlib
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

from .images import GREY_MODES, Deep, Picture, is_deep, opened, picture_of, require_finite, upright
from .samples import CUSTOM, TRAIN, DataSet, Entry, Samples
from .threads import for_each
from .visits import ANY_THREAD, ONE_THREAD, SEEDED, next_draws, replayable, seed_generators

# A digest of 0 says that the content is not known. Only a deep image has a low and a high value.
FACTS = np.dtype(
    [("digest", "<u8"), *((name, "i4") for name in ("channels", "height", "width", "frames"))]
    + [(name, "f8") for name in ("low", "high")]
    + [("reading", "i1")]
)
Facts = tuple[int, int, int, int, int, float, float, int]

ORIENTATION = 0x0112
LOSSLESS = ("PNG", "BMP", "TIFF", "GIF", "PPM")
ENDINGS = {"JPEG": b"\xff\xd9", "PNG": b"IEND\xaeB`\x82"}
# A larger image is known by its file, since decoding them all would take as long as an epoch.
MOST_PIXELS_TO_DECODE = 2**20
MOST_ENTRIES_TO_READ = 10_000  # of each torch Dataset, which can be read by only one thread
ENTRIES_TO_READ_AGAIN = 64


def digest_of(*parts: Any) -> int:
    """Of bytes, text and contiguous arrays."""
    hashed = hashlib.sha256()
    for part in parts:
        hashed.update(f"{part}\0".encode(errors="surrogateescape") if isinstance(part, str) else part)
    return int.from_bytes(hashed.digest()[:8], "little")


def _facts_of_picture(picture: Picture, name: object) -> Facts:
    low = high = np.nan
    if isinstance(picture, Image.Image):
        mode = "RGBA" if picture.has_transparency_data else "RGB"
        channels = 1 if picture.mode in GREY_MODES else 3
        values = np.asarray(picture if picture.mode == mode else picture.convert(mode))
    else:
        values = picture.values if isinstance(picture, Deep) else picture
        channels = values.shape[2]
        require_finite(values, name)
    if isinstance(picture, Deep):
        low, high = float(values.min()), float(values.max())
    height, width = values.shape[:2]
    return digest_of(str(values.shape), np.ascontiguousarray(values)), channels, height, width, 1, low, high, ANY_THREAD


def _size_of(image: Image.Image) -> tuple[int, int]:
    """The upright height and width of an image that is not yet decoded."""
    # For a PNG, Pillow would decode the whole image in search of EXIF data. A TIFF gives its upright size itself.
    has_exif = image.format != "TIFF" and (image.format != "PNG" or "exif" in image.info)
    is_turned = has_exif and image.getexif().get(ORIENTATION) in (5, 6, 7, 8)
    return image.size if is_turned else image.size[::-1]


def size_of_file(path: Path) -> tuple[int, int]:
    with opened(path) as image:
        return _size_of(image)


def _facts_of_file(path: Path) -> Facts:
    image: Any
    with opened(path) as image:
        frames = image.n_frames if image.format == "TIFF" else 1
        if is_deep(image) or (image.format in LOSSLESS and image.width * image.height <= MOST_PIXELS_TO_DECODE):
            digest, channels, height, width, _, low, high, _ = _facts_of_picture(upright(image, path), path)
            return digest, channels, height, width, frames, low, high, ANY_THREAD
        # Pillow has read a JPEG up to its pixels, so a copy with other metadata has the same digest.
        content = path.read_bytes()[image.fp.tell() if image.format == "JPEG" else 0 :]
        height, width = _size_of(image)
        if not content.endswith(ENDINGS.get(image.format, b"?" * 9)):
            image.load()  # it may be cut short, and should fail now if it is going to
        return (
            digest_of(content),
            1 if image.mode in GREY_MODES else 3,
            height,
            width,
            frames,
            np.nan,
            np.nan,
            ANY_THREAD,
        )


def bytes_in(value: Any) -> list[Any]:
    if isinstance(value, tuple | list | dict):
        return [part for each in (value.values() if isinstance(value, dict) else value) for part in bytes_in(each)]
    if isinstance(value, torch.Tensor):
        return [value.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy()]
    return [value.tobytes() if isinstance(value, np.ndarray | Image.Image) else repr(value)]


def _facts_of_entry(entry: Entry, is_custom: bool, first_draws: tuple[float, ...]) -> Facts:
    seed_generators(0)  # for each, so that equal images stay equal
    if is_custom:
        facts = digest_of(*bytes_in(entry.dataset[entry.position])), 0, 0, 0, 1, np.nan, np.nan
    else:
        facts = _facts_of_picture(picture_of(entry), f"item {entry.position} of the Dataset")[:-1]
    return *facts, ANY_THREAD if next_draws() == first_draws else SEEDED


def _facts_of_entries(entries: list[Entry], is_custom: bool) -> np.ndarray:
    def facts_at(index: int) -> Facts:
        return _facts_of_entry(entries[index], is_custom, first_draws)

    def is_the_same_in_threads() -> bool:
        try:
            return [facts[0] for facts in for_each(facts_at, read[:ENTRIES_TO_READ_AGAIN])] == digests
        except Exception:  # one thread alone has just read them
            return False

    count = min(len(entries), MOST_ENTRIES_TO_READ)
    read = [index * len(entries) // count for index in range(count)]
    with replayable():
        first_draws = next_draws()
        found = np.array(list(map(facts_at, read)), FACTS)
        digests, is_seeded = found["digest"][:ENTRIES_TO_READ_AGAIN].tolist(), (found["reading"] == SEEDED).any()
        has_own_generator = [facts_at(index)[0] for index in read[:ENTRIES_TO_READ_AGAIN]] != digests
        if not (has_own_generator or is_seeded or is_the_same_in_threads()):
            found["reading"] = ONE_THREAD
    facts = np.repeat(found[:1], len(entries))
    facts["digest"] = 0
    facts[read] = found
    # A Dataset that makes up its items gives the same one for the same seed, and yet they are no copies.
    if has_own_generator or (is_seeded and len(np.unique(found["digest"])) <= count / 2):
        facts["digest"] = 0
    return facts


def with_facts(samples: Samples, is_custom: bool = False) -> Samples:
    """Raises on a broken file."""
    items = samples.items
    if isinstance(items[0], Entry):
        return replace(samples, facts=_facts_of_entries(items, is_custom))
    if isinstance(items, np.ndarray):
        return replace(samples, facts=np.array([_facts_of_picture(image, "an image") for image in items], FACTS))
    return replace(samples, facts=np.array(for_each(_facts_of_file, items), FACTS))


def surveyed(data: DataSet) -> DataSet:
    splits = {name: with_facts(samples, data.task == CUSTOM) for name, samples in data.splits.items()}
    return replace(data, splits=splits)


def range_of(facts: np.ndarray) -> tuple[float, float] | None:
    """The least and the largest value, if all the images are deep."""
    low, high = float(facts["low"].min()), float(facts["high"].max())
    return None if np.isnan(low) else (low, high if high > low else low + 1)


def manifest(data: DataSet) -> np.ndarray:
    """For each sample of each split, a digest of all that training reads of it."""
    found = []
    for split, samples in sorted(data.splits.items()):
        labels = samples.labels.astype("<f8").reshape(len(samples), -1)
        names, images = samples.names(data.root), samples.facts["digest"].astype("<u8")[:, None]
        for index, name in enumerate(names):
            mask = None if samples.masks is None else samples.masks[index]
            content = mask if isinstance(mask, np.ndarray) else str(getattr(mask, "digest", ""))
            found.append(digest_of(split, name, images[index], labels[index], content))
    return np.array(found, "<u8")


def content_digest(data: DataSet, digests: np.ndarray) -> str:
    """Of the whole data set, whose manifest is `digests`."""
    groups = [own.groups.astype("<i8") for _, own in sorted(data.splits.items()) if own.groups is not None]
    return f"{digest_of(data.task, *data.classes, digests, *groups):016x}"


def names_digest(data: DataSet) -> str:
    """What runs of format 1 know of their data: the names and classes of the training images."""
    train = data.splits[TRAIN]
    text = "\n".join(train.names(data.root)).encode(errors="surrogateescape")
    return hashlib.sha256(text + train.labels.astype("<i8").tobytes()).hexdigest()[:16]
