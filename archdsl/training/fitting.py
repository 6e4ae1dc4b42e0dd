"""Fitting a network, a data set and any pretrained weights to each other."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from math import ceil
from typing import Any

import torch

from ..data.catalog import name_of, open_data, require_one_meaning
from ..data.images import Header
from ..data.samples import TEST, TRAIN, VALIDATION, DataSet
from ..data.splits import for_training
from ..data.store import Store, survey
from ..diagnostics import ArchError, error
from ..elaborate import Program, Sources, elaborate
from ..ir import Network, dims_text
from ..ir.recipe import CenterCrop, Preprocessing, RandomResizedCrop, Recipe, Statistics
from ..runs import RunFolder
from ..support.extras import require
from . import pretrained
from .hardware import precision_named

# Images of one size keep it, up to this side or the spec's own. Larger ones are photographs, to be scaled down.
LARGEST_KEPT_SIDE = 128
OWN_LOOP = "end a classifier with linear(classes); for other tasks, use archdsl.load() in a loop of your own"

Look = Callable[[Any, Any, tuple[str, ...]], tuple[DataSet, set[Header]]]


@dataclass
class Request:
    spec: str | os.PathLike[str] | Sources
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

    def __post_init__(self) -> None:
        self.precision = precision_named(self.precision)
        self.pretrained = self.pretrained and os.fspath(self.pretrained)
        self.reset = [self.reset] if isinstance(self.reset, str) else self.reset
        if type(self.seed) is not int or not 0 <= self.seed < 2**63:
            raise error("argument", f"the seed must be a whole number of 0 or more, but got {self.seed!r}")
        if self.reset and not self.pretrained:
            raise error("argument", "--reset picks layers to leave out of --pretrained, which is not given")
        if self.tensorboard:
            require("tensorboard", "tensorboard", "TensorBoard")


def look_at(data: Any, data_dir: Any, splits: tuple[str, ...]) -> tuple[DataSet, set[Header]]:
    """A data set, and the shapes of the images that training would read."""
    found = open_data(data, data_dir, splits)
    return found, survey(samples for name, samples in found.splits.items() if name in (*splits, VALIDATION, TEST))


def data_of(run: RunFolder, data: Any, data_dir: Any) -> DataSet:
    """The data set that the user names, or else the run's own."""
    record = run.record
    if data is None and record.data is None:
        raise error("data", f"{run.folder} was trained on torch Datasets, so the data must be given again")
    require_one_meaning(data, data_dir)
    return open_data(record.data if data is None else data, data_dir or record.data_dir, record.recipe.splits)


def unfitted(request: Request) -> Program:
    """The network as the spec alone gives it, so that a mistake in it is reported before any data is read."""
    require_one_meaning(request.data, request.data_dir)
    assumed = {"input": (3, 224, 224), "classes": 2}
    return elaborate(request.spec, request.overrides, request.network, data=name_of(request.data), assumed=assumed)


def fitted(request: Request, alone: Program, data: DataSet, shape: tuple[int, ...]) -> Program:
    """The same network for the classes of `data`, and for images of this shape."""
    try:
        implied = {"input": shape, "classes": len(data.classes)}
        return elaborate(alone.sources, request.overrides, request.network, implied, data.name)
    except ArchError as problem:
        note = f"{data.name} sets the input to {dims_text(shape)}; with --input its images are resized"
        raise ArchError(*(found._replace(notes=(*found.notes, note)) for found in problem.diagnostics)) from None


def takes_one_image(network: Network) -> bool:
    return len(network.inputs) == 1 and network.input_shape.rank == 3


def fit_classifier(request: Request, look: Look = look_at) -> tuple[Program, DataSet, pretrained.Pretrained | None]:
    """Fit a classifier to the data. A caller with many requests passes a `look` that remembers."""
    alone = unfitted(request)
    if not takes_one_image(alone.network) or alone.network.output_shape.rank != 1:
        message = f"train does image classification, but {alone.network.name} maps {' to '.join(alone.network.ends)}"
        raise error("task", message, hint=OWN_LOOP)
    start_from = pretrained.fetch(request.pretrained) if request.pretrained else None
    whole, headers = look(request.data, request.data_dir, alone.recipe.splits)
    data = for_training(whole, alone.recipe, request.seed)
    if len(data.classes) < 2:
        raise error("data", f"{data.name} has only the class {data.classes[0]!r}, and training needs two or more")
    inherited = start_from and start_from.preprocessing
    program = fitted(request, alone, data, inherited.input if inherited else implied_input(headers, alone.network))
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


def implied_input(found: set[Header], network: Network) -> tuple[int, ...]:
    own = network.input_shape.dims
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
