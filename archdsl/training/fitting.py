"""Fitting a network, a data set and any pretrained weights to each other."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from math import ceil
from typing import Any

import torch

from ..data.catalog import name_of, open_data
from ..data.images import Header, Preprocessing
from ..data.samples import TRAIN, DataSet
from ..data.splits import for_training
from ..data.store import Store, survey
from ..diagnostics import ArchError, error
from ..elaborate import Program, Sources, elaborate
from ..ir.recipe import CenterCrop, RandomResizedCrop, Recipe, Statistics
from . import pretrained

# Images of one size keep it, up to this side or the spec's own. Larger ones are photographs, to be scaled down.
LARGEST_KEPT_SIDE = 128
OWN_LOOP = "end a classifier with linear(classes); for other tasks, use archdsl.load() in a loop of your own"


@dataclass
class Request:
    spec: str | os.PathLike[str]
    data: Any
    overrides: Mapping[str, Any] = field(default_factory=dict)
    network: str | None = None
    data_dir: str | os.PathLike[str] | None = None
    out: str | os.PathLike[str] | None = None
    seed: int = 0
    device: str | None = None
    precision: str = "auto"
    optimize: bool = True
    pretrained: str | None = None
    reset: Sequence[str] = ()
    tensorboard: bool = False
    quiet: bool = False


def settle(request: Request) -> tuple[Program, DataSet, pretrained.Pretrained | None]:
    """Fit the network to the data. A mistake in the spec is reported before any data is read."""
    sources, name = Sources(request.spec), name_of(request.data)
    alone = elaborate(
        sources, request.overrides, request.network, data=name, assumed={"input": (3, 224, 224), "classes": 2}
    )
    ends = [
        [alone.network.shapes[tensor] for tensor in end.values()]
        for end in (alone.network.inputs, alone.network.outputs)
    ]
    if [shape.rank for shape in ends[0]] != [3] or alone.network.output_shape.rank != 1:
        shapes = " to ".join(" and ".join(map(str, end)) for end in ends)
        raise error("task", f"train does image classification, but {alone.network.name} maps {shapes}", hint=OWN_LOOP)
    start_from = pretrained.fetch(request.pretrained) if request.pretrained else None
    recipe = alone.recipe
    data = for_training(
        open_data(request.data, request.data_dir, recipe.splits), recipe.splits, recipe.validation, request.seed
    )
    if len(data.classes) < 2:
        raise error("data", f"{data.name} has only the class {data.classes[0]!r}, and training needs two or more")
    shape = _implied_input(survey(data), alone.network.input_shape.dims)
    shape = start_from.preprocessing.input if start_from and start_from.preprocessing else shape
    try:
        program = elaborate(
            sources, request.overrides, request.network, {"input": shape, "classes": len(data.classes)}, name
        )
    except ArchError as problem:
        note = f"{data.name} sets the input to {'x'.join(map(str, shape))}; with --input its images are resized"
        raise ArchError(*(found._replace(notes=(*found.notes, note)) for found in problem.diagnostics)) from None
    if program.network.output_shape.dims[0] < len(data.classes):
        message = (
            f"{data.name} has {len(data.classes)} classes, but the network has {program.network.output_shape} outputs"
        )
        raise error("task", message, hint="give the network a parameter `classes`, and end it with linear(classes)")
    for side in program.network.side_outputs:
        if side.weight and program.network.shapes[side.step.output] != program.network.output_shape:
            message = f"the side output {side.key!r} has a weight in the loss, but it doesn't score the classes"
            raise error("task", message, side.span, "give it weight = 0")
    return program, data, start_from


def _implied_input(found: set[Header], own: tuple[int, ...]) -> tuple[int, ...]:
    channels, sizes = max(header.channels for header in found), {header[1:] for header in found}
    size = next(iter(sizes))
    return (
        (channels, *size) if len(sizes) == 1 and max(size) <= max(LARGEST_KEPT_SIDE, *own[1:]) else (channels, *own[1:])
    )


def preprocess(
    program: Program, data: DataSet, inherited: Preprocessing | None, device: torch.device
) -> tuple[Preprocessing, dict[str, Store]]:
    """Pretrained weights bring their own preprocessing, which only the user's own settings override."""
    recipe, (channels, height, width) = program.recipe, program.network.input_shape.dims

    def inherits(setting: str) -> bool:
        return not any(name.split(".")[:2] == ["train", setting] for name in program.overrides)

    fit = inherited.fit if inherited and inherits("preprocess") else recipe.preprocess
    unscaled = Preprocessing(input=(channels, height, width), fit=fit)
    stores = stores_of(data, unscaled, recipe, device)
    mean: Sequence[float]
    std: Sequence[float]
    if inherited and inherits("normalize"):
        mean, std = inherited.mean, inherited.std
    elif isinstance(recipe.normalize, Statistics):
        mean, std = recipe.normalize.mean, recipe.normalize.std
    elif recipe.normalize == "none":
        return unscaled, stores
    else:
        mean, std = stores[TRAIN].statistics()
        std = std if recipe.normalize == "standard" else (1.0,)
    if not {len(mean), len(std)} <= {1, channels}:
        raise error("recipe", f"normalize has {len(mean)} means and {len(std)} deviations for {channels} channels")
    return unscaled.model_copy(update={"mean": tuple(mean), "std": tuple(std)}), stores


def stores_of(data: DataSet, preprocessing: Preprocessing, recipe: Recipe, device: torch.device) -> dict[str, Store]:
    shape, fit = preprocessing.input, preprocessing.fit
    stores = {name: Store(samples, shape, fit, device) for name, samples in data.splits.items() if name != TRAIN}
    if isinstance(fit, CenterCrop) and any(isinstance(step, RandomResizedCrop) for step in recipe.augment):
        # Keep the border that a test crop drops, for the random crops to choose from.
        shape = shape[0], ceil(shape[1] / fit.fraction), ceil(shape[2] / fit.fraction)
        fit = fit.model_copy(update={"fraction": 1.0})
    return {TRAIN: Store(data.splits[TRAIN], shape, fit, device), **stores}
