import pytest
import timm
import torch
import torchvision
from comparing import assert_matches_plain, gap, shake

import archdsl
from archdsl.comparing import differences, results_of
from archdsl.elaborate import bundled_specs
from archdsl.runtime import main_output

TWINS = [
    ("alexnet", "alexnet", {}),
    ("vgg_torchvision", "vgg11_bn", {"config": "configs['vgg11']", "norm": True}),
    ("resnet18", "resnet18", {}),
    ("resnet50", "resnet50", {}),
    ("densenet121", "densenet121", {}),
    ("googlenet", "googlenet", {}),
    ("mobilenet_v2", "mobilenet_v2", {}),
    ("mobilenet_v3", "mobilenet_v3_large", {}),
    ("mobilenet_v3_small", "mobilenet_v3_small", {}),
    ("convnext", "convnext_tiny", {}),
    ("vit", "vit_b_16", {}),
    ("swin", "swin_t", {}),
    ("se_resnet50", "seresnet50", {}),
    ("resnext50", "resnext50_32x4d", {}),
    ("efficientnet", "efficientnet_b0", {}),
    ("regnet", "regnet_y_400mf", {}),
]


@pytest.mark.parametrize(("name", "twin", "parameters"), TWINS)
def test_a_spec_loads_its_twins_weights_and_gives_its_outputs(name, twin, parameters):
    options = {"init_weights": False} if twin == "googlenet" else {}
    theirs = timm.create_model(twin) if twin == "seresnet50" else torchvision.models.get_model(twin, **options)
    if twin == "vit_b_16":
        torch.nn.init.normal_(theirs.heads.head.weight)
    with torch.device("meta"):
        ours = archdsl.load(name, **parameters)
    ours.load_state_dict(shake(theirs).state_dict(), strict=True, assign=True)
    x = torch.randn(2, 3, 224, 224) if name in ("vit", "alexnet") or "vgg" in name else torch.randn(2, 3, 96, 128)
    for model in (ours, theirs):
        for module in model.modules():  # with fresh running statistics, the signal would die out
            module.training = isinstance(module, torch.nn.BatchNorm2d)
    with torch.no_grad():
        assert gap([ours(x)], [theirs(x)]) < 1e-4


@pytest.mark.parametrize(
    ("name", "twin", "parameters"),
    [("efficientnet", f"efficientnet_b{b}", {"b": b}) for b in (1, 2, 3, 4, 5, 6, 7)]
    + [("regnet", twin, {"variant": twin[7:]}) for twin in torchvision.models.list_models(include="regnet*")],
)
def test_every_variant_has_its_twins_keys_and_settings(name, twin, parameters, monkeypatch):
    def facts(model):
        settings = ("stride", "padding", "groups", "eps", "momentum", "p")
        layers = [(key, module) for key, module in model.named_modules() if any(hasattr(module, s) for s in settings)]
        shapes = {key: tensor.shape for key, tensor in model.state_dict().items()}
        return shapes, {key: [getattr(module, setting, None) for setting in settings] for key, module in layers}

    def on_the_cpu(design=torchvision.models.regnet.BlockParams.from_init_params, **settings):
        with torch.device("cpu"):  # it works its widths out in tensors
            return design(**settings)

    monkeypatch.setattr("torchvision.models.regnet.BlockParams.from_init_params", on_the_cpu)
    with torch.device("meta"):
        shapes, settings = facts(archdsl.load(name, **parameters))
        their_shapes, their_settings = facts(torchvision.models.get_model(twin))
    assert shapes == their_shapes
    for key, own in settings.items():
        assert own[:-1] == their_settings[key][:-1]
        assert own[-1] == pytest.approx(their_settings[key][-1])  # a rate of drop-path, computed in another order


def test_deeplab_is_torchvisions_with_the_backbone_as_its_encoder():
    theirs = shake(torchvision.models.segmentation.deeplabv3_resnet50(weights_backbone=None))
    with torch.device("meta"):
        ours = archdsl.load("deeplab")
    ours.load_state_dict({k.replace("backbone", "encoder"): v for k, v in theirs.state_dict().items()}, assign=True)
    x = torch.randn(3, 3, 41, 107)
    for module in (*ours.modules(), *theirs.modules()):
        module.training = isinstance(module, torch.nn.BatchNorm2d)
    with torch.no_grad():
        assert gap([ours(x)], [theirs(x)["out"]]) < 1e-4


def test_the_encoder_of_resnet_unet_gives_timms_features():
    theirs, ours = shake(timm.create_model("resnet18", features_only=True)).eval(), archdsl.load("resnet_unet").eval()
    ours.encoder.load_state_dict(theirs.state_dict())
    x = torch.randn(2, 3, 45, 70)
    torch.testing.assert_close(list(ours.encoder(x)), theirs(x))
    assert ours(x).shape == (2, 2, 45, 70)


def test_drop_path_rises_through_a_vit():
    model = archdsl.load("vit", input=(3, 8, 8), patch=4, width=8, depth=3, heads=2, drop=0.2)
    rates = [module.p for module in model.modules() if type(module).__name__ == "DropPath"]
    assert rates == [0.1, 0.1, 0.2, 0.2]


@pytest.mark.parametrize(
    ("name", "parameters"),
    {"densenet_bc100": 769_162, "resnet20": 269_722, "resnet56": 853_018, "resnet110": 1_727_962}.items(),
)
def test_published_parameter_counts(name, parameters):
    assert archdsl.analyze(name).parameters == parameters


