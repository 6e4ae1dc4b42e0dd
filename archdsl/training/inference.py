"""Running a network on images: to score it, to classify them, or to look inside it."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ..data.augment import Pipeline
from ..data.catalog import open_data
from ..data.folders import images_in
from ..data.samples import TRAIN, Samples
from ..data.splits import with_held_out
from ..data.store import Store, survey
from ..diagnostics import error
from ..elaborate import Program
from ..ir.recipe import Preprocessing
from ..runtime import build
from .distributed import Distributed
from .evaluation import Scorer, Scores
from .fitting import Request, data_of, fitted, implied_input, preprocess, takes_one_image, unfitted
from .hardware import advising_on_memory, choose_device, seeded, tuned_process
from .run import Run

# For fewer images, loading the kernels takes longer than they save.
WORTH_OPTIMIZING = 500
CPU = torch.device("cpu")


def _scorer(run: Run, best: bool, device: torch.device, images: int) -> Scorer:
    network = run.program().network
    model, recipe = run.trained(network, best).to(device), run.record.recipe
    if run.record.optimize and images >= WORTH_OPTIMIZING:
        from ..fastpath import optimized

        model = optimized(model, network)
    return Scorer(model, Pipeline(run.record.preprocessing, device), recipe.images_at_once(), recipe.test_flip)


def _store(preprocessing: Preprocessing, samples: Samples, device: torch.device) -> Store:
    return Store(samples, preprocessing.input, preprocessing.fit, device, keeps=False)


def split_of(run: Run, data: Any, data_dir: Any, split: str | None) -> tuple[str, Samples]:
    """The split's name, and its images with the run's own class numbers."""
    record, held_out = run.record, run.held_out()
    found = data_of(run, data, data_dir)
    # Only the run's own images are divided as they were for training. A moved copy still counts as its own.
    wanted = {name for names in held_out.values() for name in names}
    has_own = all(name in found.splits for name in record.recipe.splits) and tuple(found.classes) == record.classes
    if data is None or (
        wanted and has_own and found.root and wanted & {*found.splits[record.recipe.splits[0]].names(found.root)}
    ):
        found = with_held_out(found, record.recipe, held_out)
    split = split or found.split_to_score()
    samples = found.split(split)
    # Classes are matched by name, since another folder may hold only some of them, and so number them otherwise.
    numbers = {name: number for number, name in enumerate(record.classes)}
    if unknown := [found.classes[label] for label in np.unique(samples.labels) if found.classes[label] not in numbers]:
        raise error("data", f"{found.name} has the class {unknown[0]!r}, which {run.folder} was not trained on")
    labels = np.array([numbers.get(name, -1) for name in found.classes])[samples.labels]
    return split, Samples(samples.items, labels)


def prepared(samples: Samples, preprocessing: Preprocessing, batch: int) -> Iterator[tuple[Tensor, Tensor]]:
    """Batches of normalised images and of labels, on the CPU."""
    pipeline = Pipeline(preprocessing, CPU)
    for images, labels in _store(preprocessing, samples, CPU).batches(torch.arange(len(samples)).split(batch)):
        yield pipeline(images, labels).x.contiguous(), labels


def untrained(request: Request, split: str | None, images: int) -> tuple[Program, nn.Module, Samples, Preprocessing]:
    """A spec's network with its first weights, some images for it, and a normalisation that suits those."""
    alone = unfitted(request)
    if not takes_one_image(alone.network):
        raise error("task", f"{alone.network.name} takes {alone.network.ends[0]}, and not one image")
    if request.data is None:
        raise error("data", "a spec has no images of its own", hint="give --data (try --data shapes)")
    found = open_data(request.data, request.data_dir)
    samples = found.split(split or found.split_to_score()).some(images)
    program = fitted(request, alone, found, implied_input(survey([samples]), alone.network))
    with seeded(request.seed, CPU):
        model = build(program.network)
    unaugmented = program._replace(recipe=program.recipe.model_copy(update={"augment": ()}))
    return program, model, samples, preprocess(unaugmented, replace(found, splits={TRAIN: samples}), None, CPU)[0]


@tuned_process()
def evaluate(
    run: Run,
    data: Any = None,
    data_dir: Any = None,
    split: str | None = None,
    best: bool = False,
    device: str | None = None,
) -> tuple[str, Scores]:
    split, samples = split_of(run, data, data_dir, split)
    with Distributed(choose_device(device)) as distributed, advising_on_memory(run.record.recipe.batch):
        store = _store(run.record.preprocessing, samples, distributed.device)
        return split, _scorer(run, best, distributed.device, len(store)).score(store, distributed)


@tuned_process()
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
    store = _store(run.record.preprocessing, Samples(paths, np.zeros(len(paths), dtype=np.int64)), chosen)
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
