"""Putting a model on a device, clear of the cases that PyTorch is known to get wrong there."""

from collections.abc import Iterable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn


def place(model: nn.Module, device: torch.device, optimize: bool) -> nn.Module:
    """Call it before making the optimiser, whose state takes the weights' layout."""
    model = model.to(device)
    if device.type == "mps":  # several of its backward passes fail on channels-last maps (pytorch#175189, #175190)
        give_contiguous_inputs(model)
    if device.type == "cuda" and optimize:
        for module in model.modules():
            if isinstance(module, nn.Conv2d | nn.ConvTranspose2d):
                module.to(memory_format=torch.channels_last)  # or cuDNN would convert the weights at every call
    padded = list(filter(_may_pool_with_padding, model.modules()))
    if padded and not _padded_pools_work(device):
        for pool in padded:
            give_contiguous_inputs(pool)
    return model


def give_contiguous_inputs(module: nn.Module) -> None:
    module.register_forward_pre_hook(_contiguous_hook)


def remove_our_hooks(model: nn.Module) -> None:
    for module in model.modules():
        for key in [key for key, hook in module._forward_pre_hooks.items() if hook is _contiguous_hook]:
            del module._forward_pre_hooks[key]


def compiles_correctly(model: nn.Module, device: torch.device) -> bool:
    """Inductor's gradient is wrong for an average pool whose last window overhangs (pytorch#198119)."""
    return device.type != "mps" and not any(pool.ceil_mode for pool in _average_pools(model))


def _average_pools(model: nn.Module) -> list[nn.AvgPool1d | nn.AvgPool2d | nn.AvgPool3d]:
    return [module for module in model.modules() if isinstance(module, nn.AvgPool1d | nn.AvgPool2d | nn.AvgPool3d)]


def _may_pool_with_padding(module: nn.Module) -> bool:
    if isinstance(module, nn.AvgPool1d | nn.AvgPool2d | nn.AvgPool3d):
        return bool(torch.tensor(module.padding).any())
    return "avg_pool2d" in getattr(getattr(module.forward, "__code__", None), "co_names", ())  # an op of the user's own


def contiguous(inputs: Iterable[Any]) -> tuple[Any, ...]:
    return tuple(x.contiguous() if isinstance(x, Tensor) else x for x in inputs)


def _contiguous_hook(module: nn.Module, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
    return contiguous(inputs)


@torch.enable_grad()
def _padded_pools_work(device: torch.device) -> bool:
    """Some releases shift the gradient of channels-last maps by the padding on CUDA (pytorch#188344)."""
    if device.type not in ("cpu", "cuda"):
        return True

    def gradient(layout: torch.memory_format) -> Tensor:
        x = torch.arange(50.0, device=device).view(1, 2, 5, 5).contiguous(memory_format=layout).requires_grad_()
        return torch.autograd.grad(F.avg_pool2d(x, 3, 1, 1).square().sum(), x)[0]

    return torch.allclose(gradient(torch.channels_last), gradient(torch.contiguous_format), rtol=1e-3)
