"""Checks a module's fast path against its plain one."""

import copy
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial

import torch
from torch import Tensor, nn

from ..comparing import Results, lasting_difference, results_of
from ..ir import layers_of
from ..ops import op_of
from ..support.garbage import uncollected
from .module import fast_path_of

TOLERANCE = 2e-3  # of each tensor's own size


@contextmanager
def without_tf32() -> Iterator[None]:
    """cuDNN rounds a convolution's operands by default, which moves a deep network's gradients by tens of percent."""
    backends = torch.backends.cudnn.conv, torch.backends.cuda.matmul  # type: ignore[attr-defined]
    before = [backend.fp32_precision for backend in backends]
    try:
        for backend in backends:
            backend.fp32_precision = "ieee"
        yield
    finally:
        for backend, precision in zip(backends, before, strict=True):
            backend.fp32_precision = precision


@uncollected()
def disagreement(model: nn.Module, *inputs: Tensor) -> str | None:
    """What differs between the two paths on one batch by more than rounding, if anything. `model` is untouched."""
    path = fast_path_of(model)
    if not (path and path.can_run(model, *inputs)):
        return None
    twin = copy.deepcopy(
        model, {id(weight): nn.Parameter(weight.detach(), weight.requires_grad) for weight in model.parameters()}
    )
    own = fast_path_of(twin)
    assert own
    for layer in layers_of(path.network.body):
        op = op_of(layer, path.network)
        if op.family == "noise" and op.is_module:  # its mask follows the order in memory, which the paths needn't share
            twin.get_submodule(layer.name).eval()

    def results(forward: object, given: Sequence[Tensor]) -> Results:
        device = given[0].device
        with torch.random.fork_rng([device] if device.type == "cuda" else []), without_tf32():
            return results_of(twin, given, forward)  # type: ignore[arg-type]

    plain = partial(type(twin).__base__.forward, twin)  # type: ignore[union-attr]
    fast = partial(results, lambda *given: own.run(twin, *given, always=True)[1])
    return lasting_difference(fast, partial(results, plain), inputs, TOLERANCE)
