import json
import subprocess
import sys
from pathlib import Path

import pytest

from archdsl.elaborate import bundled_specs


def test_bundled_specs_check_clean_and_are_listed(cli):
    names = list(bundled_specs())
    assert cli("check", *names).stdout == "".join(f"{name}: ok\n" for name in names)
    assert [line.split()[0] for line in cli("list").stdout.splitlines()[2:]] == names


def test_check_json(cli, net):
    path = net("a: conv(4, 1)\n  @in -> rleu")
    assert json.loads(cli("check", path, "--json", code=1).stdout) == [
        {
            "file": str(path),
            "line": 4,
            "column": 10,
            "severity": "error",
            "code": "unknown-name",
            "message": "'rleu' is not defined; did you mean 'relu'?",
        }
    ]


def test_analyze_json(cli):
    report = json.loads(cli("analyze", "vgg16", "--json").stdout)
    expected = {"name": "VGG16", "input": [3, 224, 224], "output": [1000], "parameters": 72342312, "macs": 15404253184}
    assert expected.items() <= report.items()
    field = {"size": [3, 3], "stride": [1, 1], "center": [0.5, 0.5], "global": False}
    first = {"path": "features.0", "op": "conv", "output": [64, 224, 224], "parameters": 1792, "macs": 86704128}
    assert {**first, "receptive_field": field}.items() <= report["layers"][0].items()
    assert report["layers"][-1]["receptive_field"] is None


def test_depth_adds_blocks_up(cli):
    report = json.loads(cli("analyze", "expnet", "--depth", 1, "--json").stdout)
    assert [row["path"] for row in report["layers"]] == ["stem", "stage1", "stage2", "stage3", "stage4", "head"]
    assert sum(row["macs"] for row in report["layers"]) == 172_828_152


@pytest.mark.parametrize("command", ["check", "analyze", "compile", "graph"])
def test_the_compiler_needs_no_torch(command):
    result = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "archdsl", command, "expnet"],
        capture_output=True,
        text=True,
        check=True,
    )
    imported = {line.split("|")[-1].strip() for line in result.stderr.splitlines()}
    assert "lark" in imported
    assert not imported & {"torch", "numpy"}
    assert "Fontconfig" not in result.stderr


def test_show_prints_the_bundled_spec_and_not_the_file_that_the_shell_has_just_made(cli):
    Path("vgg16.arch").touch()
    Path("vgg16.arch").write_text(cli("show", "vgg16").stdout)
    assert Path("vgg16.arch").read_text() == bundled_specs()["vgg16"].read_text()
    assert cli("check", "vgg16.arch").stdout == "vgg16.arch: ok\n"


@pytest.mark.parametrize(
    ("arguments", "code", "cause"),
    [
        (["check", "vgg61"], 1, "did you mean 'vgg16'"),
        (["analyze", "."], 1, "is a folder"),
        (["analyze", "vgg16", "--set", "clases=3"], 1, "did you mean 'classes'"),
        (["analyze", "vgg16", "--set", "classes"], 2, "NAME=VALUE"),
        (["analyze", "vgg16", "--input", "3x8x8"], 1, "its input 512x1x1 has only 1"),
        (["analyze", "vgg16", "--network", "VG16"], 1, "did you mean 'VGG16'"),
        (["check", "vgg16", "--set", "train.optimizer.wd=0"], 1, "no setting 'wd'"),
        (["compile", "vgg16", "-o", "mine.arch"], 1, "names a spec"),
        (["graph", "vgg16", "-o", "a.jpg"], 2, ".svg"),
        (["graph", "vgg16", "--dpi", "300"], 2, "--dpi is for a .png"),
        (["graph", "vgg16", "-o", "a.png", "--dpi", "2400"], 1, "lower --dpi"),
        (["graph", "vgg16", "--style", "volumes", "-o", "a.html"], 2, "volumes is for"),
        (["graph", "vgg16", "--style", "volumes", "--direction", "up"], 2, "leave out --direction"),
        (["graph", "vgg16", "--direction", "right", "-o", "a.html"], 0, "has no effect"),
        (["analyze", "vgg16", "--columns", "path,flops"], 2, "no column 'flops'; choose from path, op"),
        (["show", "vgg61"], 1, "did you mean 'vgg16'"),
        (["graph", "expnet", "--block", "nt"], 1, "did you mean 'NT'"),
        (["train", "vgg16"], 2, "--data"),
        (["train", "vgg16", "--data", "cifar"], 1, "did you mean 'cifar10'"),
        (["train", "vgg16", "--data", "shapes", "--device", "gpu"], 1, "no device 'gpu'"),
        (["train", "--resume", "x", "--epochs", "3"], 2, "takes no --epochs"),
        (["eval", "."], 1, "not a run folder"),
    ],
)
def test_mistakes_name_their_cause(cli, arguments, code, cause):
    assert cause in cli(*arguments, code=code).output


def test_bench(cli, net, monkeypatch, always_fast):
    from archdsl.experiments import bench

    monkeypatch.setattr(bench, "LEAST_SECONDS", 0)
    monkeypatch.setattr(bench, "TURN_SECONDS", 0)
    path = net("conv(8, 3, padding = 1) -> batchnorm -> relu")
    result = json.loads(cli("bench", path, "--batch", 4, "--json").stdout)
    assert list(result["training"]) == ["archdsl", "eager", "channels-last"]
    assert list(result["inference"])[:5] == ["archdsl", "archdsl, live", "eager", "channels-last", "onnxruntime"]
    assert result["inference"]["eager"]["peak_bytes"] >= 2 * 4 * 8 * 8 * 8 * 4
    assert result["rewrites"] == {"conv2d": 1, "batch_norm": 1, "relu": 1}
    Path("own.py").write_text("from torch import nn\nmodel = nn.Sequential(nn.Conv2d(3, 4, 3), nn.Dropout())")
    monkeypatch.setattr(bench, "engines", lambda *arguments: ({}, []))
    assert "Rewrites: conv2d (1)" in cli("bench", "own.py:model", "--input", "3x8x8").output
    assert "--input" in cli("bench", "own.py:model", code=2).output
    assert "5 channels" in cli("bench", "own.py:model", "--input", "5x8x8", code=1).output


def test_a_missing_extra_gives_the_command_that_installs_it(cli, net, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxscript", None)
    output = cli("export", net("relu"), "-o", "net.onnx", code=1).output
    assert f"{sys.executable} -m pip install onnx onnxruntime onnxscript" in output
