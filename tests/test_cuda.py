"""Run with `pytest -m cuda`. Without a GPU these are skipped."""

import pytest
import torch
from comparing import assert_matches_plain, gap
from photos import TINY, make_folder
from random_specs import random_spec
from test_fast_path import SMALL_EXPNET, pair, takes_fast_path
from test_resume import stop_at

import archdsl
from archdsl.training.ladder import Ladder

pytestmark = pytest.mark.cuda


@pytest.fixture(autouse=True)
def exact_convolutions():
    with torch.backends.cudnn.flags(enabled=True, benchmark=False, deterministic=True, allow_tf32=False):
        yield


@pytest.fixture
def train(spec, tmp_path, always_fast):
    """96 training images in batches of 7, so each epoch ends in a short one, under a rate that changes at each step."""
    path, folder = spec(TINY), make_folder(tmp_path / "colours", 40)

    def run(optimizer, precision="float32", **options):
        recipe = {"train.optimizer": optimizer, "train.schedule": "one_cycle", "train.clip": 5}
        return archdsl.train(path, folder, epochs=3, device="cuda", precision=precision, set=recipe, **options)

    return run


@pytest.mark.parametrize("seed", [None, *range(6)])
def test_the_kernels_equal_plain_pytorch(spec, always_fast, seed):
    name, parameters = ("expnet", SMALL_EXPNET) if seed is None else (spec(random_spec(seed)), {})
    fast, plain = (model.cuda() for model in pair(name, **parameters))
    x = torch.randn(5, *archdsl.analyze(name, **parameters).input, device="cuda")
    assert takes_fast_path(fast, x)
    assert_matches_plain(fast, plain, x)


@pytest.mark.parametrize("optimizer", ["sgd(0.05, 0.9)", "adamw"])
def test_captured_steps_equal_eager_ones(train, monkeypatch, optimizer):
    replays, play = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: replays.append(play(graph)))
    captured = train(optimizer)
    assert len(replays) == 3 * 13 + 1  # and one for the check
    monkeypatch.setattr(Ladder, "step", lambda ladder, *batch, is_full: ladder._whole_step(*batch))
    assert gap(captured.weights().values(), train(optimizer).weights().values()) < 1e-4


@pytest.mark.parametrize("optimizer", ["sgd(0.05, 0.9)", "adamw"])
def test_resuming(train, monkeypatch, optimizer):
    whole = train(optimizer)
    stop_at(monkeypatch, (20,))
    with pytest.raises(KeyboardInterrupt):
        train(optimizer, out="broken")
    assert gap(archdsl.resume("broken").weights().values(), whole.weights().values()) < 1e-4


@pytest.mark.parametrize("precision", ["auto", "fp16"])
def test_mixed_precision_learns(train, precision):
    assert train("sgd(0.05, 0.9)", precision).metrics()[-1]["test_accuracy"] == 1
