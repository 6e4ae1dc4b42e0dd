import ast
import copy
import inspect
import pickle
import re
import subprocess
import sys

import plain_networks
import pytest
import torch
import torch.nn.functional as F
from comparing import gap, shake, step_results
from random_specs import block_spec, random_spec

import archdsl
from archdsl.elaborate import bundled_specs, elaborate
from archdsl.emit.pytorch import helpers_for, pytorch_source
from archdsl.emit.pytorch.printing import layer_code, submodule
from archdsl.ir import layers_of, walk
from archdsl.ops import op_of
from archdsl.ops.code import HELPERS, REQUIRED, Call
from archdsl.runtime import run_source


def assert_same_function(ours, theirs, x):
    """Both declare their modules in the order in which they run."""
    shake(theirs.double())
    ours.double().load_state_dict(dict(zip(ours.state_dict(), theirs.state_dict().values(), strict=True)))
    results = []
    for model in (ours, theirs):
        torch.manual_seed(0)
        results.append(step_results(model, x.double()))
    for found, expected in zip(*results, strict=True):
        assert gap(found, expected) < 1e-9


@pytest.mark.parametrize("kind", [1, 2])
@pytest.mark.parametrize(
    ("growth", "depth", "units"), [(24, 1, (6, 10, 8, 6)), (7, 0.5, (3, 5, 4, 3)), (4, 1.5, (9, 15, 12, 9))]
)
def test_expnet_equals_the_hand_written_one(kind, growth, depth, units):
    ours = archdsl.load("expnet", unit=f"FeaPro{kind}", growth=growth, depth=depth)
    assert_same_function(ours, plain_networks.expnet(growth, units, kind=kind), torch.randn(2, 3, 32, 32))


@pytest.mark.parametrize(
    ("name", "convs"),
    [("vgg11", (1, 1, 2, 2, 2)), ("vgg13", (2,) * 5), ("vgg16", (2, 2, 3, 3, 3)), ("vgg19", (2, 2, 4, 4, 4))],
)
@pytest.mark.parametrize("norm", [False, True])
def test_each_vgg_equals_the_hand_written_one_with_its_keys(name, convs, norm):
    config = [
        entry for width, count in zip((64, 128, 256, 512, 512), convs, strict=True) for entry in [*[width] * count, "M"]
    ]
    ours, theirs = (
        archdsl.load(name, input=(3, 32, 32), classes=10, norm=norm),
        plain_networks.VGG(config, 32, 10, norm=norm),
    )
    assert list(ours.state_dict()) == list(theirs.state_dict())
    assert_same_function(ours, theirs, torch.randn(2, 3, 32, 32))


def test_expnet_compiles_to_a_short_file_that_stands_alone(cli):
    source = cli("compile", "expnet").stdout
    assert len(source.splitlines()) < 250
    imports = [node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Import | ast.ImportFrom)]
    assert {getattr(node, "module", node.names[0].name).split(".")[0] for node in imports} == {"torch"}
    assert [source.count(f"class {name}") for name in ("FeaPro2", "NT", "Project")] == [1, 1, 1]
    names = {}
    exec(source, names)
    assert names["ExpNet"]()(torch.randn(2, 3, 32, 32)).shape == (2, 10)


def test_generated_code_passes_ruff(tmp_path, spec):
    paths = [
        *(path for name, path in bundled_specs().items() if name != "blocks"),
        *(spec(random_spec(seed), f"random{seed}.arch") for seed in range(40)),
    ]
    for path in paths:
        (tmp_path / f"{path.stem}.py").write_text(pytorch_source(elaborate(path).network))
    for command in (["check"], ["format", "--diff", "expnet.py", "vgg16.py"]):
        result = subprocess.run(
            [sys.executable, "-m", "ruff", *command, "--isolated"], capture_output=True, text=True, check=False
        )
        assert result.returncode == 0, result.stdout


