"""Each op's values and gradients, against the formula written out in plain PyTorch."""

import copy
import math
from itertools import product

import pytest
import torch
import torch.nn.functional as F

import archdsl
from archdsl.ops import OPS
from archdsl.ops.literals import pack

C, H, W = 4, 5, 6


def tensor(values):
    return torch.tensor(values, dtype=torch.float64)


def sigmoid(x):
    return 1 / (1 + (-x).exp())


def softmax(x, dim):
    return x.exp() / x.exp().sum(dim, keepdim=True)


def clip(x, low, high):
    return torch.where(x < low, low, torch.where(x > high, high, x))


def padded(x, top, bottom, left, right, value=0.0):
    y = x.new_full((*x.shape[:2], top + x.shape[2] + bottom, left + x.shape[3] + right), value)
    y[:, :, top : top + x.shape[2], left : left + x.shape[3]] = x
    return y


def patches(x, kernel, stride):
    return x.unfold(2, kernel, stride).unfold(3, kernel, stride)


def convolved(x, weight, bias, stride=1):
    return torch.einsum("bchwij,ocij->bohw", patches(x, weight.shape[-1], stride), weight) + bias[:, None, None]


def standardized(x, dims, weight=1, bias=0):
    centred = x - x.mean(dims, keepdim=True)
    return centred / (centred.square().mean(dims, keepdim=True) + 1e-5).sqrt() * weight + bias


def maps(m):
    return m.weight[:, None, None], m.bias[:, None, None]


def rows(x):
    return x.permute(0, 2, 3, 1).reshape(len(x), -1, x.shape[1])


def attention(query, key, value, heads=1, bias=0, scale=None):
    parts = zip(*(x.chunk(heads, -1) for x in (query, key, value)), strict=True)
    biases = torch.zeros(heads, 1, 1) + bias
    scores = lambda q, k: q @ k.mT * (scale or q.shape[-1] ** -0.5)  # noqa: E731
    return torch.cat([softmax(scores(q, k) + biases[i], -1) @ v for i, (q, k, v) in enumerate(parts)], -1)


def bins(x, reduce):
    """Adaptive pooling of 5x6 to 2x2."""
    cells = [reduce(x[:, :, top : top + 3, left : left + 3], (2, 3)) for top in (0, 2) for left in (0, 3)]
    return torch.stack(cells, -1).unflatten(-1, (2, 2))


# Where each token of each window of 3, shifted by 1, comes from in maps padded to 6x6.
PLACES = torch.tensor([[[((3 * r + i + 1) % 6, (3 * c + j + 1) % 6) for i in range(3) for j in range(3)] for c in (0, 1)] for r in (0, 1)])  # fmt: skip
APART = ((PLACES[:, :, :, None] - PLACES[:, :, None]).abs() > 2).any(-1)
CELLS = list(product(range(2), range(3)))
OFFSETS = torch.tensor([[(a - c + 1) * 5 + b - d + 2 for c, d in CELLS] for a, b in CELLS])
SLOPES = torch.linspace(-1, 1, 40)

