"""Launching a kernel where its tensors are."""

from typing import Any

import torch
from torch import Tensor


def launch(kernel: Any, grid: tuple[int, ...], *arguments: Any) -> None:
    """Triton itself would use the current device, whichever the tensors are on."""
    with torch.cuda.device_of(next(argument for argument in arguments if isinstance(argument, Tensor))):
        kernel[grid](*arguments)
