"""Scoring a model on a set of images."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..data.augment import Pipeline
from ..data.store import Store
from ..runtime import main_output
from .distributed import Distributed
from .hardware import autocast


class Scores(NamedTuple):
    samples: int
    loss: float
    accuracy: float
    top5_accuracy: float
    pairs: Tensor  # each sample's true and predicted class

    def per_class(self, classes: Sequence[str]) -> dict[str, dict[str, Any]]:
        true, predicted = self.pairs
        counts, right = (labels.bincount(minlength=len(classes)).tolist() for labels in (true, true[true == predicted]))
        return {
            name: {"samples": count, "accuracy": hits / count if count else None}
            for name, count, hits in zip(classes, counts, right, strict=True)
        }


class Scorer(NamedTuple):
    model: nn.Module
    pipeline: Pipeline
    batch: int
    test_flip: bool
    precision: str = "float32"

    @torch.no_grad()
    def logits(self, store: Store, indices: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """The model's outputs and the labels, batch by batch."""
        self.model.eval()
        for images, labels in store.batches(indices.split(self.batch) if len(indices) else []):
            x = self.pipeline(images, labels).x
            with autocast(x.device, self.precision):
                scores = main_output(self.model(x)).float()
                scores = (scores + main_output(self.model(x.flip(3))).float()) / 2 if self.test_flip else scores
            yield scores, labels

    def score(self, store: Store, distributed: Distributed) -> Scores:
        """Each process takes its own samples, with none repeated to even out the shares."""
        own = torch.arange(len(store))[distributed.rank :: distributed.size]
        found = torch.zeros(3, len(store), device=distributed.device)
        results = []
        for scores, labels in self.logits(store, own):
            in_top5 = (scores.topk(min(5, scores.shape[1])).indices == labels[:, None]).any(1)
            results.append(torch.stack([F.cross_entropy(scores, labels, reduction="none"), scores.argmax(1), in_top5]))
        if results:
            found[:, distributed.rank :: distributed.size] = torch.cat(results, 1)
        losses, predicted, in_top5 = distributed.total(found).cpu().double()
        pairs = torch.stack([store.labels.cpu(), predicted.long()])
        accuracy = (pairs[0] == pairs[1]).double().mean()
        return Scores(len(store), float(losses.mean()), float(accuracy), float(in_top5.mean()), pairs)
