"""Using a trained run: scoring a data set, and classifying images."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ..data.augment import Pipeline
from ..data.folders import images_in
from ..data.samples import TEST, TRAIN, VALIDATION, Samples
from ..data.splits import with_held_out
from ..data.store import Store
from ..diagnostics import error
from ..optimize import optimized
from .evaluation import Scorer, Scores
from .hardware import Team, advising_on_memory, choose_device
from .launch import data_of
from .run import Run

# For fewer images, loading the kernels takes longer than they save.
WORTH_OPTIMIZING = 500


def _scorer(run: Run, best: bool, device: torch.device, images: int) -> Scorer:
    program, model = run.trained(best=best)
    model, recipe = model.to(device), run.record.recipe
    model = optimized(model, program.network) if run.record.optimize and images >= WORTH_OPTIMIZING else model
    return Scorer(
        model, Pipeline(run.record.preprocessing, device), -(-recipe.batch // recipe.accumulate), recipe.test_flip
    )


def _store(run: Run, samples: Samples, device: torch.device) -> Store:
    return Store(samples, run.record.preprocessing.input, run.record.preprocessing.fit, device, keeps=False)


def evaluate(
    run: Run,
    data: Any = None,
    data_dir: Any = None,
    split: str | None = None,
    best: bool = False,
    device: str | None = None,
) -> tuple[str, Scores]:
    """The split's name and its scores. The default is the test split, then validation, then all that there is."""
    record, held_out = run.record, run.held_out()
    found = data_of(run, data, data_dir)
    # Only the run's own images are divided as they were for training. A moved copy still counts as its own.
    wanted = {name for names in held_out.values() for name in names}
    has_own = all(name in found.splits for name in record.recipe.splits) and tuple(found.classes) == record.classes
    if data is None or (
        wanted and has_own and found.root and wanted & {*found.splits[record.recipe.splits[0]].names(found.root)}
    ):
        found = with_held_out(found, record.recipe.splits, held_out)
    split = split or next(name for name in (TEST, VALIDATION, TRAIN, *found.splits) if name in found.splits)
    samples = found.split(split)
    # Classes are matched by name, since another folder may hold only some of them, and so number them otherwise.
    numbers = {name: number for number, name in enumerate(record.classes)}
    if unknown := [found.classes[label] for label in np.unique(samples.labels) if found.classes[label] not in numbers]:
        raise error("data", f"{found.name} has the class {unknown[0]!r}, which {run.folder} was not trained on")
    labels = np.array([numbers.get(name, -1) for name in found.classes])[samples.labels]
    with Team(choose_device(device)) as team, advising_on_memory(record.recipe.batch):
        store = _store(run, Samples(samples.items, labels), team.device)
        return split, _scorer(run, best, team.device, len(store)).score(store, team)


def predict(
    run: Run, images: Sequence[str | os.PathLike[str]], top: int = 5, best: bool = False, device: str | None = None
) -> list[dict[str, Any]]:
    """For each image, in files and at any depth in folders: its likeliest classes with their probabilities."""
    paths = []
    for given in map(Path, images):
        found = list(images_in(given)) if given.is_dir() else [given] * given.exists()
        if not found:
            raise error("image", f"{given} holds no images" if given.is_dir() else f"there is no file {given}")
        paths += found
    chosen, classes = choose_device(device), run.record.classes
    store = _store(run, Samples(paths, np.zeros(len(paths), dtype=np.int64)), chosen)
    rows: list[tuple[list[int], list[float]]] = []
    for scores, _ in _scorer(run, best, chosen, len(paths)).logits(store, torch.arange(len(paths))):
        likeliest = scores.softmax(1)[:, : len(classes)].topk(min(top, len(classes)))
        rows += zip(likeliest.indices.tolist(), likeliest.values.tolist(), strict=True)
    return [
        {
            "image": str(path),
            "predictions": [{"class": classes[i], "probability": p} for i, p in zip(*row, strict=True)],
        }
        for path, row in zip(paths, rows, strict=True)
    ]
