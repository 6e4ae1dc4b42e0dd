"""Optimisers against PyTorch's and timm's, the parts of a model that they treat apart, and what short recipes use."""

import copy

import pytest
import timm
import torch
import torch.nn.functional as F
from comparing import gap
from photos import make_folder
from PIL import Image
from timm.optim import Lamb, param_groups_layer_decay, param_groups_weight_decay
from torch import nn

import archdsl
from archdsl import ArchError
from archdsl.elaborate import elaborate
from archdsl.ir.recipe import Cosine, OneCycle, Progressive
from archdsl.training import muon
from archdsl.training.optimizer import Optimizer, treatments
from archdsl.training.schedule import Timeline, rate_factor, size_at
from archdsl.training.whitening import whiten

QUICK = {"quiet": True, "device": "cpu", "optimize": False, "precision": "float32"}


def recipe(**settings):
    return elaborate("lenet", {f"train.{name}": value for name, value in settings.items()}).recipe


def changes(model, optimizer):
    """What five steps on fixed gradients do to each weight."""
    start, chance = copy.deepcopy(list(model.parameters())), torch.Generator().manual_seed(0)
    for _ in range(5):
        for weight in model.parameters():
            weight.grad = torch.empty_like(weight).copy_(torch.randn(weight.numel(), generator=chance).view_as(weight))
        optimizer.step()
    return [(after - before).detach().flatten() for before, after in zip(start, model.parameters(), strict=True)]


@pytest.mark.parametrize("nesterov", [True, False])
@pytest.mark.parametrize("bf16", [True, False])
def test_muon_treats_filters_as_pytorchs_treats_their_matrices(monkeypatch, nesterov, bf16):
    monkeypatch.setattr(muon, "_is_fast_in_bf16", lambda device: bf16)
    torch.manual_seed(0)
    layers = [nn.Conv2d(5, 12, 3, bias=False), nn.Conv2d(5, 12, 3, bias=False), nn.Linear(8, 30, bias=False)]
    ours = nn.Sequential(*layers).to(memory_format=torch.channels_last)
    theirs = nn.ParameterList(weight.detach().flatten(1).clone() for weight in ours.parameters())
    settings = recipe(optimizer=f"muon(0.1, 0.9, {str(nesterov).lower()}, weight_decay = 0.2)")
    found = changes(ours, Optimizer(ours, settings, fused=True).torch)
    expected = changes(theirs, torch.optim.Muon(theirs.parameters(), 0.1, 0.2, 0.9, nesterov))
    assert all(gap([a], [b]) < 0.04 for a, b in zip(found, expected, strict=True))  # PyTorch's iterates in bf16


def test_muons_fixed_norm_gives_rows_of_unit_size_and_lets_a_zero_weight_start():
    model = nn.Sequential(nn.Linear(40, 9, bias=False), nn.Linear(40, 9, bias=False))
    nn.init.zeros_(model[1].weight)
    changes(model, Optimizer(model, recipe(optimizer="muon(1e-3, fixed_norm = true)"), fused=True).torch)
    assert [float(weight.detach().norm()) for weight in model.parameters()] == pytest.approx([3, 3], rel=1e-2)


def test_lamb_equals_timms():
    torch.manual_seed(0)
    ours = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.Linear(4, 2)).double()
    nn.init.zeros_(ours[2].weight)
    theirs = copy.deepcopy(ours)
    settings = recipe(optimizer="lamb(0.01, weight_decay = 0.02)", no_decay="['norms', 'biases']")
    expected = changes(theirs, Lamb(param_groups_weight_decay(theirs, 0.02), 0.01, max_grad_norm=None))
    torch.testing.assert_close(changes(ours, Optimizer(ours, settings, fused=True).torch), expected)


