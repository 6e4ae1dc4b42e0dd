"""From what the user asked for to a trainer that is ready: a new run, or one to resume."""

import hashlib
import os
from collections.abc import Callable
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ..data.augment import Batch, Pipeline
from ..data.catalog import place_of
from ..data.samples import CUSTOM, TRAIN, DataSet
from ..data.store import Batches
from ..data.transforms import training_size
from ..diagnostics import ArchError, error
from ..elaborate import Program
from ..ir import Network, dims_text
from ..ir.recipe import Preprocessing
from ..runs.folder import require_free, stored_specs
from ..runs.record import Module, Outputs, Record, Settings
from ..runtime import build
from ..support.files import remove_scratch_files
from ..tasks import TASKS, Task
from ..tasks.endings import SIGMOID, probe
from .changes import adopt, data_files, data_to_resume, noting_unreadable
from .digests import object_digest
from .distributed import Distributed, leads
from .feeding import normalised, require_training_size, stores_of, unscaled
from .fitting import Look, Plan, look_at, plan_of
from .hardware import advising_on_memory, best_precision, cause, choose_device, is_out_of_memory, seeded, tuned_process
from .loop import Trainer
from .models import first_model, is_fast, placed, sped_up, verify
from .own_module import borrowed, checked_endings
from .parts import enter_training, is_under
from .progress import Display
from .request import Request
from .run import Run, locked, opened
from .units import from_own_units
from .whitening import PIXELS, whiten


