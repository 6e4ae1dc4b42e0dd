"""A user's own module in the trainer's hands: how it is called and sped up, and what is put back afterwards."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ..data.samples import REGRESSION
from ..diagnostics import error
from ..fastpath import fast_path_of
from ..fastpath.any_module import CPU, CapturedCall, can_capture, captured, captured_call_of, listening
from ..fastpath.runner import Runner
from ..ir import MAIN
from ..runs.record import Settings
from ..tasks.endings import BOUNDED, UNSCALABLE, probe
from .checking import difference_from_eager
from .parts import enter_training
from .placement import contiguous, remove_our_hooks
from .units import head_of

# What a CapturedCall sets on its module.
CALL_ATTRIBUTES = ("_compiled_call_impl", "_captured_call", "_replicate_for_data_parallel")
# Dynamo would otherwise make a batch size symbolic once it has seen two, or cut the graph at DDP's buckets. Which graph
# a step gets would then depend on the steps before it, and a resumed run would round differently.
DYNAMO_SETTINGS = {"automatic_dynamic_shapes": False, "optimize_ddp": False}


class TrainerCall(CapturedCall):
    """What `archdsl.optimize` does, with a switch, and only for full batches: any other size would be traced again."""

    def __init__(self, model: nn.Module, batch: int = 0, enabled: bool = False) -> None:
        super().__init__(model)
        self.batch, self.enabled = batch, enabled

    def __reduce__(self) -> tuple[Any, ...]:
        return TrainerCall, (self.model, self.batch, self.enabled)

    def __call__(self, *inputs: Any, **named: Any) -> Any:
        inputs = contiguous(inputs)  # as a DataLoader gives them: `x.view(len(x), -1)` fails on channels-last maps
        # The parts of a batch that is accumulated or shared out differ by one.
        is_full = bool(inputs) and isinstance(inputs[0], Tensor) and self.batch - len(inputs[0]) in (0, 1)
        if not (self.enabled and is_full):
            return self.model._call_impl(*inputs, **named)
        with torch._dynamo.config.patch(DYNAMO_SETTINGS):
            return super().__call__(*inputs, **named)

    def disagreement(self, inputs: Sequence[Tensor]) -> str | None:
        """What differs between the two paths, if anything. With nothing to rewrite, the switch goes off."""
        rewritten: list[Runner] = []

        def run(runner: Runner, operands: Sequence[Any]) -> Any:
            rewritten.append(runner)
            return runner.run(operands, CPU, always=True)[1]

        def fast(twin: nn.Module) -> Callable[..., Any]:
            return listening(run)(partial(captured(), twin))

        problem = difference_from_eager(self.model, fast, contiguous(inputs)) if can_capture(self.model) else None
        self.enabled = bool(rewritten)
        return problem


def trainer_call_of(model: nn.Module) -> TrainerCall | None:
    call = captured_call_of(model)
    return call if isinstance(call, TrainerCall) else None


def checked_endings(
    model: nn.Module, endings: dict[str, str], settings: Settings, device: torch.device
) -> dict[str, str]:
    """`endings` are those of training mode, and a module's own code may do otherwise in eval mode."""
    assert isinstance(settings.input, tuple)
    in_training, in_eval = endings.get(MAIN), probe(model.eval(), settings.input, device)[0].get(MAIN)
    if in_training != in_eval and {in_training, in_eval} - {None, BOUNDED}:
        message = f"the module gives {in_training or 'scores'} in training mode, but {in_eval or 'scores'} in eval mode"
        raise error("task", message, hint="end it alike in both; predictions get their softmax in any case")
    if settings.task == REGRESSION and head_of(model, settings.input, len(settings.classes)) is None:
        endings = {MAIN: UNSCALABLE} | endings  # its weights could not take the units back
    enter_training(model, settings.recipe.freeze)
    return endings


@contextmanager
def borrowed(model: nn.Module | None) -> Iterator[None]:
    """However training ends, the module gets back its device, its frozen parts, its hooks and its way of running."""
    if model is None:
        yield
        return
    calls = {name: vars(model)[name] for name in CALL_ATTRIBUTES if name in vars(model)}
    trained = [(weight, weight.requires_grad) for weight in model.parameters()]
    device, path = trained[0][0].device if trained else CPU, fast_path_of(model)
    was_enabled = bool(path and path.enabled)
    try:
        yield
    finally:
        for name in CALL_ATTRIBUTES:
            vars(model).pop(name, None)
        vars(model).update(calls)
        if path:
            path.enabled = was_enabled
        remove_our_hooks(model)
        for weight, requires_grad in trained:
            weight.requires_grad = requires_grad
        model.to(device)
