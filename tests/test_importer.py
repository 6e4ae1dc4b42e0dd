import random
import re

import numpy as np
import pytest
import timm
import torch
import torch.nn.functional as F
import torchvision
from comparing import gap, shake
from torch import nn

import archdsl
from archdsl.comparing import outputs_of


def round_trip(spec, model, shape, others=()):
    """Imports `model`, and holds the spec to it in eval mode: at `shape`, and at `others` too."""
    text = archdsl.from_module(model, shape)
    ours = archdsl.load(spec(text))
    ours.load_state_dict(shake(model).state_dict(), strict=True)
    assert ours.state_dict().keys() == model.state_dict().keys()
    for batch, shapes in ((1, shape), (2, shape), *((2, other) for other in others)):
        inputs = [torch.randn(batch, *size) for size in (shapes.values() if isinstance(shapes, dict) else [shapes])]
        with torch.no_grad():
            found, expected = (list(outputs_of(module.eval()(*inputs)).values()) for module in (ours, model))
        assert [y.shape for y in found] == [y.shape for y in expected]
        assert gap(found, expected) < 1e-4
    return text


@pytest.mark.parametrize("name", ["squeezenet1_1", "shufflenet_v2_x0_5", "efficientnet_b0", "regnet_y_400mf"])
def test_torchvision(spec, name):
    round_trip(spec, torchvision.models.get_model(name), (3, 64, 64))


@pytest.mark.parametrize("name", ["resnet101", "densenet121"])
def test_repeats_fold(spec, name):
    assert len(round_trip(spec, torchvision.models.get_model(name), (3, 64, 64)).splitlines()) < 80


@pytest.mark.parametrize(
    ("name", "options"),
    [("vit_tiny_patch16_224", {"img_size": 32, "depth": 2}), ("convnext_atto", {"drop_path_rate": 0.1})],
)
def test_timm(spec, name, options):
    assert ("droppath" in round_trip(spec, timm.create_model(name, **options), (3, 32, 32))) == ("convnext" in name)


def test_auxiliary_heads_become_side_outputs(spec):
    text = round_trip(spec, torchvision.models.googlenet(init_weights=False), (3, 64, 64))
    assert text.count("output(when = 'train') aux") == 2


class Model(nn.Module):
    def __init__(self, forward, **members):
        super().__init__()
        self.function = forward
        for name, member in members.items():
            setattr(self, name, member)

    def forward(self, *inputs):
        return self.function(self, *inputs)


def conv():
    return nn.Conv2d(4, 4, 3, padding=1)


def interleaved(m, x):
    for layer, norm in zip(m.convs, m.norms, strict=True):
        x = x + F.relu(norm(layer(x)))
    return x.view(x.size(0), -1)


def u_shaped(m, x):
    skip = m.down(x)
    return m.head(torch.cat([skip, F.interpolate(m.up(F.max_pool2d(skip, 2)), scale_factor=2, mode="bilinear")], 1))


def gated(m, x):
    value, gate = m.c(x).chunk(2, 1)
    return (1 - value * gate.sigmoid() / 2).mean((2, 3)) * m.gain


HAND_WRITTEN = {
    "interleaved": lambda: Model(
        interleaved, convs=nn.ModuleList([conv(), conv()]), norms=nn.ModuleList([nn.BatchNorm2d(4), nn.GroupNorm(2, 4)])
    ),
    "u_shaped": lambda: Model(u_shaped, down=conv(), up=nn.ConvTranspose2d(4, 2, 1), head=nn.Conv2d(6, 1, 1)),
    "gated": lambda: Model(gated, c=conv(), gain=nn.Parameter(torch.ones(2))),
    "shared": lambda: Model(
        lambda m, x: m.block(m.c(m.c(m.block(x)).tanh())), c=conv(), block=nn.Sequential(conv(), nn.PReLU())
    ),
    "sparse_numbers": lambda: nn.Sequential(
        *[nn.Identity()] * 5, conv(), nn.Sequential(nn.ReLU(), nn.Tanh()), nn.Dropout2d(), conv()
    ),
    "normalized": lambda: Model(
        lambda m, x: F.normalize(m.c(F.pad(x, (1, 0, 2, 1), "reflect"))[:, :, ::2].flatten(1)), c=conv()
    ),
    "buffer": lambda: Model(lambda m, x: m.c(x - m.centre), c=conv(), centre=nn.Buffer(torch.rand(1, 4, 1, 1))),
    "slices": lambda: Model(lambda m, x: m.body[1:](m.body[:1](x)), body=nn.Sequential(conv(), nn.ReLU(), conv())),
    "encoder": lambda: Model(
        lambda m, x: m.layer(x.flatten(1, 2))[:, 0],
        layer=Model(lambda m, x: x + m.a(x, x, x)[0], a=nn.MultiheadAttention(8, 2, batch_first=True)),
    ),
    "transformer": lambda: nn.Sequential(nn.Flatten(1, 2), nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)),
}


@pytest.mark.parametrize("name", HAND_WRITTEN)
def test_hand_written(spec, name):
    round_trip(spec, HAND_WRITTEN[name](), (4, 8, 8))


def test_a_repeat_of_several_steps_folds():
    model = nn.Sequential(*(module for _ in range(3) for module in (nn.Linear(4, 4), nn.Tanh())), nn.Linear(4, 2))
    assert "repeat 3 { linear(4) -> tanh }" in archdsl.from_module(model, (4,))


