import pickle
import struct
import unicodedata
import urllib.error

import numpy as np
import pytest
import torch
from photos import make_folder
from PIL import Image
from torchvision import datasets, transforms

from archdsl import ArchError
from archdsl.data import store
from archdsl.data.augment import Pipeline
from archdsl.data.catalog import open_data
from archdsl.data.images import decode as decoded
from archdsl.data.splits import for_training
from archdsl.data.store import Store, statistics
from archdsl.data.survey import surveyed
from archdsl.ir.recipe import (
    CenterCrop,
    Cutout,
    Flip,
    Mixup,
    Preprocessing,
    Recipe,
    Stretch,
    Translate,
    VerticalFlip,
)

CPU = torch.device("cpu")
PIXELS = np.random.default_rng(0).integers(0, 256, (4, 32, 32, 3), dtype=np.uint8)


def decode(item, shape, fit):
    return decoded(item, Preprocessing(input=shape, fit=fit))


@pytest.fixture
def official(tmp_path, monkeypatch):
    """A data folder in which files needn't have the real ones' checksums, and nothing can be downloaded."""

    def offline(*arguments, **keywords):
        raise urllib.error.URLError("no route")

    for module in (datasets.cifar, datasets.svhn, datasets.mnist):
        monkeypatch.setattr(module, "check_integrity", lambda path, *rest: tmp_path.joinpath(path).exists())
    monkeypatch.setattr("urllib.request.urlopen", offline)
    (tmp_path / "data").mkdir()
    return tmp_path / "data"


@pytest.mark.parametrize(
    ("name", "folder", "train", "test", "meta", "labels"),
    [
        (
            "cifar10",
            "cifar-10-batches-py",
            [f"data_batch_{i}" for i in range(1, 6)],
            "test_batch",
            "batches.meta",
            "label",
        ),
        ("cifar100", "cifar-100-python", ["train"], "test", "meta", "fine_label"),
    ],
)
def test_cifar(official, name, folder, train, test, meta, labels):
    (official / folder).mkdir()
    batch = {"data": PIXELS.transpose(0, 3, 1, 2).reshape(4, -1), f"{labels}s": [2, 0, 1, 1]}
    for file, content in {**dict.fromkeys([*train, test], batch), meta: {f"{labels}_names": ["x", "b", "c"]}}.items():
        (official / folder / file).write_bytes(pickle.dumps(content))
    data = open_data(name)
    assert (data.classes, len(data.splits["train"])) == (["x", "b", "c"], 4 * len(train))
    assert (data.splits["test"].items == PIXELS).all()
    assert data.splits["test"].labels.tolist() == [2, 0, 1, 1]


def test_svhn(official):
    from scipy.io import savemat

    for split in ("train", "test", "extra"):
        savemat(
            official / f"{split}_32x32.mat", {"X": PIXELS.transpose(1, 2, 3, 0), "y": np.array([[10], [1], [9], [10]])}
        )
    data = for_training(open_data("svhn", splits=("train", "extra")), Recipe(splits=("train", "extra")), 0)
    assert (data.splits["test"].items == PIXELS).all()
    assert [data.classes[label] for label in data.splits["train"].labels] == list("01900190")


@pytest.mark.parametrize(
    ("name", "folder", "last"), [("mnist", "MNIST", "9 - nine"), ("fashion-mnist", "FashionMNIST", "Ankle boot")]
)
def test_mnist(official, name, folder, last):
    raw, images = official / folder / "raw", PIXELS[:, :28, :28, :1]
    raw.mkdir(parents=True)
    for split in ("train", "t10k"):
        (raw / f"{split}-images-idx3-ubyte").write_bytes(struct.pack(">4I", 2051, 4, 28, 28) + images.tobytes())
        (raw / f"{split}-labels-idx1-ubyte").write_bytes(struct.pack(">2I", 2049, 4) + bytes([9, 0, 1, 1]))
    data = open_data(name)
    assert (data.splits["test"].items == images).all()
    assert data.classes[data.splits["train"].labels[0]] == last


