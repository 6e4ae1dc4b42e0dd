"""What hand-written models do beyond calling layers, and what the specs made from them look like."""

import copy
import math
import sys

import pytest
import torch
import torch.nn.functional as F
import torchvision
from comparing import gap
from test_importer import Model, conv, round_trip
from timm.layers import Conv2dSame, StdConv2d
from torch import nn
from torch.utils.data import TensorDataset

import archdsl

SHAPE = (4, 8, 8)


def parameter(*shape):
    return nn.Parameter(torch.randn(shape))


def tokens(x):
    return x.flatten(2).transpose(1, 2)


def tied():
    model = Model(lambda m, x: m.b(m.a(x).tanh()), a=nn.Linear(8, 8), b=nn.Linear(8, 8))
    model.b.weight = model.a.weight
    return model


def renamed():
    model = Model(lambda m, x: m.net(x), first=conv())
    model.net = nn.Sequential(nn.Tanh(), model.first)
    return nn.Sequential(model)


def writing_in_place(m, x):
    y = m.c(x)
    y[:, :2] += x[:, 2:]
    y[:, :, 0] = 0
    return y


def without_gradients(m, x):
    with torch.no_grad():
        gate = x.sigmoid()
    return m.c(x) * gate + m.c(x).detach()


def windowed(m, x):
    windows = x.roll((1, 2), (2, 3)).unflatten(3, (2, 4)).unflatten(2, (2, 4)).permute(0, 2, 4, 3, 5, 1)
    y = windows.reshape(-1, 16, 4)
    y = m.norm(F.scaled_dot_product_attention(y, y, m.value(y), m.table[m.index]).flatten(0, 1))
    return y.view(len(x), -1)


def per_frame(m, x):
    return F.max_pool2d(m.norm(m.c(x.reshape(-1, 2, 8, 8))), 2).reshape(len(x), -1)


def attention(**options):
    return nn.MultiheadAttention(4, 2, **options)


CAUSAL = torch.ones(64, 64, dtype=torch.bool).triu(1)
IDIOMS = {
    "channel padding": lambda: Model(lambda m, x: F.pad(x[:, :, ::2, ::2], (0, 0, -1, 1, 2, 2)), idle=conv()),
    "learned exponent": lambda: Model(
        lambda m, x: x.clamp(min=1e-3).pow(m.p).mean((2, 3)).pow(1 / m.p), p=nn.Parameter(torch.tensor([3.0]))
    ),
    "weight norm": lambda: nn.Sequential(nn.utils.parametrizations.weight_norm(conv())),
    "old weight norm": lambda: nn.Sequential(nn.utils.weight_norm(nn.Linear(8, 3))),
    "standardised weights": lambda: nn.Sequential(StdConv2d(4, 4, 3)),
    "tied": tied,
    "transposed tie": lambda: Model(lambda m, x: F.linear(m.a(x), m.a.weight.T), a=nn.Linear(8, 3)),
    "two names": renamed,
    "unused": lambda: nn.Sequential(
        Model(lambda m, x: m.c(x), c=conv(), spare=nn.Sequential(conv(), nn.BatchNorm2d(4)))
    ),
    "a layer's own": conv,
    "frozen norm": lambda: nn.Sequential(conv(), torchvision.ops.FrozenBatchNorm2d(4)),
    "constant filter": lambda: Model(lambda m, x: F.conv2d(x, m.taps, groups=4), taps=torch.rand(4, 1, 3, 3)),
    "indexing": lambda: Model(lambda m, x: x[:, m.order].flip(-1)[:, :, [0, 0, 5]], order=nn.Buffer(torch.randperm(4))),
    "einsum": lambda: Model(lambda m, x: torch.einsum("b...hw,kw->b...kh", x, m.w) @ x, w=parameter(3, 8)),
    "windows": lambda: Model(
        windowed, value=nn.Linear(4, 4), norm=nn.BatchNorm1d(4), table=parameter(5), index=torch.randint(5, (16, 16))
    ),
    "frames": lambda: Model(per_frame, c=nn.Conv2d(2, 3, 3), norm=nn.BatchNorm2d(3)),
    "cross-attention": lambda: Model(
        lambda m, x: m.a(m.query.expand(len(x), -1, -1), tokens(x), tokens(x))[0],
        a=attention(batch_first=True, dropout=0.1),
        query=parameter(1, 3, 4),
    ),
    "masked attention": lambda: Model(
        lambda m, x: m.a(*[tokens(x).transpose(0, 1)] * 3, attn_mask=CAUSAL, need_weights=False)[0].mean(0),
        a=attention(),
    ),
    "attention weights": lambda: Model(lambda m, x: m.a(*[tokens(x)] * 3)[1], a=attention(batch_first=True)),
    "sequence first": lambda: Model(
        lambda m, x: m.layer(x.flatten(2).permute(2, 0, 1))[0], layer=nn.TransformerEncoderLayer(4, 2, 8)
    ),
    "stored mask": lambda: Model(
        lambda m, x: x.masked_fill(m.mask == 0, -math.inf).softmax(-1), mask=nn.Buffer(torch.ones(8, 8).tril())
    ),
    "in place": lambda: Model(writing_in_place, c=conv()),
    "no_grad": lambda: Model(without_gradients, c=conv()),
    "statistics": lambda: Model(
        lambda m, x: (x - x.amin(1, True)) / x.std((2, 3), keepdim=True) + x.norm(dim=1)[:, None]
    ),
    "patches": lambda: Model(lambda m, x: F.fold(F.unfold(x, 3, 2, 1, 2).tanh(), 8, 3, 2, 1, 2).unfold(2, 3, 2)),
    "tiles": lambda: Model(
        lambda m, x: torch.cat([x.repeat(1, 1, 2, 1), m.p.repeat(len(x), 2, 16, 1)], 1), p=parameter(8)
    ),
}


