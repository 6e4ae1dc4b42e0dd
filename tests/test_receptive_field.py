"""Receptive fields against the support of real gradients."""

import json
import math
import random

import pytest
import torch

import archdsl


def random_steps(seed):
    """Steps on a sequence, with every kind of window. They stay clear of max pools, whose gradient is sparse."""
    pick = random.Random(seed).choice

    def same():
        kernel, dilation = pick([1, 2, 3, 5]), pick([1, 2, 3])
        return f"conv(2, {kernel}, dilation = {dilation}, padding = {pick(['same', 'causal'])!r})"

    options = [
        same,
        lambda: f"conv(2, {pick([1, 2, 3, 4])}, {pick([1, 2, 3])}, {pick([0, 1])}, dilation = {pick([1, 2])})",
        lambda: (
            f"conv_transpose(2, {pick([1, 2, 3, 4])}, {pick([1, 2, 3])}, {pick([0, 1])}, dilation = {pick([1, 2])})"
        ),
        lambda: f"avgpool({pick([2, 3])}, {pick([1, 2])}, {pick([0, 1])})",
        lambda: f"upsample({pick([2, 3])}, mode = {pick(['nearest', 'linear'])!r})",
        lambda: f"pad([[{pick([0, 2])}, 1]]) -> slice({pick([0, 3])}, step = {pick([1, 2])}, axis = 1)",
        lambda: f"add [{same()}, {same()} -> {same()}]",
        lambda: f"concat [identity, {same()}] -> conv(2, 1)",
        lambda: (
            "if size[0] % 2 == 0 { add [identity, avgpool(2) -> conv(2, 3, padding = 1) -> conv_transpose(2, 2, 2)] }"
        ),
        lambda: "if size[0] % 3 == 0 { adaptive_avgpool(size[0] // 3 * 2) }",
        lambda: pick(
            ["batchnorm", "dropout", "scale(2)", "channel_shuffle(2)", "permute(1, 0) -> linear(2) -> permute(1, 0)"]
        ),
    ]
    return "\n".join(pick(options)() for _ in range(pick([1, 2, 3, 4])))


