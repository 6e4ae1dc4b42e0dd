"""The preprocessing of a run, and the stores that its batches come from."""

from collections.abc import Sequence
from math import ceil

import numpy as np

from ..data.images import decode
from ..data.samples import TRAIN, DataSet
from ..data.store import Batches, statistics
from ..data.survey import range_of
from ..data.threads import for_each
from ..diagnostics import error
from ..ir.recipe import CenterCrop, Preprocessing, RandomResizedCrop, Recipe, Statistics
from ..tasks import Task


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
    has_crops = any(isinstance(step, RandomResizedCrop) for step in task.recipe.augment)
    if how and isinstance(how.fit, CenterCrop) and how.fit.fraction < 1 and has_crops:
        # Keep the border that a test crop drops, for the random crops to choose from.
        shape = how.input[0], ceil(how.input[1] / how.fit.fraction), ceil(how.input[2] / how.fit.fraction)
        how = how.model_copy(update={"input": shape, "fit": how.fit.model_copy(update={"fraction": 1.0})})
    return {TRAIN: task.store(data.splits[TRAIN], how, trains=True), **stores}
