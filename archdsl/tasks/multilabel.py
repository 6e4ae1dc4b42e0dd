"""Any number of tags for each image."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..data.augment import Batch
from ..data.samples import MULTILABEL, Samples
from ..diagnostics import error
from ..ir import MAIN
from ..ir.recipe import Bce, Focal
from ..runs.record import Outputs, Settings
from . import metrics
from .base import Figures, Observed, Task, ranking, ranking_text
from .endings import LOG_SOFTMAX, SOFTMAX
from .losses import binary, present

NO_TAGS = "(no tags)"


class Multilabel(Task):
    name, noun = MULTILABEL, "tags"
    known_losses = (Bce, Focal)
    chosen_by = "map"
    can_balance = True

    @classmethod
    def measure(cls, settings: Settings, train: Samples, endings: dict[str, str]) -> Outputs:
        if {SOFTMAX, LOG_SOFTMAX} & set(endings.values()):
            message = "the network ends in a softmax, under which an image can't have two tags, or none"
            raise error("task", message, hint="remove it, or end with sigmoid")
        return super().measure(settings, train, endings)

    @classmethod
    def balancing_weights(cls, counts: np.ndarray, samples: int, power: float) -> np.ndarray:
        """Of the images that have a tag, against those that don't."""
        return ((samples - counts.astype(float)).clip(min=1) / counts.clip(min=1)) ** power

    def rarity(self, samples: Samples) -> np.ndarray:
        """That of each image's rarest tag. Having none counts as a tag."""
        flags = np.column_stack([samples.labels, ~samples.labels.any(1)])
        return (flags / flags.sum(0).clip(min=1)).max(1)

    def scores(self, outputs: Any, key: str = MAIN) -> Tensor:
        return super().scores(outputs, key).reshape(-1, len(self.classes))

    def losses(self, scores: Tensor, labels: Tensor, in_training: bool) -> Tensor:
        values = binary(scores, labels, self.loss, self.recipe.label_smoothing if in_training else 0.0)
        if in_training and self.weights is not None:
            values = values * torch.where(labels > 0, self.weights, 1.0)
        return values.mean(1)

    def mixed_losses(self, scores: Tensor, batch: Batch) -> Tensor:
        if batch.own_share is None or not isinstance(self.loss, Bce) or self.loss.threshold is None:
            return super().mixed_losses(scores, batch)
        return self.losses(scores, present(batch.labels, batch.own_share, self.loss.threshold), in_training=True)

    def figures(self, observed: Observed) -> Figures:
        scores, true = observed["scores"], observed["labels"] > 0
        hits, samples, guesses = (flags.sum(0) for flags in (true & (scores > 0), true, scores > 0))
        own = metrics.from_counts(hits, samples, guesses)
        precisions = np.array([metrics.average_precision(*pair) for pair in zip(scores.T, true.T, strict=True)])
        overall = {
            "map": metrics.mean(precisions),
            "f1": metrics.mean(own["f1"][samples > 0]),
            "micro_f1": float(metrics.ratio(2 * hits.sum(), samples.sum() + guesses.sum())),
        }
        return Figures(overall, {"samples": samples, "average_precision": precisions, **own})

    def result(self, scores: Tensor) -> Tensor:
        return scores.sigmoid()

    def predictions(self, scores: Tensor, top: int) -> list[dict[str, Any]]:
        return [
            {"tags": [each["class"] for each in row if each["probability"] > 0.5], "predictions": row}
            for row in ranking(self.classes, self.result(scores), len(self.classes), "probability")
        ]

    def cells(self, prediction: Mapping[str, Any]) -> list[tuple[str, Any]]:
        chances = {each["class"]: each["probability"] for each in prediction["predictions"]}
        return [("tags", ";".join(prediction["tags"])), *((name, chances[name]) for name in self.classes)]

    def text(self, prediction: Mapping[str, Any]) -> str:
        return ranking_text(prediction["predictions"][: len(prediction["tags"])], "probability") or NO_TAGS

    def label_text(self, label: np.ndarray) -> str:
        return ", ".join(self.classes[index] for index in label.nonzero()[0]) or NO_TAGS

    def explained(self, scores: Tensor, labels: Tensor) -> tuple[Callable[[Tensor], Tensor], str]:
        worst = int((scores[0].sigmoid() - labels[0]).abs().argmax())
        if labels[0, worst] and scores[0, worst] < 0:
            return lambda y: -y[0, worst], f"no {self.classes[worst]}"
        return lambda y: y[0, worst], self.classes[worst]