FORMULAS = {
    "identity": lambda m, x: x,
    "as_maps": lambda m, x: x,
    "relu": lambda m, x: x * (x > 0),
    "relu6": lambda m, x: clip(x, 0, 6),
    "sigmoid": lambda m, x: sigmoid(x),
    "tanh": lambda m, x: 2 * sigmoid(2 * x) - 1,
    "exp": lambda m, x: math.e**x,
    "abs": lambda m, x: x * x.sign(),
    "abs -> log": lambda m, x: x.abs().log2() * math.log(2),
    "sin": lambda m, x: (1j * x).exp().imag,
    "cos": lambda m, x: (1j * x).exp().real,
    "erf": lambda m, x: 2 * torch.special.ndtr(x * 2**0.5) - 1,
    "silu": lambda m, x: x * sigmoid(x),
    "selu": lambda m, x: 1.0507009873554805 * torch.where(x > 0, x, 1.6732632423543772 * x.expm1()),
    "mish": lambda m, x: x * x.exp().log1p().tanh(),
    "softplus": lambda m, x: x.exp().log1p(),
    "hardswish": lambda m, x: x * clip(x + 3, 0, 6) / 6,
    "hardsigmoid": lambda m, x: clip(x + 3, 0, 6) / 6,
    "gelu": lambda m, x: x * torch.special.ndtr(x),
    "gelu('tanh')": lambda m, x: x / 2 * (1 + ((2 / math.pi) ** 0.5 * (x + 0.044715 * x**3)).tanh()),
    "leaky_relu(0.2)": lambda m, x: torch.where(x > 0, x, 0.2 * x),
    "a: prelu(per_channel = true)": lambda m, x: torch.where(x > 0, x, m.a.weight[:, None, None] * x),
    "elu(0.5)": lambda m, x: torch.where(x > 0, x, 0.5 * x.expm1()),
    "hardtanh(-2, 1)": lambda m, x: clip(x, -2, 1),
    "clamp(max = 0.5) -> clamp(-1)": lambda m, x: clip(x, -1, 0.5),
    "scale(3) -> shift(-1) -> pow(2)": lambda m, x: (3 * x - 1) * (3 * x - 1),
    "softmax": lambda m, x: softmax(x, 1),
    "log_softmax(axis = -1)": lambda m, x: softmax(x, 3).log(),
    "mul [identity, detach]": lambda m, x: x * x.data,
    # Merges
    "add [identity, tanh, mean(keep = 0, keepdim = true)]": lambda m, x: x + x.tanh() + x.mean((2, 3), True),
    "sub [identity, tanh, sin]": lambda m, x: x - (x.tanh() + x.sin()),
    "div [identity, exp, sigmoid]": lambda m, x: x / (x.exp() * x.sigmoid()),
    "maximum [sin, cos, tanh]": lambda m, x: torch.stack([x.sin(), x.cos(), x.tanh()]).amax(0),
    "minimum [sin, cos, tanh]": lambda m, x: torch.stack([x.sin(), x.cos(), x.tanh()]).amin(0),
    "power [abs, p: param([1, 1, 1])]": lambda m, x: (m.p * x.abs().log()).exp(),
    "where [relu, sin, cos]": lambda m, x: (x > 0) * x.sin() + (x <= 0) * x.cos(),
    "concat(axis = 1) [identity, tanh]": lambda m, x: padded(x, 0, H, 0, 0) + padded(x.tanh(), H, 0, 0, 0),
    "stack(axis = 1) [identity, tanh]": lambda m, x: torch.cat([x[:, :, None], x.tanh()[:, :, None]], 2),
    "weighted_sum [identity, global_maxpool]": lambda m, x: torch.einsum("bchw,bc->bhw", x, x.amax((2, 3))),
    "matmul [identity, permute(0, 2, 1)]": lambda m, x: (x[:, :, :, None] * x[:, :, None]).sum(-1),
    "einsum('chw, dhw -> dc') [identity, tanh]": lambda m, x: x.tanh().flatten(2) @ x.flatten(2).mT,
    # Layers
    "a: conv(3, 3, 2, 1)": lambda m, x: convolved(padded(x, 1, 1, 1, 1), m.a.weight, m.a.bias, 2),
    "a: conv(3, 2, padding = 'same')": lambda m, x: convolved(padded(x, 0, 1, 0, 1), m.a.weight, m.a.bias),
    "a: conv(3, 3, padding = 'causal')": lambda m, x: convolved(padded(x, 2, 0, 2, 0), m.a.weight, m.a.bias),
    "a: conv_transpose(3, 2, 2)": lambda m, x: (
        torch.einsum("bchw,coij->bohiwj", x, m.a.weight).reshape(-1, 3, 2 * H, 2 * W) + m.a.bias[:, None, None]
    ),
    "permute(1, 2, 0) -> a: linear(3)": lambda m, x: torch.einsum("bchw,oc->bhwo", x, m.a.weight) + m.a.bias,
    "conv_with(2, 1) [identity, w: param([3, 4, 3, 3]) -> tanh, b: param([3])]": lambda m, x: convolved(
        padded(x, 1, 1, 1, 1), m.w.tanh(), m.b, 2
    ),
    "conv_with [stack [identity, tanh], w: param([3, 4, 2, 2]), b: param([3])]": lambda m, x: torch.stack(
        [convolved(part, m.w, m.b) for part in (x, x.tanh())], 1
    ),
    "linear_with [identity, w: param([3, 6])] -> linear_with [identity, @w -> permute(1, 0)]": lambda m, x: (
        x @ m.w.T @ m.w
    ),
    "w: param([5, 6]) -> linear_with [@in, @w] -> concat(axis = -1) [select(0), @w]": lambda m, x: torch.cat(
        [x[:, 0] @ m.w.T, m.w.expand(len(x), -1, -1)], -1
    ),
    "a: batchnorm": lambda m, x: standardized(x, (0, 2, 3), *maps(m.a)),
    "a: instancenorm(affine = true)": lambda m, x: standardized(x, (2, 3), *maps(m.a)),
    "groupnorm(2, affine = false)": lambda m, x: torch.cat([standardized(y, (1, 2, 3)) for y in x.chunk(2, 1)], 1),
    "a: layernorm(axis = 0)": lambda m, x: standardized(x, 1, *maps(m.a)),
    "a: layernorm(axis = [1, 2])": lambda m, x: standardized(x, (2, 3), m.a.weight, m.a.bias),
    "a: rmsnorm": lambda m, x: x / (x.square().mean(-1, True) + 1e-6).sqrt() * m.a.weight,
    "normalize(p = 1)": lambda m, x: x / x.abs().sum(1, True),
    "local_response_norm(3, 0.3, 0.5, 2)": lambda m, x: (
        x / (2 + 0.1 * torch.stack([x[:, max(0, c - 1) : c + 2].square().sum(1) for c in range(C)], 1)).sqrt()
    ),
    # Attention
    "tokens -> a: attention(2)": lambda m, x: m.a.out_proj(
        attention(*(rows(x) @ m.a.in_proj_weight.T + m.a.in_proj_bias).chunk(3, -1), 2)
    ),
    "tokens -> attend(0.3, is_causal = true) [sin, cos, tanh]": lambda m, x: attention(
        rows(x).sin(), rows(x).cos(), rows(x).tanh(), bias=torch.full((30, 30), -math.inf).triu(1), scale=0.3
    ),
    "tokens -> attend(num_heads = 2) [slice(3, 6, axis = 0), cos, tanh, b: param([2, 1, 30]), c: param([3, 30])]": (
        lambda m, x: attention(rows(x)[:, 3:6], rows(x).cos(), rows(x).tanh(), 2, m.b + m.c)
    ),
    "permute(1, 2, 0) -> windows(3, 1)": lambda m, x: padded(x, 0, 1, 0, 0).permute(0, 2, 3, 1)[
        :, PLACES[..., 0], PLACES[..., 1]
    ],
    "permute(1, 2, 0) -> unwindows(3, 1) [windows(3, 1) -> tanh, identity]": lambda m, x: x.tanh().movedim(1, 3),
    "permute(1, 2, 0) -> window_mask(3, 1)": lambda m, x: -100.0 * APART[:, :, None].expand(len(x), *[-1] * 5),
    "table: param([15, 2]) -> index: relative_positions(2x3)": lambda m, x: (
        m.table[OFFSETS].permute(2, 0, 1).expand(len(x), -1, -1, -1)
    ),
    # Pooling and resizing
    "maxpool(3, 2, 1)": lambda m, x: patches(padded(x, 1, 1, 1, 1, -math.inf), 3, 2).amax((4, 5)),
    "avgpool(2)": lambda m, x: patches(x, 2, 2).mean((4, 5)),
    "global_avgpool": lambda m, x: x.sum((2, 3)) / (H * W),
    "adaptive_avgpool(2)": lambda m, x: bins(x, torch.mean),
    "adaptive_maxpool(2)": lambda m, x: bins(x, torch.amax),
    "upsample(2)": lambda m, x: x.repeat_interleave(2, 2).repeat_interleave(2, 3),
    "upsample(size = 5x11, mode = 'bilinear', align_corners = true)": lambda m, x: (
        (x[..., torch.arange(11) // 2] + x[..., torch.arange(1, 12) // 2]) / 2
    ),
    "pixel_shuffle(2)": lambda m, x: x.view(-1, 2, 2, H, W).permute(0, 3, 1, 4, 2).reshape(-1, 1, 2 * H, 2 * W),
    "slice(1, axis = 1) -> pixel_unshuffle(2)": lambda m, x: torch.stack(
        [x[:, :, 1 + i :: 2, j::2] for i in (0, 1) for j in (0, 1)], 2
    ).flatten(1, 2),
    "sum(axis = [0, 2])": lambda m, x: torch.einsum("bchw->bh", x),
    "amax(keep = 1)": lambda m, x: x.max(3).values.max(1).values,
    "vector_norm(3, axis = 0, keepdim = true)": lambda m, x: (x.abs() ** 3).sum(1, True) ** (1 / 3),
    # Shapes
    "require_size(5, 6)": lambda m, x: x,
    "flatten": lambda m, x: x.view(len(x), -1),
    "reshape(2, -1, 3)": lambda m, x: x.view(len(x), 2, 20, 3),
    "select(-2, axis = 1)": lambda m, x: x[:, :, 3],
    "slice(1, -1, 2, axis = 2)": lambda m, x: x[..., [1, 3]],
    "split(3, 1, axis = 2)": lambda m, x: x[..., 2:4],
    "channel_shuffle(2)": lambda m, x: x[:, [0, 2, 1, 3]],
    "slice(0, 1) -> expand(3, -1, 6)": lambda m, x: x[:, [0, 0, 0]],
    "roll([1, -2])": lambda m, x: x[:, :, [4, 0, 1, 2, 3]][..., [2, 3, 4, 5, 0, 1]],
    "roll(1, axis = 0)": lambda m, x: x[:, [3, 0, 1, 2]],
    "pad([[0, 1], 2], value = 7)": lambda m, x: padded(x, 0, 1, 2, 2, 7),
    "pad([[-1, 2], [0, -3]])": lambda m, x: padded(x[:, :, 1:, :3], 0, 2, 0, 0),
    "pad([[1, -1]], axis = 0)": lambda m, x: torch.cat([0 * x[:, :1], x[:, :3]], 1),
    "pad([[2, 0], 0], 'reflect')": lambda m, x: x[:, :, [2, 1, 0, 1, 2, 3, 4]],
    "pad([0, 1], 'circular')": lambda m, x: x[..., [5, 0, 1, 2, 3, 4, 5, 0]],
    "pad([[0, -size[0] % 4], 0], 'replicate')": lambda m, x: x[:, :, [0, 1, 2, 3, 4, 4, 4, 4]],
    "t: take([[0, -1], [2, 2]], axis = 1)": lambda m, x: x[:, :, [0, 4, 2, 2]].unflatten(2, (2, 2)),
    "t: take(2)": lambda m, x: x[:, 2],
    f"t: take('{pack([5, 0, 5], True)}', 2, shape = 3)": lambda m, x: x[..., [5, 0, 5]],
    "mul [identity, c: constant([1, 2, 3, 4], 4x1x1)]": lambda m, x: x * tensor([1, 2, 3, 4]).view(4, 1, 1),
    "mul [identity, c: constant([[[0.5] * 6]])]": lambda m, x: x / 2,
    f"c: constant('{pack(SLOPES.tolist(), False)}', 5x8)": lambda m, x: SLOPES.view(5, 8).expand(len(x), 5, 8),
    "mul [identity, l: loaded(4x1x1)]": lambda m, x: x * m.l,
    "u: unused([2, 3]) -> a: prelu -> alias('b', 'a')": lambda m, x: torch.where(x > 0, x, m.a.weight * x),
    # Noise, from the same seed
    "dropout(0.25)": lambda m, x: x * torch.empty_like(x).bernoulli_(0.75) / 0.75,
    "dropout(0.25, maps = true)": lambda m, x: x * x.new_empty(len(x), C, 1, 1).bernoulli_(0.75) / 0.75,
    "droppath(0.5)": lambda m, x: x * x.new_empty(len(x), 1, 1, 1).bernoulli_(0.5) * 2,
    "randn": lambda m, x: torch.empty_like(x).normal_(),
    "noise(0.3)": lambda m, x: x + torch.empty_like(x).normal_(std=0.3),
}


def values_and_gradients(function, model, x):
    torch.manual_seed(1)
    y = function(x).double()
    sources = [x, *(parameter for parameter in model.parameters() if parameter.requires_grad)]
    if not y.requires_grad:
        return y, []
    weights = torch.arange(y.numel()).cos().view(y.shape)
    return y, torch.autograd.grad((y * weights).sum(), sources, materialize_grads=True)


@pytest.mark.parametrize("steps", FORMULAS, ids=lambda steps: steps[:50])
def test_an_op_computes_its_formula(net, steps):
    torch.manual_seed(0)
    x = (3 * torch.randn(3, C, H, W, dtype=torch.float64)).requires_grad_()
    # A step may compile to a module in a chain, and to a line of `forward` after a label.
    for text in (steps, f"{steps} -> last: identity"):
        model = archdsl.load(net(text, f"{C}x{H}x{W}")).double()
        for parameter in (*model.parameters(), *(buffer for buffer in model.buffers() if buffer.isnan().all())):
            torch.nn.init.normal_(parameter)
        expected = values_and_gradients(lambda x, model=model: FORMULAS[steps](model, x), model, x)
        torch.testing.assert_close(values_and_gradients(model, model, x), expected, rtol=1e-6, atol=1e-6)


def test_every_op_has_a_formula(net):
    tested = {layer.op for steps in FORMULAS for layer in archdsl.analyze(net(steps, f"{C}x{H}x{W}")).layers}
    assert {name for name, op in OPS.items() if op.__module__.startswith("archdsl.")} <= tested


@pytest.mark.parametrize(
    ("steps", "factor"), [("dropout", 1), ("droppath(0.5)", 1), ("noise(1)", 1), ("randn", 0)], ids=str
)
def test_noise_stops_in_eval_mode(net, steps, factor):
    x = torch.randn(3, 4, 8, 8)
    assert archdsl.load(net(steps)).eval()(x).equal(factor * x)


def test_noise_may_go_on_in_eval_mode(net):
    model = archdsl.load(net("concat [randn(when = 'always'), noise(2, when = 'always')]")).eval()
    torch.manual_seed(0)
    spreads = model(torch.zeros(50, 4, 8, 8)).unflatten(1, (2, 4)).std((0, 2, 3, 4))
    torch.testing.assert_close(spreads, torch.tensor([1.0, 2.0]), rtol=0.05, atol=0)


def test_weights_are_computed_once_for_a_batch(net):
    model = archdsl.load(net("conv_with [identity, w: param([2, 4, 3, 3]) -> squash: tanh]"))
    seen = []
    model.squash.register_forward_hook(lambda module, inputs, output: seen.append(len(output)))
    assert len(model(torch.randn(5, 4, 8, 8))) == 5
    assert seen == [1]


def test_an_alias_is_saved_and_loaded_under_both_names(net):
    model = archdsl.load(net("body: { a: conv(4, 1) -> alias('b.c', 'a') -> alias('d', 'a.bias') }"))
    state = copy.deepcopy(model).state_dict()
    assert list(state) == [f"body.{key}" for key in ("a.weight", "a.bias", "b.c.weight", "b.c.bias", "d")]
    assert state["body.b.c.weight"].equal(model.body.a.weight)
    model.load_state_dict(state, strict=True)
    with pytest.raises(RuntimeError, match=r"Unexpected.*body\.bb"):
        model.load_state_dict({**state, "body.bb": torch.zeros(1)})


def test_open_slices_and_pads_follow_the_size_at_run_time(net):
    model = archdsl.load(net("slice(1, -1, axis = 1) -> split(2, 1, axis = 2) -> pad([[0, -size[0] % 4], 0])"))
    x = torch.randn(1, 4, 11, 12)
    assert model(x).equal(F.pad(x[:, :, 1:-1, 6:], (0, 0, 0, 3)))


@pytest.mark.parametrize(
    ("steps", "cause"),
    [
        ("linear_with [identity, select(0)]", "depend on the input"),
        ("conv_with [identity, w: param([2, 3, 1, 1])]", "need 3 channels"),
        ("t: take([0, 4])", "no entry 4"),
        ("t: take([0.5])", "whole numbers"),
        ("c: constant([[1], [2, 3]])", "lists of equal length"),
        ("c: constant([1, 2, 3], 2x2)", "don't fill"),
        ("c: constant('nonsense', 2x2)", "doesn't hold 4 packed values"),
        (f"c: constant('{pack([0] * 5, False)}', 2x2)", "doesn't hold 4 packed values"),
        ("c: constant('', 10000x10000)", "at most"),
        ("einsum('chw,ch->c') [identity, identity]", "a letter for each axis"),
        ("einsum('chw,hcw->c') [identity, identity]", "differ in length"),
        ("einsum('chw->x') [identity]", "from a branch"),
        ("einsum('c\"); print(1) #') [identity]", "not an equation"),
        ("windows(2)", "permute"),
        ("permute(1, 2, 0) -> unwindows(4) [windows(2), identity]", "windows of size 4"),
        ("tokens -> attend [identity, identity, identity, b: param([3])]", "broadcast to its scores"),
        ("pad(-4)", "cuts away"),
        ("pad(1, 'reflect', axis = 0)", "only widens"),
        ("expand(4, 8, 9)", "length 1"),
        ("a: conv(4, 1) -> alias('b', 'c')", "no earlier step"),
        ("a: conv(4, 1) -> b: conv(4, 1) -> alias('b', 'a')", "of its own"),
    ],
)
def test_a_misused_op_says_why(net, steps, cause):
    with pytest.raises(archdsl.ArchError, match=cause):
        archdsl.analyze(net(steps))
