"""`report`: one page on a run, which needs no network and runs no script."""

import io
import tempfile
from base64 import b64encode
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from html import escape
from pathlib import Path
from string import Template
from typing import Any

import numpy as np
import torch
from matplotlib import colormaps
from PIL import Image

from ..data.augment import Batch
from ..data.palettes import palette
from ..data.samples import SEGMENTATION, UNLABELLED, Samples
from ..emit.table import duration, html_table
from ..plots.confusion import draw_confusion
from ..plots.curves import draw_curves
from ..plots.scatter import draw_scatter
from ..probes.gradcam import GradCam, last_maps
from ..runs.measures import class_rows, totals
from ..tasks import Scores
from ..tasks.base import LOSS
from ..tasks.regression import Regression
from ..training.evaluation import Scorer
from ..training.hardware import choose_device
from ..training.inference import evaluate, preprocessing_of, scorer_of, split_of
from ..training.run import Run

WORST = 12
PICTURE_SIDE = 320

Pictures = list[tuple[str, np.ndarray]]  # with the caption of each


def _image_tag(png: bytes, description: str) -> str:
    return f'<img alt="{escape(description)}" src="data:image/png;base64,{b64encode(png).decode()}">'


def _plot(title: str, draw: Callable[[Path], None]) -> str:
    with tempfile.TemporaryDirectory() as folder:
        draw(path := Path(folder, "plot.png"))
        return f'<h2>{title}</h2><div class="plot">{_image_tag(path.read_bytes(), title)}</div>'


def _figure(caption: str, pixels: np.ndarray) -> str:
    image, file = Image.fromarray(pixels.round().astype(np.uint8)), io.BytesIO()
    image.thumbnail((PICTURE_SIDE, PICTURE_SIDE))
    image.save(file, "png")
    return f"<figure>{_image_tag(file.getvalue(), caption)}<figcaption>{escape(caption)}</figcaption></figure>"


def _viewable(batch: Batch, scorer: Scorer) -> np.ndarray:
    """The batch's one image as the network got it, in RGB from 0 to 255."""
    x = (batch.inputs[0][0].permute(1, 2, 0) * scorer.pipeline.std + scorer.pipeline.mean).numpy(force=True)
    if scorer.pipeline.preprocessing and scorer.pipeline.preprocessing.range:  # it may fill little of the range
        x = (x - x.min()) / max(np.ptp(x), 1e-30)
    return 255 * np.broadcast_to(x.clip(0, 1), (*x.shape[:2], 3))


