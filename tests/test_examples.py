import re
import runpy
import shutil
import sys
from pathlib import Path

import pytest
from forking import Python
from photos import make_folder

EXAMPLES = Path(__file__).parents[1] / "examples"
PRINTS = {
    "compare_designs": "645,604 parameters",
    "custom_op": "315 parameters",
    "fine_tune": "out_features=3",
    "import_model": "same outputs: True",
    "own_loop": "step 30: loss 0.",
}


@pytest.mark.parametrize("name", sorted(path.stem for path in EXAMPLES.glob("*.py")))
def test_an_example_runs(name):
    assert PRINTS[name] in Python(EXAMPLES / f"{name}.py").finish().stdout


def paper_script(name, *arguments):
    return Python(EXAMPLES / "expnet_paper" / f"{name}.py", *arguments).finish().stdout


@pytest.mark.parametrize(
    ("name", "at_paper_scale", "small"),
    [("table3", 12, 12), ("table4", 5, 3), ("figure6", 1, 1), ("figure7", 6, 3), ("ablations", 3, 3)],
)
def test_every_variant_of_the_paper_is_valid(name, at_paper_scale, small, tmp_path, monkeypatch, capsys):
    make_folder(tmp_path / "data/cifar10/train", sizes=((32, 32),))
    monkeypatch.syspath_prepend(EXAMPLES / "expnet_paper")
    for scale, variants in (("paper", at_paper_scale), ("small", small)):
        monkeypatch.setattr(sys, "argv", [name, "--scale", scale, "--data", "cifar10", "--seeds", "1", "--dry-run"])
        runpy.run_module(name)
        rows = [line for line in capsys.readouterr().out.splitlines() if line.endswith("0/1")]
        assert len(rows) == variants
        assert all((" 300 " in row) == (scale == "paper") for row in rows)


def test_the_paper_scale_fits_svhn(tmp_path, monkeypatch, capsys):
    for split in ("train", "extra", "test"):
        make_folder(tmp_path / "data/svhn" / split, sizes=((32, 32),))
    monkeypatch.syspath_prepend(EXAMPLES / "expnet_paper")
    monkeypatch.setattr(sys, "argv", ["table3", "--scale", "paper", "--data", "svhn", "--dry-run"])
    runpy.run_module("table3")
    assert len(re.findall(r"\[\] +40 .* 0/3", capsys.readouterr().out)) == 6


def test_an_experiment_of_the_paper_runs_to_its_figures(tmp_path):
    make_folder(tmp_path / "photos", count=30, sizes=((8, 8),))
    table = paper_script(
        "ablations", "--scale", "small", "--data", "photos", "--seeds", 1, "--epochs", 1, "--out", "out"
    )
    assert "FeaPro2(learned = false)" in table
    assert {"ablations-small.md", "ablations-small.png"} < {path.name for path in Path("out").iterdir()}
    assert "Mean weights" in paper_script("nt_weights", "out/expnet_unit=FeaPro2_seed=0")
    assert Path("nt-weights.png").exists()


def test_an_entry_point_makes_an_op_known_to_the_commands(tmp_path, net):
    shutil.copy(EXAMPLES / "custom_op.py", tmp_path)
    (tmp_path / "gem-1.dist-info").mkdir()
    (tmp_path / "gem-1.dist-info/METADATA").write_text("Name: gem\nVersion: 1\n")
    (tmp_path / "gem-1.dist-info/entry_points.txt").write_text("[archdsl.ops]\ngem = custom_op:Gem\n")
    (tmp_path / "command.py").write_text("from archdsl.cli import main\nmain()")

    def run(*arguments):
        result = Python("command.py", *arguments).finish(code=None)
        return result.stdout + result.stderr

    path = net("relu -> gem(2)")
    assert "GeM(2.0)" in run("compile", path)
    assert "gem(power = 3.0)" in run("list", "--ops")
    assert "wrote" in run("graph", path)
    assert "wrote" in run("export", path, "-o", "net.pt2")
    assert "power must be a number" in run("check", net("gem('x')"))
