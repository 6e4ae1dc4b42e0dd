"""The processes of a `torchrun`."""

import importlib
import os
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn


def leads() -> bool:
    """Whether this is the first process of a `torchrun`, or the only one."""
    return os.environ.get("RANK", "0") == "0"


class Distributed:
    """This process among those that `torchrun` started, or alone."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._owns_group = int(os.environ.get("WORLD_SIZE", 1)) > 1 and not dist.is_initialized()
        if self._owns_group:
            # Imported later, it would keep the group alive in its default arguments, and the group's threads with it.
            importlib.import_module("torch.distributed.nn")
            dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
        is_joined = dist.is_available() and dist.is_initialized()
        self.rank, self.size = (dist.get_rank(), dist.get_world_size()) if is_joined else (0, 1)
        self.leads = self.rank == 0
        # Capturing DistributedDataParallel needs NCCL settings that torchrun overrides.
        self.can_capture = device.type == "cuda" and self.size == 1

    def __enter__(self) -> "Distributed":
        return self

    def __exit__(self, kind: type[BaseException] | None, *details: object) -> None:
        if kind is None:
            self.wait()
        if self._owns_group:
            dist.destroy_process_group()

    def wait(self) -> None:
        """torchrun kills all when one exits badly, as Gloo may if Python ends just after a collective on tensors."""
        if self.size > 1:
            dist.barrier()

    def total(self, tensor: Tensor) -> Tensor:
        if self.size > 1:
            tensor = tensor.clone()
            dist.all_reduce(tensor)
        return tensor

    def gathered(self, value: Any) -> list[Any]:
        """Every process's value, in the order of their ranks."""
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value)
        return values

    def from_leader(self, value: Any) -> Any:
        box = [value]
        if self.size > 1:
            dist.broadcast_object_list(box)
        return box[0]

    def share_buffers(self, model: nn.Module) -> None:
        """Each process has its own running statistics. The leader's are the ones that count."""
        if self.size > 1:
            for buffer in model.buffers():
                dist.broadcast(buffer, 0)
