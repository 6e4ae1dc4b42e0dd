"""The preprocessing of a run, and the stores that its batches come from."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import nn

from ..data.augment import Pipeline
from ..data.images import decode
from ..data.samples import TRAIN, DataSet
from ..data.store import Batches, statistics
from ..data.survey import range_of
from ..data.threads import for_each
from ..data.transforms import Transform, divided, training_size
from ..diagnostics import error
from ..ir import dims_text
from ..ir.recipe import Preprocessing, RandomResizedCrop, Recipe, Statistics, Stretch
from ..tasks import Task
from ..tasks.endings import probe
from .hardware import cause, is_out_of_memory
from .schedule import early_sizes


def unscaled(
    shape: Sequence[int], recipe: Recipe, whole: DataSet, inherited: Preprocessing | None = None
) -> Preprocessing:
    """All but the normalisation. Images that are all deep keep their precision, and the rest have 8 bits."""
    channels, height, width = shape
    how = Preprocessing(input=(channels, height, width), fit=recipe.preprocess)
    if all(range_of(samples.facts) for samples in whole.splits.values()):
        own = range_of(np.concatenate([whole.splits[name].facts for name in recipe.splits]))
        return how.model_copy(update={"range": (inherited and inherited.range) or own})
    for samples in whole.splits.values():  # so that a deep image that can't be converted fails now
        deep = [samples.items[index] for index in np.isfinite(samples.facts["low"]).nonzero()[0]]
        for_each(lambda item: decode(item, how).shape, deep)
    return how


def normalised(how: Preprocessing, recipe: Recipe, train: Batches) -> Preprocessing:
    mean: Sequence[float]
    std: Sequence[float]
    if isinstance(recipe.normalize, Statistics):
        mean, std = recipe.normalize.mean, recipe.normalize.std
    elif recipe.normalize == "none":
        return how
    else:
        mean, std = statistics(train, how)
        std = std if recipe.normalize == "standard" else (1.0,)
    if not {len(mean), len(std)} <= {1, how.input[0]}:
        message = f"normalize has {len(mean)} means and {len(std)} deviations for {how.input[0]} channels"
        raise error("recipe", message)
    return how.model_copy(update={"mean": tuple(mean), "std": tuple(std)})


def stores_of(data: DataSet, how: Preprocessing | None, task: Task) -> dict[str, Batches]:
    stores = {name: task.store(samples, how) for name, samples in data.splits.items() if name != TRAIN}
    train = data.splits[TRAIN]
    singly, in_batches = divided(task.recipe.augment, train, how)
    if how and any(isinstance(step, RandomResizedCrop) for step in in_batches) and train.masks is None:
        how = how.model_copy(update={"fit": Stretch()})  # the images as they are, with no border cut off or added
    return {TRAIN: task.store(train, how, trains=True, keeps=not singly), **stores}


def augmenting(
    recipe: Recipe, train: Batches, how: Preprocessing | None, device: torch.device
) -> tuple[Transform | None, Pipeline]:
    """What augments each image as it is decoded, if anything must, and what then augments the batch."""
    singly, in_batches = divided(recipe.augment, train.samples, how)
    return Transform(singly, how) if how and singly else None, Pipeline(how, device, in_batches)


def require_training_size(model: nn.Module, how: Preprocessing | None, task: Task) -> None:
    if not how:
        return
    cropped = training_size(task.recipe.augment, how)
    sizes = dict.fromkeys(early_sizes(task.recipe.resolution, cropped), ("images", "resolution"))
    for size, (noun, setting) in (sizes | {cropped: ("crops", "random_resized_crop's size")}).items():
        if size == how.input[1:]:
            continue
        try:
            probe(model, (how.input[0], *size), task.device)
        except (RuntimeError, ValueError, AssertionError) as problem:
            if is_out_of_memory(problem):
                raise
            message = f"the network, made for {dims_text(how.input[1:])}, fails on {noun} of {dims_text(size)}"
            hint = f"leave out {setting}, or give the network that input"
            raise error("recipe", f"{message}: {cause(problem)}", hint=hint) from None
