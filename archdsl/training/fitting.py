"""Fitting a network, a data set and any pretrained weights to each other, before anything is trained."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ..data.catalog import is_place, name_of, open_data, require_one_meaning
from ..data.items import inputs_and_targets
from ..data.resizing import crop_warning
from ..data.samples import CLASSIFICATION, CUSTOM, MULTILABEL, REGRESSION, SEGMENTATION, TRAIN, VALIDATION, DataSet
from ..data.splits import content_warnings, for_training, only_used, require_trained_classes
from ..data.survey import content_digest, manifest, surveyed
from ..diagnostics import ArchError, error
from ..elaborate import Program, Sources, elaborate
from ..elaborate.values import show
from ..ir import Network, dims_text
from ..ir.recipe import CenterCrop, Preprocessing, Recipe, Statistics, Stretch, Tiles
from ..runs.record import Settings
from ..tasks import TASKS
from . import pretrained
from .digests import object_digest
from .request import Request
from .sizing import input_choices

OWN_LOSS = "train it from Python, with a Dataset and a loss: archdsl.train(spec, dataset, loss=function)"
# It stands in for a plain module, to take the recipe and the input's size.
MODULE_SPEC = "network Model(input = 3x224x224) { identity }\n"


class Looked(NamedTuple):
    """A data set that has been surveyed."""

    data: DataSet
    manifest: np.ndarray
    digest: str


Look = Callable[[Any, Any, tuple[str, ...], str, tuple[str, ...]], Looked]


class Plan(NamedTuple):
    settings: Settings
    program: Program  # with the recipe of the settings
    whole: DataSet
    manifest: np.ndarray
    data: DataSet  # as it is divided for this seed
    sources: dict[str, pretrained.Pretrained]
    inherited: Preprocessing | None
    warnings: list[str]


def look_at(data: Any, data_dir: Any, splits: tuple[str, ...], task: str, targets: tuple[str, ...]) -> Looked:
    found = surveyed(only_used(open_data(data, data_dir, splits, task, targets), splits))
    digests = manifest(found)
    return Looked(found, digests, content_digest(found, digests))


def unfitted(request: Request) -> Program:
    """The network as the spec alone gives it, so that a mistake in it is reported before any data is read."""
    require_one_meaning(request.data, request.data_dir)
    spec: Any = request.spec
    if request.module is not None:
        path = Path(f"{type(spec).__name__.lower()}.arch")
        spec = Sources(path, texts={path: MODULE_SPEC})
    assumed = {"input": (3, 224, 224), "classes": 2}
    return elaborate(spec, request.overrides, request.network, data=name_of(request.data), assumed=assumed)


def fitted(
    request: Request,
    alone: Program,
    data: DataSet,
    shapes: Sequence[Any],
    check: Callable[[Network], None] | None = None,
) -> Program:
    """The same network for the classes of `data`, and for the first of these inputs that it works with."""
    problems = []
    for shape in shapes:
        implied = {"input": shape} | ({"classes": len(data.classes)} if data.classes else {})
        try:
            program = elaborate(alone.sources, request.overrides, request.network, implied, data.name)
            if check:
                check(program.network)
            return program
        except ArchError as problem:
            problems.append(problem)
    if data.task == CUSTOM or problems[0].diagnostics[0].code == "task":
        raise problems[0]
    note = f"{data.name} sets the input to {dims_text(shapes[0])}; with --input its images are resized"
    raise ArchError(*(found._replace(notes=(*found.notes, note)) for found in problems[0].diagnostics))


def takes_one_image(network: Network) -> bool:
    return len(network.inputs) == 1 and network.input_shape.rank == 3


def _input_of(network: Network) -> Any:
    shapes = {name: network.shapes[tensor].dims for name, tensor in network.inputs.items()}
    return shapes if len(shapes) > 1 else network.input_shape.dims


def _item_shapes(data: DataSet, network: Network) -> Any:
    entry = data.splits[TRAIN].items[0]
    inputs = inputs_and_targets(entry.dataset[entry.position], list(network.inputs))[0]
    shapes = {name: tuple(x.shape) for name, x in zip(network.inputs, inputs, strict=True)}
    return shapes if len(shapes) > 1 else tuple(inputs[0].shape)


def _is_set(program: Program, setting: str) -> bool:
    return any(name.split(".")[:2] == ["train", setting] for name in program.overrides)


def _resolved(alone: Program, task: str, inherited: Preprocessing | None, takes_size: bool) -> Recipe:
    """The recipe as it will be followed. Only the user's own settings override what pretrained weights bring."""
    recipe, fit = alone.recipe, alone.recipe.preprocess
    if task == CUSTOM:
        return recipe
    if inherited and not _is_set(alone, "normalize"):
        recipe = recipe.model_copy(update={"normalize": Statistics(mean=inherited.mean, std=inherited.std)})
    if inherited and takes_size and not _is_set(alone, "preprocess"):
        fit = inherited.fit
    if task == SEGMENTATION and isinstance(fit, CenterCrop) and not _is_set(alone, "preprocess"):
        fit = Tiles()
    keeps_every_pixel = isinstance(fit, Tiles) or (isinstance(fit, Stretch) and fit.fraction == 1)
    suits_task = keeps_every_pixel if task == SEGMENTATION else not isinstance(fit, Tiles)
    if not suits_task:
        hint = "segmentation takes tiles or stretch, and other tasks take any but tiles"
        raise error("recipe", f"preprocess = {fit.kind} doesn't suit {task}", hint=hint)
    return recipe.model_copy(update={"preprocess": fit})


