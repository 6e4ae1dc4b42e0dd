"""Running a user's model without leaving a mark on it, and finding what a trace of it would miss."""

import pickle
import random
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from ...comparing import outputs_of
from ...diagnostics import error
from ...ir import dims_text

Shapes = dict[str, tuple[int, ...]]
GENERATORS = (random.Random, np.random.Generator, np.random.RandomState)


class Rehearsal(NamedTuple):
    """What plain calls of a model show."""

    outputs: list[str]  # their names in training, such as "output['aux']"
    outputs_in_eval: int
    is_random_in_eval: bool
    dtype: torch.dtype


@contextmanager
def borrowed(model: nn.Module, training: bool) -> Iterator[None]:
    """Puts the model in a mode, with copies of its buffers. Its modes, numbers and tensors come back afterwards."""
    numbers = {module: _numbers(module) for module in model.modules()}
    buffers = {module: dict(module._buffers) for module in model.modules()}
    tensors = [(tensor, tensor.data, tensor.requires_grad) for tensor in (*model.parameters(), *model.buffers())]
    for buffer in model.buffers():
        buffer.data = buffer.data.clone()
    try:
        model.train(training)
        with torch.random.fork_rng(devices=[]):
            yield
    finally:
        for module in numbers:
            vars(module).update(numbers[module])
            module._buffers.update(buffers[module])
        for tensor, data, requires_grad in tensors:
            tensor.data = data
            if tensor.is_leaf:
                tensor.requires_grad_(requires_grad)


def _numbers(module: nn.Module) -> dict[str, Any]:
    return {name: value for name, value in vars(module).items() if isinstance(value, int | float)}


def example(model: nn.Module, shapes: Shapes, batch: int) -> list[Tensor]:
    like = next((tensor for tensor in model.parameters() if tensor.is_floating_point()), torch.empty(0))
    generator = torch.Generator().manual_seed(batch)
    return [torch.randn(batch, *shape, generator=generator).to(like) for shape in shapes.values()]


def place_of(path: str, kind: str) -> str:
    return f"{path} ({kind})" if path else "the model's own forward"


def require_python_modules(model: nn.Module) -> None:
    if not isinstance(model, nn.Module):
        raise error("import", f"expected an nn.Module, but got a {type(model).__name__}")
    for path, module in model.named_modules():
        if isinstance(module, torch.jit.ScriptModule):
            message = f"{path or 'the model'} is a ScriptModule, whose Python forward is gone"
            raise error("import", message, hint="import the module that it was scripted or traced from")
    if any(not nn.parameter.is_lazy(tensor) and tensor.is_meta for tensor in model.parameters()):
        raise error("import", "the model is on the meta device, so a spec can't be checked against it")


def _generator_states(model: nn.Module) -> bytes:
    """Of the random generators outside PyTorch that the model's modules, or their files, hold."""
    files = {id(names): names for names in (getattr(module.forward, "__globals__", {}) for module in model.modules())}
    holders = [*map(vars, model.modules()), *files.values()]
    own = [value for names in holders for value in names.values() if isinstance(value, GENERATORS)]
    seeded = [generator for generator in own if not isinstance(generator, random.SystemRandom)]
    return pickle.dumps((random.getstate(), np.random.get_state(), seeded))


def _run(model: nn.Module, inputs: Sequence[Tensor]) -> list[str]:
    try:
        with torch.no_grad():
            return list(outputs_of(model(*(x.clone() for x in inputs))))
    except Exception as problem:
        sizes = " and ".join(dims_text(x.shape[1:]) for x in inputs)
        mode = " in training" if model.training else ""
        hint = None if model.training else "give its input with --input"
        raise error("import", f"the model doesn't run on {sizes}{mode}: {problem}", hint=hint) from None


def rehearse(model: nn.Module, shapes: Shapes) -> Rehearsal:
    """A trace records one call, so this refuses a model whose Python may take another way at the next."""
    if any(map(nn.parameter.is_lazy, model.parameters())):
        raise error("import", "the model has lazy modules, whose sizes aren't known yet", hint="call it once first")
    found = []
    for training in (False, True):
        inputs = example(model, shapes, 1 + training)
        with borrowed(model, training):
            outside, inside = _generator_states(model), torch.get_rng_state()
            before = [_numbers(module) for module in model.modules()]
            found.append((_run(model, inputs), not inside.equal(torch.get_rng_state())))
            if outside != _generator_states(model):
                mode = "training" if training else "eval mode"
                message = f"in {mode} the model draws from Python's or NumPy's random numbers, which a spec can't"
                raise error("import", message, hint="import it without that, and add droppath or dropout to the spec")
            if before != [_numbers(module) for module in model.modules()]:  # a cache, or else a counter
                _refuse_counters(model, inputs)
    (in_eval, is_random), (in_training, _) = found
    return Rehearsal(in_training, len(in_eval), is_random, inputs[0].dtype)


def _refuse_counters(model: nn.Module, inputs: Sequence[Tensor]) -> None:
    before = {path: _numbers(module) for path, module in model.named_modules()}
    _run(model, inputs)
    for path, module in model.named_modules():
        for name, value in before.get(path, {}).items():
            if repr(vars(module).get(name)) != repr(value):
                place = place_of(path, type(module).__name__)
                raise error("import", f"{place} changes its attribute {name!r} at each call, which a spec can't")
