"""Each task learns, is scored as scikit-learn scores it, and works with every command."""

import csv
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
import torch.nn.functional as F
from photos import make_folder, make_scenes, make_table, save
from PIL import Image
from sklearn import metrics
from test_resume import LOOPBACK, assert_same_run, stop_at
from torch import nn
from torch.utils.data import TensorDataset
from torchvision.ops import sigmoid_focal_loss

import archdsl
from archdsl import ArchError
from archdsl.elaborate import bundled_specs, elaborate
from archdsl.runs.record import Outputs, Settings
from archdsl.runtime import main_output
from archdsl.tasks import TASKS
from archdsl.training import loop, predictor

LINEAR, PIXELWISE = "global_avgpool -> fc: linear(classes)", "conv(classes, 3, padding = 1)"


def data_for(task):
    if task == "segmentation":
        return make_scenes(Path("set"), 20, [(8, 8), (12, 20)]), PIXELWISE
    return (make_folder(Path("set")) if task == "classification" else make_table(Path("set"), task)), LINEAR


def scored(cli, run):
    """What `eval` says, and the module's outputs and the labels that it should say it of."""
    model, batches = archdsl.load(run), list(archdsl.batches(run, split="train"))
    scores = json.loads(cli("eval", run.folder, "--split", "train", "--json").stdout)
    return scores, torch.cat([model(x).detach() for x, _ in batches]), torch.cat([y for _, y in batches]).numpy()


def assert_figures(scores, overall, per_class):
    assert {name: scores[name] for name in overall} == pytest.approx(overall, rel=1e-4)
    for name, values in per_class.items():
        assert [own[name] for own in scores["per_class"].values()] == pytest.approx(list(values), rel=1e-4), name


def counted(true, predicted):
    figures = metrics.precision_recall_fscore_support(true, predicted, zero_division=0)
    return dict(zip(("precision", "recall", "f1"), figures, strict=False))


def test_classification_metrics(fit, cli):
    for number in range(40):
        save(f"set/{min(number % 9, 6)}/{number}.png", np.random.default_rng(number).integers(0, 256, (8, 8), np.uint8))
    scores, y, true = scored(cli, fit("set", "flatten -> linear(classes)", lr=0.003))
    overall = {
        "accuracy": metrics.accuracy_score(true, y.argmax(1)),
        "top5_accuracy": metrics.top_k_accuracy_score(true, y, k=5),
        "balanced_accuracy": metrics.balanced_accuracy_score(true, y.argmax(1)),
        "f1": metrics.f1_score(true, y.argmax(1), average="macro"),
        "loss": metrics.log_loss(true, y.double().softmax(1)),
    }
    assert_figures(scores, overall, counted(true, y.argmax(1)))


def test_segmentation_metrics(fit, cli):
    scores, y, true = scored(cli, fit(make_scenes(Path("set"), sizes=[(8, 8)]), PIXELWISE))
    predicted, true = y.argmax(1).numpy()[true != 255], true[true != 255]
    own, iou = counted(true, predicted), metrics.jaccard_score(true, predicted, average=None)
    overall = {"miou": iou.mean(), "pixel_accuracy": metrics.accuracy_score(true, predicted)}
    assert 0 < scores["miou"] < 1
    assert_figures(scores, overall, {"iou": iou, "dice": own.pop("f1"), **own})


def test_multilabel_metrics(fit, cli):
    path, steps = data_for("multilabel")
    for number in range(20):  # ties
        save(f"set/images/{number}.png", np.full((8, 8, 3), 20 * (number % 10), np.uint8))
    scores, y, true = scored(cli, fit(path, steps))
    precisions = metrics.average_precision_score(true, y, average=None)
    overall = {
        "map": precisions.mean(),
        "f1": metrics.f1_score(true, y > 0, average="macro"),
        "micro_f1": metrics.f1_score(true, y > 0, average="micro"),
    }
    assert len(y[:, 0].unique()) < len(y)
    assert_figures(scores, overall, {"average_precision": precisions, **counted(true, y > 0)})


