"""A run is known by all that decides its result, and the first release's runs still work.

tests/format1 holds runs that release 0.1.0 made of `make_folder`'s images, with /data/colours put in as their place:
one that finished, and the same killed in its second epoch, with and without the fast path.
"""

import json
import os
import shutil
import stat
from argparse import Namespace
from dataclasses import fields
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from photos import make_folder, save
from PIL import Image
from safetensors.torch import load_file
from test_resume import stop_at
from torch import nn

import archdsl
from archdsl import ArchError
from archdsl.data import store
from archdsl.runs.record import Settings
from archdsl.training import request
from archdsl.training.digests import object_digest
from archdsl.training.run import locked

FORMAT_1 = Path(__file__).parent / "format1"
SIDED = """network S(input = 3x8x8, classes = 2, aux = 0.3) {
    output(weight = aux, when = 'train') side: { flatten -> linear(classes) }
    flatten -> fc: linear(classes)
}"""
QUICK = {"epochs": 1, "batch": 8, "lr": 0.03, "optimize": False, "precision": "float32"}


def waiting(*arguments, **options):
    return len(archdsl.sweep(*arguments, out="runs", dry_run=True, **options).waiting())


def test_every_option_is_a_setting_or_is_declared_not_to_be():
    others = request.WITHOUT_EFFECT | request.KNOWN_BY_CONTENT
    assert {field.name for field in fields(request.Request)} - others <= Settings.model_fields.keys()


def test_a_sweep_and_a_comparison_tell_the_same_runs_apart(fit, spec):
    path, data = spec(SIDED), make_folder(Path("colours"), 4)
    fit(data, path, out="runs/first")
    assert waiting(path, shutil.copytree(data, "moved"), **QUICK) == 0
    other = make_folder(Path("other/colours"), 4, seed=1)
    for number, (images, options) in enumerate([(other, {}), (data, {"set": {"aux": 1.0}})], 2):
        assert waiting(path, images, **QUICK, **options) == 1
        fit(images, path, **options)
        assert waiting(path, images, **QUICK, **options) == 0
        assert len(archdsl.compare("runs").rows) == number
    fit("moved", path, seed=1)
    assert sorted(row["seeds"] for row in archdsl.compare("runs").rows) == [1, 1, 2]


def test_other_images_with_the_same_names_are_scored_whole(fit):
    run = fit(make_folder(Path("colours"), 5))
    other, grown = make_folder(Path("other"), 5, seed=1), shutil.copytree("colours", "grown")
    save("grown/red/new.png", Image.new("RGB", (8, 8)))
    assert [len(next(archdsl.batches(run, data))[1]) for data in (other, grown)] == [15, 3]


def test_pretrained_weights_count_by_their_content_and_what_is_reset(fit, spec):
    path, data = spec(SIDED), make_folder(Path("colours"), 4)
    fit(data, path, out="source")
    fit(data, path, pretrained="source")
    options = {**QUICK, "pretrained": "source"}
    assert (waiting(path, data, **options), waiting(path, data, reset="fc", **options)) == (0, 1)
    shutil.rmtree("source")
    fit(data, path, out="source", seed=1)
    assert waiting(path, data, **options) == 1


@pytest.mark.parametrize("name", ["train/red/0.png", "test/red/0.png"])
def test_resuming_notices_other_pixels_under_the_same_name(fit, monkeypatch, name):
    make_folder(Path("set/train"), 6), make_folder(Path("set/test"), 1, seed=1)
    stop_at(monkeypatch, (0,))
    with pytest.raises(KeyboardInterrupt):
        fit("set", out="run")
    save(Path("set", name), Image.new("RGB", (8, 8)))
    with pytest.raises(ArchError, match="not those that this run started with"):
        archdsl.resume("run")


@pytest.mark.parametrize("split", ["train", "test"])
@pytest.mark.parametrize("mend", ["restore", "replace", "remove"])
def test_the_hint_after_an_image_goes_bad_leads_to_a_run_that_resumes(fit, monkeypatch, split, mend):
    """Without the image, an epoch has a step fewer."""
    monkeypatch.setattr(store, "RESIDENT_BYTES", 0)
    data = make_folder(Path("set"), 7)
    whole = fit(data, epochs=3, batch=4, out="whole")
    name = next(n for n in map("red/{}.png".format, range(7)) if (n in whole.held_out()["test"]) == (split == "test"))
    good = (data / name).read_bytes()
    with pytest.raises(ArchError, match=rf"(?s){name}.*replace the file, or remove it.*--resume run"):
        fit(data, epochs=3, batch=4, out="run", on_epoch=lambda metrics: (data / name).write_bytes(good[:60]))
    if mend == "remove":
        (data / name).unlink()
        (bystander := data / "blue/0.png").rename("aside")
        with pytest.raises(ArchError, match="not those"):
            archdsl.resume("run")
        Path("aside").rename(bystander)
    elif mend == "replace":
        save(data / name, Image.new("RGB", (8, 8), "red"))
    else:
        (data / name).write_bytes(good)
    run = archdsl.resume("run")
    assert run.is_finished() and [epoch["epoch"] for epoch in run.metrics()] == [1, 2, 3]
    assert len(archdsl.compare([whole, run]).rows) == (1 if mend == "restore" else 2)
    assert run.weights()["fc.weight"].equal(whole.weights()["fc.weight"]) == (mend == "restore" or split == "test")
    assert next(archdsl.batches(run))[1].tolist() == [0, 1, 2][: 2 if (split, mend) == ("test", "remove") else 3]


