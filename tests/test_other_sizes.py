"""A module on another size than its spec declares, against the PyTorch that a person would write."""

import math

import pytest
import torch
import torch.nn.functional as F

import archdsl

BLOCKS = """
block Resize(to) { upsample(size = to) }
block Context { let before = size
    global_avgpool(keepdim = true) -> upsample(size = before) }
network Inner(input = 1x1x1) { maxpool(2) -> upsample(size = input[1:]) }
"""


def back(x, pool=2):
    return F.interpolate(F.max_pool2d(x, pool), size=x.shape[2:])


def same_pool(x):
    rows, columns = (2 - (length - 1) % 2 for length in x.shape[2:])
    sides = columns // 2, columns - columns // 2, rows // 2, rows - rows // 2
    return F.max_pool2d(F.pad(x, sides, value=-math.inf), 3, 2)


@pytest.mark.parametrize(
    ("steps", "expected"),
    [
        ("maxpool(2) -> upsample(size = shape_of(@in)[1:])", back),
        ("maxpool(2) -> up: upsample(size = input[1:])", back),
        ("let side = size\nmaxpool(2) -> Resize(side)", back),
        ("g: { maxpool(2) -> r: Resize([input[1], input[2]]) }", back),
        ("Inner", back),
        ("c: Context -> maxpool(2) -> reuse c", lambda x: F.max_pool2d(x.mean((2, 3), True).expand_as(x), 2)),
        (
            "upsample(size = [ceil(size[0] * 1.5), max(size[1] // 2, 5)], mode = 'bilinear', align_corners = true)",
            lambda x: F.interpolate(
                x, (math.ceil(x.shape[2] * 1.5), max(x.shape[3] // 2, 5)), mode="bilinear", align_corners=True
            ),
        ),
        (
            "upsample(3) -> adaptive_avgpool(shape_of(@in)[1:])",
            lambda x: F.adaptive_avg_pool2d(F.interpolate(x, scale_factor=3), x.shape[2:]),
        ),
        ("select(size[1] - 1, axis = 2)", lambda x: x[..., -1]),
        ("roll([n // 2 for n in size])", lambda x: torch.fft.fftshift(x, (2, 3))),
        ("avgpool(size)", lambda x: x.mean((2, 3), True)),
        ("maxpool(3, 2, 'same')", same_pool),
        ("reshape(channels, -1)", lambda x: x.flatten(2)),
        ("let s = shape\nflatten -> tanh -> reshape(s)", torch.tanh),
        ("reshape(-1, 4) -> reshape(channels // 2, 8)", lambda x: x.reshape(len(x), -1, 8)),
        ("tokens -> sum(axis = 0) -> scale(1 / (input[1] * input[2]))", lambda x: x.mean((2, 3))),
    ],
)
@pytest.mark.parametrize("size", [(8, 8), (11, 14)])
def test_sizes_follow_their_tensors(net, steps, expected, size):
    x = torch.randn(2, 4, *size)
    path = net(steps, before=BLOCKS)
    torch.testing.assert_close(archdsl.load(path)(x), expected(x))
    torch.testing.assert_close(archdsl.features(path, "output")(x)["output"], expected(x))


def test_a_tensor_that_gives_only_its_size_adds_nothing_to_the_field(cli, net):
    path = net("wide: conv(4, 7, padding = 3)\n@in -> Resize(shape_of(@wide)[1:])", before=BLOCKS)
    assert archdsl.analyze(path).layers[-1].receptive_field.size == (1, 1)
    for file in ("resize.dot", "resize.html"):
        cli("graph", path, "--block", "Resize", "-o", file)


def test_a_unet_takes_sizes_that_its_pools_dont_divide():
    assert archdsl.load("unet", width=2, depth=2)(torch.randn(1, 3, 21, 18)).shape == (1, 2, 21, 18)
