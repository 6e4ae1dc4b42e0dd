import copy
import io
import json
import pickle

import pytest
import torch
from comparing import assert_matches_plain, gap, shake
from random_specs import random_spec
from torch import nn
from torch.nn.utils import prune
from torch.utils.checkpoint import checkpoint

import archdsl
from archdsl.fastpath import disagreement, fast_path_of, tuning
from archdsl.fastpath.cpu import layers
from archdsl.fastpath.cpu.regions import Region
from archdsl.fastpath.explanation import latest_plans
from archdsl.kernels.cpu import depthwise_block, ports

SMALL_EXPNET = {"input": (3, 16, 16), "depth": 0.25, "growth": 12}
SMALL_VGG = {"input": (3, 8, 8), "config": [20, "M", 70, 70, "M", 33, "M", 18], "hidden": 80, "classes": 5}


def pair(spec, **parameters):
    torch.manual_seed(0)
    plain = shake(archdsl.load(spec, **parameters))
    fast = archdsl.load(spec, optimize=True, **parameters)
    fast.load_state_dict(plain.state_dict())
    for module in (*plain.modules(), *fast.modules()):
        if isinstance(module, nn.Dropout):
            module.p = 0
    return fast, plain


def takes_fast_path(model, x):
    return fast_path_of(model).applies(model, x)


@pytest.fixture
def expnet(always_fast):
    return *pair("expnet", **SMALL_EXPNET), torch.randn(3, 3, 16, 16)


@pytest.mark.parametrize("seed", range(40))
def test_random_specs_keep_outputs_gradients_and_statistics(spec, always_fast, seed):
    path = spec(random_spec(seed))
    fast, plain = pair(path)
    x = torch.randn(3 + seed % 4, *archdsl.analyze(path).input)
    assert takes_fast_path(fast, x)
    assert list(fast.state_dict()) == list(plain.state_dict())
    assert_matches_plain(fast, plain, x)
    assert_matches_plain(fast.eval(), plain.eval(), x)
    with torch.no_grad():
        for each in (x, -x):  # the first makes the plan, and the second uses it
            assert gap([fast(each)], [plain(each)]) < 1e-4


@pytest.mark.parametrize(
    ("name", "parameters"),
    [
        ("expnet", SMALL_EXPNET),
        ("expnet", {**SMALL_EXPNET, "unit": "FeaPro1"}),
        ("vgg", SMALL_VGG),
        ("vgg", {**SMALL_VGG, "norm": True}),
    ],
)
@pytest.mark.parametrize("threads", [1, 2, 5])
def test_bundled_networks_on_any_number_of_threads(always_fast, name, parameters, threads):
    fast, plain = pair(name, **parameters)
    x, before = torch.randn(7, *parameters["input"]), torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        assert takes_fast_path(fast, x)
        assert_matches_plain(fast, plain, x)
    finally:
        torch.set_num_threads(before)


def test_rewrites_match_structure_and_not_names(net, always_fast):
    unit = "concat [identity, batchnorm -> relu -> conv(8, 1) -> batchnorm -> relu -> conv(4, 3, padding = 1)]"
    model = archdsl.load(net(f"repeat 3 {{ {unit} }}\nglobal_maxpool"), optimize=True)
    model(torch.randn(2, 4, 8, 8))
    text = archdsl.explain(model)
    assert "1 fused region\n  rewritten: batch_norm × 6, relu × 6, conv2d × 6, cat × 3" in text
    assert "left to PyTorch: adaptive_max_pool2d × 1" in text


ACTIVATIONS = [
    *("relu", "relu6", "silu", "selu", "mish", "softplus", "hardswish", "hardsigmoid", "sigmoid", "tanh", "exp", "abs"),
    *("gelu", "gelu('tanh')", "leaky_relu(0.2)", "elu(0.7)", "hardtanh(-0.5, 2)", "prelu", "prelu(per_channel = true)"),
    *("scale(-3)", "shift(2)", "pow(3)", "abs -> shift(0.1) -> log", "abs -> shift(0.1) -> pow(-1.3)", "softmax"),
]


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_each_activation_and_a_residual_fuse_into_convolutions_and_norms(net, always_fast, activation):
    body = f"conv(4, 3, padding = 1) -> {activation} -> conv(4, 1) -> batchnorm"
    fast, plain = pair(net(f"add [identity, {body}] -> {activation} -> conv(3, 1)"))
    assert_matches_plain(fast, plain, 3 * torch.randn(3, 4, 8, 8))
    (plan,) = latest_plans(fast)
    assert (plan.regions, plan.opaque) == (1, {})