def test_a_runs_files_follow_the_umask_and_killed_saves_are_cleared(fit):
    before = os.umask(0o027)
    try:
        run = fit(make_folder(Path("set"), 3))
    finally:
        os.umask(before)
    assert {stat.S_IMODE(path.stat().st_mode) for path in run.folder.glob("[!.]*.*")} == {0o640}
    for name in (".tmpAb3dEf", ".weights.safetensors.77.tmp"):
        (run.folder / name).touch()
    archdsl.resume(run)
    assert not list(run.folder.glob("*tmp*"))


def test_using_a_run_clears_a_killed_save_but_no_live_one(fit):
    run = fit(make_folder(Path("set"), 3))
    (scratch := run.folder / ".checkpoint.safetensors.77.tmp").touch()
    archdsl.load(run)
    os.utime(scratch, (0, 0))
    with locked(run.folder):
        archdsl.load(run)
    assert scratch.exists()
    archdsl.load(run)
    assert not scratch.exists()


def loss_with(setting):
    return lambda outputs, targets: (outputs, targets, setting)


def module_with(**settings):
    torch.manual_seed(0)
    return (
        nn.TransformerEncoderLayer(2, 1, 2, **settings) if "activation" in settings else nn.Conv2d(1, 1, 3, **settings)
    )


@pytest.mark.parametrize(
    "make",
    [
        lambda n: loss_with(n),
        lambda n: loss_with({"weights": [1, n]}),
        lambda n: loss_with(Namespace(beta=n)),
        lambda n: loss_with(np.array([n])),
        lambda n: loss_with(nn.CrossEntropyLoss(label_smoothing=n / 10)),
        lambda n: loss_with(loss_with(n)),
        lambda n: loss_with([F.l1_loss, F.mse_loss][n - 1]),
        lambda n: module_with(stride=n),
        lambda n: module_with(activation=["relu", "gelu"][n - 1]),
    ],
)
def test_a_loss_or_a_module_counts_by_every_setting_that_it_refers_to(make):
    assert object_digest(make(1)) == object_digest(make(1)) != object_digest(make(2))


def test_reset_without_pretrained_weights_is_refused(fit):
    with pytest.raises(ArchError, match="not given"):
        archdsl.load(fit(make_folder(Path("set"), 3)), reset="fc")


@pytest.mark.parametrize("function", ["load", "analyze", "resume", "predictor", "batches", "rank"])
def test_a_module_in_place_of_a_spec_gets_a_message(function):
    with pytest.raises(ArchError, match=r"(?s)not a Sequential.*from_module"):
        getattr(archdsl, function)(torch.nn.Sequential(torch.nn.ReLU()))


@pytest.fixture
def old(tmp_path):
    make_folder(tmp_path / "colours")
    for record in Path(shutil.copytree(FORMAT_1, "runs")).glob("*/run.json"):
        record.write_text(json.dumps(json.loads(record.read_text()) | {"data": str(tmp_path / "colours")}))


def test_a_finished_run_of_format_1_gives_what_it_gave(old, cli):
    (guess,) = archdsl.predictor("runs/finished")("colours/red/0.png")
    assert guess["predictions"][0] == {"class": "red", "probability": pytest.approx(0.9218046, rel=1e-5)}
    scores, last = (
        json.loads(cli("eval", "runs/finished", "--json").stdout),
        archdsl.resume("runs/finished").metrics()[-1],
    )
    assert (scores["samples"], scores["loss"]) == (6, pytest.approx(last["test_loss"], rel=1e-5))
    assert archdsl.load("runs/finished", best=True).head.bias.equal(
        load_file("runs/finished/best.safetensors")["head.bias"]
    )
    assert archdsl.compare("runs").rows[0]["test_error"] == 0
    options = {"optimize": False, "precision": "float32"}
    assert waiting("runs/finished/spec/old.arch", "colours", **options) == 0
    assert waiting("runs/finished/spec/old.arch", make_folder(Path("other/colours"), seed=1), **options) == 1


@pytest.mark.parametrize("name", ["killed", "killed_fast"])
def test_a_killed_run_of_format_1_ends_where_the_unbroken_one_did(old, fit, name):
    found, expected = (
        archdsl.resume(f"runs/{name}", device="cpu").weights(),
        load_file("runs/finished/weights.safetensors"),
    )
    # The batch norm cancels the bias before it, so Adam moves that by rounding errors alone.
    keys = [key for key in expected if key not in ("body.0.bias", "body.1.running_mean")]
    torch.testing.assert_close([found[key] for key in keys], [expected[key] for key in keys], atol=1e-4, rtol=1e-4)
    assert archdsl.compare(f"runs/{name}").rows[0]["epochs"] == 3
