import os
import random
import shutil

# Tests run side by side, where threads that spin while they wait would starve the others.
os.environ.setdefault("OMP_WAIT_POLICY", "passive")

import pytest
import torch
from click.testing import CliRunner

from archdsl.cli import main


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("needs an NVIDIA GPU")


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("ARCHDSL_DATA", os.fspath(tmp_path / "data"))


@pytest.fixture
def spec(tmp_path):
    """Writes a spec and returns its path."""

    def write(text, name="net.arch"):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text, encoding="utf-8")
        return path

    return write


@pytest.fixture
def net(spec):
    """Writes a spec with one network around some steps."""
    return lambda steps, input="4x8x8", before="": spec(f"{before}\nnetwork Net(input = {input}) {{\n{steps}\n}}\n")


@pytest.fixture
def cli():
    def run(*arguments, code=0):
        result = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
        assert result.exit_code == code, result.output
        return result

    return run


@pytest.fixture
def always_fast(monkeypatch):
    """Takes our own kernels at every choice, where timing would often pick PyTorch's for such small tensors."""
    from archdsl.fastpath import tuning

    def choose(key, device, trials, margin=None):
        if key.startswith("network"):
            return "fast"
        with torch.random.fork_rng():
            names = list(trials())
        if key.startswith("precision"):
            return "float32"
        return random.Random(key).choice([name for name in names if not name.startswith("pytorch")] or names)

    monkeypatch.setattr(tuning, "choose", choose)


@pytest.fixture
def fit(spec, monkeypatch):
    """Trains a few steps on the plain path, and draws no curves. The spec may be given as the steps of a network."""
    import archdsl
    from archdsl.training.loop import Trainer

    monkeypatch.setattr(Trainer, "_draw", lambda trainer: None)

    def train(data, network="conv(4, 3) -> relu -> global_avgpool -> fc: linear(classes)", recipe=None, **options):
        if isinstance(network, str) and "(" in network:
            network = spec(f"network N(input = 3x8x8, classes = 2) {{\n{network}\n}}")
        settings = {f"train.{name}": value for name, value in (recipe or {}).items()} | options.pop("set", {})
        usual = {"epochs": 1, "batch": 8, "lr": 0.03, "optimize": False, "precision": "float32", "device": "cpu"}
        return archdsl.train(network, data, set=settings, **usual | options)

    return train


@pytest.fixture
def browser():
    from selenium import webdriver

    chromium, driver = shutil.which("chromium"), shutil.which("chromedriver")
    if not (chromium and driver):
        pytest.skip("needs chromium and chromedriver")
    options = webdriver.ChromeOptions()
    options.binary_location = chromium
    for flag in "headless disable-gpu disable-quic no-first-run disable-background-networking disable-component-update disable-sync".split():  # noqa: SIM905
        options.add_argument(f"--{flag}")
    if hasattr(os, "geteuid") and os.geteuid() == 0:
        options.add_argument("--no-sandbox")
    with webdriver.Chrome(options, webdriver.ChromeService(driver)) as opened:
        yield opened