@pytest.mark.parametrize("dead_pixel", [(0, 0), (5, 5), None])
def test_statistics_survive_a_large_mean_and_an_outlier(net, always_fast, dead_pixel):
    model = archdsl.load(net("bn: batchnorm(momentum = 1.0)", "3x32x32"), optimize=True)
    x = 1000 + torch.randn(64, 3, 32, 32)
    if dead_pixel:
        x[0, :, dead_pixel[0], dead_pixel[1]] = 0
    model(x)
    assert takes_fast_path(model, x)
    torch.testing.assert_close(model.bn.running_var, x.double().var((0, 2, 3)).float(), rtol=1e-6, atol=0)


@pytest.mark.parametrize(
    "steps", ["conv(4, 3, padding = 1) -> relu", "batchnorm -> relu", "maxpool(2)", "conv(4, 1) -> relu"]
)
def test_a_nan_is_never_hidden(net, always_fast, steps):
    x = torch.randn(2, 4, 8, 8)
    x[0, 0, 0, 0] = torch.nan
    assert archdsl.load(net(steps), optimize=True)(x).isnan().any()


def test_two_forward_passes_before_one_backward(expnet):
    fast, plain, x = expnet
    for model in (fast, plain):
        (model(x).square().sum() + model(2 * x.flip(3)).sum()).backward()
    assert gap([p.grad for p in fast.parameters()], [p.grad for p in plain.parameters()]) < 1e-3


