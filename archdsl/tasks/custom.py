"""Any torch Dataset, with a loss of the user's own."""

from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor

from ..data.augment import Batch
from ..data.items import Items
from ..data.samples import CUSTOM, Samples
from ..data.store import Batches
from ..diagnostics import error
from ..ir.recipe import Preprocessing, Recipe
from .base import LOSS, Forward, Task


class Custom(Task):
    name, noun = CUSTOM, "outputs"
    known_losses = ()
    unsuited = ("resolution", "whiten")

    def title(self) -> str:
        return "your own loss"

    @classmethod
    def adapted(cls, recipe: Recipe, bundled: Collection[str], has_function: bool) -> dict[str, Any]:
        return super().adapted(recipe, bundled, has_function) | ({"augment": ()} if "augment" in bundled else {})

    @classmethod
    def check_recipe(cls, recipe: Recipe, has_function: bool) -> None:
        super().check_recipe(recipe, has_function)
        if recipe.augment:
            message = "with a loss of your own, a Dataset's items are used as they are, but the recipe has `augment`"
            raise error("recipe", message, hint="augment them in the Dataset, or set train.task")

    @classmethod
    def fits(cls, shape: tuple[int, ...], inputs: tuple[int, ...], classes: int) -> bool:
        return True

    def store(self, samples: Samples, how: Preprocessing | None, trains: bool = False, keeps: bool = True) -> Batches:
        inputs = self.settings.input
        names = None if self.settings.has_own_module else list(inputs) if isinstance(inputs, dict) else ["x"]
        return Items(samples, names, self.device)

    def training_loss(self, outputs: Any, batch: Batch) -> tuple[Tensor, Tensor]:
        loss = self.own_loss(outputs, batch) * len(batch.inputs[0])
        return loss, torch.stack([loss.detach(), torch.zeros_like(loss)])

    def observe(self, forward: Forward, batch: Batch) -> dict[str, Tensor]:
        return {LOSS: self.own_loss(forward(*batch.inputs), batch).expand(len(batch.inputs[0]))}
