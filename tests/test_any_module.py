"""`archdsl.optimize` on modules that no spec describes."""

import copy
import pickle
import subprocess
import sys
import threading
from collections import namedtuple

import plain_networks
import pytest
import torch
import torch.nn.functional as F
from comparing import gap, shake
from torch import nn

import archdsl
from archdsl.comparing import lasting_difference, outputs_of, results_of
from archdsl.fastpath.explanation import latest_plans

pytestmark = pytest.mark.usefixtures("always_fast")
Pair = namedtuple("Pair", ["maps", "scores"])


class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.view(len(x), -1).clone().view_as(x)

    @staticmethod
    def backward(ctx, gradient):
        return -gradient


class Net(nn.Module):
    """Two convolutions with a norm, and whatever `middle` does between them."""

    def __init__(self, middle):
        super().__init__()
        self.middle = middle
        self.first, self.norm, self.last = nn.Conv2d(3, 8, 3, padding=1), nn.BatchNorm2d(8), nn.Conv2d(8, 5, 1)
        self.groups, self.wide = nn.GroupNorm(2, 8), nn.ConvTranspose2d(8, 8, 3, 2, 1, 1)
        self.attention = nn.MultiheadAttention(8, 2, batch_first=True)
        self.register_buffer("seen", torch.zeros(8))

    def forward(self, x):
        return self.last(self.middle(self, self.norm(self.first(x))))


def in_place(self, x):
    y = x.sigmoid()
    y = y * 2
    y += x
    F.relu(y, inplace=True)
    return y


def through_a_view(self, x):
    before = x.tanh()
    x[:, :3].mul_(2)
    x[:, 4] = 1
    return x + before


def through_an_alias(self, x):
    flat = x.flatten(2)
    x.relu_()
    return flat.view_as(x) * 2


def on_a_copy(self, x):
    turned = x.permute(0, 2, 3, 1).contiguous()  # a copy for PyTorch, and the very same memory for us
    turned[..., 0] = 0
    return x + turned.permute(0, 3, 1, 2)


def without_autograd(self, x):
    y = x * 3
    with torch.no_grad():
        y.mul_(0.5)
        self.seen.add_(y.mean((0, 2, 3)))
    return y


def attending(self, x):
    tokens = x.flatten(2).transpose(1, 2)
    return self.attention(tokens, tokens, tokens, need_weights=False)[0].transpose(1, 2).reshape(x.shape)


def by_the_data(self, x):
    return x.relu() if x.sum().item() > -1e9 else x


def in_float32(self, x):
    with torch.autocast("cpu", enabled=False):
        return self.wide(x.float())


MIDDLES = {
    **{function.__name__: function for function in (in_place, through_a_view, through_an_alias, on_a_copy)},
    **{function.__name__: function for function in (without_autograd, attending, by_the_data, in_float32)},
    "view": lambda self, x: x.view(len(x), -1).cumsum(1).view(x.shape),
    "dropout": lambda self, x: F.dropout(x, 0.5, self.training),
    "custom backward": lambda self, x: Reverse.apply(x),
    "as_strided": lambda self, x: x.as_strided(x.shape, (*x.stride()[:2], 1, x.shape[2])),
    "halves": lambda self, x: torch.cat([x.chunk(2, 1)[1].relu(), x[:, 1:5] * x[:, 2:6]], 1),
    "gate": lambda self, x: x * x.mean((2, 3), keepdim=True).sigmoid().expand_as(x) / (x.square().sum(1, True) + 1),
    "group norm": lambda self, x: F.interpolate(self.groups(x), scale_factor=2),
    "pools": lambda self, x: F.avg_pool2d(F.max_pool2d(x, 3, 2, 1, ceil_mode=True), 3, 2, 1, True, False),
}


def twins(model):
    plain = shake(model)
    return archdsl.optimize(copy.deepcopy(plain)), plain


def assert_same(fast, plain, x):
    def seeded(model):
        return lambda inputs: (torch.manual_seed(1), results_of(model, inputs))[1]

    assert lasting_difference(seeded(fast), seeded(plain), [x], 1e-4) is None


@pytest.mark.parametrize("name", MIDDLES)
def test_a_models_own_code_keeps_its_meaning(name):
    torch.manual_seed(0)
    fast, plain = twins(Net(MIDDLES[name]))
    x = torch.randn(3, 3, 6, 6)
    assert_same(fast, plain, x)
    assert any(latest_plans(fast)) == (name != "as_strided")
    assert fast(x).stride() == plain(x).stride()