@pytest.mark.parametrize(
    ("name", "file"),
    [("cifar10", "cifar-10-python.tar.gz"), ("svhn", "train_32x32.mat"), ("mnist", "t10k-images-idx3-ubyte.gz")],
)
def test_a_failed_download_says_which_file_to_put_where(official, name, file):
    with pytest.raises(ArchError, match=f"put .*{file}.* in {official}"):
        open_data(name)


def test_a_named_set_may_be_a_folder_of_images(official):
    for split in ("train", "test"):
        make_folder(official / "cifar10" / split)
    assert open_data("cifar10").classes == ["blue", "green", "red"]


def test_colour_says_nothing_of_a_shape():
    train, test = open_data("shapes").splits.values()

    def colours(samples):
        """The background's and the figure's, each also squared."""
        flat = samples.items.reshape(len(samples), -1, 3) / 255
        both = np.hstack([flat[:, 0], flat[np.arange(len(flat)), abs(flat - flat[:, :1]).sum(2).argmax(1)]])
        return np.hstack([both, both**2, np.ones((len(flat), 1))])

    weights = np.linalg.lstsq(colours(train), np.eye(6)[train.labels], rcond=None)[0]
    assert ((colours(test) @ weights).argmax(1) == test.labels).mean() < 0.25


def test_a_messy_folder(tmp_path):
    root = tmp_path / "my phötos"
    make_folder(root / "Train", 2)
    make_folder(root / "valid", 2, classes=["red"])
    for split, form in (("Train", "NFD"), ("valid", "NFC")):
        (root / split / unicodedata.normalize(form, "é e") / "inner").mkdir(parents=True)
        Image.new("RGB", (8, 8)).save(root / split / unicodedata.normalize(form, "é e") / "inner" / "A.JPG")
    for junk in (
        "Train/.ipynb_checkpoints/a.png",
        "Train/red/._0.png",
        "Train/red/Thumbs.db",
        "__MACOSX/Train/x.png",
        "notes.txt",
    ):
        (root / junk).parent.mkdir(parents=True, exist_ok=True)
        (root / junk).write_text("junk")
    data = open_data(root)
    assert data.classes == ["blue", "green", "red", "é e"]
    assert {name: samples.labels.tolist() for name, samples in data.splits.items()} == {
        "train": [0, 0, 1, 1, 2, 2, 3],
        "val": [2, 2, 3],
    }
    assert not data.warnings
    assert {tuple(facts)[1:4] for own in surveyed(data).splits.values() for facts in own.facts} == {(3, 8, 8)}


def test_every_mode_gives_the_same_picture(tmp_path):
    grey = np.kron(np.array([[40, 90], [160, 250]], np.uint8), np.ones((8, 16), np.uint8))
    image, turned = Image.fromarray(grey), Image.Exif()
    turned[0x0112] = 6
    hidden = np.dstack([grey, grey, grey, np.full_like(grey, 255)])
    hidden[8:, 16:] = 0
    files = {
        "grey.png": (image, {}),
        "palette.gif": (image.convert("RGB").quantize(), {}),
        "alpha.png": (Image.fromarray(hidden), {}),
        "cmyk.jpg": (image.convert("CMYK"), {"quality": 100}),
        "deep.png": (Image.fromarray(grey.astype(np.uint16) * 257), {}),
        "deep.tif": (Image.fromarray(grey.astype(np.uint16) * 257), {}),
        "turned.jpg": (image.rotate(90, expand=True), {"exif": turned, "quality": 100}),
    }
    for name, (picture, options) in files.items():
        picture.save(tmp_path / name, **options)
        assert abs(decode(tmp_path / name, (3, 16, 32), Stretch()) - grey[..., None].astype(int)).max() <= 5, name


@pytest.mark.parametrize("size", [(100, 63), (57, 90), (32, 32)])
def test_the_centre_crop_is_torchvisions(size):
    image = Image.fromarray(PIXELS[0]).resize(size)
    expected = transforms.Compose(
        [transforms.Resize(32, transforms.InterpolationMode.BICUBIC), transforms.CenterCrop(28)]
    )(image)
    found = decode(np.asarray(image), (3, 28, 28), CenterCrop(fraction=0.875, interpolation="bicubic"))
    assert abs(found.astype(int) - np.asarray(expected)).mean() < 0.5


