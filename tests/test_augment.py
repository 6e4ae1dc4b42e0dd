"""Augmentations, against torchvision's and timm's."""

import random
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import torch
from photos import TINY, make_folder, make_scenes, save
from PIL import Image
from scipy.stats import ks_2samp
from timm.data import auto_augment, mixup
from timm.loss import BinaryCrossEntropy
from torchvision.transforms import InterpolationMode, v2

import archdsl
from archdsl import ArchError
from archdsl.data import operations, store
from archdsl.data.augment import Batch, Pipeline
from archdsl.data.boxes import random_boxes
from archdsl.data.catalog import open_data
from archdsl.data.samples import Entry, Samples
from archdsl.data.survey import surveyed, with_facts
from archdsl.data.transforms import Transform, divided
from archdsl.data.visits import with_repeats
from archdsl.elaborate import elaborate
from archdsl.ir.recipe import (
    Bce,
    CenterCrop,
    ColorJitter,
    CutMix,
    Cutout,
    Flip,
    Mixup,
    Preprocessing,
    RandAugment,
    RandomErasing,
    RandomResizedCrop,
    Recipe,
    Repeated,
    Rotate,
    Stretch,
    Translate,
    TrivialAugment,
)
from archdsl.runs.record import Outputs, Settings
from archdsl.tasks import TASKS
from archdsl.training.step import Step

CPU = torch.device("cpu")
MEAN = (0.4, 0.5, 0.6)
FILL = (102, 128, 153)
PHOTO = (np.random.default_rng(0).random((20, 28, 3)) ** 2 * 220 + 10).astype(np.uint8)


def pipeline_of(*steps, shape=(1, 6, 6)):
    return Pipeline(Preprocessing(input=shape, fit=Stretch()), CPU, steps)


def test_an_alternating_flip_shows_both_sides_in_any_two_epochs():
    pipeline, images = pipeline_of(Flip(alternating=True)), torch.arange(6.0).expand(200, 6, 6)[..., None]

    def flipped(seed, epoch):
        random = np.random.default_rng([seed, epoch])
        order = random.permutation(200)
        (x,) = pipeline(images, torch.zeros(200), pipeline.draw(order, random, seed, epoch)).inputs
        return (x[:, 0, 0, 0] == 5).numpy()[order.argsort()]

    assert all((flipped(0, epoch) != flipped(0, epoch + 1)).all() for epoch in range(3))
    assert 70 < flipped(0, 0).sum() < 130
    assert 70 < (flipped(0, 0) != flipped(1, 0)).sum() < 130


@pytest.mark.parametrize("by", [2, 4])
def test_a_reflected_shift_is_a_window_of_the_padded_image(by):
    image, pipeline = np.arange(20.0).reshape(4, 5), pipeline_of(Translate(by=by, border="reflect"))
    images = torch.tensor(image).expand(900, 4, 5)[..., None]
    (x,) = pipeline(images, torch.zeros(900), pipeline.draw(np.arange(900), np.random.default_rng(0))).inputs
    windows = np.lib.stride_tricks.sliding_window_view(np.pad(image, by, mode="reflect"), (4, 5))
    assert set(map(tuple, x.flatten(1).tolist())) == set(map(tuple, windows.reshape(-1, 20).tolist()))


def transform_of(*steps, shape=(3, 20, 28)):
    return Transform(steps, Preprocessing(input=shape, fit=Stretch(), mean=MEAN[: shape[0]], std=(0.1,)))


def ours(step, count, pixels=PHOTO):
    transform = transform_of(step, shape=(pixels.shape[2], *pixels.shape[:2]))
    return [transform(pixels, None, seed)[0] for seed in range(count)]


def theirs(transform, count, pixels=PHOTO):
    torch.manual_seed(0)
    random.seed(0)
    np.random.seed(0)
    image = Image.fromarray(pixels.squeeze())
    return [np.atleast_3d(transform(image)) for _ in range(count)]