def test_regression_metrics_are_in_the_files_own_units(fit, cli):
    path, steps = data_for("regression")
    run = fit(path, steps)
    scores = json.loads(cli("eval", run.folder, "--json").stdout)
    rows = {row[0]: row[1:] for row in csv.reader(path.read_text().splitlines())}
    names = run.held_out()["test"]
    true = np.array([rows[name] for name in names], float)
    predicted = [[*each["values"].values()] for each in archdsl.predictor(run)([path.parent / name for name in names])]
    functions = {"mae": metrics.mean_absolute_error, "rmse": metrics.root_mean_squared_error, "r2": metrics.r2_score}
    overall = {name: function(true, predicted) for name, function in functions.items()}
    assert_figures(scores, overall, {n: f(true, predicted, multioutput="raw_values") for n, f in functions.items()})
    np.testing.assert_allclose(archdsl.load(run)(next(archdsl.batches(run))[0]).detach(), predicted, rtol=1e-5)


@pytest.mark.parametrize(
    ("task", "figure"),
    [("classification", "accuracy"), ("segmentation", "miou"), ("multilabel", "map"), ("regression", "r2")],
)
def test_a_task_learns_and_works_with_every_command(fit, cli, task, figure):
    data, steps = data_for(task)
    run = fit(data, steps, {"validation": 0.15, "test_flip": True}, epochs=8, lr=0.1)
    assert run.record.task == task and run.metrics()[-1][f"test_{figure}"] > 0.9
    assert re.search("Test (error|mIoU|mAP|MAE)", cli("compare", run.folder).stdout)
    assert archdsl.rank(run, at="output", split="train").images > 10
    cli("plot", run.folder, "--x", "parameters", "-o", "plot.svg")
    options = {"set": {"train.validation": 0.15, "train.test_flip": True}, "epochs": 8, "batch": 8, "lr": 0.1}
    planned = archdsl.sweep("net.arch", data, seeds=2, out="runs", optimize=False, dry_run=True, **options)
    assert len(planned.waiting()) == 1

    image = next(Path("set").glob("[ir]*/0.png"))
    (shown,) = json.loads(cli("predict", run.folder, image, "--best", "--json", "-o", "out.csv").stdout)
    predict = archdsl.predictor(run, best=True)
    assert predict(image) == [shown] and predict([Image.open(image)]) == [shown]
    (row,) = csv.DictReader(Path("out.csv").read_text().splitlines())
    assert row["image"] == str(image) and len(row) > 2

    cli("export", run.folder, "--best", "--preprocess", "-o", "net.pt2")
    about = {"classes": ""}
    (y,) = torch.export.load("net.pt2", extra_files=about).module()(torch.tensor(np.array(Image.open(image)))[None])
    assert json.loads(about["classes"]) == predict.classes
    if task == "segmentation":
        assert (y.argmax(0).numpy() == predict.masks(image)[0]).all()
    else:
        values = shown.get("values") or {each["class"]: each["probability"] for each in shown["predictions"]}
        assert y.tolist() == pytest.approx([values[name] for name in predict.classes], rel=1e-5)


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
def test_onnxruntime_and_the_manuals_resize_give_what_predict_gives(fit, cli, dtype):
    for number, size in enumerate([(30, 40), (50, 33)] * 3):
        pixels = np.random.default_rng(number).integers(
            0, 100 + 25 * number, size + ((3,) if dtype is np.uint8 else ())
        )
        save(f"set/{number % 2}/{number}.png", pixels.astype(dtype))
    run = fit("set", "flatten -> linear(classes)", {"preprocess": "center_crop(87.5%)"}, lr=0.003)
    cli("export", run.folder, "--preprocess", "-o", "net.onnx")
    manual = (Path(__file__).parents[1] / "docs/using.md").read_text()
    names = {}
    exec(re.search(r"```py\n(.*?)```", manual, re.DOTALL)[1], names)
    session = onnxruntime.InferenceSession("net.onnx")
    for path in Path("set").glob("*/*"):
        expected = {each["class"]: each["probability"] for each in archdsl.predictor(run)(path)[0]["predictions"]}
        assert names["predict"](session, path) == pytest.approx(expected, abs=2e-3)


