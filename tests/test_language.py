import json

import pytest
import torch
from torch import nn

import archdsl
from archdsl.elaborate import Expression, elaborate
from archdsl.elaborate.labels import TAKEN_BY_TORCH
from archdsl.ir import layers_of
from archdsl.ir.recipe import Flip, Sgd, Steps, Translate


def weight_names(path, **parameters):
    return [
        key.removesuffix(".weight") for key in archdsl.load(path, **parameters).state_dict() if key.endswith("weight")
    ]


def errors(path, **overrides):
    with pytest.raises(archdsl.ArchError) as caught:
        elaborate(path, overrides)
    return caught.value.diagnostics


@pytest.mark.parametrize(
    ("steps", "names"),
    [
        ("conv(4, 1) -> relu -> conv(4, 1)", ["0", "2"]),
        ("a: conv(4, 1) -> conv(4, 1)", ["a", "1"]),
        ("let w = 4\nexpect w == 4\ninit 'xavier'\n@in\nconv(w, 1)", ["0"]),
        ("repeat 2 { conv(4, 1) }\nif true { conv(4, 1) }\n{ conv(4, 1) }", ["0", "1", "2", "3.0"]),
        ('for i in range(2) { "c{i + 1}": conv(4, 1) }\n@c1 -> reuse c2 -> conv(4, 1)', ["c1", "c2", "2"]),
        ("block: B -> B", ["block.0", "1.0"]),
        (
            "add [a: conv(4, 1) -> relu -> conv(4, 1), down: { conv(4, 1) }] -> conv(4, 1)",
            ["a", "0.0.2", "down.0", "1"],
        ),
        ("add [{ a: conv(4, 1) }, add [b: B, conv(4, 1)]]", ["a", "b.0", "0.1.1"]),
        ("m: add [a: conv(4, 1), conv(4, 1)]", ["m.a", "m.1"]),
    ],
)
def test_names_in_the_module(net, steps, names):
    assert weight_names(net(steps, before="block B { conv(4, 1) }")) == names


def test_the_reserved_labels_are_all_of_pytorchs():
    assert {name for name in dir(nn.Sequential()) if not name.startswith("_")} <= TAKEN_BY_TORCH


def test_ops_and_blocks_are_values(net):
    before = "let bn = batchnorm(eps = 1e-3)\nlet same(w) = conv(w, 3, padding = 1)\nblock B(w, act = relu) { same(w) -> act }"
    model = archdsl.load(net("bn -> bn(eps = 0.5) -> ([B][0])(6, act = tanh) -> (conv(2))(1)", before=before))
    assert (model[0].eps, model[1].eps, type(model[2][1]), model[3].weight.shape) == (1e-3, 0.5, nn.Tanh, (2, 6, 1, 1))


def test_init_reaches_called_blocks_but_not_networks(net):
    before = "block B { conv(4, 1) }\nblock C { init 'xavier' }\nnetwork Inner(input = 1x1x1) { expect input == 4x8x8\nconv(4, 1) }"
    steps = "B\ninit 'kaiming'\nC -> B -> Inner -> conv(4, 1, init = 'xavier') -> flatten -> linear(2)"
    layers = layers_of(elaborate(net(steps, before=before)).network.body)
    assert [layer.arguments.get("init") for layer in layers] == [None, "kaiming", None, "xavier", None, None]


def test_init_schemes_have_their_spread(net):
    torch.manual_seed(0)
    model = archdsl.load(net("conv(200, 3, init = 'kaiming') -> conv(100, 1, init = 'xavier')", "50x8x8"))
    assert model[0].weight.std().item() == pytest.approx((2 / 450) ** 0.5, rel=0.02)
    assert model[1].weight.abs().max().item() == pytest.approx((6 / 300) ** 0.5, rel=0.01)
    assert not model[0].bias.any() and not model[1].bias.any()


