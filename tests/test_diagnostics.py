"""Mistakes that a newcomer makes. The snapshots show each source above its messages."""

import pytest

import archdsl

NET = "network Net(input = 3x32x32, classes = 10) {{\n    {}\n}}\n"
RECIPE = "network Net(input = 3x32x32) {{ relu }}\ntrain Net {{\n    {}\n}}\n"

STEPS = {
    "torch_class": "Conv2d(3, 64, 3)",
    "torch_prefix": "nn.Conv2d(3, 64, 3)",
    "torch_relu": "ReLU()",
    "torch_pool": "MaxPool2d(2)",
    "torch_sequential": "Sequential(relu, tanh)",
    "keras_dense": "flatten -> Dense(10)",
    "in_channels": "conv(in_channels = 3, out_channels = 64, kernel_size = 3)",
    "input_width_first": "conv(3, 64, 3)",
    "input_width_then_keyword": "conv(3, 64, kernel_size = 3)",
    "linear_input_width": "flatten -> linear(3072, 10)",
    "dim": "softmax(dim = 1)",
    "inplace": "relu(inplace = true)",
    "activation_argument": "conv(8, 3, activation = relu)",
    "applied_to_x": "relu(x)",
    "assignment": "x = conv(8, 3)",
    "return": "return relu",
    "misspelt_op": "batchnrom",
    "misspelt_argument": "conv(8, kernel = 3)",
    "misspelt_label": "skip: relu -> tanh -> add [identity, @skp]",
    "misspelt_key": "let widths = {'small': 8, 'large': 64}\n    conv(widths['smal'], 3)",
    "misspelt_scheme": "init 'kaimin'",
    "unquoted_string": "conv(8, 3, padding = same)",
    "missing_argument": "conv(64)",
    "too_many_arguments": "relu(1)",
    "positional_after_keyword": "conv(out_channels = 8, 3)",
    "fractional_width": "conv(channels / 2, 1)",
    "percent_as_number": "dropout(50)",
    "groups": "conv(8, 3, groups = 2)",
    "same_with_stride": "conv(8, 3, stride = 2, padding = 'same')",
    "too_many_pools": "repeat 6 { maxpool(2) }",
    "conv_after_flatten": "flatten -> conv(8, 3)",
    "attention_on_maps": "attention(3)",
    "bad_reshape": "reshape(5, -1)",
    "batch_axis": "mean(axis = [2, 3])",
    "add_of_widths": "add [identity, conv(16, 3, padding = 1)]",
    "concat_of_sizes": "concat [conv(8, 1), conv(8, 3), conv(8, 5, padding = 2)]",
    "merge_in_parentheses": "add(identity, relu)",
    "merge_without_branches": "concat",
    "branches_on_a_layer": "relu [identity, tanh]",
    "label_in_a_loop": "repeat 2 { layer: conv(8, 1) }",
    "reserved_label": "train: relu -> half: tanh",
    "label_with_a_dot": "'a.b': relu",
    "reference_ahead": "add [identity, @later] -> later: relu",
    "param_without_label": "mul [identity, param([3, 1, 1])]",
    "reuse_on_another_width": "first: conv(8, 3) -> reuse first",
    "failed_expect": "maxpool(2)\n    expect size == 8x8",
    "loop_over_a_number": "for i in 3 { relu }",
    "loop_without_enumerate": "for i, width in [8, 16] { conv(width, 3) }",
    "index_past_the_end": "let widths = [8, 16]\n    for i in range(3) { conv(widths[i], 1) }",
    "division_by_zero": "conv(8 // (classes - 10), 1)",
    "python_colon": "for i in range(3):\n        relu",
    "python_elif": "if classes > 1 { relu }\n    elif classes > 0 { tanh }",
    "single_equals": "if classes = 10 { relu }",
    "generator": "conv(sum(8 * i for i in range(3)), 1)",
    "empty_comprehension": "concat [conv(8, k) for k in []]",
    "error_in_a_comprehension": "concat [conv(8, k) for k in [1, 0]]",
    "transpose": "transpose(1, 2)",
    "steps_in_a_let": "let body = { conv(8, 3) -> relu }",
    "lines_in_a_let": "let body = {\n        conv(8, 3)\n        relu\n    }",
    "chain_in_a_let": "let body = conv(8, 3) -> relu",
    "unquoted_identity": "conv(8, 3, init = identity)",
    "scale_of_a_plain_norm": "batchnorm(affine = false, init = 0)",
    "misspelt_inner_label": "encoder: { layer1: relu -> layer2: tanh } -> @encoder.layer3",
    "loop_as_the_only_branch": "concat [for r in [6, 12] { conv(8, 3, padding = r, dilation = r) }]",
    "labelled_repeat_as_the_only_branch": "stack [heads: repeat 3 { conv(8, 1) }]",
    "counter_in_a_loop": "let i = 0\n    repeat 3 {\n        droppath(0.1 * i)\n        let i = i + 1\n    }",
    "let_in_an_if": "let width = 8\n    if classes > 5 { let width = 16 }\n    conv(width, 3)",
    "commas_between_steps": "conv(8, 3), relu",
    "semicolon": "conv(8, 3); relu",
    "missing_arrow": "conv(8, 3) relu",
    "trailing_arrow": "conv(8, 3) ->\n    relu",
    "missing_comma": "conv(8 3)",
    "missing_parentheses": "conv 8",
    "unclosed_parenthesis": "conv(8, 3\n    relu",
    "unclosed_string": "init 'kaiming",
    "slash_comment": "// the stem",
    "curly_quotes": "init ‘kaiming’",  # noqa: RUF001
    "full_width_comma": "conv(8，3)",  # noqa: RUF001
    "no_break_space": "conv(8,\u00a03)",
    "two_syntax_errors": "conv(8 3)\n    relu\n    maxpool 2",
    "two_independent_errors": "conv(0, 3)\n    linear(channels)\n    rleu",
}
SETTINGS = {
    "unknown_setting": "epoch = 10",
    "adam": "optimizer = adam(lr = 1e-3)",
    "quoted_optimizer": "optimizer = 'sgd'",
    "misspelt_augmentation": "augment = [filp]",
    "nesterov_alone": "optimizer = sgd(lr = 0.1, nesterov = true)",
    "yaml_setting": "epochs: 10",
    "fractional_epochs": "epochs = 2.5",
    "unknown_frozen_label": "freeze = ['stem']",
    "ema": "ema = 0.999",
    "unknown_optimizer": "optimizer = rmsprop(lr = 0.1)",
    "rate_outside_optimizer": "lr = 0.1",
}
FILES = {
    "empty_file": "",
    "steps_outside": "conv(8, 3) -> relu\n",
    "misspelt_keyword": "netwrok Net(input = 3x8x8) { relu }\n",
    "python_class": "class Net(nn.Module):\n",
    "value_without_let": "width = 8\n",
    "no_input": "network Net { relu }\n",
    "channels_last_input": "network Net(input = 32x32x3) { conv(8, 5) }\n",
    "spaced_size": "network Net(input = 3 x 32 x 32) { relu }\n",
    "unclosed_brace": "network Net(input = 3x8x8) {\n    repeat 2 {\n        relu\n}\n",
    "misspelt_file": "from 'resnt.arch' import ResNet\nnetwork Net = ResNet\n",
    "misspelt_import": "from 'resnet.arch' import Botleneck\nnetwork Net(input = 3x8x8) { Botleneck(8, 1) }\n",
    "unquoted_import": "from vgg import VGG\n",
    "import_cycle": "from 'net.arch' import A\nnetwork Net(input = 4) { relu }\n",
    "short_row": "table t {\n    | a | b |\n    | 1 |\n}\nnetwork Net(input = 4) { for row in t { relu } }\n",
    "declared_twice": "block A { relu }\nblock A { tanh }\nnetwork Net(input = 4) { A }\n",
    "parameter_hides_op": "network Net(input = 4, dropout = 0.1) { dropout(dropout) }\n",
    "until_an_unknown_label": "from 'resnet.arch' import ResNet\nnetwork Net(input = 3x8x8) { ResNet until stage4 }\n",
    "until_a_branch": "block A { add [identity, c: relu] }\nnetwork Net(input = 4) { A until c }\n",
    "endless_block": "block A { relu -> A }\nnetwork Net(input = 4) { A }\n",
    "deep_in_blocks": (
        "block Unit(width) { add [identity, conv(width, 1)] }\nblock Stage(widths) { for w in widths { Unit(w) } }\n"
        "network Net(input = 8x4x4) { Stage([8, 8, 16]) }\n"
    ),
}
MISTAKES = (
    {name: NET.format(text) for name, text in STEPS.items()}
    | {name: RECIPE.format(text) for name, text in SETTINGS.items()}
    | FILES
)