def assert_follows_the_ir(path):
    """Against each layer on its own, built from its op and given the module's weights."""
    network, model = elaborate(path).network, shake(archdsl.load(path)).double().eval()
    values, used = {0: torch.randn(2, *network.input_shape.dims, dtype=torch.float64)}, set()
    names = {"v": values, "model": model}
    exec(helpers_for(", ".join([*HELPERS, "torch", "F", "Tensor", "math"])), names)

    def built(part):
        if isinstance(part, Call):
            given = [inner for inner in part.parts if getattr(inner, "default", REQUIRED) is REQUIRED]
            keywords = {inner.name: inner.value for inner in part.parts if inner not in given}
            return eval(part.head, names)(*map(built, given), **keywords)
        return part.value

    with torch.no_grad():
        for layer in layers_of(network.body):
            op, inputs = op_of(layer, network), [f"v[{tensor}]" for tensor in layer.inputs]
            if op.is_module and not op.expression(*inputs):
                names["alone"] = built(op.module()).double().eval()
                names["alone"].load_state_dict(model.get_submodule(layer.name).state_dict())
                used.update(f"{layer.name}.{key}" for key in names["alone"].state_dict())
                values[layer.output] = eval(op.use("alone", inputs[0]), names)
            else:
                used.update([] if op.is_module else [layer.name])
                values[layer.output] = eval(
                    layer_code(op, layer.path, inputs, lambda at: submodule(at, "model")), names
                )
            assert values[layer.output].shape[1:] == network.shapes[layer.output].dims
        assert used == set(model.state_dict())
        torch.testing.assert_close(model(values[0]), values[network.body.output])


@pytest.mark.parametrize("seed", range(60))
@pytest.mark.parametrize("write", [random_spec, block_spec])
def test_the_module_follows_the_ir_layer_by_layer(spec, write, seed):
    assert_follows_the_ir(spec(write(seed)))


@pytest.mark.parametrize("name", [name for name in bundled_specs() if name != "blocks"])
def test_a_bundled_spec_has_a_class_for_each_block_and_takes_its_classes(name):
    program = elaborate(name)
    source = pytorch_source(program.network)
    assert "get_submodule" not in source
    for block in {getattr(step, "block", None) for step in walk(program.network.body)} - {None}:
        assert not re.search(rf"class {block}_?\d\(", source)
    if "classes" in program.arguments:
        with torch.device("meta"):
            ours, theirs = getattr(run_source(source), program.network.name)(classes=7), archdsl.load(name, classes=7)
        assert repr(ours) == repr(theirs)


def test_a_table_of_units_compiles_to_one_class_and_one_loop(spec):
    path = spec("""
        from 'blocks.arch' import ConvNorm, SqueezeExcite
        block MBConv(expansion, kernel, stride, width) {
            if expansion > 1 { ConvNorm(expansion * channels, 1) }
            ConvNorm(channels, kernel, stride, groups = channels) -> SqueezeExcite(channels // 4)
            ConvNorm(width, 1, act = identity)
            if shape == shape_of(@in) { add [@in, identity] }
        }
        network Net(input = 3x32x32, classes = 16) {
            stem: ConvNorm(16)
            for e, k, s, w, n in [[1, 3, 1, 16, 1], [6, 3, 2, 24, 2], [6, 5, 2, 40, 3]] {
                for i in range(n) { MBConv(e, k, s if i == 0 else 1, w) }
            }
            global_avgpool -> fc: linear(classes)
        }
    """)
    source = pytorch_source(elaborate(path).network)
    calls = [node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Call)]
    (call,) = (call for call in calls if getattr(call.func, "id", "").startswith("MBConv"))
    assert not call.args and {"expansion", "kernel", "stride", "width"} <= {each.arg for each in call.keywords}
    assert "for i in range(1, 7):" in source and "if expansion > 1:" in source
    model = run_source(source).Net(classes=5)
    assert (model.stem[0].out_channels, model.fc.out_features) == (16, 5)
    assert_follows_the_ir(path)


@pytest.mark.parametrize(
    ("parameters", "steps", "takes"),
    [
        ("", "linear(classes + 1)", False),
        ("", "concat [linear(classes), identity] -> linear(classes)", False),
        ("", "linear(2 * classes) -> linear(classes)", False),
        ("", "linear(max(classes, 3)) -> linear(classes)", False),
        ("", "linear(classes) -> scale(-classes)", False),
        ("", "linear(classes) -> if classes > 1 { softmax } else { sigmoid }", False),
        ("", "linear({4: 8}[classes]) -> linear(classes)", False),
        ("", "repeat classes { linear(3) } -> linear(classes)", False),
        ("", "pad([classes], axis = 0) -> linear(classes)", False),
        (", hidden = 2 * classes", "linear(hidden) -> linear(classes)", False),
        ("", "if classes { linear(classes) }\nexpect shape == [classes]", True),
    ],
)
def test_the_top_class_takes_no_classes_that_it_cant_follow(spec, parameters, steps, takes):
    model = archdsl.load(spec(f"network Net(input = 4, classes = 4{parameters}) {{ {steps} }}"))
    assert ("classes" in inspect.signature(type(model)).parameters) == takes


