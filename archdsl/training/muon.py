"""Muon (Jordan et al., 2024), for matrices and for convolutions' filters.

PyTorch's own takes no filters, has no rate that a CUDA graph can follow, and takes small matrices one at a time.
"""

from collections import defaultdict
from math import sqrt
from typing import Any

import torch
from torch import Tensor

# Of an odd quintic that takes small singular values towards 1 as steeply as it can.
COEFFICIENTS = 3.4445, -4.7750, 2.0315
EPS = 1e-7


def orthogonalised(matrices: Tensor, iterations: int) -> Tensor:
    """Newton-Schulz iterations, which keep each matrix's singular vectors and bring its singular values near 1."""
    if matrices.shape[1] > matrices.shape[2]:
        return orthogonalised(matrices.mT, iterations).mT
    linear, cubic, quintic = COEFFICIENTS
    x = matrices / torch.linalg.matrix_norm(matrices, keepdim=True).clamp(min=EPS)
    x = x.bfloat16() if _is_fast_in_bf16(x.device) else x
    for _ in range(iterations):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=cubic, alpha=quintic), x, beta=linear)
    return x.to(matrices.dtype)


def _is_fast_in_bf16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()


class Muon(torch.optim.Optimizer):
    def __init__(self, groups: list[dict[str, Any]], **settings: Any) -> None:
        super().__init__(groups, settings)

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        for group in self.param_groups:
            by_shape = defaultdict(list)
            for weight in group["params"]:
                if weight.grad is not None:
                    by_shape[weight.shape].append(weight)
            for weights in by_shape.values():
                self._update(weights, group)

    def _update(self, weights: list[Tensor], group: dict[str, Any]) -> None:
        """`weights` have one shape."""
        for weight in weights:
            if not self.state[weight]:
                self.state[weight]["momentum_buffer"] = torch.zeros_like(weight)
        gradients: Any = [weight.grad for weight in weights]
        averages = [self.state[weight]["momentum_buffer"] for weight in weights]
        torch._foreach_lerp_(averages, gradients, 1 - group["momentum"])
        directions = torch._foreach_lerp(gradients, averages, group["momentum"]) if group["nesterov"] else averages
        # The order of a matrix's columns doesn't matter, so take the one that channels-last filters have.
        stacked = torch.stack([direction.movedim(1, -1) for direction in directions])
        updates = orthogonalised(stacked.flatten(2), group["iterations"])
        rows, columns = updates.shape[1:]
        updates *= group["lr"] * sqrt(max(1, rows / columns))
        if group["fixed_norm"]:
            norms = torch.stack(torch._foreach_norm(weights))
            # A weight that starts at zero has no direction yet.
            torch._foreach_mul_(weights, torch.where(norms > 0, sqrt(rows) / norms, 1.0).unbind())
        if group["weight_decay"]:
            torch._foreach_mul_(weights, 1 - group["lr"] * group["weight_decay"])
        torch._foreach_sub_(weights, updates.unflatten(2, stacked.shape[2:]).movedim(-1, 2).unbind())