@pytest.mark.parametrize("source", ["timm", "spec"])
def test_layer_wise_rates_and_decay_are_timms_on_a_vit(source):
    theirs = timm.create_model("vit_tiny_patch16_224", depth=3, embed_dim=12, img_size=32)
    groups = param_groups_layer_decay(theirs, 0.05, theirs.no_weight_decay(), layer_decay=0.5)
    expected = [(group["lr_scale"], group["weight_decay"], w.numel()) for group in groups for w in group["params"]]
    if source == "timm":
        model, tokens = theirs, ("cls_token", "pos_embed")
    else:
        model = archdsl.load("vit", depth=3, width=12, heads=3, input=(3, 32, 32))
        tokens = "class_token", "encoder.pos_embedding"
    settings = recipe(optimizer="adamw(1.0, weight_decay = 0.05)", layer_decay=0.5)
    settings = settings.model_copy(update={"no_decay": ("norms", "biases", *tokens)})
    found = treatments(model, settings).items()
    assert sorted((own.rate, own.weight_decay, model.get_parameter(n).numel()) for n, own in found) == sorted(expected)


def test_each_part_gets_its_own_optimiser(net):
    path = net("a: conv(4, 3) -> n: batchnorm -> flatten -> head: { linear(3) -> layernorm }")
    settings = {
        "train.optimizer": "muon(0.1, rest = sgd(0.2, weight_decay = 0.5))",
        "train.optimizers": "{'head': lamb(0.3, weight_decay = 0.25), 'head.1.bias': adamw}",
        "train.lr_scale": "{'norms': 0, 'biases': 2, 'head.1': 1}",
        "train.no_decay": "['norms']",
    }
    found = treatments(archdsl.load(path), elaborate(path, settings).recipe)
    assert {name: (own.optimizer.kind, own.rate, own.weight_decay) for name, own in found.items()} == {
        "a.weight": ("muon", 0.1, 0),
        "a.bias": ("sgd", 0.4, 0.5),
        "n.weight": ("sgd", 0, 0),
        "n.bias": ("sgd", 0.4, 0),
        "head.0.weight": ("lamb", 0.3, 0.25),
        "head.0.bias": ("lamb", 0.6, 0.25),
        "head.1.weight": ("lamb", 0.3, 0),
        "head.1.bias": ("adamw", 0.001, 0),
    }


def test_a_label_called_norms_means_itself_alone(net):
    path = net("norms: batchnorm -> other: batchnorm")
    found = treatments(archdsl.load(path), elaborate(path, {"train.lr_scale": "{'norms': 0}"}).recipe)
    assert [own.rate > 0 for own in found.values()] == [False, False, True, True]


def test_a_final_rate_is_pytorchs():
    optimizer = torch.optim.SGD([torch.zeros(1)], 1.0)
    schedulers = torch.optim.lr_scheduler
    for ours, make in (
        (Cosine(final=0.1), lambda: schedulers.CosineAnnealingLR(optimizer, 10, 0.1)),
        (OneCycle(warmup=0, final=0.1), lambda: schedulers.LinearLR(optimizer, 1, 0.1, 10)),
    ):
        optimizer.param_groups[0]["lr"] = 1.0
        theirs = make()
        for step in range(10):
            assert rate_factor(ours, step, Timeline(5, 10)) == pytest.approx(theirs.get_last_lr()[0])
            optimizer.step()
            theirs.step()


def test_whitening_gives_uncorrelated_maps_of_unit_size_and_their_negatives():
    torch.manual_seed(0)
    images = F.avg_pool2d(torch.randn(64, 3, 20, 20), 3, 1) * 10 + torch.randn(64, 1, 1, 1)
    model = nn.Sequential(nn.Conv2d(3, 24, 2), nn.BatchNorm2d(24))
    whiten(model, "0", images)
    values = model[0](images).detach().movedim(1, -1).flatten(0, 2)
    expected = torch.kron(torch.tensor([[1.0, -1], [-1, 1]]), torch.eye(12))
    torch.testing.assert_close(values.T @ values / len(values), expected, atol=2e-3, rtol=0)
    assert model.training and not model[1].num_batches_tracked