def timms(config, **others):
    settings = {"img_mean": FILL, "interpolation": Image.Resampling.BICUBIC, **others}
    return auto_augment.rand_augment_transform(config, settings)


def assert_alike(first, second):
    """That two samples of rows have one distribution in each column."""
    assert ks_2samp(np.array(first), np.array(second), method="asymp").pvalue.min() > 1e-3


@pytest.mark.parametrize(
    ("step", "reference", "pixels"),
    [
        (RandAugment(ops=1), v2.RandAugment(1), PHOTO),
        (RandAugment(ops=1, magnitude=23), v2.RandAugment(1, 23), PHOTO[..., :1]),
        (RandAugment(ops=1, magnitude=6, style="timm"), timms("rand-n1-m6-inc1"), PHOTO),
        (RandAugment(ops=1, magnitude=9, style="timm"), timms("rand-n1-m9-inc1"), PHOTO),
    ],
)
def test_rand_augment_gives_the_very_images_of_torchvision_and_timm_as_often(step, reference, pixels):
    found, expected = (
        Counter(image.tobytes() for image in images)
        for images in (ours(step, 500, pixels), theirs(reference, 500, pixels))
    )
    assert found.keys() == expected.keys()
    assert all(abs(found[key] - expected[key]) < 4 * (found[key] + expected[key]) ** 0.5 for key in found)


def test_trivial_augment_has_torchvisions_operations_at_every_scale():
    reference, image = v2.TrivialAugmentWide(), Image.fromarray(PHOTO)
    for level in (7, 19, 29):
        found, expected = set(), set()
        for sign in (1, -1):
            for operation in operations.TRIVIAL_AUGMENT.values():
                operation(canvas := operations.Canvas(PHOTO, None, None, "nearest"), sign * level / 30)
                found.add(canvas.image.tobytes())
            for name, (scale, is_signed) in reference._AUGMENTATION_SPACE.items():
                values = scale(31, 20, 28)
                value = 0.0 if values is None else float(values[level]) * (sign if is_signed else 1)
                result = reference._apply_image_or_video_transform(
                    image, name, value, InterpolationMode.NEAREST, reference._fill
                )
                expected.add(result.tobytes())
        assert found == expected


@pytest.mark.parametrize(
    ("step", "reference"),
    [
        (TrivialAugment(), v2.TrivialAugmentWide()),
        (RandAugment(magnitude=9, std=2, style="timm"), timms("rand-m9-mstd2-inc1")),
        (ColorJitter(brightness=0.4, contrast=0.3, saturation=1.2, hue=0.1), v2.ColorJitter(0.4, 0.3, 1.2, 0.1)),
        (Rotate(degrees=40), v2.RandomRotation(40, InterpolationMode.BILINEAR, fill=FILL)),
        (
            RandomResizedCrop(interpolation="bicubic"),
            v2.RandomResizedCrop((20, 28), ratio=(1.4 * 3 / 4, 1.4 * 4 / 3), interpolation=3),
        ),
    ],
)
def test_a_step_changes_images_as_much_as_its_reference(step, reference):
    def figures(images):
        return [(image.mean(), image.std(), np.abs(image - PHOTO.astype(int)).mean()) for image in images]

    assert_alike(figures(ours(step, 400)), figures(theirs(reference, 400)))


@pytest.mark.parametrize("size", [(60, 80), (10, 200)])
def test_boxes_lie_as_torchvisions_do(size):
    torch.manual_seed(0)
    image, generator = torch.zeros(1, *size), np.random.default_rng(0)
    crop, erasing = v2.RandomResizedCrop(8), v2.RandomErasing(ratio=(0.3, 1.0))
    expected = [[*crop.make_params([image]).values()] for _ in range(500)]
    assert_alike(random_boxes(RandomResizedCrop(), size, 500, generator), expected)
    drawn = (erasing.make_params([image]) for _ in range(500))
    expected = [[0 if box["v"] is None else box[key] for key in "ijhw"] for box in drawn]
    assert_alike(random_boxes(RandomErasing(ratio=(0.3, 1.0)), size, 500, generator), expected)


