"""`report`, in a real browser."""

from pathlib import Path

import pytest
import torch
from photos import make_folder, make_scenes, make_table

import archdsl
from archdsl.elaborate import elaborate
from archdsl.probes.gradcam import GradCam, last_maps

HOSTILE = "<img src=x onerror=alert(1)> &amp; $title 'a'"


def test_the_page_of_each_task(fit, cli, browser):
    def find(selector):
        return browser.find_elements("css selector", selector)

    folder, scenes = make_folder(Path("classes"), 4), make_scenes(Path("scenes"), 6)
    (folder / "red").rename(folder / HOSTILE)
    (scenes / "classes.txt").write_text(f"{HOSTILE}\nb\nc")
    for part in ("images", "masks"):
        for path in list((scenes / part).iterdir()):
            path.rename(path.with_stem(path.stem + HOSTILE))
    cases = [(folder, "Confusion matrix", 2), (scenes, "Confusion matrix", 4)]
    for task, plot in (("multilabel", "Curves"), ("regression", "Predicted against true")):
        path = make_table(Path(task), task, 12)
        (path.parent / "images").rename(path.parent / HOSTILE)
        path.write_text(path.read_text().replace("images", HOSTILE).replace("red", HOSTILE))
        cases.append((path, plot, 2))
    for data, plot, pictures in cases:
        ending = "conv(classes, 1)" if data is scenes else "global_avgpool -> linear(classes)"
        run = fit(data, f"conv(4, 1) -> relu -> {ending}")
        cli("report", run.folder, "--split", "train")
        browser.get((run.folder / "report.html").absolute().as_uri())
        assert plot in [heading.text for heading in find("h2")]
        assert HOSTILE in [cell.text for cell in find("#classes td")]
        assert any(HOSTILE in name.text for name in find("h3"))
        losses = [float(line.text.split()[1]) for line in find("article .muted")]
        assert losses == sorted(losses, reverse=True) and len(find("article img")) == pictures * len(losses)
        is_shown = "return [...document.images].every(image => image.src.startsWith('data:') && image.naturalWidth)"
        assert browser.execute_script(is_shown)


def test_grad_cam_equals_class_activation_maps(net):
    """Before a global average and a linear layer, the two are the same."""
    gate = "mul [identity, global_avgpool -> reshape([5, 1, 1]) -> sigmoid]"
    path = net(f"body: {{ conv(5, 3, padding = 1) -> {gate} }}\nglobal_avgpool -> fc: linear(3)")
    torch.manual_seed(0)
    network, model, x = elaborate(path).network, archdsl.load(path), torch.randn(1, 4, 8, 8)
    expected = torch.einsum("c,chw->hw", model.fc.weight[1], model.body(x)[0]).relu()
    found = GradCam(model, network, last_maps(network))(x, lambda outputs: outputs["output"][0, 1])
    assert found.numpy() == pytest.approx((expected / expected.max()).detach().numpy(), abs=1e-5)