@pytest.mark.parametrize("name", [name for name in bundled_specs() if name != "blocks"])
def test_every_spec_draws_and_runs(cli, name):
    cli("graph", name)
    cli("graph", name, "-o", "page.html")
    report = archdsl.analyze(name)
    shapes = report.input.values() if isinstance(report.input, dict) else [report.input]
    with torch.device("meta"):
        outputs = archdsl.load(name).eval()(*(torch.empty(2, *shape) for shape in shapes))
    assert main_output(outputs).shape == (2, *report.output)


def test_side_outputs_appear_in_training_and_join_the_loss(spec, always_fast):
    path = spec("""
        network N(input = 3x8x8, classes = 2, when = 'train', weight = 0.5) {
            conv(4, 3, padding = 1) -> relu
            output(weight = weight, when = when) aux: { global_avgpool -> linear(classes) }
            conv(4, 3, padding = 1) -> global_avgpool -> linear(classes)
        }
    """)
    x = torch.randn(6, 3, 8, 8)
    plain, fast = archdsl.load(path), archdsl.load(path, optimize=True)
    fast.load_state_dict(plain.state_dict())
    assert list(plain(x)) == ["output", "aux"]
    torch.testing.assert_close(fast(x), plain(x))
    torch.testing.assert_close(fast.eval()(x), plain(x)["output"])
    assert list(archdsl.load(path, when="always").eval()(x)) == ["output", "aux"]
    data = (torch.utils.data.TensorDataset(x, torch.arange(6) % 2),) * 2

    def aux_after_one_step(weight):
        recipe = {"weight": weight, "train.optimizer": "sgd(1.0)"}
        return archdsl.train(path, data, epochs=1, set=recipe, quiet=True, device="cpu").weights()["aux.1.bias"]

    start, half, whole = map(aux_after_one_step, (0, 0.5, 1))
    assert gap([whole - start], [2 * (half - start)]) < 1e-3 < (half - start).norm()


def test_a_siamese_network_shares_its_tower(always_fast):
    sizes = {"left": (1, 65, 65), "right": (1, 65, 65)}
    model, (a, b) = archdsl.load("siamese", input=sizes), torch.randn(2, 2, 1, 65, 65)
    expected = model.get_submodule("2")((model.tower(a) - model.tower(b)).abs())
    torch.testing.assert_close(model(left=a, right=b), expected)
    fast = archdsl.load("siamese", input=sizes, optimize=True)
    fast.load_state_dict(model.state_dict())
    torch.testing.assert_close(fast(a, b), expected)


@pytest.mark.parametrize("size", [(32, 32), (45, 10), (19, 70)])
def test_swin_takes_any_size_and_has_torchvisions_gradients(size):
    theirs = torchvision.models.SwinTransformer([4, 4], 8, [2, 2], [2, 4], [3, 3], stochastic_depth_prob=0.0)
    ours = archdsl.load("swin", depths=[2, 2], width=8, heads=2, window=3, drop=0, input=(3, 24, 24))
    index = "features.1.0.attn.relative_position_index"
    assert ours.get_buffer(index).equal(theirs.get_buffer(index))
    for parameter in theirs.parameters():
        torch.nn.init.normal_(parameter, std=0.5)
    ours.load_state_dict(theirs.state_dict())
    x = torch.randn(2, 3, *size, dtype=torch.float64)
    assert not differences(results_of(ours.double(), [x]), results_of(theirs.double(), [x]), 1e-6)


def test_a_vae_samples_its_code_in_training_and_decodes_the_mean_otherwise():
    model, x = archdsl.load("vae", input=(1, 8, 16), latent=3, widths=[4, 8]), torch.randn(2, 1, 8, 16)
    torch.manual_seed(0)
    outputs = model(x)
    torch.manual_seed(0)
    code = torch.distributions.Normal(outputs["mean"], outputs["log_variance"].exp().sqrt()).rsample()
    torch.testing.assert_close(outputs["output"], model.decoder(code))
    torch.testing.assert_close(model.eval()(x)["output"], model.decoder(outputs["mean"]))
    assert outputs["output"].shape == x.shape


def test_a_tcn_never_looks_ahead():
    x = torch.randn(1, 1, 784, requires_grad=True)
    archdsl.load("tcn").eval()(x)[..., 600].sum().backward()
    assert x.grad[..., :601].any() and not x.grad[..., 601:].any()


@pytest.mark.parametrize(
    ("name", "parameters"),
    [
        ("unet", {"input": (3, 21, 18), "width": 4, "depth": 2}),
        ("vit", {"input": (3, 8, 8), "patch": 4, "width": 8, "depth": 1, "heads": 2}),
        ("convnext", {"input": (3, 16, 16), "depths": [1, 1], "width": 8, "drop": 0}),
        ("highway", {"input": (3, 8, 8), "units": 1}),
        ("resnet20", {"input": (3, 8, 8), "units": 1}),
    ],
)
def test_the_fast_path_keeps_other_networks(always_fast, name, parameters):
    plain, fast = shake(archdsl.load(name, **parameters)), archdsl.load(name, optimize=True, **parameters)
    fast.load_state_dict(plain.state_dict())
    assert_matches_plain(fast, plain, torch.randn(3, *parameters["input"]))
