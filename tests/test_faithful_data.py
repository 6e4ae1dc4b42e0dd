"""The network gets the data that the user has, and what is left out or cut off is named."""

import io
import json
import shutil
import struct
import time
import zlib
from pathlib import Path

import numpy as np
import pytest
import torch
from photos import make_folder, save
from PIL import Image
from torch.utils.data import ConcatDataset, Subset, TensorDataset
from torchvision.datasets import ImageFolder

import archdsl
from archdsl import ArchError
from archdsl.data.catalog import open_data
from archdsl.data.images import decode
from archdsl.data.splits import for_training
from archdsl.data.store import Store
from archdsl.data.survey import FACTS, surveyed
from archdsl.ir.recipe import CenterCrop, Preprocessing, Recipe, Stretch
from archdsl.training.sizing import input_choices

RANDOM = np.random.default_rng(0)


@pytest.mark.parametrize(
    ("suffix", "dtype", "levels", "noise"),
    [
        ("png", np.uint16, (2000, 2100), 10),
        ("tif", np.uint16, (60_000, 60_010), 2),
        ("tif", np.int32, (2**30, 2**30 + 50), 5),
        ("tif", np.float32, (-700, -100), 10),
        ("tif", np.float32, (1e-9, 2e-9), 1e-10),
    ],
)
def test_deep_images_keep_their_values(fit, suffix, dtype, levels, noise):
    values = RANDOM.normal(np.array(levels)[:, None, None, None], noise, (2, 6, 8, 8)).astype(dtype)
    for label, number in np.ndindex(2, 6):
        save(f"set/{'train' if number else 'test'}/{label}/{number}.{suffix}", values[label, number])
    run = fit("set")
    train = values[:, 1:].astype(float)
    expected = torch.tensor((values[:, :1] - train.mean()) / train.std()).float()
    torch.testing.assert_close(next(archdsl.batches(run))[0], expected, atol=1e-4, rtol=0)
    predict = archdsl.predictor(run)
    torch.testing.assert_close(predict.transform(f"set/test/1/0.{suffix}"), expected[1], atol=1e-4, rtol=0)
    with pytest.raises(ArchError, match="has 8 bits"):
        predict(Image.new("L", (8, 8)))


def test_16_bit_colour_keeps_its_low_bytes():
    def chunk(kind, content):
        return struct.pack(">I", len(content)) + kind + content + struct.pack(">I", zlib.crc32(kind + content))

    values = RANDOM.integers(0, 4096, (4, 5, 3))
    rows = b"".join(b"\0" + row.astype(">u2").tobytes() for row in values)
    header = chunk(b"IHDR", struct.pack(">2I5B", 5, 4, 16, 2, 0, 0, 0))
    Path("a.png").write_bytes(b"\x89PNG\r\n\x1a\n" + header + chunk(b"IDAT", zlib.compress(rows)) + chunk(b"IEND", b""))
    found = decode(Path("a.png"), Preprocessing(input=(3, 4, 5), fit=Stretch(), range=(0, 4095)))
    np.testing.assert_allclose(found * 4095, values, atol=1e-3)


@pytest.mark.parametrize(
    ("pixels", "message"),
    [(np.full((8, 8), 3000, np.uint16), "one bit depth"), (np.full((8, 8), np.nan, np.float32), "NaN")],
)
def test_a_deep_image_that_cant_join_the_others_is_named(fit, pixels, message):
    save(make_folder(Path("set"), 3) / "red/odd.tif", pixels)
    with pytest.raises(ArchError, match=f"(?s)odd.tif.*{message}"):
        fit("set")


def test_a_held_out_class_that_training_lacks_is_named(fit):
    make_folder(Path("set/train"), 3)
    make_folder(Path("set/test"), 2, seed=1).joinpath("red").rename("set/test/Red")
    with pytest.raises(ArchError, match=r"(?s)training lacks: 'Red'.*is 'red'"):
        fit("set")


