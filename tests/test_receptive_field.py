"""Receptive fields against the support of real gradients."""

import json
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


def test_the_effective_field_is_smaller(cli, net, tmp_path):
    result = json.loads(
        cli("analyze", net("repeat 10 { conv(8, 3, padding = 1) }", "3x41x41"), "--effective", "--json").stdout
    )
    assert (result["path"], result["receptive_field"]["size"]) == ("9", [21, 21])
    assert all(8 < side < 18 for side in result["effective_size"])
    assert (tmp_path / "Net-field.png").exists()
