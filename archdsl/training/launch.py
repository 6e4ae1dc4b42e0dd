"""From what the user asked for to a trainer that is ready: a new run, or one to resume."""

import hashlib
import os
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ..data.augment import Pipeline
from ..data.catalog import NAMES
from ..data.samples import TRAIN, DataSet
from ..data.splits import with_held_out
from ..data.store import Store
from ..diagnostics import error
from ..elaborate import Program
from ..fastpath import disagreement, fast_path_of, optimized
from ..ir import layers_of, unused_layers
from ..ir.recipe import Preprocessing, Recipe
from ..runs.folder import Record, require_free, stored_specs
from ..runtime import build
from . import pretrained
from .distributed import Distributed, leads
from .fitting import Look, Request, data_of, fit_classifier, look_at, preprocess, stores_of
from .hardware import advising_on_memory, best_precision, cause, choose_device, seeded, tuned_process
from .loop import Trainer
from .optimizer import enter_training, freeze, require_labels
from .placement import place
from .progress import Display
from .run import Run, locked

CHECKED_IMAGES = 16  # the plain path is slow, and may need far more memory than the fast one
COPIES_TO_TRAIN = 4  # the weights, their gradients, the optimiser's state and a copy to check the fast path on


@tuned_process()
def start(request: Request, look: Look = look_at) -> Run:
    out, precision = None if request.out is None else Path(request.out), request.precision
    if out:
        require_free(out)
    with Distributed(choose_device(request.device)) as distributed:
        display = Display(distributed.leads and not request.quiet)
        program, data, start_from = fit_classifier(request, look)
        recipe = program.recipe
        with advising_on_memory(recipe.batch), seeded(request.seed, distributed.device):
            model, skipped = first_model(request, program, start_from, distributed.device.type == "cpu")
            if start_from:
                display.say(f"loaded {request.pretrained}" + f"; starting afresh: {', '.join(skipped)}" * bool(skipped))
            inherited = start_from.preprocessing if start_from else None
            preprocessing, stores = preprocess(program, data, inherited, distributed.device)
            model = _prepare(model, program, request.optimize, distributed)
            sample = _sample(stores[TRAIN], preprocessing, recipe, distributed)
            _verify(model, sample, display)
            if precision == "auto":
                identity = hashlib.sha256(f"{model} {request.optimize} {recipe.freeze}".encode()).hexdigest()[:12]
                precision = distributed.from_leader(best_precision(model, sample, identity))
            specs, fields = stored_specs(program)
            is_named = isinstance(request.data, str) and request.data in NAMES
            record = Record(
                **fields,
                recipe=recipe,
                classes=tuple(data.classes),
                preprocessing=preprocessing,
                data=request.data if is_named else (str(data.root) if data.root else None),
                data_dir=os.path.abspath(request.data_dir) if request.data_dir else None,
                data_fingerprint=data.fingerprint(),
                seed=request.seed,
                precision=precision,
                optimize=request.optimize,
                pretrained=request.pretrained,
                tensorboard=request.tensorboard,
            )
            run = Run(
                distributed.from_leader(distributed.leads and Run.create(out, record, specs, data.held_out).folder),
                record,
            )
            return _train(run, program, model, data, stores, distributed, display)


def first_model(
    request: Request, program: Program, start_from: pretrained.Pretrained | None, on_cpu: bool
) -> tuple[nn.Module, list[str]]:
    """The model before its first step, and the keys that pretrained weights were not loaded into."""
    model = build(program.network, COPIES_TO_TRAIN if on_cpu else 1)
    require_labels(program.recipe.freeze, model, "freeze")
    require_labels(program.recipe.lr_scale, model, "lr_scale")
    return model, pretrained.load_into(model, start_from.weights, request.reset) if start_from else []


