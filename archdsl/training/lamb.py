"""LAMB (You et al., 2020): Adam, with each tensor's step in proportion to its norm."""

from typing import Any

import torch
from torch import Tensor


class Lamb(torch.optim.Optimizer):
    def __init__(self, groups: list[dict[str, Any]], **settings: Any) -> None:
        super().__init__(groups, settings)

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        for group in self.param_groups:
            if weights := [weight for weight in group["params"] if weight.grad is not None]:
                self._update(weights, group)

    def _update(self, weights: list[Tensor], group: dict[str, Any]) -> None:
        for weight in weights:
            if not self.state[weight]:
                moments = {"exp_avg": torch.zeros_like(weight), "exp_avg_sq": torch.zeros_like(weight)}
                self.state[weight] = {"step": weight.new_zeros(()), **moments}
        steps, means, squares = ([self.state[w][slot] for w in weights] for slot in ("step", "exp_avg", "exp_avg_sq"))
        gradients: Any = [weight.grad for weight in weights]
        first, second = group["betas"]
        torch._foreach_add_(steps, 1)
        torch._foreach_lerp_(means, gradients, 1 - first)
        torch._foreach_mul_(squares, second)
        torch._foreach_addcmul_(squares, gradients, gradients, 1 - second)

        counts = torch.stack(steps)
        deviations = torch._foreach_div(squares, (1 - second**counts).unbind())
        torch._foreach_sqrt_(deviations)
        torch._foreach_add_(deviations, group["eps"])
        updates = torch._foreach_div(means, deviations)
        rates = group["lr"] / (1 - first**counts)
        # As in the authors' code, a tensor without decay takes Adam's own step.
        if group["weight_decay"]:
            torch._foreach_div_(updates, (1 - first**counts).unbind())
            torch._foreach_add_(updates, weights, alpha=group["weight_decay"])
            own, moved = (torch.stack(torch._foreach_norm(tensors)) for tensors in (weights, updates))
            rates = group["lr"] * torch.where((own > 0) & (moved > 0), own / moved, 1.0)
        torch._foreach_mul_(updates, rates.unbind())
        torch._foreach_sub_(weights, updates)