@pytest.fixture
def job(net, tmp_path):
    path = net("white: conv(24, 2) -> relu -> head: { conv(3, 3) -> global_maxpool }", "3x8x8")
    folder = make_folder(tmp_path / "colours")
    return lambda settings, **options: archdsl.train(path, folder, set=settings, **{"epochs": 2, **QUICK, **options})


def test_a_whitening_layer_keeps_its_filters_and_pretrained_ones_stay(job):
    short, long = (job({"train.whiten": "white"}, epochs=epochs).weights() for epochs in (1, 3))
    assert short["white.weight"].equal(long["white.weight"]) and not short["white.bias"].equal(long["white.bias"])
    assert short["white.weight"][:12].equal(-short["white.weight"][12:])
    source = job({})
    kept = job({"train.whiten": "white"}, pretrained=source.folder).weights()
    assert kept["white.weight"].equal(source.weights()["white.weight"])


def test_early_steps_see_smaller_images(job):
    stages, timeline = Progressive(sides=(8, 0.75), until=(1, 0.5)), Timeline(2, 8)
    assert [size_at(stages, (16, 32), step, timeline) for step in range(1, 5)] == [(8, 16), (12, 24), (12, 24), None]
    sides = []
    with torch.nn.modules.module.register_module_forward_pre_hook(
        lambda module, x: sides.append(x[0].shape[2]) if getattr(module, "in_channels", 0) == 3 else None
    ):
        job({"train.resolution": "progressive([6], [1])", "train.batch": 64})
    assert sides[-4:] == [6, 8, 8, 8]  # each epoch's one step, and its scoring


def test_six_views_at_test_time(job, tmp_path):
    run = job({"train.test_flip": True, "train.test_shift": 1})
    predict, image = archdsl.predictor(run.folder), tmp_path / "noise.png"
    Image.fromarray(torch.randint(256, (8, 8, 3), dtype=torch.uint8).numpy()).save(image)
    x = predict.transform(Image.open(image))[None]
    padded = F.pad(x, (1, 1, 1, 1), mode="reflect")
    views = torch.cat([x, padded[..., :8, :8], padded[..., 2:, 2:]])
    expected = predict.model(torch.cat([views, views.flip(3)])).mean(0).softmax(0)
    found = {each["class"]: each["probability"] for each in predict(image)[0]["predictions"]}
    assert [found[name] for name in predict.classes] == pytest.approx(expected.tolist(), abs=1e-5)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"train.whiten": "head"}, "not one 2-d convolution"),
        ({"train.whiten": "wite"}, "whiten names 'wite'"),
        ({"train.no_decay": "['norm']"}, "no layer with weights"),
        ({"train.optimizer": "muon(rest = muon)"}, "it takes sgd, adamw or lamb"),
        ({"train.optimizers": "{'head': cosine}"}, "it takes sgd, adamw, lamb or muon"),
        ({"train.resolution": "progressive([2], [1])"}, "fails on images of 2x2"),
        ({"train.resolution": "progressive([4, 6], [1])"}, "one entry in until for each"),
    ],
)
def test_mistakes_are_named(job, settings, message):
    with pytest.raises(ArchError, match=message):
        job(settings)


@pytest.mark.parametrize("groups", [1, 2])
def test_a_partial_identity_passes_its_input_on_and_leaves_the_other_filters_random(net, groups):
    x = torch.randn(2, 4, 8, 8)
    y = archdsl.load(net(f"conv(10, 3, padding = 1, groups = {groups}, init = 'partial_identity')"))(x)
    y = y.unflatten(1, (groups, -1))
    torch.testing.assert_close(y[:, :, : 4 // groups].flatten(1, 2), x)
    assert y[:, :, 4 // groups :].std((0, 3, 4)).min() > 0.1
