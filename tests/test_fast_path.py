import copy
import io
import json
import pickle

import pytest
import torch
from comparing import assert_matches_plain, gap, shake, step_results
from random_specs import random_spec
from torch import nn
from torch.utils.checkpoint import checkpoint

import archdsl
from archdsl.fastpath import disagreement, fast_path_of, tuning
from archdsl.kernels.cpu import winograd
from archdsl.kernels.cpu.schemes import SCHEMES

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


@pytest.mark.parametrize("seed", range(120))
def test_random_specs_keep_outputs_gradients_and_statistics(spec, always_fast, seed):
    path = spec(random_spec(seed))
    fast, plain = pair(path)
    x = torch.randn(3 + seed % 4, *archdsl.analyze(path).input)
    assert takes_fast_path(fast, x)
    assert list(fast.state_dict()) == list(plain.state_dict())
    assert_matches_plain(fast, plain, x)
    assert_matches_plain(fast.eval(), plain.eval(), x)
    with torch.no_grad():
        for each in (x, -x, 2 * x):  # the second is recorded, and the third replayed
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


@pytest.mark.parametrize(("scheme", "size"), [(0, (9, 7)), (1, (5, 4)), (2, (2, 2)), (3, (1, 1)), (4, (3, 2))])
@pytest.mark.parametrize(("resident", "panel_groups"), [(True, 1), (True, 2), (False, 1), (False, 2)])
def test_every_scheme_and_blocking_equals_conv2d(scheme, size, resident, panel_groups):
    torch.manual_seed(0)
    side, blocking = SCHEMES[scheme].taps, winograd.Blocking(scheme, 4, 32, 16, resident, panel_groups)
    x, weight, dy = (
        torch.randn(shape).contiguous(memory_format=torch.channels_last).requires_grad_()
        for shape in ((11, 37, *size), (83, 37, side, side), (11, 83, *size))
    )
    bias = torch.randn(83, requires_grad=True)
    expected = torch.conv2d(x, weight, bias, padding=side // 2).relu()
    assert gap([winograd.forward(x, weight, None, bias, True, blocking)], [expected]) < 2e-6
    found = winograd.backward(dy, expected, x, weight, None, (True, True, True), blocking)
    for ours, theirs in zip(found, torch.autograd.grad(expected, (x, weight, bias), dy), strict=True):
        assert gap([ours], [theirs]) < 2e-6


def test_rewrites_match_structure_and_not_names(net):
    unit = "concat [identity, batchnorm -> relu -> conv(8, 1) -> batchnorm -> relu -> conv(4, 3, padding = 1)]"
    model = archdsl.load(net(f"repeat 3 {{ {unit} }}"), optimize=True)
    assert fast_path_of(model).rewrites == {"dense run": 3, "fused batch norm": 6, "fast convolution": 3}


def test_statistics_survive_a_large_mean(net, always_fast):
    fast, plain = pair(net("batchnorm"))
    assert_matches_plain(fast, plain, 1000 + torch.randn(16, 4, 8, 8))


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


def test_second_derivatives_are_refused_rather_than_wrong(expnet):
    fast, _, x = expnet
    with pytest.raises(RuntimeError, match="without optimize=True"):
        torch.autograd.grad(fast(x.requires_grad_()).sum(), x, create_graph=True)


def test_autocast_is_no_less_accurate(expnet):
    fast, plain, x = expnet
    exact = plain(x)
    with torch.autocast("cpu", torch.bfloat16):
        assert takes_fast_path(fast, x)
        assert gap([fast(x)], [exact]) <= gap([plain(x)], [exact])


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
        lambda model: setattr(model.stem, "padding", (2, 2)),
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
        lambda model: model.head[2].register_forward_hook(lambda module, inputs, output: -output),
    ],
)
def test_a_replay_never_goes_stale(expnet, mode, mixed, change):
    fast, plain, x = expnet[0].eval(), expnet[1].eval(), expnet[2]
    with mode(), torch.autocast("cpu", enabled=mixed):
        before = [fast(x) for _ in range(3)][-1]
        assert any(fast_path_of(fast).recordings.values())
        with torch.inference_mode(False), torch.no_grad():
            change(fast)
            change(plain)
        torch.clear_autocast_cache()
        assert gap([fast(x)], [plain(x)]) < 0.03 < gap([fast(x)], [before])


def test_weights_of_the_wrong_kind_never_reach_a_kernel(expnet):
    fast, _, x = expnet
    fast.stem.weight.data = fast.stem.weight.data[:5]
    with pytest.raises(RuntimeError, match="float32 weights"):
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
    assert gap([copy.deepcopy(fast)(x)], [plain(x)]) < 1e-5
    tuning.choices.cache_clear()


def test_the_check_catches_a_faulty_kernel(expnet, monkeypatch):
    fast, _, x = expnet
    assert disagreement(fast, x) is None
    backward = winograd.backward
    monkeypatch.setattr(winograd, "backward", lambda dy, gate, *rest: backward(dy, None, *rest))
    assert "gradients differ" in disagreement(fast, x)


def test_memory_is_linear_in_depth_and_under_half(always_fast):
    from archdsl.experiments.bench import peak_bytes

    def peak(depth, optimize):
        model, x = archdsl.load("expnet", depth=depth, optimize=optimize), torch.randn(8, 3, 32, 32)
        return peak_bytes(lambda: step_results(model, x), x.device)

    one, two, three = (peak(depth, True) for depth in (1, 2, 3))
    assert three - two < 1.1 * (two - one)
    assert one < peak(1, False) / 2


def test_processes_agree_on_the_first_choice_that_was_stored(tmp_path, monkeypatch):
    file, cpu = tmp_path / "plans.json", torch.device("cpu")
    monkeypatch.setattr(tuning, "_file", lambda device: file)
    monkeypatch.setattr(tuning, "choices", lambda device: {})

    def raced():
        assert tuning.choose("key", cpu, lambda: {"theirs": print}) == "theirs"
        return {"ours": print}

    assert tuning.choose("key", cpu, raced) == "theirs"
    assert list(json.loads(file.read_text()).values()) == ["theirs"]