@tuned_process()
def start(request: Request, look: Look = look_at) -> Run:
    out = None if request.out is None else Path(request.out)
    if out:
        require_free(out)
    with Distributed(choose_device(request.device)) as distributed, borrowed(request.module):
        display, device = Display(distributed.leads and not request.quiet), distributed.device
        plan = plan_of(request, look)
        settings, data = plan.settings, plan.data
        network = plan.program.network if request.module is None else None
        for warning in plan.warnings:
            display.warn(warning)
        with advising_on_memory(settings.recipe.batch), seeded(request.seed, device):
            model, remarks = first_model(request, plan, device.type == "cpu")
            for remark in remarks:
                display.say(remark)
            model = placed(model, network, settings, distributed)
            outputs = TASKS[data.task].measure(settings, data.splits[TRAIN], _endings(model, settings, data, device))
            task = _task(settings, outputs, network, device, request.loss)
            how = None
            if data.task != CUSTOM:
                how = unscaled(plan.program.network.input_shape.dims, settings.recipe, plan.whole, plan.inherited)
            require_training_size(model, how, task)
            stores = stores_of(data, how, task)
            how = how and normalised(how, settings.recipe, stores[TRAIN])
            if how and (label := settings.recipe.whiten) and not _is_pretrained(label, request, plan):
                count = max(1, PIXELS // (how.input[1] * how.input[2]))
                whiten(model, label, *_sample(stores[TRAIN], how, task, count).inputs)
            batch = _sample(stores[TRAIN], how, task, settings.recipe.images_at_once(distributed.size))
            if not network:  # it may have been trained on these targets before
                from_own_units(model.eval(), batch, outputs)
                enter_training(model, settings.recipe.freeze)
            sample = batch.inputs
            model = sped_up(model, network, settings, distributed, len(sample[0]))
            verify(model, sample, display)
            precision = distributed.from_leader(_precision(model, sample, task))
            record, files = _record(request, plan, precision=precision, preprocessing=how, outputs=outputs)
            run = Run(distributed.from_leader(distributed.leads and Run.create(out, record, files).folder), record)
            run.module, run.loss = request.module, request.loss
            trainer = Trainer(run, task, model, stores, distributed, display, request.on_epoch)
            with locked(run.folder) if distributed.leads else nullcontext(), noting_unreadable(run):
                if record.pretrained or record.module or record.recipe.whiten:
                    trainer.save()  # so that resuming never needs those first weights again
                return _train(trainer, plan.program, data)


def _record(request: Request, plan: Plan, **measured: Any) -> tuple[Record, dict[str, str | bytes]]:
    """The record of a new run, and the other files that it starts with."""
    specs, fields = stored_specs(plan.program)
    if (module := request.module) is not None:
        fields |= {
            "network": type(module).__name__,
            "module": Module(parameters=sum(map(torch.numel, module.parameters()))),
        }
    record = Record(
        **(dict(plan.settings) | fields | measured),
        data=place_of(request.data, plan.data),
        data_dir=os.path.abspath(request.data_dir) if request.data_dir else None,
        tensorboard=request.tensorboard,
    )
    return record, {**specs, **data_files(plan.data.held_out, plan.manifest)}


def _is_pretrained(label: str, request: Request, plan: Plan) -> bool:
    is_loaded = any(not part or is_under(label, part) for part in plan.sources)
    return is_loaded and not any(is_under(label, part) for part in request.reset)


def _task(settings: Settings, outputs: Outputs, network: Network | None, device: torch.device, loss: Any) -> Task:
    side_weights = {side.key: side.weight for side in (network.side_outputs if network else ()) if side.weight}
    return TASKS[settings.task](settings, outputs, device, side_weights, loss)


def _endings(model: nn.Module, settings: Settings, data: DataSet, device: torch.device) -> dict[str, str]:
    if settings.task == CUSTOM:
        return {}
    assert isinstance(settings.input, tuple)
    try:
        endings, shape = probe(model, settings.input, device)
    except (RuntimeError, TypeError, ValueError, AssertionError) as problem:
        if not settings.has_own_module or is_out_of_memory(problem):
            raise
        message = f"the module fails on images of {dims_text(settings.input)}: {cause(problem)}"
        raise error("input", message, hint="give its input, as in set={'input': (3, 224, 224)}") from None
    TASKS[settings.task].check_output(shape, settings.input, len(settings.classes), data.name)
    if settings.has_own_module:
        endings = checked_endings(model, endings, settings, device)
    return endings


def _precision(model: nn.Module, sample: tuple[Tensor, ...], task: Task) -> str:
    settings = task.settings
    if settings.precision != "auto":
        return settings.precision
    # In 16 bits a sigmoid reaches exactly 1, and a regression's outputs have two or three digits.
    is_delicate = SIGMOID in (task.outputs.endings or {}).values() or bool(task.outputs.std)
    if is_delicate or (task.runs_foreign_code and task.device.type == "cpu"):
        return "float32"
    name = hashlib.sha256(f"{model} {settings.optimize} {settings.recipe.freeze}".encode()).hexdigest()[:12]
    return best_precision(model, sample[0], name)


@tuned_process()
def resume(
    folder: Any,
    data: Any = None,
    data_dir: Any = None,
    device: str | None = None,
    quiet: bool = False,
    module: nn.Module | None = None,
    loss: Any = None,
    on_epoch: Callable[[dict[str, float]], object] | None = None,
) -> Run:
    """`data` and `data_dir` say where the run's own data set is now, if it has moved."""
    run, display = opened(folder, module, loss), Display(not quiet and leads())
    record = run.record
    if run.is_finished():
        with suppress(ArchError, OSError), locked(run.folder):  # it may be in use, or read-only
            remove_scratch_files(run.folder)
        if run.module is not None:
            run.hand_back(run.weights())
        display.say(f"{run.folder} has already finished")
        return run
    for name, keyword in (("module", "model"), ("loss", "loss")):
        if (name in record.digests) != (getattr(run, name) is not None):
            had = "a" if name in record.digests else "no"
            hint = f"give the same to archdsl.resume(run, data, {keyword}=...)" if had == "a" else None
            raise error("run", f"{run.folder} was started with {had} Python {name}", hint=hint)
    if run.loss is not None and object_digest(run.loss, without=run.module) != record.digests["loss"]:
        display.warn("the loss function, or something that it refers to, is not as it was when the run started")
    program = None if record.module else run.program()
    network = program.network if program else None
    with noting_unreadable(run):
        found = look_at(*run.data_arguments(data, data_dir))
    divided, has_changed = data_to_resume(run, found)
    with (
        Distributed(choose_device(device)) as distributed,
        advising_on_memory(record.recipe.batch),
        seeded(record.seed, distributed.device),
        borrowed(run.module),
        locked(run.folder) if distributed.leads else nullcontext(),
        noting_unreadable(run),
    ):
        distributed.wait()  # until all have read what the leader may now change
        if distributed.leads:
            remove_scratch_files(run.folder)
            if has_changed:
                display.warn(adopt(run, divided, found))
        model = placed(build(network) if network else run.module, network, record, distributed)  # type: ignore[arg-type]
        outputs = record.outputs
        if outputs.endings is None:
            outputs = Outputs(endings=_endings(model, record, divided, distributed.device))
        task = _task(record, outputs, network, distributed.device, run.loss)
        stores = stores_of(divided, record.preprocessing, task)
        sample = _sample(
            stores[TRAIN], record.preprocessing, task, record.recipe.images_at_once(distributed.size)
        ).inputs
        model = sped_up(model, network, record, distributed, len(sample[0]))
        trainer = Trainer(run, task, model, stores, distributed, display, on_epoch)
        trainer.restore()
        verify(model, sample, display)
        return _train(trainer, program, divided)


def _sample(store: Batches, how: Preprocessing | None, task: Task, count: int) -> Batch:
    """A batch of up to `count` samples from all over the store."""
    count = min(len(store), count)
    batch = Pipeline(how, task.device)(*next(store.batches([torch.arange(count) * len(store) // count])))
    if not how:
        return batch
    rows, columns = training_size(task.recipe.augment, how)
    return batch._replace(inputs=(batch.inputs[0][..., :rows, :columns].clone(),))


def _train(trainer: Trainer, program: Program | None, data: DataSet) -> Run:
    run, task, display, distributed = trainer.run, trainer.task, trainer.display, trainer.distributed
    record = run.record
    for warning in program.warnings if program else ():
        display.say(str(warning))
    counts = ", ".join(f"{len(store.samples):,} {name}" for name, store in trainer.stores.items())
    display.say(f"{record.network} on {data.name} ({counts}; {task.title()}) -> {run.folder}")
    where = f"{distributed.device} x {distributed.size} processes" if distributed.size > 1 else distributed.device
    display.say(f"{where}, {record.precision}, {'fast' if is_fast(trainer.model) else 'plain'} path")
    trainer.train()
    run.hand_back(trainer.result.state_dict())
    return run