@pytest.mark.parametrize("name", MISTAKES)
def test_mistake(cli, spec, snapshot, name):
    spec(MISTAKES[name])
    assert f"{MISTAKES[name]}\n{cli('check', 'net.arch', code=1).stdout.strip()}" == snapshot


@pytest.mark.parametrize("encoding", ["gbk", "utf-16", "utf-16-le", "cp1252"])
def test_another_encoding_is_named_as_the_cause(cli, tmp_path, encoding):
    (tmp_path / "net.arch").write_bytes((NET.format("relu") + "# é\n" * (encoding != "utf-16-le")).encode(encoding))
    assert "UTF-8" in cli("check", "net.arch", code=1).stdout


def test_the_smallest_input_is_the_smallest():
    with pytest.raises(archdsl.ArchError, match="smallest input that works is 3x63x63"):
        archdsl.analyze("alexnet", input=(3, 62, 20))
    assert archdsl.analyze("alexnet", input=(3, 63, 63)).output == (1000,)


def test_a_model_too_large_for_memory_is_refused_but_analysed(cli, spec):
    path = spec(
        "network Net(input = 3x32x32, classes = 2) { flatten -> linear(10 ** 6) -> linear(10 ** 6) -> linear(classes) }"
    )
    assert archdsl.analyze(path).parameters > 10**12
    with pytest.raises(archdsl.ArchError, match="this machine has"):
        archdsl.load(path)
    assert "to train" in cli("train", path, "--data", "shapes", "--device", "cpu", code=1).stderr
