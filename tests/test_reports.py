"""Memory, advice, differences, and the formats of a report."""

import csv
import io
import json

import pytest
import torch

import archdsl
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
    assert "The layers are the same" in cli("diff", "vgg", "vgg16").stdout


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


def test_the_page_in_a_browser(cli, browser, hostile, tmp_path):
    def find(selector):
        return browser.find_elements("css selector", selector)

    cli("graph", "vgg16", "-o", "vgg.html")
    browser.get((tmp_path / "vgg.html").as_uri())
    assert not find('[data-path="features.2"]')
    widths = [
        find(f'[data-path="{path}"] i.{key}')[0].size["width"]
        for key in ("parameters", "macs")
        for path in ("features", "classifier")
    ]
    assert widths[0] < widths[1] and widths[2] > widths[3]
    find('[data-path="features"]')[0].click()
    browser.implicitly_wait(5)
    layer = find('[data-path="features.2"]')[0]
    layer.click()
    assert all(
        text in find("aside")[0].text for text in ("36,928", "5×5", "conv(entry, 3, padding = 1)", "vgg.arch, line")
    )
    assert find("#field")[0].get_dom_attribute("width") == "5"
    find('[data-path="features"]')[0].click()
    assert not layer.is_displayed()

    cli("graph", hostile, "-o", "hostile.html")
    browser.get((tmp_path / "hostile.html").as_uri())
    find(".layer")[0].click()
    assert find("aside h2")[0].text == HOSTILE
    assert (
        browser.execute_script("return document.images.length + performance.getEntriesByType('resource').length") == 0
    )
    assert not [entry for entry in browser.get_log("browser") if entry["level"] == "SEVERE"]