def test_uses_of_a_block_may_differ_in_numbers_with_an_exponent(net):
    block = "block Floor(by) { c: conv(4, 1) -> shift(by) -> scale(1 / by) }"
    assert_follows_the_ir(net("Floor(-1e20) -> Floor(-2e30)", before=block))


def test_a_block_that_calls_itself(net):
    before = "block A(n, inner) { conv(4, 1) -> if n > 0 { A(n - 1, inner) } else { inner } }\nblock B(inner) { inner }"
    assert_follows_the_ir(net("A(2, B(tanh)) -> B(A(1, relu))", before=before))


@pytest.mark.parametrize(
    ("steps", "expected"),
    [
        ("sigmoid -> relu", lambda m, x: x.sigmoid()),
        ("dropout(0) -> relu", lambda m, x: x.relu()),
        ("c: conv(4, 1) -> relu -> add [identity, @c]", lambda m, x: m.c(x).relu() + m.c(x)),
        ("g: { c: conv(4, 1) -> tanh } -> mul [identity, @c, @in]", lambda m, x: m.g.c(x).tanh() * m.g.c(x) * x),
        ("a: tanh -> g: { add [identity, @in] }", lambda m, x: x.tanh() + x),
        ("c: conv(4, 3) -> reuse c", lambda m, x: m.c(m.c(x))),
        ("add [if false { tanh }, {}]", lambda m, x: 2 * x),
        (
            "scale(-1) -> maxpool(2, stride = 1, padding = 'same') -> mean(keep = [1, 2])",
            lambda m, x: F.max_pool2d(F.pad(-x, (0, 1, 0, 1), value=-9), 2, 1).mean(1),
        ),
        (
            "torch: tanh -> nn: tanh -> F: sigmoid -> x: relu -> self: add [@torch, @nn, @F, @x]",
            lambda m, x: x.tanh() + x.tanh().tanh() + 2 * x.tanh().tanh().sigmoid(),
        ),
        ("", lambda m, x: x),
    ],
)
def test_meaning(net, steps, expected):
    model, x = archdsl.load(net(steps)), torch.randn(2, 4, 8, 8, requires_grad=True)
    y = model(x)
    y.sum().backward()
    torch.testing.assert_close(y, expected(model, x))


@pytest.mark.parametrize("label", ["<b>", 'a"b', "a'b\"", "a\\", "}{0}", "__import__('os')"[2:], "é 层", "7"])
def test_any_label_stays_text(net, label):
    quoted = "'" + label.replace("\\", "\\\\").replace("'", "\\'").replace("{", "{{").replace("}", "}}") + "'"
    model = archdsl.load(net(f"{quoted}: {{ c: conv(4, 1) }} -> relu -> add [identity, @{quoted}]"))
    assert list(model.state_dict()) == [f"{label}.c.weight", f"{label}.c.bias"]
    assert model(torch.randn(1, 4, 8, 8)).shape == (1, 4, 8, 8)


def test_blocks_may_share_a_name_with_python_or_a_helper(net):
    before = "\n".join(
        f"block {name} {{ add [identity, conv(4, 1)] }}" for name in ("Add", "nn", "class", "range", "super")
    )
    assert (
        archdsl.load(net("Add -> nn -> class -> range -> super", before=before))(torch.randn(1, 4, 8, 8)).shape[1] == 4
    )


def test_a_loaded_module_is_an_ordinary_one(tmp_path):
    model, x = archdsl.load("expnet", depth=0.2, growth=4).eval(), torch.randn(3, 3, 32, 32)
    assert "self.stage1" in inspect.getsource(model.forward)
    for twin in (
        copy.deepcopy(model),
        torch.compile(model, backend="eager", fullgraph=True),
        torch.export.export(model, (x,)).module(),
    ):
        torch.testing.assert_close(twin(x), model(x))
    (tmp_path / "saved").write_bytes(pickle.dumps((model, x, model(x))))
    check = "import pickle; model, x, y = pickle.load(open('saved', 'rb')); assert model(x).allclose(y, atol=1e-5)"
    subprocess.run([sys.executable, "-c", check], check=True)


def test_a_chain_can_be_sliced():
    features = archdsl.load("vgg11", input=(3, 32, 32)).features
    assert features[:3](torch.randn(1, 3, 32, 32)).shape == (1, 64, 16, 16)
