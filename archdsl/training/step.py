"""One training step."""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from ..data.augment import Batch, Pipeline
from ..ir.recipe import Recipe
from ..runtime import main_output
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
        recipe: Recipe,
        precision: str,
        distributed: Distributed,
        side_weights: dict[str, float],
    ) -> None:
        self.optimizer, self.pipeline, self.recipe = optimizer, pipeline, recipe
        self.precision, self.distributed, self.side_weights = precision, distributed, side_weights
        self.module = model
        self.model: Callable[..., Any] = DistributedDataParallel(model) if distributed.size > 1 else model
        self.scaler = torch.amp.GradScaler(distributed.device.type, enabled=precision == "fp16")
        self.totals = torch.zeros(2, device=distributed.device)  # the loss and the right answers, summed over samples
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

    def backward(self, images: Tensor, labels: Tensor, draws: Tensor, samples: int) -> None:
        """`samples` is the size of the whole batch, of which this process may have a part."""
        # Two samples at least, which a batch norm needs.
        count = max(1, min(self.recipe.accumulate, len(labels) // 2))
        for index, part in enumerate(
            zip(*(tensor.tensor_split(count) for tensor in (images, labels, draws)), strict=True)
        ):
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
        with autocast(self.distributed.device, self.precision):
            outputs = self.model(batch.x)
        totals = self._scored(main_output(outputs), batch)
        self.totals += totals.detach()
        return sum(
            (weight * self._scored(outputs[key], batch)[0] for key, weight in self.side_weights.items()), totals[0]
        )

    def _scored(self, scores: Tensor, batch: Batch) -> Tensor:
        """The loss and the right answers, summed over samples."""

        def against(labels: Tensor) -> Tensor:
            losses = F.cross_entropy(
                scores.float(), labels, reduction="none", label_smoothing=self.recipe.label_smoothing
            )
            return torch.stack([losses, scores.argmax(1) == labels])

        results = against(batch.labels)
        if batch.own_share is not None:
            results = torch.lerp(against(batch.labels.roll(1)), results, batch.own_share)
        return results.sum(1)
