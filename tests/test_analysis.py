import random
from contextlib import suppress

import pytest
import torch
from random_specs import random_spec
from torch.nn.attention import SDPBackend, sdpa_kernel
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
        (
            "conv(32, 3, dilation = 2, groups = 32, bias = false)",
            "32x16x16",
            {"output": (32, 12, 12), "parameters": 288, "macs": 41_472},
        ),
        ("conv_transpose(1, 2, stride = 2)", "3x2x2", {"macs": 48}),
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
    report, model = archdsl.analyze(path), archdsl.load(path)
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        y = model(torch.randn(2, *report.input))
    stored = (sum(tensor.numel() for tensor in tensors) for tensors in (model.parameters(), model.buffers()))
    assert (report.output, report.parameters, report.buffers, report.macs) == (
        y.shape[1:],
        *stored,
        counter.get_total_flops() // 4,
    )


@pytest.mark.parametrize("seed", range(40))
def test_random_specs_cost_what_pytorch_counts(spec, seed):
    assert_equals_pytorch(spec(random_spec(seed)))


USES = {
    "conv": [
        "conv(6, 3, stride = 2, padding = 2, dilation = 2, groups = 2)",
        "conv(3, 2, padding = 'same', bias = false)",
        "conv(2, 3, 2, 'causal')",
    ],
    "linear": ["flatten -> linear(3)", "linear(2, bias = false)"],
    "maxpool": ["maxpool(3, 2, 1, ceil_mode = true)", "maxpool(2, padding = 'same')"],
    "avgpool": ["avgpool(2, ceil_mode = true)", "avgpool(2, 1, 'same')"],
    "mean": ["mean(axis = -1)", "mean(keep = 0, keepdim = true)"],
    "conv_transpose": [
        "conv_transpose(6, 3, 2, 1, output_padding = 1, groups = 2)",
        "conv_transpose(2, 2, 3, dilation = 2)",
    ],
    "upsample": ["upsample(2)", "upsample(size = 7, mode = 'linear', align_corners = true)"],
    "pad": ["pad(1)", "pad([[0, 2]] * len(size), 'reflect')", "pad(2, 'circular')"],
    "param": ["p: param([2, 3], std = 1)", "mul [identity, p: param([1] + shape, 1, learn = false)]"],
    "reshape": ["reshape(2, -1)", "reshape([-1])"],
    "permute": ["permute(reversed(range(len(shape))))"],
    "layernorm": ["layernorm", "layernorm(axis = 0, bias = false)", "layernorm(axis = [-2, -1])"],
    "attention": ["tokens -> attention(2)", "tokens -> attention(1, bias = false)"],
    "attend": ["tokens -> reshape(2, -1, 2) -> attend [identity, tanh, linear(3)]"],
    "matmul": ["tokens -> matmul [identity, permute(1, 0)]"],
    "select": ["select(-1)", "select(1, axis = 1)"],
    "slice": ["slice(1, 3)", "slice(step = 2, axis = -1)"],
    "split": ["split(2, 1)"],
    "dropout": ["dropout", "dropout(0.1, maps = true)"],
    "prelu": ["prelu", "prelu(per_channel = true)"],
    "instancenorm": ["instancenorm", "instancenorm(affine = true)"],
    **{name: [f"{name}(keep = 0)"] for name in ("sum", "amax")},
    **{
        name: [f"if len(size) == 2 {{ slice(0, 4, axis = 1) -> {name}(2) }}"]
        for name in ("pixel_shuffle", "pixel_unshuffle")
    },
    **{name: [f"{name}(2)"] for name in "scale shift pow groupnorm local_response_norm channel_shuffle".split()},  # noqa: SIM905
    **{name: [f"{name}(3)"] for name in ("adaptive_avgpool", "adaptive_maxpool")},
    "require_size": ["require_size(size)"],
    "loaded": ["l: loaded([2, 3])"],
    "droppath": ["droppath(0.5)"],
    "noise": ["noise(0.1)"],
    "clamp": ["clamp(0)"],
    "roll": ["roll(2)", "roll([1, -1], axis = [0, -1])"],
    "expand": ["mean(axis = 0, keepdim = true) -> expand([3] + shape[1:])"],
    "vector_norm": ["vector_norm(keep = 0)"],
    "constant": ["c: constant([[1, 2], [3, 4]])", "mul [identity, c: constant(2, shape, stored = true)]"],
    "take": ["t: take([[0, 1], [2, -1]], axis = 1)", "t: take(0)"],
    "unused": ["u: unused([2, 3])", "u: unused([], buffer = true)"],
    "alias": ["a: prelu -> alias('b', 'a')"],
    "einsum": ["tokens -> einsum('nc,mc->nm') [identity, tanh]", "tokens -> einsum('nc,nc->cn') [identity, tanh]"],
    "conv_with": ["conv_with(2, 1) [identity, w: param([6, channels] + [3] * len(size)) -> tanh, b: param([6])]"],
    "linear_with": ["linear_with [identity, w: param([3, shape[-1]])]"],
    "relative_positions": ["table: param([9, 2]) -> index: relative_positions(2)"],
    **{name: [f"if len(size) == 2 {{ permute(1, 2, 0) -> {name}(4, 1) }}"] for name in ("windows", "window_mask")},
    "unwindows": ["if len(size) == 2 { permute(1, 2, 0) -> unwindows(4, 1) [windows(4, 1), identity] }"],
    "where": ["where [relu, identity, tanh]"],
    **{name: [f"{name} [abs, tanh]"] for name in ("power", "minimum")},
    "weighted_sum": ["weighted_sum [identity, global_avgpool]"],
    **{name: [f"{name} [identity, tanh]"] for name in ("add", "mul", "sub", "div", "maximum", "concat", "stack")},
}


@pytest.mark.parametrize("name", OPS)
@pytest.mark.parametrize("input", ["4x9", "4x9x6", "4x5x6x7"])
def test_every_op_predicts_pytorch(net, name, input):
    for steps in USES.get(name, [name]):
        assert_equals_pytorch(net(steps, input))
        assert_equals_pytorch(net(f"{steps} -> last: identity", input))


@pytest.mark.parametrize("seed", range(60))
def test_random_chains_of_any_ops_predict_pytorch(net, seed):
    """Each op that fits the tensor so far is kept."""
    choose, steps = random.Random(seed), []
    input = choose.choice(["4x12", "4x8x12", "8x6x6", "4x4x6x4"])
    for number, name in enumerate(choose.sample(list(OPS), 12)):
        step = f"s{number}: {{ {choose.choice(USES.get(name, [name]))} }}"
        with suppress(archdsl.ArchError):
            archdsl.analyze(net("\n".join([*steps, step]), input))
            steps.append(step)
    assert_equals_pytorch(net("\n".join(steps), input))
