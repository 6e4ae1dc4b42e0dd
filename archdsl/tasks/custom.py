"""Any torch Dataset, with a loss of the user's own."""

from typing import Any

import torch
from torch import Tensor

from ..data.augment import Batch
from ..data.items import Items
from ..data.samples import CUSTOM, Samples
from ..data.store import Batches
from ..ir.recipe import Preprocessing
from .base import LOSS, Forward, Task


class Custom(Task):
    name, noun = CUSTOM, "outputs"
    known_losses = ()

    def title(self) -> str:
        return "your own loss"

    @classmethod
    def fits(cls, shape: tuple[int, ...], inputs: tuple[int, ...], classes: int) -> bool:
        return True

    def store(self, samples: Samples, how: Preprocessing | None, trains: bool = False, keeps: bool = True) -> Batches:
        inputs = self.settings.input
        names = None if "module" in self.settings.digests else list(inputs) if isinstance(inputs, dict) else ["x"]
        return Items(samples, names, self.device)

    def training_loss(self, outputs: Any, batch: Batch) -> tuple[Tensor, Tensor]:
        loss = self.own_loss(outputs, batch) * len(batch.inputs[0])
        return loss, torch.stack([loss.detach(), torch.zeros_like(loss)])

    def observe(self, forward: Forward, batch: Batch) -> dict[str, Tensor]:
        return {LOSS: self.own_loss(forward(*batch.inputs), batch).expand(len(batch.inputs[0]))}
