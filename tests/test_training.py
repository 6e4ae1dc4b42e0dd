import json
import shutil

import pytest
import torch
import torch.nn.functional as F
from comparing import gap
from photos import TINY, make_folder
from safetensors.torch import load_file
from torch.utils.data import TensorDataset

import archdsl
from archdsl import ArchError
from archdsl.fastpath.cpu.regions import Region
from archdsl.ir.recipe import Cosine, OneCycle, Steps
from archdsl.training import loop, step
from archdsl.training.schedule import Timeline, rate_factor


@pytest.fixture
def train(spec, tmp_path, always_fast):
    path, folder = spec(TINY, "tiny.arch"), make_folder(tmp_path / "colours")
    return lambda data=folder, **options: archdsl.train(path, data, **{"quiet": True, "device": "cpu", **options})


def test_the_main_job(cli, spec, tmp_path, always_fast):
    spec(TINY, "parts/base.arch")
    path = spec("from 'parts/base.arch' import Tiny\nnetwork Mine = Tiny", "mine.arch")
    photos = make_folder(tmp_path / "photos", sizes=[(9, 12), (20, 8)])
    assert "runs/mine-1: test accuracy 100.00%" in cli("train", path, "--data", photos, "--epochs", 8).stdout
    # The run must stand alone.
    shutil.rmtree(tmp_path / "parts")
    path.unlink()
    run = (tmp_path / "runs/mine-1").rename(tmp_path / "moved")
    metrics = [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]
    assert [epoch["epoch"] for epoch in metrics] == list(range(1, 9))
    assert metrics[-1]["train_loss"] < metrics[0]["train_loss"] and metrics[0]["images_per_second"] > 0
    scores = json.loads(cli("eval", run, "--json").stdout)
    assert (scores["samples"], scores["accuracy"], scores["per_class"]["red"]["samples"]) == (6, 1, 2)
    assert scores["loss"] == pytest.approx(metrics[-1]["test_loss"], rel=1e-3)
    assert (run / "curves.png").exists() and (run / "confusion.png").exists()
    guesses = json.loads(cli("predict", run, photos / "red", photos / "blue/0.png", "--json").stdout)
    assert [each["predictions"][0]["class"] for each in guesses] == ["red"] * 10 + ["blue"]
    model = archdsl.load(run)
    assert not model.training
    assert model.state_dict().keys() == load_file(run / "weights.safetensors").keys()


def test_eval_matches_classes_by_name_and_never_scores_training_images(cli, train, tmp_path):
    run = train(epochs=8)
    other = make_folder(tmp_path / "other", 3, classes=["red"]).joinpath("red")
    for path in list(other.iterdir()):
        path.rename(path.with_stem(f"new{path.stem}"))
    scores = json.loads(cli("eval", run.folder, "--data", other.parent, "--json").stdout)
    assert (scores["samples"], scores["accuracy"]) == (3, 1)
    moved = (tmp_path / "colours").rename(tmp_path / "elsewhere")
    assert json.loads(cli("eval", run.folder, "--data", moved, "--json").stdout)["samples"] == 6


def test_a_run_is_never_overwritten(train):
    assert [str(train(epochs=1).folder) for _ in range(2)] == ["runs/tiny-1", "runs/tiny-2"]
    with pytest.raises(ArchError, match="already exists"):
        train(out="runs/tiny-1")


def test_a_newer_format_is_refused(train):
    record = train(epochs=1).folder / "run.json"
    record.write_text(json.dumps(json.loads(record.read_text()) | {"format": 99}))
    with pytest.raises(ArchError, match="upgrade archdsl"):
        archdsl.load(record.parent)


@pytest.mark.parametrize("optimize", [False, True])
@pytest.mark.parametrize("accumulate", [1, 3])
def test_the_trainer_equals_a_plain_loop(spec, always_fast, optimize, accumulate):
    path = spec(
        "network N(input = 2x4x4, classes = 3) { a: conv(5, 3, padding = 1) -> relu -> flatten -> b: linear(classes) }"
    )
    x, y = torch.randn(13, 2, 4, 4), torch.arange(13) % 3
    recipe = {"optimizer": "sgd(0.1, 0.9, true, 0.01)", "schedule": "steps([50%])", "clip": 0.5, "label_smoothing": 0.1}
    recipe |= {"normalize": "none", "lr_scale": {"a": 0.5}, "accumulate": accumulate, "average": 0.2}
    data = (TensorDataset(x, y),) * 2
    run = archdsl.train(
        path,
        data,
        epochs=4,
        batch=13,
        seed=5,
        optimize=optimize,
        device="cpu",
        precision="float32",
        set={f"train.{k}": v for k, v in recipe.items()},
    )
    torch.manual_seed(5)
    model = archdsl.load(path)
    groups = [{"params": model.a.parameters(), "lr": 0.05}, {"params": model.b.parameters()}]
    optimizer = torch.optim.SGD(groups, 0.1, 0.9, nesterov=True, weight_decay=0.01)
    schedule = torch.optim.lr_scheduler.MultiStepLR(optimizer, [2])
    average = [p.detach().clone() for p in model.parameters()]
    for epoch, decay in zip(run.metrics(), (0.1, 2 / 11, 0.2, 0.2), strict=True):
        optimizer.zero_grad()
        loss = F.cross_entropy(model(x), y, label_smoothing=0.1)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
        schedule.step()
        average = [decay * old + (1 - decay) * new for old, new in zip(average, model.parameters(), strict=True)]
        assert epoch["train_loss"] == pytest.approx(loss.item(), rel=1e-4)
    assert gap(list(archdsl.load(run).parameters()), average) < 1e-5


