"""Comparing another way to run a model with PyTorch's eager one, before a run relies on it."""

import copy
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.dropout import _DropoutNd

from ..comparing import Results, lasting_difference, results_of
from ..fastpath import fast_path_of
from ..fastpath.verify import TOLERANCE, without_tf32

CHECKED_IMAGES = 4  # the plain path is slow, and may need far more memory than the fast one


def to_check_on(inputs: Sequence[Tensor]) -> list[Tensor]:
    """Noise breaks the ties of flat regions, which rounding would let two paths break differently."""
    few = (x[:CHECKED_IMAGES] for x in inputs)
    generator = torch.Generator().manual_seed(0)  # its own, as a step's dropout may be seeded already
    return [x + 0.1 * torch.randn(x.shape, generator=generator).to(x) if x.is_floating_point() else x for x in few]


def difference_from_eager(
    model: nn.Module, other: Callable[[nn.Module], Callable[..., Any]], inputs: Sequence[Tensor]
) -> str | None:
    """What `other(model)` gives otherwise than `model.forward` does, in float32. Both run on a copy."""
    shared = {id(weight): nn.Parameter(weight.detach(), weight.requires_grad) for weight in model.parameters()}
    twin, device = copy.deepcopy(model, shared), inputs[0].device
    if path := fast_path_of(twin):
        path.enabled = False
    for module in twin.modules():
        if isinstance(module, _DropoutNd):  # its mask follows the order in memory, which the two needn't share
            module.eval()

    def results(forward: Callable[..., Any], given: Sequence[Tensor]) -> Results:
        with torch.random.fork_rng([device] if device.type == "cuda" else []), without_tf32():
            return results_of(twin, given, forward)

    return lasting_difference(partial(results, other(twin)), partial(results, twin.forward), inputs, TOLERANCE)