def test_predicted_masks_have_their_images_sizes_and_read_back_as_a_data_set(fit, cli):
    data, steps = data_for("segmentation")
    (data / "classes.txt").write_text("sky\nroad 2\ncar")
    run = fit(data, steps, {"preprocess": "stretch"})
    (data / "images").rename("images")
    cli("predict", run.folder, "images", "-o", "masks")
    assert "already exists" in cli("predict", run.folder, "images", "-o", "images", code=1).output
    Path("again").mkdir()
    for name in ("masks/classes.txt", "images", "masks"):
        Path(name).rename(Path("again", Path(name).name))
    for path in Path("again").glob("*/*"):
        path.rename(path.with_stem(f"new{path.stem}"))
    assert json.loads(cli("eval", run.folder, "--data", "again", "--json").stdout)["pixel_accuracy"] == 1


def losses_of(task, loss, scores, labels, weights=()):
    recipe = elaborate("lenet", {"train.loss": loss}).recipe
    settings = Settings.model_construct(classes=("a", "b", "c"), recipe=recipe, digests={})
    return TASKS[task](settings, Outputs(class_weights=weights), scores.device).losses(scores, labels, True)


def test_losses_equal_their_definitions():
    torch.manual_seed(0)
    y, labels, flags, weights = torch.randn(5, 3), torch.arange(5) % 3, torch.rand(5, 3).round(), (0.5, 1.0, 3.0)
    p, weight = y.softmax(1)[range(5), labels], torch.tensor(weights)
    maps, masks = torch.randn(2, 3, 4, 4), torch.tensor([[0, 1, 1, 255], [2, 2, 2, 2]])[:, None].repeat(1, 4, 1)

    def dice(number, label):
        chances, true = (
            maps[number].softmax(0)[label][masks[number] != 255],
            masks[number][masks[number] != 255] == label,
        )
        return 2 * chances[true].sum() / (chances.sum() + true.sum())

    by_image = torch.stack([F.cross_entropy(maps[[n]], masks[[n]], ignore_index=255) for n in (0, 1)])
    dices = torch.stack([1 - (dice(0, 0) + dice(0, 1)) / 2, 1 - dice(1, 2)])
    cases = [
        (("classification", "cross_entropy", y, labels, weights), F.cross_entropy(y, labels, weight, reduction="none")),
        (("classification", "focal(1.5)", y, labels), -((1 - p) ** 1.5) * p.log()),
        (("classification", "bce", y, labels), nn.BCELoss(reduction="none")(y.sigmoid(), torch.eye(3)[labels]).sum(1)),
        (("multilabel", "bce", y, flags, weights), nn.BCEWithLogitsLoss(reduction="none", pos_weight=weight)(y, flags).mean(1)),
        (("multilabel", "focal", y, flags), sigmoid_focal_loss(y, flags, alpha=-1).mean(1)),
        (("regression", "mse", y, flags), F.mse_loss(y, flags, reduction="none").mean(1)),
        (("regression", "mae", y, flags), F.l1_loss(y, flags, reduction="none").mean(1)),
        (("regression", "huber", y, flags), F.smooth_l1_loss(y, flags, reduction="none").mean(1)),
        (("segmentation", "cross_entropy", maps, masks), by_image),
        (("segmentation", "dice", maps, masks), dices),
        (("segmentation", "dice(cross_entropy = 0.5)", maps, masks), dices + by_image / 2),
    ]  # fmt: skip
    for arguments, expected in cases:
        torch.testing.assert_close(losses_of(*arguments), expected, msg=str(arguments[:2]))


@pytest.mark.parametrize(
    ("recipe", "share"),
    [
        ({}, 0.1),
        ({"class_weights": "balanced"}, 0.5),
        ({"class_weights": "sqrt"}, 0.25),
        ({"sampling": "balanced"}, 0.5),
    ],
)
def test_weights_and_sampling_even_out_the_classes(fit, recipe, share):
    """Blank images leave only the classes' shares to learn."""
    data = TensorDataset(torch.zeros(200, 1, 1, 1), torch.arange(200) < 20)
    run = fit((data, data), LINEAR, {**recipe, "optimizer": "sgd"}, epochs=12, batch=200, lr=2.0)
    assert archdsl.load(run).fc.bias.softmax(0)[1].item() == pytest.approx(share, abs=0.03)


