"""One training step."""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils._pytree import tree_map_only

from ..data.augment import Batch, Pipeline
from ..tasks import Task
from .backup import State
from .distributed import Distributed
from .hardware import autocast
from .optimizer import Optimizer


class Step:
    """Augments a batch, and takes one step of the optimiser. It is the `Work` of a ladder.

    A CUDA graph must be able to hold it: nothing in it reads a tensor's value, or makes a tensor on the CPU.
    """

    def __init__(
        self,
        model: nn.Module,
        optimizer: Optimizer,
        pipeline: Pipeline,
        task: Task,
        precision: str,
        distributed: Distributed,
    ) -> None:
        self.optimizer, self.pipeline, self.task, self.recipe = optimizer, pipeline, task, task.recipe
        self.precision, self.distributed, self.module = precision, distributed, model
        self.model: Callable[..., Any] = model
        if distributed.size > 1:
            # Nothing says which weights a user's own module or loss will use.
            self.model = DistributedDataParallel(model, find_unused_parameters=task.runs_foreign_code)
        self.size: tuple[int, ...] | None = None  # of the images, while they are smaller than the input
        self.scaler = torch.amp.GradScaler(distributed.device.type, enabled=precision == "fp16")
        self.totals = torch.zeros(2, device=distributed.device)  # the loss and the task's tally, summed over samples
        self.scaler.scale(self.totals)  # makes its tensors now, so that a first step can be undone

    def statistics(self) -> State:
        return {"running statistics": dict(self.module.named_buffers()), "totals": {"totals": self.totals}}

    def state(self) -> State:
        scaler = {name: value for name, value in vars(self.scaler).items() if isinstance(value, Tensor)}
        return {
            **self.statistics(),
            "weights": self.optimizer.parameters,
            "optimiser's moments": self.optimizer.state(),
            "loss scales": scaler,
        }

    def inputs(self, images: Any, labels: Any, draws: Tensor, samples: int) -> tuple[Tensor, ...]:
        return self.pipeline(images, labels, draws).inputs

    def backward(self, images: Any, labels: Any, draws: Tensor, samples: int) -> None:
        """`samples` is the size of the whole batch, of which this process may have a part."""
        # Two samples at least, which a batch norm needs.
        count = max(1, min(self.recipe.accumulate, len(draws) // 2))
        for index in range(count):
            part = _part((images, labels, draws), index, count)
            waits = isinstance(self.model, DistributedDataParallel) and index < count - 1
            with self.model.no_sync() if waits else nullcontext():  # type: ignore[attr-defined]
                # DistributedDataParallel averages over processes, whose parts may differ in size.
                self.scaler.scale(self._loss(self.pipeline(*part)) * (self.distributed.size / samples)).backward()

    def update(self) -> None:
        if self.recipe.clip:
            self.scaler.unscale_(self.optimizer.torch)
            nn.utils.clip_grad_norm_(self.optimizer.parameters.values(), self.recipe.clip)
        self.scaler.step(self.optimizer.torch)
        self.scaler.update()
        self.reset()

    def reset(self) -> None:
        self.optimizer.torch.zero_grad()
        if self.scaler.is_enabled():  # it refuses to unscale twice between updates
            self.scaler._per_optimizer_states.clear()

    def _loss(self, batch: Batch) -> Tensor:
        if self.size:
            batch = batch._replace(inputs=(F.interpolate(batch.inputs[0], self.size, mode="bilinear", antialias=True),))
        with autocast(self.distributed.device, self.precision):
            outputs = self.model(*batch.inputs)
        loss, totals = self.task.training_loss(outputs, batch)
        self.totals += totals.detach()
        return loss


def _part(batch: Any, index: int, count: int) -> Any:
    return batch if count == 1 else tree_map_only(Tensor, lambda tensor: tensor.tensor_split(count)[index], batch)
