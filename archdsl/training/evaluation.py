"""Running a model over a split, to score it or to predict."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from ..data.augment import Batch, Pipeline
from ..data.store import Batches
from ..tasks import Scores, Task
from ..tasks.base import CONFUSION
from .distributed import Distributed
from .hardware import autocast


class Scorer(NamedTuple):
    model: nn.Module
    task: Task
    pipeline: Pipeline
    batch: int
    precision: str = "float32"

    def forward(self, *inputs: Tensor) -> Any:
        with autocast(self.task.device, self.precision):
            return self.model(*inputs)

    def batches(self, store: Batches, indices: Tensor) -> Iterator[Batch]:
        self.model.eval()
        for images, labels in store.batches(indices.split(self.batch) if len(indices) else []):
            yield self.pipeline(images, labels)

    @torch.no_grad()
    def predictions(self, store: Batches, top: int) -> Iterator[dict[str, Any]]:
        for batch in self.batches(store, torch.arange(len(store))):
            yield from self.task.predictions(self.task.infer(self.forward, batch), top)

    @torch.no_grad()
    def score(self, store: Batches, distributed: Distributed) -> Scores:
        """Each process takes its own samples, with none repeated to even out the shares."""
        own = torch.arange(len(store)).tensor_split(distributed.size)[distributed.rank]
        parts: dict[str, list[Tensor]] = {}
        for batch in self.batches(store, own):
            for key, values in self.task.observe(self.forward, batch).items():
                earlier = parts.setdefault(key, [])
                earlier.append(values + earlier.pop() if key == CONFUSION and earlier else values)
        found = {key: torch.cat(tensors).numpy(force=True) for key, tensors in parts.items()}
        every = [each for each in distributed.gathered(found) if each]
        arrays = {key: [each[key] for each in every] for key in every[0]}
        return self.task.summarise(
            {key: np.sum(each, 0) if key == CONFUSION else np.concatenate(each) for key, each in arrays.items()}
        )