def test_a_crop_of_a_batch_is_torchvisions():
    images, pipeline = torch.rand(20, 9, 12, 1), pipeline_of(RandomResizedCrop(), shape=(1, 9, 12))
    draws = pipeline.draw(np.arange(20), np.random.default_rng(0))
    assert 0.85 < (draws[:, 0, 3] / draws[:, 0, 2]).median() / (12 / 9) < 1.15
    boxes = zip(images.permute(0, 3, 1, 2), draws[:, 0].long().tolist(), strict=True)
    expected = torch.stack([v2.functional.resized_crop(image, *box, (9, 12)) for image, box in boxes])
    torch.testing.assert_close(pipeline(images, torch.zeros(20), draws).inputs[0], expected)


def test_erasing_leaves_the_mean_or_standard_noise():
    black = np.zeros_like(PHOTO)
    erased = ours(RandomErasing(p=0.25), 400, black)
    assert 70 < sum(image.any() for image in erased) < 130
    assert {*map(tuple, np.unique(np.reshape(erased, (-1, 3)), axis=0).tolist())} == {(0, 0, 0), FILL}
    noise = np.reshape(ours(RandomErasing(p=1, fill="noise"), 50, black), (-1, 3))
    normalised = (noise[noise.any(1)] / 255 - MEAN) / 0.1
    np.testing.assert_allclose([normalised.mean(0), normalised.std(0)], [[0] * 3, [1] * 3], atol=0.05)


def test_cutmix_pastes_timms_boxes_and_shares_the_label_by_area():
    np.random.seed(0)
    images, pipeline = (torch.arange(600.0) % 2)[:, None, None, None].expand(600, 40, 60, 1), pipeline_of(CutMix())
    (x,), _, share = pipeline(images, torch.zeros(600), pipeline.draw(np.arange(600), np.random.default_rng(0)))
    torch.testing.assert_close((x[:, 0] == images[..., 0]).float().mean((1, 2)), share)
    assert_alike(share.numpy(), [mixup.cutmix_bbox_and_lam((40, 60), np.random.beta(1, 1))[1] for _ in range(600)])


def test_a_batch_gets_either_mixup_or_cutmix_and_its_masks_follow():
    pipeline, masks = pipeline_of(Mixup(alpha=9), CutMix(), Flip()), torch.randint(9, (8, 6, 6))
    blends = 0
    for seed in range(60):
        draws = pipeline.draw(np.arange(8), np.random.default_rng(seed))
        (x,), moved, share = pipeline(masks[..., None].float(), masks, draws)
        torch.testing.assert_close(x[:, 0], torch.lerp(moved.roll(1, 0).float(), moved.float(), share[:, None, None]))
        blends += (share < 1).all()
        assert (share < 1).all() or (share == 1).all()
    assert 18 < blends < 42


@pytest.mark.parametrize("threshold", [None, 0.2])
@pytest.mark.parametrize("task", ["classification", "multilabel"])
def test_bce_on_mixed_images_is_timms(task, threshold):
    settings = Settings.model_construct(
        classes=tuple("abcde"), recipe=Recipe(loss=Bce(threshold=threshold)), digests={}
    )
    scores, share, classes = torch.randn(40, 5), torch.rand(40), torch.randint(5, (40,))
    flags = torch.eye(5)[classes]
    batch = Batch((), classes if task == "classification" else flags, share)
    reference = BinaryCrossEntropy(0.0, threshold, sum_classes=task == "classification")
    expected = reference(scores, share[:, None] * flags + (1 - share[:, None]) * flags.roll(1, 0))
    torch.testing.assert_close(TASKS[task](settings, Outputs(), CPU).training_loss(scores, batch)[0] / 40, expected)


