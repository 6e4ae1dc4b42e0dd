"""A recipe's optimisers: which one each weight gets, at what rate and with what decay."""

from collections import defaultdict
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..diagnostics import error
from ..ir import recipe as parts
from ..ir.recipe import Recipe
from ..support.garbage import uncollected
from .lamb import Lamb
from .muon import Muon
from .parts import best_match, is_matrix, layers_from_end


class Treatment(NamedTuple):
    optimizer: parts.Optimizer
    rate: float
    weight_decay: float


def treatments(model: nn.Module, recipe: Recipe) -> dict[str, Treatment]:
    """For each parameter that trains."""
    later_layers = layers_from_end(model) if recipe.layer_decay < 1 else {}
    if later_layers and not any(later_layers.values()):
        hint = "give each part its rate with lr_scale"
        raise error("recipe", "layer_decay needs numbered layers, such as blocks.0, and this model has none", hint=hint)
    found = {}
    for name, parameter in model.named_parameters():
        if not parameter.requires_grad:
            continue
        optimizer = recipe.optimizers.get(best_match(model, name, recipe.optimizers) or "", recipe.optimizer)
        if isinstance(optimizer, parts.Muon) and not is_matrix(model, name):
            optimizer = optimizer.rest
        scale = recipe.lr_scale.get(best_match(model, name, recipe.lr_scale) or "", 1.0)
        rate = optimizer.lr * scale * recipe.layer_decay ** later_layers.get(name, 0)
        weight_decay = 0.0 if best_match(model, name, recipe.no_decay) else optimizer.weight_decay
        found[name] = Treatment(optimizer, rate, weight_decay)
    return found


class Several:
    """Optimisers that step as one, so that an overflow in fp16 skips them all."""

    def __init__(self, optimizers: list[torch.optim.Optimizer]) -> None:
        self.optimizers = optimizers
        self.param_groups = [group for optimizer in optimizers for group in optimizer.param_groups]

    def step(self) -> None:
        for optimizer in self.optimizers:
            optimizer.step()

    def zero_grad(self) -> None:
        for optimizer in self.optimizers:
            optimizer.zero_grad()


def _made(part: parts.Optimizer, groups: list[dict[str, Any]], fused: bool) -> torch.optim.Optimizer:
    settings = part.model_dump(exclude={"kind", "rest"})
    match part:
        case parts.Muon():
            return Muon(groups, **settings)
        case parts.Lamb():
            return Lamb(groups, **settings)
        case parts.AdamW():
            is_capturable = isinstance(groups[0]["lr"], Tensor)
            return torch.optim.AdamW(groups, **settings, fused=fused or None, capturable=is_capturable)
    sgd = torch.optim.SGD(groups, **settings, fused=fused or None)
    if part.momentum:
        # SGD's first step would create these, and a captured graph would then do so at every step.
        for parameter in (parameter for group in groups for parameter in group["params"]):
            sgd.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)
    return sgd


class Optimizer:
    """With rates that a CUDA graph can follow, and a state that safetensors can hold."""

    @uncollected()  # the first optimiser imports Dynamo
    def __init__(self, model: nn.Module, recipe: Recipe, fused: bool) -> None:
        treated = treatments(model, recipe)
        self.parameters = {name: model.get_parameter(name) for name in treated}
        members = defaultdict(list)
        for name, treatment in treated.items():
            members[treatment].append(self.parameters[name])
        groups = defaultdict(list)
        for (part, rate, weight_decay), own in members.items():
            lr = torch.tensor(rate, device=own[0].device) if fused and own[0].is_cuda else rate
            groups[part].append({"params": own, "lr": lr, "initial_lr": rate, "weight_decay": weight_decay})
        made = {part: _made(part, own, fused) for part, own in groups.items()}
        self.owners = {name: made[treatment.optimizer] for name, treatment in treated.items()}
        optimizers = list(made.values())
        # A fused optimiser on its own skips an overflowed step without waiting for the device.
        self.torch: Any = optimizers[0] if len(optimizers) == 1 else Several(optimizers)
        self.fused = fused

    def set_rate(self, factor: float) -> None:
        for group in self.torch.param_groups:
            if isinstance(group["lr"], Tensor):
                group["lr"].fill_(group["initial_lr"] * factor)
            else:
                group["lr"] = group["initial_lr"] * factor

    def state(self) -> dict[str, Tensor]:
        states = ((name, self.owners[name].state.get(parameter, {})) for name, parameter in self.parameters.items())
        return {f"{name}.{slot}": value for name, state in states for slot, value in state.items()}

    def restore(self, state: dict[str, Tensor]) -> None:
        for key, saved in state.items():
            name, _, slot = key.rpartition(".")
            parameter, owner = self.parameters[name], self.owners[name]
            if slot == "step":
                counts_on_host = isinstance(owner, torch.optim.AdamW) and not self.fused
                value = saved.to("cpu" if counts_on_host else parameter.device, copy=True)
            else:
                # A fused optimiser pairs values by their place in memory, so the state must have the weight's layout.
                value = torch.empty_like(parameter).copy_(saved)
            owner.state[parameter][slot] = value