class Wrapper(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.head = Net(in_place), nn.Linear(5, 2)

    def forward(self, x, *, scale=1.0):
        maps = self.body(x)
        return {"pair": Pair(maps, self.head(maps.mean((2, 3))) * scale), "name": "net"}

    def describe(self):
        return "a wrapper"


def test_it_stays_the_module_that_it_was():
    plain = Wrapper()
    model = copy.deepcopy(plain)
    assert archdsl.optimize(model) is model
    assert (type(model), model.describe(), list(model.state_dict())) == (Wrapper, "a wrapper", list(plain.state_dict()))
    for size in (6, 9, 11):
        x = torch.randn(size - 4, 3, size, size + 1)
        found, expected = model(x, scale=2.0), plain(x, scale=2.0)
        assert (type(found["pair"]), found["name"]) == (Pair, "net")
        slopes = [torch.autograd.grad(each["pair"].scores.sum(), each["pair"].maps)[0] for each in (found, expected)]
        assert gap([*found["pair"], slopes[0]], [*expected["pair"], slopes[1]]) < 1e-5
    assert "rewritten: conv2d × 2" in archdsl.explain(model)
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        nn.init.zeros_(twin.head.weight)
        assert torch.equal(twin(x)["pair"].scores[0], twin.head.bias)
        assert any(latest_plans(twin))
    seen = []
    model.body.first.register_forward_hook(lambda *arguments: seen.append(1))
    model(x)
    assert seen == [1]
    assert "body.first has a hook" in archdsl.explain(model)


def test_the_hand_written_expnet_is_one_region():
    fast, plain = twins(plain_networks.expnet(8, (2, 1)))
    assert_same(fast, plain, torch.randn(4, 3, 8, 8))
    assert [(plan.regions, plan.opaque) for plan in latest_plans(fast)] == [(1, {})]


@pytest.mark.parametrize("name", ["in_float32", "gate", "attending"])
def test_types_under_autocast_are_pytorchs(name):
    class Inside(Net):
        def forward(self, x):
            maps = self.norm(self.first(x))
            return maps + self.seen.view(8, 1, 1), self.middle(self, maps), F.layer_norm(maps.permute(0, 2, 3, 1), (8,))

    fast, plain = twins(Inside(MIDDLES[name]))
    x = torch.randn(3, 3, 6, 6)
    exact = plain(x)
    with torch.autocast("cpu"):
        for found, expected, right in zip(fast(x), plain(x), exact, strict=True):
            assert found.dtype is expected.dtype
            assert gap([found], [right]) < 2 * gap([expected], [right])


def test_the_compile_backend_needs_no_import():
    program = """
import sys, torch
model, x = torch.nn.Sequential(torch.nn.Conv2d(3, 4, 3), torch.nn.GELU(), torch.nn.Conv2d(4, 2, 1)), torch.randn(2, 3, 8, 8)
torch.testing.assert_close(torch.compile(model, backend="archdsl")(x), model(x))
assert "archdsl.fastpath.from_dynamo" in sys.modules
"""
    subprocess.run([sys.executable, "-c", program], check=True)


@pytest.mark.parametrize("kind", ["spec", "module"])
def test_a_snapshot_is_frozen_and_safe_to_share(kind):
    model = shake(archdsl.load("resnet20", input=(3, 8, 8), optimize=True) if kind == "spec" else Wrapper())
    served, plain = archdsl.optimize(model, inference=True), copy.deepcopy(model).eval().double()
    assert model.training
    for weight in model.parameters():
        nn.init.zeros_(weight)
    inputs = [torch.randn(batch, 3, 8, 8) for batch in (1, 1, 2, 5)]
    expected = [list(outputs_of(plain(x.double())).values()) for x in inputs]
    errors = []

    def serve(index):
        errors.extend(gap(outputs_of(served(inputs[index])).values(), expected[index]) for _ in range(30))

    threads = [threading.Thread(target=serve, args=(index,)) for index in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert len(errors) == 120
    assert max(errors) < 1e-5
    assert not served.state_dict()
    with pytest.raises(archdsl.ArchError, match="frozen"):
        served.train()


@pytest.mark.parametrize("channels", [2, 3, 4])
def test_images_give_the_same_in_either_layout(channels):
    """Enough pixels for several workers, whose shares end inside an image."""
    model, x = nn.Sequential(nn.Conv2d(channels, 8, 3), nn.ReLU()), torch.randn(3, channels, 53, 57)
    served = archdsl.optimize(model, inference=True)
    for layout in [torch.contiguous_format, torch.channels_last] * 3:
        assert gap([served(x.contiguous(memory_format=layout))], [model(x)]) < 1e-5


def test_a_bf16_snapshot_returns_float32():
    model, x = shake(Net(in_place)).eval(), torch.randn(2, 3, 8, 8)
    y = archdsl.optimize(model, inference=True, precision="bf16")(x)
    assert y.dtype is torch.float32
    assert 1e-4 < gap([y], [model(x)]) < 2e-2


def test_a_snapshot_follows_its_models_own_state():
    class Echo(Net):
        before = 0.0

        def forward(self, x):
            self.before = super().forward(x) + self.before
            return self.before

    model, x = Echo(in_place).eval(), torch.randn(1, 3, 4, 4)
    served = archdsl.optimize(model, inference=True)
    assert all(gap([served(x)], [model(x)]) < 1e-5 for _ in range(5))


@pytest.mark.parametrize(
    ("model", "options", "words"),
    [
        ("vgg16", {}, "not a str"),
        (nn.ReLU(), {"precision": "bf16"}, "snapshot"),
        (nn.ReLU(), {"precision": "int8"}, "int8"),
    ],
)
def test_wrong_arguments(model, options, words):
    with pytest.raises(archdsl.ArchError, match=words):
        archdsl.optimize(model, **options)
