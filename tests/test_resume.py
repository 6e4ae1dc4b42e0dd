"""Runs that are stopped, killed or shared among processes. These start real processes."""

import os
import random
import signal
import subprocess
import sys
import time

import numpy as np
import pytest
import torch
from forking import Python
from photos import TINY, make_folder
from safetensors.torch import load_file
from torch.nn.functional import cross_entropy

import archdsl
from archdsl import ArchError
from archdsl.training import loop, run

LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"
RECIPE = {
    "train.augment": "[flip(alternating = true), translate(1), cutout(2), mixup]",
    "train.average": 0.9,
    "train.validation": 0.1,
    "train.epochs": 3,
}
# Saves at every step, so that a kill often lands inside a save, and takes the fast path however small the network.
CHILD = """
import sys
from archdsl.cli import main
from archdsl.fastpath.runner import Runner
from archdsl.training import loop
loop.SAVE_SECONDS = loop.SAVE_RATIO = 0
Runner.is_faster = lambda *arguments: True
main(sys.argv[1:])
"""


@pytest.fixture
def job(spec, tmp_path):
    return spec(TINY, "tiny.arch"), make_folder(tmp_path / "colours", 40)


def assert_same_run(first, second):
    for name in ("weights", "best", "checkpoint"):
        torch.testing.assert_close(
            *(load_file(f"{folder}/{name}.safetensors") for folder in (first, second)), rtol=0, atol=0
        )
    steps = [
        [(epoch["step"], epoch["train_loss"]) for epoch in run.Run.open(folder).metrics()] for folder in (first, second)
    ]
    assert steps[0] == steps[1]


def stop_at(monkeypatch, steps):
    seed = loop.Trainer._seed_dropout

    def interrupting(trainer):
        if trainer.step in steps:
            signal.raise_signal(signal.SIGINT)
        seed(trainer)

    monkeypatch.setattr(loop.Trainer, "_seed_dropout", interrupting)


@pytest.mark.parametrize("optimizer", ["sgd(0.05, 0.9)", "adamw", "muon(rest = lamb)"])
@pytest.mark.parametrize("optimize", [True, False])
def test_ctrl_c_saves_and_resuming_is_exact(job, always_fast, monkeypatch, optimizer, optimize):
    options = {"set": {**RECIPE, "train.optimizer": optimizer}, "optimize": optimize, "quiet": True, "device": "cpu"}
    archdsl.train(*job, out="whole", **options)
    stop_at(monkeypatch, (4, 11, 20))
    with pytest.raises(KeyboardInterrupt, match="--resume broken"):
        archdsl.train(*job, out="broken", **options)
    for _ in range(2):
        with pytest.raises(KeyboardInterrupt):
            archdsl.resume("broken", device="cpu")
    archdsl.resume("broken", device="cpu")
    assert_same_run("whole", "broken")


class Noisy(torch.utils.data.Dataset):
    """Its transform draws from each of the three global generators."""

    def __len__(self):
        return 40

    def __getitem__(self, index):
        return torch.rand(3, 8, 8) * random.random() * np.random.rand(), index % 2


@pytest.mark.parametrize("case", ["single images", "a Dataset", "a Dataset and a loss"])
def test_resuming_replays_random_transforms(job, monkeypatch, case):
    steps = "[repeated(2), random_resized_crop(size = 6), rand_augment, random_erasing(fill = 'noise'), mixup, cutmix]"
    data, loss = job[1] if case == "single images" else Noisy(), cross_entropy if "loss" in case else None
    recipe = {**RECIPE, "train.augment": steps if case == "single images" else "[]", "train.epochs": 2}
    options = {"set": recipe, "loss": loss, "optimize": False, "precision": "float32", "quiet": True, "device": "cpu"}
    monkeypatch.setattr(loop.Trainer, "_draw", lambda trainer: None)
    archdsl.train(job[0], data, out="whole", **options)
    stop_at(monkeypatch, (5,))
    with pytest.raises(KeyboardInterrupt):
        archdsl.train(job[0], data, out="broken", **options)
    archdsl.resume("broken", data, loss=loss, device="cpu")
    assert_same_run("whole", "broken")