def test_repeats_share_a_batch_but_are_seldom_neighbours():
    order = with_repeats(np.arange(240)[::-1], Recipe(batch=60, augment=(Repeated(),)), np.random.default_rng(0))
    assert np.array_equal(np.sort(order.reshape(4, 60))[:, ::-1].ravel(), np.arange(240)[::-1].repeat(3)[:240])
    assert (order == np.roll(order, 1)).mean() < 0.1


@pytest.mark.parametrize("table", ["TRIVIAL_AUGMENT", "TIMM_RAND_AUGMENT"])
@pytest.mark.parametrize("kind", ["deep", "normalised", "five channels"])
def test_other_images_get_what_8_bit_ones_do(table, kind):
    grey = np.add.outer(np.arange(20) * 5, np.arange(28) * 5).astype(np.uint8)[..., None]
    grey[0, :2, 0] = 0, 255
    scale, offset = {"deep": (1 / 255, 0), "normalised": (1 / 64, -2), "five channels": (1, 0)}[kind]
    other = grey.repeat(5, 2) if kind == "five channels" else grey.astype(np.float32) * scale + offset
    for name, operation in getattr(operations, table).items():
        canvases = [operations.Canvas(pixels, None, None, "nearest") for pixels in (grey, other)]
        for canvas in canvases:
            operation(canvas, 0.5)
        expected, found = (canvas.arrays()[0] for canvas in canvases)
        assert (found.dtype, found.shape) == (other.dtype, other.shape)
        assert np.abs((found.astype(float) - offset) / scale - expected).mean() < 2, name


@pytest.mark.parametrize(
    "steps",
    [
        [Rotate(degrees=90, interpolation="nearest")],
        [Translate(by=4), RandomResizedCrop(interpolation="nearest", size=12)],
    ],
)
def test_a_mask_moves_with_its_single_image(steps):
    for seed in range(10):
        pixels, mask = transform_of(*steps)(PHOTO, PHOTO[..., 0].copy(), seed)
        assert np.array_equal(pixels[..., 0], np.where(mask == 255, FILL[0], mask))


def test_rand_augment_moves_a_mask_but_never_recolours_it():
    results = [transform_of(RandAugment(ops=1))(PHOTO, PHOTO[..., 0].copy(), seed) for seed in range(40)]
    moved = [(pixels, mask) for pixels, mask in results if not np.array_equal(mask, PHOTO[..., 0])]
    assert 5 < len(moved) < 25
    assert all(np.array_equal(pixels[..., 0], np.where(mask == 255, 0, mask)) for pixels, mask in moved)


def test_steps_keep_their_order_but_flips_and_mixing_wait_for_the_batch(tmp_path):
    samples = surveyed(open_data(make_folder(tmp_path / "set", 1))).splits["train"]
    crop, cut, turn = RandomResizedCrop(), Cutout(size=2), Rotate(degrees=5)

    def parts(*steps, side=8):
        return divided(steps, samples, Preprocessing(input=(3, side, side), fit=CenterCrop()))

    assert parts(Flip(), cut, crop) == ((), (Flip(), cut, crop))
    assert parts(Flip(), cut, crop, side=6) == ((cut, crop), (Flip(),))
    assert parts(Mixup(), turn, crop, cut) == ((turn, crop), (Mixup(), cut))


def test_a_datasets_random_transform_differs_between_visits_and_leaves_the_generators_alone():
    class Noise:
        def __getitem__(self, index):
            return torch.rand(1, 2, 2), 0

    samples = with_facts(Samples([Entry(Noise(), 0)], np.zeros(1, int)))
    images, before = store.Store(samples, Preprocessing(input=(1, 2, 2), fit=Stretch()), CPU), torch.get_rng_state()
    ((x, _),) = images.batches([torch.zeros(3, dtype=torch.long)], [torch.tensor([5, 6, 5])])
    assert x[0].equal(x[2]) and not x[0].equal(x[1]) and torch.get_rng_state().equal(before)


