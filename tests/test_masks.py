"""Masks as people save them, and geometry that keeps them on their images."""

from pathlib import Path

import numpy as np
import pytest
import torch
from photos import make_scenes, save
from PIL import Image

import archdsl
from archdsl import ArchError
from archdsl.data.augment import Pipeline
from archdsl.data.catalog import open_data
from archdsl.data.scenes import Crops
from archdsl.data.survey import surveyed
from archdsl.ir.recipe import Flip, Preprocessing, RandomResizedCrop, Stretch, Tiles, Translate

CPU = torch.device("cpu")
# The second lacks a class, so that a palette of its own numbers the others differently.
TRUE = np.kron([[[0, 1], [2, 0]], [[2, 2], [0, 2]]], np.ones((8, 8))).astype(np.uint8)
COLOURS = np.array([(0, 0, 0), (0, 128, 0), (128, 0, 0)], np.uint8)
NAMES = "sky\nroad\ncar\n"


def with_palette(mask, colours=COLOURS):
    image = Image.fromarray(mask)
    image.putpalette(colours.tobytes())
    return image


def optimised(colours):
    def convert(mask):
        present, indices = np.unique(mask, return_inverse=True)
        return with_palette(indices.reshape(mask.shape).astype(np.uint8), colours[present])

    return convert


def read(convert, listing=None, suffix="png"):
    for number, mask in enumerate(TRUE):
        save(f"set/images/{number}.jpg", np.zeros((16, 16, 3), np.uint8))
        save(f"set/masks/{number}.{suffix}", convert(mask))
    if listing:
        Path("set/classes.txt").write_text(listing, encoding="utf-8-sig")
    data = open_data("set")
    return data.classes, np.stack([mask.read() for mask in data.splits["train"].masks])


@pytest.mark.parametrize(
    ("convert", "listing"),
    [
        (lambda mask: mask, None),
        (lambda mask: mask, NAMES),
        (lambda mask: mask + 1, NAMES),
        (lambda mask: mask.astype(np.uint16), NAMES),
        (lambda mask: np.dstack([mask] * 3), NAMES),
        (lambda mask: np.array([0, 128, 255], np.uint8)[mask], NAMES),
        (lambda mask: 9 - mask, "9 sky\r\n8 road\r\n\r\n7 car\r\n"),
        (with_palette, NAMES),
        (with_palette, "sky 0 0 0\nroad 0 128 0\ncar 128 0 0"),
        (optimised(COLOURS), None),
        (optimised(np.repeat([[0], [1], [2]], 3, 1).astype(np.uint8)), NAMES),
        (lambda mask: COLOURS[mask], None),
        (lambda mask: COLOURS[::-1][mask], "sky, #800000\nroad, #008000\ncar, #000000"),
        (lambda mask: np.dstack([np.array([(9, 9, 9), *COLOURS[1:]], np.uint8)[mask], 255 * mask.clip(0, 1)]), None),
    ],
)
def test_every_form_gives_the_same_classes(convert, listing):
    classes, masks = read(convert, listing)
    assert classes == ["sky", "road", "car"] if listing else len(classes) == 3
    assert (masks == TRUE).all()


@pytest.mark.parametrize(
    ("convert", "suffix"),
    [
        (lambda mask: mask > 0, "png"),
        (lambda mask: 255 * mask.clip(0, 1), "png"),
        (lambda mask: 255 * mask.clip(0, 1), "jpg"),
        (lambda mask: np.dstack([255 * mask.clip(0, 1)] * 3), "bmp"),
        (lambda mask: Image.fromarray(255 * mask.clip(0, 1)).convert("P"), "gif"),
    ],
)
def test_255_is_the_second_of_two_classes(convert, suffix):
    classes, masks = read(convert, suffix=suffix)
    assert classes == ["background", "foreground"] and (masks == (TRUE > 0)).all()