def test_early_stopping(fit):
    data = make_folder(Path("set"))
    with pytest.raises(ArchError, match="validation"):
        fit(data, LINEAR, {"patience": 2})
    seen = []
    run = fit(data, LINEAR, {"patience": 2, "validation": 0.2}, epochs=30, lr=0.3, on_epoch=seen.append)
    best = max(run.metrics(), key=lambda epoch: epoch["val_accuracy"])
    assert seen == run.metrics() and len(seen) == best["epoch"] + 2 < 30
    assert run.is_finished() and archdsl.resume(run).metrics() == seen


@pytest.mark.parametrize(
    ("task", "steps", "recipe", "message"),
    [
        ("segmentation", "conv(classes, 3)", {}, "at the input's size"),
        ("segmentation", PIXELWISE, {"preprocess": "center_crop"}, "doesn't suit"),
        ("segmentation", PIXELWISE, {"sampling": "balanced"}, "whole images"),
        ("multilabel", f"{LINEAR} -> softmax", {}, "ends in a softmax"),
        ("regression", LINEAR, {"loss": "dice"}, "use mse, mae, huber"),
        ("classification", LINEAR, {"task": "regression"}, "laid out for classification"),
        ("classification", LINEAR, {"class_weights": {"rde": 2}}, "did you mean 'red'"),
    ],
)
def test_what_doesnt_suit_a_task_is_refused(fit, task, steps, recipe, message):
    with pytest.raises(ArchError, match=message):
        fit(data_for(task)[0], steps, recipe)


def test_regression_leaves_out_a_bundled_classifiers_augmentation_but_not_the_users(fit, spec):
    mine = "from 'resnet20.arch' import ResNet20\nnetwork Mine = ResNet20(units = 1)\n"
    data = make_table(Path("set"), "regression", 10)
    recipe = fit(data, spec(mine)).record.recipe
    assert (recipe.augment, recipe.clip) == ((), 1)
    recipe = fit(data, spec(mine + "train Mine { augment = [flip] }"), {"clip": None}).record.recipe
    assert ([step.kind for step in recipe.augment], recipe.clip) == (["flip"], None)


@pytest.mark.parametrize("task", ["regression", "multilabel"])
def test_numbers_and_tags_see_an_images_edges_unless_the_user_crops(fit, spec, task):
    mine = "from 'resnet.arch' import ResNet\nnetwork Mine = ResNet(depths = [1])\n"
    data, wide = make_table(Path("set"), task, 10), Image.new("RGB", (64, 8))
    wide.paste((255, 255, 255), (0, 0, 16, 8))
    for text, sees_edge in ((mine, True), (mine + "train Mine { preprocess = center_crop }", False)):
        pixels = archdsl.predictor(fit(data, spec(text), {"augment": "[]"}, epochs=1)).transform(wide)
        assert bool(pixels[0].std() > 0.1) == sees_edge


def test_a_bounded_output_learns_its_targets_as_they_are(fit):
    x = torch.randn(40, 1, 1, 1, generator=torch.Generator().manual_seed(0))
    run = fit(
        TensorDataset(x, x.sigmoid().flatten()), f"{LINEAR} -> sigmoid", {"task": "regression"}, epochs=20, lr=0.1
    )
    assert run.metrics()[-1]["test_r2"] > 0.95


@pytest.mark.parametrize(
    ("steps", "is_in_weights"),
    [
        (LINEAR, True),
        ("conv(2, 1) -> relu -> conv(classes, 1) -> global_avgpool", True),
        ("global_avgpool -> linear(classes, bias = false)", False),
        (f"{LINEAR} -> leaky_relu", False),
    ],
)
def test_every_form_of_a_regressions_module_gives_the_files_own_units(fit, always_fast, steps, is_in_weights):
    run = fit(make_table(Path("set"), "regression", 10), steps)
    predict, image = archdsl.predictor(run), "set/images/0.png"
    x, expected = predict.transform(image)[None], torch.tensor([[*predict(image)[0]["values"].values()]])
    models = [predict.model, archdsl.load(run), archdsl.optimize(archdsl.load(run, optimize=True), inference=True)]
    if is_in_weights:
        models.append(archdsl.load("net.arch"))
        models[-1].load_state_dict(archdsl.load(run).state_dict())
    for y in (*(model(x) for model in models), archdsl.features(run, "output")(x)["output"]):
        torch.testing.assert_close(y, expected, rtol=1e-5, atol=1e-5)
    assert archdsl.features(run, "global_avgpool")(x)