@pytest.fixture
def train(spec, monkeypatch):
    """Gives the images of each step, from 0 to 1, and the run."""
    seen, loss = [], Step._loss
    monkeypatch.setattr(Step, "_loss", lambda step, batch: seen.append(batch.inputs[0]) or loss(step, batch))
    monkeypatch.setattr("archdsl.training.loop.Trainer._draw", lambda trainer: None)

    def go(data, augment, text=TINY, **settings):
        seen.clear()
        settings |= {"train.augment": augment, "train.normalize": "none"} if augment else {}
        options = {"optimize": False, "precision": "float32", "quiet": True, "device": "cpu"}
        return seen, archdsl.train(spec(text), data, epochs=2, set=settings, **options)

    return go


@pytest.mark.filterwarnings("ignore:the centre crop")
@pytest.mark.parametrize("size", [(16, 64), (160, 640)])
def test_a_random_crop_sees_the_sides_of_an_image_whether_it_is_kept_or_not(train, monkeypatch, size):
    for number in range(16):
        pixels = np.full((*size, 3), number, np.uint8)
        pixels[:, : size[1] // 4, 0] = pixels[:, -size[1] // 4 :, 2] = 255
        save(f"wide/{number % 2}/{number}.png", pixels)
    x = torch.cat(train("wide", "[random_resized_crop(size = 75%)]", input=(3, 8, 8))[0])
    assert x.shape[1:] == (3, 6, 6) and x[:, 0].max() == x[:, 2].max() == 1
    monkeypatch.setattr(store, "RESIDENT_BYTES", 0)
    assert torch.cat(train("wide", "[random_resized_crop(size = 75%)]", input=(3, 8, 8))[0]).equal(x)


def test_segmentation_takes_every_step(train):
    steps = "[repeated, random_resized_crop(size = 4), vertical_flip, rotate(9), trivial_augment, cutmix]"
    network = "network N(input = 3x8x8, classes = 2) { conv(classes, 1) }"
    seen, run = train(make_scenes(Path("set")), steps, network)
    assert seen[0].shape[2:] == (4, 4) and np.isfinite(run.metrics()[-1]["train_loss"])
    with pytest.raises(ArchError, match="threshold needs classes or tags"):
        train("set", steps, network, **{"train.loss": "bce(0.2)"})


@pytest.mark.filterwarnings("ignore:the centre crop")
@pytest.mark.parametrize(
    ("name", "small", "side"),
    [("a3", {"depths": [1]}, 160), ("deit", {"width": 12, "depth": 2, "heads": 2, "patch": 56}, 224)],
)
def test_a_published_recipe_is_short_and_trains(train, name, small, side):
    page = (Path(__file__).parents[1] / "docs/augmentation.md").read_text()
    text = page.partition(f"# {name}.arch\n")[2].partition("```")[0]
    assert 0 < len(text.splitlines()) < 20
    data = make_folder(Path("set"), 2, sizes=[(230, 240), (250, 230)])
    seen, run = train(data, None, text, **small)
    assert seen[0].shape == (3, 3, side, side) and run.record.input == (3, 224, 224)
    assert np.isfinite([[epoch["train_loss"], epoch["test_loss"]] for epoch in run.metrics()]).all()


def test_a_network_of_one_size_refuses_smaller_crops(train):
    network = "network N(input = 3x8x8, classes = 2) { flatten -> linear(classes) }"
    with pytest.raises(ArchError, match="made for 8x8, fails on crops of 6x6"):
        train(make_folder(Path("set"), 3), "[random_resized_crop(size = 6)]", network)


@pytest.mark.parametrize(
    ("step", "message"), [("color_jitter", "needs an amount"), ("rand_augment(2, 15, style = 'timm')", "0 to 10")]
)
def test_a_step_that_makes_no_sense_is_refused(step, message):
    with pytest.raises(ArchError, match=message):
        elaborate("lenet", {"train.augment": f"[{step}]"})
