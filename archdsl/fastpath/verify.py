"""Checks a module's fast path against its plain one."""

import copy

import torch
from torch import Tensor, nn

from ..runtime import joined
from .module import fast_path_of

# Relative errors. Rounding flips a few ReLUs, which moves gradients far more than outputs; a fault moves both by more.
TOLERANCES = {"outputs": 1e-2, "gradients": 1e-1, "running statistics": 1e-2}


def _results(model: nn.Module, inputs: tuple[Tensor, ...], fast: bool) -> dict[str, list[Tensor]]:
    twin = copy.deepcopy(model)
    path = fast_path_of(twin)
    assert path
    path.enabled = False
    for module in twin.modules():
        # Their masks follow the memory order, which the two paths needn't share.
        if "Drop" in type(module).__name__ and not list(module.children()):
            module.eval()
    y = joined(path.flat(twin, *inputs) if fast else twin(*inputs))
    wanted = [parameter for parameter in twin.parameters() if parameter.requires_grad]
    gradients = []
    if y.requires_grad:
        direction = torch.arange(y.numel(), device=y.device).cos().view_as(y).to(y.dtype)
        gradients = [g for g in torch.autograd.grad(y, wanted, direction, allow_unused=True) if g is not None]
    statistics = [buffer for buffer in twin.buffers() if buffer.is_floating_point()]
    return dict(zip(TOLERANCES, ([y.detach()], gradients, statistics), strict=True))


def disagreement(model: nn.Module, *inputs: Tensor) -> str | None:
    """What differs between the two paths on one batch by more than rounding, if anything. `model` is untouched."""
    path = fast_path_of(model)
    if not (path and path.can_run(model, *inputs)):
        return None
    plain, fast = _results(model, inputs, False), _results(model, inputs, True)
    for name, tolerance in TOLERANCES.items():
        size = sum(float(tensor.float().norm()) ** 2 for tensor in plain[name]) ** 0.5
        gap = sum(float((a - b).float().norm()) ** 2 for a, b in zip(plain[name], fast[name], strict=True)) ** 0.5
        if size < torch.inf and not gap <= tolerance * size + 1e-6:
            return f"its {name} differ by {gap / max(size, 1e-30):.1%}"
    return None