def test_a_predictor_takes_the_fast_path_for_many_images(fit, always_fast, monkeypatch):
    monkeypatch.setattr(predictor, "WORTH_OPTIMIZING", 3)
    data = make_folder(Path("set"), 3)
    predict = archdsl.predictor(fit(data, LINEAR, optimize=True), device="cpu")
    (alone,) = predict(data / "blue/0.png")
    assert "not optimised" in archdsl.explain(predict.scorer.model)
    assert predict(data)[0]["predictions"][0] == pytest.approx(alone["predictions"][0])
    assert "fused" in archdsl.explain(predict.scorer.model)


def test_a_stopped_segmentation_run_resumes_to_the_same_bits(fit, monkeypatch):
    data, steps = data_for("segmentation")[0], f"conv(4, 1) -> batchnorm -> dropout(0.2) -> {PIXELWISE}"
    recipe = {"augment": "[random_resized_crop, flip, translate(1)]", "validation": 0.1, "loss": "dice(1)"}
    fit(data, steps, recipe, epochs=3, out="whole")
    stop_at(monkeypatch, (6,))
    with pytest.raises(KeyboardInterrupt):
        fit(data, steps, recipe, epochs=3, out="broken")
    archdsl.resume("broken", device="cpu")
    assert_same_run("whole", "broken")


TOGETHER = """
import torch, archdsl
from archdsl.training.loop import Trainer
Trainer._draw = lambda trainer: None
torch.distributed.init_process_group("gloo")
for task, data in {}.items():
    recipe = {{"train.optimizer": "sgd", "train.augment": "[translate(1)]"}}
    archdsl.train(f"{{task}}.arch", data, set=recipe, out=f"shared/{{task}}", epochs=2, batch=7, lr=0.03, optimize=False, precision="float32", device="cpu")
"""


def test_two_processes_give_one_processs_metrics(fit, spec):
    data = {task: str(make_table(Path(task), task, 23)) for task in ("multilabel", "regression")}
    data["segmentation"] = str(make_scenes(Path("segmentation"), 15, [(8, 8), (12, 20)]))
    for task in data:
        spec(
            f"network N(input = 3x8x8, classes = 2) {{ {PIXELWISE if task == 'segmentation' else LINEAR} }}",
            f"{task}.arch",
        )
    Path("together.py").write_text(TOGETHER.format(data))
    shared = {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "29610", "GLOO_SOCKET_IFNAME": LOOPBACK}
    processes = [subprocess.Popen([sys.executable, "together.py"], env=os.environ | shared | {"RANK": r}) for r in "01"]
    assert [process.wait() for process in processes] == [0, 0]
    for task, place in data.items():
        alone = fit(place, f"{task}.arch", {"optimizer": "sgd", "augment": "[translate(1)]"}, epochs=2, batch=7)
        found, expected = archdsl.resume(f"shared/{task}").metrics()[-1], alone.metrics()[-1]
        keys = [key for key in expected if key.startswith(("train", "test"))]
        assert [found[key] for key in keys] == pytest.approx([expected[key] for key in keys], rel=1e-4)


def pair_loss(outputs, targets):
    return F.binary_cross_entropy_with_logits(outputs[:, 0], targets)


@pytest.mark.parametrize("form", [lambda a, b, y: (a, b, y), lambda a, b, y: ({"b": b, "a": a}, float(y))])
def test_a_loss_of_ones_own_equals_a_plain_loop(fit, spec, form):
    path = spec("network N(input = {'a': 2x5, 'b': 2x5}) { sub [@a, @b] -> flatten -> linear(1) }")
    a, b, y = torch.randn(9, 2, 7), torch.randn(9, 2, 7), torch.rand(9)
    items = list(map(form, a, b, y))
    recipe = {"optimizer": "sgd", "schedule": "constant", "accumulate": 2}
    run = fit({"train": items, "val": items[:4]}, path, recipe, loss=pair_loss, epochs=3, batch=9, lr=0.5)
    torch.manual_seed(0)
    model = archdsl.load(path, input={"a": (2, 7), "b": (2, 7)})
    optimizer = torch.optim.SGD(model.parameters(), 0.5)
    for epoch in run.metrics():
        optimizer.zero_grad()
        (loss := pair_loss(model(a, b), y)).backward()
        optimizer.step()
        expected = [loss.item(), pair_loss(model(a[:4], b[:4]), y[:4]).item()]
        assert [epoch["train_loss"], epoch["val_loss"]] == pytest.approx(expected, rel=1e-4)
    torch.testing.assert_close(archdsl.load(run).state_dict(), model.state_dict())
    assert "Val loss" in str(archdsl.compare(run))