def test_datasets_are_matched_by_name():
    every, some = ImageFolder(make_folder(Path("a"), 2)), ImageFolder(make_folder(Path("b"), 2, ["green", "red"]))
    data = open_data({"test": Subset(some, [0, 3]), "train": ConcatDataset([some, every])})
    names = {split: [data.classes[label] for label in own.labels] for split, own in data.splits.items()}
    assert names == {
        "train": ["green", "green", "red", "red", "blue", "blue", "green", "green", "red", "red"],
        "test": ["green", "red"],
    }


@pytest.mark.parametrize("attribute", [False, True])
@pytest.mark.parametrize("label", [0.5, -1, float("nan")])
def test_a_label_that_is_no_class_number_is_refused(label, attribute):
    dataset = TensorDataset(torch.zeros(3, 3, 8, 8), torch.tensor([0, 1.0, label]))
    if attribute:
        dataset.targets = dataset.tensors[1]
    with pytest.raises(ArchError, match=r"(?s)is no class number.*regression"):
        open_data(dataset)


@pytest.mark.parametrize(
    "folders",
    [
        {"training_set": "train", "test_set": "test"},
        {"seg_train/seg_train": "train", "seg_test/seg_test": "test"},
        {"train": "train", "dev": "val", "eval": "test"},
        {"Train2017": "train", "eval": "val", "testing": "test"},
        {"train": "train", "val": "val", "validation": "val"},
    ],
)
def test_split_folders_are_never_classes(folders):
    for folder in folders:
        make_folder(Path("set", folder), 1)
    data = open_data("set")
    assert (data.classes, data.warnings) == (["blue", "green", "red"], ())
    for split, samples in data.splits.items():
        own = [folder for folder in folders if folders[folder] == split]
        assert sorted({name.rsplit("/", 2)[0] for name in samples.names(data.root)}) == own


def test_whatever_is_left_out_is_named(fit, capsys):
    for seed, split in enumerate(("train", "test", "extra", "unsorted")):
        make_folder(Path("set", split), 2, seed=seed)
    Path("set/train/empty").mkdir()
    Path("set/train/moved").symlink_to("nowhere")
    for name in ("train/loose.png", "train/red/other.tga"):
        save(Path("set", name), Image.new("RGB", (8, 8)))
    save("set/train/red/stack.tif", Image.new("L", (8, 8)), save_all=True, append_images=[Image.new("L", (8, 8))])
    fit("set")
    said = [line for line in capsys.readouterr().err.splitlines() if line.startswith("warning: left out")]
    names = ("unsorted", "extra", "train/empty", "train/moved", "train/loose.png", "other.tga", "stack.tif")
    assert [name for name in names if name not in "".join(said)] == []
    with pytest.warns(UserWarning, match="left out"):
        fit("set", quiet=True)


def test_copies_stay_on_one_side():
    for path in list(make_folder(Path("set")).glob("*/*")):
        with Image.open(path) as image:
            image.save(path.with_suffix(".bmp"))
            exif = image.getexif()
            exif[0x010E] = "a caption"
            image.save(path.with_name(f"{path.stem}-photo.jpg"), quality=95)
            image.save(path.with_name(f"{path.stem}-photo.jpeg"), quality=95, exif=exif)
    whole = surveyed(open_data("set"))
    for seed in range(3):
        data = for_training(whole, Recipe(validation=0.1), seed)
        stems = [{path.with_suffix("") for path in samples.items} for samples in data.splits.values()]
        assert sorted(map(len, stems)) == [6, 12, 42]
        assert len(set.union(*stems)) == 60


def test_copies_across_the_users_own_splits_are_counted(fit, capsys):
    make_folder(Path("set/train"), 3), make_folder(Path("set/test"), 2, seed=1)
    shutil.copy("set/train/red/0.png", "set/test/blue/again.png")
    fit("set")
    assert "1 of the 7 samples of test are identical to ones of train" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("sizes", "expected"),
    [
        ([(60, 240)], (60, 240)),
        ([(480, 640), (960, 1280)], (224, 299)),
        ([(900, 300)], (672, 224)),
        ([(500, 500), (300, 300)], (224, 224)),
        ([(480, 640), (640, 480)], (224, 224)),
    ],
)
def test_a_shared_aspect_ratio_is_kept(sizes, expected):
    facts = np.array([(0, 3, *size, 1, 0, 0, 0) for size in sizes], FACTS)
    assert input_choices(facts, (3, 224, 224), CenterCrop())[0] == (3, *expected)