def test_two_inputs(spec):
    model = Model(lambda m, a, b: (m.tower(a) - m.tower(b)).abs(), tower=nn.Sequential(conv(), nn.ReLU()))
    assert "reuse tower" in round_trip(spec, model, {"a": (4, 8, 8), "b": (4, 8, 8)})


@pytest.mark.parametrize(
    ("model", "cause"),
    [
        (nn.Sequential(conv(), Model(lambda m, x: x.cumsum(2))), r"cumsum.* in 1 \(Model\)"),
        (Model(lambda m, x: x - x.mean(0)), "batch axis"),
        (Model(lambda m, x: x if x.sum() > 0 else -x), "can't trace"),
        (Model(lambda m, x: x * x.shape[0]), "differs from the model in eval mode"),
        (nn.Linear(3, 3), "doesn't run on 4x8x8"),
    ],
)
def test_what_cannot_be_expressed_is_an_error(model, cause):
    with pytest.raises(archdsl.ArchError, match=cause):
        archdsl.from_module(model, (4, 8, 8))


def with_backward(backward):
    class Custom(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x.view_as(x))

    Custom.backward = staticmethod(lambda ctx, gradient: backward(gradient))
    return Custom.apply


def hooked(register):
    model = nn.Sequential(conv(), nn.Tanh(), conv())
    register(model)
    return model


def counting(m, x):
    m.calls += m.training
    return m.c(x) * min(1, 1000 / (m.calls + 1))


def averaging(m, x):
    if m.training:
        m.centre.lerp_(x.detach().mean((0, 2, 3), keepdim=True), 0.1)
    return m.c(x) + 0 * m.centre


def skipping(draw, **members):
    return Model(lambda m, x: x if m.training and draw(m) < 1e-9 else x + m.c(x), c=conv(), **members)


UNSEEN_IN_A_TRACE = {
    "reversal": (lambda: Model(lambda m, x: with_backward(torch.neg)(m.c(x)), c=conv()), "gradient.*Custom"),
    "reversal first": (lambda: Model(lambda m, x: m.c(with_backward(torch.neg)(x)), c=conv()), "gradient of input"),
    "clipping": (lambda: Model(lambda m, x: with_backward(lambda g: g.clamp(-5, 5))(m.c(x)), c=conv()), "gradient"),
    "module hook": (lambda: hooked(lambda m: m[1].register_full_backward_hook(lambda _, g, __: (2 * g[0],))), "grad"),
    "weight hook": (lambda: hooked(lambda m: m[2].bias.register_hook(torch.zeros_like)), r"gradient of 2\.bias"),
    "random": (lambda: skipping(lambda m: random.random()), "in training .* Python's or NumPy's random"),
    "numpy": (lambda: skipping(lambda m: np.random.rand()), "random numbers"),
    "own generator": (lambda: skipping(lambda m: m.rng.random(), rng=np.random.default_rng(0)), "random numbers"),
    "torch": (lambda: skipping(lambda m: torch.rand(1).item()), "can't trace"),
    "counter": (lambda: Model(counting, c=conv(), calls=0), "changes its attribute 'calls'"),
    "running mean": (lambda: Model(averaging, c=conv(), centre=nn.Buffer(torch.zeros(1, 4, 1, 1))), "batch axis"),
    "dropout in eval": (lambda: Model(lambda m, x: F.dropout(m.c(x), 0.1), c=conv()), "in eval mode"),
    "script": (lambda: torch.jit.script(nn.Sequential(conv())), "the model is a ScriptModule"),
    "traced part": (lambda: nn.Sequential(torch.jit.trace(conv(), torch.zeros(1, 4, 8, 8))), "0 is a ScriptModule"),
    "lazy": (lambda: nn.Sequential(nn.LazyConv2d(2, 1)), "lazy"),
    "meta": (lambda: nn.Sequential(conv()).to("meta"), "meta device"),
}


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize("name", UNSEEN_IN_A_TRACE)
def test_what_a_trace_would_miss_is_an_error(name):
    make, cause = UNSEEN_IN_A_TRACE[name]
    with pytest.raises(archdsl.ArchError) as caught:
        archdsl.from_module(make(), (4, 8, 8))
    assert re.search(cause, str(caught.value), re.DOTALL), caught.value


def test_a_custom_backward_that_gives_the_true_gradient_imports(spec):
    round_trip(spec, Model(lambda m, x: with_backward(torch.clone)(m.c(x)).tanh(), c=conv()), (4, 8, 8))


def test_the_model_is_left_as_it_was():
    model = nn.Sequential(conv(), nn.BatchNorm2d(4), torchvision.ops.StochasticDepth(0.1, "row"))
    model[2].eval()
    before = {key: value.clone() for key, value in model.state_dict().items()}
    archdsl.from_module(model, (4, 8, 8))
    torch.testing.assert_close(model.state_dict(), before)
    assert [module.training for module in model] == [True, True, False]
    assert "forward" not in vars(model[2])


def test_the_command(cli, tmp_path):
    (tmp_path / "mine.py").write_text(
        "from torch import nn\ndef small(): return nn.Sequential(nn.Flatten(), nn.Linear(12, 2))"
    )
    cli("import", "mine.py:small", "--input", "3x2x2", "-o", "small.arch")
    assert archdsl.analyze("small.arch", classes=5).parameters == 65
    assert "already exists" in cli("import", "mine.py:small", "--input", "3x2x2", "-o", "small.arch", code=1).stderr
    assert "did you mean 'resnet18'" in cli("import", "torchvision:resnet81", code=1).stderr