def test_a_partial_backward_pass_leaves_nothing_behind(expnet):
    *models, x = expnet
    results = []
    for model in models:
        loss, parameters = model(x).square().sum(), list(model.parameters())
        torch.autograd.grad(loss, parameters[len(parameters) // 2], retain_graph=True)
        results.append(torch.autograd.grad(loss, parameters))
    assert gap(*results) < 1e-3


def test_frozen_layers_and_mixed_modes(expnet):
    fast, plain, x = expnet
    for model in (fast, plain):
        model.stem.requires_grad_(False)
        model.stage1[0].requires_grad_(False).eval()
        model.stage2[1].eval()
    assert_matches_plain(fast, plain, x)
    assert fast.stem.weight.grad is None


def test_activation_checkpointing(expnet):
    fast, plain, x = expnet
    for model in (fast, plain):
        checkpoint(model, x, use_reentrant=False).square().sum().backward()
    assert gap([p.grad for p in fast.parameters()], [p.grad for p in plain.parameters()]) < 1e-3


def test_second_derivatives(expnet):
    *models, x = expnet
    for model in models:
        (slope,) = torch.autograd.grad(model(x.requires_grad_()).square().sum(), x, create_graph=True)
        slope.square().sum().backward()
    assert gap(*([p.grad for p in model.parameters()] for model in models)) < 1e-3
    assert gap(*(list(model.buffers()) for model in models)) < 1e-5


def lbfgs_step(model, x):
    def closure():
        model.zero_grad()
        (loss := model(x).square().sum()).backward()
        return loss

    torch.optim.LBFGS(model.parameters(), max_iter=1).step(closure)
    return nn.utils.parameters_to_vector(model.parameters())


def with_temperature(model, x):
    y = model(x)
    y /= 2
    return torch.autograd.grad(y.square().sum(), model.stem.weight)[0]


def after_loading_optimizer_state(model, x):
    state = {
        "step": torch.tensor(3.0),
        "exp_avg": torch.arange(24 * 27.0).view(24, 3, 3, 3),
        "exp_avg_sq": torch.ones(24, 3, 3, 3),
    }
    optimizer = torch.optim.AdamW([model.stem.weight], fused=True)
    optimizer.load_state_dict({**optimizer.state_dict(), "state": {0: state}})
    model(x).sum().backward()
    optimizer.step()
    return model.stem.weight


@pytest.mark.parametrize(
    "use",
    [
        lbfgs_step,
        with_temperature,
        after_loading_optimizer_state,
        lambda model, x: (prune.l1_unstructured(model.stem, "weight", 0.3), model(x))[1],
        lambda model, x: torch.autograd.functional.jacobian(model, x, vectorize=True),
        lambda model, x: torch.func.grad(lambda x: model.eval()(x).sum())(x),
    ],
)
def test_ordinary_tools_work_as_on_the_plain_module(expnet, use):
    fast, plain, x = expnet
    assert takes_fast_path(fast, x)
    assert [p.stride() for p in fast.parameters()] == [p.stride() for p in plain.parameters()]
    assert gap([use(fast, x)], [use(plain, x)]) < 1e-3


def test_an_unused_head_has_no_gradient_and_a_side_output_has_its_whole_one(net, always_fast):
    steps = "conv(8, 3) -> relu\noutput maps: identity\noutput side: { batchnorm -> global_avgpool }\nbatchnorm -> conv(3, 1)"
    results = []
    for model in pair(net(steps)):
        outputs = model(torch.ones(2, 4, 8, 8).cumsum(2).cos())
        outputs["maps"].retain_grad()
        (outputs["output"].square().sum() + outputs["maps"].sum()).backward()
        assert [name for name, p in model.named_parameters() if p.grad is None] == ["side.0.weight", "side.0.bias"]
        results.append([outputs["maps"].grad])
    assert gap(*results) < 1e-4


def test_autocast_keeps_pytorchs_type_and_about_its_accuracy(expnet):
    fast, plain, x = expnet
    exact = plain(x)
    with torch.autocast("cpu", torch.bfloat16):
        assert takes_fast_path(fast, x)
        assert gap([fast(x)], [exact]) <= 2 * gap([plain(x)], [exact])
        assert fast(x).dtype is plain(x).dtype


def test_eval_mode_follows_every_change_of_weights(always_fast):
    fast, plain = (model.eval() for model in pair("vgg", **SMALL_VGG, norm=True))
    x = torch.randn(2, 3, 8, 8)
    with torch.no_grad():
        before = fast(x)
        for model in (fast, plain):
            model.features[0].weight.data[3] *= -2  # `.data` bumps no version counter
            model.features[1].running_mean.data += 1
        assert gap([fast(x)], [plain(x)]) < 1e-5 < gap([fast(x)], [before])


@pytest.mark.parametrize(
    "change",
    [
        lambda model: model.stage1[0].register_forward_hook(lambda module, inputs, output: 2 * output),
        lambda model: model.head.__setitem__(3, nn.Linear(model.head[3].in_features, 4)),
        lambda model: setattr(model, "stem", nn.Sequential(model.stem, nn.Tanh())),
        lambda model: nn.utils.parametrizations.weight_norm(model.stem),
    ],
)
def test_a_changed_module_takes_the_plain_path(expnet, change):
    fast, plain, x = expnet
    for model in (fast, plain):
        torch.manual_seed(1)
        change(model)
    assert not takes_fast_path(fast, x)
    assert gap([fast(x)], [plain(x)]) < 1e-4


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("mixed", [False, True])
@pytest.mark.parametrize(
    "change",
    [
        lambda model: model.stem.weight.data.neg_(),
        lambda model: model.head[3].weight.data.neg_(),
        lambda model: setattr(model.stem.weight, "data", -model.stem.weight),
        lambda model: setattr(model.head[0], "running_var", 9 * model.head[0].running_var),
        lambda model: model.head[0].train(),
        lambda model: setattr(model.head[0], "weight", None),
        lambda model: setattr(model.head[0], "eps", 3.0),
        lambda model: model.head[2].register_forward_hook(lambda module, inputs, output: -output),
    ],
)
def test_a_plan_never_goes_stale(expnet, mode, mixed, change):
    fast, plain, x = expnet[0].eval(), expnet[1].eval(), expnet[2]
    with mode(), torch.autocast("cpu", enabled=mixed):
        before = [fast(x) for _ in range(3)][-1]
        assert any(latest_plans(fast))
        with torch.inference_mode(False), torch.no_grad():
            change(fast)
            change(plain)
        torch.clear_autocast_cache()
        assert gap([fast(x)], [plain(x)]) < 0.03 < gap([fast(x)], [before])


def test_weights_of_the_wrong_kind_never_reach_a_kernel(expnet):
    fast, _, x = expnet
    fast.stem.weight.data = fast.stem.weight.data[:5]
    with pytest.raises(RuntimeError, match="5 elements"):
        fast(x)


def test_other_sizes_and_dtypes(expnet):
    fast, plain, _ = expnet
    assert_matches_plain(fast, plain, torch.randn(2, 3, 21, 18))
    x = torch.randn(2, 3, 16, 16).double()
    assert gap([fast.double()(x)], [plain.double()(x)]) < 1e-6


def test_copies_pickles_and_exports(expnet):
    fast, plain, x = (expnet[0].eval(), expnet[1].eval(), expnet[2])
    fast(x)
    file = io.BytesIO()
    torch.save(fast, file)
    for twin in (
        copy.deepcopy(fast),
        pickle.loads(pickle.dumps(fast)),
        torch.load(io.BytesIO(file.getvalue()), weights_only=False),
    ):
        assert takes_fast_path(twin, x)
        assert gap([twin(x)], [plain(x)]) < 1e-5
        twin.stem.weight.data.zero_()
        assert gap([fast(x)], [plain(x)]) < 1e-5 < gap([twin(x)], [plain(x)])
    for traced in (torch.export.export(fast, (x,)).module(), torch.compile(fast, backend="eager", fullgraph=True)):
        assert gap([traced(x)], [plain(x)]) < 1e-5


def test_timing_is_invisible_and_remembered(net, tmp_path, monkeypatch):
    monkeypatch.setattr(tuning, "_file", lambda device: tmp_path / "plans.json")
    tuning.choices.cache_clear()
    fast, plain = pair(net("conv(9, 3, padding = 1) -> batchnorm -> relu", "5x11x11"))
    x, state = torch.randn(4, 5, 11, 11), None
    state = torch.get_rng_state()
    assert_matches_plain(fast, plain, x)
    assert torch.equal(state, torch.get_rng_state())
    tuning.choices.cache_clear()
    monkeypatch.setattr(tuning, "fastest", lambda *arguments: pytest.fail("timed again"))
    assert gap([copy.deepcopy(fast)(x.requires_grad_())], [plain(x)]) < 1e-5
    tuning.choices.cache_clear()


@pytest.mark.parametrize("position", [0, 7, -3])
def test_the_check_catches_one_wrong_gradient(expnet, monkeypatch, position):
    fast, _, x = expnet
    name = list(dict(fast.named_parameters()))[position]
    assert disagreement(fast, x) is None
    backward, address = Region.run_backward, fast.get_parameter(name).data_ptr()
    wrong = set()

    def faulty(region, saved, arriving):
        return [1.1 * g if index in wrong else g for index, g in enumerate(backward(region, saved, arriving))]

    forward = Region.run_forward

    def noting(region, inputs, kept):
        wrong.update(index for index, x in enumerate(inputs) if x.data_ptr() == address)
        return forward(region, inputs, kept)

    monkeypatch.setattr(Region, "run_forward", noting)
    monkeypatch.setattr(Region, "run_backward", faulty)
    assert f"the gradient of {name} differs by" in disagreement(fast, x)


def test_memory_is_linear_in_depth_and_under_half(always_fast):
    from archdsl.experiments.bench import peak_bytes

    def peak(depth, optimize):
        model, x = archdsl.load("expnet", depth=depth / 2, optimize=optimize), torch.randn(8, 3, 32, 32)
        model(x)  # makes the plan
        return peak_bytes(lambda: torch.autograd.grad(model(x).sum(), model.stem.weight), x.device)

    one, two, three = (peak(depth, True) for depth in (1, 2, 3))
    assert three - two < 1.1 * (two - one)
    assert two < peak(2, False) / 2


def test_processes_agree_on_the_first_choice_that_was_stored(tmp_path, monkeypatch):
    file, cpu = tmp_path / "plans.json", torch.device("cpu")
    monkeypatch.setattr(tuning, "_file", lambda device: file)
    monkeypatch.setattr(tuning, "choices", lambda device: {})

    def raced():
        assert tuning.choose("key", cpu, lambda: {"theirs": print}) == "theirs"
        return {"ours": print}

    assert tuning.choose("key", cpu, raced) == "theirs"
    assert [choice for choice, _ in json.loads(file.read_text()).values()] == ["theirs"]


def test_inputs_that_were_one_tensor_at_first_may_be_two_later(spec, always_fast):
    fast, plain = pair(spec("network N(input = {'a': 3x4x4, 'b': 3x4x4}) { sub [@a -> conv(2, 1), @b -> conv(2, 1)] }"))
    a, b = torch.randn(2, 2, 3, 4, 4)
    for inputs in ((a, a), (a, b)):
        assert gap([fast(*inputs)], [plain(*inputs)]) < 1e-5


BLOCKS = """
let norm = batchnorm
block Wide(width, size = 3, stride = 1, dilation = 1) {
    conv(width, 1) -> norm -> relu6
    conv(width, size, stride, padding = dilation * (size // 2), dilation = dilation, groups = width)
    norm -> relu6
}
network Blocks(input = 4x19x17) {
    conv(22, 3, padding = 1) -> norm -> relu6
    add [identity, Wide(70) -> conv(22, 1) -> norm]
    Wide(36, size = 5, stride = 2) -> conv(10, 1) -> norm
    # A gate keeps the projection out, and a second reader the expansion.
    Wide(36, dilation = 2) -> mul [identity, global_avgpool(keepdim = true) -> sigmoid] -> conv(10, 1) -> norm
    wide: { conv(18, 1) -> norm -> relu6 }
    conv(18, 3, padding = 1, groups = 18) -> norm -> relu6 -> conv(18, 1) -> norm
    add [identity, @wide]
}
"""


@pytest.mark.parametrize(("precision", "threads"), [("float32", 1), ("float32", 5), ("bf16", 2)])
def test_depthwise_blocks_never_make_their_wide_maps(spec, always_fast, monkeypatch, precision, threads):
    for name in ("LEAST_BYTES", "LEAST_WIDTH"):
        monkeypatch.setattr(depthwise_block, name, 0)
    monkeypatch.setattr(ports, "WORTH_INLINING", 0)
    fast, plain = pair(spec(BLOCKS))
    x, before = torch.randn(3, 4, 19, 17), torch.get_num_threads()
    served = archdsl.optimize(fast, inference=True, precision=precision)
    torch.set_num_threads(threads)
    try:
        with torch.no_grad():
            for model in (served, fast.eval()) if precision == "float32" else (served,):
                assert gap([model(x)], [plain.eval()(x)]) < (1e-5 if precision == "float32" else 2e-2)
                assert latest_plans(model)[0].algorithms["in a depthwise block"] == 10
    finally:
        torch.set_num_threads(before)


@pytest.mark.parametrize(("token", "rows"), [(0, 3), (1, 15)])
def test_the_last_layers_before_a_class_token_skip_the_other_tokens(spec, always_fast, monkeypatch, token, rows):
    seen, convolve = [], layers.convolve
    monkeypatch.setattr(layers, "convolve", lambda *given: seen.append(given[1].extents[0].rows) or convolve(*given))
    body = "add [identity, attention(2)] -> add [identity, layernorm -> linear(24) -> gelu -> linear(8)] -> layernorm"
    fast, plain = pair(spec(f"network Net(input = 5x8) {{ {body} -> select({token}, axis = 0) }}"))
    assert_matches_plain(fast, plain, torch.randn(3, 5, 8))
    assert seen[:4] == [15, 15, rows, rows]
