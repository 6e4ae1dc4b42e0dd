"""A recipe's optimiser, its schedule, and which weights it leaves alone."""

from collections.abc import Iterable
from math import cos, pi
from typing import Any

import torch
from torch import Tensor, nn

from ..diagnostics import error, suggest
from ..ir.recipe import Cosine, OneCycle, Recipe, Schedule, Sgd, Steps
from ..support.garbage import uncollected


def is_under(key: str, label: str) -> bool:
    return key == label or key.startswith(f"{label}.")


def require_labels(labels: Iterable[str], model: nn.Module, setting: str) -> None:
    keys = [key.split(".") for key in model.state_dict()]
    known = dict.fromkeys(".".join(key[: end + 1]) for key in keys for end in range(len(key)))
    for label in labels:
        if label not in known:
            hint = suggest(label, known) or suggest(label, (name for name in known if "." not in name))
            raise error(
                "unknown-label", f"{setting} names {label!r}, but no layer with weights is called that", hint=hint
            )


def freeze(model: nn.Module, labels: Iterable[str]) -> None:
    for name, parameter in model.named_parameters():
        if any(is_under(name, label) for label in labels):
            parameter.requires_grad_(False)


def enter_training(model: nn.Module, frozen: Iterable[str]) -> None:
    """Training mode, except that frozen batch norms keep their statistics."""
    model.train()
    for name, module in model.named_modules():
        if hasattr(module, "running_mean") and any(is_under(name, label) for label in frozen):
            module.eval()


def rate_factor(schedule: Schedule, step: int, steps_per_epoch: int, steps: int) -> float:
    """The share of the optimiser's rate that applies at `step`, which counts from 0."""

    def step_of(extent: float) -> int:
        return extent * steps_per_epoch if isinstance(extent, int) else round(extent * steps)

    warmup = step_of(schedule.warmup)
    if step < warmup:
        return (step + 1) / warmup
    progress = (step - warmup) / max(1, steps - warmup)
    match schedule:
        case Steps():
            return schedule.factor ** sum(step >= step_of(extent) for extent in schedule.at)
        case Cosine():
            return (1 + cos(pi * progress)) / 2
        case OneCycle():
            return 1 - progress
    return 1.0


class Optimizer:
    """PyTorch's optimiser, with a rate that a CUDA graph can follow and a state that safetensors can hold."""

    @uncollected()  # the first optimiser imports Dynamo
    def __init__(self, model: nn.Module, recipe: Recipe, fused: bool) -> None:
        self.parameters = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
        by_scale: dict[float, list[Tensor]] = {}
        for name, parameter in self.parameters.items():
            label = max((label for label in recipe.lr_scale if is_under(name, label)), key=len, default="")
            by_scale.setdefault(recipe.lr_scale.get(label, 1.0), []).append(parameter)
        device = parameter.device
        self.rates = [recipe.optimizer.lr * scale for scale in by_scale]
        is_capturable = fused and device.type == "cuda"
        groups = [
            {"params": group, "lr": torch.tensor(rate, device=device) if is_capturable else rate}
            for group, rate in zip(by_scale.values(), self.rates, strict=True)
        ]
        settings: dict[str, Any] = {**recipe.optimizer.model_dump(exclude={"kind"}), "fused": fused or None}
        self.torch: torch.optim.Optimizer
        if isinstance(recipe.optimizer, Sgd):
            self.torch = torch.optim.SGD(groups, **settings)
            # SGD's first step would create these, and a captured graph would then do so at every step.
            for parameter in self.parameters.values() if recipe.optimizer.momentum else ():
                self.torch.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)
        else:
            self.torch = torch.optim.AdamW(groups, **settings, capturable=is_capturable)
        self._counts_on_device = fused

    def set_rate(self, factor: float) -> None:
        for group, rate in zip(self.torch.param_groups, self.rates, strict=True):
            if isinstance(group["lr"], Tensor):
                group["lr"].fill_(rate * factor)
            else:
                group["lr"] = rate * factor

    def state(self) -> dict[str, Tensor]:
        states = ((name, self.torch.state.get(parameter, {})) for name, parameter in self.parameters.items())
        return {f"{name}.{slot}": value for name, state in states for slot, value in state.items()}

    def restore(self, state: dict[str, Tensor]) -> None:
        for key, saved in state.items():
            name, _, slot = key.rpartition(".")
            parameter = self.parameters[name]
            if slot == "step":
                value = saved.to(parameter.device if self._counts_on_device else "cpu", copy=True)
            else:
                # A fused optimiser pairs values by their place in memory, so the state must have the weight's layout.
                value = torch.empty_like(parameter).copy_(saved)
            self.torch.state[parameter][slot] = value