def test_a_run_killed_at_ten_random_moments(job, tmp_path):
    (tmp_path / "child.py").write_text(CHILD)

    def start(*arguments):
        child = Python("child.py", "train", *arguments, "--device", "cpu")
        child.wait_for("fast path", "finished")
        return child

    fresh = (
        job[0],
        "--data",
        job[1],
        *(f"--set={name}={value}" for name, value in RECIPE.items()),
        "--epochs",
        12,
        "--out",
    )
    child = start(*fresh, "whole")
    began = time.perf_counter()
    child.finish()
    seconds, moments = time.perf_counter() - began, random.Random(0)
    for attempt in range(10):
        child = start(*(("--resume", "broken") if attempt else (*fresh, "broken")))
        time.sleep(moments.uniform(0.02, 0.15) * seconds)
        if attempt == 1:
            child.process.terminate()
            assert "stopped and saved" in child.finish(128 + signal.SIGTERM).stderr
        else:
            child.process.kill()
            child.finish(code=None)
    start("--resume", "broken").finish()
    assert_same_run("whole", "broken")
    assert not list((tmp_path / "broken").glob(".*tmp*"))


def test_a_full_disk_leaves_the_last_checkpoint_whole(job, always_fast, monkeypatch):
    options = {"set": RECIPE, "quiet": True, "device": "cpu"}
    archdsl.train(*job, out="whole", **options)
    save, checkpoints = run.save_file, []

    def filling(tensors, path, metadata):
        checkpoints.extend([path] * bool(metadata))
        if len(checkpoints) == 2:
            path.write_bytes(b"half")
            raise OSError(28, "No space left on device")
        save(tensors, path, metadata)

    with monkeypatch.context() as patch, pytest.raises(ArchError, match="No space left"):
        patch.setattr(run, "save_file", filling)
        archdsl.train(*job, out="broken", **options)
    archdsl.resume("broken", device="cpu")
    assert_same_run("whole", "broken")


def test_resuming_on_other_images_is_refused(job, always_fast, monkeypatch):
    stop_at(monkeypatch, (1,))
    with pytest.raises(KeyboardInterrupt):
        archdsl.train(*job, epochs=1, quiet=True, out="stopped")
    (job[1] / "red/0.png").rename(job[1] / "blue/moved.png")
    with pytest.raises(ArchError, match=r"has changed|not those"):
        archdsl.resume("stopped")


WORKER = """
import os, sys, torch, archdsl
from archdsl.training import loop
train = loop.Trainer.train
def keeping(trainer):
    train(trainer)
    torch.save(trainer.model.state_dict(), f"rank{os.environ['RANK']}.pt")
loop.Trainer.train = keeping
from archdsl.cli import main
main(sys.argv[1:])
"""


@pytest.mark.parametrize("processes", [2, 3])
def test_torchrun(cli, spec, tmp_path, processes):
    """With no batch norm or dropout, several processes must take the very steps that one does."""
    steps = "conv(8, 3, padding = 1) -> r: relu -> idle: conv(2, 1) -> @r -> global_avgpool -> linear(classes)"
    path = spec(
        f"network N(input = 3x8x8, classes = 2) {{ {steps} }}\ntrain N {{ optimizer = sgd(0.1, 0.9)\naugment = [translate(1)] }}"
    )
    make_folder(tmp_path / "set/train", 9)
    make_folder(tmp_path / "set/test", 7, classes=["red"])
    (tmp_path / "worker.py").write_text(WORKER)
    arguments = [
        "train",
        str(path),
        "--data",
        "set",
        "--epochs",
        "2",
        "--batch",
        "7",
        "--device",
        "cpu",
        "--precision",
        "float32",
        "--out",
    ]
    launcher = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        f"--nproc-per-node={processes}",
        "--master-addr=127.0.0.1",
        f"--master-port={29600 + processes}",
    ]
    result = subprocess.run(
        [*launcher, "worker.py", *arguments, "shared"],
        check=False,
        capture_output=True,
        text=True,
        env=os.environ | {"GLOO_SOCKET_IFNAME": LOOPBACK},
    )
    assert result.returncode == 0, result.stderr
    cli(*arguments, "alone")
    for rank in range(processes):
        torch.testing.assert_close(
            torch.load(f"rank{rank}.pt"), load_file("shared/weights.safetensors"), rtol=0, atol=0
        )
    torch.testing.assert_close(load_file("shared/weights.safetensors"), load_file("alone/weights.safetensors"))
    shared, alone = (run.Run.open(folder).metrics()[-1] for folder in ("shared", "alone"))
    for key in ("step", "train_loss", "test_loss", "test_accuracy"):
        assert shared[key] == pytest.approx(alone[key], rel=1e-4)
