import json

import pytest
import torch
from torch import nn

import archdsl
from archdsl.elaborate import Expression, Sources, elaborate
from archdsl.elaborate.labels import PRIVATE_TO_TORCH, TAKEN_BY_TORCH
from archdsl.ir import layers_of
from archdsl.ir.recipe import Flip, Sgd, Steps, Translate
from archdsl.ops import OPS, Call, Op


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
        ("_conv_stem: conv(4, 1) -> _fc: conv(4, 1)", ["_conv_stem", "_fc"]),
        ("m: add [a: conv(4, 1), conv(4, 1)]", ["m.a", "m.1"]),
    ],
)
def test_names_in_the_module(net, steps, names):
    assert weight_names(net(steps, before="block B { conv(4, 1) }")) == names


def test_the_reserved_labels_are_all_of_pytorchs():
    names = set(dir(nn.Sequential())) - {"smart_apply"}  # transformers adds that to every module
    assert {name for name in names if not PRIVATE_TO_TORCH.fullmatch(name)} <= TAKEN_BY_TORCH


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


def test_a_specs_own_names_may_be_those_of_recipe_parts(net):
    names = "let mae = 0.1\nlet steps = 3\nlet flip = false\nlet cutout = 4\nlet sgd(x) = 2 * x"
    settings = [
        "optimizer = sgd(lr = mae)",
        "epochs = steps",
        "schedule = steps(at = [steps - 1])",
        "augment = ([flip] if flip else []) + [cutout(cutout)]",
    ]
    path = net("relu", before="\n".join([names, "train Net {", *settings, "}"]))
    recipe = elaborate(path).recipe
    assert (recipe.optimizer, recipe.epochs, recipe.schedule) == (Sgd(lr=0.1), 3, Steps(at=(2,)))
    assert [(each.kind, each.size) for each in recipe.augment] == [("cutout", 4)]
    recipe = elaborate(path, {"train.augment": "[flip]", "train.optimizer.lr": "sgd(mae)"}).recipe
    assert (recipe.augment, recipe.optimizer.lr) == ((Flip(),), 0.2)


def test_a_users_op_keeps_a_name_that_was_free_when_it_was_written(net, monkeypatch):
    monkeypatch.setitem(OPS, "roll", OPS["roll"])  # to be put back

    class Roll(Op, name="roll"):
        def module(self):
            return Call("nn.Tanh")

    x = torch.randn(2, 4, 8, 8)
    assert archdsl.load(net("roll"))(x).equal(x.tanh())
    with pytest.raises(ValueError, match="already has an op called 'conv'"):
        type("Conv", (Op,), {}, name="conv")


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


@pytest.mark.parametrize(
    ("steps", "severities"),
    [
        ("let i = 0\nfor j in range(3) { if j > 0 { let i = i + 1 } }", ["error"]),
        ("let w = 4\nrepeat 2 { let w = 2 * w\nconv(w, 1) }", ["warning"]),
        ("let i = 0\nfor j in range(2) { let i = j\n'c{i}': tanh }", []),
        ("for w in [4, 8] { let w = 2 * w\nif false { conv(w, 1) } }", []),
        ("concat [identity, for r in [1, 2] { tanh }]", ["warning"]),
        ("add [conv(4, 1) -> relu]", ["warning"]),
        ("concat [tanh, if false { relu }]", ["warning"]),
        ("concat [tanh, relu for _ in [1] if false]", []),
        ("add [identity, for r in [1, 2] { tanh }]", []),
    ],
)
def test_what_only_looks_like_a_counter_or_like_branches(cli, net, steps, severities):
    found = json.loads(cli("check", net(steps), "--json", code=int("error" in severities)).stdout)
    assert [each["severity"] for each in found if each["severity"] != "advice"] == severities


def test_a_spec_stored_in_a_run_opens_in_spite_of_a_trap(net):
    program = elaborate(Sources(net("concat [repeat 2 { conv(4, 3) }]"), links={}))
    assert (program.network.output_shape.dims, len(program.warnings)) == ((4, 4, 4), 1)


def test_check_looks_up_the_labels_of_every_recipe(cli, net):
    recipes = "train Net { freeze = ['stem.0', 'stem.0.bias'] }\ntrain Net on svhn { lr_scale = {'haed': 10} }"
    path = net("stem: { conv(4, 1) } -> head: conv(4, 1)", before=recipes)
    (found,) = (each for each in json.loads(cli("check", path, "--json", code=1).stdout) if each["severity"] == "error")
    assert (found["line"], found["message"].split("; ")[1]) == (2, "did you mean 'head'?")
    assert "'fc'" in cli("check", "lenet", "--set", "train.freeze=['fc']", code=1).stdout


