"""`compare` and `plot`, on copies of one real run whose results are then known."""

import csv
import io
import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from photos import TINY, make_folder

import archdsl

SPEC = TINY.replace("classes = 2)", "classes = 2, width = 8, note = 'a')").replace("conv(8,", "conv(width,")


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    home = tmp_path_factory.mktemp("original")
    (home / "tiny.arch").write_text(SPEC)
    data = make_folder(home / "photos")
    return archdsl.train(
        home / "tiny.arch", data, out=home / "run", epochs=2, optimize=False, precision="float32", quiet=True
    ).folder


@pytest.fixture
def run(original):
    def copy(name, accuracy, seed=0, epochs=2, recipe=(), fields=(), **parameters):
        folder = Path(shutil.copytree(original, Path("runs", name)))
        record = json.loads((folder / "run.json").read_text())
        record["recipe"] |= dict(recipe)
        record["overrides"] |= {name: repr(value) for name, value in parameters.items()}
        (folder / "run.json").write_text(json.dumps(record | {"seed": seed} | dict(fields)))
        history = [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]
        # The first epoch is the best, which must not be what is reported.
        history = [
            epoch | {"test_accuracy": value, "seconds": 45.0}
            for epoch, value in zip(history, (1.0, accuracy), strict=True)
        ]
        (folder / "metrics.jsonl").write_text("".join(f"{json.dumps(epoch)}\n" for epoch in history[:epochs]))
        return folder

    return copy


@pytest.fixture
def grid(run):
    accuracies = {16: [0.9, 0.8, 0.86], 4: [0.5, 0.6, 0.58]}
    for width, own in accuracies.items():
        for seed, accuracy in enumerate(own):
            run(f"w{width}/s{seed}", accuracy, seed, width=width)
    return accuracies


def test_the_mean_and_the_sample_deviation_over_seeds(cli, grid):
    rows = json.loads(cli("compare", "runs", "runs/w4/s0", "--json").stdout)
    assert [row["settings"] for row in rows] == [{"network": "Tiny", "width": "4"}, {"network": "Tiny", "width": "16"}]
    for row, width in zip(rows, (4, 16), strict=True):
        assert row["test_error"] == pytest.approx(1 - np.mean(grid[width]))
        assert row["test_error_sd"] == pytest.approx(np.std(grid[width], ddof=1))
        assert row["parameters"] == sum(
            p.numel() for p in archdsl.load("runs/w4/s0/spec/tiny.arch", width=width, classes=3).parameters()
        )
        assert (row["seeds"], row["seconds"], len(row["runs"])) == (3, 90, 3)


def test_every_format(cli, grid):
    assert re.search(r"Tiny +4 +2 +3 .* 44\.00 ± 5\.29 .* 0:01:30", cli("compare", "runs").stdout)
    assert "| 44.00 ± 5.29 |" in cli("compare", "runs", "--format", "markdown").stdout
    latex = cli("compare", "runs", "--format", "latex").stdout
    assert r"44.00 $\pm$ 5.29" in latex
    assert r"Test error \%" in latex
    first, _ = csv.DictReader(io.StringIO(cli("compare", "runs", "--format", "csv").stdout))
    assert (first["width"], float(first["test_error"])) == ("4", pytest.approx(0.44))
    assert "44.00 ± 5.29</td>" in archdsl.compare("runs")._repr_html_()


def test_one_seed_run_twice_has_no_deviation(run):
    (row,) = archdsl.compare([run("a", 0.5), run("b", 0.7, width=8)]).rows
    assert (row["seeds"], row["test_error"], row["test_error_sd"]) == (1, pytest.approx(0.4), None)


@pytest.mark.parametrize(
    ("difference", "column"),
    [
        ({"recipe": {"label_smoothing": 0.1}}, "train.label_smoothing"),
        ({"recipe": {"augment": []}}, "train.augment"),
        ({"fields": {"precision": "bf16"}}, "precision"),
        ({"fields": {"reset": ["head"]}}, "reset"),
        ({"fields": {"pretrained": "other"}}, "pretrained"),
        ({"fields": {"data": "/data/cats", "digests": {"data": "other"}}}, "data"),
        ({"fields": {"data": "/elsewhere/photos", "digests": {"data": "other"}}}, "run"),
    ],
)
def test_runs_that_differ_are_never_averaged(run, difference, column):
    rows = archdsl.compare([run("a", 0.5), run("b", 0.7, seed=1, **difference)]).rows
    assert [list(row["settings"]) for row in rows] == [["network", column]] * 2