def _with_whole_images(recipe: Recipe, alone: Program, task: str) -> Recipe:
    """A count, a position or a tag may depend on an image's edges, so only the user may have those cut off."""
    is_chosen = _is_set(alone, "preprocess") or "preprocess" in alone.own_settings
    if task in (MULTILABEL, REGRESSION) and isinstance(recipe.preprocess, CenterCrop) and not is_chosen:
        return recipe.model_copy(update={"preprocess": Stretch(interpolation=recipe.preprocess.interpolation)})
    return recipe


def _check_outputs(network: Network, data: DataSet, has_function: bool) -> None:
    shape = network.output_shape
    TASKS[data.task].check_output(shape.dims, network.input_shape.dims, len(data.classes), data.name)
    if has_function:  # it decides what the side outputs mean
        return
    for side in network.side_outputs:
        if side.weight and network.shapes[side.step.output] != shape:
            message = f"the side output {side.key!r} has a weight in the loss, but it doesn't score the classes"
            raise error("task", message, side.span, "give it weight = 0")


def _divided(whole: DataSet, recipe: Recipe, seed: int) -> DataSet:
    if whole.task in (CLASSIFICATION, SEGMENTATION) and len(whole.classes) < 2:
        message = f"{whole.name} has {f'only the class {whole.classes[0]!r}' if whole.classes else 'no class'}"
        raise error("data", "\n  ".join([f"{message}, and training needs two or more", *whole.warnings]))
    require_trained_classes(whole, recipe)
    data = for_training(whole, recipe, seed)
    if recipe.patience and VALIDATION not in data.splits:
        hint = "hold some images out, with --set train.validation=10%"
        raise error("recipe", f"patience watches the validation split, which {whole.name} lacks", hint=hint)
    return data


def _recipe_changes(alone: Program, task: str, has_function: bool) -> dict[str, Any]:
    """The settings that the task would have otherwise, of those that the user didn't choose."""
    wanted = TASKS[task].adapted(alone.recipe, alone.bundled_settings, has_function)
    return {
        name: value
        for name, value in wanted.items()
        if value != getattr(alone.recipe, name) and not _is_set(alone, name)
    }


def _object_digests(request: Request, sources: dict[str, pretrained.Pretrained]) -> dict[str, str]:
    digests = {f"pretrained {label}".strip(): object_digest(source.weights) for label, source in sources.items()}
    if request.module is not None:
        digests["module"] = object_digest(request.module)
    if request.loss is not None:
        digests["loss"] = object_digest(request.loss, without=request.module)
    return digests


def plan_of(request: Request, look: Look = look_at) -> Plan:
    """A caller with many requests passes a `look` that remembers."""
    alone, has_function, is_module = unfitted(request), request.loss is not None, request.module is not None
    asked = alone.recipe
    is_custom = has_function and asked.task == "auto" and not is_place(request.data)
    if not (is_custom or takes_one_image(alone.network)):
        raise error("task", f"{alone.network.name} takes {alone.network.ends[0]}, and not one image", hint=OWN_LOSS)
    named = pretrained.of_recipe(alone) | request.pretrained
    sources = pretrained.fetch_all(named, request.reset)
    whole, digests, digest = look(
        request.data, request.data_dir, asked.splits, CUSTOM if is_custom else asked.task, asked.targets
    )
    changes = _recipe_changes(alone, whole.task, has_function)
    alone = alone._replace(recipe=asked.model_copy(update=changes))
    TASKS[whole.task].check_recipe(alone.recipe, has_function)
    data = _divided(whole, asked, request.seed)

    leading = pretrained.leading(sources, _is_set(alone, "normalize"))
    inherited = leading.preprocessing if leading else None
    # A classifier's size and crop say nothing of what suits whole scenes.
    takes_size = bool(leading) and (getattr(leading, "task", None) == SEGMENTATION) == (whole.task == SEGMENTATION)
    recipe = _resolved(alone, whole.task, inherited, takes_size)
    facts = np.concatenate([samples.facts for samples in whole.splits.values()])
    shapes: list[Any]
    if is_custom:
        shapes = [alone.network.input_shape.dims if is_module else _item_shapes(data, alone.network)]
    elif inherited and takes_size:
        shapes = [inherited.input]
    else:
        shapes = input_choices(facts, alone.network.input_shape.dims, recipe.preprocess)
        shapes = [(inherited.input[0], *shape[1:]) for shape in shapes] if inherited else shapes
    recipe = _with_whole_images(recipe, alone, whole.task)
    check = None if is_module else lambda network: _check_outputs(network, data, has_function)
    program = fitted(request, alone, data, shapes, check)._replace(recipe=recipe)

    settings = Settings(
        **request.settings(),
        task=whole.task,
        classes=tuple(whole.classes),
        input=_input_of(program.network),
        recipe=recipe,
        digests={"data": digest} | _object_digests(request, sources),
        pretrained=", ".join(f"{label}={named[label]}" if label else named[label] for label in sources) or None,
    )
    warnings = [*whole.warnings, *content_warnings(whole)]
    if changes:
        texts = ", ".join(f"{name} = {show(value)}" for name, value in changes.items())
        warnings.append(
            f"the bundled recipe is for another task or loss, so this run has {texts}; --set overrides that"
        )
    if not is_custom:
        how = Preprocessing(input=_input_of(program.network), fit=recipe.preprocess)
        warnings += filter(None, [crop_warning(facts["height"], facts["width"], how)])
    return Plan(settings, program, whole, digests, data, sources, inherited, warnings)
