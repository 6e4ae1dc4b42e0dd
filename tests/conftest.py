import os
import random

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
    from archdsl.fastpath import fused, products, tuning

    def choose(key, device, trials, margin=None):
        if key.startswith("network"):
            return "fast"
        with torch.random.fork_rng():
            names = list(trials())
        if key.startswith("precision"):
            return "float32"
        return random.Random(key).choice([name for name in names if not name.startswith("torch")] or names)

    def forget():
        for best in (products._best, fused._best_projection):
            best.cache_clear()

    monkeypatch.setattr(tuning, "choose", choose)
    forget()
    yield
    forget()