def test_imports_look_beside_the_file_first(spec):
    spec("block Features { tanh }", "sub/vgg.arch")
    path = spec(
        "from 'vgg.arch' import Features\nfrom 'expnet.arch' import Project\nnetwork N(input = 4x2x2) { Features -> Project(1) }",
        "sub/n.arch",
    )
    assert [layer.op for layer in archdsl.analyze(path).layers] == ["tanh", "batchnorm", "relu", "conv"]


def test_the_last_network_is_the_default(spec):
    path = spec("network A(input = 4, n = 2) { linear(n) }\nnetwork B = A(n = 3)")
    assert (archdsl.analyze(path).name, archdsl.analyze(path).output) == ("B", (3,))
    assert archdsl.analyze(path, network="A").output == (2,)


def test_the_user_wins_over_the_data_and_the_data_over_the_spec():
    implied = {"input": (3, 32, 32), "classes": 10}
    network = elaborate("vgg16", {"classes": 7}, implied=implied).network
    assert (network.input_shape.dims, network.output_shape.dims) == ((3, 32, 32), (7,))


def test_recipes_are_inherited_and_refined():
    recipe = elaborate("expnet").recipe
    assert recipe.optimizer == Sgd(lr=0.1, momentum=0.9, nesterov=True, weight_decay=1e-4)
    assert (recipe.schedule, recipe.augment) == (Steps(at=(0.5, 0.75)), (Flip(), Translate(by=4)))
    svhn = elaborate("vgg16", {"train.optimizer.weight_decay": Expression("0")}, data="svhn").recipe
    assert (svhn.epochs, svhn.augment, svhn.optimizer.lr, svhn.optimizer.weight_decay) == (40, (), 0.01, 0)


@pytest.mark.parametrize("value", ["xavier", Expression("xavier"), Expression("'xavier'")])
def test_a_text_parameter_needs_no_quotes(value):
    assert elaborate("vgg16", {"scheme": value}).arguments["scheme"] == "xavier"


def test_a_misspelt_config_is_an_error_with_a_suggestion(cli):
    result = cli("analyze", "vgg16", "--set", "config=configs['vgg61']", code=1)
    assert "did you mean 'vgg16'?" in result.stderr
    assert not result.stdout


def test_every_independent_error_is_reported_and_none_that_follows(net):
    found = errors(net("conv(0, 1)\nconv(channels, 1)\nrepeat 3 { rleu }\nadd [@nope, dropout(2)]\nlinear(2)"))
    assert [(each.span.line, each.code) for each in found] == [
        (3, "argument"),
        (5, "unknown-name"),
        (6, "unknown-label"),
        (6, "argument"),
    ]


@pytest.mark.parametrize(
    ("steps", "before"),
    [
        ("repeat 1000000000 { relu }", ""),
        ("repeat 900 { repeat 900 { repeat 900 { relu } } }", ""),
        ("conv(9 ** 9 ** 9, 1)", ""),
        ("let a = [0] * 10 ** 12", ""),
        ("let a = range(10 ** 15)", ""),
        ("{" * 5000 + "}" * 5000, ""),
        ("let a = " + "-" * 5000 + "1", ""),
        ("conv(511999488, 1) -> conv(channels, 3)", ""),
        ("B", "block B { B }"),
        ("B(30)", "block B(n) { if n > 0 { B(n - 1) -> B(n - 1) } }"),
        ("let a = f(50, 0)", "let f(n, x) = f(n - 1, [x, x]) if n else x"),
        ("repeat 100 { concat [identity, identity] }", ""),
    ],
    ids=lambda text: text[:30],
)
def test_reading_a_spec_always_ends(net, steps, before):
    found = errors(net(steps, before=before))
    assert found[-1].code in ("limit", "syntax")
    assert found[-1].span


def test_names_are_checked_in_code_that_never_runs(cli, spec, net):
    library = spec(
        "block A(n) { let f(k) = k + n\n for i, (j, m) in [] { conv(f(i) + j + m + channels, 3) -> rleu } }", "lib.arch"
    )
    for path in (library, net("if false { rleu }\nrelu")):
        (found,) = json.loads(cli("check", path, "--json").stdout)
        assert (found["severity"], found["message"]) == ("warning", "'rleu' is not defined; did you mean 'relu'?")