def test_a_plain_module_trains_in_place_and_resumes(fit, monkeypatch):
    def module():
        torch.manual_seed(0)
        shared = nn.Conv2d(3, 3, 3)
        return nn.Sequential(shared, nn.BatchNorm2d(3), shared, nn.Flatten(), nn.Linear(48, 3), nn.Softmax(1))

    data, model = make_folder(Path("set")), module()
    run = fit(data, model, {"validation": 0.1}, epochs=3, out="whole")
    assert run.metrics()[-1]["test_accuracy"] == 1
    torch.testing.assert_close(model.state_dict(), run.weights())
    assert archdsl.predictor(run)(data / "red/0.png")[0]["predictions"][0]["class"] == "red"
    assert archdsl.compare("whole").rows[0]["parameters"] == 237 and "Sequential" in str(archdsl.compare("whole"))
    stop_at(monkeypatch, (4,))
    with pytest.raises(KeyboardInterrupt):
        fit(data, module(), {"validation": 0.1}, epochs=3, out="broken")
    for function, message in ((archdsl.resume, "model=..."), (archdsl.load, "holds no spec")):
        with pytest.raises(ArchError, match=message):
            function("broken")
    archdsl.resume("broken", model=module(), device="cpu")
    assert_same_run("whole", "broken")


def test_a_dataset_of_images_and_masks(fit):
    masks = torch.randint(0, 2, (10, 6, 6))
    run = fit(TensorDataset(masks[:, None].float(), masks), "conv(1, 1)", {"task": "segmentation"}, epochs=8, lr=0.5)
    assert run.metrics()[-1]["test_miou"] == 1


@pytest.mark.parametrize(
    ("loss", "message"),
    [(lambda y, _: y, "one value"), (lambda y, _: y.sum().detach(), "no gradient"), ("focal", "train.loss")],
)
def test_a_faulty_loss_gets_a_message(fit, loss, message):
    with pytest.raises(ArchError, match=message):
        fit(TensorDataset(torch.randn(9, 3, 2, 2)), LINEAR, loss=loss)


# Few and narrow layers, where a spec can have them.
SLIM = {
    "convnext": {"depths": [1] * 4, "width": 8},
    "deeplab": {"backbone": "ResNet(depths = [1, 1, 1, 1])"},
    "resnet_unet": {"widths": [8] * 4},
    "unet": {"width": 4},
    "vit": {"width": 24, "depth": 2},
    "swin": {"depths": [2, 2], "width": 24},
    **{name: {"depths": [1] * 4} for name in ("resnet", "resnet50", "resnext50", "se_resnet50")},
    **{name: {"depths": [2] * 3} for name in ("densenet", "densenet121", "densenet_bc100")},
}


@pytest.mark.parametrize("name", [name for name in bundled_specs() if name != "blocks"])
def test_every_bundled_spec_trains(fit, monkeypatch, name):
    monkeypatch.setattr(loop, "save_tensors", lambda *arguments: None)
    network, side = elaborate(name).network, 64 if name == "alexnet" else 32
    options = {"set": SLIM.get(name, {}), "batch": 4, "lr": 1e-3, "recipe": {"optimizer": "sgd"}}
    if name in ("siamese", "tcn", "vae"):
        items = TensorDataset(*(torch.rand(3, *network.shapes[x].dims) for x in network.inputs.values()))
        run = fit(items, name, loss=lambda y, _: main_output(y).square().mean(), **options)
    elif network.output_shape.rank == 3:
        run = fit(make_scenes(Path("set"), 3, [(side, side)]), name, **options)
    else:
        run = fit(make_folder(Path("set"), 2, ["blue", "red"], [(side, side)]), name, **options)
    (epoch,) = run.metrics()
    assert epoch["step"] == 1 and epoch["train_loss"] > 0