@pytest.mark.filterwarnings("ignore:.*weight_norm")
@pytest.mark.parametrize("name", IDIOMS)
def test_an_idiom_imports(spec, name):
    round_trip(spec, IDIOMS[name](), SHAPE)


def test_a_tie_is_one_parameter_in_the_spec_too(spec):
    assert archdsl.analyze(spec(archdsl.from_module(tied(), SHAPE))).parameters == 64 + 2 * 8


def test_buffers_and_frozen_parameters_have_their_values_without_a_checkpoint(spec):
    fixed = {
        "mean": nn.Buffer(torch.rand(4, 1, 1)),
        "waves": nn.Parameter(torch.randn(SHAPE), requires_grad=False),
        "order": nn.Buffer(torch.tensor([2, 0, 3, 1])),
        "idle": nn.Buffer(torch.arange(50)),
    }
    model = Model(lambda m, x: m.c((x - m.mean + m.waves)[:, m.order]), c=conv(), **fixed)
    ours = archdsl.load(spec(archdsl.from_module(model, SHAPE)))
    assert all(ours.get_buffer(name).equal(values.to(ours.get_buffer(name))) for name, values in fixed.items())


def test_a_buffer_too_large_for_a_spec_is_never_made_up(spec, fit):
    table = torch.randn(300, 256)
    model = Model(lambda m, x: m.fc(x.flatten(1) + m.table[7]), table=nn.Buffer(table), fc=nn.Linear(256, 2))
    path, data = spec(round_trip(spec, model, SHAPE)), TensorDataset(torch.randn(8, *SHAPE), torch.arange(8) % 2)
    assert archdsl.load(path)(data.tensors[0]).isnan().all()
    with pytest.raises(archdsl.ArchError, match="no values for table"):
        fit((data, data), path)
    torch.save(model.state_dict(), "model.pt")
    assert fit((data, data), path, pretrained="model.pt").weights()["table"].equal(model.table)