@pytest.mark.parametrize("seed", range(150))
def test_the_field_is_the_support_of_the_gradient(net, seed):
    path = net(f"identity\n{random_steps(seed)}", "2x1296")
    field, model = archdsl.analyze(path).layers[-1].receptive_field, archdsl.load(path).double().eval()
    for parameter in model.parameters():
        parameter.data.fill_(1)
    x = torch.ones(1, 2, 1296, dtype=torch.float64)
    middle = model(x).shape[2] // 2
    positions = torch.arange(middle, middle + min(middle // 2, 108))
    x = x.repeat(len(positions), 1, 1).requires_grad_()
    model(x)[torch.arange(len(positions)), :, positions].sum().backward()
    # Interpolation leaves a trace of rounding on a neighbour whose weight is zero.
    supports = [(row.abs().sum(0) > 1e-9).nonzero() for row in x.grad]
    spans = {
        int(at): (int(support.min()), int(support.max()) + 1)
        for at, support in zip(positions, supports, strict=True)
        if len(support)
    }
    if not spans:
        assert field.is_global  # nothing local is left
        return
    assert field.size == (max(end - start for start, end in spans.values()),)
    if not any(op in path.read_text() for op in ("transpose", "upsample", "adaptive")):
        assert sum(spans[middle]) / 2 == field.center[0] + middle * field.stride[0]


def test_oblong_kernels_follow_their_axes_through_a_permute(net):
    field = archdsl.analyze(net("conv(4, [1, 5], stride = [2, 1]) -> permute(0, 2, 1)")).layers[-1].receptive_field
    assert field == ((5, 1), (1, 2), (2.5, 0.5), False)


@pytest.mark.parametrize(
    "steps",
    ["maxpool(3, 2, 1)", "pixel_unshuffle(2)", "conv(4, 2) -> pixel_shuffle(2)", "upsample(2, mode = 'bicubic')"],
)
def test_two_axes(net, steps):
    path = net(steps, "4x16x16")
    model, x = archdsl.load(path), torch.randn(300, 4, 16, 16, requires_grad=True)
    model(x)[..., 5, 5].sum().backward()
    rows, columns = x.grad.abs().sum((0, 1)).nonzero().T
    assert archdsl.analyze(path).layers[-1].receptive_field.size == (
        rows.max() - rows.min() + 1,
        columns.max() - columns.min() + 1,
    )


@pytest.mark.parametrize(
    "steps",
    ["groupnorm(2)", "instancenorm", "softmax(axis = 1)", "mul [identity, mean(axis = [1, 2], keepdim = true)]"],
)
def test_global_paths_are_marked(net, steps):
    assert archdsl.analyze(net(steps)).layers[-1].receptive_field.is_global


WINDOWS = """
block Windows(side, heads = 1) {
    let H = shape[0]
    let W = shape[1]
    let C = shape[2]
    reshape(H // side, side, W // side, side, C) -> permute(0, 2, 1, 3, 4) -> reshape(-1, side * side, C)
    linear(3 * C) -> reshape(-1, side * side, 3, heads, C // heads) -> permute(2, 0, 3, 1, 4)
    attend [select(0, axis = 0), select(1, axis = 0), select(2, axis = 0)]
    permute(0, 2, 1, 3) -> reshape(H // side, W // side, side, side, C) -> permute(0, 2, 1, 3, 4) -> reshape(H, W, C)
}
block Shifted(by) { windows(4, by) -> attend(num_heads = 2) [identity, identity, identity] -> unwindows(4, by) [identity, @in] }
"""


@pytest.mark.parametrize(
    "steps",
    [
        "permute(1, 2, 0) -> add [identity, layernorm -> Windows(4, 2)] -> permute(2, 0, 1)",
        "permute(1, 2, 0) -> Windows(3) -> Windows(2) -> permute(2, 0, 1) -> as_maps -> conv(4, [3, 1])",
        "permute(1, 2, 0) -> Windows(4) -> as_maps -> permute(2, 0, 1) -> as_maps -> roll(-2) -> permute(1, 2, 0)"
        " -> Windows(4) -> permute(2, 0, 1) -> as_maps -> roll(2)",
        "permute(1, 2, 0) -> Shifted(0) -> Shifted(2) -> permute(2, 0, 1)",
        "conv(4, 3, padding = 1) -> tokens -> linear(6) -> permute(1, 0) -> reshape(6, 24, 24) -> conv(4, 3)",
        "reshape(4, 12, 2, 8, 3) -> permute(1, 3, 2, 4, 0) -> reshape(12, 8, 24) -> layernorm -> permute(2, 0, 1)",
        "conv(4, 3) -> reshape(1, 2, 2, 22, 22) -> permute(0, 3, 1, 4, 2) -> reshape(1, 44, 44) -> conv(1, 2)",
        "reshape(4, 12, 2, 12, 2) -> select(1, axis = 2) -> mean(axis = 3) -> conv(4, 3)",
        "reshape(4, 6, 4, 24) -> permute(1, 3, 2, 0) -> matmul [matmul [identity, permute(0, 1, 3, 2)] -> softmax(-1),"
        " identity] -> permute(3, 0, 2, 1) -> reshape(4, 24, 24)",
    ],
)
def test_the_field_is_exact_through_reshapes(net, steps):
    path = net(steps, "4x24x24", WINDOWS)
    model, field = archdsl.load(path).double(), archdsl.analyze(path).layers[-1].receptive_field
    x = torch.randn(6, 4, 24, 24, dtype=torch.float64, requires_grad=True)
    y = model(x)
    places = torch.arange(6) + min(y.shape[2:]) // 2 - 3
    y[torch.arange(6), 0, places, places].sum().backward()
    supports = [sample.abs().sum(0).nonzero() for sample in x.grad]
    widest = torch.stack([support.amax(0) - support.amin(0) + 1 for support in supports]).amax(0)
    assert (field.size, field.is_global) == (tuple(widest.tolist()), False)


@pytest.mark.parametrize("steps", ["concat(axis = 1) [identity, tanh] -> conv(4, 3)", "reshape(4, 4, 9) -> conv(4, 3)"])
def test_a_field_that_cant_be_derived_is_unknown(cli, net, steps):
    path = net(steps, "4x6x6")
    assert archdsl.analyze(path).layers[-1].receptive_field is None
    table = cli("analyze", path).stdout
    assert "unknown" in table and "global" not in table
    assert (
        archdsl.analyze(net(f"{steps} -> global_avgpool(keepdim = true)", "4x6x6")).layers[-1].receptive_field.is_global
    )


def test_the_effective_field_is_smaller(cli, net, tmp_path):
    result = json.loads(
        cli("analyze", net("repeat 10 { conv(8, 3, padding = 1) }", "3x41x41"), "--effective", "--json").stdout
    )
    assert (result["path"], result["receptive_field"]["size"]) == ("9", [21, 21])
    assert all(8 < side < 18 for side in result["effective_size"])
    assert (tmp_path / "Net-field.png").exists()


def rearranging_step(choose, dims):
    """Moves, picks or mixes along a random axis."""
    axis = choose.randrange(len(dims))
    part = choose.choice([n for n in (2, 3, 4) if dims[axis] % n == 0] or [1])
    order = choose.sample(range(len(dims)), len(dims))
    steps = [f"permute({order})", "linear(shape[-1])", f"softmax({axis})", "add [identity, linear(shape[-1])]"]
    if len(dims) < 5:
        steps += [f"reshape({[*dims[:axis], dims[axis] // part, part, *dims[axis + 1 :]]})"] * 3
    if len(dims) > 2:
        steps += [f"reshape({[*dims[: axis - 1], -1, *dims[axis + 1 :]]})"] * 2 if axis else []
        steps += [f"mean(axis = {axis})", f"select({dims[axis] // 2}, {axis})", f"permute({order})"]
        steps += [f"mul [identity, mean(axis = {axis}, keepdim = true)]"]
    return choose.choice(steps)


@pytest.mark.parametrize("seed", range(40))
def test_a_field_through_random_rearrangements_is_exact_or_unknown(net, seed):
    choose, steps = random.Random(seed), ["conv(2, [2, 1], stride = [1, 2])"]
    for _ in range(6):
        steps.append(rearranging_step(choose, archdsl.analyze(net("\n".join(steps), "1x13x12")).output))
    path = net("\n".join(steps), "1x13x12")
    report, model = archdsl.analyze(path), archdsl.load(path).double()
    count, field = math.prod(report.output), report.layers[-1].receptive_field
    x = torch.randn(count, 1, 13, 12, dtype=torch.float64, requires_grad=True)
    model(x).flatten(1).diagonal().sum().backward()
    spans = [support.amax(0) - support.amin(0) + 1 for sample in x.grad if len(support := sample[0].nonzero())]
    if field and spans:
        widest = tuple(torch.stack(spans).amax(0).tolist())
        assert sorted(field.size) == sorted(widest) or (field.is_global and (widest[0] == 13 or widest[1] == 11)), steps
