"""Sweeps: the grid, the checks before it, and what happens when something dies."""

import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
import torch
from photos import TINY, make_folder

import archdsl
from archdsl.experiments.sweeps import dispatch
from archdsl.runs import RunFolder
from archdsl.syntax import split_at_commas
from archdsl.training.hardware import every_device

SPEC = TINY.replace("classes = 2)", "classes = 2, width = 8)").replace("conv(8,", "conv(width,")
QUICK = ["--data", "photos", "--no-optimize", "--precision", "float32", "--out", "grid"]


@pytest.fixture(autouse=True)
def tiny(spec, tmp_path):
    make_folder(tmp_path / "photos")
    return spec(SPEC, "tiny.arch")


def stamps():
    return {path: path.stat().st_mtime_ns for path in Path("grid").glob("*/*.safetensors")}


def test_values_are_split_only_at_outer_commas():
    assert split_at_commas("[], [flip, translate(4)],'a,b',(1 + 2) * 3") == [
        "[]",
        "[flip, translate(4)]",
        "'a,b'",
        "(1 + 2) * 3",
    ]


def test_a_dry_run_costs_every_variant_and_writes_nothing(cli):
    text = cli(
        "sweep",
        "tiny",
        "--vary",
        "width=4,8,2*4",
        "--vary",
        "train.augment=[],[flip,cutout(2)]",
        "--seeds",
        3,
        "--dry-run",
        *QUICK,
    ).stdout
    for width in (4, 8):
        parameters = sum(p.numel() for p in archdsl.load("tiny", width=width, classes=3).parameters())
        assert text.count(f" {parameters:,} ") == 2
    assert "12 of 12 runs to train" in text
    assert not Path("grid").exists()


@pytest.mark.parametrize(
    ("arguments", "messages"),
    [
        (["--vary", "width=4,0,-1"], ["in the variant tiny width=0", "in the variant tiny width=-1"]),
        (["--vary", "widht=4,8"], ["did you mean 'width'"]),
        (["--vary", "lr=0.1,0.2"], ["train.optimizer.lr"]),
        (["--vary", "epochs=1,2"], ["train.epochs"]),
        (["--vary", "train.freeze=['body'],['bdy']"], ["did you mean 'body'"]),
        (["--vary", "input=3x8x8,3x1x1"], ["in the variant tiny input=3x1x1"]),
        (["--vary", "train.epochs=1,2", "--epochs", 3], ["both varied and set"]),
        (["--seeds", 10**9], ["1 to 10,000"]),
        (["--device", "tpu"], ["no device"]),
        (["--out", "tiny.arch"], ["is a file"]),
    ],
)
def test_nothing_trains_if_any_variant_is_wrong(cli, arguments, messages):
    output = cli("sweep", "tiny", *QUICK, *arguments, code=1).output
    assert [message for message in messages if message not in output] == []
    assert not Path("grid").exists()


def test_a_sweep_survives_a_failure_grows_and_notices_an_edit(cli, tiny):
    result = cli("sweep", "tiny", "--vary", "train.optimizer.lr=1e30,0.1", "--seeds", 2, *QUICK, code=1)
    assert "train.optimizer.lr=1e30 seed=1 failed" in result.stderr
    assert "no longer finite" in result.stderr
    assert "±" in result.stdout

    # A run of a sweep is the run that `train` makes, even as the second in its process.
    alone = archdsl.train("tiny", "photos", seed=1, optimize=False, precision="float32", quiet=True).weights()
    swept = archdsl.load("grid/tiny_train.optimizer.lr=0.1_seed=1").state_dict()
    assert all(torch.equal(alone[key], swept[key]) for key in alone)

    before = stamps()
    tiny.write_text(f"# a comment changes nothing\n{SPEC}")
    assert (
        "2 of 4 runs to train" in cli("sweep", "tiny", "--vary", "width=8,4", "--seeds", 2, "--dry-run", *QUICK).stdout
    )
    assert "2 of 2 runs" in cli("sweep", "tiny", "--seeds", 2, "--epochs", 2, "--dry-run", *QUICK).stdout
    assert "0 of 2 runs" in cli("sweep", "tiny", "--seeds", 2, *QUICK).stderr
    grown = archdsl.sweep("tiny", "photos", seeds=3, out="grid", optimize=False, dry_run=True)
    assert [job.request.precision for job in grown.jobs() if not job.exists] == ["float32"]
    tiny.write_text(SPEC.replace("dropout(0.1)", "dropout(0.2)"))
    planned = archdsl.sweep(
        "tiny", "photos", vary={"train.optimizer.lr": [0.1]}, out="grid", optimize=False, dry_run=True
    )
    assert [job.request.out.name for job in planned.jobs()] == ["tiny_train.optimizer.lr=0.1_seed=0-2"]
    assert stamps() == before


def wait_for(condition):
    deadline = time.monotonic() + 120
    while not (found := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.02)
    return found


@pytest.mark.parametrize("victims", ["the sweep", "all", "ctrl-c"])
def test_a_killed_sweep_finishes_without_repeating_work(cli, victims):
    arguments = ["sweep", "tiny", "--vary", "train.epochs=1,12,2", *QUICK]
    process = subprocess.Popen([sys.executable, "-m", "archdsl", *arguments], stderr=subprocess.PIPE, text=True)
    half = Path("grid/tiny_train.epochs=12_seed=0")
    wait_for((half / "checkpoint.safetensors").exists)
    (worker,) = psutil.Process(process.pid).children()
    process.send_signal(signal.SIGINT if victims == "ctrl-c" else signal.SIGKILL)
    if victims == "all":
        worker.kill()
    log = process.communicate()[1]
    assert "Traceback" not in log
    assert (process.returncode == 130) == (victims == "ctrl-c")
    wait_for(lambda: not worker.is_running() or worker.status() == psutil.STATUS_ZOMBIE)
    first_epoch, done = RunFolder.open(half).metrics()[0], {k: v for k, v in stamps().items() if k.parent != half}
    assert not RunFolder.open(half).is_finished()

    assert "2 of 3 runs to train" in cli(*arguments).stderr
    assert done.items() < stamps().items()
    assert RunFolder.open(half).metrics()[0] == first_epoch  # with its time, so it was not run again
    assert [row["epochs"] for row in archdsl.compare("grid").rows] == [1, 2, 12]


def test_devices_share_the_work_and_a_crash_costs_one_run(monkeypatch, tiny):
    given, give = [], dispatch.Worker.give

    def crashing(worker, job):
        tiny.write_text("an edit after the plan was made")
        give(worker, job)
        given.append(worker.process.pid)
        if len(given) == 1:
            worker.process.kill()

    monkeypatch.setattr(dispatch.Worker, "give", crashing)
    done = archdsl.sweep("tiny", "photos", seeds=3, epochs=1, device=["cpu", "cpu"], optimize=False, quiet=True)
    assert len(set(given)) == 3
    assert [run.name for run in done.runs] == ["tiny_seed=1", "tiny_seed=2"]
    (failure,) = done.failures
    assert "seed=0 failed" in str(failure)
    assert "killed by signal 9" in str(failure)


def test_every_gpu_is_used_by_default(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 3)
    assert every_device() == ["cuda:0", "cuda:1", "cuda:2"]


@pytest.mark.cuda
def test_a_sweep_on_every_gpu():
    seeds = 2 * torch.cuda.device_count()
    done = archdsl.sweep("tiny", "photos", seeds=seeds)
    assert (len(done.runs), done.failures) == (seeds, [])