def test_any_other_crop_says_what_it_cuts(fit, cli, capsys):
    wide = make_folder(Path("wide"), 3, sizes=[(40, 160)])
    assert fit(wide).record.input == (3, 8, 32)
    assert "cuts" not in capsys.readouterr().err
    # This network takes only squares.
    run = fit(wide, "add [identity, permute([0, 2, 1])] -> flatten -> linear(classes)")
    assert "cuts off 75%" in capsys.readouterr().err
    assert "cuts off 75%" in cli("predict", run.folder, wide).stderr


@pytest.mark.parametrize("ending", ["softmax", "log_softmax", "add [softmax, softmax] -> scale(0.5)"])
def test_a_final_softmax_changes_nothing(fit, ending):
    data, steps = make_folder(Path("set")), "flatten -> fc: linear(classes)"
    recipe = {"optimizer": "sgd"}
    plain, ended = (fit(data, text, recipe, epochs=2, lr=0.003) for text in (steps, f"{steps} -> {ending}"))
    torch.testing.assert_close(ended.weights(), plain.weights())
    assert ended.metrics()[-1]["test_loss"] == pytest.approx(plain.metrics()[-1]["test_loss"], rel=1e-4)
    predict = archdsl.predictor(ended)
    own = predict.model(predict.transform(data / "red/0.png")[None]).max().item()
    shown = predict(data / "red/0.png")[0]["predictions"][0]["probability"]
    assert shown == pytest.approx(np.exp(own) if ending == "log_softmax" else own)


def test_one_sigmoid_can_stand_for_two_classes(fit, cli):
    run = fit(make_folder(Path("set"), classes=["blue", "red"]), "flatten -> linear(1) -> sigmoid", epochs=2, lr=0.003)
    x, labels = next(archdsl.batches(run))
    expected = torch.nn.functional.binary_cross_entropy(archdsl.load(run)(x)[:, 0], labels.float())
    assert json.loads(cli("eval", run.folder, "--json").stdout)["loss"] == pytest.approx(expected.item(), rel=1e-3)


class Listed:
    """A Dataset whose items come from a function."""

    def __init__(self, item, targets=None):
        self.item, self.targets = item, targets

    def __len__(self):
        return 20

    def __getitem__(self, index):
        return self.item(index)


def test_a_datasets_items_count_and_not_a_list_of_targets_that_they_override():
    data = Listed(lambda index: (torch.zeros(1, 2, 2), index % 2), targets=list(range(20)))
    assert open_data(data).splits["train"].labels.tolist() == [0, 1] * 10


@pytest.mark.parametrize("task", ["classification", "regression", "multilabel"])
def test_targets_that_a_random_transform_changes_are_refused(task):
    with pytest.raises(ArchError, match="another target each time"):
        open_data(Listed(lambda index: (torch.zeros(1, 2, 2), torch.randint(2, (1,)))), task=task)


def test_a_dataset_that_shares_a_file_position_is_read_by_one_thread(monkeypatch):
    monkeypatch.setattr("archdsl.data.threads.WORKERS", 4)
    file = io.BytesIO(bytes(range(20)))

    def item(index):
        file.seek(index)
        time.sleep(0.001)
        return torch.full((1, 2, 2), file.read(1)[0], dtype=torch.uint8), index

    samples = surveyed(open_data(Listed(item))).splits["train"]
    store = Store(samples, Preprocessing(input=(1, 2, 2), fit=Stretch()), torch.device("cpu"))
    assert all(images[:, 0, 0, 0].tolist() == own.tolist() for images, own in store.batches(torch.arange(20).split(2)))
