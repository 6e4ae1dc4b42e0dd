import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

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
    result = subprocess.run([sys.executable, EXAMPLES / f"{name}.py"], capture_output=True, text=True, check=False)
    assert PRINTS[name] in result.stdout, result.stderr


def test_an_entry_point_makes_an_op_known_to_the_commands(tmp_path, net):
    shutil.copy(EXAMPLES / "custom_op.py", tmp_path)
    (tmp_path / "gem-1.dist-info").mkdir()
    (tmp_path / "gem-1.dist-info/METADATA").write_text("Name: gem\nVersion: 1\n")
    (tmp_path / "gem-1.dist-info/entry_points.txt").write_text("[archdsl.ops]\ngem = custom_op:Gem\n")

    def run(*arguments):
        command = [sys.executable, "-m", "archdsl", *map(str, arguments)]
        result = subprocess.run(
            command, env=os.environ | {"PYTHONPATH": str(tmp_path)}, capture_output=True, text=True, check=False
        )
        return result.stdout + result.stderr

    path = net("relu -> gem(2)")
    assert "GeM(2.0)" in run("compile", path)
    assert "gem(power = 3.0)" in run("list", "--ops")
    assert "wrote" in run("graph", path)
    assert "wrote" in run("export", path, "-o", "net.pt2")
    assert "power must be a number" in run("check", net("gem('x')"))