def test_constants_that_no_spec_could_hold_are_refused(monkeypatch):
    monkeypatch.setattr("archdsl.interop.importer.checking.MAX_BYTES", 1000)
    with pytest.raises(archdsl.ArchError, match="past the limit"):
        archdsl.from_module(Model(lambda m, x: x + m.table, table=torch.randn(SHAPE)), SHAPE)


@pytest.mark.parametrize(
    ("draw", "step"),
    [
        (lambda x: x.new_empty(len(x), 1, 1, 1).bernoulli_(0.75), "droppath(0.25)"),
        (lambda x: (0.75 + torch.rand(len(x), 1, 1, 1)).floor(), "droppath(0.25)"),
        (lambda x: (torch.zeros(len(x), 1, 1, 1).uniform_(0, 1) < 0.75).float(), "droppath(0.25)"),
        (lambda x: torch.rand_like(x) > 0.25, "dropout(p = 0.25)"),
        (lambda x: torch.bernoulli(torch.full((len(x), 4, 1, 1), 0.75)), "dropout(p = 0.25, maps = true)"),
    ],
)
def test_a_hand_made_mask_is_recognised(spec, draw, step):
    model = Model(lambda m, x: m.c(x) / 0.75 * draw(x) if m.training else m.c(x), c=conv())
    assert round_trip(spec, model, SHAPE).splitlines()[1].endswith(f"padding = 1) -> {step}")


@pytest.mark.parametrize("in_eval", [False, True])
def test_a_vae_draws_the_same_noise(spec, in_eval):
    def forward(m, x):
        mean, log_variance = m.code(x.flatten(1)).chunk(2, 1)
        noise = torch.randn_like(mean) if m.training or in_eval else 0
        return {"image": m.decoder(mean + noise * (log_variance / 2).exp()), "mean": mean, "spread": log_variance}

    model, x = Model(forward, code=nn.Linear(256, 6), decoder=nn.Linear(3, 256)), torch.randn(2, *SHAPE)
    ours = archdsl.load(spec(archdsl.from_module(model, SHAPE)))
    ours.load_state_dict(model.state_dict())
    for training in (True, False):
        results = []
        for module in (ours, model):
            torch.manual_seed(0)
            results.append(module.train(training)(x))
        assert list(results[0]) == ["output", "mean", "spread"]
        assert gap(*(result.values() for result in results)) < 1e-5


@pytest.mark.parametrize(
    ("forward", "cause"),
    [
        (lambda m, x: x.half().float(), "rounds to torch.float16"),
        (lambda m, x: x.long() + x, "rounds to torch.int64"),
        (lambda m, x: x * (mask := torch.rand_like(x) < 0.5) + x.tanh() * mask, "one random mask twice"),
        (lambda m, x: torchvision.ops.stochastic_depth(x, 0.1, "batch", m.training), "mask covers other axes"),
        (lambda m, x: x + torch.rand_like(x), "random numbers"),
        (lambda m, x: x.gather(1, x.argsort(1)), "argsort"),
        (lambda m, x: x.flatten(1) @ x.flatten(1).T, "different samples"),
        (lambda m, x: x + torch.arange(len(x)).view(-1, 1, 1, 1), "each place in the batch"),
    ],
)
def test_a_near_miss_is_refused(forward, cause):
    with pytest.raises(archdsl.ArchError, match=cause):
        archdsl.from_module(Model(forward), SHAPE)


def u_shaped(m, x):
    skip = m.down(x)
    y = F.interpolate(m.c(F.max_pool2d(skip, 2)), size=skip.shape[2:], mode="bilinear")
    return F.interpolate(skip + y, size=x.shape[2:])


