"""Memory, advice, differences, and the formats of a report."""

import csv
import io
import json
import shutil
import subprocess
from pathlib import Path

import pytest
import torch

import archdsl
from archdsl.emit.report import FORMATS, HEADINGS, View
from archdsl.experiments.bench import peak_bytes

HOSTILE = '=</script><img src=x onerror=alert(1)>|*a*\\ $&_%#~^["'


@pytest.fixture
def hostile(net):
    quoted = HOSTILE.replace("\\", "\\\\")
    return net(f"'{quoted}': conv(4, 3) -> g: {{ relu -> maxpool(2) }}")


@pytest.mark.parametrize(
    ("name", "batch", "parameters"),
    [("vgg16", 32, {"input": (3, 32, 32), "classes": 10}), ("expnet", 8, {}), ("resnet18", 8, {})],
)
def test_training_memory_is_within_15_percent(name, batch, parameters):
    report, model = archdsl.analyze(name, **parameters), archdsl.load(name, **parameters)
    weights = sum(tensor.nbytes for tensor in model.state_dict().values())
    measured = weights + peak_bytes(
        lambda: model(torch.randn(batch, *report.input)).sum().backward(), torch.device("cpu")
    )
    assert report.memory(batch).training == pytest.approx(measured, rel=0.15)


@pytest.mark.parametrize(
    ("steps", "code", "words"),
    [
        ("conv(10, 7)", "large-kernel", "save 2,200 of its 4,900"),
        ("repeat 6 { conv(10, 3, padding = 1) -> relu }", "whole-image", "input of 10 already"),
        ("conv(10, 1, stride = 2)", "skipped-pixels", "75%"),
        ("conv(10, 1) -> batchnorm", "bias-before-norm", "bias = false"),
        ("flatten -> linear(8) -> linear(2)", "stacked-linear", "one linear map"),
        ("conv(4, 1) -> @in -> relu", "unused", "never used"),
    ],
)
def test_advice_fails_nothing_and_a_comment_silences_it(cli, net, steps, code, words):
    def check(text, before=""):
        return json.loads(cli("check", net(text, "10x11x11", before), "--json").stdout)

    [found] = check(steps)
    assert (found["code"], found["severity"]) == (code, "advice")
    assert words in found["message"]
    assert check(f"{steps}  # allow: other") == [found]
    assert check(f"{steps}  # allow: other, {code}") == check(f"# allow: {code}\n{steps}") == []
    assert check(steps, f"# allow everywhere: {code}") == []


def test_a_separable_convolution_gets_no_advice(cli, net):
    assert cli("check", net("conv(4, 5, groups = 4) -> conv(8, 1)"), "--json").stdout == "[]\n"


def test_diff(cli):
    result = json.loads(cli("diff", "vgg11", "vgg13", "--set-b", "classes=10", "--json").stdout)
    assert [(change["change"], change["op"]) for change in result["changes"]].count(("+", "conv")) == 2
    assert result["receptive_field"] == ["150x150", "156x156"]
    with torch.device("meta"):
        first, second = archdsl.load("vgg11").state_dict(), archdsl.load("vgg13", classes=10).state_dict()
    fitting = [
        key for key in second if key.endswith("weight") and key in first and first[key].shape == second[key].shape
    ]
    assert [f"{name}.weight" for name in result["loaded"]] == fitting
    deeper = json.loads(cli("diff", "resnet20", "resnet56", "--json").stdout)["changes"]
    assert {change["change"] for change in deeper} == {"+"}
    assert "The layers are the same" in cli("diff", "vgg", "vgg16").stdout


@pytest.mark.parametrize(
    ("steps", "old", "new", "changed"),
    [
        ("tokens -> attend(num_heads = %s) [identity, tanh, relu]", "2", "4", "attend"),
        ("tokens -> einsum(%s) [identity, tanh]", "'nc,mc->nm'", "'nc,mc->mn'", "einsum"),
        ("a: relu -> b: tanh -> c: abs -> @%s -> sigmoid", "a", "b", "sigmoid"),
        ("a: relu -> b: tanh -> c: abs -> add [@%s, @c]", "a", "b", "add"),
        ("a: relu -> b: tanh -> @%s", "a", "b", "output"),
        ("output(weight = %s) side: relu", "1", "0.3", "output"),
    ],
)
def test_diff_sees_the_settings_of_merges_and_what_each_step_reads(cli, spec, steps, old, new, changed):
    paths = [spec(f"network N(input = 4x8x8) {{ {steps % x} }}", f"{i}.arch") for i, x in enumerate([old, new])]
    changes = json.loads(cli("diff", *paths, "--json").stdout)["changes"]
    assert [(change["change"], change["op"]) for change in changes] == [("-", changed), ("+", changed)]