@pytest.mark.parametrize("suffix", ["png", "jpg"])
@pytest.mark.parametrize("keep", [0, 0.5])
def test_a_corrupt_image_is_named_without_decoding_the_rest(tmp_path, suffix, keep):
    path = make_folder(tmp_path / "set") / "red" / f"broken.{suffix}"
    Image.fromarray(PIXELS[0]).save(path)
    path.write_bytes(path.read_bytes()[: int(path.stat().st_size * keep)])
    with pytest.raises(ArchError, match=f"broken.{suffix}"):
        surveyed(open_data(tmp_path / "set"))


def test_splits_are_stratified_seeded_and_apart(tmp_path):
    data = surveyed(open_data(make_folder(tmp_path / "set", 20)))
    one, again, other = (for_training(data, Recipe(validation=0.1), seed) for seed in (0, 0, 1))
    assert {name: np.bincount(s.labels).tolist() for name, s in one.splits.items()} == {
        "train": [14] * 3,
        "val": [2] * 3,
        "test": [4] * 3,
    }
    assert len({path for samples in one.splits.values() for path in samples.items}) == 60
    assert one.held_out == again.held_out != other.held_out


@pytest.mark.parametrize("limit", ["RESIDENT_BYTES", "EAGER_FILE_BYTES"])
def test_streaming_gives_the_same_batches(tmp_path, monkeypatch, limit):
    arguments = (
        open_data(make_folder(tmp_path / "set", sizes=[(9, 12), (20, 8)])).splits["train"],
        Preprocessing(input=(3, 8, 8), fit=CenterCrop()),
        CPU,
    )
    batches, resident = torch.randperm(30).split(4), Store(*arguments)
    monkeypatch.setattr(store, limit, 0)
    streamed = Store(*arguments)
    assert streamed.missing.all()
    for _ in range(2):
        torch.testing.assert_close(list(streamed.batches(batches)), list(resident.batches(batches)))
    assert (streamed.images is None) == (limit == "RESIDENT_BYTES")
    pixels = resident.images.flatten(0, 2) / 255
    torch.testing.assert_close(
        torch.tensor(statistics(streamed, streamed.how)), torch.stack([pixels.mean(0), pixels.std(0, correction=0)])
    )


def augmented(step, images):
    pipeline = Pipeline(Preprocessing(input=(1, 6, 6), fit=Stretch()), CPU, (step,))
    batch = pipeline(
        images[..., None], torch.arange(len(images)), pipeline.draw(np.arange(len(images)), np.random.default_rng(0))
    )
    return batch.inputs[0][:, 0], batch.own_share


def test_augmentations():
    image = torch.arange(1.0, 37).view(6, 6)
    images = image.expand(400, 6, 6)

    def kinds(step):
        return {tuple(each.flatten().tolist()) for each in augmented(step, images)[0]}

    assert kinds(Flip()) == {tuple(each.flatten().tolist()) for each in (image, image.flip(1))}
    assert kinds(VerticalFlip()) == {tuple(each.flatten().tolist()) for each in (image, image.flip(0))}
    padded = torch.nn.functional.pad(image, (2,) * 4)
    shifts = {tuple(padded[i : i + 6, j : j + 6].flatten().tolist()) for i in range(5) for j in range(5)}
    assert kinds(Translate(by=2)) == kinds(Translate(by=1 / 3)) == shifts
    assert {each.count(0) for each in kinds(Cutout(size=3))} == {4, 6, 9}
    mixed, share = augmented(Mixup(), torch.arange(400.0)[:, None, None].expand(400, 6, 6))
    torch.testing.assert_close(mixed[1:, 0, 0], torch.arange(399.0) + share[1:])


def test_a_folder_with_a_data_sets_name_is_not_silently_passed_over(cli, tmp_path):
    make_folder(tmp_path / "shapes")
    assert "write ./shapes for the folder" in cli("train", "lenet", "--data", "shapes", code=1).output
    assert open_data("./shapes").classes == ["blue", "green", "red"]