@pytest.mark.parametrize(
    ("convert", "listing"),
    [
        (lambda mask: np.where(mask == 2, 255, mask), None),
        (lambda mask: np.where(mask == 2, 255, mask), "sky\nroad"),
        (lambda mask: COLOURS[mask], "0 0 0 sky\n0 128 0 road\n128 0 0 Void"),
    ],
)
def test_unlabelled_pixels(convert, listing):
    classes, masks = read(convert, listing)
    assert len(classes) == 2 and (masks == np.where(TRUE == 2, 255, TRUE)).all()


@pytest.mark.parametrize(
    ("convert", "listing", "suffix", "message"),
    [
        (lambda mask: np.array([0, 128, 255], np.uint8)[mask], None, "png", "255 may be a class or unlabelled"),
        (lambda mask: np.arange(256, dtype=np.uint8).reshape(16, 16), None, "png", "smoothed"),
        (lambda mask: COLOURS[mask], NAMES, "png", "has no colours"),
        (lambda mask: mask, "sky\nroad", "png", r"0.png has 2, for which"),
        (lambda mask: mask, None, "jpg", "is a JPEG"),
        (lambda mask: mask[:8], None, "png", "is 16x16, but its mask"),
    ],
)
def test_an_ambiguous_mask_gets_a_message(convert, listing, suffix, message):
    with pytest.raises(ArchError, match=message):
        read(convert, listing, suffix)


@pytest.mark.parametrize(("folder", "message"), [("masks", "no mask for 3.png"), ("images", "no image for 3.png")])
def test_a_missing_partner_is_named(folder, message):
    (make_scenes(Path("set/train")) / folder / "3.png").unlink()
    with pytest.raises(ArchError, match=message):
        open_data("set")


@pytest.mark.parametrize("step", [Flip(), Translate(by=3), Translate(by=3, border="reflect"), RandomResizedCrop()])
def test_masks_move_with_their_images_and_are_never_blended(step):
    masks = torch.tensor(10 * TRUE + 10).repeat(20, 1, 1)
    pipeline = Pipeline(Preprocessing(input=(1, 16, 16), fit=Tiles()), CPU, (step,))
    (x,), moved, _ = pipeline(masks[..., None].float(), masks, pipeline.draw(np.arange(40), np.random.default_rng(0)))
    assert not moved.equal(masks) and {*moved.unique().tolist()} <= {10, 20, 30, 255}
    # Only where the image was interpolated between two regions may the two differ.
    is_same = (x[:, 0] - torch.where(moved == 255, 0, moved)).abs() < 1e-3
    assert is_same.float().mean() > 0.75 if isinstance(step, RandomResizedCrop) else is_same.all()
    assert ((x[:, 0] - torch.where(moved == 255, 0, moved)).abs() <= 15).all()


@pytest.mark.parametrize(("fit_", "count"), [(Tiles(), 12 + 1), (Stretch(interpolation="nearest"), 2)])
def test_crops_cover_large_images_and_pad_small_ones(fit_, count):
    samples = surveyed(open_data(make_scenes(Path("set"), 2, [(24, 32), (6, 4)]))).splits["train"]
    crops = Crops(samples, Preprocessing(input=(3, 8, 8), fit=fit_), CPU)
    (images, masks), (again, _), (other, _) = (
        next(crops.batches([torch.arange(count)], [torch.arange(count) + seed])) for seed in (0, 0, 99)
    )
    assert len(crops) == count and images.equal(again) and images.equal(other) == (count == 2)
    assert (2 - images.argmax(3) == masks)[masks != 255].all()
    assert (masks[-1] != 255).sum() == (20 if count > 2 else 56)


@pytest.mark.parametrize("size", [(8, 8), (5, 30), (21, 19)])
def test_tiles_give_what_the_whole_image_gives(fit, size):
    run = fit(make_scenes(Path("set"), sizes=[(16, 16)]), "conv(classes, 1)")
    assert run.record.input == (3, 8, 8)
    predict, path = archdsl.predictor(run), make_scenes(Path("new"), 1, [size], seed=1) / "images/0.png"
    assert (predict.masks(path)[0] == predict.model(predict.transform(path)[None])[0].argmax(0).numpy()).all()