@tuned_process()
def resume(
    folder: str | os.PathLike[str],
    data: Any = None,
    data_dir: Any = None,
    device: str | None = None,
    quiet: bool = False,
) -> Run:
    """`data` and `data_dir` say where the run's own data set is now, if it has moved."""
    run = Run.open(folder)
    if run.is_finished():
        Display(not quiet and leads()).say(f"{run.folder} has already finished")
        return run
    record, program = run.record, run.program()
    found = with_held_out(data_of(run, data, data_dir), record.recipe, run.held_out())
    if found.fingerprint() != record.data_fingerprint or tuple(found.classes) != record.classes:
        hint = f"to go on with other images, start a new run with --pretrained {run.folder}"
        raise error("data", f"the training images of {found.name} are not those that this run started with", hint=hint)
    with (
        Distributed(choose_device(device)) as distributed,
        advising_on_memory(record.recipe.batch),
        seeded(record.seed, distributed.device),
    ):
        model = build(program.network)
        stores = stores_of(found, record.preprocessing, record.recipe, distributed.device)
        model = _prepare(model, program, record.optimize, distributed)
        return _train(
            run, program, model, found, stores, distributed, Display(distributed.leads and not quiet), is_resumed=True
        )


def _prepare(model: nn.Module, program: Program, optimize: bool, distributed: Distributed) -> nn.Module:
    recipe, network = program.recipe, program.network
    if recipe.batch < distributed.size:
        raise error("recipe", f"a batch of {recipe.batch} can't be shared among {distributed.size} processes")
    # Weights that no output depends on get no gradient, which DistributedDataParallel would wait for.
    trained = [network.body.output, *(side.step.output for side in network.side_outputs if side.weight)]
    unused = {layer.output: layer.name for layer in unused_layers(network, trained)}
    idle = {*unused.values()} - {layer.name for layer in layers_of(network.body) if layer.output not in unused}
    freeze(model, [*recipe.freeze, *idle])
    if not any(parameter.requires_grad for parameter in model.parameters()):
        raise error("recipe", "there is nothing to train: the network has no weights, or all are frozen")
    model = place(model, distributed.device, optimize)
    enter_training(model, recipe.freeze)
    return optimized(model, network, replayed=distributed.can_capture) if optimize else model


def _sample(store: Store, preprocessing: Preprocessing, recipe: Recipe, distributed: Distributed) -> Tensor:
    """A batch of the size that the model will see."""
    count = min(len(store), recipe.images_at_once(distributed.size))
    images, labels = next(store.batches([torch.arange(count) * len(store) // count]))
    _, height, width = preprocessing.input
    return Pipeline(preprocessing, distributed.device)(images, labels).x[..., :height, :width]


def _verify(model: nn.Module, sample: Tensor, display: Display) -> None:
    path = fast_path_of(model)
    if not path:
        return
    try:
        # Noise breaks the ties of flat regions, which rounding would let the two paths break differently.
        problem = disagreement(model, (sample + 0.1 * torch.randn_like(sample))[:CHECKED_IMAGES])
        if not problem:
            path.applies(model, sample)  # settles which path this batch size takes
            return
        verdict = f"disagrees with the plain module ({problem})"
    except Exception as failure:
        if "more than 1 value per channel" in str(failure):
            raise error("recipe", "a batch norm in this network needs a batch of 2 or more in each process") from None
        verdict = f"failed its check ({cause(failure)})"
    display.say(f"warning: the fast path {verdict}, so the plain one is used")
    path.enabled = False


def _train(
    run: Run,
    program: Program,
    model: nn.Module,
    data: DataSet,
    stores: dict[str, Store],
    distributed: Distributed,
    display: Display,
    is_resumed: bool = False,
) -> Run:
    with locked(run.folder) if distributed.leads else nullcontext():
        record, path = run.record, fast_path_of(model)
        for warning in program.warnings:
            display.say(str(warning))
        trainer = Trainer(run, program.network, model, stores, distributed, display)
        if is_resumed:
            trainer.restore()
            _verify(model, _sample(stores[TRAIN], record.preprocessing, record.recipe, distributed), display)
        elif record.pretrained:
            trainer.save()  # so that resuming never needs the pretrained weights again
        counts = ", ".join(f"{len(store):,} {name}" for name, store in stores.items())
        display.say(f"{program.network.name} on {data.name} ({counts}; {len(data.classes)} classes) -> {run.folder}")
        where = f"{distributed.device}" + f" x {distributed.size} processes" * (distributed.size > 1)
        display.say(f"{where}, {record.precision}, {'fast' if path and path.is_in_use() else 'plain'} path")
        trainer.train()
    return run