@pytest.mark.parametrize(
    ("expression", "value"),
    [
        ("[2 * n for n in range(5) if n % 2]", (2, 6)),
        ("[[a, b] for a, m in zip('xy', [1, 2]) for b in range(m)]", (("x", 0), ("y", 0), ("y", 1))),
        ("[50% for n in [1]] + [1 if n else 2 for n in [0, 1]]", (0.5, 2, 1)),
        ("{name: len(name)\n    for name in ['a', 'bc']\n}", {"a": 1, "bc": 2}),
    ],
)
def test_comprehensions(spec, expression, value):
    assert elaborate(spec(f"let v = {expression}\nnetwork N(input = 4, a = v) {{}}")).arguments["a"] == value


def test_a_comprehension_gives_a_merge_a_branch_for_each_item(net):
    steps = 'concat [tanh, "r{r}": conv(channels // r, 3, padding = r, dilation = r) -> relu for r in [1, 2], identity]'
    model, x = archdsl.load(net(steps)), torch.randn(2, 4, 8, 8)
    assert (model.r2.dilation, model.r2.out_channels) == ((2, 2), 2)
    torch.testing.assert_close(model(x), torch.cat([x.tanh(), model.r1(x).relu(), model.r2(x).relu(), x], 1))


BACKBONE = "network Body(input = 1x1x1) { a: conv(4, 1) -> f: { tanh -> conv(4, 1) -> sigmoid } -> fc: linear(3) }"


@pytest.mark.parametrize(
    ("steps", "names", "expected"),
    [
        ("e: Body until a", ["e.a"], lambda e, x: e.a(x)),
        ("e: Body until f.1 -> add [identity, @e.a]", ["e.a", "e.f.1"], lambda e, x: e.f(e.a(x)) + e.a(x)),
        ("e: Body until f -> @e.a", ["e.a", "e.f.1"], lambda e, x: e.a(x)),
        ("e: Body until f.1 -> @'e.f.{1 - 1}'", ["e.a", "e.f.1"], lambda e, x: e.a(x).tanh()),
        (
            "e: Body until f.0 -> reuse e -> add [identity, @e.a]",
            ["e.a"],
            lambda e, x: e.a(e.a(x).tanh()).tanh() + e.a(x),
        ),
    ],
)
def test_a_network_up_to_a_step_and_the_steps_inside_it(net, steps, names, expected):
    path = net(steps, before=BACKBONE)
    model, x = archdsl.load(path), torch.randn(2, 4, 8, 8)
    assert weight_names(path) == names
    torch.testing.assert_close(model(x), expected(model.e, x))


def test_normal_identity_and_constant_starts(net):
    torch.manual_seed(0)
    steps = """
        same: { init 'identity'
            conv(64, 3, padding = 1, groups = 2) -> flatten -> linear(256) }
        init truncated_normal(0.1)
        cut: linear(256) -> whole: linear(256, init = normal(0.1)) -> zero: linear(256, init = 0)
        bn: batchnorm(init = 0) -> rms: rmsnorm(init = 0.5) -> ln: layernorm(init = 'normal')
        p: param([9999], init = 'truncated_normal')
    """
    model, x = archdsl.load(net(steps, "64x2x2")), torch.randn(2, 64, 2, 2)
    torch.testing.assert_close(model.same(x), x.flatten(1))
    # Cut off at two deviations, a normal distribution keeps 0.8796 of its spread.
    for tensor, std, most in [(model.cut.weight, 0.1, 0.2), (model.p, 0.02, 0.04)]:
        assert [tensor.std().item(), tensor.abs().max().item()] == pytest.approx([0.8796 * std, most], rel=0.02)
    assert model.whole.weight.std().item() == pytest.approx(0.1, rel=0.02) and model.whole.weight.max() > 0.3
    assert not any(tensor.any() for tensor in (model.zero.weight, model.zero.bias, model.bn.weight, model.cut.bias))
    assert set(model.rms.weight.tolist()) == {0.5}
    assert [model.ln.weight.mean().item(), model.ln.weight.std().item()] == pytest.approx([1, 0.02], rel=0.15)
