import pytest
import torch
from random_specs import random_spec
from torch.utils.flop_counter import FlopCounterMode

import archdsl
from archdsl.ops import OPS

CIFAR = {"input": (3, 32, 32), "classes": 10}


@pytest.mark.parametrize(
    ("name", "parameters", "weights", "macs"),
    [
        ("vgg11", {}, 66_848_104, 7_543_078_912),
        ("vgg13", {}, 67_032_616, 11_242_455_040),
        ("vgg16", {}, 72_342_312, 15_404_253_184),
        ("vgg19", {}, 77_652_008, 19_566_051_328),
        ("vgg16", CIFAR, 19_982_154, 318_459_904),
        ("vgg16", {"hidden": 4096}, 138_357_544, 15_470_264_320),
        ("expnet", {}, 645_604, 172_828_152),
        ("expnet", {"unit": "FeaPro1"}, 380_404, 115_326_768),
    ],
)
def test_published_figures(name, parameters, weights, macs):
    report = archdsl.analyze(name, **parameters)
    assert (report.parameters, report.macs) == (weights, macs)


def test_published_receptive_fields():
    pools = [layer.receptive_field for layer in archdsl.analyze("vgg16").layers if layer.op == "maxpool"]
    assert [field.size for field in pools] == [(side, side) for side in (6, 16, 44, 100, 212)]
    assert archdsl.analyze("resnet").layers[-3].receptive_field.size == (427, 427)


@pytest.mark.parametrize(
    ("steps", "input", "expected"),
    [
        ("a: linear(4, bias = false) -> reuse a", "4", {"parameters": 16, "macs": 32}),
        ("conv(32, 3, dilation = 2, groups = 32, bias = false)", "32x16x16", {"output": (32, 12, 12), "parameters": 288, "macs": 41_472}),
        ("linear(256)", "22528x64", {"macs": 369_098_752}),
        ("add [conv(4, 3, padding = 1), conv(4, 5, padding = 2)]", "4x8x8", {"size": (5, 5)}),
        ("conv(4, 3, dilation = 2, padding = 2)", "4x8x8", {"size": (5, 5), "center": (0.5, 0.5)}),
        ("maxpool(2, 2, 1, ceil_mode = true)", "4x5x5", {"output": (4, 3, 3)}),
        ("conv(4, 4, padding = 'same')", "4x16x16", {"output": (4, 16, 16), "center": (1.0, 1.0)}),
        ("repeat 3 { conv(channels, 3, bias = false) }", "10x8x8", {"size": (7, 7), "parameters": 2700}),
        ("conv(4, 3) -> mul [identity, global_avgpool(keepdim = true)]", "4x8x8", {"size": (3, 3), "is_global": True}),
    ],
)
def test_cases_that_other_tools_get_wrong(net, steps, input, expected):
    report = archdsl.analyze(net(steps, input))
    field = report.layers[-1].receptive_field
    assert {name: getattr(report if hasattr(report, name) else field, name) for name in expected} == expected


def assert_equals_pytorch(path):
    report, model = archdsl.analyze(path), archdsl.load(path).eval()
    with FlopCounterMode(display=False) as counter:
        y = model(torch.randn(1, *report.input))
    measured = y.shape[1:], sum(p.numel() for p in model.parameters()), counter.get_total_flops() // 2
    assert (report.output, report.parameters, report.macs) == measured


@pytest.mark.parametrize("seed", range(40))
def test_random_specs_cost_what_pytorch_counts(spec, seed):
    assert_equals_pytorch(spec(random_spec(seed)))


USES = {
    "conv": ["conv(6, 3, stride = 2, padding = 2, dilation = 2, groups = 2)", "conv(3, 2, padding = 'same', bias = false)"],
    "linear": ["flatten -> linear(3)", "linear(2, bias = false)"],
    "maxpool": ["maxpool(3, 2, 1, ceil_mode = true)", "maxpool(2, padding = 'same')"],
    "avgpool": ["avgpool(2, ceil_mode = true)", "avgpool(2, 1, 'same')"],
    "mean": ["mean(axis = -1)", "mean(keep = 0, keepdim = true)"],
    "scale": ["scale(2)"],
    "weighted_sum": ["weighted_sum [identity, global_avgpool]"],
    **{name: [f"{name} [identity, tanh]"] for name in ("add", "mul", "concat", "stack")},
}


@pytest.mark.parametrize("name", OPS)
@pytest.mark.parametrize("input", ["4x9", "4x9x6", "4x5x6x7"])
def test_every_op_predicts_pytorch(net, name, input):
    for steps in USES.get(name, [name]):
        assert_equals_pytorch(net(steps, input))
        assert_equals_pytorch(net(f"{steps} -> last: identity", input))