def _with_masks(batch: Batch, scorer: Scorer) -> tuple[str, Pictures]:
    true = batch.labels[0].numpy(force=True)
    predicted = scorer.task.predictions(scorer.task.infer(scorer.forward, batch), 1)[0]["mask"]
    is_wrong = (predicted != true) & (true != UNLABELLED)
    share = is_wrong.sum() / max(1, (true != UNLABELLED).sum())
    # Large masks are shown by some of their pixels, since a blend of two classes' colours would be a third's.
    every = np.s_[:: (step := -(-max(true.shape) // PICTURE_SIDE)), ::step]
    small = Image.fromarray(_viewable(batch, scorer).round().astype(np.uint8)).resize(true[every].shape[::-1])
    image, colours = np.asarray(small).astype(float), palette()
    pictures = [
        ("image", image),
        ("true", 0.4 * image + 0.6 * colours[true[every]]),
        ("predicted", 0.4 * image + 0.6 * colours[predicted[every]]),
        ("wrong pixels", np.where(is_wrong[every][..., None], (230, 30, 30), 0.6 * image)),
    ]
    return f"<p>{share:.1%} of its labelled pixels are wrong</p>", pictures


def _with_heat(batch: Batch, label: np.ndarray, scorer: Scorer, cam: GradCam | None) -> tuple[str, Pictures]:
    task, image = scorer.task, _viewable(batch, scorer)
    scores = task.infer(scorer.forward, batch)
    pictures = [("as the network saw it", image)]
    if cam:
        score, subject = task.explained(scores, batch.labels)
        heat = cam(batch.inputs[0], lambda outputs: score(task.scores(outputs))).numpy(force=True)
        pictures.append((f"Grad-CAM for {subject}", 0.45 * image + 0.55 * 255 * colormaps["inferno"](heat)[..., :3]))
    texts = {"true": task.label_text(label), "predicted": task.text(task.predictions(scores, 3)[0])}
    return "".join(f"<p><b>{key}</b> {escape(text)}</p>" for key, text in texts.items()), pictures


@torch.no_grad()
def _worst(
    run: Run, scorer: Scorer, best: bool, samples: Samples, names: Sequence[str], losses: np.ndarray
) -> Iterator[str]:
    chosen = np.argsort(-np.nan_to_num(losses, nan=np.inf), kind="stable")[:WORST]
    store = scorer.task.store(samples.take(chosen), run.record.preprocessing, keeps=False)
    network, cam = run.program().network, None
    if scorer.task.name != SEGMENTATION and (layer := last_maps(network)):
        cam = GradCam(run.trained(network, best).to(scorer.task.device), network, layer)
    for place, index in enumerate(chosen):
        batch = next(scorer.batches(store, torch.tensor([place])))
        if scorer.task.name == SEGMENTATION:
            text, pictures = _with_masks(batch, scorer)
        else:
            text, pictures = _with_heat(batch, samples.labels[index], scorer, cam)
        figures = "".join(_figure(*picture) for picture in pictures)
        title = f'<h3 class="name">{escape(names[index])}</h3>'
        loss = f'<p class="muted">loss {losses[index]:.3f}</p>'
        yield f'<article>{title}<div class="pictures">{figures}</div>{text}{loss}</article>'


def _legend(classes: Sequence[str]) -> str:
    colours = palette()
    named = [*zip(classes, colours, strict=False), ("unlabelled", colours[UNLABELLED])]
    keys = (
        f'<span><i style="background:#{colour.tobytes().hex()}"></i>{escape(name)}</span>' for name, colour in named
    )
    return f'<p class="legend">{" ".join(keys)}</p>'


def _plots(run: Run, scorer: Scorer, scores: Scores) -> Iterator[str]:
    record, task = run.record, scorer.task
    if history := run.metrics():
        yield _plot("Curves", partial(draw_curves, {record.network: [(record.seed, history)]}))
    rows = class_rows(scores.per_class)
    yield f'<h2>Each {rows[0][0].lower()}</h2><div id="classes">{html_table(rows, range(1, len(rows[0])))}</div>'
    if scores.confusion is not None:
        yield _plot("Confusion matrix", partial(draw_confusion, scores.confusion, record.classes))
    if isinstance(task, Regression):
        true, predicted = (task.in_units(scores.observed[key]) for key in ("labels", "scores"))
        yield _plot("Predicted against true", partial(draw_scatter, true, predicted, record.classes))


def report_page(run: Run, data: Any, data_dir: Any, split: str | None, best: bool, device: str | None) -> str:
    preprocessing_of(run)
    split, samples, found = split_of(run, data, data_dir, split)
    scores, scorer = evaluate(run, samples, best, device), scorer_of(run, best, choose_device(device))
    record, history = run.record, run.metrics()
    names = samples.names(found.root) if found.root else [f"image {index} of {split}" for index in range(len(samples))]
    time = duration(sum(epoch["seconds"] for epoch in history))
    texts = {
        "title": f"{record.network} on {found.name}",
        "summary": f"{run.folder}: {scorer.task.title()}; {len(history)} of {record.recipe.epochs} epochs in {time}."
        f" Its {'best' if best else 'last'} weights on the {scores.samples:,} images of the {split} split:",
    }
    parts = {
        "totals": "".join(f"<div><b>{text}</b>{title}</div>" for title, text in totals(scores.metrics)),
        "plots": "\n".join(_plots(run, scorer, scores)),
        "legend": _legend(record.classes) if record.task == SEGMENTATION else "",
        "task": record.task,
        "worst": "\n".join(_worst(run, scorer, best, samples, names, scores.observed[LOSS])),
    }
    page = Template(Path(__file__).with_name("report.html").read_text(encoding="utf-8"))
    return page.substitute(parts | {name: escape(text) for name, text in texts.items()})
