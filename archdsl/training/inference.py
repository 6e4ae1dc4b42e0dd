"""Running a network on a data set: to score it, or to look inside it."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ..data.augment import Pipeline
from ..data.catalog import open_data
from ..data.resizing import crop_warning
from ..data.samples import CUSTOM, REGRESSION, TRAIN, DataSet, Samples, listed, numbered
from ..data.scenes import Scenes
from ..data.splits import with_held_out
from ..data.store import Store
from ..data.survey import size_of_file, with_facts
from ..data.threads import for_each
from ..diagnostics import error
from ..elaborate import Program
from ..ir.recipe import CenterCrop, Preprocessing, Tiles
from ..runs.record import Outputs
from ..runtime import build
from ..tasks import TASKS, Scores
from ..tasks.endings import probe
from .changes import divided_if_own
from .distributed import Distributed
from .evaluation import Scorer
from .feeding import normalised, unscaled
from .fitting import fitted, takes_one_image, unfitted
from .hardware import advising_on_memory, choose_device, seeded, tuned_process
from .placement import give_contiguous_inputs, place
from .request import Request
from .run import Run
from .sizing import input_choices

# For fewer images, loading the kernels takes longer than they save.
WORTH_OPTIMIZING = 500
CPU = torch.device("cpu")


def preprocessing_of(run: Run) -> Preprocessing:
    if not run.record.preprocessing:
        message = f"{run.folder} was trained with a loss of your own, so nothing says what its inputs and outputs mean"
        raise error("task", message, hint="archdsl.load gives its module, and its metrics.jsonl the held-out loss")
    return run.record.preprocessing


def scorer_of(run: Run, best: bool, device: torch.device) -> Scorer:
    record, how = run.record, preprocessing_of(run)
    model, outputs = place(run.trained(best=best), device, optimize=False), record.outputs
    if record.module:
        give_contiguous_inputs(model)
    if outputs.endings is None:
        outputs = Outputs(endings=probe(model, how.input, device)[0])
    task = TASKS[record.task](record, outputs, device)
    return Scorer(model, task, Pipeline(how, device), record.recipe.images_at_once())


def sped_up_scorer(scorer: Scorer, run: Run) -> Scorer:
    """On the fast path, if the run has a spec and was trained on it."""
    device = scorer.task.device
    if run.record.module or not run.record.optimize or device.type == "mps":
        return scorer
    from ..fastpath import optimized
    from ..fastpath.snapshot import Snapshot

    model = optimized(place(scorer.model, device, optimize=True), run.program().network)
    return scorer._replace(model=Snapshot(model, "float32") if device == CPU else model)


def split_of(run: Run, data: Any, data_dir: Any, split: str | None) -> tuple[str, Samples, DataSet]:
    """The split's name, its images with the run's own class numbers, and the data set."""
    record, found = run.record, open_data(*run.data_arguments(data, data_dir))
    found = with_held_out(found, record.recipe, run.held_out()) if data is None else divided_if_own(run, found)
    split = split or found.split_to_score()
    samples, names = found.split(split), found.classes
    if record.task == CUSTOM:
        return split, samples, found
    # Classes are matched by name, since other data may hold only some of them, and so number them otherwise.
    numbers = {name: number for number, name in enumerate(record.classes)}
    had_no_names = record.data is None and list(record.classes) == numbered(len(record.classes))
    has_no_names = found.root is None and names == numbered(len(names))
    if (had_no_names or has_no_names) and not numbers.keys() & set(names):
        numbers = {name: number for number, name in enumerate(names[: len(record.classes)])}
    is_present = samples.counts(len(names)) > 0 if record.task != REGRESSION else np.zeros(len(names), bool)
    if unknown := [name for name, present in zip(names, is_present, strict=True) if present and name not in numbers]:
        raise error("data", f"{found.name} has the class {unknown[0]!r}, which {run.folder} was not trained on")
    renumbering = np.array([numbers.get(name, -1) for name in names])
    if record.task == REGRESSION and (
        absent := [name for i, name in enumerate(record.classes) if i not in renumbering]
    ):
        raise error("data", f"{found.name} lacks {listed(absent)}, which {run.folder} predicts")
    return split, samples.renumbered(renumbering, len(record.classes)), found


def cut_from(items: Any, how: Preprocessing) -> str | None:
    """A warning of what the run's crop cuts off these images, if they are files."""
    if not (isinstance(how.fit, CenterCrop) and isinstance(items[0], Path)):
        return None
    heights, widths = np.array(for_each(size_of_file, items)).T
    return crop_warning(heights, widths, how)


def prepared(samples: Samples, how: Preprocessing, batch: int) -> Iterator[tuple[Tensor, Tensor]]:
    """Batches of normalised images and of their labels or masks, on the CPU."""
    store = (Store if samples.masks is None else Scenes)(samples, how, CPU, keeps=False)
    pipeline = Pipeline(how, CPU)
    for images, labels in store.batches(torch.arange(len(samples)).split(batch)):
        yield pipeline(images, labels).inputs[0].contiguous(), labels if samples.masks is None else labels.long()


def of_one_size(samples: Samples, how: Preprocessing, shape: tuple[int, ...]) -> tuple[Samples, Preprocessing]:
    """For measuring feature maps, where whole scenes of their own sizes won't do."""
    fit = CenterCrop() if isinstance(how.fit, Tiles) else how.fit
    return replace(samples, masks=None), how.model_copy(update={"input": shape, "fit": fit})


def untrained(request: Request, split: str | None, images: int) -> tuple[Program, nn.Module, Samples, Preprocessing]:
    """A spec's network with its first weights, some images for it, and a normalisation that suits those."""
    alone = unfitted(request)
    if not takes_one_image(alone.network):
        raise error("task", f"{alone.network.name} takes {alone.network.ends[0]}, and not one image")
    if request.data is None:
        raise error("data", "a spec has no images of its own", hint="give --data (try --data shapes)")
    recipe = alone.recipe.model_copy(update={"splits": (TRAIN,)})
    found = open_data(request.data, request.data_dir, (), recipe.task, recipe.targets)
    samples = with_facts(found.split(split or found.split_to_score()).some(images))
    shapes = input_choices(samples.facts, alone.network.input_shape.dims, recipe.preprocess)
    program = fitted(request, alone, found, shapes)
    with seeded(request.seed, CPU):
        model = build(program.network)
    how = unscaled(program.network.input_shape.dims, recipe, replace(found, splits={TRAIN: samples}))
    samples, how = of_one_size(samples, how, how.input)
    return program, model, samples, normalised(how, recipe, Store(samples, how, CPU))


@tuned_process()
def evaluate(run: Run, samples: Samples, best: bool = False, device: str | None = None) -> Scores:
    with Distributed(choose_device(device)) as distributed, advising_on_memory(run.record.recipe.batch):
        scorer = scorer_of(run, best, distributed.device)
        if len(samples) >= WORTH_OPTIMIZING:
            scorer = sped_up_scorer(scorer, run)
        return scorer.score(scorer.task.store(samples, run.record.preprocessing, keeps=False), distributed)