@pytest.mark.parametrize(
    "pair",
    [
        (("8x4x4", "conv_transpose(4, 2, groups = 2, bias = false)"), ("4x4x4", "conv_transpose(4, 2, bias = false)")),
        (("8x4x4", "conv_transpose(4, 2, groups = 2, bias = false)"), ("8x4x4", "conv_transpose(2, 2, bias = false)")),
        (("2x3x4", "layernorm(axis = [1, 2])"), ("2x4x3", "layernorm(axis = [1, 2])")),
        (("2x3x4", "layernorm"), ("2x3x8", "layernorm(bias = false)")),
        (("4x4", "unused([2, 3])"), ("4x4", "unused([3, 2])")),
    ],
)
def test_diff_says_that_weights_load_just_when_they_do(cli, spec, pair):
    paths = [spec(f"network N(input = {x}) {{ a: {step} }}", f"{i}.arch") for i, (x, step) in enumerate(pair)]
    first, second = ({key: w.shape for key, w in archdsl.load(path).state_dict().items()} for path in paths)
    assert bool(json.loads(cli("diff", *paths, "--json").stdout)["loaded"]) == (first == second)


def test_labels_stay_text_in_every_table(cli, hostile):
    def table(form):
        return cli("analyze", hostile, "--format", form).stdout

    assert json.loads(table("json"))["layers"][0]["path"] == HOSTILE
    assert HOSTILE in table("table")
    row = next(csv.DictReader(io.StringIO(table("csv"))))
    assert (row["path"], row["parameters"]) == (f"'{HOSTILE}", "148")
    from markdown_it import MarkdownIt

    cells = [
        token for token in MarkdownIt("commonmark").enable("table").parse(table("markdown")) if token.type == "inline"
    ]
    assert [(child.type, child.content) for child in cells[9].children] == [("text", HOSTILE)]
    assert r"\textbar{}{*}a{*}\textbackslash{} \$\&\_\%\#\textasciitilde{}\textasciicircum{}{[}" in table("latex")
    notebook = archdsl.analyze(hostile)._repr_html_()
    assert notebook.count("<img") == 1 and "&lt;/script&gt;" in notebook


@pytest.mark.parametrize("width", [40, 60, 80, 100, 200])
def test_a_table_fits_the_terminal_and_says_what_it_left_out(width):
    report = archdsl.analyze("vit", depth=1)
    text = FORMATS["table"](report, View(width=width))
    lines = text.splitlines()
    assert max(map(len, lines)) <= width
    assert ("--columns" in text) == (width < 200)
    for row, line in zip(report.layers, lines[4:], strict=False):
        assert row.path.endswith(line.split()[0].removeprefix("..."))
        assert not row.parameters or f"{row.parameters:,}" in line.split()
    assert "MACs  Kept to train" in FORMATS["table"](report, View(columns=["path", "macs", "kept_bytes"], width=20))


def test_only_a_terminal_narrows_the_table(cli, monkeypatch):
    monkeypatch.setenv("COLUMNS", "60")
    assert "Buffers" in cli("analyze", "lenet").stdout
    monkeypatch.setattr("click.testing._NamedTextIOWrapper.isatty", lambda stream: True)
    assert max(map(len, cli("analyze", "lenet").stdout.splitlines())) <= 60
    assert "Buffers" in cli("analyze", "lenet", "--columns", "all").stdout


def test_columns_are_chosen_in_every_format(cli, net):
    def lines(form):
        return cli("analyze", net("c: conv(2, 1)"), "--columns", "macs, path", "--format", form).stdout.splitlines()

    assert [line.split() for line in lines("table")[2:5:2]] == [["MACs", "Layer"], ["512", "c"]]
    assert lines("csv") == ["macs,path", "512,c"]
    assert json.loads(lines("json")[0])["layers"] == [{"macs": 512, "path": "c"}]
    assert lines("markdown")[:3] == ["| MACs | Layer |", "| ---: | --- |", "| 512 | c |"]
    assert " ".join(lines("latex")[1:]) == (
        r"\begin{tabular}{rl} \toprule MACs & Layer \\ \midrule 512 & c \\ \midrule 512 & Total \\ \bottomrule \end{tabular}"
    )


def test_latex_compiles(cli, hostile):
    if not shutil.which("pdflatex") or subprocess.run(["kpsewhich", "booktabs.sty"], capture_output=True).returncode:
        pytest.skip("needs pdflatex and booktabs")
    tables = [cli("analyze", spec, "--depth", 1, "--format", "latex").stdout for spec in ("lenet", hostile)]
    lines = [r"\documentclass{article}", r"\usepackage{booktabs}", r"\begin{document}", *tables, r"\end{document}"]
    Path("paper.tex").write_text("\n".join(lines), encoding="utf-8")
    result = subprocess.run(["pdflatex", "-halt-on-error", "paper"], capture_output=True, stdin=subprocess.DEVNULL)
    assert result.returncode == 0 and Path("paper.pdf").is_file(), result.stdout[-1000:]


def test_the_manual_defines_every_column():
    manual = (Path(__file__).parent.parent / "docs" / "commands.md").read_text(encoding="utf-8")
    assert [name for name, heading in HEADINGS.items() if f"| {heading} | `{name}` |" not in manual] == []
