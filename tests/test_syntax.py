import logging

import pytest
from lark import logger

import archdsl
from archdsl.elaborate import bundled_specs, elaborate
from archdsl.syntax.parser import build_parser


def test_the_grammar_has_no_conflicts(caplog):
    with caplog.at_level(logging.DEBUG, logger.name):
        build_parser(debug=True)
    assert "conflict" not in caplog.text.lower()


@pytest.mark.parametrize(
    ("expression", "value"),
    [
        ("1 + 2 * 3 - 4 / 8", 6.5),
        ("2 ** 3 ** 2", 512),
        ("-2 ** 2", -4),
        ("7 // 2 + 7 % 4 + 7%4", 9),
        ("50%", 0.5),
        ("[12.5%, 100% if true else 1%]", (0.125, 1.0)),
        ("3x32x32 == (3, 32, 32) == [3, 32, 32] == 3×32×32", True),
        ("1e-3 + 1_000 + .5", 1000.501),
        ("1 < 2 <= 2 != 3", True),
        ("'a' in ['a'] and 'b' not in {'a': 1}", True),
        ("not None or False", True),
        ("0 or 'x'", "x"),
        ("[1, 2, 3][::-1][:2] + [0] * 2", (3, 2, 0, 0)),
        ("{'a': {\n'b': 2,\n},\n}.a['b']", 2),
        ("(1,)", (1,)),
        ("zip(range(2), reversed('ab'))", ((0, "b"), (1, "a"))),
        ("enumerate([7], start = 1)", ((1, 7),)),
        ("[len([1]), sum([1, 2]), round(2.6), floor(2.6), ceil(2.1), min(1, 2), max([1, 2])]", (1, 3, 3, 2, 3, 1, 2)),
        (r"""'it\'s' + " \d" """, r"it's \d"),
        ("order + android + iffy + notch", 10),
        ("divisible(20) + divisible(20, d = 3)", 34),
    ],
)
def test_expressions(spec, expression, value):
    text = f"""
        let order = 1
        let android = 2
        let iffy = 3
        let notch = 4
        let divisible(x, d = 8) = x // d * d
        network Net(input = 4, value = {expression}) {{ relu }}
    """
    assert elaborate(spec(text)).arguments["value"] == value


def test_lines_continue_inside_brackets_and_before_arrows_and_else(net):
    steps = """
        conv(
            5,  # a -> b
            1,
        )
        # else
            -> relu
        if false { sigmoid }
        # between
        else if true { tanh }
        else { silu }
    """
    assert [layer.op for layer in archdsl.analyze(net(steps)).layers] == ["conv", "relu", "tanh"]


def test_a_table_may_have_a_markdown_rule(net):
    table = "table t {\n| a | b |\n|---|:-:|\n| 2 | -1 |\n| 3 | 0 |\n}"
    report = archdsl.analyze(net("for row in t { conv(row.a - row.b, 1) }\nfor a, b in t { conv(a, 1) }", before=table))
    assert [layer.output[0] for layer in report.layers] == [3, 3, 2, 3]


@pytest.mark.parametrize(
    "save",
    [
        lambda text: text.encode("utf-8-sig"),
        lambda text: text.replace("\n", "\r\n").encode(),
        lambda text: text.replace("    ", "\t").encode(),
        lambda text: text.rstrip().encode(),
        lambda text: text.replace("\n", "  # 卷积层，池化\n").encode(),  # noqa: RUF001
    ],
)
def test_a_spec_means_the_same_however_it_is_saved(tmp_path, save):
    path = tmp_path / "saved.arch"
    path.write_bytes(save(bundled_specs()["expnet"].read_text()))
    assert archdsl.analyze(path).layers == archdsl.analyze("expnet").layers