FOLLOWING = {
    "resize": lambda: Model(u_shaped, down=nn.Conv2d(4, 4, 3, 2, 1), c=conv()),
    "half": lambda: Model(lambda m, x: F.adaptive_avg_pool2d(x, (x.shape[2] // 2, x.shape[3] // 2))),
    "whole pool": lambda: Model(lambda m, x: F.avg_pool2d(m.c(x), x.shape[2:]).flatten(1), c=conv()),
    "crop": lambda: Model(lambda m, x: x + m.c(x)[:, :, : x.shape[2], : x.shape[3]], c=nn.Conv2d(4, 4, 2, padding=1)),
    "tokens": lambda: Model(lambda m, x: m.fc(tokens(x)).transpose(1, 2).reshape(x.shape), fc=nn.Linear(4, 4)),
    "same": lambda: nn.Sequential(Conv2dSame(4, 4, 3, 2)),
}


@pytest.mark.parametrize("name", FOLLOWING)
def test_the_spec_takes_the_other_sizes_that_the_model_takes(spec, name):
    round_trip(spec, FOLLOWING[name](), SHAPE, [(4, 9, 14), (4, 21, 7)])


def test_blocks_that_follow_a_size_still_share_their_text(spec):
    def shuffle(m, x):
        batch, channels, height, width = (y := m.c(x)).shape
        return y.view(batch, 2, channels // 2, height, width).transpose(1, 2).reshape(y.shape)

    model = nn.Sequential(Model(shuffle, c=nn.Conv2d(4, 6, 1)), Model(shuffle, c=nn.Conv2d(6, 10, 1)))
    assert round_trip(spec, model, SHAPE, [(4, 5, 11)]).count("block ") == 1


def in_windows(m, x):
    y = F.pad(x, (0, -x.shape[3] % 4, 0, -x.shape[2] % 4))
    return m.c(y.unflatten(3, (-1, 4)).unflatten(2, (-1, 4)).transpose(3, 4).softmax(4).flatten(4).flatten(2, 3))


def of_one_size(m, x):
    assert x.shape[1:] == SHAPE
    return tokens(x) + m.positions


ONE_SIZE = {
    "a number": lambda: Model(lambda m, x: x / math.log(x.shape[2])),
    "windows": lambda: Model(in_windows, c=conv()),
    "an assertion": lambda: nn.Sequential(Model(of_one_size, positions=parameter(64, 4)), nn.Linear(4, 2)),
}


@pytest.mark.parametrize("name", ONE_SIZE)
def test_a_size_that_cannot_be_followed_is_refused(spec, name):
    path = spec(round_trip(spec, ONE_SIZE[name](), SHAPE))
    for size in ((9, 9), (16, 4)):  # the second has as many values
        with pytest.raises(ValueError, match=r"expected a size of \(8, 8\)"):
            archdsl.load(path)(torch.randn(1, 4, *size))
    with pytest.raises(archdsl.ArchError, match="takes only a size of 8x8"):
        archdsl.load(path, input=(4, 16, 4))


def test_each_of_several_inputs_is_held_to_its_size(spec):
    model = Model(lambda m, a, b: a.mean((2, 3)) + b.mean((2, 3)) / math.log(b.shape[2]))
    ours = archdsl.load(spec(round_trip(spec, model, {"a": SHAPE, "b": SHAPE})))
    with pytest.raises(ValueError, match="expected a size"):
        ours(torch.randn(1, *SHAPE), torch.randn(1, 4, 16, 4))


def test_a_classifier_that_flattens_can_be_given_another_input(spec):
    model = Model(lambda m, x: m.fc(F.avg_pool2d(x, 8).view(-1, 4)), fc=nn.Linear(4, 2))
    assert archdsl.analyze(spec(round_trip(spec, model, SHAPE)), input=(4, 16, 16)).output == (2,)


def test_parallel_branches_are_one_merge_and_every_head_takes_classes(spec):
    def forward(m, x):
        y = torch.cat([branch(x) for branch in m.branches], 1) + m.shortcut(x).tanh()
        return {"out": F.interpolate(m.head(y), scale_factor=2), "aux": m.aux(y)}

    branches = nn.ModuleList(nn.Sequential(nn.Conv2d(4, 2, 3, padding=r, dilation=r), nn.ReLU()) for r in (1, 2))
    model = Model(forward, branches=branches, shortcut=conv(), head=nn.Conv2d(4, 3, 1), aux=nn.Conv2d(4, 3, 1))
    text = round_trip(spec, model, SHAPE)
    assert "@in" not in text and text.count("concat [") == text.count("add [") == 1
    outputs = archdsl.load(spec(text), classes=7)(torch.randn(1, *SHAPE))
    assert {key: y.shape[1] for key, y in outputs.items()} == {"output": 7, "aux": 7}


def test_swin_v2(spec):
    swin = torchvision.models.swin_transformer
    parts = {"block": swin.SwinTransformerBlockV2, "downsample_layer": swin.PatchMergingV2}
    round_trip(spec, swin.SwinTransformer([2, 2], 8, [2, 1], [2, 2], [3, 3], **parts), (3, 16, 16))


def test_a_model_of_transformers_imports_from_its_folder(cli, spec, tmp_path):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 2, "num_attention_heads": 2}
    model = transformers.ViTForImageClassification(transformers.ViTConfig(image_size=8, patch_size=4, **sizes)).eval()
    model.save_pretrained(tmp_path / "vit")
    transformers.ViTImageProcessor(size={"height": 8, "width": 8}).save_pretrained(tmp_path / "vit")
    cli("import", "hf:vit", "-o", "vit.arch")
    x = torch.randn(2, 3, 8, 8)
    torch.testing.assert_close(archdsl.load("vit.arch", pretrained="hf:vit").eval()(x), model(x).logits)


@pytest.fixture
def own_imports(monkeypatch):
    """Undoes what running a user's file does to the import system."""
    monkeypatch.setattr(sys, "path", copy.copy(sys.path))
    yield
    for name in [name for name in sys.modules if name.partition(".")[0] == "my_models"]:
        del sys.modules[name]


@pytest.mark.parametrize("has_init", [True, False])
def test_a_file_in_a_package_takes_arguments_and_sees_no_command_line(cli, spec, own_imports, monkeypatch, has_init):
    spec("from torch import nn\nAct = nn.Tanh", "my_models/parts.py")
    lines = [
        "import argparse",
        "from torch import nn",
        "from .parts import Act",
        "print(argparse.ArgumentParser().parse_args())",
        "def net(act, widths, bias=True): return nn.Sequential(nn.Linear(*widths, bias=bias), act())",
    ]
    spec("\n".join(lines), "my_models/net.py")
    if has_init:
        spec("", "my_models/__init__.py")
    monkeypatch.setattr(sys, "argv", ["archdsl", "import", "--input", "3"])
    text = cli("import", "my_models/net.py:net(Act, [3, 2], bias=false)", "--input", "3").stdout
    assert text == "network Net(input = 3, classes = 2) {\n    linear(classes, bias = false) -> tanh\n}\n"
    assert "arguments go after the name" in cli("import", "my_models/net.py:net", "--input", "3", code=1).stderr
    assert "SyntaxError" in cli("import", "my_models/net.py:net(,)", "--input", "3", code=1).stderr


def test_a_file_that_exits_is_an_error(cli, spec, own_imports):
    spec("import argparse\np = argparse.ArgumentParser()\np.add_argument('data')\np.parse_args()", "script.py")
    assert "SystemExit" in cli("import", "script.py:Net", "--input", "3", code=1).stderr


def test_a_spec_with_tied_and_unused_weights_trains_and_its_weights_go_back(spec):
    model = nn.Sequential(tied(), Model(lambda m, x: m.fc(x.flatten(1)), fc=nn.Linear(256, 2), idle=conv()))
    path, data = spec(archdsl.from_module(model, SHAPE)), TensorDataset(torch.randn(8, *SHAPE), torch.arange(8) % 2)
    run = archdsl.train(path, (data, data), epochs=1, set={"train.average": 0.5}, optimize=False, quiet=True)
    model.load_state_dict(run.weights(), strict=True)
    torch.testing.assert_close(model(data.tensors[0]), archdsl.load(run)(data.tensors[0]))
