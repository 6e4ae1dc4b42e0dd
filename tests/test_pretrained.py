"""Pretrained weights: their parts, their heads and their preprocessing."""

from pathlib import Path

import numpy as np
import pytest
import timm
import torch
import torchvision
from photos import make_folder
from PIL import Image
from safetensors.torch import save_file

import archdsl
from archdsl import ArchError
from archdsl.data.images import decode
from archdsl.interop import hubs

FROZEN = {"lr_scale": {"head": 0.0, "encoder": 0.0}}
PARTS = """network N(input = 3x8x8, classes = 2) {
    encoder: { first: conv(4, 3) -> second: conv(4, 1) }
    flatten -> head: linear(classes)
}
"""


@pytest.fixture
def backbone():
    shapes = {"first.weight": (4, 3, 3, 3), "first.bias": (4,), "second.weight": (4, 4, 1, 1), "second.bias": (4,)}
    weights = {key: torch.randn(shape) for key, shape in (shapes | {"fc.weight": (9, 4)}).items()}
    Path("specs").mkdir()
    save_file(weights, "specs/backbone.safetensors")
    return weights


def test_a_part_takes_its_weights_from_the_command_a_recipe_or_load(fit, cli, spec, backbone, capsys):
    path, data = spec(PARTS, "specs/n.arch"), make_folder(Path("set"), 3)
    torch.save({"weight": torch.zeros(3, 144), "bias": torch.ones(3)}, "head.pt")
    options = ["--pretrained", "encoder=specs/backbone.safetensors", "--pretrained", "head=head.pt", "--epochs", 1]
    frozen = "train.lr_scale={'head': 0, 'encoder': 0}"
    said = cli("train", path, "--data", data, *options, "--set", frozen, "--no-optimize", "--out", "a=1").stderr
    assert "into encoder; left out its fc" in said
    assert archdsl.load("a=1").head.bias.tolist() == [1, 1, 1]
    recipe = spec(PARTS + "train N { pretrained = {'encoder': 'backbone.safetensors'} }", "specs/r.arch")
    models = [
        archdsl.load("a=1"),
        archdsl.load(fit(data, recipe, FROZEN)),
        archdsl.load(path, pretrained={"encoder": "specs/backbone.safetensors"}),
        archdsl.load(path, pretrained="encoder=a=1"),
        archdsl.load(path, pretrained="a=1", reset="head"),
    ]
    for model in models:
        torch.testing.assert_close(model.encoder.state_dict(), {k: v for k, v in backbone.items() if k != "fc.weight"})


@pytest.mark.parametrize(
    ("label", "change", "message"),
    [
        ("encodr", {}, "did you mean 'encoder'"),
        ("head", {}, "head.weight is not in the weights"),
        ("encoder", {"first.extra.weight": torch.zeros(1)}, "encoder.first.extra.weight is not in the network"),
        ("encoder", {"second.bias": torch.zeros(5)}, r"is \(5,\) in the weights"),
    ],
)
def test_weights_that_dont_fit_a_part_are_refused(spec, backbone, label, change, message):
    save_file(backbone | change, "changed.safetensors")
    with pytest.raises(ArchError, match=message):
        archdsl.load(spec(PARTS), pretrained={label: "changed.safetensors"})


@pytest.mark.parametrize("classes", [["green", "red"], ["green", "pink", "red"], ["a", "green", "pink", "red"]])
def test_a_runs_head_is_matched_by_name(fit, classes, capsys):
    steps = """
        output(weight = 0.5, when = 'train') side: { flatten -> linear(classes) }
        encoder: conv(3, 1) -> flatten -> head: linear(classes)"""
    first = fit(make_folder(Path("first"), 3), steps)
    for seed, name in enumerate(classes):
        make_folder(Path("second"), 3, ["red"], seed=seed).joinpath("red").rename(f"second/new {name}")
    for name in classes:
        Path(f"second/new {name}").rename(f"second/{name}")
    second = fit("second", steps, {"lr_scale": {"head": 0.0, "encoder": 0.0, "side": 0.0}}, pretrained=first)
    assert "keeps 2 of its 3 classes" in capsys.readouterr().err
    old, new = first.weights(), second.weights()
    rows = [classes.index(name) for name in ("green", "red")]
    assert all(new[key][rows].equal(old[key][1:]) for key in old if not key.startswith("encoder"))
    assert new["encoder.weight"].equal(old["encoder.weight"])


@pytest.mark.parametrize("size", [(100, 63), (57, 90)])
@pytest.mark.parametrize(
    ("mode", "share"), [("center", 0.875), ("center", 1.15), ("squash", 1.0), ("squash", 0.9), ("border", 0.95)]
)
def test_timms_crop_modes(size, mode, share):
    config = {"input_size": (3, 32, 32), "interpolation": "bicubic", "crop_pct": share, "crop_mode": mode}
    config |= {"mean": (0.5, 0.4, 0.3), "std": (0.2, 0.3, 0.4)}
    image = Image.fromarray(np.random.default_rng(0).integers(0, 256, (9, 9, 3), dtype=np.uint8)).resize(size)
    expected = timm.data.create_transform(**config, normalize=False)(image).permute(1, 2, 0).numpy()
    assert abs(decode(image, hubs.timm_preprocessing(config)) - expected.astype(int)).max() <= 1


def test_googlenets_own_conversion_is_part_of_its_preprocessing():
    with torch.device("meta"):
        model, how = hubs.hub_model("torchvision:googlenet")
    model.transform_input = True  # as it is with its weights
    stated, x = torchvision.models.GoogLeNet_Weights.DEFAULT.transforms(), torch.rand(1, 3, 2, 2)
    normalize = torchvision.transforms.functional.normalize
    expected = model._transform_input(normalize(x, stated.mean, stated.std))
    torch.testing.assert_close(normalize(x, how.mean, how.std), expected)


def test_a_training_head_that_the_source_dropped_starts_afresh(net):
    save_file(archdsl.load(net("a: conv(2, 1)")).state_dict(), "plain.safetensors")
    expected = archdsl.load(net("a: conv(2, 1)"), pretrained="plain.safetensors").a.weight
    sided = net("output(weight = 0.3, when = 'train') aux: conv(2, 1)\na: conv(2, 1)")
    assert archdsl.load(sided, pretrained="plain.safetensors").a.weight.equal(expected)