def test_schedules():
    def rates(schedule):
        return [round(rate_factor(schedule, step, Timeline(2, 8)), 3) for step in range(8)]

    assert rates(Steps(at=(0.5, 3), factor=0.1)) == [1, 1, 1, 1, 0.1, 0.1, 0.01, 0.01]
    assert rates(Cosine(warmup=1)) == [0.5, 1, 1, 0.933, 0.75, 0.5, 0.25, 0.067]
    assert rates(OneCycle(warmup=0.5)) == [0.25, 0.5, 0.75, 1, 1, 0.75, 0.5, 0.25]


def test_a_lone_last_sample_joins_the_batch_before():
    assert loop.batch_sizes(9, 4, 2) == [4, 5]
    assert loop.batch_sizes(10, 4, 2) == [4, 4, 2]
    assert loop.batch_sizes(3, 4, 2) == [3]


def test_the_best_weights_are_chosen_on_validation_alone(train):
    assert not (train(epochs=1).folder / "best.safetensors").exists()
    run = train(set={"train.validation": 0.2})
    best = max(run.metrics(), key=lambda epoch: epoch["val_accuracy"])
    assert run.weights(best=True)["body.4.num_batches_tracked"] == best["step"] < run.metrics()[-1]["step"]


def test_fine_tuning(cli, train, tmp_path):
    first = train()
    two = make_folder(tmp_path / "two", classes=["red", "green"], sizes=[(16, 16)])
    with pytest.raises(ArchError, match=r"(?s)head.weight is \(3, 20\) in the weights.*--reset head"):
        train(two, pretrained=first.folder / "weights.safetensors")
    with pytest.raises(ArchError, match="did you mean 'head'"):
        train(two, pretrained=str(first.folder), reset="haed")
    result = cli(
        "train",
        "tiny.arch",
        "--data",
        two,
        "--pretrained",
        first.folder,
        "--reset",
        "head",
        "--set",
        "train.freeze=['body']",
        "--out",
        "second",
    )
    assert "afresh: head.weight, head.bias" in result.stderr
    second = load_file("second/weights.safetensors")
    assert all(second[key].equal(value) for key, value in first.weights().items() if key.startswith("body"))
    assert json.loads((tmp_path / "second/run.json").read_text())[
        "preprocessing"
    ] == first.record.preprocessing.model_dump(mode="json")


def test_a_weights_file_is_never_unpickled(train, tmp_path):
    weights = train(epochs=1).weights()
    torch.save({"state_dict": {f"module.{key}": value for key, value in weights.items()}}, "wrapped.pt")
    assert (
        train(epochs=1, pretrained="wrapped.pt", set={"train.freeze": ["head"]})
        .weights()["head.bias"]
        .equal(weights["head.bias"])
    )
    torch.save({"anything": tmp_path}, "object.pt")
    with pytest.raises(ArchError, match="isn't safe"):
        train(pretrained="object.pt")


def test_divergence_keeps_the_last_good_checkpoint(train, monkeypatch):
    monkeypatch.setattr(loop, "rate_factor", lambda schedule, step, *rest: 1e38 if step > 5 else 1)
    with pytest.raises(ArchError, match=r"(?s)no longer finite.*--lr 0.01"):
        train(out="run")
    assert all(tensor.isfinite().all() for tensor in load_file("run/checkpoint.safetensors").values())


def test_out_of_memory_names_a_batch_to_try(train, monkeypatch):
    monkeypatch.setattr(step.Step, "_loss", lambda *arguments: torch.empty(2**60, dtype=torch.uint8))
    with pytest.raises(ArchError, match="--batch 4"):
        train(batch=8)


def test_a_faulty_fast_path_is_not_used(train, monkeypatch, capsys):
    backward = Region.run_backward
    monkeypatch.setattr(
        Region, "run_backward", lambda *arguments: [g if g is None else -g for g in backward(*arguments)]
    )
    found = train(quiet=False, epochs=1).weights()
    assert "the plain one is used" in capsys.readouterr().err
    assert gap(found.values(), train(epochs=1, optimize=False).weights().values()) < 1e-3


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_mixed_precision_learns(train, precision):
    assert train(precision=precision, epochs=8).metrics()[-1]["test_accuracy"] == 1


def test_tensorboard(train):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    run = train(epochs=3, tensorboard=True)
    logged = EventAccumulator(str(run.folder / "tensorboard")).Reload().Scalars("train_loss")
    assert [event.value for event in logged] == pytest.approx([epoch["train_loss"] for epoch in run.metrics()])


def test_a_network_must_suit_the_datas_task(net):
    with pytest.raises(ArchError, match="6 classes for classification, but the network's output is 2x32x32"):
        archdsl.train(net("conv(2, 1)"), "shapes")
