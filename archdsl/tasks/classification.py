"""One class for each image."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ..data.augment import Batch
from ..data.samples import CLASSIFICATION, Samples
from ..ir import MAIN
from ..ir.recipe import Bce, CrossEntropy, Focal
from . import metrics
from .base import Figures, Observed, Task, ranking
from .losses import binary, categorical, is_one_against_rest, one_hot, present


class Exclusive(Task):
    """What tasks share whose classes exclude each other."""

    noun = "classes"

    def scores(self, outputs: Any, key: str = MAIN) -> Tensor:
        scores = super().scores(outputs, key)
        # One output for two classes is the second's score against the first's.
        return torch.cat([torch.zeros_like(scores), scores], 1) if scores.shape[1] == 1 else scores

    def weighted(self, scores: Tensor, labels: Tensor, loss: Any, in_training: bool) -> Tensor:
        values = categorical(scores, labels, loss, self.recipe.label_smoothing if in_training else 0.0)
        return values * self.weights[labels] if in_training and self.weights is not None else values

    def result(self, scores: Tensor) -> Tensor:
        is_separate = is_one_against_rest(self.loss, scores.shape[1])
        return (scores.sigmoid() if is_separate else F.softmax(scores, 1))[:, : len(self.classes)]


class Classification(Exclusive):
    name = CLASSIFICATION
    known_losses = (CrossEntropy, Focal, Bce)
    chosen_by = tallied = "accuracy"
    can_balance = True

    @classmethod
    def fits(cls, shape: tuple[int, ...], inputs: tuple[int, ...], classes: int) -> bool:
        return len(shape) == 1 and (shape[0] >= classes or (shape[0], classes) == (1, 2))

    def rarity(self, samples: Samples) -> np.ndarray:
        return 1 / np.bincount(samples.labels)[samples.labels]

    def losses(self, scores: Tensor, labels: Tensor, in_training: bool) -> Tensor:
        return self.weighted(scores, labels, self.loss, in_training)

    def mixed_losses(self, scores: Tensor, batch: Batch) -> Tensor:
        classes, share = scores.shape[1], batch.own_share
        if share is None or not is_one_against_rest(self.loss, classes) or self.loss.threshold is None:
            return super().mixed_losses(scores, batch)
        targets = present(one_hot(batch.labels, classes).float(), share, self.loss.threshold)
        values = binary(scores, targets, self.loss, self.recipe.label_smoothing).sum(1)
        if self.weights is None:
            return values
        weights = self.weights[batch.labels]
        return values * torch.lerp(weights.roll(1), weights, share)

    def tally(self, scores: Tensor, labels: Tensor) -> Tensor:
        return (scores.argmax(1) == labels).float()

    def notes(self, scores: Tensor, labels: Tensor) -> dict[str, Tensor]:
        in_top5 = (scores.topk(min(5, scores.shape[1])).indices == labels[:, None]).any(1)
        return {"labels": labels, "predicted": scores.argmax(1), "in_top5": in_top5}

    def figures(self, observed: Observed) -> Figures:
        true, predicted, count = observed["labels"], observed["predicted"], len(self.classes)
        hits, samples, guesses = (
            np.bincount(labels, minlength=count)[:count] for labels in (true[true == predicted], true, predicted)
        )
        own = metrics.from_counts(hits, samples, guesses)
        overall = {
            "accuracy": hits.sum() / len(true),
            "top5_accuracy": observed["in_top5"].mean(),
            "balanced_accuracy": metrics.mean(own["recall"]),
            "f1": metrics.mean(own["f1"]),
        }
        cells = np.stack([true, predicted, np.ones_like(true)])
        return Figures(overall, {"samples": samples, "accuracy": own["recall"], **own}, cells)

    def predictions(self, scores: Tensor, top: int) -> list[dict[str, Any]]:
        return [{"predictions": row} for row in ranking(self.classes, self.result(scores), top, "probability")]

    def cells(self, prediction: Mapping[str, Any]) -> list[tuple[str, Any]]:
        return [
            (key if place == 1 else f"{key}_{place}", value)
            for place, guess in enumerate(prediction["predictions"], 1)
            for key, value in guess.items()
        ]

    def label_text(self, label: np.ndarray) -> str:
        return self.classes[int(label)]

    def explained(self, scores: Tensor, labels: Tensor) -> tuple[Callable[[Tensor], Tensor], str]:
        chosen = int(scores[0, : len(self.classes)].argmax())
        # Against the mean, since a score that came from a softmax is known only up to a constant.
        return lambda y: y[0, chosen] - y[0].mean(), self.classes[chosen]
