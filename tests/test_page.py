"""The interactive diagram, in a real browser."""

import json
import re
from pathlib import Path

import pytest
from pictures import BUNDLED, FORK, bundled, wired
from selenium.webdriver import Keys

from archdsl.elaborate import elaborate
from archdsl.emit.diagrams import diagram

HOSTILE = '</script><img src=x onerror=alert(1)>&#"PAGE_SCRIPT'
# The rows that aren't unfolded blocks, and for each line the two of them that it starts and ends beside.
DRAWN = """
const rows = [...document.querySelectorAll('.row:not([aria-expanded="true"])')];
const top = document.querySelector("#edges").getBoundingClientRect().top;
const boxes = rows.map((row) => row.getBoundingClientRect());
const rowAt = (point) => boxes.findIndex((box) => box.top < top + point.y && top + point.y < box.bottom);
const lines = [...document.querySelectorAll("#edges path")].map((path) =>
  [rowAt(path.getPointAtLength(0)), rowAt(path.getPointAtLength(path.getTotalLength())), path.classList.contains("size")]);
return [rows.map((row) => [row.classList[1], row.querySelector(".path").textContent]), lines];
"""
IS_IN_VIEW = """
const row = document.activeElement, box = row.getBoundingClientRect();
return [box.top + 3, box.bottom - 3].every((y) => row.contains(document.elementFromPoint(box.left + 20, y)));
"""
OFF_SCREEN = """
return [...document.querySelectorAll(".row, .row > *, header button, #edges *")].filter((each) => {
  const box = each.getBoundingClientRect();
  return box.left < 0 || box.right > innerWidth || (each.matches(".title, .path") && box.width < 50);
}).length;
"""


def load(browser, network, **options):
    path = Path(f"{network.name}-{len(list(Path().glob('*.html')))}.html").resolve()
    path.write_bytes(diagram(network, "html", **options))
    browser.get(path.as_uri())


def resize(browser, width, height):
    metrics = {"width": width, "height": height, "deviceScaleFactor": 1, "mobile": False}
    browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", metrics)


def assert_has_every_edge(network, rows, lines):
    layers, outputs = wired(network, lambda layer: layer.op == "identity" and not layer.labelled)
    assert [path for kind, path in rows if kind == "layer"] == [layer.name for layer, _, _ in layers]
    makers = [index for index, (kind, _) in enumerate(rows) if kind in ("input", "layer")]
    row_of = dict(zip([*network.inputs.values(), *(layer.output for layer, _, _ in layers)], makers, strict=True))
    expected = {
        (row_of[x], row_of[layer.output], x in sizes) for layer, values, sizes in layers for x in values + sizes
    }
    for key, tensor in zip(network.outputs, outputs, strict=True):
        expected.add((row_of[tensor], rows.index(["output", key]), False))
    assert set(map(tuple, lines)) == expected


@pytest.mark.parametrize("name", BUNDLED)
def test_the_page_holds_every_edge_and_no_other(name):
    rows = json.loads(re.search('application/json">(.*)</script>', diagram(bundled(name), "html").decode())[1])["rows"]
    lines = [(source, index, only_size) for index, row in enumerate(rows) for source, only_size in row["reads"]]
    assert_has_every_edge(bundled(name), [[row["kind"], row["path"]] for row in rows], lines)


def find_ones_way(browser):
    def find(selector):
        return browser.find_element("css selector", selector)

    def press(*keys):
        browser.switch_to.active_element.send_keys(*keys)
        assert browser.execute_script(IS_IN_VIEW)
        return browser.switch_to.active_element.get_dom_attribute("data-path")

    def bar(path):
        return browser.execute_script(
            "return arguments[0].getBoundingClientRect().width", find(f'[data-path="{path}"] i.macs')
        )

    load(browser, bundled("resnet50"))
    assert find(".most-macs .link").text == "conv1 118M, 2.9%"
    find("body").send_keys("/")
    assert press("layer3.4", Keys.ENTER) == "layer3.4"
    assert press(Keys.RIGHT, Keys.RIGHT, Keys.DOWN * 3) == "layer3.4.conv2"
    assert bar("layer3.4.conv2") / bar("conv1") == pytest.approx(115_605_504 / 118_013_952, abs=0.02)
    assert press(Keys.DOWN) == "layer3.4.bn2"
    assert all(text in find("aside").text for text in ("200.7 kB", "235×235", "resnet.arch, line", "bn2: batchnorm"))
    assert find("#field").get_dom_attribute("width") == "235"
    before = browser.execute_script(DRAWN)
    browser.refresh()
    assert browser.execute_script(DRAWN) == before and find("#search").get_property("value") == "layer3.4"
    assert [press(Keys.UP), press(Keys.LEFT), press(Keys.LEFT, Keys.LEFT)] == ["layer3.4.conv2", "layer3.4", "layer3"]
    assert not browser.find_elements("css selector", '[data-path="layer3.4.conv2"]')
    assert press(Keys.END) == "output"

    load(browser, bundled("resnet_unet"))
    rows, lines = browser.execute_script(DRAWN)
    assert sum(rows[start][1] == "encoder" and not only_size for start, _, only_size in lines) == 5
    find("#search").send_keys("act1")
    find("#found .link").click()
    join = press("]")
    assert "concat" in find(".row:focus").text and browser.find_elements("css selector", "#edges .in")
    assert press("[") == "encoder.act1"
    browser.find_elements("css selector", "aside .out .link")[-1].click()
    assert find("aside h2").text == join
    browser.find_elements("css selector", "aside .in .link")[-1].click()
    assert find("aside h2").text == "encoder.act1" and browser.execute_script(IS_IN_VIEW)

    load(browser, bundled("expnet"), block="FeaPro2")
    find("#unfold").click()
    assert len(browser.execute_script(DRAWN)[0]) > 20 and browser.execute_script(OFF_SCREEN) == 0


def test_the_page_in_a_browser(browser, net):
    for network in [elaborate(net(FORK)).network, *map(bundled, ["unet", "vae", "siamese"])]:
        load(browser, network, depth=9)
        assert_has_every_edge(network, *browser.execute_script(DRAWN))
    for width in (400, 700, 1280):
        resize(browser, width, 500)
        find_ones_way(browser)
    load(browser, elaborate(net(f"'{HOSTILE}': relu")).network)
    browser.find_element("css selector", ".layer").click()
    browser.refresh()
    assert browser.find_element("css selector", "aside h2").text == HOSTILE
    assert (
        browser.execute_script("return document.images.length + performance.getEntriesByType('resource').length") == 0
    )
    assert not [entry for entry in browser.get_log("browser") if entry["level"] == "SEVERE"]