def test_every_difference_is_shown_and_an_edited_spec_is_one(run):
    runs = [run("a", 0.5), run("b", 0.7, width=4, fields={"precision": "bf16"}), edited := run("c", 0.6)]
    assert list(archdsl.compare(runs[:2]).rows[0]["settings"]) == ["network", "width", "precision"]
    (edited / "spec/tiny.arch").write_text(SPEC.replace("dropout(0.1)", "dropout(0.2)"))
    assert [row["settings"]["run"] for row in archdsl.compare([runs[0], edited]).rows] == ["runs/a", "runs/c"]


def test_an_unfinished_run_is_left_out_and_named(cli, run):
    run("a", 0.5), run("b", 0.7, seed=1, epochs=1)
    result = cli("compare", "runs", "--json")
    assert json.loads(result.stdout)[0]["test_error"] == 0.5
    assert "left out runs/b, at epoch 1 of 2" in result.stderr
    assert "no finished run" in cli("compare", "runs/b", code=1).output
    assert "there is no folder" in cli("compare", "nowhere", code=1).output
    Path("runs/b/metrics.jsonl").write_text('{"epoch": 1}\n')
    assert "metrics.jsonl is damaged: line 1" in cli("compare", "runs", code=1).output


def test_text_stays_text(cli, run):
    run("a", 0.5, width=4, note="=1+1"), run("b", 0.5, note="_$\\frac$ <b>|")
    assert "'=1+1" in cli("compare", "runs", "--format", "csv").stdout
    assert r"\_\$\\frac\$ \<b\>\|" in cli("compare", "runs", "--format", "markdown").stdout
    assert r"\_\$\textbackslash{}frac\$" in cli("compare", "runs", "--format", "latex").stdout
    for x in ("epoch", "note", "macs"):
        cli("plot", "runs", "--x", x, "-o", "plot.svg")
        assert "_$\\frac$" in Path("plot.svg").read_text()


@pytest.fixture
def drawn(monkeypatch):
    from matplotlib.figure import Figure

    figures, save = [], Figure.savefig
    monkeypatch.setattr(Figure, "savefig", lambda figure, *a, **k: figures.append(figure) or save(figure, *a, **k))
    return figures


def test_plots_show_the_means(cli, grid, drawn):
    errors = [1 - np.mean(grid[width]) for width in (4, 16)]
    sizes = [archdsl.analyze(f"runs/w{width}/s0").parameters for width in (4, 16)]
    for x, places in (("width", [4, 16]), ("parameters", sizes)):
        cli("plot", "runs", "--x", x, "-o", "figures/plot.pdf")
        np.testing.assert_allclose(drawn[-1].axes[0].lines[0].get_xydata(), list(zip(places, errors, strict=True)))
    cli("plot", "runs", "-o", "curves.PNG")
    tests = [line.get_ydata() for line in drawn[-1].axes[1].lines if line.get_linestyle() == "-"]
    np.testing.assert_allclose(tests, [[0, error] for error in errors])
    assert Path("curves.PNG").read_bytes().startswith(b"\x89PNG")
    assert "did you mean 'width'" in cli("plot", "runs", "--x", "widht", "-o", "a.png", code=1).output
    assert (
        "no result 'val_error'" in cli("plot", "runs", "--x", "macs", "--y", "val_error", "-o", "a.png", code=1).output
    )


def test_reading_runs_needs_no_torch(grid):
    program = "import sys, archdsl; archdsl.compare('runs'); archdsl.plot('runs', 'a.png'); archdsl.analyze('runs/w4/s0'); print('torch' in sys.modules)"
    assert (
        subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True).stdout == "False\n"
    )


def test_the_commands_that_read_a_spec_read_a_run(cli, run):
    folder = run("a", 0.5, width=5)
    assert "nn.Conv2d(3, 5, 3" in cli("compile", folder).stdout
    assert json.loads(cli("analyze", folder, "--json").stdout)["output"] == [3]
    assert "wrote" in cli("graph", folder).stderr


def test_resuming_never_starts_over_on_trained_weights(cli, run):
    finished, longer = run("a", 0.5), run("b", 0.5, recipe={"epochs": 5})
    for folder, code, message in ((finished, 0, "already finished"), (longer, 1, "no checkpoint")):
        (folder / "checkpoint.safetensors").unlink()
        before = (folder / "weights.safetensors").stat().st_mtime_ns
        assert message in cli("train", "--resume", folder, code=code).output
        assert (folder / "weights.safetensors").stat().st_mtime_ns == before


def test_curves_count_a_repeated_seed_once_as_the_table_does(run, drawn):
    archdsl.plot([run("a", 0.5), run("b", 0.5), run("c", 0.8, seed=1)], "curves.png")
    assert drawn[-1].axes[1].lines[-1].get_ydata()[-1] == pytest.approx(0.35)


def test_a_folder_of_runs_may_have_a_data_sets_name(cli, original):
    shutil.copytree(original, "shapes/earlier")
    assert "1 of 1 runs" in cli("sweep", "lenet", "--data", "shapes", "--out", "shapes", "--dry-run").stdout
